"""Running a list of transforms, forwards or backwards."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.errors import LayoutError
from ray_reshard.core.patterns import pattern
from ray_reshard.ops import arithmetic, casting, fusing, rotary, shaping, spec
from ray_reshard.ops.changes import (
    Changes,
    Tensors,
    changed,
    replaced_by,
    with_branch_names,
    with_states,
    without,
)
from ray_reshard.ops.config import with_config
from ray_reshard.ops.spec import MapStep, Tie, Transform, Untie
from ray_reshard.sharding.scales import configured_block

log = logging.getLogger(__name__)


def apply(
    checkpoint: Checkpoint, steps: Sequence[Transform], origin: str | None = None
) -> Checkpoint:
    """With an `origin`, the steps are a user's, and one that changes nothing is a warning."""
    for step in steps:
        checkpoint = replace(checkpoint, comparisons=list(checkpoint.comparisons))
        if isinstance(step, spec.Scale):
            arithmetic.refuse_moments(step, checkpoint)
        counts = isinstance(step, spec.Rename | spec.Drop)
        changes = with_states(checkpoint.tensors, partial(_run, step, checkpoint), counts=counts)
        if isinstance(step, spec.Rename) and (gone := checkpoint.left_out.tensors):
            checkpoint = _leaving_out(checkpoint, replaced_by(gone, _rename(step, gone)))
        if not changes:
            if origin is not None:
                log.warning("Transform %s of %s changes no tensor.", spec.describe(step), origin)
        elif isinstance(step, spec.Drop):
            log.debug("Dropped %s.", ", ".join(changes))
            dropped = {name: checkpoint.tensors[name] for name in changes}
            checkpoint = _leaving_out(
                without(checkpoint, changes), checkpoint.left_out.tensors | dropped
            )
        else:
            checkpoint = changed(checkpoint, changes)
            checkpoint = _restate_config(checkpoint, step, changes) if origin else checkpoint
    return checkpoint


def _leaving_out(checkpoint: Checkpoint, tensors: Tensors) -> Checkpoint:
    return replace(checkpoint, left_out=replace(checkpoint.left_out, tensors=dict(tensors)))


def chained(steps: Sequence[MapStep], checkpoint: Checkpoint, tensors: Tensors) -> Changes:
    """Return what becomes of each of some weights, through all the steps."""
    origins = {name: name for name in tensors}
    result: Changes = {name: {} for name in tensors}
    for step in steps:
        if changes := _run(step, checkpoint, tensors):
            origins |= {new: origins[old] for old, made in changes.items() for new in made}
            tensors = replaced_by(tensors, changes)
    for name, tensor in tensors.items():
        result[origins[name]][name] = tensor
    return result


def undo(checkpoint: Checkpoint, steps: Sequence[Transform], origin: str) -> Checkpoint:
    for step in reversed(steps):
        if (inverse := step.inverse()) is not None:
            checkpoint = apply(checkpoint, [inverse], origin)
        elif isinstance(step, spec.Drop | spec.Cast):
            log.warning("Transform %s of %s cannot be undone.", spec.describe(step), origin)
        else:
            raise LayoutError(
                f"Transform {spec.describe(step)} of {origin} does not say enough to be undone. "
                "Give both 'from' and 'to', with the same captures."
            )
    return checkpoint


def _run(step: MapStep, checkpoint: Checkpoint, tensors: Tensors) -> Changes:
    match step:
        case spec.Rename():
            return _rename(step, tensors)
        case spec.Drop():
            return {name: {} for name, _ in pattern(step.match).find(tensors)}
        case spec.Fuse():
            return fusing.fuse(step, tensors, checkpoint)
        case spec.Split():
            return fusing.split(step, tensors, configured_block(checkpoint.config))
        case spec.Stack():
            return shaping.stack(step, tensors)
        case spec.Unstack():
            return shaping.unstack(step, tensors)
        case spec.Transpose():
            return shaping.transpose(step, tensors)
        case spec.Reshape():
            return shaping.reshape(step, tensors)
        case spec.Pad() | spec.Trim():
            return shaping.resize(step, tensors)
        case spec.Tie():
            return tie(step, tensors, checkpoint)
        case spec.Untie():
            return untie(step, tensors)
        case spec.Rotary():
            return rotary.rotary(step, tensors, configured_block(checkpoint.config))
        case spec.Shift():
            return arithmetic.shift(step, tensors, checkpoint)
        case spec.Scale():
            return arithmetic.scale(step, tensors, checkpoint)
        case spec.Cast():
            names = dict(pattern(step.match).find(tensors))
            return casting.cast_named(names, tensors, casting.parse_dtype(step.dtype))


def _rename(step: spec.Rename, tensors: Tensors) -> Changes:
    source, target = pattern(step.source), pattern(step.target)

    def new_name(name: str) -> str:
        return next((target.fill(captures) for _, captures in source.find([name])), name)

    return {
        name: {target.fill(captures): with_branch_names(tensors[name], new_name)}
        for name, captures in source.find(tensors)
    }


def _restate_config(checkpoint: Checkpoint, step: Transform, changes: Changes) -> Checkpoint:
    config, tensors = checkpoint.config, checkpoint.tensors
    if config is None:
        return checkpoint
    if isinstance(step, spec.Tie | spec.Untie) and step.copy.endswith("lm_head.weight"):
        return with_config(checkpoint, config | {"tie_word_embeddings": isinstance(step, spec.Tie)})
    if isinstance(step, spec.Cast) and changes.keys() >= set(casting.castable(tensors, tensors)):
        return casting.with_dtype_in_config(checkpoint, casting.parse_dtype(step.dtype))
    return checkpoint


def tie(step: Tie, tensors: Tensors, checkpoint: Checkpoint) -> Changes:
    """Drop each copy, and add to the checkpoint's comparisons the proof that it is one."""
    changes: Changes = {}
    for name, captures in pattern(step.copy).find(tensors):
        copy, original_name = tensors[name], pattern(step.original).fill(captures)
        original = tensors.get(original_name)
        if original_name == name:
            continue
        changes[name] = {} if original else {original_name: copy}
        if original is None or original.has_same_pieces(copy):
            continue
        problem = (
            f"Tensors {name!r} and {original_name!r} of {checkpoint.url} should be tied, but they "
            "differ, so neither can be dropped. If they were trained apart, set "
            "tie_word_embeddings to false in config.json, or remove the 'tie'."
        )
        if (original.shape, original.dtype) != (copy.shape, copy.dtype):
            raise LayoutError(problem)
        checkpoint.comparisons.append(Comparison(original, copy, problem))
    return changes


def untie(step: Untie, tensors: Tensors) -> Changes:
    return {
        name: {name: tensors[name], pattern(step.copy).fill(captures): tensors[name]}
        for name, captures in pattern(step.original).find(tensors)
    }
