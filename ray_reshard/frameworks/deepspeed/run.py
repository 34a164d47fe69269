"""A run as DeepSpeed names it: the master weight in the weight's place, and moments beside it."""

from dataclasses import replace
from itertools import count
from typing import Any

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import UnsupportedError, UsageError, some_names
from ray_reshard.core.parameter import is_quantised
from ray_reshard.core.sources import ZEROS
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.training import (
    ADAM,
    Member,
    Optimizer,
    ParamGroup,
    Run,
    count_in,
    usual_step,
)
from ray_reshard.frameworks.framework import Request
from ray_reshard.model.bind import Weights
from ray_reshard.ops.resuming import (
    TrainingState,
    groups_in_words,
    in_target_names,
    is_parameter,
    states_by_weight,
    uneven_steps,
    without_values,
)

_GROUPS, _SCALER = "optimizer.param_groups", "optimizer.loss_scaler"
_FLOAT32 = BY_NAME["float32"]
# These say what the optimizer computes. The others choose a kernel, which is the trainer's affair.
_SETTINGS = ("lr", "initial_lr", "betas", "eps", "weight_decay", "decoupled_weight_decay")


def read_run(checkpoint: Checkpoint) -> Run | None:
    values = checkpoint.values
    if "optimizer.parameters.0" not in values:
        return None
    listed = _listed_groups(values)
    groups = [
        ParamGroup({k: v for k, v in one.items() if k not in ("params", "step")}) for one in listed
    ]
    moments = states_by_weight(checkpoint)
    for buffer in count():
        if type(names := values.get(f"optimizer.parameters.{buffer}")) is not list:
            break
        number = _group_of(buffer, listed)
        groups += [ParamGroup({}) for _ in range(len(groups), number + 1)]
        counts = [values.get(f"optimizer.state.{buffer}.step")]
        counts += [one.get("step") for one in listed[number : number + 1]]
        step = max((n for n in map(count_in, counts) if n is not None), default=None)
        own = (name for name in map(str, names) if name in moments)
        groups[number].members.update({name: Member(moments[name], step) for name in own})
    prefixes = (_GROUPS, "optimizer.parameters.", "optimizer.state.")
    return Run(
        framework="deepspeed",
        optimizers=[Optimizer("optimizer.", groups)],
        iteration=count_in(values.get("global_steps")),
        samples=count_in(values.get("global_samples")),
        source_names=frozenset(name for name in values if name.startswith(prefixes)),
        relist=_relisted,
    )


def _listed_groups(values: dict[str, Any]) -> list[dict[Any, Any]]:
    listed = values.get(_GROUPS)
    return [group for group in listed if type(group) is dict] if type(listed) is list else []


def _group_of(buffer: int, groups: list[dict[Any, Any]]) -> int:
    """Stage 3 cuts a large group into several buffers, which are then its `params`."""
    lists = (group.get("params") for group in groups)
    return next((n for n, own in enumerate(lists) if type(own) is list and buffer in own), buffer)


def _relisted(target: Checkpoint, run: Run) -> Checkpoint:
    if "optimizer.parameters.0" not in target.values:
        return target
    values = _group_values(in_target_names(run, target).groups)
    target = without_values(target, run.source_names)
    return replace(target, values=target.values | values)


def _group_values(groups: list[ParamGroup]) -> dict[str, Any]:
    values: dict[str, Any] = {_GROUPS: [group.settings for group in groups]}
    for number, group in enumerate(groups):
        values[f"optimizer.parameters.{number}"] = list(group.members)
        values[f"optimizer.state.{number}.step"] = usual_step(group.members.values())
    return values


def exported(weights: Weights, request: Request) -> Weights:
    """Without moments every float is taken to be trained, and starts from zeros as Adam does."""
    if request.degrees or request.layout or request.options.dtype:
        raise UsageError(
            "--to deepspeed writes whole tensors in float32, which any number of ranks loads in "
            "any precision. Drop --dtype, the layout and the degrees."
        )
    state = TrainingState.of(weights.checkpoint, "deepspeed", ADAM)
    checkpoint, run, tied = state.checkpoint, state.run, _tied(state.masters)
    tensors = {name: tensor for name, tensor in state.masters.items() if name not in tied}
    if narrow := [name for name, t in tensors.items() if is_quantised(t) and "weight" in name]:
        raise UnsupportedError(
            f"Tensor {some_names(narrow, most=3)} of {checkpoint.url} is quantised, and ZeRO "
            "trains from unquantised weights. Add --dequantize."
        )
    groups = _groups(run, tensors)
    members = {name: member for group in groups for name, member in group.members.items()}
    others = (name for name in tensors if name not in state.moments)
    buffers = [name for name in others if not is_parameter(name, tensors[name])]
    frozen = [name for name in tensors if name not in members and name not in buffers]
    for name in [name for name in state.moments or tensors if name in members]:
        tensors[name] = replace(tensors[name], dtype=_FLOAT32)
        moments = members[name].moments
        tensors |= {f"{name}.{kind}": replace(moments[kind], dtype=_FLOAT32) for kind in ADAM}
    values: dict[str, Any] = {
        "global_steps": run.iteration or 0,
        "buffer_names": buffers,
        "shared_params": tied,
        **({} if run.samples is None else {"global_samples": run.samples}),
        **_group_values(groups),
    }
    match checkpoint.values.get(_SCALER):
        case {"dynamic": True}:
            checkpoint.skipped[_SCALER] = "the loss scale starts anew"
    advice = 'DeepSpeed loads it with "checkpoint": {"load_universal": true} in its config.'
    if checkpoint.values.get("lr_scheduler") is None:
        advice += " If the engine has a scheduler, pass load_lr_scheduler_states=False."
    advice += groups_in_words(groups) + state.left_behind("deepspeed")
    checkpoint = replace(checkpoint, tensors=tensors, values=checkpoint.values | values, paths={})
    differences = _differences(groups, frozen, values["global_steps"])
    return Weights(checkpoint.advising(advice).differing(*differences))


def _groups(run: Run, tensors: dict[str, Tensor]) -> list[ParamGroup]:
    """DeepSpeed removes the trainer's empty groups before it pairs the rest with the saved ones."""
    groups = [
        ParamGroup(
            {key: group.settings[key] for key in _SETTINGS if key in group.settings},
            {
                name: Member(member.moments, run.step if member.step is None else member.step)
                for name, member in group.members.items()
                if name in tensors
            },
        )
        for group in run.groups
    ]
    zeros = {
        name: Member(dict.fromkeys(ADAM, Tensor.zeros(tensor.shape, _FLOAT32)), 0)
        for name, tensor in tensors.items()
        if tensor.dtype.is_float and not groups
    }
    return [group for group in groups if group.members] or [ParamGroup({}, zeros)]


def shared_settings(settings: list[dict[str, Any]]) -> dict[str, Any]:
    """Return those that all groups have alike."""
    first, *others = settings
    return {
        key: value
        for key, value in first.items()
        if all(repr(other.get(key)) == repr(value) for other in others)
    }


def _differences(groups: list[ParamGroup], frozen: list[str], iteration: int) -> list[str]:
    found = [sentence for group in groups for sentence in uneven_steps(group.members, "DeepSpeed")]
    shared = shared_settings([group.settings for group in groups])
    if keys := [k for k in _SETTINGS if k not in shared and any(k in g.settings for g in groups)]:
        keys = [key for key in keys if key != "initial_lr" or "lr" not in keys]
        own = "; ".join(f"{key} {[group.settings.get(key) for group in groups]}" for key in keys)
        found.append(
            "ZeRO stage 3 cannot load settings that differ from group to group, so there the "
            f"trainer must build its groups with these: {own}."
        )
    if len(steps := dict.fromkeys(usual_step(g.members.values()) for g in groups)) > 1:
        found.append(f"The groups have taken {list(steps)} steps, and stage 3 gives all the first.")
    if frozen:
        found.append(
            f"DeepSpeed restores no frozen parameter, and {some_names(frozen, 2)} has no optimizer "
            "state. Freeze them, and before deepspeed.initialize call model.load_state_dict("
            f'torch.load("global_step{iteration}/mp_rank_00_model_states.pt")["module"], '
            "strict=False)."
        )
    return found


def _tied(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Return each later name of a weight, with its first, which is the one that ZeRO asks for."""
    first: dict[object, str] = {}
    stored = (name for name, tensor in tensors.items() if (tensor.pieces.source != ZEROS).any())
    keys = {name: (tensors[name].shape, tensors[name].pieces.table.tobytes()) for name in stored}
    for name in sorted(keys, key=lambda name: name.endswith("head.weight")):
        first.setdefault(keys[name], name)
    return {name: first[key] for name, key in keys.items() if first[key] != name}
