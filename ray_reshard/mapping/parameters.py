"""Taking a model's parameters to a framework's names and back, block by block."""

import re
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial

from ray_reshard.core.checkpoint import Checkpoint, LeftOut
from ray_reshard.core.errors import UnsupportedError, some_names
from ray_reshard.core.parameter import Attachments, Follower, Parameters
from ray_reshard.core.patterns import NUMBER
from ray_reshard.core.tensor import Tensor
from ray_reshard.mapping.block_map import OWN, Route, Routes
from ray_reshard.model.structure import ANYTHING, Block, Model, in_family_words, numbered_once
from ray_reshard.ops.apply import chained
from ray_reshard.ops.changes import Changes, Tensors, changed, with_states

_LAYER = re.compile(r".*?\.\d{1,9}\.")


def to_framework(routes: Routes, checkpoint: Checkpoint) -> Checkpoint:
    """Refuse any tensor that the framework has no place for."""
    changes = _with_optimizer(checkpoint, routes, partial(_export, checkpoint))
    states = checkpoint.parameters.states
    if left := [name for name in checkpoint.tensors if name not in changes and name not in states]:
        raise UnsupportedError(
            f"{routes.map.name} has no place for {some_names(left)} of {checkpoint.url}: it has no "
            "known place, or is joined with others of which one is absent or of another dtype. "
            f"Leave it out with --exclude, select them all, or give --dtype. {routes.map.advice}"
        )
    return changed(checkpoint, changes)


def from_framework(routes: Routes, checkpoint: Checkpoint, but: Container[str] = ()) -> Checkpoint:
    """Tensors that the map does not know keep their names, as do those in `but`."""

    def change(routes: Routes, tensors: Tensors) -> Changes:
        return _import(checkpoint, routes, {n: t for n, t in tensors.items() if n not in but})

    gone = replace(checkpoint, tensors=checkpoint.left_out.tensors)
    gone = changed(gone, _with_optimizer(gone, routes, change)) if gone.tensors else gone
    changes = _with_optimizer(checkpoint, routes, change)
    return replace(changed(checkpoint, changes), left_out=LeftOut(gone.tensors))


def without_blocks(
    model: Model, checkpoint: Checkpoint, is_left: Callable[[Block], bool], reason: str
) -> Checkpoint:
    """Leave out some blocks' tensors, and name their layers."""
    left = {block for block in model.blocks if is_left(block)}
    places = ((name, model.find(name)) for name in checkpoint.tensors if left)
    blocks = {name: place.block for name, place in places if place and place.block in left}
    skipped = checkpoint.skipped | {f"{block.place}*": reason for block in blocks.values()}
    return replace(changed(checkpoint, {name: {} for name in blocks}), skipped=skipped)


def _with_optimizer(
    checkpoint: Checkpoint, routes: Routes, change: Callable[[Routes, Tensors], Changes]
) -> Changes:
    of_weights, of_moments = partial(change, routes), partial(change, routes.for_moments())
    return with_states(checkpoint.tensors, of_weights, counts=False, of_moments=of_moments)


def _by_block(model: Model, tensors: Tensors) -> dict[Block, list[Attachments]]:
    parameters = Parameters(tensors)
    found: defaultdict[Block, list[Attachments]] = defaultdict(list)
    for name in parameters.weights():
        if (place := model.find(name)) and place.leaf is None:
            role = place.slot.role.replace(NUMBER, str(numbered_once(name)[1]))
            role = role.replace(ANYTHING, place.name.removeprefix(place.block.at))
            found[place.block].append(parameters.of(name, role))
    return found


def _export(checkpoint: Checkpoint, routes: Routes, tensors: Tensors) -> Changes:
    changes: Changes = {}
    order = {name: place for place, name in enumerate(tensors)}
    for block, parameters in _by_block(routes.model, tensors).items():
        if (route := routes.of(block)) is None:
            continue
        roles = {}
        for parameter in parameters:
            roles[parameter.weight] = role = parameter.role or ""
            for leaf, name in parameter.followers.items():
                slot = block.slots.get(name.removeprefix(block.at))
                # A family may call a parameter of another kind `bias`.
                if slot and slot.role != Follower(role, leaf).name:
                    roles[name] = slot.role
                elif leaf in route.leaves:
                    roles[name] = Follower(role, leaf).name
        names = {roles[name]: name for name in sorted(roles, key=order.__getitem__)}
        made = chained(route.steps, checkpoint, {role: tensors[n] for role, n in names.items()})
        for role, results in made.items():
            if route.keep or all(name.startswith(OWN) for name in results):
                changes[names[role]] = dict(_named(route, block, *item) for item in results.items())
    return changes


def _named(route: Route, block: Block, name: str, tensor: Tensor) -> tuple[str, Tensor]:
    if name.startswith(OWN):
        return route.prefix + name.removeprefix(OWN), _unrecorded(tensor)
    return route.prefix + in_family_words(name, block.names), tensor


def _unrecorded(tensor: Tensor) -> Tensor:
    """A record of a fusion here would hold roles, and the map says more than it does."""
    return replace(tensor, fusion=None) if tensor.fusion else tensor


def _import(checkpoint: Checkpoint, routes: Routes, tensors: Tensors) -> Changes:
    by_layer: defaultdict[str, list[str]] = defaultdict(list)
    for name in tensors:
        by_layer[_layer_of(name)].append(name)
    changes: Changes = {}
    for block in routes.model.blocks:
        if (route := routes.of(block)) is None:
            continue
        layer = _layer_of(route.prefix)
        near = by_layer.get(layer, ()) if layer or not route.prefix else tensors
        stored = {
            OWN + name.removeprefix(route.prefix): name
            for name in near
            if name.startswith(route.prefix) and name not in changes
        }
        steps = [back for step in reversed(route.steps) if (back := step.inverse())]
        made = chained(steps, checkpoint, {own: tensors[name] for own, name in stored.items()})
        for own, results in made.items():
            if not any(name.startswith(OWN) for name in results):
                changes[stored[own]] = {
                    block.at + in_family_words(role, block.names): _unrecorded(tensor)
                    for role, tensor in results.items()
                }
            elif route.keep and _has(block, local := own.removeprefix(OWN)):
                changes[stored[own]] = {block.at + local: tensors[stored[own]]}
    return changes


def _has(block: Block, name: str) -> bool:
    return name in block.slots or any(slot.role == ANYTHING for slot in block.slots.values())


def _layer_of(name: str) -> str:
    return match[0] if (match := _LAYER.match(name)) else ""


def shared_weights(model: Model, names: Container[str]) -> dict[str, str]:
    """Return the copies that DeepSeek stores and trainers do not, each with its original."""
    head = model.embedding if model.tied else model.head
    originals = {"embed_tokens.weight": model.embedding, "shared_head.head.weight": head}
    return {
        block.at + copy: original
        for block in model.of_kind("prediction")
        if f"{block.at}eh_proj.weight" in names
        for copy, original in originals.items()
        if original and original in names
    }
