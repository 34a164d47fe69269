"""Finishing a checkpoint that was joined from bare files of ranks."""

import re
from dataclasses import replace

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.tensor import Fusion
from ray_reshard.model.building import model_of
from ray_reshard.model.check import require_counted_experts
from ray_reshard.model.family import family_of
from ray_reshard.model.placing import Places
from ray_reshard.ops.apply import undo
from ray_reshard.ops.spec import parse_transforms
from ray_reshard.sharding.rules import RuleLayout

_EXPERT = re.compile(r"experts\.\d+\.")


def undo_source_layout(checkpoint: Checkpoint, layout: RuleLayout) -> Checkpoint:
    """Apply the inverses of the transforms of the layout that describes the source."""
    comparisons = [*checkpoint.comparisons, *layout.replica_checks(checkpoint)]
    checkpoint = replace(checkpoint, comparisons=comparisons)
    if steps := parse_transforms(layout.spec.transforms, layout.origin):
        checkpoint = undo(_with_rank_order(checkpoint), steps, layout.origin)
        tensors = {
            name: replace(tensor, fusion=None)
            if tensor.fusion and not tensor.fusion.sizes
            else tensor
            for name, tensor in checkpoint.tensors.items()
        }
        checkpoint = replace(checkpoint, tensors=tensors)
    has_experts = any(map(_EXPERT.search, checkpoint.tensors))
    if has_experts and (family := family_of(checkpoint.config)):
        model = model_of(family, checkpoint.config, checkpoint)
        require_counted_experts(Places.of(model, checkpoint))
    return checkpoint


def _with_rank_order(checkpoint: Checkpoint) -> Checkpoint:
    """Note on each tensor that was joined without sections how many shards lie end to end.

    If it turns out to be fused, each of them has its share of every branch.
    """
    tensors = dict(checkpoint.tensors)
    for name, placement in checkpoint.placements.items():
        if (axis := placement.main_cut) is not None and not placement.sections:
            parts = placement.mesh.parts(placement.shard[axis])
            tensors[name] = replace(tensors[name], fusion=Fusion(axis, (), (), parts))
    return replace(checkpoint, tensors=tensors)
