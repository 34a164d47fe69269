"""The edits that concern quantised weights. Their arithmetic is imported only if there are any."""

import logging
import math
from dataclasses import replace
from typing import TYPE_CHECKING

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.parameter import is_quantised
from ray_reshard.frameworks.framework import Request
from ray_reshard.model.bind import Weights
from ray_reshard.ops.casting import parse_dtype
from ray_reshard.ops.config import stated_quantisation
from ray_reshard.sharding.rules import RuleLayout

if TYPE_CHECKING:
    from ray_reshard.compute.schemes.scheme import Quantised

log = logging.getLogger(__name__)


def dequantized(checkpoint: Checkpoint, request: Request) -> Checkpoint:
    """Arithmetic on quantised weights starts from their values."""
    options = request.options
    computes = request.edits_model or request.averages
    if not options.dequantize and not (computes and may_be_quantised(checkpoint)):
        return checkpoint
    from ray_reshard.compute.dequantize import dequantize
    from ray_reshard.compute.schemes.recognising import recognise

    if not options.dequantize:
        if not ((found := recognise(checkpoint)).weights or found.misfits):
            return checkpoint
        if options.quantize is None:
            back = f" To get its form back, add --quantize {checkpoint.url}." * (not found.flat)
            log.info("%s is quantised, and the result is not.%s", checkpoint.url, back)
        return dequantize(checkpoint, parse_dtype(options.dtype) if options.dtype else None)
    return dequantize(checkpoint, parse_dtype(options.dtype or "bf16"))


def may_be_quantised(checkpoint: Checkpoint) -> bool:
    tensors = checkpoint.tensors.values()
    return bool(stated_quantisation(checkpoint)) or any(map(is_quantised, tensors))


def quantized(weights: Weights, request: Request, template: Checkpoint | None) -> Weights:
    """`template` is a quantised model to imitate."""
    from ray_reshard.compute import choosing, quantize, recipes

    options = request.options
    if template is None:
        scheme = str(options.quantize).lower()
        choice = choosing.default_choice(weights, scheme, options.skipped_modules)
        choice, recipe = recipes.recipe_for(scheme, choice, options.group_size)
    else:
        choice = choosing.choice_like(template, weights)
        recipe = choosing.recipe_like(template, choice)
    weights = choice.weights
    checkpoint = quantize.quantize(weights.checkpoint, recipe, choice.fusions)
    checkpoint = replace(checkpoint, quantization=recipes.summary(choice, recipe, checkpoint))
    if template is not None:
        checkpoint = choosing.with_calibration(checkpoint, template)
    return weights.holding(_standing_in(checkpoint, recipe.weights, request))


def with_packed_as_floats(
    checkpoint: Checkpoint, request: Request, *, for_model: bool
) -> Checkpoint | None:
    """Return the checkpoint with stand-ins, or None if it is in a scheme that no model can hold."""
    is_wanted = for_model or isinstance(request.layout, RuleLayout)
    if not (is_wanted and _may_be_packed(checkpoint)):
        return checkpoint
    from ray_reshard.compute.schemes.recognising import recognise

    found, writer = recognise(checkpoint), request.writer
    packed = [weight for weight in found.weights.values() if weight.scheme.is_packed]
    if writer.needs_plain_weights:
        for name in (*(weight.weight for weight in packed), *found.opaque):
            raise UnsupportedError(
                f"--to {writer.name} has no place for packed weights, such as {name!r} of "
                f"{checkpoint.url}. Add --dequantize, or use --to hf."
            )
    for name in found.opaque if for_model else ():
        is_cut = request.cuts_model or request.options.fuse
        if is_cut or (name not in found.unknown and not checkpoint.left_out.tensors):
            raise UnsupportedError(
                f"Tensor {name!r} of {checkpoint.url} cannot be {'cut' if is_cut else 'loaded'}: "
                f"{found.misfits[name]}. --to safetensors copies it as it is."
            )
    if found.opaque and for_model:
        name = found.opaque[0]
        log.warning("Copied %r and its like unchecked: %s.", name, found.misfits[name])
        return None
    return _standing_in(checkpoint, packed, request)


def _standing_in(
    checkpoint: Checkpoint, weights: "list[Quantised]", request: Request
) -> Checkpoint:
    """A layout file may have rules for the parts of a packed weight, which then hold."""
    from ray_reshard.compute.standins import with_stand_ins

    packed = [weight for weight in weights if weight.scheme.is_packed]
    if isinstance(layout := request.layout, RuleLayout):
        packed = [weight for weight in packed if layout.speaks_of(weight.weight, weight.stored)]
    return with_stand_ins(checkpoint, packed)


def packed_sizes(checkpoint: Checkpoint) -> dict[str, int]:
    """Return how many weights each tensor of codes holds, in the schemes that we know."""
    if not _may_be_packed(checkpoint):
        return {}
    from ray_reshard.compute.schemes.bitsandbytes import count_of_codes
    from ray_reshard.compute.schemes.recognising import recognise

    found = recognise(checkpoint)
    sizes = {weight.names["codes"]: math.prod(weight.shape) for weight in found.weights.values()}
    return sizes | {each.weight: count_of_codes(each) for each in found.flat if "weight" in each}


def _may_be_packed(checkpoint: Checkpoint) -> bool:
    if stated_quantisation(checkpoint).get("quant_method") not in (None, "fp8"):
        return True
    return any(t.ndim > 1 and "int" in t.dtype.name for t in checkpoint.tensors.values())
