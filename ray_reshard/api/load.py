"""`load`: one rank's tensors in memory, with no converted copy."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from ray_reshard.core.errors import UsageError
from ray_reshard.options import Options
from ray_reshard.pipeline import lay_out
from ray_reshard.running import on_nodes, predicting_first, resources_for, urls_read
from ray_reshard.runtime.arrays import read_arrays
from ray_reshard.runtime.compare import check_comparisons
from ray_reshard.runtime.progress import silent
from ray_reshard.runtime.source_checksums import check_receipts
from ray_reshard.stages.inputs import Sources
from ray_reshard.storage.retries import with_retry_budget
from ray_reshard.storage.urls import PathOrUrl, StorageOptions


@with_retry_budget
@on_nodes
def load(
    src: Sources,
    *,
    rank: int | None = None,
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
    adapter: PathOrUrl | Sequence[PathOrUrl] | None = None,
    adapter_scale: float | Sequence[float] | None = None,
    merge_lora: bool = False,
    weights: Sequence[float] | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    transforms: PathOrUrl | Sequence[Mapping[str, Any]] = (),
    memory: int | str | None = None,
    ray: str | None = None,
    retry_for: float | str | None = None,
    source_storage: StorageOptions | None = None,
) -> dict[str, NDArray[Any]]:
    """Return what `convert` would put in one rank's file, reading only what that rank needs.

    Without a layout or a degree, the tensors are whole. bfloat16 and fp8 are ml_dtypes' types.
    `memory` bounds the buffers beside the result. Several sources stand for their mean.
    """
    options = Options.among(locals())

    def attempt(predict: bool) -> dict[str, NDArray[Any]]:
        arrangement = lay_out(src, options, predict=predict, write=False).arrangement
        checkpoint, ranks = arrangement.checkpoint, arrangement.mesh.size
        if rank not in range(ranks) and not (rank is None and ranks == 1):
            raise UsageError(f"rank is {rank!r}, but the layout has ranks 0 to {ranks - 1}.")
        with resources_for(options, silent) as resources:
            check_comparisons(checkpoint, resources)
            check_receipts(checkpoint, urls_read(src, options), resources, parts=ranks)
        shards = arrangement.shards_of(rank or 0)
        arrays = read_arrays(shards, checkpoint.sources, checkpoint.predictions, resources.memory)
        return {shard.name: array for shard, array in zip(shards, arrays, strict=True)}

    return predicting_first(attempt)
