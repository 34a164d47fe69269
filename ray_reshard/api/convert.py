"""`convert`, `average` and `merge`: writing a target from one checkpoint, or from several."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray_reshard.core.errors import UsageError
from ray_reshard.core.sources import State
from ray_reshard.options import Options
from ray_reshard.running import on_nodes, ray_for
from ray_reshard.runtime import progress as progress_styles
from ray_reshard.runtime.progress import shown, silent
from ray_reshard.stages.inputs import listed
from ray_reshard.stages.merging import merge_of
from ray_reshard.storage.urls import PathOrUrl, StorageOptions
from ray_reshard.target.conversion import Report, run_conversion


@on_nodes
def convert(
    src: PathOrUrl | State,
    dst: PathOrUrl,
    *,
    to: str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    fsdp: int | None = None,
    layout: PathOrUrl | Mapping[str, Any] | None = None,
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
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    transforms: PathOrUrl | Sequence[Mapping[str, Any]] = (),
    max_shard_size: int | str | None = None,
    carry: Sequence[str] = (),
    drop_optimizer: bool = False,
    overwrite: bool = False,
    check_replicas: bool = False,
    check_finite: bool = False,
    ranks_per_node: int | None = None,
    node_order: Sequence[str] = (),
    ray: str | None = None,
    memory: int | str | None = None,
    retry_for: float | str | None = None,
    source_storage: StorageOptions | None = None,
    target_storage: StorageOptions | None = None,
    progress: bool = False,
) -> Report:
    """Write the checkpoint at `src` to the folder `dst`, in another layout or format.

    `src` may also be a dict of numpy arrays or torch tensors.
    The keywords are the options of `ray-reshard convert`. `fuse=False` is `--unfuse`.
    A run that was stopped is resumed, and a finished one is not repeated.
    Raises a ReshardError, whose message says what to do, for anything that the input causes.
    """
    ray = ray_for([src], ray)
    options = Options.among(locals())
    style = progress_styles.shown if progress else progress_styles.silent
    return run_conversion(src, dst, options, style, distrust=overwrite)


@on_nodes
def average(
    sources: Sequence[PathOrUrl | State],
    dst: PathOrUrl,
    *,
    weights: Sequence[float] | None = None,
    to: str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    fsdp: int | None = None,
    layout: PathOrUrl | Mapping[str, Any] | None = None,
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
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    transforms: PathOrUrl | Sequence[Mapping[str, Any]] = (),
    max_shard_size: int | str | None = None,
    carry: Sequence[str] = (),
    drop_optimizer: bool = False,
    overwrite: bool = False,
    check_replicas: bool = False,
    check_finite: bool = False,
    ranks_per_node: int | None = None,
    node_order: Sequence[str] = (),
    ray: str | None = None,
    memory: int | str | None = None,
    retry_for: float | str | None = None,
    source_storage: StorageOptions | None = None,
    target_storage: StorageOptions | None = None,
    progress: bool = False,
) -> Report:
    """Write the mean of checkpoints in any formats and layouts to the folder `dst`.

    `weights` are divided by their sum. The other keywords are those of `convert`.
    """
    sources = listed(sources)
    ray = ray_for(sources, ray)
    options = Options.among(locals())
    if len(sources) < 2:
        raise UsageError("average takes two sources or more, and then the target.")
    return run_conversion(sources, dst, options, shown if progress else silent, distrust=overwrite)


@on_nodes
def merge(
    sources: Sequence[PathOrUrl],
    dst: PathOrUrl,
    *,
    method: str | None = None,
    weights: Sequence[float] | None = None,
    density: float | None = None,
    seed: int | None = None,
    to: str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    fsdp: int | None = None,
    layout: PathOrUrl | Mapping[str, Any] | None = None,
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
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    transforms: PathOrUrl | Sequence[Mapping[str, Any]] = (),
    max_shard_size: int | str | None = None,
    carry: Sequence[str] = (),
    drop_optimizer: bool = False,
    overwrite: bool = False,
    check_replicas: bool = False,
    check_finite: bool = False,
    ranks_per_node: int | None = None,
    node_order: Sequence[str] = (),
    ray: str | None = None,
    memory: int | str | None = None,
    retry_for: float | str | None = None,
    source_storage: StorageOptions | None = None,
    target_storage: StorageOptions | None = None,
    progress: bool = False,
) -> Report:
    """Merge checkpoints in any formats and layouts, or adapters, into the folder `dst`.

    `method` is "linear", which is the default, "slerp", or one that adds the sources' differences
    from `base` to it: "task-arithmetic", "ties", "dare" or "dare-ties". `density` is the share of
    each difference that the last three keep. The other keywords are those of `convert`.
    """
    options = Options.among(locals() | {"method": method or "linear"})
    merge_of(options, len(listed(sources)))
    return run_conversion(sources, dst, options, shown if progress else silent, distrust=overwrite)
