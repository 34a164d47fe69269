"""From several inputs to one model. The arithmetic is imported only if it is asked for."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING

from ray_reshard.core.checkpoint import Checkpoint, Training
from ray_reshard.core.errors import LayoutError, UnsupportedError, UsageError
from ray_reshard.core.omissions import TRAINERS_STATE, leave_out_routinely
from ray_reshard.core.wrappers import is_training_state
from ray_reshard.frameworks.framework import Request
from ray_reshard.model.bind import Weights
from ray_reshard.model.reconcile import untied
from ray_reshard.model.spec import ties_head
from ray_reshard.model.table import TIE
from ray_reshard.ops.changes import without
from ray_reshard.ops.config import computing_differences
from ray_reshard.options import Options
from ray_reshard.stages.inputs import Inputs
from ray_reshard.stages.merging import merge_of

if TYPE_CHECKING:
    from ray_reshard.compute.adapters.adapter import Adapter

log = logging.getLogger(__name__)


def taken_apart(
    sources: Sequence[Checkpoint], inputs: Inputs, request: Request
) -> "tuple[list[tuple[Checkpoint, Adapter | None]], Request]":
    """Return each source's plain weights with its own adapter, and what they ask of the import."""
    if len(sources) > 1 and request.writer.takes_adapter:
        return [(_mean_of_adapters(sources, inputs.sources, request.options), None)], request
    if len(sources) == 1 and request.options.weights is not None:
        raise UsageError("--weights is for the mean of several sources, and there is only one.")
    parts: list[tuple[Checkpoint, Adapter | None]] = [(source, None) for source in sources]
    for n, beside in enumerate(inputs.beside[: len(sources) - inputs.has_base]):
        if beside or request.options.merge_lora:
            parts[n] = _with_own_adapter(sources[n], beside)
    if len(parts) == 1:
        return parts, request
    from ray_reshard.compute.merge import disagreement

    parts = [(_without_training_state(checkpoint), own) for checkpoint, own in parts]
    models = [checkpoint for checkpoint, _ in parts]
    _refuse_factors(models)
    configs = [model.config for model in models if model.config]
    ties = {config.get(TIE) if (tie := ties_head(config)) is None else tie for config in configs}
    return parts, replace(request, is_mixed=len(ties) > 1 or disagreement(models) is not None)


def _with_own_adapter(
    source: Checkpoint, beside: Checkpoint | None
) -> "tuple[Checkpoint, Adapter]":
    from ray_reshard.compute.adapters.adapter import taken_from
    from ray_reshard.compute.adapters.live import with_trained_class

    if beside is not None:
        return source, _saved(beside, source)
    base, adapter = taken_from(source)
    return with_trained_class(base, adapter), adapter


def _saved(checkpoint: Checkpoint, base: Checkpoint) -> "Adapter":
    from ray_reshard.compute.adapters.adapter import Adapter

    adapter = Adapter.of(checkpoint, base=base)
    adapter.require_mergeable(with_base=False)
    return adapter


def _mean_of_adapters(
    sources: Sequence[Checkpoint], runs: Sequence[Checkpoint], options: Options
) -> Checkpoint:
    """Return one saved adapter. `runs` are the sources as read, with their optimizers."""
    from ray_reshard.compute.adapters.adapter import Adapter, holds_base
    from ray_reshard.compute.adapters.averaging import mean_adapter
    from ray_reshard.compute.average import checked_weights

    shares = checked_weights(options.weights, len(sources))
    adapters = [Adapter.of(source, run=run) for source, run in zip(sources, runs, strict=True)]
    for source in filter(holds_base, sources):
        log.info("Left out the base's weights in %s: only adapters are averaged.", source.url)
    checks = [check for adapter in adapters for check in adapter.comparisons()]
    first = replace(sources[0], comparisons=checks, training=Training())
    mean = mean_adapter(first, adapters, shares)
    return replace(first, tensors=mean.saved(), adapter_config=mean.document)


def _without_training_state(checkpoint: Checkpoint) -> Checkpoint:
    names = dict.fromkeys(filter(is_training_state, checkpoint.tensors))
    leave_out_routinely(names, "only weights are averaged", kind=TRAINERS_STATE)
    return replace(without(checkpoint, names), training=Training())


def _refuse_factors(checkpoints: Sequence[Checkpoint]) -> None:
    if adapters := [each.url for each in checkpoints if each.parameters.adapters]:
        raise UnsupportedError(
            f"{adapters[0]} holds a LoRA adapter, and the mean of each factor is not the mean of "
            "their product. Use --to peft for an adapter that is their mean. Or average the merged "
            "models: add --merge-lora, or first merge each with convert --adapter. The command "
            "merge takes adapters as sources, with their model as --base."
        )


def combined(
    models: "Sequence[tuple[Weights, Adapter | None]]", inputs: Inputs, request: Request
) -> Weights:
    """Each source takes its own adapter, and their merge takes those of --adapter."""
    options, whole = request.options, inputs.sources[0]
    merged = [
        _merged(model, [(own, 1.0)], whole, options) if own else model for model, own in models
    ]
    weights = (
        _one_of(merged, options, len(merged) - inputs.has_base) if len(merged) > 1 else merged[0]
    )
    if not inputs.adapters:
        return weights
    adapters = (_saved(checkpoint, whole) for checkpoint in inputs.adapters)
    return _merged(weights, list(zip(adapters, options.strengths, strict=True)), whole, options)


def _merged(
    weights: Weights, adapters: "list[tuple[Adapter, float]]", whole: Checkpoint, options: Options
) -> Weights:
    """`whole` is the source before --part took a part of it."""
    from ray_reshard.compute.adapters.live import for_part
    from ray_reshard.compute.adapters.merging import merged

    if options.part:
        adapters = [(for_part(adapter, whole, options.part), each) for adapter, each in adapters]
    return merged(weights, adapters, is_cast=bool(options.dtype or options.dequantize))


def _one_of(models: list[Weights], options: Options, count: int) -> Weights:
    """Merge so many sources, and the base that may follow them."""
    from ray_reshard.compute.merge import merge

    _require_one_architecture([each.checkpoint for each in models])
    how = merge_of(options, count)
    if len({frozenset(each.ties) for each in models}) > 1:
        tied = [each.checkpoint.url for each in models if each.ties]
        models = [untied(each) or each if each.ties else each for each in models]
        if not any(each.ties for each in models):
            log.info("Not all sources tie weights as %s does, so their mean does not.", tied[0])
    first = models[0]

    def own_name(name: str) -> str:
        return first.ties.get(name, name).removeprefix(first.wrapper)

    return first.holding(merge([each.checkpoint for each in models], how, own_name))


def _require_one_architecture(checkpoints: Sequence[Checkpoint]) -> None:
    """Equal shapes do not show that the weights have the same meaning."""
    for one, other in combinations([each for each in checkpoints if each.config], 2):
        if differences := computing_differences(one.config or {}, other.config or {}):
            raise LayoutError(
                f"The configs of {one.url} and {other.url} differ in {', '.join(differences[:5])}, "
                "so the two compute differently and their mean would be neither model. If you "
                "want it all the same, give them the same config.json."
            )
