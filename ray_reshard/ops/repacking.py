"""The last step of sharding: each stand-in gives way to its packed parts, placed as it was."""

from collections.abc import Mapping
from dataclasses import replace

from ray_reshard.core.errors import LayoutError
from ray_reshard.core.packed import packed_of
from ray_reshard.core.parameter import part_name
from ray_reshard.ops.changes import Changes, changed
from ray_reshard.ops.packing import parts_of
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.cut_checks import placed_part


def repacked(arrangement: Arrangement) -> Arrangement:
    checkpoint = arrangement.checkpoint
    if not checkpoint.has_stand_ins:
        return arrangement
    for check in checkpoint.comparisons:
        if any(packed_of(side, checkpoint.sources) for side in (check.first, check.second)):
            raise LayoutError(
                f"{checkpoint.url} has a packed weight that its config ties to another, or whose "
                "vocabulary is padded. Correct the config, or add --dequantize."
            )
    placements, stored_names = dict(arrangement.placements), dict(arrangement.stored_names)
    checks = list(checkpoint.comparisons)
    order: Mapping[str, object] = {}
    changes: Changes = {}
    for name, tensor in checkpoint.tensors.items():
        if (packed := packed_of(tensor, checkpoint.sources)) is None:
            continue
        placement, local = placements.pop(name), stored_names.pop(name, None)
        changes[name], order = {}, packed.order
        for part in parts_of(checkpoint, name, packed, checks):
            changes[name][new := part_name(name, part.leaf)] = part.tensor
            placements[new] = placed_part(new, tensor.shape, placement, part)
            stored_names |= {new: part_name(local, part.leaf)} if local else {}
    tensors = (checkpoint := changed(checkpoint, changes)).tensors
    if tensors.keys() <= order.keys():
        tensors = {name: tensors[name] for name in order if name in tensors}
    checkpoint = replace(checkpoint, tensors=tensors, comparisons=checks, has_stand_ins=False)
    return Arrangement(checkpoint, arrangement.mesh, placements, stored_names)
