"""The commands that check or tidy a result: `verify`, `clean` and `diff`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from ray_reshard.cli import options
from ray_reshard.cli.output import echo, echo_json, importing
from ray_reshard.core.units import counted, format_size

if TYPE_CHECKING:
    from ray_reshard.api.diff import Difference
    from ray_reshard.target.verify import Damage


_MOST_LINES = 50
_LEAST_TO_FOLD = 5


@click.command(
    cls=options.Command, epilog="Example:  ray-reshard verify s3://models/final --ray auto"
)
@options.location("dst")
@options.declared("base", "Running")
@options.as_json
def verify_command(as_json: bool, **arguments: Any) -> None:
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
    elif not result.damage[0].file:
        echo(f"{result.damage[0].problem}\n{result.target} cannot be rebuilt.")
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


@click.command(cls=options.Command, epilog="Example:  ray-reshard clean s3://models/final")
@options.location("dst")
@options.declared("ray", "retry_for")
@options.as_json
def clean_command(dst: str, ray: str | None, retry_for: str | None, as_json: bool) -> None:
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
@options.declared("base", "quantize", "skip_quantize", "group_size")
@options.declared("adapter", "adapter_scale", "merge_lora", "Running")
@options.as_json
def diff_command(as_json: bool, **arguments: Any) -> None:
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
        echo("\n".join(_lines_of(result.differences)))
        echo(f"Different: {len(result.differences):,} of {tensors}.")
    raise click.exceptions.Exit(0 if result.equal else 1)


def _lines_of(differences: "list[Difference]") -> Iterator[str]:
    """Many names that each side has under another prefix share a line."""
    from ray_reshard.core.folding import prefix_pairs

    in_a, in_b = (
        {each.tensor: each.description for each in differences if each.kind == kind}
        for kind in ("only_in_a", "only_in_b")
    )
    shown = set[str]()
    for (a, b), pairs in prefix_pairs(in_a, in_b).items():
        if len(pairs) >= _LEAST_TO_FOLD:
            shown.update(pairs, pairs.values())
            one, other = next(iter(pairs.items()))
            yield (
                f"{len(pairs):,} names differ only by a prefix, and were not compared: '{a}*' is "
                f"{in_a[one]}, and '{b}*' {in_b[other]}. One pair is {one} and {other}."
            )
    yield from (f"{d.tensor}: {d.description}" for d in differences if d.tensor not in shown)
