"""Reading the folders that verl and accelerate write for FSDP, with their optimizers' files."""

import re
from dataclasses import replace

from ray_reshard.containers.dcp import reader as dcp_reader
from ray_reshard.containers.merge import adopt, in_rank_order
from ray_reshard.containers.options import ReadOptions
from ray_reshard.containers.torch.dtensors import read_ranks
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import (
    IncompleteCheckpointError,
    ReshardError,
    StorageError,
    UnsupportedError,
)
from ray_reshard.frameworks.pytorch import ACCELERATE_FILES, VERL_FILES
from ray_reshard.storage.folder import Folder

_ONLY_TO_TRAIN = "its files are read only for --to dcp, deepspeed, megatron and torchtitan"
_VERL_OPTIMIZER_FILES = r"optim_world_size_(\d+)_rank_(?P<rank>\d+)\.pt"
_STATE = re.compile(r"state\.(\d{1,9})\.(\w+)")
_MEMBERS = "param_groups.0.params"


def read_verl(folder: Folder, options: ReadOptions) -> Checkpoint:
    found = folder.matching(VERL_FILES)
    checkpoint = read_ranks(folder, in_rank_order(folder, found, int(found[0][0][1])), "verl")
    return _with_verl_optimizer(checkpoint, folder, wanted=options.optimizer)


def read_trainer(folder: Folder, options: ReadOptions) -> Checkpoint:
    if "pytorch_model_fsdp_0" in folder.folders:
        checkpoint = dcp_reader.read(folder.subfolder("pytorch_model_fsdp_0"), options)
        return _with_optimizer_folders(checkpoint, folder, options)
    return read_ranks(folder, in_rank_order(folder, folder.matching(ACCELERATE_FILES)), "torch")


def _with_optimizer_folders(
    checkpoint: Checkpoint, folder: Folder, options: ReadOptions
) -> Checkpoint:
    """accelerate saves each optimizer in a folder of its own, and all under the same key."""
    names = [name for name in folder.folders if re.fullmatch(r"optimizer_[0-9]+", name)]
    if names and not options.optimizer:
        return checkpoint.with_training(unread=_ONLY_TO_TRAIN)
    unpredicted = replace(options, predict=False)
    try:
        parts = {name: dcp_reader.read(folder.subfolder(name), unpredicted) for name in names}
    except StorageError:
        raise
    except ReshardError as error:
        return _with_unread(checkpoint, error)
    for name, part in parts.items():
        checkpoint.tensors.update(
            adopt(checkpoint, _under(name, part) if parts.keys() - {name} else part)
        )
    return checkpoint


def _under(key: str, part: Checkpoint) -> Checkpoint:
    def moved(name: str) -> str:
        return f"{key}.{name.removeprefix('optimizer.')}"

    return replace(
        part,
        tensors={moved(name): tensor for name, tensor in part.tensors.items()},
        values={moved(name): value for name, value in part.values.items()},
        paths={moved(name): (key, *path[1:]) for name, path in part.paths.items()},
    )


def _with_verl_optimizer(checkpoint: Checkpoint, folder: Folder, *, wanted: bool) -> Checkpoint:
    """Add it as `get_optimizer_state_dict` would have named it, or note why that cannot be."""
    if not (found := folder.matching(_VERL_OPTIMIZER_FILES)):
        return checkpoint
    if not wanted:
        return checkpoint.with_training(unread=_ONLY_TO_TRAIN)
    try:
        files = in_rank_order(folder, found, int(found[0][0][1]))
        part = _named(read_ranks(folder, files, ""), checkpoint)
    except StorageError:
        raise
    except ReshardError as error:
        return _with_unread(checkpoint, error)
    checkpoint.tensors.update(adopt(checkpoint, part))
    return checkpoint


def _with_unread(checkpoint: Checkpoint, error: ReshardError) -> Checkpoint:
    """The weights are of use without the optimizer, so its faults stop only a training target."""
    is_incomplete = isinstance(error, IncompleteCheckpointError)
    return checkpoint.with_training(unread=str(error).rstrip("."), is_incomplete=is_incomplete)


def _named(optimizer: Checkpoint, model: Checkpoint) -> Checkpoint:
    """verl's files number the parameters, in the order in which the model lists them."""
    names, members = _parameters(model), optimizer.values.get(_MEMBERS)
    if members != list(range(len(names))) or "param_groups.1.params" in optimizer.values:
        raise UnsupportedError(
            f"the optimizer files of {model.url} number their state, and are not one group of "
            f"the model's {len(names)} parameters. FSDP 1 flattens them: train with FSDP 2"
        )
    tensors = {}
    for stored, tensor in optimizer.tensors.items():
        match = _STATE.fullmatch(stored)
        name = names[int(match[1])] if match and int(match[1]) < len(names) else None
        if not (match and name and tensor.shape in ((), model.tensors[name].shape)):
            raise UnsupportedError(
                f"{stored!r} in the optimizer files of {model.url} does not have the shape of "
                "the parameter with its number"
            )
        tensors[f"optimizer.state.{name}.{match[2]}"] = tensor
    values = optimizer.values | {_MEMBERS: names}
    values = {f"optimizer.{name}": value for name, value in values.items() if name != "state"}
    return Checkpoint("", model.url, optimizer.sources, tensors, values)


def _parameters(model: Checkpoint) -> list[str]:
    """Buffers are whole on every rank, and a tied weight is listed once, by its first name."""
    buffers = {id(check.first) for check in model.comparisons}
    first_names: dict[bytes, str] = {}
    for name, tensor in model.tensors.items():
        if id(tensor) not in buffers:
            first_names.setdefault(tensor.pieces.table.tobytes(), name)
    return list(first_names.values())
