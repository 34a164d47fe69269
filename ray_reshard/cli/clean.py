"""`ray-reshard clean`."""

import click

from ray_reshard.cli import options
from ray_reshard.cli.importing import importing
from ray_reshard.cli.output import echo, echo_json


@click.command(cls=options.Command, epilog="Example:  ray-reshard clean s3://models/final")
@options.location("dst")
@options.declared("ray", "retry_for")
@options.as_json
def command(dst: str, ray: str | None, retry_for: str | None, as_json: bool) -> None:
    """Remove an unfinished run from DST, and abort its uploads.

    A whole checkpoint, other files and other people's uploads stay.
    """
    with importing():
        from ray_reshard.api.verify import clean

    removed = clean(dst, ray=ray, retry_for=retry_for)
    if as_json:
        echo_json({"target": dst, "removed": removed})
    else:
        echo(
            f"Removed the unfinished run in {dst}." if removed else f"{dst} has no unfinished run."
        )
