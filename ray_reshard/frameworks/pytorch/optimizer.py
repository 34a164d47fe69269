"""Reading and writing optimizers as `torch.distributed.checkpoint.state_dict` names them.

Each optimizer has `state.<parameter>.<kind>`. Its settings are nested, as in `param_groups.0.lr`
beside a list of `params`, or flattened, as in `param_groups.<parameter>.lr`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME, DTYPES
from ray_reshard.core.errors import some_names
from ray_reshard.core.sources import ZEROS
from ray_reshard.core.stopping import Pool
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.training import Member, ParamGroup, Run, by_algorithm, count_in, role_of
from ray_reshard.frameworks.framework import Request
from ray_reshard.model.bind import Weights
from ray_reshard.ops.resuming import (
    TrainingState,
    groups_in_words,
    in_target_names,
    without_values,
)

_SETTING = re.compile(r"(?P<key>(?:\w+\.)*?)param_groups\.(?P<group>.+)\.(?P<setting>\w+)")
_NUMBER = re.compile(r"[0-9]{1,9}")
_ITERATIONS = ("train_state.step", "global_step", "step", "iteration")
# The loader asks the checkpoint for every key that its own AdamW has.
_ADAM = {"amsgrad": False, "maximize": False, "capturable": False, "differentiable": False}
_ADAM_OTHERS = {"foreach": None, "fused": None, "decoupled_weight_decay": True}
_MEMBERS, _NAMES = "params", "param_names"
_READS_AT_ONCE = 16

_Settings = dict[str, dict[str, Any]]
"""By a group's number, or where they are flattened by a parameter's name."""
_Path = tuple[str | int, ...]


def read_run(checkpoint: Checkpoint) -> Run | None:
    tensors, states = checkpoint.tensors, checkpoint.parameters.of_optimizer
    counts = {f"{state.before}{state.parameter}.step" for state in states.values()}
    # A compiled optimizer keeps its rate as a tensor.
    held = [n for n, t in tensors.items() if t.size == 1 and (n in counts or _SETTING.fullmatch(n))]
    values = checkpoint.opaque | checkpoint.values | numbers_in(checkpoint, held)
    # The paths are in the order of the saved state. All else depends on which rank wrote what.
    names = dict.fromkeys([*(n for n in checkpoint.paths if n in values), *values])
    found = list(filter(None, map(_SETTING.fullmatch, names)))
    if not (found or counts & values.keys()):
        return None
    settings: defaultdict[str, _Settings] = defaultdict(lambda: defaultdict(dict))
    for match in found:
        settings[match["key"]][match["group"]][match["setting"]] = values[match.string]
    members: defaultdict[str, dict[str, Member]] = defaultdict(dict)
    for name, state in states.items():
        if state.kind != "step" and not state.is_master:
            key = state.before.removesuffix("state.")
            if key not in settings and len(settings) == 1 and not state.before.endswith("state."):
                (key,) = settings
            step = count_in(values.get(f"{state.before}{state.parameter}.step"))
            member = members[key].setdefault(state.parameter, Member({}, step))
            member.moments[state.kind] = tensors[name]
    optimizers, differences = [], []
    for key in _in_order([key for key in {**settings, **members} if key in members]):
        groups = _nested(settings[key], members[key]) or _flattened(settings[key], members[key])
        differences += _add_unlisted(groups, members[key])
        optimizers += by_algorithm(key, map(_with_step, groups))
    run = Run(
        framework="pytorch",
        optimizers=optimizers,
        source_names=frozenset([*counts & checkpoint.values.keys(), *(m.string for m in found)]),
        differences=tuple(differences),
        relist=_relisted,
    )
    stated = next(filter(None, map(count_in, map(values.get, _ITERATIONS))), None)
    steps = (member.step or 0 for group in run.groups for member in group.members.values())
    return replace(run, iteration=stated or max(steps, default=0))


def _in_order(keys: list[str]) -> list[str]:
    """Numbered optimizers go by their numbers, and others stay in the order that they have."""
    series = [re.sub(r"[0-9]+", "", key) for key in keys]

    def place(key: str) -> tuple[int, list[int]]:
        return series.index(re.sub(r"[0-9]+", "", key)), list(map(int, _NUMBER.findall(key)))

    return sorted(keys, key=place)


def _nested(saved: _Settings, members: dict[str, Member]) -> list[ParamGroup]:
    groups = []
    for number in sorted(filter(_NUMBER.fullmatch, saved), key=int):
        listed = saved[number].get(_MEMBERS)
        names = map(str, listed if type(listed) is list else ())
        own = {name: members[name] for name in names if name in members}
        groups.append(ParamGroup(_without_lists(saved[number]), own))
    return groups


def _flattened(saved: _Settings, members: dict[str, Member]) -> list[ParamGroup]:
    """Parameters with equal settings are one group."""
    by_settings: dict[str, ParamGroup] = {}
    sequence = []
    for name in filter(members.__contains__, saved):
        group = ParamGroup(_without_lists(saved[name]))
        group = by_settings.setdefault(group.signature, group)
        group.members[name] = members[name]
        sequence.append(id(group))
    groups = list(by_settings.values())
    # torch lists one group after the other. Where that order is lost, take the usual one.
    if len(list(groupby(sequence))) > len(groups):
        groups.sort(key=_matrices_first)
    return groups or [ParamGroup({})]


def _matrices_first(group: ParamGroup) -> tuple[bool, bool, str]:
    roles = {role_of(name, member.moment.ndim) for name, member in group.members.items()}
    return "matrix" not in roles, "vector" not in roles, min(group.members)


def _without_lists(saved: dict[str, Any]) -> dict[str, Any]:
    """An optimizer that was given names asks for them when it loads, so that key stays."""
    return {key: None if key == _NAMES else saved[key] for key in saved if key != _MEMBERS}


def _add_unlisted(groups: list[ParamGroup], members: dict[str, Member]) -> list[str]:
    """Pipeline stages overwrite each other's nested groups, so that these list one stage alone."""
    listed = {name: n for n, group in enumerate(groups) for name in group.members}
    unlisted = [name for name in members if name not in listed]
    by_role = defaultdict(set)
    for name, number in listed.items():
        by_role[role_of(name, members[name].moment.ndim)].add(number)
    for name in unlisted:
        role = role_of(name, members[name].moment.ndim)
        like = by_role[role] or by_role["matrix" if role == "embedding" else role]
        if len(groups) == 1 or len(like) == 1:
            groups[min(like, default=0)].members[name] = members[name]
    if len(groups) == 1 or not unlisted:
        return []
    return [
        f"No param_group of the source lists {some_names(unlisted, 2)}, so each has joined the "
        "group of the other matrices, embeddings or vectors."
    ]


def _with_step(group: ParamGroup) -> ParamGroup:
    """Apex's and Transformer Engine's optimizers count steps for a whole group."""
    step = count_in(group.settings.get("step"))
    members = {
        n: m if m.step is not None else Member(m.moments, step) for n, m in group.members.items()
    }
    return ParamGroup(group.settings, members)


def numbers_in(checkpoint: Checkpoint, names: list[str]) -> dict[str, Any]:
    """Read tensors of one element, such as counts of steps."""
    with Pool(_READS_AT_ONCE) as pool:
        numbers = pool.map(partial(_number, checkpoint), [checkpoint.tensors[n] for n in names])
        return dict(zip(names, numbers, strict=True))


def _number(checkpoint: Checkpoint, tensor: Tensor) -> Any:
    source, offset, code = tensor.pieces.table[0, :3].tolist()
    data = bytearray(DTYPES[code].size)
    if source != ZEROS:
        with closing(checkpoint.sources[source].open()) as reader:
            reader.read_into(offset, memoryview(data))
    return np.frombuffer(data, DTYPES[code].to_numpy())[0].real.item()


def exported(weights: Weights, request: Request) -> Weights:
    """Several optimizers go under one key, as `get_state_dict` returns them when given a list."""
    if not weights.checkpoint.parameters.of_optimizer:
        return weights
    state = TrainingState.of(weights.checkpoint, "pytorch")
    if not state.moments:
        return Weights(state.checkpoint)
    advice = 'Load it with dcp.load({**model_state_dict, "optimizer": optimizer_state_dict}).'
    if (count := len(state.run.optimizers)) > 1:
        advice += f" Give get_state_dict and set_state_dict a list of the {count} optimizers."
    advice += groups_in_words(state.run.groups) + state.left_behind("pytorch")
    checkpoint = as_state_dict(state, flattened=False).differing(*_beyond_torchs_muon(state.run))
    return Weights(checkpoint.advising(advice))


def _beyond_torchs_muon(run: Run) -> list[str]:
    groups, found = [group for group in run.groups if group.algorithm == "Muon"], []
    if stacks := [n for group in groups for n, m in group.members.items() if m.moment.ndim > 2]:
        found.append(
            f"torch.optim.Muon takes only matrices, so {some_names(stacks, 2)} needs a Muon that "
            "orthogonalises each matrix of a stack."
        )
    if any(group.settings.get("adjust_lr_fn") == "spectral_unclamped" for group in groups):
        found.append(
            "The run's Muon scaled each update by the root of its rows over its columns, which "
            "torch.optim.Muon does not do."
        )
    return found


def as_state_dict(state: TrainingState, *, flattened: bool) -> Checkpoint:
    """The weights keep their names, and the rest goes under `optimizer`."""
    state.require_settings()
    checkpoint, groups = state.checkpoint, state.run.groups
    tensors, paths = dict(state.masters), {}

    def name_of(*path: str | int) -> str:
        name = ".".join(map(str, ("optimizer", *path)))
        paths[name] = ("optimizer", name.partition(".")[2]) if flattened else ("optimizer", *path)
        return name

    @cache
    def count(step: int) -> Tensor:
        source = checkpoint.literal("step", np.float32(step).tobytes()).pieces.source[0]
        return Tensor.stored(int(source), 0, (), BY_NAME["float32"])

    steps = {name: member.step for group in groups for name, member in group.members.items()}
    for name, moments in state.moments.items():
        step = steps[name]
        counted = moments if step is None else moments | {"step": count(step)}
        tensors |= {name_of("state", name, kind): tensor for kind, tensor in counted.items()}
    settings: dict[str, Any] = {}
    for number, group in enumerate(groups):
        own = _ADAM | _ADAM_OTHERS if "betas" in group.settings else {}
        own |= {"initial_lr": group.settings.get("lr")} | group.completed.settings
        for key, entries in _entries(replace(group, settings=own), number, flattened=flattened):
            settings |= {name_of("param_groups", key, name): entries[name] for name in entries}
    return _with_settings(replace(checkpoint, tensors=tensors), settings, paths)


def _entries(
    group: ParamGroup, number: int, *, flattened: bool
) -> Iterable[tuple[str | int, dict[str, Any]]]:
    """Yield what comes after `param_groups`, with the settings below it."""
    names = list(group.members)
    settings = group.settings | ({_NAMES: names} if _NAMES in group.settings else {})
    if flattened:
        return [(name, settings) for name in names]
    return [(number, settings | {_MEMBERS: names})]


def _with_settings(
    checkpoint: Checkpoint, settings: dict[str, Any], paths: dict[str, _Path]
) -> Checkpoint:
    pickled = {name: value for name, value in settings.items() if isinstance(value, Tensor)}
    return replace(
        checkpoint,
        values=checkpoint.values | {n: v for n, v in settings.items() if n not in pickled},
        opaque=checkpoint.opaque | pickled,
        paths=checkpoint.paths | paths,
    )


def _relisted(target: Checkpoint, run: Run) -> Checkpoint:
    """Each optimizer keeps its key and its form, and its groups get the target's names."""
    old = [m for m in map(_SETTING.fullmatch, {**target.opaque, **target.values}) if m]
    settings, paths, stale = {}, {}, set()
    for key, optimizers in groupby(run.optimizers, lambda optimizer: optimizer.key):
        if not (own := [match for match in old if match["key"] == key]):
            continue
        states = target.parameters.of_optimizer.items()
        others = {
            n for n, s in states if s.before.endswith("state.") and s.before != f"{key}state."
        }
        renamed = in_target_names(replace(run, optimizers=list(optimizers)), target, but=others)
        flattened = not any(_NUMBER.fullmatch(match["group"]) for match in own)
        outer = target.paths.get(own[0].string, ())[: -1 if flattened else -3]
        stale |= {match.string for match in own}
        for number, group in enumerate(renamed.groups):
            for place, entries in _entries(group, number, flattened=flattened):
                for setting, value in entries.items():
                    inner = f"param_groups.{place}.{setting}"
                    if key + inner not in target.tensors:
                        settings[key + inner] = value
                        below = (inner,) if flattened else ("param_groups", place, setting)
                        paths[key + inner] = (*outer, *below)
        target = target.differing(*(s for s in renamed.differences if s not in run.differences))
    return _with_settings(without_values(target, stale), settings, paths)
