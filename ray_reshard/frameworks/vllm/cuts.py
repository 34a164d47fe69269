"""Which ranks hold what of each key."""

from dataclasses import replace

from ray_reshard.core import remap
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import Placement
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.vllm.keys import Release
from ray_reshard.model.degrees import placement_of
from ray_reshard.model.structure import Block, Slot

PAD_TO = 64
SUMMED = "w2_bias"
"""The ranks' results are added, so the first has this bias, and the others have zeros."""

Stages = tuple[int, ...]


def mesh_of(tp: int, pp: int) -> Mesh:
    return Mesh.of({"pp": pp, "tp": tp} if pp > 1 else {"tp": tp})


def placed(mesh: Mesh, slot: Slot | None, ndim: int, stages: Stages, pad_to: int) -> Placement:
    only = (("pp", stages),) if "pp" in mesh.names else ()
    if slot is None:
        return replace(Placement.replicated(mesh, ndim), only=only)
    return placement_of(mesh, slot, ndim, only, pad_to)


def side_by_side(slot: Slot, tp: int) -> Slot:
    """Return the slot of all the ranks' copies of a summed bias, as one tensor."""
    experts, width = slot.shape or ()
    return replace(slot, shape=(experts, width and width * tp), cut=1, shares=slot.shares[:1])


def with_zeros_beside(bias: Tensor, tp: int) -> Tensor:
    return remap.pad(bias, 1, bias.shape[1] * tp)


def stages_of(release: Release, block: Block, count: int) -> Stages:
    every = tuple(range(count))
    if block.is_tower:
        return every if release.has("tower_everywhere") else (0,)
    if block.layers and block.layer is not None:
        return (_stage_of_layer(block.layer, block.layers.count, count),)
    end = "embedding" if block.stage == 0 else "head" if block.kind == "head" else "norm"
    return every if release.has(f"{end}_everywhere") else (every[block.stage or 0],)


def _stage_of_layer(layer: int, layers: int, stages: int) -> int:
    """The layers that are left over go to the stages just before the last."""
    each, left = divmod(layers, stages)
    for stage in range(stages - 1):
        layer -= each + (stage >= stages - 1 - left)
        if layer < 0:
            return stage
    return stages - 1
