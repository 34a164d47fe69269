"""From the parameters of a model to one tensor for each of Megatron's layers and experts."""

import logging
from dataclasses import replace

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import UnsupportedError, some_names
from ray_reshard.frameworks.megatron import BLOCKS, hybrid, parts, storing
from ray_reshard.frameworks.megatron.keys import BESIDE_TOWER, HEAD, Key
from ray_reshard.frameworks.megatron.norms import warn_of_shifts
from ray_reshard.frameworks.megatron.parts import Part
from ray_reshard.frameworks.megatron.storing import Slices
from ray_reshard.mapping import block_map
from ray_reshard.mapping.block_map import Routes
from ray_reshard.mapping.parameters import shared_weights, to_framework
from ray_reshard.model.forms import with_branches
from ray_reshard.model.structure import Model

log = logging.getLogger(__name__)


def as_slices(model: Model, checkpoint: Checkpoint) -> tuple[Checkpoint, Slices]:
    checkpoint = with_branches(model, checkpoint, fused=False)
    checkpoint = replace(checkpoint, comparisons=[*checkpoint.comparisons])
    tensors = dict(checkpoint.tensors)
    for copy, original in shared_weights(model, tensors).items():
        if copy in tensors:
            kept, dropped = (original, tensors[original]), (copy, tensors.pop(copy))
            storing.require_equal(checkpoint, kept, dropped)
    if computed := [name for name in tensors if name.endswith(".rotary_emb.inv_freq")]:
        log.warning("Left out %s: Megatron computes them.", some_names(computed))
    checkpoint = replace(
        checkpoint, tensors={n: t for n, t in tensors.items() if n not in computed}
    )
    routes = Routes(block_map.load(BLOCKS), model)
    checkpoint = to_framework(routes, checkpoint)
    warn_of_shifts(routes, checkpoint)
    slices = {Key.of(name): tensor for name, tensor in checkpoint.tensors.items()}
    parts.require_parts(slices, model, checkpoint.url)
    _require_all_biases_or_none(slices, checkpoint.url)
    if parts.is_whole(slices) and not (model.tied or Key(HEAD) in slices):
        checkpoint = checkpoint.differing(
            f"{checkpoint.url} has no head, which its config does not tie. Megatron always builds "
            "one, so the flags tie it to the embedding, and it is not the head that was trained."
        )
    return checkpoint, slices


def as_built(routes: Routes, slices: Slices) -> Slices:
    """Put the layers where the model that Megatron-Bridge builds for the family has them."""
    scope = routes.scope()
    if scope.truth("hybrid"):
        slices = hybrid.as_hybrid(slices, paired=not scope.truth("single_mixers"))
    if scope.truth("tower"):
        return {k if k.in_tower else k._replace(outer=BESIDE_TOWER): t for k, t in slices.items()}
    return slices


def _require_all_biases_or_none(slices: Slices, url: str) -> None:
    shown = parts.shown_by(slices) & {Part.OUTPUT_BIAS, Part.MLP_BIAS, Part.EXPERT_BIAS}
    if len(shown) == 1 and parts.is_whole(slices):
        raise UnsupportedError(
            f"{url} has {shown.pop().noun}, but not a bias in every linear layer. Megatron has "
            "them in all, in QKV alone or in none, and would ignore these. Add zeros to the rest."
        )
