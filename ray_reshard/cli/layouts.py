"""`ray-reshard layouts`."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from ray_reshard.cli import options
from ray_reshard.cli.importing import importing
from ray_reshard.cli.output import echo, echo_json, echo_table
from ray_reshard.core.sizes import counted, format_size

if TYPE_CHECKING:
    from ray_reshard.api.layouts import Layouts
    from ray_reshard.report.normalisations import Normalisation

_EXAMPLES = """\b
Examples:
  ray-reshard layouts llama-70b --devices 64
  ray-reshard layouts llama-70b --devices 8 --norm-input 4,2048,8192
"""


def _lengths(text: str) -> list[int]:
    try:
        return [int(length) for length in text.split(",")]
    except ValueError:
        raise ValueError(f"{text!r} is no shape. Write it like 8,2048,4096.") from None


@click.command(cls=options.Command, epilog=_EXAMPLES)
@options.location("src")
@click.option("--devices", type=int, required=True, metavar="N", help="How many ranks there are.")
@options.declared("Source", "dtype", "dequantize", "include", "exclude", "ray", "retry_for")
@click.option(
    "--norm-input",
    type=_lengths,
    metavar="SHAPE",
    help="Also list the strategies of normalisations with this input.",
)
@options.path_option("--layout", "Take the norms from this file, not from the preset.")
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """List the degrees that work on N devices, and why others fail."""
    with importing():
        from ray_reshard.api.layouts import layouts

    found = layouts(**arguments)
    if as_json:
        echo_json(found)
        return
    _show_choices(found)
    for norm in found.norms or ():
        _show_norm(norm)


def _show_choices(found: "Layouts") -> None:
    rows = [
        (
            *map(str, (choice.tp, choice.pp, choice.ep, choice.fsdp)),
            *map(format_size, (choice.bytes_per_rank, choice.least_bytes_per_rank)),
        )
        for choice in found.workable
    ]
    echo_table([("tp", "pp", "ep", "fsdp", "fullest rank", "emptiest rank"), *rows])
    if found.refused:
        echo("\nRefused:")
    for reason, count in Counter(refusal.reason for refusal in found.refused).items():
        echo(f"  {reason} ({counted(count, 'choice')})")


def _show_norm(norm: "Normalisation") -> None:
    others = f" and {len(norm.gammas) - 1:,} like it" if len(norm.gammas) > 1 else ""
    echo(f"\n{norm.gammas[0]}{others}, normalised from axis {norm.begin_norm_axis}:")
    if norm.misfit:
        echo(f"No strategies: {norm.misfit}.")
        return
    rows = []
    for s in norm.strategies:
        lists = (s.input_cuts, s.gamma_cuts, s.device_matrix, s.input_map, s.statistics_map)
        rows.append(
            (*(str(list(n)) for n in lists), str(s.repeats), format_size(s.bytes_per_device))
        )
    head = ("input cuts", "gamma cuts", "device matrix", "output map", "mean map", "repeats")
    echo_table([(*head, "per device"), *rows])
