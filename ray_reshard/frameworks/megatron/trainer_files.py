"""What the trainer saves beside the tensors, in a step's folder."""

import re
from dataclasses import replace

from ray_reshard.containers.options import ReadOptions
from ray_reshard.containers.torch.expecting import expecting
from ray_reshard.containers.torch.resaving import number_in, resaved, scalar
from ray_reshard.containers.torch.saved import Saved
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.discovery.side_files import with_side_files
from ray_reshard.frameworks.megatron import TRAINER_FILES
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

TRAIN_STATE = "train_state.pt"
_TOKENIZER = "tokenizer"


def with_trainer_files(checkpoint: Checkpoint, folder: Folder) -> Checkpoint:
    files = dict(folder.files)
    checkpoint = with_side_files(checkpoint, folder, ReadOptions())
    if _TOKENIZER in folder.folders:
        tokenizer = folder.subfolder(_TOKENIZER)
        files |= {f"{_TOKENIZER}/{name}": file for name, file in tokenizer.files.items()}
    kept = {
        name: checkpoint.bytes_of(file)
        for name, file in files.items()
        if re.fullmatch(TRAINER_FILES, name)
    }
    return replace(checkpoint, training=replace(checkpoint.training, files=kept))


def step_in(train_state: StoredFile) -> int | None:
    """Return the iteration, or None for a release."""
    saved = Saved.open(train_state)
    with expecting("Megatron's train state", saved.url):
        if number_in(saved, saved.root.get("release", False), "release"):
            return None
        return int(number_in(saved, saved.root["step"], "step"))


def train_state(step: int, samples: int) -> bytes:
    counts = {"step": step, "consumed_train_samples": samples}
    counts |= {"skipped_train_samples": 0, "consumed_valid_samples": 0}
    state = {name: scalar(count, "int64") for name, count in counts.items()}
    state["floating_point_operations_so_far"] = scalar(0, "float64")
    return resaved(state)
