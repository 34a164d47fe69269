"""Writing a .ckpt file for each rank, and the strategy that describes them."""

import math
from dataclasses import replace

from ray_reshard.core.errors import LayoutError, UnsupportedError
from ray_reshard.core.placement import CutError, Placement
from ray_reshard.core.shard import FileImage
from ray_reshard.core.tensor import Tensor
from ray_reshard.formats.entries import WriteOptions
from ray_reshard.formats.mindspore import records, strategy
from ray_reshard.formats.mindspore.cuts import cut_of
from ray_reshard.formats.mindspore.strategy import Parameter, Stages
from ray_reshard.layout.arrangement import Arrangement


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    for name, tensor in arrangement.checkpoint.tensors.items():
        _require_storable(name, tensor)
    ranks = replace(arrangement, stored_names={}).shards_by_rank()
    if idle := [rank for rank, shards in enumerate(ranks) if not shards]:
        raise LayoutError(
            f"The layout gives rank {idle[0]} no tensor, and MindSpore cannot load an empty file. "
            "Use fewer pipeline stages."
        )
    images = [
        FileImage(
            f"rank_{rank}/checkpoint_{rank}.ckpt",
            [segment for shard in shards for segment in records.segments(shard)],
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
            stages[stage][name] = Parameter(cut, placement.padded(tensor.shape))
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


def _without_scalars(entries: dict[str, Parameter]) -> dict[str, Parameter]:
    """MindSpore's converter copies what a strategy omits, and fails on an entry for a scalar."""
    return {name: parameter for name, parameter in entries.items() if parameter.shape}
