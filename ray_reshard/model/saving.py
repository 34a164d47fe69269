"""Bringing a trainer's state to the form in which a model is saved."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from operator import methodcaller

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import UnsupportedError, some_names
from ray_reshard.core.omissions import TRAINERS_STATE, leave_out_routinely
from ray_reshard.core.wrappers import LEADING, is_training_state, may_be_training_state, unwrapped
from ray_reshard.model.bind import Weights
from ray_reshard.model.building import model_of
from ray_reshard.model.check import of_another_model, refuse_placeholders
from ray_reshard.model.findings import (
    Findings,
    base_of,
    findings_in,
    is_matrix,
    model_weights,
    past_vocabulary,
)
from ray_reshard.model.naming import (
    Match,
    has_own_code,
    require_one_model,
    type_of,
    with_file_names,
    without_inner_wrappers,
)
from ray_reshard.ops.apply import apply
from ray_reshard.ops.changes import renamed, without
from ray_reshard.ops.spec import Tie
from ray_reshard.ops.vocabulary import with_vocabulary, without_padding


def as_whole_model(weights: Weights, *, with_state: bool) -> Weights:
    """Return weights as their files have them: unwrapped, unpadded, tied ones stored once."""
    checkpoint, match = weights.checkpoint, weights.match
    _require_weights(checkpoint)
    refuse_placeholders(checkpoint)
    if match is None:
        entry = type_of(checkpoint)
        if weights.model or (entry and not (entry.inexpressible or has_own_code(checkpoint))):
            raise of_another_model(checkpoint)
        return Weights(
            without_wrappers(without_training(checkpoint, is_training_state, with_state))
        )
    require_one_model(match, checkpoint.url)
    checkpoint = as_saved(checkpoint, match, with_state=with_state)
    saved = replace(match, wrapper="", in_memory=False, removed=match.removed + match.wrapper)
    model = weights.model
    if model and not any(map(model.find, weights.checkpoint.tensors)):  # It had another wrapper.
        model = model_of(model.family, checkpoint.config, checkpoint)
    weights = Weights(checkpoint, model, saved)
    axes, size = past_vocabulary(weights.findings)
    states = checkpoint.parameters.states.items()
    axes |= {name: axes[of.owner] for name, of in states if of.owner in axes and not of.is_count}
    return weights.holding(without_padding(checkpoint, axes, size)) if axes else weights


def _require_weights(checkpoint: Checkpoint) -> None:
    states = checkpoint.parameters.states
    others = [name for name in checkpoint.tensors if name in states or is_training_state(name)]
    if len(others) == len(checkpoint.tensors):
        raise UnsupportedError(
            f"{checkpoint.url} holds no model weights, only {some_names(others) or 'values'}. "
            "Name the folder with the weights, or use --to safetensors."
        )


def as_saved(checkpoint: Checkpoint, match: Match, *, with_state: bool = False) -> Checkpoint:
    """Return the model unwrapped, under the names of the files, with tied weights stored once."""
    spec = match.spec
    checkpoint = without_training(checkpoint, is_training_state, with_state)
    checkpoint = with_file_names(with_neighbours(checkpoint, match), match)
    ties = [Tie(copy, original) for copy, original, holds in spec.ties_in_files if holds]
    for copy, original, holds in spec.ties_in_files:
        tensor, other = checkpoint.tensors.get(copy), checkpoint.tensors.get(original)
        if holds is None and tensor:
            in_base = findings_in(base_of(checkpoint), spec).tensors
            is_one = other is None or other.has_same_pieces(tensor)
            if is_one or (original in in_base and copy not in in_base):
                ties.append(Tie(copy, original))
    checkpoint = apply(checkpoint, ties)
    weights = model_weights(checkpoint, spec)
    if len(weights) == len(checkpoint.tensors):
        return checkpoint
    return without_training(checkpoint, lambda name: name not in weights, with_state)


def with_added_tokens(checkpoint: Checkpoint, match: Match) -> Checkpoint:
    """Return the checkpoint with a config whose vocabulary has every row."""
    tensors = with_file_names(checkpoint, match).tensors
    axes, size = past_vocabulary(Findings.of(match.spec, tensors, quantised=False))
    rows = max((tensors[name].shape[axis] for name, axis in axes.items()), default=0)
    return with_vocabulary(checkpoint, size, rows) if rows else checkpoint


def without_training(
    checkpoint: Checkpoint, is_state: Callable[[str], bool], with_optimizer: bool
) -> Checkpoint:
    """Leave out the state of the training, and name it."""
    states = checkpoint.parameters.states
    names = [n for n in checkpoint.tensors if (not with_optimizer if n in states else is_state(n))]
    if not names:
        return checkpoint
    leave_out_routinely(names, "they are not model weights", kind=TRAINERS_STATE)
    return without(checkpoint, set(names))


def with_neighbours(checkpoint: Checkpoint, match: Match) -> Checkpoint:
    """Move the modules that were trained beside a wrapped model into it, and drop the rest."""
    wrapper, states = match.wrapper, checkpoint.parameters.states
    index = match.spec.in_memory if match.in_memory else match.spec.in_files

    @cache
    def is_module(first: str) -> bool:
        return bool(index.find(f"{first}.").pattern)

    def under_one_wrapper(name: str) -> str:
        own = without_inner_wrappers(name)
        is_inside = own.startswith(wrapper) and is_module(own[len(wrapper) :].partition(".")[0])
        if is_inside or name in states:
            return own
        return next((wrapper + n for n in unwrapped(name) if index.find(n).rest is None), own)

    firsts = {name.partition(".")[0] for name in checkpoint.tensors}
    if not wrapper and all(map(is_module, firsts)) and "_mod" not in "".join(checkpoint.tensors):
        return checkpoint
    checkpoint = renamed(checkpoint, under_one_wrapper)
    states = checkpoint.parameters.states
    outer = [wrapper[: at + 1] for at in reversed(range(len(wrapper))) if wrapper[at] == "."]
    outside = {
        name: name.removeprefix(next(filter(name.startswith, outer), ""))
        for name in checkpoint.tensors
        if not (name.startswith(wrapper) or name in states or is_training_state(name))
    }
    modules = {
        outside[name].partition(".")[0]
        for name in outside
        if is_matrix(name, checkpoint.tensors[name]) and not may_be_training_state(outside[name])
    }
    moved = {old: wrapper + new for old, new in outside.items() if new.partition(".")[0] in modules}
    checkpoint = without_training(checkpoint, (outside.keys() - moved).__contains__, True)
    return renamed(checkpoint, lambda name: moved.get(name, name))


_BELOW_A_WRAPPER = ("model.model.", "model.lm_head.", "model.module.")


def without_wrappers(checkpoint: Checkpoint) -> Checkpoint:
    checkpoint = renamed(checkpoint, lambda name: next(unwrapped(name)))
    while wrapper := _wrapper(checkpoint):
        checkpoint = renamed(checkpoint, methodcaller("removeprefix", wrapper))
    return checkpoint


def _wrapper(checkpoint: Checkpoint) -> str | None:
    """`model.` also begins most real names, so it is a wrapper only where something shows that."""
    names = checkpoint.tensors
    for wrapper in LEADING:
        if wrapper != "model." and any(name.startswith(wrapper) for name in names):
            return wrapper
    if all(name.startswith("model.") for name in names) and any(
        name.startswith(_BELOW_A_WRAPPER) or checkpoint.paths.get(name, ())[:-1] == ("model",)
        for name in names
    ):
        return "model."
    return None
