"""`ray-reshard inspect`."""

import reprlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from ray_reshard.cli import options
from ray_reshard.cli.importing import importing
from ray_reshard.cli.output import echo, echo_json, echo_table
from ray_reshard.core.sizes import counted, format_size

if TYPE_CHECKING:
    from ray_reshard.api.inspect import Inspection


@click.command(cls=options.Command, epilog="\b\nExample:\n  ray-reshard inspect s3://runs/step_900")
@options.location("src")
@options.declared("Source", "ray", "retry_for")
@click.option("--all", "unfolded", is_flag=True, help="List every layer and expert.")
@options.as_json
def command(as_json: bool, unfolded: bool, **arguments: Any) -> None:
    """Describe a checkpoint, and list its tensors and values."""
    with importing():
        from ray_reshard.api.inspect import inspect
        from ray_reshard.frameworks.native.values import to_json
        from ray_reshard.report.folding import folded

    found = inspect(**arguments)
    if as_json:
        echo_json(replace(found, values=to_json(found.values)))
        return
    echo_table(_summary(found))
    rows = [
        (name, info.dtype, str(list(info.shape)), str(info.pieces), str(info.replicas))
        for name, info in (found.tensors.items() if unfolded else folded(found.tensors))
    ]
    echo("")
    echo_table([("tensor", "dtype", "shape", "pieces", "replicas"), *rows])
    others = [
        *((name, reprlib.repr(value)) for name, value in found.values.items()),
        *((name, "(opaque)") for name in found.opaque),
        *((name, f"(skipped: {reason})") for name, reason in found.skipped.items()),
    ]
    if others:
        echo("")
        echo_table([("item", "value"), *others])
    if found.side_files:
        echo(f"\nside files: {', '.join(found.side_files)}")


def _summary(found: "Inspection") -> list[tuple[str, str]]:
    from ray_reshard.core.mesh import Mesh

    pieces = max((info.pieces for info in found.tensors.values()), default=1)
    unstated = f"tensors in up to {pieces:,} pieces" if pieces > 1 else "whole tensors"
    size = f"{counted(len(found.tensors), 'tensor')}, {format_size(found.bytes)}"
    return [
        ("model type", found.model_type or "unknown"),
        ("parameters", f"{found.parameters:,}"),
        ("quantisation", found.quantization or "none"),
        ("layout", f"{found.format}, {Mesh.of(found.mesh) if found.mesh else unstated}"),
        ("optimizer", str(found.optimizer)),
        ("source", f"{found.source}: {size}"),
    ]
