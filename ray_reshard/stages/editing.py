"""The edit stage: what the user asked to change, under the stored names and then the model's."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ray_reshard.compute.adapters.files import refuse_unmerged
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import FLOAT32, sources_of
from ray_reshard.core.dtypes import DType
from ray_reshard.core.errors import ReshardError, UsageError
from ray_reshard.core.omissions import silenced
from ray_reshard.core.patterns import pattern
from ray_reshard.core.sources import MemorySource
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.framework import Request
from ray_reshard.model.bind import Weights, bind
from ray_reshard.model.family import family_of
from ray_reshard.model.forms import with_branches, with_records_split
from ray_reshard.model.reconcile import with_transformed_counts
from ray_reshard.ops.apply import apply
from ray_reshard.ops.casting import cast_checkpoint, parse_dtype
from ray_reshard.ops.changes import select
from ray_reshard.ops.config import with_config
from ray_reshard.ops.spec import Transform, parse_transforms
from ray_reshard.sharding.rules import RuleLayout
from ray_reshard.stages.importing import from_framework_names, naming_of
from ray_reshard.stages.quantising import dequantized, quantized

log = logging.getLogger(__name__)


def selected(checkpoint: Checkpoint, request: Request) -> Checkpoint:
    """The edits that see the names of the source, and so come before the import."""
    options = request.options
    if (request.takes_model or request.edits_model) and not options.merge_lora:
        refuse_unmerged(checkpoint, is_given=bool(options.adapters))
    if checkpoint.config is not None:
        checkpoint = with_config(checkpoint, checkpoint.config)
    checkpoint = select(checkpoint, _listed(options.include), _listed(options.exclude))
    checkpoint = dequantized(checkpoint, request)
    checkpoint = _transformed(checkpoint, *request.transforms, request)
    for text in _listed(options.rename):
        checkpoint = apply(checkpoint, _renames(text, checkpoint), "--rename")
    return checkpoint


def _transformed(
    checkpoint: Checkpoint, entries: Sequence[Mapping[str, Any]], origin: str, request: Request
) -> Checkpoint:
    """Rows that are added for the ranks of a layout are padding, and no part of the vocabulary."""
    result = apply(checkpoint, parse_transforms(entries, origin), origin)
    layout = request.layout
    is_cut = isinstance(layout, RuleLayout) and layout.origin == origin and layout.mesh.size > 1
    return with_transformed_counts(checkpoint, result, rows=request.writes_model or not is_cut)


def _renames(text: str, checkpoint: Checkpoint) -> list[Transform]:
    """Without a `*`, OLD may also be a module, whose tensors all move."""
    old, found, new = (part.strip() for part in text.partition("="))
    if not (old and found) or "=" in new:
        raise UsageError(f"--rename takes OLD=NEW, as in 'value_head.*=score.*', not {text!r}.")
    if "*" not in old and not any(pattern(old).find(checkpoint.tensors)):
        old, new = (f"{part.removesuffix('.')}.*" if part else "*" for part in (old, new))
    return parse_transforms([{"op": "rename", "from": old, "to": new}], "--rename")


def _listed(patterns: str | list[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def edited(weights: Weights, request: Request, template: Checkpoint | None = None) -> Weights:
    """`template` is the model that --quantize names."""
    options, layout = request.options, request.layout
    if options.quantize is not None:
        weights = quantized(_cast(weights, request), request, template)
    if options.fuse is not None and not request.writer.takes_model:
        weights = _with_branches(weights, fused=options.fuse)
    if isinstance(layout, RuleLayout) and layout.spec.transforms:
        result = _transformed(weights.checkpoint, layout.spec.transforms, layout.origin, request)
        weights = weights.bound_anew(result) if request.writes_model else weights.holding(result)
    return _cast(weights, request) if options.quantize is None else weights


def _cast(weights: Weights, request: Request) -> Weights:
    options, checkpoint = request.options, weights.checkpoint
    if options.dtype is None and not options.dequantize:
        return weights
    dtype = parse_dtype(options.dtype or "bf16")
    if (
        weights.model
        or weights.match
        or not any(t.dtype == FLOAT32 for t in checkpoint.tensors.values())
    ):
        stays = weights.stays_float32(dtype)
    else:
        stays = _stays_float32_as_stored(checkpoint, dtype, request)
    return weights.holding(cast_checkpoint(checkpoint, dtype, stays))


def _stays_float32_as_stored(
    checkpoint: Checkpoint, dtype: DType, request: Request
) -> Callable[[str], bool]:
    """Ask the model about tensors that keep their stored names, so that all routes cast alike."""
    by_name = Weights(checkpoint).stays_float32(dtype)
    if checkpoint.config is None and checkpoint.naming is None and request.family is None:
        return by_name
    try:
        with silenced():
            if not naming_of(checkpoint, request.family or family_of(checkpoint.config)):
                return bind(checkpoint, request.family).stays_float32(dtype)
            # Each tensor gets a source of its own, which shows in what the import makes of it.
            sources, marked = [*checkpoint.sources], {}
            for name, tensor in checkpoint.tensors.items():
                marked[name] = Tensor.stored(len(sources), 0, tensor.shape, tensor.dtype)
                sources.append(MemorySource(name, b""))
            probe = replace(checkpoint, tensors=marked, sources=sources, comparisons=[])
            probe = from_framework_names(probe, request.family)
            stays = bind(probe, request.family).stays_float32(dtype)
    except ReshardError:
        return by_name
    origins = sources_of(tensor for name, tensor in probe.tensors.items() if stays(name))
    kept = {probe.sources[number].url for number in origins}
    return lambda name: name in kept or by_name(name)


def _with_branches(weights: Weights, *, fused: bool) -> Weights:
    apart = with_records_split(weights.checkpoint)
    result = weights if apart is weights.checkpoint else weights.bound_anew(apart)
    if model := result.required_model("--fuse") if fused else result.model:
        result = result.holding(with_branches(model, apart, fused=fused))
    if not fused and result.checkpoint.tensors is weights.checkpoint.tensors:
        log.warning("--unfuse found nothing in %s that is known to be fused.", apart.url)
    return result
