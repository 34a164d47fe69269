"""`ray-reshard verify`."""

from typing import TYPE_CHECKING, Any

import click

from ray_reshard.cli import options
from ray_reshard.cli.importing import importing
from ray_reshard.cli.output import echo, echo_json
from ray_reshard.core.sizes import counted, format_size

if TYPE_CHECKING:
    from ray_reshard.target.verify import Damage

_MOST_LINES = 50


@click.command(
    cls=options.Command, epilog="Example:  ray-reshard verify s3://models/final --ray auto"
)
@options.location("dst")
@options.declared("Running")
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Read DST again, against the checksums that convert made.

    Exit status 1 if any byte differs, with the file and the tensor.
    """
    with importing():
        from ray_reshard.api.verify import verify

    result = verify(**arguments, progress=True)
    if as_json:
        echo_json(result)
    elif result.intact:
        size = format_size(result.bytes)
        echo(f"{result.target} is intact: {counted(result.files, 'file')}, {size}.")
    else:
        echo("\n".join(map(_line, result.damage[:_MOST_LINES])))
        echo(
            f"{result.target} is damaged in {counted(len(result.damage), 'place')}. "
            "Copy it again, or convert again with --overwrite."
        )
    click.get_current_context().exit(0 if result.intact else 1)


def _line(damage: "Damage") -> str:
    if damage.problem.startswith("the file"):
        return f"{damage.file}: {damage.problem}."
    what = "the file's own structure" if damage.tensor is None else f"tensor {damage.tensor!r}"
    last = damage.offset + damage.length - 1
    return f"{damage.file}: {damage.problem} in {what}, within bytes {damage.offset:,} to {last:,}."
