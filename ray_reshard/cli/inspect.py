"""The commands that describe a checkpoint or a model: `inspect`, `layouts` and `models`."""

import reprlib
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from ray_reshard.cli import options
from ray_reshard.cli.output import echo, echo_json, echo_table, importing
from ray_reshard.core.errors import some_names
from ray_reshard.core.units import counted, format_size

if TYPE_CHECKING:
    from ray_reshard.api.inspect import Inspection
    from ray_reshard.api.layouts import Layouts
    from ray_reshard.api.models import FamilyInfo
    from ray_reshard.report.layouts import Normalisation


_LAYOUTS_EXAMPLES = """\b
Examples:
  ray-reshard layouts llama-70b --devices 64
  ray-reshard layouts llama-70b --devices 8 --norm-input 4,2048,8192
"""


@click.command(cls=options.Command, epilog="\b\nExample:\n  ray-reshard inspect s3://runs/step_900")
@options.location("src")
@options.declared("Source", "ray", "retry_for")
@click.option("--all", "unfolded", is_flag=True, help="List every layer and expert.")
@options.as_json
def inspect_command(as_json: bool, unfolded: bool, **arguments: Any) -> None:
    """Describe a checkpoint, and list its tensors and values."""
    with importing():
        from ray_reshard.api.inspect import inspect
        from ray_reshard.core.folding import folded
        from ray_reshard.frameworks.native.manifest import to_json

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
        *([("built on", some_names(found.bases, most=3))] if found.bases else []),
    ]


def _lengths(text: str) -> list[int]:
    try:
        return [int(length) for length in text.split(",")]
    except ValueError:
        raise ValueError(f"{text!r} is no shape. Write it like 8,2048,4096.") from None


@click.command(cls=options.Command, epilog=_LAYOUTS_EXAMPLES)
@options.location("src")
@click.option("--devices", type=int, required=True, metavar="N", help="How many ranks there are.")
@options.declared("Source", "dtype", "dequantize", "include", "exclude", "ray", "retry_for")
@click.option(
    "--norm-input",
    type=_lengths,
    metavar="SHAPE",
    help="Also list the strategies of normalisations with this input.",
)
@options.path_option("--layout", "Take the norms from this file, not from the family.")
@options.as_json
def layouts_command(as_json: bool, **arguments: Any) -> None:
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
        echo(f"  {reason} ({count} of the combinations)")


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


@click.command(cls=options.Command)
@options.as_json
def models_command(as_json: bool) -> None:
    """List the families of models, and their frameworks."""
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
