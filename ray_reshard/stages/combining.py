"""From several inputs to one model. The arithmetic is imported only if it is asked for."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING

from ray_reshard.core.checkpoint import Checkpoint, Training
from ray_reshard.core.errors import LayoutError, UnsupportedError, UsageError, some_names
from ray_reshard.core.wrappers import is_training_state
from ray_reshard.frameworks.framework import Request
from ray_reshard.model.bind import Weights
from ray_reshard.ops.casting import parse_dtype
from ray_reshard.ops.changes import without
from ray_reshard.ops.config import computing_differences

if TYPE_CHECKING:
    from ray_reshard.stages.merging import Trained

log = logging.getLogger(__name__)


def taken_apart(
    sources: Sequence[Checkpoint], beside: Sequence[Checkpoint | None], request: Request
) -> "tuple[list[tuple[Checkpoint, Trained | None]], Request]":
    """Return each source's plain weights with its own adapter, and what they ask of the import."""
    parts: list[tuple[Checkpoint, Trained | None]] = [(source, None) for source in sources]
    if request.options.merge_lora:
        from ray_reshard.stages.merging import parted

        parts = list(map(parted, sources, beside))
    if len(parts) == 1:
        return parts, request
    from ray_reshard.compute.average import disagreement

    parts = [(_without_training_state(checkpoint), own) for checkpoint, own in parts]
    return parts, replace(request, is_mixed=disagreement([part[0] for part in parts]) is not None)


def _without_training_state(checkpoint: Checkpoint) -> Checkpoint:
    names = dict.fromkeys(filter(is_training_state, checkpoint.tensors))
    if names:
        log.warning(
            "Left out %s of %s: only weights are averaged.", some_names(names), checkpoint.url
        )
    return replace(without(checkpoint, names), training=Training())


def combined(
    models: "Sequence[tuple[Weights, Trained | None]]", adapter: Checkpoint | None, request: Request
) -> Weights:
    """Each source takes its own adapter, and their mean takes the one of --adapter."""
    options, (weights, _) = request.options, models[0]
    if len(models) == 1 and options.weights is not None:
        raise UsageError("--weights is for the mean of several sources, and there is only one.")
    if len(models) == 1 and not (options.merge_lora or adapter):
        return weights
    from ray_reshard.compute.average import average, checked_weights
    from ray_reshard.stages.merging import merged, of_saved

    dtype = parse_dtype(options.dtype or "bf16") if options.dtype or options.dequantize else None
    weights, *others = (merged(model, own, dtype) if own else model for model, own in models)
    if others:
        _require_one_architecture([each.checkpoint for each in (weights, *others)])
        shares = checked_weights(options.weights, len(models))
        checkpoints = [each.checkpoint for each in (weights, *others)]
        weights = weights.holding(average(checkpoints, shares))
    return merged(weights, of_saved(adapter), dtype) if adapter else weights


def _require_one_architecture(checkpoints: Sequence[Checkpoint]) -> None:
    """Equal shapes do not show that the weights have the same meaning."""
    if adapters := [each.url for each in checkpoints if each.parameters.adapters]:
        raise UnsupportedError(
            f"{adapters[0]} holds a LoRA adapter, and the mean of each factor is not the mean of "
            "their product. Average the merged models: add --merge-lora, or first merge each "
            "adapter into its base with convert --adapter."
        )
    for one, other in combinations([each for each in checkpoints if each.config], 2):
        if differences := computing_differences(one.config or {}, other.config or {}):
            raise LayoutError(
                f"The configs of {one.url} and {other.url} differ in {', '.join(differences[:5])}, "
                "so the two compute differently and their mean would be neither model. If you "
                "want it all the same, give them the same config.json."
            )
