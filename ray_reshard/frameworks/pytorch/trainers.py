"""The folders that trainers write for FSDP: verl's and accelerate's."""

import re
from dataclasses import replace

from ray_reshard.containers.dcp import reader as dcp_reader
from ray_reshard.containers.merge import adopt
from ray_reshard.containers.numbered import in_rank_order
from ray_reshard.containers.options import ReadOptions
from ray_reshard.containers.torch.dtensors import read_ranks
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import ReshardError, StorageError
from ray_reshard.frameworks.pytorch import ACCELERATE_FILES, VERL_FILES
from ray_reshard.frameworks.pytorch.numbered_state import ONLY_TO_TRAIN, with_optimizer, with_unread
from ray_reshard.storage.folder import Folder


def read_verl(folder: Folder, options: ReadOptions) -> Checkpoint:
    found = folder.matching(VERL_FILES)
    checkpoint = read_ranks(folder, in_rank_order(folder, found, int(found[0][0][1])), "verl")
    return with_optimizer(checkpoint, folder, wanted=options.optimizer)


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
        return checkpoint.with_training(unread=ONLY_TO_TRAIN)
    unpredicted = replace(options, predict=False)
    try:
        parts = {name: dcp_reader.read(folder.subfolder(name), unpredicted) for name in names}
    except StorageError:
        raise
    except ReshardError as error:
        return with_unread(checkpoint, error)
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
