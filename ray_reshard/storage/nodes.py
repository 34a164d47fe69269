"""`nodes:///path`: the union of one folder on the disks of all of a cluster's nodes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from ray_reshard.core.errors import DamagedCheckpointError, ReshardError, UsageError
from ray_reshard.core.sources import Reader, Rows
from ray_reshard.core.units import MIB
from ray_reshard.storage import node_disk
from ray_reshard.storage.node_disk import (
    Disk,
    FileOnNode,
    LostNodeError,
    Node,
    NodeLink,
    answers,
    ask,
    path_of,
)
from ray_reshard.storage.state import FOLDER
from ray_reshard.storage.store import Listing, Privacy, Store, StoredFile

# No more than this of one request is ever in Ray's object store.
_MESSAGE = 8 * MIB

_Copies = list[tuple[Node, FileOnNode]]
# Each node of a run writes its own, and no conversion reads or carries them.
_OF_ONE_NODE = re.compile(
    r"(.*[-_.])?logs?([-_.]\w+)?\.(txt|jsonl?|csv)|.*\.(log|out|err)(\.\d+)?|.*\.tfevents\..*"
    r"|training_args\.bin|\.DS_Store"
)


@dataclass(frozen=True, slots=True)
class NodeFile(StoredFile):
    """A file on the disks of one or more nodes."""

    copies: tuple[tuple[Node, FileOnNode], ...]

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(node.id for node, _ in self.copies)


def open_file(link: NodeLink, file: NodeFile) -> Reader:
    here = link.here()
    for node, copy in file.copies:
        if node.id == here:
            return Disk(link.roots).open(path_of(file.url), copy)
    # Readers of a replicated file begin with different nodes.
    first = hash(here) % len(file.copies)
    return _NodeReader(link, path_of(file.url), [*file.copies[first:], *file.copies[:first]])


@dataclass(slots=True)
class _NodeReader:
    link: NodeLink
    path: str
    copies: list[tuple[Node, FileOnNode]]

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
    """An upload to the disks of some nodes. It is its own writer, since nothing stays open."""

    link: NodeLink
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
        self, link: NodeLink, nodes: Sequence[Node], target: str, url: str, kept: Privacy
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


@dataclass(frozen=True, slots=True)
class Homes:
    """Where a target goes: the nodes that take part, and each file's size and nodes, by URL."""

    nodes: tuple[Node, ...]
    files: Mapping[str, tuple[int, tuple[Node, ...]]]


@dataclass(frozen=True)
class NodesStore(Store):
    """Files that several nodes have must be equal, unless they are only there to be replaced."""

    link: NodeLink = field(compare=False)
    compares: bool = True
    homes: Homes | None = field(default=None, compare=False)
    kept: Privacy = field(default=Privacy(), compare=False)

    @staticmethod
    def of_this_command(url: str) -> "NodesStore":
        if (link := node_disk.current.get()) is None:
            raise UsageError(
                f"{url} names a folder on the nodes of a Ray cluster. Add --ray auto, or the "
                "cluster's address."
            )
        return NodesStore(link)

    def listing(self, url: str) -> Listing:
        nodes = self.link.nodes
        copies: defaultdict[str, _Copies] = defaultdict(list)
        folders: set[str] = set()
        for node, (files, inner) in zip(nodes, self._ask("listing", url), strict=True):
            folders.update(inner)
            for name, copy in files.items():
                copies[f"{url}/{name}"].append((node, copy))
        files = self._files(dict(sorted(copies.items())))
        return Listing({file.name: file for file in files}, sorted(folders))

    def stat(self, url: str) -> StoredFile | None:
        found = zip(self.link.nodes, self._ask("stat", url), strict=True)
        copies = [(node, copy) for node, copy in found if copy]
        return self._files({url: copies})[0] if copies else None

    def _files(self, copies: Mapping[str, _Copies]) -> list[NodeFile]:
        """Return one file for each name, having compared its copies.

        A replicated file's version is its content's, so it outlasts the loss of a node.
        """
        compared = {
            url: held
            for url, held in copies.items()
            if self.compares
            and len(held) > 1
            and f"/{FOLDER}/" not in url
            and not _OF_ONE_NODE.fullmatch(url.rpartition("/")[2])
        }
        calls = [(n, "digest", (path_of(url), copy)) for url in compared for n, copy in copies[url]]
        digests, versions = iter(answers(self.link.ask(calls))), {}
        for url, held in compared.items():
            holders = {next(digests): node for node, _ in held}
            if len(holders) > 1:
                first, second, *_ = holders.values()
                raise DamagedCheckpointError(
                    f"{url} differs between the nodes {first} and {second}, and files of one name "
                    "are taken for replicas. They may be from different saves: remove or rename "
                    "the wrong one."
                )
            (versions[url],) = holders
        return [
            NodeFile(self, url, held[0][1].size, versions.get(url, held[0][1].version), tuple(held))
            for url, held in copies.items()
        ]

    def stamp(self, file: StoredFile) -> str | None:
        assert isinstance(file, NodeFile)
        return file.copies[0][1].stamp if len(file.copies) == 1 else None

    def privacy(self, urls: Sequence[str]) -> Privacy:
        found: list[Privacy] = ask(self.link, self.link.nodes, "privacy", list(map(path_of, urls)))
        return reduce(Privacy.__or__, found)

    def keeping(self, privacy: Privacy) -> "NodesStore":
        return replace(self, kept=privacy)

    def dangling(self, url: str) -> list[str]:
        return sorted({name for names in self._ask("dangling", url) for name in names})

    def open(self, file: StoredFile) -> Reader:
        assert isinstance(file, NodeFile)
        return open_file(self.link, file)

    def is_in_place(self, file: StoredFile, url: str, copies: int) -> bool:
        assert isinstance(file, NodeFile)
        if len({copy.size for _, copy in file.copies}) > 1:
            return False
        if self.homes and url in self.homes.files:
            return {node.id for node in self.homes.files[url][1]} <= {*file.nodes}
        return len(file.copies) >= copies

    def put(self, url: str, data: bytes) -> None:
        ask(self.link, self._taking_part(url), "put", path_of(url), data, self.kept)

    def delete(self, url: str) -> None:
        self._ask("delete", url)

    def delete_folder(self, url: str) -> None:
        self._ask("delete_folder", url)

    def settle(self, urls: Iterable[str], top: str) -> None:
        ask(self.link, self.link.nodes, "settle", list(map(path_of, urls)), path_of(top))

    def prune(self, urls: Iterable[str], top: str) -> None:
        ask(self.link, self.link.nodes, "prune", list(map(path_of, urls)), path_of(top))

    def require_room(self, url: str, nbytes: int, staging_url: str | None) -> None:
        needs: defaultdict[Node, int] = defaultdict(int)
        for size, nodes in self.homes.files.values() if self.homes else ():
            for node in nodes:
                needs[node] += size
        path, staging = path_of(url), staging_url and path_of(staging_url)
        answers(
            self.link.ask((n, "require_room", (path, need, staging)) for n, need in needs.items())
        )

    def begin(self, url: str, size: int, staging_url: str) -> StagedOnNodes:
        upload = self.resume(url, staging_url)
        ask(self.link, upload.homes, "begin", path_of(url), size, path_of(staging_url), self.kept)
        return upload

    def resume(self, url: str, handle: str) -> StagedOnNodes:
        nodes = self.homes.files[url][1] if self.homes else tuple(self.link.nodes)
        return StagedOnNodes(self.link, nodes, url, handle, self.kept)

    def claim(self, target: str, url: str) -> NodesClaim:
        return NodesClaim(self.link, self._taking_part(url), target, url, self.kept)

    def _taking_part(self, url: str) -> Sequence[Node]:
        """Return the nodes that are to get a file.

        With no plan to say so, they are the nodes that have the file's folder.
        """
        if self.homes:
            return self.homes.nodes
        found = zip(self.link.nodes, self._ask("listing", url.rpartition("/")[0]), strict=True)
        return [node for node, listing in found if any(listing)] or self.link.nodes[:1]

    def _ask(self, method: str, url: str) -> list[Any]:
        return ask(self.link, self.link.nodes, method, path_of(url))
