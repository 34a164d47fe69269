"""The disks of a cluster's nodes: how a command reaches them, and what each node's agent serves."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from ray_reshard.core.errors import StorageError
from ray_reshard.core.sources import Reader, Rows
from ray_reshard.core.units import MIB
from ray_reshard.storage.claims import FileLock
from ray_reshard.storage.local import LocalStore
from ray_reshard.storage.store import Privacy, StoredFile

SCHEME = "nodes://"

_BLOCK = 4 * MIB


class Node(NamedTuple):
    """A node of the cluster.

    A user may call it by any of `names`, and messages call it by the first.
    """

    id: str
    names: tuple[str, ...]
    cores: float

    def __str__(self) -> str:
        return self.names[0]


class LostNodeError(StorageError):
    """A node has left the cluster, and its disk with it."""


class NodeLink(Protocol):
    """The way to the agents of all nodes. It is pickled to workers."""

    @property
    def nodes(self) -> Sequence[Node]: ...

    @property
    def roots(self) -> Sequence[str]: ...

    def here(self) -> str | None:
        """Return the id of the node whose disk this process has, if it is a worker."""

    def ask(self, calls: Iterable[tuple[Node, str, tuple[Any, ...]]]) -> list[Any]:
        """Call methods of each node's `Disk` at once. An answer may be a ReshardError."""


current: ContextVar[NodeLink | None] = ContextVar("link", default=None)


def ask(link: NodeLink, nodes: Iterable[Node], method: str, *arguments: Any) -> list[Any]:
    return answers(link.ask((node, method, arguments) for node in nodes))


def answers(found: list[Any]) -> list[Any]:
    for answer in found:
        if isinstance(answer, Exception):
            raise answer
    return found


def path_of(url: str) -> str:
    return url.removeprefix(SCHEME)


class FileOnNode(NamedTuple):
    """A file on one node."""

    size: int
    version: str
    stamp: str = ""


class Disk:
    """One node's own disk, as its agent serves it: the named folders and nothing else."""

    def __init__(self, roots: Sequence[str]) -> None:
        self._roots, self._store = roots, LocalStore()
        self._locks: dict[str, FileLock] = {}
        self._digests: dict[tuple[str, FileOnNode], str] = {}

    def _is_served(self, path: str) -> bool:
        real = f"{os.path.realpath(path)}/"
        return any(
            real.startswith(f"{os.path.realpath(root).rstrip('/')}/") for root in self._roots
        )

    def _served(self, path: str, *, follows: bool = True) -> str:
        """Return the path, or refuse it if it is outside the served folders.

        What only replaces or removes a name does not follow it, if it is a link.
        """
        if not self._is_served(path if follows else os.path.dirname(path)):
            raise StorageError(
                f"{path} lies or leads outside the folder that was named, and nothing else is "
                "served. Put the file itself there."
            )
        return path

    def named_files(self) -> list[str]:
        return list(filter(os.path.isfile, self._roots))

    def serve(self, roots: Sequence[str]) -> None:
        self._roots = roots

    def real_path(self, path: str) -> str:
        return os.path.realpath(path)

    def listing(self, path: str) -> tuple[dict[str, FileOnNode], list[str]]:
        if not self._is_served(path):
            return {}, []
        listing = self._store.listing(path)
        return {name: self._copy(file) for name, file in listing.files.items()}, listing.folders

    def _copy(self, file: StoredFile) -> FileOnNode:
        return FileOnNode(file.size, file.version, repr(self._store.stamp(file)))

    def privacy(self, paths: Sequence[str]) -> Privacy:
        return self._store.privacy(list(filter(self._is_served, paths)))

    def dangling(self, path: str) -> list[str]:
        return self._store.dangling(path) if self._is_served(path) else []

    def stat(self, path: str) -> FileOnNode | None:
        file = self._store.stat(path) if self._is_served(os.path.dirname(path)) else None
        return self._copy(file) if file else None

    def open(self, path: str, copy: FileOnNode) -> Reader:
        return StoredFile(self._store, self._served(path), copy.size, copy.version).open()

    def read(self, path: str, copy: FileOnNode, wanted: Sequence[Rows]) -> bytes:
        """Return the rows one after the other, without what lies between them."""
        found = []
        with closing(self.open(path, copy)) as reader:
            for offset, count, stride, length in wanted:
                batch = max(1, _BLOCK // max(stride, 1))
                for first in range(0, count, batch):
                    rows = min(batch, count - first)
                    block = np.empty((rows - 1) * stride + length, np.uint8)
                    reader.read_into(offset + first * stride, block.data)
                    found.append(
                        np.ndarray((rows, length), np.uint8, block, 0, (stride, 1)).tobytes()
                    )
        return b"".join(found)

    def digest(self, path: str, copy: FileOnNode) -> str:
        if (path, copy) not in self._digests:
            digest, block = xxhash.xxh3_128(), memoryview(bytearray(min(_BLOCK, copy.size)))
            with closing(self.open(path, copy)) as reader:
                for offset in range(0, copy.size, _BLOCK):
                    reader.read_into(offset, part := block[: copy.size - offset])
                    digest.update(part)
            self._digests[path, copy] = digest.hexdigest()
        return self._digests[path, copy]

    def put(self, path: str, data: bytes, kept: Privacy) -> None:
        self._store.keeping(kept).put(self._served(path), data)

    def delete(self, path: str) -> None:
        self._store.delete(self._served(path, follows=False))

    def delete_folder(self, path: str) -> None:
        self._store.delete_folder(self._served(path, follows=False))

    def settle(self, paths: Iterable[str], top: str) -> None:
        self._store.settle(paths, self._served(top))

    def prune(self, paths: Iterable[str], top: str) -> None:
        self._store.prune([self._served(path, follows=False) for path in paths], top)

    def require_room(self, path: str, nbytes: int, staging: str | None) -> None:
        has_staged = staging is not None and os.path.isdir(staging)
        self._store.require_room(self._served(path), nbytes, staging if has_staged else None)

    def begin(self, path: str, size: int, staged: str, kept: Privacy) -> None:
        self._store.keeping(kept).begin(
            self._served(path, follows=False), size, self._served(staged)
        )

    def write(self, path: str, staged: str, offset: int, data: bytes | memoryview) -> None:
        with closing(self._store.resume(path, self._served(staged)).open()) as writer:
            writer.write(0, offset, memoryview(data))

    def sync(self, path: str, staged: str) -> None:
        self._store.resume(path, self._served(staged)).sync()

    def complete(self, path: str, staged: str, kept: Privacy) -> None:
        store = self._store.keeping(kept)
        store.resume(self._served(path, follows=False), self._served(staged)).complete(())

    def lock(self, target: str, path: str, kept: Privacy) -> None:
        self._locks[path] = FileLock(self._store.keeping(kept), target, self._served(path))

    def holds(self, path: str) -> bool:
        return path in self._locks and self._locks[path].renew()

    def unlock(self, path: str) -> None:
        if lock := self._locks.pop(path, None):
            lock.release()
