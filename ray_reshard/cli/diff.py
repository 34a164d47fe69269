"""`ray-reshard diff`."""

from typing import Any

import click

from ray_reshard.cli import options
from ray_reshard.cli.importing import importing
from ray_reshard.cli.output import echo, echo_json
from ray_reshard.core.sizes import counted, format_size


@click.command(
    cls=options.Command,
    epilog="\b\nExample:\n  ray-reshard diff llama-70b s3://serve/tp8 --atol 1e-3",
)
@options.location("a")
@options.location("b")
@click.option("--atol", type=float, help="Allow |a - b| <= atol + rtol * |b|, and other dtypes.")
@click.option("--rtol", type=float, help="See --atol.")
@options.path_option("--a-layout", "How A's bare files of ranks are cut.")
@options.path_option("--b-layout", "How B's bare files of ranks are cut.")
@click.option("--dequantize", is_flag=True, help="Compare what quantised weights mean.")
@options.declared("quantize", "adapter", "merge_lora", "Running")
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Compare two checkpoints, tensor by tensor.

    They may have any formats and layouts. The exit status is 1 if they differ.
    --quantize, --adapter and --merge-lora change A first, as convert would.
    """
    with importing():
        from ray_reshard.api.diff import diff

    result = diff(**arguments, progress=True)
    tensors = counted(result.tensors, "tensor")
    if as_json:
        echo_json(result)
    elif result.equal:
        exact = arguments["atol"] is None and arguments["rtol"] is None
        how = "bit for bit" if exact else "within the tolerance"
        echo(f"Equal {how}: {tensors}, {format_size(result.bytes)}.")
    else:
        for difference in result.differences:
            echo(f"{difference.tensor}: {difference.description}")
        echo(f"Different: {len(result.differences):,} of {tensors}.")
    raise click.exceptions.Exit(0 if result.equal else 1)
