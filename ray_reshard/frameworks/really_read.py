"""The files of a checkpoint that has no receipt, found by reading it."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from ray_reshard.containers.options import ReadOptions
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import ReshardError, StorageError
from ray_reshard.core.sources import Reader
from ray_reshard.discovery.file_kinds import DESCRIPTION
from ray_reshard.frameworks.framework import FolderReader
from ray_reshard.frameworks.orbax.own_files import own_files
from ray_reshard.frameworks.registry import WRITERS, checkpoints_in
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import Listing, Store, StoredFile

_OF_A_FORMAT = re.compile(
    "|".join(
        [DESCRIPTION, r"metadata\.json", *(f"{w.markers}|{w.files}" for w in WRITERS.values())]
    )
)


def really_read(reader: FolderReader, folder: Folder) -> list[str]:
    """Return the paths of a checkpoint's weights and metadata, or none if it does not load.

    A reader also opens a config, and files that only might be its own. Those are left out.
    """
    store = _Watched(folder.store)
    files = {name: store.adopt(file) for name, file in folder.files.items()}
    checkpoint = _quietly(reader, replace(folder, store=cast(Store, store), files=files))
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
    return sorted({*read, *own_files(folder)}) if checkpoint.format == "orbax" else read


def _matters(path: str, folder: Folder, checkpoint: Checkpoint) -> bool:
    """Users have a metadata.json or a strategy.json too, without which it reads the same."""
    if not re.fullmatch(r"(metadata|strategy)\.json", path):
        return True
    rest = folder.without([path])
    others = [_quietly(found.reader, rest) for found in checkpoints_in(rest)]
    read = (checkpoint.format, checkpoint.mesh)
    return not any(other and (other.format, other.mesh) == read for other in others)


def _quietly(reader: FolderReader, folder: Folder) -> Checkpoint | None:
    try:
        with _without_warnings():
            return reader.read(folder, ReadOptions())
    except StorageError:
        raise
    except ReshardError:
        return None


class _Watched:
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


@contextmanager
def _without_warnings() -> Iterator[None]:
    """They would seem to be about the source."""
    logger = logging.getLogger("ray_reshard")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
