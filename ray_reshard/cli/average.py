"""`ray-reshard average`."""

from typing import Any

import click

from ray_reshard.cli import options
from ray_reshard.cli.convert import show
from ray_reshard.cli.importing import importing
from ray_reshard.cli.interrupts import resumable

_EXAMPLES = """\b
Examples:
  ray-reshard average step_800 step_900 step_1000 final --to hf
  ray-reshard average base tuned blend --weights 0.3,0.7
"""


def _numbers(context: click.Context, parameter: click.Parameter, text: str | None) -> object:
    try:
        return None if text is None else [float(number) for number in text.split(",")]
    except ValueError:
        raise click.BadParameter("Give numbers with commas between them: 1,2,1") from None


@click.command(cls=options.Grouped, epilog=_EXAMPLES)
@click.argument("sources", metavar="SRC SRC...", nargs=-1, type=click.Path(readable=False))
@options.location("dst")
@click.option("--weights", metavar="A,B,...", callback=_numbers, help="Each source's share.")
@click.option("--plan", "only_plan", is_flag=True, help="Show the cost, and write nothing.")
@options.declared("Target", "Source", "Tensors", "Safety", "Nodes", "Running")
@options.as_json
def command(as_json: bool, only_plan: bool, **arguments: Any) -> None:
    """Write the mean of checkpoints to the folder DST.

    They may have any formats and layouts. The options are those of convert.
    """
    if only_plan:
        from ray_reshard.api.plan import plan
        from ray_reshard.cli.plan import show as show_plan

        for name in ("check_replicas", "check_finite"):
            del arguments[name]
        show_plan(plan(arguments.pop("sources"), **arguments), as_json=as_json)
        return
    with importing():
        from ray_reshard.api.convert import average

    with resumable():
        report = average(**arguments, progress=True)
    show(report, as_json=as_json)
