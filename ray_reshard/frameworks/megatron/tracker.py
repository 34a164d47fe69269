"""The files that name a run's latest save: the tracker's text, and the train state."""

import logging
import re

from ray_reshard.containers.options import ReadOptions
from ray_reshard.containers.torch.saved import Saved, expecting
from ray_reshard.containers.torch.saving import number_in, resaved, scalar
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
)
from ray_reshard.discovery.file_kinds import BACKEND_FILE
from ray_reshard.frameworks.megatron import LATEST_STATE, RANK_FOLDER, TRACKER, rank_folders
from ray_reshard.frameworks.megatron import distributed as torch_dist
from ray_reshard.frameworks.megatron.keys import COMMON_FILE, NAMING
from ray_reshard.frameworks.pytorch import dcp
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)

RELEASE = "release"
_MAX_BYTES = 1 << 10
TRAIN_STATE = "train_state.pt"


def folder_name(step: int | str) -> str:
    return RELEASE if step == RELEASE else f"iter_{int(step):07}"


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    """The train state overrules the text, as it does in the trainer."""
    if tracker := folder.files.get(LATEST_STATE):
        iteration = _step_in(tracker)
        name = folder_name(RELEASE if iteration is None else iteration)
        if TRACKER in folder.files and (other := folder_name(_text(folder.files[TRACKER]))) != name:
            log.info(
                "Reading %s, as %s says, and not the %s of %s.", name, tracker.url, other, TRACKER
            )
    else:
        tracker = folder.files[TRACKER]
        name = folder_name(_text(tracker))
    step = folder.subfolder(name, tracker.url)
    if any(re.fullmatch(RANK_FOLDER, name) for name in step.folders):
        return rank_folders.read(step, options)
    if step.files.keys() & {BACKEND_FILE, COMMON_FILE}:
        return torch_dist.read(step, options)
    if ".metadata" in step.files:
        if (checkpoint := dcp.read(step, options)).naming == NAMING:
            return checkpoint
        raise UnsupportedError(
            f"{step.url} has no {BACKEND_FILE}. Either its save has not finished, or its "
            "--ckpt-format is torch_dcp. Save it as torch_dist, or name that folder itself to get "
            "its tensors as they are stored."
        )
    raise IncompleteCheckpointError(
        f"{tracker.url} points to {step.url}, which is missing or has no {BACKEND_FILE}. The save "
        "or copy is incomplete: fetch that folder, or name an earlier one."
    )


def _text(tracker: StoredFile) -> str:
    text = tracker.read_all(_MAX_BYTES).decode("utf-8-sig", "replace").strip().lower()
    if re.fullmatch(rf"[0-9]+|{RELEASE}", text):
        return text
    raise (DamagedCheckpointError if text else IncompleteCheckpointError)(
        f"{tracker.url} holds {text[:40]!r}, not an iteration or 'release' in UTF-8. Correct it, "
        "or name the iteration's folder."
    )


def _step_in(train_state: StoredFile) -> int | None:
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
