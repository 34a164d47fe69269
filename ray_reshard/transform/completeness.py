"""Weights that a model lacks, which a framework would fill with random values when it loads."""

import logging
from collections import defaultdict
from collections.abc import Iterator

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import LayoutError, some_names
from ray_reshard.transform.model import Model, template_of

log = logging.getLogger(__name__)

_Numbers = tuple[str, ...]
"""A layer's number, and in an expert that of the expert."""


def require_whole_layers(model: Model, checkpoint: Checkpoint) -> None:
    """Refuse a layer or an expert that lacks a weight which the others of its kind have.

    A preset cannot tell: it also lists the weights that only some of its family's models have.
    """
    held = _weights_by_place(model, checkpoint)
    with_experts = {at[:1] for at in held if len(at) > 1}
    first_alike = {(len(at), at in with_experts, names): at for at, names in reversed(held.items())}
    for (*kind, names), at in reversed(first_alike.items()):
        for *other_kind, others in first_alike:
            if names < others or (kind == other_kind and not others <= names):
                missing = [_numbered(template, at) for template in sorted(others - names)]
                raise LayoutError(
                    f"Tensor {some_names(missing)} is missing from {checkpoint.url}, though other "
                    f"{'experts' if at[1:] else 'layers'} have its like. Check that the source is "
                    "complete. To write a part of a model, select it with --include or --exclude."
                )


def warn_of_missing_ends(model: Model, checkpoint: Checkpoint) -> None:
    """These are no errors, since a base model has no head and a preset may list alternatives."""
    outside_layers = (name for name in checkpoint.tensors if template_of(name)[0] == name)
    held = {model.full_name(model.own_name(name) or name) for name in outside_layers}
    tied = model.preset.tied
    for name, entry in (model.preset.first | model.preset.last).items():
        is_head = tied is not None and name == tied.head
        if entry and entry.shape and name not in held and not (is_head and model.is_tied):
            log.warning(
                "%s has no %r%s: a model with that tensor would start from random values.",
                checkpoint.url,
                name,
                ", and the config does not tie it to the embedding" if is_head else "",
            )


def _weights_by_place(model: Model, checkpoint: Checkpoint) -> dict[_Numbers, frozenset[str]]:
    """Leave out buffers, scales, and the layers for multi-token prediction, which hold more."""
    layers = model.size("layers")
    held: defaultdict[_Numbers, set[str]] = defaultdict(set)
    for name in checkpoint.tensors:
        template, numbers = template_of(name)
        slot = model.slot(template)
        if numbers and slot and slot.shape and (layers is None or int(numbers[0]) < layers):
            held[tuple(numbers)].update(_unfused(model, template))
    return {at: frozenset(names) for at, names in held.items()}


def _unfused(model: Model, template: str) -> Iterator[str]:
    """Branches whose dtypes differ stay apart, even where those of other layers are fused."""
    *outer, module, leaf = template.split(".")
    for branch in model.preset.branches.get(module) or [module]:
        yield ".".join([*outer, branch, leaf])


def _numbered(template: str, numbers: _Numbers) -> str:
    for number in numbers:
        template = template.replace("{n}", number, 1)
    return template
