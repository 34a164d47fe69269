"""Which files of a target --overwrite removes: those of one checkpoint, and no others."""

import logging
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, cast

from ray_reshard.core.checkpoint import CONFIG, Checkpoint
from ray_reshard.core.documents import parse_json
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    TargetError,
    UnsupportedError,
    some_names,
)
from ray_reshard.core.sources import Reader
from ray_reshard.core.tokenizer import is_tokenizer_file, needs_own_tokenizer
from ray_reshard.discovery.file_kinds import DESCRIPTION, INDEX, TRACKER, is_weights
from ray_reshard.discovery.side_files import LOADED_FILES
from ray_reshard.discovery.steps import foreign_steps, is_a_step, trackers_in
from ray_reshard.frameworks.framework import FolderReader, Writer
from ray_reshard.frameworks.native import notes
from ray_reshard.frameworks.registry import WRITERS, checkpoints_in, file_reader, several
from ray_reshard.stages.finding import read_quietly
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.state import Receipt
from ray_reshard.storage.store import Listing, Store, StoredFile
from ray_reshard.target.overlap import source_among

log = logging.getLogger(__name__)

# Lightning's lightning_logs/version_0/checkpoints/step=9.ckpt/checkpoint/ is the deepest.
_DEPTH = 5
_MARKERS = re.compile("|".join([DESCRIPTION, *(writer.markers for writer in WRITERS.values())]))
_LOADED = re.compile(f"{LOADED_FILES}|{DESCRIPTION}|{notes.NAME}")
_MODEL_MARKERS = "|".join([INDEX, *(w.markers for w in WRITERS.values() if not w.takes_adapter)])
# Loaders apply these configs to the model beside them, and vLLM prefers such weights to that model.
_OVERRIDES = re.compile(
    r"(adapter|quantize|quantization|(hf_)?quant)_config\.json|consolidated.*\.safetensors"
)
_OF_A_FORMAT = re.compile(
    "|".join(
        [DESCRIPTION, r"metadata\.json", *(f"{w.markers}|{w.files}" for w in WRITERS.values())]
    )
)
_MOST_NAMED = 20


def is_loaded(path: str) -> bool:
    """Whether some loader would take a file of this name for a part of a model."""
    return is_weights(path) or _LOADED.fullmatch(path) is not None


def refuse_training_run(folder: Folder, ours: Collection[str]) -> list[str]:
    """Return the paths of the folder's files, unless a step among them is not one of `ours`."""
    paths = list(folder.walk(_DEPTH))
    if steps := foreign_steps(folder, paths, set(ours)):
        raise TargetError(
            f"The target {folder.url} is a training run: it holds {some_names(steps)}, which no "
            "conversion wrote. Saved steps are never removed or written beside. Choose another "
            "target."
        )
    if not ours and any(map(is_weights, paths)) and is_a_step(folder):
        raise TargetError(
            f"The target {folder.url} is a step of a training run, which no conversion wrote. "
            "Saved steps are never removed. Choose another target."
        )
    return paths


def replacement(
    folder: Folder,
    receipt: Receipt | None,
    new: Collection[str],
    writer: Writer,
    model: Checkpoint,
) -> tuple[list[str], list[str]]:
    """Return what goes, and what stays though it looks like part of a model.

    Refuse a folder that would not be the new checkpoint's alone once the old one has gone.
    """
    paths = refuse_training_run(folder, receipt.files if receipt else ())
    old = {*(receipt.files if receipt else _one_checkpoint(folder, writer)), *new}
    # The walk leaves out hidden and very deep folders.
    unseen = [path for path in old if path.count("/") > _DEPTH or re.search(r"(^|/)\..*/", path)]
    paths += [path for path in sorted(unseen) if folder.store.stat(f"{folder.url}/{path}")]
    removed = [path for path in paths if path in old]
    staying = [path for path in paths if path not in old]
    _refuse_stranded_trackers(folder, old, set(removed).difference(new), new)
    rest = folder.without(path.partition("/")[0] for path in removed)
    rivals = _other_checkpoints(rest, staying, writer)
    if CONFIG in new and re.fullmatch(writer.markers, "model.safetensors"):
        rivals += _loaded_with_whole_model(rest, new, model)
    rivals += _of_another_model(folder, staying, new, model)
    if rivals:
        raise TargetError(
            f"The target {rest.url} holds {some_names(dict.fromkeys(rivals))}, which is no part "
            "of the checkpoint that --overwrite replaces, and would be loaded with the new one or "
            "in its place. Move it away, or choose another target."
        )
    like_a_model = re.compile(f"{LOADED_FILES}|{INDEX}")
    return removed, [p for p in staying if is_weights(p) or like_a_model.fullmatch(p)]


def markers_first(paths: list[str]) -> tuple[list[str], list[str]]:
    """Return the markers among some paths, and the rest.

    Trackers lead the markers, so that none ever points at what is gone.
    """
    markers = sorted(filter(_MARKERS.fullmatch, paths))
    markers.sort(key=lambda path: not re.fullmatch(TRACKER, path))
    return markers, [path for path in paths if not _MARKERS.fullmatch(path)]


def _one_checkpoint(folder: Folder, writer: Writer) -> list[str]:
    """Return the files that a loader would take in place of those that the writer makes."""
    # An adapter is loaded on top of the whole model beside it, and not in its place.
    found = [f for f in checkpoints_in(folder) if not (writer.takes_adapter and f.is_whole_model)]
    if len(found) > 1:
        raise TargetError(
            f"{several(folder, found)} --overwrite replaces only one. Remove or move away the "
            "other, or choose another target."
        )
    read = _files_of_checkpoint(found[0].reader, folder) if found else []
    # Loose weights, such as an adapter or embeddings, are loaded only by one who names them.
    is_taken = re.compile(f"{_MODEL_MARKERS}|{writer.files}").fullmatch
    is_loose = found and found[0].reader.last_resort and not any(map(is_taken, read))
    return [*([] if is_loose else read), notes.NAME]


def _refuse_stranded_trackers(
    folder: Folder, old: set[str], gone: set[str], new: Collection[str]
) -> None:
    emptied = {path.partition("/")[0] for path in gone if "/" in path and is_weights(path)}
    emptied.difference_update(path.partition("/")[0] for path in new)
    if emptied and (trackers := [name for name in trackers_in(folder) if name not in old]):
        raise TargetError(
            f"In {folder.url}, {some_names(trackers)} would be left pointing at "
            f"{some_names(sorted(emptied))}, which --overwrite removes. If no training resumes "
            "from there, remove it. Otherwise choose another target."
        )


def _other_checkpoints(rest: Folder, staying: list[str], writer: Writer) -> list[str]:
    taken = re.compile(writer.loaded)
    rivals = list(filter(taken.fullmatch, staying))
    # Loaders prefer this file to any other of whole tensors. An adapter may lie beside its base.
    comes_first = taken.fullmatch("model.safetensors") or writer.takes_adapter
    for found in checkpoints_in(rest):
        is_rival = not (found.reader.last_resort or (found.is_whole_model and comes_first))
        if is_rival and found.is_proven and _files_of_checkpoint(found.reader, rest):
            rivals += found.names
    return rivals


def _loaded_with_whole_model(rest: Folder, new: Collection[str], model: Checkpoint) -> list[str]:
    """Return the files that would change what transformers or vLLM load from the folder."""
    rivals = list(filter(_OVERRIDES.fullmatch, rest.files))
    if "model.safetensors" in new:  # With no index, vLLM loads every such file.
        for _, file in rest.matching(r".*\.safetensors"):
            reader = file_reader(file.name)
            with suppress(DamagedCheckpointError, UnsupportedError):
                if reader and not reader.read(file).tensors.keys().isdisjoint(model.tensors):
                    rivals.append(file.name)
    return rivals


def _of_another_model(
    folder: Folder, staying: list[str], new: Collection[str], model: Checkpoint
) -> list[str]:
    """Return what would mix two tokenizers, or give the new model the settings of another."""
    stale = [p for p in staying if re.fullmatch(LOADED_FILES, p) and not needs_own_tokenizer(p)]
    if stale and CONFIG in new and (file := folder.files.get(CONFIG)):
        with suppress(DamagedCheckpointError):
            old, config = parse_json(file.read_all(), dict[str, Any], file.url), model.config or {}
            if any(old.get(key) != config.get(key) for key in ("model_type", "vocab_size")):
                return stale
    return list(filter(is_tokenizer_file, stale)) if any(map(is_tokenizer_file, new)) else []


def _files_of_checkpoint(reader: FolderReader, folder: Folder) -> list[str]:
    """Return the paths of a checkpoint's weights and metadata, or none if it does not load.

    A reader also opens a config, and files that only might be its own. Those are left out.
    """
    store = _RecordingStore(folder.store)
    files = {name: store.adopt(file) for name, file in folder.files.items()}
    checkpoint = read_quietly(reader, replace(folder, store=cast(Store, store), files=files))
    if checkpoint is None:
        return []
    beside = {int(n) for content in checkpoint.side_files.values() for n in content.pieces.source}
    urls = [source.url for source in checkpoint.sources]
    weights = {url for number, url in enumerate(urls) if number not in beside}
    paths = {url: url.removeprefix(f"{folder.url}/") for url in sorted({*urls, *store.opened})}
    read = [
        path
        for url, path in paths.items()
        if url in weights or (_OF_A_FORMAT.fullmatch(path) and _matters(path, folder, checkpoint))
    ]
    if checkpoint.format != "orbax":
        return read
    from ray_reshard.frameworks.orbax.read import own_files

    return sorted({*read, *own_files(folder)})


def _matters(path: str, folder: Folder, checkpoint: Checkpoint) -> bool:
    """Whether a file with a common name belongs to the checkpoint.

    Users have a metadata.json or a strategy.json too, without which it reads the same.
    """
    if not re.fullmatch(r"(metadata|strategy)\.json", path):
        return True
    rest = folder.without([path])
    others = [read_quietly(found.reader, rest) for found in checkpoints_in(rest)]
    read = (checkpoint.format, checkpoint.mesh)
    return not any(other and (other.format, other.mesh) == read for other in others)


class _RecordingStore:
    """A store that notes which files are opened."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.opened: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def adopt(self, file: StoredFile) -> StoredFile:
        return replace(file, store=cast(Store, self))

    def listing(self, url: str) -> Listing:
        listing = self._store.listing(url)
        return replace(listing, files={n: self.adopt(file) for n, file in listing.files.items()})

    def stat(self, url: str) -> StoredFile | None:
        file = self._store.stat(url)
        return file and self.adopt(file)

    def open(self, file: StoredFile) -> Reader:
        self.opened.add(file.url)
        return self._store.open(replace(file, store=self._store))


class Replacement(NamedTuple):
    """The files of a target that a conversion removes, and those that it leaves."""

    removed: list[str]
    kept: list[str]
    """What stays though it looks like part of a model: weights, a config or a tokenizer."""


class NewCheckpoint(NamedTuple):
    """The checkpoint that a target is to hold: what it is read from, its format and its paths."""

    source: Checkpoint
    writer: Writer
    paths: Collection[str]

    def replaces(self, folder: Folder, receipt: Receipt | None) -> Replacement:
        """Find out now what would lose data, stop the commit, or lead it out of the target."""
        found = Replacement(*replacement(folder, receipt, self.paths, self.writer, self.source))
        urls = [f"{folder.url}/{path}" for path in found.removed]
        if urls and (url := source_among(urls, self.source)):
            raise TargetError(
                f"The source is read through {url}, which --overwrite would remove. "
                "Choose another target."
            )
        if os.path.isabs(folder.url):
            _require_room_for_names(folder.url, {*self.paths, *found.removed})
        return found


def announce(url: str, found: Replacement) -> None:
    if found.removed:
        names = some_names(found.removed, _MOST_NAMED)
        log.info("--overwrite removes from %s, once the new files are whole: %s.", url, names)
    if found.kept:
        names = some_names(found.kept, _MOST_NAMED)
        log.warning("%s keeps %s, which the new checkpoint does not come with.", url, names)


def _require_room_for_names(url: str, paths: Collection[str]) -> None:
    checked = {url}
    for path in sorted(paths):
        parent = f"{url}/{path}"
        in_the_way = os.path.isdir(parent)
        while not in_the_way and (parent := os.path.dirname(parent)) not in checked:
            checked.add(parent)
            in_the_way = os.path.lexists(parent) and not os.path.isdir(parent)
            if os.path.islink(parent):
                raise TargetError(
                    f"{parent} is a link, and no file is written or removed where it leads out of "
                    "the target or into another of its folders. Remove the link."
                )
        if in_the_way:
            raise TargetError(f"A folder or file is in the way of {url}/{path}. Move it away.")
