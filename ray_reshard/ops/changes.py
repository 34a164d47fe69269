"""What a transform does to a checkpoint: some tensors give way to others."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from ray_reshard.core import limits
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import LayoutError
from ray_reshard.core.optimizer import State, cannot_follow, optimizer_states
from ray_reshard.core.tensor import Tensor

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
        as_weights = {owner: _as_weight(tensors[n], states[n]) for owner, n in names.items()}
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


def _as_weight(tensor: Tensor, state: State) -> Tensor:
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
