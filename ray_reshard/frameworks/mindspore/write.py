"""Writing a .ckpt file for each rank, and the strategy that describes them."""

import logging
import math
from dataclasses import replace

from ray_reshard.containers.options import WriteOptions
from ray_reshard.core.errors import LayoutError, UnsupportedError, some_names
from ray_reshard.core.placement import CutError, Placement
from ray_reshard.core.shard import FileImage
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.mindspore import records, storable_values, strategy
from ray_reshard.frameworks.mindspore.strategy import Stages, StrategyEntry, cut_of
from ray_reshard.sharding.arrangement import Arrangement

log = logging.getLogger(__name__)


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    for name, tensor in arrangement.checkpoint.tensors.items():
        _require_storable(name, tensor)
    arrangement = _with_even_storage(arrangement)
    ranks = replace(arrangement, stored_names={}).shards_by_rank()
    if idle := [rank for rank, shards in enumerate(ranks) if not shards]:
        raise LayoutError(
            f"The layout gives rank {idle[0]} no tensor, and MindSpore cannot load an empty file. "
            "Use fewer pipeline stages."
        )
    values = storable_values(arrangement.checkpoint)
    plain = b"".join(map(records.value_record, values, values.values()))
    images = [
        FileImage(
            f"rank_{rank}/checkpoint_{rank}.ckpt",
            [plain, *(segment for shard in shards for segment in records.segments(shard))],
        )
        for rank, shards in enumerate(ranks)
    ]
    described = strategy.encode(_stages(arrangement))
    return [*images, FileImage("strategy.ckpt", [described], marker=True)]


def _require_storable(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in records.DTYPE_NAMES:
        problem = f"is {tensor.dtype}, which MindSpore cannot load. Dequantize or cast it"
    elif tensor.size == 0:
        problem = "is empty, and MindSpore cannot load an empty tensor. Use another format"
    elif "-" in name:
        problem = "has a '-' in its name, which MindSpore takes for a pipeline stage. Rename it"
    else:
        return
    raise UnsupportedError(f"Tensor {name!r} {problem}, or leave it out with --exclude.")


def _with_even_storage(arrangement: Arrangement) -> Arrangement:
    """Take the optimizer shard from tensors whose rows it does not divide, as MindSpore does."""
    placements, tensors = dict(arrangement.placements), arrangement.checkpoint.tensors
    uneven = []
    for name, placement in arrangement.placements.items():
        shape, mesh = placement.padded(tensors[name].shape), placement.mesh
        if placement.storage and shape:
            parts = mesh.parts(placement.storage) * mesh.parts(placement.shard[0])
            if shape[0] % parts:
                placements[name] = replace(placement, storage=())
                uneven += [name] if tensors[name].size > 1 else []
    if uneven:
        log.warning(
            "MindSpore has only equal shards, so %s is not sharded for storage (--fsdp): the "
            "number of ranks does not divide its rows.",
            some_names(uneven),
        )
    return replace(arrangement, placements=placements)


def _stages(arrangement: Arrangement) -> Stages:
    holders = {
        placement: {rank for rank, _ in placement.holders()}
        for placement in set(arrangement.placements.values())
    }
    size = _stage_size(holders, arrangement.mesh.size)
    stages_of = {p: sorted({rank // size for rank in ranks}) for p, ranks in holders.items()}
    stages: Stages = {stage: {} for stage in range(arrangement.mesh.size // size)}
    for name, tensor in arrangement.checkpoint.tensors.items():
        placement = arrangement.placements[name]
        for stage in stages_of[placement]:
            try:
                cut = cut_of(placement, tensor.shape, range(stage * size, (stage + 1) * size))
            except CutError as error:
                raise LayoutError(
                    f"Tensor {name!r} of shape {list(tensor.shape)} cannot be written for "
                    f"MindSpore: {error}."
                ) from None
            stages[stage][name] = StrategyEntry(cut, placement.padded(tensor.shape))
    return {stage: _without_scalars(entries) or entries for stage, entries in stages.items()}


def _stage_size(holders: dict[Placement, set[int]], rank_count: int) -> int:
    """Return the length of the longest aligned runs of ranks that hold the same names."""
    edges = {
        edge
        for ranks in holders.values()
        for rank in ranks
        for edge, neighbour in ((rank, rank - 1), (rank + 1, rank + 1))
        if neighbour not in ranks
    }
    return math.gcd(rank_count, *edges)


def _without_scalars(entries: dict[str, StrategyEntry]) -> dict[str, StrategyEntry]:
    """Leave scalars out of a strategy.

    MindSpore's converter copies what a strategy omits, and fails on an entry for a scalar.
    """
    return {name: parameter for name, parameter in entries.items() if parameter.shape}
