"""Reading and writing a file on nodes' disks: in place on a node that has it, else by its agent."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ray_reshard.core.errors import ReshardError
from ray_reshard.core.sizes import MIB
from ray_reshard.core.sources import Reader, Rows
from ray_reshard.storage.node_disk import Copy, Disk
from ray_reshard.storage.node_link import Link, LostNodeError, Node, ask, path_of
from ray_reshard.storage.store import Privacy, StoredFile

# No more than this of one request is ever in Ray's object store.
_MESSAGE = 8 * MIB


@dataclass(frozen=True, slots=True)
class NodeFile(StoredFile):
    copies: tuple[tuple[Node, Copy], ...]

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(node.id for node, _ in self.copies)


def open_file(link: Link, file: NodeFile) -> Reader:
    here = link.here()
    for node, copy in file.copies:
        if node.id == here:
            return Disk(link.roots).open(path_of(file.url), copy)
    # Readers of a replicated file begin with different nodes.
    first = hash(here) % len(file.copies)
    return _Reader(link, path_of(file.url), [*file.copies[first:], *file.copies[:first]])


@dataclass(slots=True)
class _Reader:
    link: Link
    path: str
    copies: list[tuple[Node, Copy]]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for start in range(0, len(buffer), _MESSAGE):
            part = buffer[start : start + _MESSAGE]
            self.gather_into([Rows(offset + start, 1, len(part), len(part))], part)

    def gather_into(self, wanted: Sequence[Rows], buffer: memoryview) -> None:
        while True:
            copies = self.copies
            node, copy = copies[0]
            try:
                buffer[:] = ask(self.link, [node], "read", self.path, copy, wanted)[0]
                return
            except LostNodeError:
                if len(copies) == 1:
                    raise
                self.copies = copies[1:]

    def close(self) -> None:
        pass


@dataclass(frozen=True, slots=True)
class StagedOnNodes:
    """It is its own writer, since nothing stays open."""

    link: Link
    homes: tuple[Node, ...]
    url: str
    handle: str
    kept: Privacy

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(node.id for node in self.homes)

    def _each(self, method: str, *arguments: Any) -> None:
        here, paths = self.link.here(), (path_of(self.url), path_of(self.handle))
        if here in self.nodes:
            getattr(Disk(self.link.roots), method)(*paths, *arguments)
        if others := [node for node in self.homes if node.id != here]:
            sent = (bytes(a) if isinstance(a, memoryview) else a for a in arguments)
            ask(self.link, others, method, *paths, *sent)

    def open(self) -> "StagedOnNodes":
        return self

    def write(self, part: int, offset: int, data: memoryview) -> str:
        for start in range(0, len(data), _MESSAGE):
            self._each("write", offset + start, data[start : start + _MESSAGE])
        return ""

    def close(self) -> None:
        pass

    def sync(self) -> None:
        self._each("sync")

    def complete(self, receipts: Sequence[str]) -> None:
        self._each("complete", self.kept)

    def abort(self) -> None:
        ask(self.link, self.homes, "delete", path_of(self.handle))


class NodesClaim:
    """A file lock on each node, which ends with its agent, and so with the driver."""

    lost = False

    def __init__(
        self, link: Link, nodes: Sequence[Node], target: str, url: str, kept: Privacy
    ) -> None:
        self._link, self._nodes, self._path = link, nodes, path_of(url)
        try:
            ask(link, nodes, "lock", path_of(target), self._path, kept)
        except ReshardError:
            self.release()
            raise

    def renew(self) -> bool:
        return all(ask(self._link, self._nodes, "holds", self._path))

    def release(self) -> None:
        with suppress(ReshardError):
            ask(self._link, self._nodes, "unlock", self._path)
