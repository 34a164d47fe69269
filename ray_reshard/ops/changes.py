"""What a transform or a selection does to a checkpoint: some tensors give way to others, or go."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from ray_reshard.core import limits
from ray_reshard.core.checkpoint import Checkpoint, LeftOut
from ray_reshard.core.errors import IncompleteCheckpointError, LayoutError, UsageError, some_names
from ray_reshard.core.optimizer import State, cannot_follow, optimizer_states
from ray_reshard.core.patterns import FirstMatch
from ray_reshard.core.tensor import Tensor

log = logging.getLogger(__name__)

Tensors = Mapping[str, Tensor]
Changes = dict[str, dict[str, Tensor]]
"""For each tensor that goes, those that take its place."""


def with_states(
    tensors: Tensors,
    change: Callable[[Tensors], Changes],
    *,
    counts: bool,
    of_moments: Callable[[Tensors], Changes] | None = None,
) -> Changes:
    """Change the weights, and each kind of optimizer state as if it were the weights.

    State that this leaves alone is then offered under its own name, step counts only with
    `counts`. Without, a count goes to whatever its weight becomes. `of_moments` is the change
    for all state but master weights and moving averages, if it differs.
    """
    states = optimizer_states(tensors)
    if not states:
        return change(tensors)
    changes = change({name: tensor for name, tensor in tensors.items() if name not in states})
    whole = {n: s for n, s in states.items() if not counts and (s.is_count or s.is_summary)}
    for name, state in whole.items():
        if (results := changes.get(state.owner)) is not None:
            if state.is_summary and not _is_unmoved(tensors[state.owner], results):
                raise cannot_follow(name, state, "fused, split or rearranged")
            changes[name] = dict.fromkeys(map(state.name_for, results), tensors[name])
    states = {name: state for name, state in states.items() if name not in whole}
    kinds: defaultdict[State, dict[str, str]] = defaultdict(dict)
    for name, state in states.items():
        kinds[state._replace(parameter="")][state.owner] = name
    for kind, names in kinds.items():
        own_change = change if kind.is_master or kind.is_average else of_moments or change
        as_weights = {owner: as_weight(tensors[n], states[n]) for owner, n in names.items()}
        for owner, results in own_change(as_weights).items():
            name_for = states[names[owner]].name_for
            changes[names[owner]] = {
                name_for(name): with_branch_names(tensor, name_for)
                for name, tensor in results.items()
            }
    return changes | change({name: tensors[name] for name in states if name not in changes})


def _is_unmoved(weight: Tensor, results: Tensors) -> bool:
    return bool(results) and all(
        replace(result, dtype=weight.dtype).has_same_pieces(weight) for result in results.values()
    )


def as_weight(tensor: Tensor, state: State) -> Tensor:
    """Return a state's tensor with the weights' names in its record of a fusion."""

    def owner_of(name: str) -> str:
        return state.wrapper + name.removeprefix(state.before).removesuffix(state.after)

    return with_branch_names(tensor, owner_of)


def with_branch_names(tensor: Tensor, new_name: Callable[[str], str]) -> Tensor:
    """Keep the record of a fusion in step with a change of names."""
    if (fusion := tensor.fusion) is None:
        return tensor
    return replace(tensor, fusion=replace(fusion, names=tuple(map(new_name, fusion.names))))


def changed(checkpoint: Checkpoint, changes: Changes) -> Checkpoint:
    """Return the checkpoint with new tensors where the old ones were, to keep the source order."""
    if not changes:
        return checkpoint
    tensors: dict[str, Tensor] = {}
    origins: dict[str, str] = {}
    paths = dict(checkpoint.paths)
    for old, kept in checkpoint.tensors.items():
        for name, tensor in changes[old].items() if old in changes else ((old, kept),):
            if name in tensors:
                raise LayoutError(
                    f"Tensors {origins[name]!r} and {old!r} would both be called {name!r}. "
                    "Rename one of them, or leave it out with --exclude."
                )
            tensors[name], origins[name] = tensor, old
            if name != old and old in checkpoint.paths:
                paths[name] = _nested_alike(name, checkpoint.paths[old])
    limits.require_at_most(len(tensors), limits.MAX_TENSORS, "tensors", checkpoint.url)
    placements = {name: at for name, at in checkpoint.placements.items() if name not in changes}
    return replace(checkpoint, tensors=tensors, paths=paths, placements=placements)


def replaced_by(tensors: Tensors, changes: Changes) -> dict[str, Tensor]:
    return {
        name: tensor
        for old, kept in tensors.items()
        for name, tensor in (changes[old].items() if old in changes else ((old, kept),))
    }


def renamed(checkpoint: Checkpoint, new_name: Callable[[str], str]) -> Checkpoint:
    changes = {
        name: {new: with_branch_names(tensor, new_name)}
        for name, tensor in checkpoint.tensors.items()
        if (new := new_name(name)) != name
    }
    return changed(checkpoint, changes)


def _nested_alike(name: str, path: tuple[str | int, ...]) -> tuple[str | int, ...]:
    """Keep those outer and inner keys of an old path that the new name still has."""
    first, last = 0, len(path)
    while first < last - 1 and name.startswith(f"{path[first]}."):
        name = name.removeprefix(f"{path[first]}.")
        first += 1
    while first < last - 1 and name.endswith(f".{path[last - 1]}"):
        name = name.removesuffix(f".{path[last - 1]}")
        last -= 1
    return (*path[:first], name, *path[last:])


def axis_of(name: str, tensor: Tensor, axis: int) -> int:
    """Check an axis that the user gave, which may count from the end."""
    if not -tensor.ndim <= axis < tensor.ndim:
        raise LayoutError(
            f"Tensor {name!r} of shape {list(tensor.shape)} has no axis {axis}. "
            "Correct 'axis', or narrow the pattern."
        )
    return axis % tensor.ndim


def select(checkpoint: Checkpoint, include: Sequence[str], exclude: Sequence[str]) -> Checkpoint:
    """Plain values, such as the step, stay unless they are excluded."""
    included, excluded = FirstMatch(include or ["*"]), FirstMatch(exclude)
    if lost := [n for n in checkpoint.absent if included(n) is not None and excluded(n) is None]:
        raise IncompleteCheckpointError(
            f"{checkpoint.url} lacks {some_names(lost)}: {checkpoint.absent[lost[0]]}. The files "
            "may be truncated, or from another save: copy them again. If it was left out on "
            "purpose, say so with --exclude."
        )
    if not (include or exclude):
        return checkpoint
    tensors = checkpoint.tensors
    unwanted = {name for name in tensors if included(name) is None or excluded(name) is not None}
    if tensors and len(unwanted) == len(tensors):
        raise UsageError(
            f"--include and --exclude select no tensor of {checkpoint.url}, which has "
            f"{some_names(tensors)}. A glob must match the whole name; `*` crosses dots."
        )
    names = [*tensors, *checkpoint.values, *checkpoint.opaque, *checkpoint.absent]
    for option, globs, matcher in (("include", include, included), ("exclude", exclude, excluded)):
        for place, glob in enumerate(globs):
            if not any(matcher.matches(place, name) for name in names):
                log.warning("--%s %r matches no tensor.", option, glob)
    return replace(
        without(checkpoint, unwanted),
        left_out=LeftOut(
            {n: t for n, t in tensors.items() if n in unwanted}, (*include,), (*exclude,)
        ),
        values={name: v for name, v in checkpoint.values.items() if excluded(name) is None},
        opaque={name: v for name, v in checkpoint.opaque.items() if excluded(name) is None},
    )


def without(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    """Leave out tensors, and the comparisons that concern only them, so that they are not read."""
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in names}
    gone = {id(checkpoint.tensors[name].pieces) for name in names}
    gone -= {id(tensor.pieces) for tensor in tensors.values()}
    comparisons = [check for check in checkpoint.comparisons if id(check.first.pieces) not in gone]
    return replace(checkpoint, tensors=tensors, comparisons=comparisons)
