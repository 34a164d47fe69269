"""All else that lies beside a checkpoint: each file is carried over, or named as left out."""

import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from ray_reshard.containers.options import ReadOptions
from ray_reshard.core import limits
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.frameworks import notes
from ray_reshard.frameworks.file_kinds import INDEX, SAVED_STATE, TRACKER, is_weights, likely_step
from ray_reshard.frameworks.side_files import DANGLING, fault_of
from ray_reshard.storage.folder import Folder, is_inside
from ray_reshard.storage.state import FOLDER
from ray_reshard.storage.store import StoredFile

_MOST_NAMED = 4
_UNNAMED = re.compile(
    rf"{TRACKER}|{INDEX}|{notes.NAME}|\.metadata|\.git|\.cache|{FOLDER}|__pycache__"
)
_TRAINING_FILES = re.compile(
    rf"{SAVED_STATE}|trainer_state\.json|training_args\..*|zero_to_fp32\.py|run_config\.yaml"
    r"|(.*[-_.])?logs?([-_.]\w+)?\.(txt|jsonl?|csv)|.*\.(log|out|err)(\.\d+)?|.*\.tfevents\..*"
    r"|progress\.txt|latest_wandb_artifact_path\.txt|.*\.(tmp|partial|incomplete|lock)"
)
_STATE_FOLDERS = re.compile(r"(optim|optimizer|lr_scheduler|dataloader)(_\w+)?")
_TRAINING_FOLDERS = re.compile(
    r"runs|logs?|wandb|tb(_logs)?|tensorboard|mlruns|swanlog|(mp_)?rank_[\d_]+"
    rf"|{_STATE_FOLDERS.pattern}"
)
_TRAINING = "it is the state or the log of a training run"
_AROUND = "it lies around the checkpoint, in a folder with no config"


@dataclass(slots=True)
class _Sorted:
    """By their paths in the folder. `left` has the reason for each."""

    files: dict[str, StoredFile] = field(default_factory=dict)
    weights: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    seen: int = 0


def with_other_files(
    checkpoint: Checkpoint,
    folder: Folder,
    options: ReadOptions,
    *,
    own: Collection[str] = (),
    carry: bool = True,
    prefix: str = "",
) -> Checkpoint:
    """`own` are the names that belong to a checkpoint's format. `prefix` is for messages."""
    urls = [source.url for source in checkpoint.sources]
    beside = {int(n) for content in checkpoint.side_files.values() for n in content.pieces.source}
    read = (url.removeprefix(f"{folder.url}/") for n, url in enumerate(urls) if n not in beside)
    entered = [path.partition("/")[0] for path in read]
    found = _sort(folder.without([*entered, *(name for name in own if not is_weights(name))]))
    taken = {*urls, options.source_layout.url if options.source_layout else ""}
    around = []
    for path, file in found.files.items():
        if path in checkpoint.side_files or file.url in taken:
            continue
        if not carry:
            around.append(path)
        elif fault := fault_of(file):
            found.left[path] = f"it is {fault}"
        else:
            checkpoint.side_files[path] = checkpoint.bytes_of(file)
    first = urls[0].rpartition("/")[2] if urls else checkpoint.url
    reason = f"weights beside the checkpoint of {first} are not read with it"
    weights = [path for path in found.weights if path not in checkpoint.side_files]
    left = found.left | dict.fromkeys(_folded(weights), reason)
    left |= dict.fromkeys(_folded(around), _AROUND)
    skipped = {prefix + path: why for path, why in left.items()}
    return replace(checkpoint, skipped=skipped | checkpoint.skipped)


def _folded(paths: list[str]) -> list[str]:
    """A subfolder with many such files is named as a whole."""
    tops = [path.partition("/")[0] for path in paths]
    counts = Counter(tops)
    return [f"{t}/" if counts[t] > _MOST_NAMED else p for p, t in zip(paths, tops, strict=True)]


def _sort(folder: Folder) -> _Sorted:
    found = _Sorted()
    _sort_files(folder, "", found)
    for name in folder.folders:
        inner = _Sorted()
        if likely_step(name) is not None:
            found.left[f"{name}/"] = "it is another step"
        elif _enter(folder, name, "", inner):
            found.files |= inner.files
            found.left |= inner.left
            found.weights += inner.weights
        else:
            found.left[f"{name}/"] = f"it holds over {limits.MAX_SIDE_ENTRIES:,} files and folders"
    return found


def _enter(folder: Folder, name: str, above: str, found: _Sorted) -> bool:
    """Return whether the subfolder is within the limit."""
    path = f"{above}{name}/"
    if _UNNAMED.fullmatch(name):
        return True
    why = _why_not(name, _TRAINING_FOLDERS)
    if why and not (why == _TRAINING and _holds_code(folder, name)):
        found.left[path] = why
    elif os.path.islink(f"{folder.url}/{name}"):
        found.left[path] = "it is a link to another folder"
    elif FOLDER in (inner := folder.look_into(name)).folders:
        found.left[path] = "it is the result of a conversion"
    elif "adapter_config.json" in inner.files:
        found.left[path] = "it is an adapter"
    else:
        found.seen += len(inner.names)
        if found.seen > limits.MAX_SIDE_ENTRIES or path.count("/") > limits.MAX_NESTING:
            return False
        _sort_files(inner, path, found)
        return all(_enter(inner, below, path, found) for below in inner.folders)
    return True


def _holds_code(folder: Folder, name: str) -> bool:
    """A model's package may have a module such as `optim`. Loggers keep copies of scripts."""
    return bool(_STATE_FOLDERS.fullmatch(name)) and any(
        file.endswith(".py") for file in folder.look_into(name).files
    )


def _sort_files(folder: Folder, above: str, found: _Sorted) -> None:
    found.left |= {above + name: f"it is {DANGLING}" for name in folder.dangling()}
    for name, file in folder.files.items():
        if _UNNAMED.fullmatch(name):
            continue
        if why := _why_not(name, _TRAINING_FILES):
            found.left[above + name] = why
        elif is_weights(name):
            found.weights.append(above + name)
        elif file.size > limits.MAX_SIDE_FILE_BYTES:
            found.left[above + name] = f"it has over {limits.MAX_SIDE_FILE_BYTES:,} bytes"
        else:
            found.files[above + name] = file


def _why_not(name: str, training: re.Pattern[str]) -> str | None:
    if training.fullmatch(name):
        return _TRAINING
    if name.startswith(".") and name != ".gitattributes":
        return "it is hidden, and may hold secrets"
    if not (is_inside(name) and name.isprintable()):
        return "its name cannot be stored everywhere"
    return None
