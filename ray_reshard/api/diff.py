"""`diff`: where two checkpoints differ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from msgspec import structs

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import UsageError
from ray_reshard.core.sources import State
from ray_reshard.core.tensor import Tensor
from ray_reshard.options import Options
from ray_reshard.pipeline import lay_out, open_source
from ray_reshard.running import on_nodes, predicting_first, ray_for, resources_for
from ray_reshard.runtime.compare import Mismatch, Tolerance, check_comparisons, compare
from ray_reshard.runtime.progress import shown, silent
from ray_reshard.stages.comparing import comparable
from ray_reshard.storage.retries import with_retry_budget
from ray_reshard.storage.urls import PathOrUrl, StorageOptions


@dataclass(frozen=True, slots=True, kw_only=True)
class Difference:
    """How one tensor differs between two checkpoints.

    The last five fields are None unless elements were compared and found to differ.
    """

    tensor: str
    kind: Literal["only_in_a", "only_in_b", "shape", "dtype", "values"]
    description: str
    elements: int | None = None
    first_index: tuple[int, ...] | None = None
    largest_difference: float | None = None
    nan_only_in_a: int | None = None
    nan_only_in_b: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Diff:
    """The result of `diff`."""

    equal: bool
    tensors: int
    bytes: int
    differences: list[Difference]


@with_retry_budget
@on_nodes
def diff(
    a: PathOrUrl | State,
    b: PathOrUrl | State,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    a_layout: PathOrUrl | None = None,
    b_layout: PathOrUrl | None = None,
    base: PathOrUrl | None = None,
    dequantize: bool = False,
    quantize: PathOrUrl | None = None,
    skip_quantize: Sequence[str] = (),
    group_size: int | None = None,
    adapter: PathOrUrl | Sequence[PathOrUrl] | None = None,
    adapter_scale: float | Sequence[float] | None = None,
    merge_lora: bool = False,
    ray: str | None = None,
    memory: int | str | None = None,
    retry_for: float | str | None = None,
    a_storage: StorageOptions | None = None,
    b_storage: StorageOptions | None = None,
    progress: bool = False,
) -> Diff:
    """Compare the global tensors of two checkpoints, in any formats and layouts, by name.

    Either may be a dict of numpy arrays or torch tensors.
    Beside a published model, a trainer's checkpoint has the names that `to="hf"` gives it.
    Bits must be equal, unless `atol` or `rtol` is given: then |a - b| <= atol + rtol * |b|,
    and dtypes may differ. `a_layout` and `b_layout` describe bare files of ranks.
    `quantize`, `adapter`, `adapter_scale` and `merge_lora` change `a` first, as `convert` would.
    `dequantize` compares what the quantised weights of both mean. `base` says where the base of
    a delta has moved.
    """
    tolerance = None if atol is None and rtol is None else Tolerance(atol or 0.0, rtol or 0.0)
    if tolerance and not (tolerance.atol >= 0 and tolerance.rtol >= 0):
        raise UsageError("--atol and --rtol cannot be negative.")
    edits = {
        "quantize": quantize,
        "skip_quantize": skip_quantize,
        "group_size": group_size,
        "adapter": adapter,
        "adapter_scale": adapter_scale,
        "merge_lora": merge_lora,
    }
    a_options = Options.among(
        {"source_layout": a_layout, "source_storage": a_storage, "base": base} | edits
    )
    b_options = Options.among(
        {"source_layout": b_layout, "source_storage": b_storage, "base": base}
    )
    options = Options.among({"ray": ray_for([a, b], ray), "memory": memory})

    def attempt(predict: bool) -> Diff:
        second = open_source(b, b_options, predict=predict, needs_base=False)
        rounds = quantize or skip_quantize or group_size
        if rounds or adapter or merge_lora or a_options.adapter_scale is not None:
            own = a_options
            if base and second.bases and not open_source(a, own, needs_base=False).bases:
                own = structs.replace(own, base=None)
            first = lay_out(a, own, predict=predict, write=False).arrangement.checkpoint
        else:
            first = open_source(a, a_options, predict=predict, needs_base=not second.bases)
        if dequantize:
            from ray_reshard.compute.dequantize import dequantize_alike

            first, second = dequantize_alike(first, second)
        first, second = comparable(first, second)
        pairs = {
            name: (tensor, second.tensors[name])
            for name, tensor in first.tensors.items()
            if name in second.tensors and tensor.shape == second.tensors[name].shape
        }
        with resources_for(options, shown if progress else silent) as resources:
            for checkpoint in (first, second):
                check_comparisons(checkpoint, resources)
            found = compare(list(pairs.values()), (first, second), resources, tolerance)
        mismatches = {name: found[place] for place, name in enumerate(pairs) if place in found}
        names = first.tensors | second.tensors
        differences = [
            difference
            for name in names
            if (difference := _difference(name, first, second, mismatches.get(name), tolerance))
        ]
        compared = sum(tensor.nbytes for tensor, _ in pairs.values())
        return Diff(
            equal=not differences, tensors=len(names), bytes=compared, differences=differences
        )

    return predicting_first(attempt)


def _difference(
    name: str,
    first: Checkpoint,
    second: Checkpoint,
    mismatch: Mismatch | None,
    tolerance: Tolerance | None,
) -> Difference | None:
    a, b = first.tensors.get(name), second.tensors.get(name)
    if b is None:
        return Difference(tensor=name, kind="only_in_a", description=f"only in {first.url}")
    if a is None:
        return Difference(tensor=name, kind="only_in_b", description=f"only in {second.url}")
    if a.shape != b.shape:
        description = f"shape {list(a.shape)} against {list(b.shape)}"
        return Difference(tensor=name, kind="shape", description=description)
    values = None if mismatch is None else _of_values(name, a, mismatch, (first.url, second.url))
    if a.dtype == b.dtype or tolerance is not None:
        return values
    description = f"dtype {a.dtype} against {b.dtype}"
    if values is None:
        return Difference(tensor=name, kind="dtype", description=description)
    return replace(values, kind="dtype", description=f"{description}; {values.description}")


def _of_values(name: str, tensor: Tensor, mismatch: Mismatch, urls: tuple[str, str]) -> Difference:
    nans = "".join(
        f"; {count:,} {'is' if count == 1 else 'are'} NaN only in {url}"
        for count, url in zip(mismatch.nans, urls, strict=True)
        if count
    )
    return Difference(
        tensor=name,
        kind="values",
        description=f"{mismatch.count:,} of {tensor.size:,} elements differ, the first at "
        f"{list(mismatch.first_index)}; the largest difference is {mismatch.largest:.6g}{nans}",
        elements=mismatch.count,
        first_index=mismatch.first_index,
        largest_difference=mismatch.largest,
        nan_only_in_a=mismatch.nans[0],
        nan_only_in_b=mismatch.nans[1],
    )
