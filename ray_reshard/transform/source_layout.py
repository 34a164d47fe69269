"""Finishing a checkpoint that was joined from bare files of ranks."""

import re
from dataclasses import replace

from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.tensor import Fusion, Tensor
from ray_reshard.layout.rules import RuleLayout
from ray_reshard.transform.apply import undo
from ray_reshard.transform.model import Model
from ray_reshard.transform.preset import find_preset
from ray_reshard.transform.spec import parse_transforms
from ray_reshard.transform.survey import Survey

_EXPERT = re.compile(r"experts\.\d+\.")


def undo_source_layout(checkpoint: Checkpoint, layout: RuleLayout) -> Checkpoint:
    """Apply the inverses of the transforms of the layout that describes the source."""
    checkpoint = _with_expert_comparisons(checkpoint, layout.origin)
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
    if has_experts and (preset := find_preset(None, checkpoint.config)):
        Survey.of(Model(preset, checkpoint.config), checkpoint).require_experts(complete=True)
    return checkpoint


def _with_rank_order(checkpoint: Checkpoint) -> Checkpoint:
    """Note on each tensor that was joined without sections how many shards lie end to end.

    If it turns out to be fused, each of them has its share of every branch.
    """
    tensors = dict(checkpoint.tensors)
    for name, placement in checkpoint.placements.items():
        if (axis := placement.first_cut) is not None and not placement.sections:
            parts = placement.mesh.parts(placement.shard[axis])
            tensors[name] = replace(tensors[name], fusion=Fusion(axis, (), (), parts))
    return replace(checkpoint, tensors=tensors)


def _with_expert_comparisons(checkpoint: Checkpoint, origin: str) -> Checkpoint:
    """Ranks that number their own experts from 0 look like replicas. One tensor tells which."""
    experts = (item for item in checkpoint.tensors.items() if _EXPERT.search(item[0]))
    name, tensor = max(experts, key=lambda item: item[1].size, default=("", None))
    if tensor is None:
        return checkpoint
    problem = (
        f"{origin} makes tensor {name!r} of {checkpoint.url} a replica, but the ranks hold "
        "different values. If each numbers its own experts from 0, add "
        "spread: [{match: '*experts.{n}.*', over: <mesh axis>, local: true}]."
    )
    copies = [_replica(tensor, n) for n in sorted(set(tensor.pieces.replica.tolist()))]
    checks = [Comparison(tensor, copy, problem) for copy in copies[1:]]
    return replace(checkpoint, comparisons=[*checkpoint.comparisons, *checks])


def _replica(tensor: Tensor, number: int) -> Tensor:
    pieces = tensor.pieces.take(tensor.pieces.replica == number)
    pieces.replica[:] = 0
    return Tensor(tensor.shape, tensor.dtype, pieces)
