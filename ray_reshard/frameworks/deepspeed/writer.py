"""Writing the universal checkpoint.

`exported` names the tensors and values as the reader does, and `write` puts them into files.
"""

import re
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from ray_reshard.containers.options import WriteOptions
from ray_reshard.containers.pickles.state import Path
from ray_reshard.containers.torch.saving import resaved, saved_segments, scalar, tensor_call
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import UnsupportedError, UsageError, some_names
from ray_reshard.core.optimizer import without_outer_keys
from ray_reshard.core.parameter import is_quantised
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.core.sources import ZEROS
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.training import (
    ADAM,
    MUON,
    USUAL_MUON,
    Member,
    ParamGroup,
    Run,
    state_would_be_lost,
    usual_step,
)
from ray_reshard.frameworks.deepspeed import LATEST_UNIVERSAL
from ray_reshard.frameworks.deepspeed.reader import (
    FOLDER,
    GROUPS,
    MASTER,
    OPTIMIZER_FILE,
    STEP,
    group_values,
)
from ray_reshard.frameworks.framework import Request
from ray_reshard.model.bind import Weights
from ray_reshard.model.naming import recognise
from ray_reshard.ops.apply import apply
from ray_reshard.ops.resuming import (
    TrainingState,
    groups_in_words,
    is_parameter,
    uneven_steps,
)
from ray_reshard.ops.spec import Tie
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.storage.folder import is_inside

_SCALER = "optimizer.loss_scaler"
_FLOAT32 = BY_NAME["float32"]
# These say what the optimizer computes. The others choose a kernel, which is the trainer's affair.
_SETTINGS = ("lr", "initial_lr", "betas", "eps", "weight_decay", "decoupled_weight_decay")
_MUON_SETTINGS = ("lr", "initial_lr", "momentum", "weight_decay", "ns_method")
# Stages 1 and 2 load every moment in the form of a rank's partition. Muon needs whole matrices.
_LOADING_MUON = (
    "Muon loads at stage 1 or 2. Unless the optimizer is offloaded, run this after "
    "load_checkpoint, since DeepSpeed cuts the momentum otherwise than it needs it: "
    "`z = engine.optimizer; [z.optimizer.state[g['params'][0]].update(momentum_buffer=torch.cat("
    "[torch.load(f'{{folder}}/{tag}/zero/{{z.param_names[p]}}/momentum_buffer.pt')['param']"
    ".flatten().to(p.device) for p in own])) for g, own in zip(z.optimizer.param_groups, "
    "z.params_in_partition) if g['use_muon'] and own]`"
)
_VERSION = "0.20.3"
_MODEL_FILES = ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")
_MAX_NAME_BYTES = 255
_BUFFER_SIZE = 1_000_000_000
"""The default `sub_group_size`, past which stage 3 cuts a group into several buffers."""


def exported(weights: Weights, request: Request) -> Weights:
    """Without moments every float is taken to be trained, and starts from zeros as Adam does."""
    if request.degrees or request.layout or request.options.dtype:
        raise UsageError(
            "--to deepspeed writes whole tensors in float32, which any number of ranks loads in "
            "any precision. Drop --dtype, the layout and the degrees."
        )
    state = TrainingState.of(weights.checkpoint, "deepspeed", ("Adam", "Muon"))
    checkpoint, run, client = state.checkpoint, state.run, _client_state(state.checkpoint)
    tensors = {name: tensor for name, tensor in state.masters.items() if name not in client}
    checkpoint, stated = _stated_ties(checkpoint, state.moments)
    tied = _tied(tensors) | stated
    tensors = {name: tensor for name, tensor in tensors.items() if name not in tied}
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
        tensors |= {f"{name}.{kind}": replace(t, dtype=_FLOAT32) for kind, t in moments.items()}
    values: dict[str, Any] = {
        "global_steps": run.iteration or 0,
        "buffer_names": buffers,
        "shared_params": tied,
        **({} if run.samples is None else {"global_samples": run.samples}),
        **group_values(groups),
    }
    match checkpoint.values.get(_SCALER):
        case {"dynamic": True}:
            checkpoint.skipped[_SCALER] = "the loss scale starts anew"
    advice = 'DeepSpeed loads it with "checkpoint": {"load_universal": true} in its config.'
    if checkpoint.values.get("lr_scheduler") is None:
        advice += " If the engine has a scheduler, pass load_lr_scheduler_states=False."
    advice += groups_in_words(groups) + state.left_behind("deepspeed")
    tensors |= {name: checkpoint.tensors[name] for name in client if name in checkpoint.tensors}
    if keys := sorted({path[0] for path in client.values() if len(path) > 1}):
        advice += f" load_checkpoint returns the moving average as client_state[{keys[0]!r}]."
    values = checkpoint.values | values
    checkpoint = replace(checkpoint, tensors=tensors, values=values, paths=client)
    differences = _differences(groups, frozen, values["global_steps"])
    if any(group.algorithm == "Muon" for group in groups):
        _require_own_choice_of_muon(groups, checkpoint.url)
        differences += _unlike_its_muon(run)
        advice += " " + _LOADING_MUON.format(tag=f"global_step{values['global_steps']}")
    return Weights(checkpoint.advising(advice).differing(*differences))


def _client_state(checkpoint: Checkpoint) -> dict[str, Path]:
    """Return the keys of the moving averages' tensors and values, which go beside the module.

    An average that DeepSpeed saved as a part of its module stays there.
    """
    averages, is_own = checkpoint.parameters.averages, checkpoint.format == "deepspeed"
    names = [name for name in averages if not is_own or name in checkpoint.paths]
    outer = tuple({name.partition(".")[0] + "." for name in names})
    names += [name for name in checkpoint.values if name.startswith(outer)]
    return {name: tuple(without_outer_keys(name).split(".", 1)) for name in names}


def _groups(run: Run, tensors: dict[str, Tensor]) -> list[ParamGroup]:
    """DeepSpeed removes the trainer's empty groups before it pairs the rest with the saved ones."""
    groups = [
        ParamGroup(
            _settings(group, run),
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


def _settings(group: ParamGroup, run: Run) -> dict[str, Any]:
    """DeepSpeed has one optimizer for Muon and Adam, and each group says which it is."""
    is_muon = group.algorithm == "Muon"
    keys = _MUON_SETTINGS if is_muon else _SETTINGS
    settings = {key: group.settings[key] for key in keys if key in group.settings}
    if not any(other.algorithm == "Muon" for other in run.groups):
        return settings
    return ({"ns_method": "standard"} if is_muon else {}) | settings | {"use_muon": is_muon}


def _require_own_choice_of_muon(groups: list[ParamGroup], url: str) -> None:
    for group in groups:
        for name, member in group.members.items():
            is_matrix = member.moment.ndim > 1 and not re.search("embed|lm_head", name.lower())
            if is_matrix != (group.algorithm == "Muon"):
                raise state_would_be_lost(
                    url,
                    "DeepSpeed gives Muon all matrices but the embeddings and the head, and the "
                    f"run has trained {name!r} with {group.algorithm}. --to dcp and --to "
                    "torchtitan keep any choice",
                )


def _unlike_its_muon(run: Run) -> list[str]:
    stated = [group.completed.settings for group in run.groups if group.algorithm == "Muon"]
    own = {
        key: [usual, list(usual) if type(usual) is tuple else usual]
        for key, usual in USUAL_MUON.items()
    }
    own["adjust_lr_fn"].append("original")
    odd = {f"{key}={each[key]}" for each in stated for key in own if each[key] not in own[key]}
    return [
        f"DeepSpeed's Muon has no setting for {' and '.join(sorted(odd))}, so its updates will "
        "differ."
    ] * bool(odd)


def _shared_settings(settings: list[dict[str, Any]]) -> dict[str, Any]:
    """Return those that all groups have alike."""
    first, *others = settings
    return {
        key: value
        for key, value in first.items()
        if all(repr(other.get(key)) == repr(value) for other in others)
    }


def _differences(groups: list[ParamGroup], frozen: list[str], iteration: int) -> list[str]:
    found = [sentence for group in groups for sentence in uneven_steps(group.members, "DeepSpeed")]
    in_stage_3 = [] if any(group.algorithm == "Muon" for group in groups) else groups
    shared = _shared_settings([group.settings for group in groups])
    if in_stage_3 and (
        keys := [k for k in _SETTINGS if k not in shared and any(k in g.settings for g in groups)]
    ):
        keys = [key for key in keys if key != "initial_lr" or "lr" not in keys]
        own = "; ".join(f"{key} {[group.settings.get(key) for group in groups]}" for key in keys)
        found.append(
            "ZeRO stage 3 cannot load settings that differ from group to group, so there the "
            f"trainer must build its groups with these: {own}."
        )
    if len(steps := dict.fromkeys(usual_step(g.members.values()) for g in in_stage_3)) > 1:
        found.append(f"The groups have taken {list(steps)} steps, and stage 3 gives all the first.")
    if frozen:
        found.append(
            f"DeepSpeed restores no frozen parameter, and there is no optimizer state for "
            f"{some_names(frozen, 2)}. If those were frozen, and not tied to another weight, "
            "freeze them again, and before deepspeed.initialize call model.load_state_dict("
            f'torch.load("global_step{iteration}/mp_rank_00_model_states.pt")["module"], '
            "strict=False)."
        )
    return found


def _stated_ties(
    checkpoint: Checkpoint, trained: Container[str]
) -> tuple[Checkpoint, dict[str, str]]:
    """A DCP stores a tied weight twice. Return those copies, and add the proof that they are."""
    match = recognise(checkpoint) if trained and checkpoint.config else None
    if match is None:
        return checkpoint, {}
    pairs = ((match.wrapper + a, match.wrapper + b) for a, b, holds in match.spec.ties if holds)
    ties = {a: b for a, b in pairs if a in checkpoint.tensors and a not in trained and b in trained}
    proved = apply(checkpoint, [Tie(copy, original) for copy, original in ties.items()])
    return replace(checkpoint, comparisons=proved.comparisons), ties


def _tied(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Return each later name of a weight, with its first, which is the one that ZeRO asks for."""
    first: dict[object, str] = {}
    stored = (name for name, tensor in tensors.items() if (tensor.pieces.source != ZEROS).any())
    keys = {name: (tensors[name].shape, tensors[name].pieces.table.tobytes()) for name in stored}
    for name in sorted(keys, key=lambda name: name.endswith("head.weight")):
        first.setdefault(keys[name], name)
    return {name: first[key] for name, key in keys.items() if first[key] != name}


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    tensors, values = arrangement.checkpoint.tensors, arrangement.checkpoint.values
    settings = values[GROUPS]
    groups = [values[f"optimizer.parameters.{n}"] for n in range(len(settings))]
    counts = [values[f"optimizer.state.{n}.step"] or 0 for n in range(len(groups))]
    tag, images, trained = f"global_step{values['global_steps']}", [], set()
    for members, steps, own in zip(groups, counts, settings, strict=True):
        step, kinds = resaved(scalar(steps, "float32")), MUON if own.get("use_muon") else ADAM
        for name in members:
            folder = f"{tag}/{FOLDER}/{_as_folder(name)}"
            for kind, stored in {MASTER: name, **{m: f"{name}.{m}" for m in kinds}}.items():
                trained.add(stored)
                content = _saved({}, {}, {"param": Shard.whole(stored, tensors[stored])})
                images.append(FileImage(f"{folder}/{kind}.pt", content))
            images.append(FileImage(f"{folder}/{STEP}.pt", [step]))
    # Stages 1 and 2 load as many groups as are listed. An empty one keeps the trainer's settings.
    spare: list[dict[str, Any]] = [{}] * max(2, sum(map(len, groups)))
    size = sum(tensors[name].size for members in groups for name in members)
    optimizer = {
        "ds_version": _VERSION,
        "param_groups": settings + spare,
        "optimizer_state_dict": _for_stage_3(settings, counts[0], size),
    }
    model = _model_file(arrangement.checkpoint, groups, trained)
    return [
        *images,
        FileImage(f"{tag}/{FOLDER}/{OPTIMIZER_FILE}", [resaved(optimizer)]),
        *(FileImage(f"{tag}/{name}", model, marker=True) for name in _MODEL_FILES),
        FileImage(LATEST_UNIVERSAL, [tag.encode()], marker=True),
    ]


def _for_stage_3(settings: list[dict[str, Any]], count: int, size: int) -> dict[str, Any]:
    """Stage 3 gives every group the first one's settings, so that has only what all share.

    It also gives all its buffers one tensor for the count, which each step then raises several
    times. Only for a group that is `fused` does it convert that tensor, and so copy it.
    """
    shared, dtype = _shared_settings(settings), "float32"
    if len(settings) > 1 or size > _BUFFER_SIZE:
        shared, dtype = shared | {"fused": True}, "float64"
    return {"state": {0: {STEP: scalar(count, dtype)}}, "param_groups": [shared]}


def _model_file(
    checkpoint: Checkpoint, groups: list[Any], trained: set[str]
) -> list[bytes | Shard]:
    tensors, values = checkpoint.tensors, checkpoint.values
    state: dict[str, Any] = {"lr_scheduler": None, "skipped_steps": 0}
    state |= {name: value for name, value in values.items() if not name.startswith("optimizer.")}
    state |= {"dp_world_size": 1, "mp_world_size": 1}
    shapes = [{name: tensors[name].shape for name in members} for members in groups]
    buffers = values.get("buffer_names", ())
    others = [name for name in tensors if name not in trained or name in buffers]
    shards = {name: Shard.whole(name, tensors[name]) for name in others}
    state |= {"param_shapes": shapes, "ds_version": _VERSION}
    return _saved(state, {name: ("module", name) for name in shards} | checkpoint.paths, shards)


def _saved(
    state: dict[str, Any], paths: Mapping[str, Path], shards: dict[str, Shard]
) -> list[bytes | Shard]:
    """Return a file of values and tensors. Those that have a path lie under its outer key."""
    calls = {
        name: tensor_call(number, shard.tensor.dtype, shard.selection)
        for number, (name, shard) in enumerate(shards.items())
    }
    root: dict[Any, Any] = {"module": {}} if state else {}
    for name, leaf in (state | calls).items():
        *outer, key = paths.get(name, (name,))
        (root.setdefault(outer[0], {}) if outer else root)[key] = leaf
    return saved_segments(root, [(shard, shard.nbytes) for shard in shards.values()])


def _as_folder(name: str) -> str:
    too_long = len(name.encode()) > _MAX_NAME_BYTES
    if too_long or {"/", "\\"} & set(name) or not is_inside(name) or name == OPTIMIZER_FILE:
        raise UnsupportedError(
            f"--to deepspeed names a folder after each parameter, and {name[:300]!r} cannot be "
            "one. Change it with --rename."
        )
    return name
