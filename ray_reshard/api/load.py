"""`load`: one rank's tensors in memory, with no converted copy."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray_reshard.api.open import OpenCheckpoint
from ray_reshard.options import Options
from ray_reshard.stages.inputs import Sources
from ray_reshard.storage.urls import PathOrUrl, StorageOptions


def load(
    src: Sources,
    *,
    framework: str = "np",
    rank: int | None = None,
    to: str | None = None,
    layout: PathOrUrl | Mapping[str, Any] | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    fsdp: int | None = None,
    source_layout: PathOrUrl | None = None,
    source_release: str | None = None,
    base: PathOrUrl | None = None,
    model: PathOrUrl | None = None,
    config: PathOrUrl | None = None,
    fuse: bool | None = None,
    dtype: str | None = None,
    dequantize: bool = False,
    part: str | None = None,
    into: PathOrUrl | None = None,
    names: str | None = None,
    rename: Sequence[str] = (),
    ema: bool = False,
    keep_vocab: bool = False,
    quantize: PathOrUrl | None = None,
    skip_quantize: Sequence[str] = (),
    group_size: int | None = None,
    adapter: PathOrUrl | Sequence[PathOrUrl] | None = None,
    adapter_scale: float | Sequence[float] | None = None,
    merge_lora: bool = False,
    weights: Sequence[float] | None = None,
    method: str | None = None,
    density: float | None = None,
    seed: int | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    transforms: PathOrUrl | Sequence[Mapping[str, Any]] = (),
    memory: int | str | None = None,
    ray: str | None = None,
    retry_for: float | str | None = None,
    source_storage: StorageOptions | None = None,
) -> dict[str, Any]:
    """Return what `convert` would put in one rank's file, reading only what that rank needs.

    Without a layout or a degree, the tensors are whole. They are numpy arrays, with ml_dtypes'
    types for bfloat16 and fp8, or with `framework="pt"` torch tensors. `memory` bounds the
    buffers beside the result. Several sources stand for their mean, or with a `method` for what
    `merge` makes of them.
    """
    with OpenCheckpoint(src, Options.among(locals()), framework, rank) as opened:
        return opened.get_tensors()
