"""`ray-reshard convert`."""

from typing import TYPE_CHECKING, Any

import click

from ray_reshard.cli import options
from ray_reshard.cli.importing import importing
from ray_reshard.cli.interrupts import resumable
from ray_reshard.cli.output import echo, echo_json, echo_table
from ray_reshard.core.errors import some_names
from ray_reshard.core.sizes import counted, format_size

if TYPE_CHECKING:
    from ray_reshard.target.conversion import Report

_WORST = 5
_EXAMPLES = """\b
Examples:
  ray-reshard convert llama-70b tp8 --tp 8 --pp 2
  ray-reshard convert s3://runs/step_900 final --to hf --dtype bf16
  ray-reshard convert shards merged --source-layout layout.yaml
"""


@click.command(cls=options.Grouped, epilog=_EXAMPLES)
@options.location("src")
@options.location("dst")
@options.declared("Target", "Source", "Tensors", "Safety", "Nodes", "Running")
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Write SRC to the folder DST in another layout or format.

    Both are paths or URLs (s3://, gs://, az://, nodes://, and as a source hf://). SRC's format
    is detected. If a run is stopped, the same command resumes it.
    """
    with importing():
        from ray_reshard.api.convert import convert

    with resumable():
        report = convert(**arguments, progress=True)
    show(report, as_json=as_json)


def show(report: "Report", *, as_json: bool) -> None:
    from ray_reshard.frameworks.registry import writer_named

    if as_json:
        echo_json(report)
        return
    for node, files in report.nodes.items():
        echo(f"{node}: {some_names(files, most=8) or 'only what every node has'}")
    if report.advice:
        echo(report.advice)
    if report.already_done:
        line = f"{report.target} holds this result already. Nothing to do."
    else:
        line = (
            f"Wrote {counted(report.tensors, 'tensor')} for {counted(report.ranks, 'rank')} to "
            f"{report.target} as {report.format}: {format_size(report.bytes_written)} in "
            f"{report.seconds:.1f} s."
        )
    if report.optimizer.reason and writer_named(report.format).trains:
        line += f" The optimizer's state is lost: {report.optimizer.reason}."
    echo(" ".join([line, *report.optimizer.differences]))
    if errors := report.relative_errors:
        median = sorted(errors.values())[len(errors) // 2]
        echo(
            f"Quantised {counted(len(errors), 'weight')}, with a median relative error of "
            f"{median:.2%}. The worst (--json has all):"
        )
        echo_table([(f"  {name}", f"{error:.2%}") for name, error in [*errors.items()][:_WORST]])
