"""Reading a ZeRO save or a universal checkpoint, which give their tensors the same names.

A master weight is in its weight's place, and its moments are `<name>.exp_avg` and the like.
"""

import itertools
from dataclasses import replace
from typing import Any

from ray_reshard.containers.merge import in_rank_order
from ray_reshard.containers.options import ReadOptions
from ray_reshard.containers.torch.saved import Saved, count, expecting
from ray_reshard.containers.torch.saving import number_in
from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
    some_names,
)
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.training import Member, ParamGroup, Run, by_algorithm, count_in, usual_step
from ray_reshard.frameworks.deepspeed import LATEST_UNIVERSAL
from ray_reshard.frameworks.deepspeed.zero import CheckpointBuilder, shapes_in
from ray_reshard.ops.resuming import in_target_names, states_by_weight, without_values
from ray_reshard.storage.folder import Folder

_OPTIMIZER_FILES = r"(bf16_)?zero_pp_rank_(?P<rank>\d+)_mp_rank_00_optim_states\.pt"
_STAGE_3_MODEL_FILES = r"zero_pp_rank_(?P<rank>\d+)_mp_rank_00_model_states\.pt"
_MODEL_FILE = "mp_rank_00_model_states.pt"
_VARIANTS = {
    "expert parallelism": r".*expert_\d+_mp_rank.*|expp_rank_.*",
    "pipeline parallelism": r"layer_\d+-.*model_states\.pt",
    "tensor or pipeline parallelism": r".*mp_rank_0*[1-9]\d*_(model|optim)_states\.pt",
}
FOLDER, OPTIMIZER_FILE = "zero", "optimizer_state.pt"
MASTER, STEP = "fp32", "step"
GROUPS = "optimizer.param_groups"


def read_latest(folder: Folder, options: ReadOptions) -> Checkpoint:
    for latest in filter(None, map(folder.files.get, ("latest", LATEST_UNIVERSAL))):
        tag = latest.read_all(4096).decode("utf-8-sig", "replace").strip()
        if tag and (step := folder.subfolder(tag, latest.url)).files:
            return read_step(step, options)
    raise IncompleteCheckpointError(
        f"{latest.url} names the folder {tag!r}, which is missing or empty. "
        "Fetch it, or name the folder of another step."
    )


def read_step(folder: Folder, options: ReadOptions) -> Checkpoint:
    _refuse_variants(folder)
    stage_3_files = folder.matching(_STAGE_3_MODEL_FILES)
    first = f"zero_pp_rank_0_{_MODEL_FILE}" if stage_3_files else _MODEL_FILE
    builder = CheckpointBuilder(folder.url, Saved.open(folder.file(first, "every DeepSpeed save")))
    with expecting("the state that DeepSpeed saves", folder.url):
        ranks = None
        if found := folder.matching(_OPTIMIZER_FILES):
            ranks = _partition_count(Saved.open(found[0][1]))
            builder.add_trained(folder.store.map(Saved.open, in_rank_order(folder, found, ranks)))
        elif FOLDER in folder.folders:
            _add_universal(builder, folder)
        elif stage_3_files or builder.uses_zero:
            raise IncompleteCheckpointError(
                f"{folder.url} was saved with ZeRO, but has no zero_pp_rank_*_optim_states.pt, "
                "where the float32 weights are. Fetch those files. Below stage 3 you can also "
                f"name {_MODEL_FILE} itself, whose 'module' has weights in the training dtype."
            )
        if stage_3_files and builder.has_frozen:
            model_files = in_rank_order(folder, stage_3_files, ranks)
            builder.add_frozen_fragments(folder.store.map(Saved.open, model_files))
        return builder.finish(has_placeholders=bool(stage_3_files))


def _refuse_variants(folder: Folder) -> None:
    for variant, pattern in _VARIANTS.items():
        if found := folder.matching(pattern):
            raise UnsupportedError(
                f"{found[0][1].url} is from DeepSpeed with {variant}, whose files do not say how "
                "the model is cut. Merge it with the trainer's own script, and convert the result."
            )
    if "offloaded_tensors" in folder.folders:
        raise UnsupportedError(
            f"{folder.url} is from ZeRO-Infinity with NVMe offload, whose weights are in swap "
            "files. Load it with DeepSpeed, and save with save_16bit_model()."
        )


def _partition_count(saved: Saved) -> int:
    stored = saved.root["optimizer_state_dict"]["partition_count"]
    (ranks,) = {count(number) for number in (stored if type(stored) is list else [stored])}
    return ranks


def _add_universal(builder: CheckpointBuilder, folder: Folder) -> None:
    """A universal checkpoint has a folder of whole tensors for each parameter."""
    zero = folder.subfolder(FOLDER)
    optimizer = Saved.open(zero.file(OPTIMIZER_FILE, "DeepSpeed's universal format"))
    groups = list(map(shapes_in, builder.root.get("param_shapes") or ()))
    shapes = {name: shape for group in groups for name, shape in group.items()}
    if missing := [name for name in shapes if name not in zero.folders]:
        raise IncompleteCheckpointError(
            f"{zero.url} has no folder for {some_names(missing)}. Copy the checkpoint again."
        )
    # ds_to_universal.py adds rounded copies of buffers, and of frozen and tied parameters.
    others = [name for name in zero.folders if name not in shapes]
    names = [*shapes, *(n for n in others if not (shapes and n in builder.root["module"]))]
    opened = dict(zip(names, zero.store.map(lambda name: _files(zero, name), names), strict=True))
    # The parameters of one group have the same kinds of state. Muon's differ from Adam's.
    kinds: dict[str, frozenset[str]] = {}
    for group in groups:
        kinds |= dict.fromkeys(group, frozenset(kind for name in group for kind in opened[name]))
    steps = {}
    for name, files in opened.items():
        if lacking := sorted({MASTER, *kinds.get(name, ())} - files.keys()):
            raise IncompleteCheckpointError(
                f"{zero.url}/{name} lacks {lacking[0]}.pt. Copy the checkpoint again."
            )
        steps[name] = _step(files.pop(STEP, None), optimizer)
        weight = _tensor(builder, files.pop(MASTER), name, shapes.get(name))
        unused = steps[name] == 0  # Before the first step, moments are zeros that fill a place.
        moments = {} if unused else files
        builder.add_parameter(
            name, weight, {k: _tensor(builder, f, name, weight.shape) for k, f in moments.items()}
        )
    for number, members in enumerate(map(list, groups) if groups else [names]):
        builder.add_value(f"optimizer.parameters.{number}", members)
        if step := next(filter(None, map(steps.get, members)), None):
            builder.add_value(f"optimizer.state.{number}.step", step)
    settings = optimizer.root.get("param_groups") or []
    builder.add_value(GROUPS, [group for group in settings if group])
    if scaler := optimizer.root.get("loss_scaler"):
        builder.add_value("optimizer.loss_scaler", getattr(scaler, "fields", scaler))


def _files(zero: Folder, name: str) -> dict[str, Saved]:
    found = zero.subfolder(name).matching(r"(\w+)\.pt")
    return {match[1]: Saved.open(file) for match, file in sorted(found, key=lambda f: f[0][1])}


def _step(own: Saved | None, optimizer: Saved) -> Any:
    if own is not None:
        return number_in(own, own.root, STEP)
    match optimizer.root:
        case {"optimizer_state_dict": {"state": {0: {"step": step}}}}:
            return number_in(optimizer, step, STEP)
    return None


def _tensor(builder: CheckpointBuilder, saved: Saved, name: str, shape: Shape | None) -> Tensor:
    """From stage 3 it is flat, and may end with the padding of the last rank."""
    value = saved.root["param"] if type(saved.root) is dict else saved.root
    tensor = saved.tensor(value, name, builder.add_source(saved))
    if shape is None or tensor.shape == shape:
        return tensor
    size = Tensor.zeros(shape, tensor.dtype).size
    if tensor.ndim == 1 and size <= tensor.size < size + builder.root.get("dp_world_size", 1):
        return remap.reshape(remap.narrow(tensor, 0, 0, size), shape)
    if builder.root.get("mp_world_size", 1) > 1:
        raise UnsupportedError(
            f"{saved.url} was joined from tensor-parallel ranks, in an order of rows that only "
            "its trainer knows. Load it there on one rank, and save it again."
        )
    raise DamagedCheckpointError(
        f"{saved.url} has the shape {list(tensor.shape)}, but {name!r} has {list(shape)}. Check "
        "that the files are from one save."
    )


def read_run(checkpoint: Checkpoint) -> Run | None:
    values = checkpoint.values
    if "optimizer.parameters.0" not in values:
        return None
    listed = _listed_groups(values)
    groups = [
        ParamGroup({k: v for k, v in one.items() if k not in ("params", "step")}) for one in listed
    ]
    moments = states_by_weight(checkpoint)
    for buffer in itertools.count():
        if type(names := values.get(f"optimizer.parameters.{buffer}")) is not list:
            break
        number = _group_of(buffer, listed)
        groups += [ParamGroup({}) for _ in range(len(groups), number + 1)]
        counts = [values.get(f"optimizer.state.{buffer}.step")]
        counts += [one.get("step") for one in listed[number : number + 1]]
        step = max((n for n in map(count_in, counts) if n is not None), default=None)
        own = (name for name in map(str, names) if name in moments)
        groups[number].members.update({name: Member(moments[name], step) for name in own})
    prefixes = (GROUPS, "optimizer.parameters.", "optimizer.state.")
    return Run(
        framework="deepspeed",
        optimizers=by_algorithm("optimizer.", groups),
        iteration=count_in(values.get("global_steps")),
        samples=count_in(values.get("global_samples")),
        source_names=frozenset(name for name in values if name.startswith(prefixes)),
        differences=_per_head(values),
        relist=_relisted,
    )


def _per_head(values: dict[str, Any]) -> tuple[str, ...]:
    match values.get("ds_config"):
        case {"optimizer": {"params": {"per_head_muon": True}}}:
            return (
                "The run's Muon orthogonalised attention head by head, which only DeepSpeed does, "
                "with per_head_muon.",
            )
    return ()


def _listed_groups(values: dict[str, Any]) -> list[dict[Any, Any]]:
    listed = values.get(GROUPS)
    return [group for group in listed if type(group) is dict] if type(listed) is list else []


def _group_of(buffer: int, groups: list[dict[Any, Any]]) -> int:
    """Stage 3 cuts a large group into several buffers, which are then its `params`."""
    lists = (group.get("params") for group in groups)
    return next((n for n, own in enumerate(lists) if type(own) is list and buffer in own), buffer)


def _relisted(target: Checkpoint, run: Run) -> Checkpoint:
    if "optimizer.parameters.0" not in target.values:
        return target
    values = group_values(in_target_names(run, target).groups)
    target = without_values(target, run.source_names)
    return replace(target, values=target.values | values)


def group_values(groups: list[ParamGroup]) -> dict[str, Any]:
    values: dict[str, Any] = {GROUPS: [group.settings for group in groups]}
    for number, group in enumerate(groups):
        values[f"optimizer.parameters.{number}"] = list(group.members)
        values[f"optimizer.state.{number}.step"] = usual_step(group.members.values())
    return values
