"""The saved steps of a training run."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError, some_names
from ray_reshard.discovery.file_kinds import (
    TRACKER,
    WHOLE_FILES,
    is_weights,
    likely_step,
    series_of,
    stated_step,
)
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.state import FOLDER

log = logging.getLogger(__name__)

R = TypeVar("R")

_IN_PROGRESS = re.compile(r"(?i)^\.|(?<![a-z])(te?mp|unfinished|incomplete|partial)(?![a-z])")
_ORBAX_STEP = "_CHECKPOINT_METADATA"
_ORBAX_TREE = "_METADATA"
_TRACKED_STEP = "latest_checkpointed_iteration.txt"
_TAG_FILES = ("latest", "latest_universal")
_TRAINERS_STEP = re.compile(r"(iter_|checkpoint-|global_step_?|step-)\d+")
_IN_A_STEP = (
    r"actor|critic|model(_and_optim)?|policy|dist_ckpt|weights|pytorch_model_fsdp_\d+"
    r"|mp_rank_[\d_]+"
)
_NUMBERED = re.compile(r"(.*?)(?<![\d.])(\d{1,18})((?:\.[a-z]+)*)")
_PART = re.compile(r"(?i)(rank|of|shard|part|process|expert|layer|seed|dist|[tpde]p)[-_]?$")
_LEAST_LAST_STEP = 100


def by_step(url: str, steps: Mapping[str, int | None]) -> dict[int, list[str]]:
    """Group the names that have a step. They must all be of one series."""
    saves = {
        n: step for n, step in steps.items() if step is not None and not _IN_PROGRESS.search(n)
    }
    # Beside a trainer's own steps lie copies such as checkpoint-500-merged.
    saves = {n: step for n, step in saves.items() if _TRAINERS_STEP.fullmatch(n)} or saves
    if len(series := {series_of(name): name for name in saves}) > 1:
        raise UnsupportedError(
            f"{url} holds steps of more than one kind, such as {some_names(series.values())}. "
            "Name the step to read."
        )
    grouped: dict[int, list[str]] = {}
    for name, step in saves.items():
        grouped.setdefault(step, []).append(name)
    return grouped


def saved_in(folder: Folder) -> dict[int, list[str]]:
    """Return the subfolders that are steps, up to the one that a tracker names as finished."""
    names = folder.folders
    # Plain numbers are Orbax's steps or a job's, or else they may be ranks.
    if (plain := next(filter(str.isdigit, names), None)) and (
        {_ORBAX_STEP, "default/", f"{FOLDER}/"}.isdisjoint(folder.look_into(plain).names)
    ):
        names = [name for name in names if not name.isdigit()]
    steps = by_step(folder.url, {name: likely_step(name) for name in names})
    if not steps:
        numbered = {m[0]: int(m[2]) for m in map(_NUMBERED.fullmatch, names) if m}
        if numbered and _is_managed(folder.look_into(min(numbered))):
            steps = by_step(folder.url, numbered)
    if tracker := folder.files.get(_TRACKED_STEP):
        text = tracker.read(0, 64).decode("utf-8-sig", "replace").strip()
        if text.isdecimal() and int(text) in steps:
            return {step: names for step, names in steps.items() if step <= int(text)}
    return steps


def saved_beside_model(folder: Folder) -> dict[int, list[str]]:
    """A model has subfolders of its own, so only those that a trainer has named count as steps."""
    names = filter(_TRAINERS_STEP.fullmatch, folder.folders)
    return by_step(folder.url, {name: likely_step(name) for name in names})


def files_of_steps(folder: Folder) -> dict[int, list[str]]:
    """Return the files of a run that saves each step as one file."""
    stated = {file.name: stated_step(file.name) for _, file in folder.matching(WHOLE_FILES)}
    names = [name for name, step in stated.items() if step is not None]
    if not 1 < len({stated[name] for name in names}) == len(names):
        return {}
    return by_step(folder.url, stated)


def latest_whole(url: str, steps: Mapping[int, list[str]], read: Callable[[list[str]], R]) -> R:
    """Read the last step that is whole, and say which that is."""
    faults = []
    for _, names in sorted(steps.items(), reverse=True):
        try:
            result = read(names)
        except DamagedCheckpointError as error:
            faults.append(error)
            continue
        for fault in faults:
            log.warning("Passed over a later step. %s", fault)
        log.info("%s is a training run. Reading its latest whole step, %s.", url, names[0])
        return result
    raise faults[0]


def trackers_in(folder: Folder) -> list[str]:
    return [name for name in (*folder.files, *folder.folders) if re.fullmatch(TRACKER, name)]


def is_a_step(folder: Folder) -> bool:
    """Whether a folder is a run's step or a part of one, by its name or by what lies around it."""
    urls = {folder.url, os.path.realpath(folder.url) if os.path.isabs(folder.url) else folder.url}
    for url in urls:
        if re.search(rf"/{_TRAINERS_STEP.pattern}(/({_IN_A_STEP}))?$", url):
            return True
        above, name = folder.above(url)
        if _ORBAX_STEP in above.files or re.fullmatch(_IN_A_STEP, name):
            above, name = folder.above(above.url)
        if _is_tracked(above, name) or _is_one_of_several(above, name):
            return True
    return False


def _is_tracked(run: Folder, name: str) -> bool:
    trackers = (run.files[tracker] for tracker in trackers_in(run) if tracker in run.files)
    named = (file.read(0, 4096).decode("utf-8-sig", "replace").strip() for file in trackers)
    return any(text.rstrip("/").rpartition("/")[2] == name for text in named)


def _is_one_of_several(run: Folder, name: str) -> bool:
    series = [other for other in run.folders if series_of(other) == series_of(name)]
    if name not in series or not _NUMBERED.fullmatch(name):
        return False
    if _is_managed(run.look_into(name)):
        return True
    if likely_step(name) is None and name not in _far_apart(series):
        return False
    # A job fills a folder with results that are named like the steps.
    return any(FOLDER not in run.look_into(other).folders for other in series if other != name)


def _is_managed(step: Folder) -> bool:
    """Orbax's CheckpointManager keeps its trees in subfolders, and lets a step have any prefix."""
    return _ORBAX_STEP in step.files and _ORBAX_TREE not in step.files


def _far_apart(names: Iterable[str]) -> set[str]:
    """Return those like model_650.pt and model_1300.pt: ranks and parts are counted one by one."""
    series: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        if not _PART.search(match[1]):
            series[match[1], match[3]][match[0]] = int(match[2])
    return {
        name
        for numbers in series.values()
        if (last := max(numbers.values())) >= _LEAST_LAST_STEP
        and last - min(numbers.values()) >= 2 * len(numbers)
        for name in numbers
    }


def foreign_steps(folder: Folder, paths: Iterable[str], ours: Collection[str]) -> list[str]:
    """Return the saved steps among a folder's files, but for the paths in `ours`."""
    our_folders = {path.partition("/")[0] for path in ours if is_weights(path)}
    # DeepSpeed's steps have any name.
    has_tags = any(name in folder.files and name not in ours for name in _TAG_FILES)
    foreign = [path for path in paths if path not in ours]
    tops = (path.partition("/")[0] for path in foreign if "/" in path)
    steps = [top for top in tops if top not in our_folders and _TRAINERS_STEP.fullmatch(top)]
    saved = [path for path in foreign if is_weights(path) or path.endswith(".metadata")]
    steps += sorted(_far_apart({path.partition("/")[0] for path in saved}))
    managed = (re.fullmatch(rf"([^/]*\d)/{_ORBAX_STEP}", path) for path in foreign)
    steps += [m[1] for m in managed if m and f"{m[1]}/{_ORBAX_TREE}" not in foreign]
    series = Counter(map(_series_in_folder, saved))
    for path in saved:
        *folders, name = path.split("/")
        is_one_of_many = bool(ours) or series[_series_in_folder(path)] > 1
        step = likely_step(name) if is_one_of_many else stated_step(name)
        if depths := [n for n, part in enumerate(folders, 1) if likely_step(part) is not None]:
            steps.append("/".join(folders[: depths[0]]))
        elif step is not None or (folders and (has_tags or folders[0] in our_folders)):
            steps.append(path)
    return list(dict.fromkeys(steps))


def _series_in_folder(path: str) -> tuple[str, str]:
    folder, _, name = path.rpartition("/")
    return folder, series_of(name)
