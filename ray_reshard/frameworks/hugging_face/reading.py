"""A folder of whole tensors: in one file, or in several, with an index or without."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection

from ray_reshard.containers.index import read_indexed, read_parts, weight_map
from ray_reshard.containers.options import ReadOptions
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.coverage import prove_complete
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
    some_names,
)
from ray_reshard.discovery.file_kinds import WHOLE_FILES, series_of, stated_step
from ray_reshard.discovery.steps import by_step, latest_whole
from ray_reshard.frameworks.delta import SLIME_INDEX, SLIME_VERSION
from ray_reshard.frameworks.registry import file_reader
from ray_reshard.storage.folder import Folder, is_inside
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)

_INDEX = ".index.json"
_STANDARD = (
    *("model.safetensors", "pytorch_model.bin"),
    *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
)
_LAST = re.compile(r"last(?:-v(\d+))?\.ckpt")
# What torchtune and Lightning mean by their folder. Failing those, safetensors come first.
_PREFERRED = (r"hf_model_\d+_\d+\.pt", _LAST.pattern, r".*\.safetensors", r".*")
_PART = re.compile(r"(?:\.safetensors)?-(\d+)-of-(\d+)(?=\.\w+$)")
_RANK = re.compile(r"(?i)(rank|shard|(?<![a-z])([tpem]p|stage))[-_]?\d+")
_ADVICE = "Name one file, restore the index or manifest.json, or describe files of ranks with"


def read_folder(folder: Folder, options: ReadOptions) -> Checkpoint:
    """A model is known by the name that it would have as one file."""
    models: defaultdict[str, list[str]] = defaultdict(list)
    for match, _ in folder.matching(WHOLE_FILES):
        models[_PART.sub("", match[0].removesuffix(_INDEX))].append(match[0])
    if standard := [model for model in _STANDARD if model in models]:
        with_files = [model for model in standard if _has_files(folder, model, models[model])]
        model = (with_files or standard)[0]
        return _read_model(folder, model, models[model])
    matches = (list(filter(re.compile(pattern).fullmatch, models)) for pattern in _PREFERRED)
    candidates = next(filter(None, matches))
    indexed = [model for model in models if model + _INDEX in folder.files]
    candidates = [model for model in candidates if model in indexed] or candidates
    if len(candidates) == 1:
        return _read_model(folder, candidates[0], models[candidates[0]])
    # A Lightning run that finds an earlier run's last.ckpt saves its own as last-v1.ckpt.
    if runs := {int(m[1] or 0): [m[0]] for m in map(_LAST.fullmatch, candidates) if m}:
        return latest_whole(folder.url, runs, lambda n: _read_step(folder, n))
    steps = {name: stated_step(name) for name in candidates}
    if None in steps.values() or len(set(steps.values())) == 1:
        return _read_series(folder, candidates)
    return latest_whole(folder.url, by_step(folder.url, steps), lambda n: _read_step(folder, n))


def read_index(folder: Folder, index: StoredFile) -> Checkpoint:
    file_of, read = weight_map(index), _reader(index.name.removesuffix(_INDEX))
    try:
        return read_indexed(folder, index, file_of, read)
    except DamagedCheckpointError as error:
        files = sorted(set(file_of.values()))
        advice = "The files may be from different saves: copy the checkpoint again."
        checkpoint, found_in = read_parts(folder, files, index.url, read, advice)
        # If only some are absent, they may be lost and not renamed.
        if 0 < len(file_of.keys() - found_in.keys()) < len(file_of):
            raise error from None
    log.warning("%s is stale: its files hold other tensors than it says. Reading those.", index.url)
    return checkpoint


def _reader(name: str) -> Callable[[StoredFile], Checkpoint]:
    reader = file_reader(name)
    assert reader is not None
    return reader.read


def _has_files(folder: Folder, model: str, names: list[str]) -> bool:
    return names != [model + _INDEX] or _any_there(folder, weight_map(folder.files[names[0]]))


def _any_there(folder: Folder, file_of: dict[str, str]) -> bool:
    tops = {path.partition("/")[0] for path in file_of.values()}
    # A name that leads outside makes it no stale index, but one to refuse.
    return not (tops.isdisjoint([*folder.files, *folder.folders]) and all(map(is_inside, tops)))


def _read_model(folder: Folder, model: str, names: list[str]) -> Checkpoint:
    parts = [name for name in names if name not in (model, model + _INDEX)]
    if index := folder.files.get(model + _INDEX):
        file_of = weight_map(index)
        if _any_there(folder, file_of) or names == [index.name]:
            if model in names and model not in file_of.values():
                raise UnsupportedError(
                    f"{folder.url} holds 2 checkpoints: {model!r}, and the files of "
                    f"{index.name!r}. Name {folder.url}/{model} or {index.url} to read that one."
                )
            return read_index(folder, index)
        log.info("None of the files that %s lists is there, so it is ignored.", index.url)
    if model not in names:
        _require_every_part(folder, parts)
        checkpoint = _read_union(folder, parts)
        _refuse_unlisted_changes(folder, checkpoint)
        return checkpoint
    if re.search(r"rank[-_]?\d+", model):
        raise _incomplete(folder, [model], "which is named like one rank's file")
    return _reader(model)(folder.files[model])


def _refuse_unlisted_changes(folder: Folder, checkpoint: Checkpoint) -> None:
    """slime writes a delta's index last. Until then its frames look like tensors of bytes."""
    forms = ((tensor.ndim, tensor.dtype.name) for tensor in checkpoint.tensors.values())
    if re.fullmatch(f".*/{SLIME_VERSION}", folder.url) and set(forms) == {(1, "uint8")}:
        raise IncompleteCheckpointError(
            f"{folder.url} holds the changes of one of slime's deltas, and no {SLIME_INDEX}. "
            "Wait until the trainer has written it, or fetch it."
        )


def _require_every_part(folder: Folder, names: list[str]) -> None:
    parts = sorted((int(match[1]), int(match[2])) for match in map(_PART.search, names) if match)
    first, total = parts[0]
    is_series = first <= 1 and parts == [(first + n, total) for n in range(len(parts))]
    # Some count from 0, and then name either their number or the last of them.
    if not is_series or total not in (len(parts), parts[-1][0]) or _RANK.search(names[0]):
        raise _incomplete(folder, names, "which are not all the parts of one model")


def _read_step(folder: Folder, names: list[str]) -> Checkpoint:
    checkpoint = _read_series(folder, names)
    prove_complete(checkpoint)
    return checkpoint


def _read_series(folder: Folder, names: list[str]) -> Checkpoint:
    """Read files whose names differ in one number, which counts them."""
    if re.match(r"rank-\d+\.", names[0]):
        raise _incomplete(folder, names, "which are named like files of ranks")
    is_series = len(set(map(series_of, names))) == 1 and folder.files.keys() >= set(names)
    if not is_series or _RANK.search(names[0]):
        raise UnsupportedError(
            f"{folder.url} holds {some_names(names)}, and no single index says how they belong "
            f"together. {_ADVICE} --source-layout."
        )
    columns = zip(*(map(int, re.findall(r"\d+", name)) for name in names), strict=True)
    varying = [sorted(column) for column in columns if len(set(column)) > 1]
    counting = ([list(range(first, first + len(names)))] for first in (0, 1))
    if len(names) > 1 and varying not in counting:
        raise _incomplete(folder, names, "whose numbers do not count the parts of one model")
    return _read_union(folder, names)


def _read_union(folder: Folder, names: list[str]) -> Checkpoint:
    if len(names) == 1:
        return _reader(names[0])(folder.files[names[0]])
    advice = f"They are ranks or different saves, and no parts of one. {_ADVICE} --source-layout."
    checkpoint, _ = read_parts(folder, names, folder.url, _reader(names[0]), advice)
    log.info("No index lists the files of %s. Reading %s as one.", folder.url, some_names(names))
    return checkpoint


def _incomplete(folder: Folder, names: Collection[str], what: str) -> IncompleteCheckpointError:
    return IncompleteCheckpointError(
        f"{folder.url} holds {some_names(names)}, {what}, and no index or manifest.json. If the "
        f"save has finished, fetch the rest. {_ADVICE} --source-layout."
    )
