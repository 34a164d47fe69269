"""The command that looks at the values of checkpoints: `stats`."""

from typing import Any

import click

from ray_reshard.cli import options
from ray_reshard.cli.output import echo, echo_json, echo_table, importing

_EXAMPLES = """\b
Examples:
  ray-reshard stats llama-70b
  ray-reshard stats s3://runs/llama --html run.html --ray auto
"""


@click.command(cls=options.Grouped, epilog=_EXAMPLES)
@click.argument(
    "sources", metavar="SRC...", nargs=-1, required=True, type=click.Path(readable=False)
)
@options.declared("Source", "include", "exclude", "Running")
@click.option("--all", "every", is_flag=True, help="Give each tensor or step its own line.")
@options.path_option("--html", "Draw layers against steps on one self-contained page.")
@options.as_json
def stats_command(as_json: bool, every: bool, **arguments: Any) -> None:
    """Give each tensor's size, and find where a run went wrong.

    A run's folder stands for all of its steps. The exit status is 1 if any value is NaN or
    infinite.
    """
    with importing():
        from ray_reshard.api.stats import stats
        from ray_reshard.report import statistics_text as text

    result = stats(**arguments, progress=True)
    if as_json:
        echo_json(result)
    else:
        first, *others = result.checkpoints
        if others:
            echo_table(text.step_rows(result.checkpoints, every=every))
        else:
            echo_table(text.tensor_rows(first.tensors, every=every))
        if result.jumps:
            echo("\nThe largest jumps of a norm:")
            echo_table([("", *row) for row in text.jump_rows(result)])
        echo("\n".join(["", *text.verdict(result)]))
    raise click.exceptions.Exit(0 if result.finite else 1)
