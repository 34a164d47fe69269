"""`ray-reshard models`."""

from typing import TYPE_CHECKING

import click

from ray_reshard.cli import options
from ray_reshard.cli.importing import importing
from ray_reshard.cli.output import echo, echo_json, echo_table

if TYPE_CHECKING:
    from ray_reshard.api.models import FamilyInfo


@click.command(cls=options.Command)
@options.as_json
def command(as_json: bool) -> None:
    """List the families of models, and the frameworks that each works with."""
    with importing():
        from ray_reshard.api.models import models

    found = models()
    if as_json:
        echo_json(found)
        return
    rows = [
        (family.name, " ".join(family.degrees), *(cell(family, name) for name in found.frameworks))
        for family in found.families
    ]
    echo_table([("family", "degrees", *found.frameworks), *rows])
    echo("\nrun: the real framework has loaded the result. read: its source was only read.")


def cell(family: "FamilyInfo", framework: str) -> str:
    return (
        "run" if framework in family.judged else "read" if framework in family.frameworks else "-"
    )
