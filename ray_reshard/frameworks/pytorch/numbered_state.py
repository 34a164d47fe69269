"""Naming the state in verl's optimizer files, which count parameters as the model lists them."""

import re

from ray_reshard.containers.merge import adopt
from ray_reshard.containers.numbered import in_rank_order
from ray_reshard.containers.torch.dtensors import read_ranks
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import (
    IncompleteCheckpointError,
    ReshardError,
    StorageError,
    UnsupportedError,
)
from ray_reshard.storage.folder import Folder

ONLY_TO_TRAIN = "its files are read only for --to dcp, deepspeed, megatron and torchtitan"
_FILES = r"optim_world_size_(\d+)_rank_(?P<rank>\d+)\.pt"
_STATE = re.compile(r"state\.(\d{1,9})\.(\w+)")
_MEMBERS = "param_groups.0.params"


def with_optimizer(checkpoint: Checkpoint, folder: Folder, *, wanted: bool) -> Checkpoint:
    """Add it as `get_optimizer_state_dict` would have named it, or note why that cannot be."""
    if not (found := folder.matching(_FILES)):
        return checkpoint
    if not wanted:
        return checkpoint.with_training(unread=ONLY_TO_TRAIN)
    try:
        files = in_rank_order(folder, found, int(found[0][0][1]))
        part = _named(read_ranks(folder, files, ""), checkpoint)
    except StorageError:
        raise
    except ReshardError as error:
        return with_unread(checkpoint, error)
    checkpoint.tensors.update(adopt(checkpoint, part))
    return checkpoint


def with_unread(checkpoint: Checkpoint, error: ReshardError) -> Checkpoint:
    """The weights are of use without the optimizer, so its faults stop only a training target."""
    is_incomplete = isinstance(error, IncompleteCheckpointError)
    return checkpoint.with_training(unread=str(error).rstrip("."), is_incomplete=is_incomplete)


def _named(optimizer: Checkpoint, model: Checkpoint) -> Checkpoint:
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
