"""The contract that every kind of storage meets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

from ray_reshard.core import limits
from ray_reshard.core.errors import DamagedCheckpointError
from ray_reshard.core.sources import Reader, Source
from ray_reshard.core.stopping import Pool

T = TypeVar("T")
R = TypeVar("R")

CONCURRENT_REQUESTS = 128
_LEAST_SHARE = 8

# A request that makes requests of its own has only its share of them.
_share = ContextVar("share", default=CONCURRENT_REQUESTS)


@dataclass(frozen=True, slots=True)
class StoredFile:
    """A file as it was when it was listed. Reading it fails if it has changed since."""

    store: "Store"
    url: str
    size: int
    version: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def remote(self) -> bool:
        return self.store.remote

    def open(self) -> Reader:
        return self.store.open(self)

    def read(self, offset: int, length: int) -> bytes:
        """Return a range, which is shorter than asked only at the end of the file."""
        buffer = bytearray(max(0, min(length, self.size - offset)))
        if buffer:
            reader = self.open()
            try:
                reader.read_into(offset, memoryview(buffer))
            finally:
                reader.close()
        return bytes(buffer)

    def read_all(self, limit: int = limits.MAX_HEADER_BYTES) -> bytes:
        limits.require_at_most(self.size, limit, "bytes", self.url)
        return self.read(0, self.size)

    def changed(self) -> DamagedCheckpointError:
        return DamagedCheckpointError(
            f"{self.url} changed or vanished while it was being read. "
            "Wait until nothing writes to the source, then run again."
        )


def stored_files(sources: Iterable[Source]) -> list[StoredFile]:
    """Return the distinct files among sources. One that decodes a part of a file has that file."""
    files = (getattr(source, "file", source) for source in sources)
    return list({file.url: file for file in files if isinstance(file, StoredFile)}.values())


@dataclass(frozen=True, slots=True)
class Listing:
    """The files and subfolders that lie directly in a folder."""

    files: dict[str, StoredFile]
    folders: list[str]


@dataclass(frozen=True, slots=True)
class Privacy:
    """Whom some files keep out: the bits to take from a new file's mode, as a umask does."""

    umask: int = 0
    groups: frozenset[int] = frozenset()
    """The groups of those files that are open to their group, and not to everybody."""

    def __or__(self, other: "Privacy") -> "Privacy":
        return Privacy(self.umask | other.umask, self.groups | other.groups)


class PartWriter(Protocol):
    """An open upload, in the hands of one task."""

    def write(self, part: int, offset: int, data: memoryview) -> str:
        """Write bytes of a part, counted from 0, and return the receipt that `complete` needs.

        A remote store takes each part whole. A local one takes it in any number of calls.
        """

    def close(self) -> None: ...


class Upload(Protocol):
    """A file in the making, which nobody sees under its name. It is pickled to workers."""

    @property
    def handle(self) -> str:
        """What `Store.resume` needs to take it up again."""

    def open(self) -> PartWriter: ...

    def sync(self) -> None:
        """Make what has been written durable."""

    def complete(self, receipts: Sequence[str]) -> None:
        """Make the file appear, whole, in place of any old one. `Store.settle` follows."""

    def abort(self) -> None: ...


class Store(ABC):
    """Failures are StorageErrors that name the URL. A store is pickled to workers."""

    remote: ClassVar[bool] = True
    takes_parts: ClassVar[bool] = True
    """If not, a file must be written from start to end through one PartWriter."""
    copies_parts: ClassVar[bool] = False
    """Whether it can fill a part from one of its own files."""

    def stamp(self, file: StoredFile) -> object:
        """Return what changes when a file is replaced, if its version may stay the same."""
        return None

    def privacy(self, urls: Sequence[str]) -> Privacy:
        """Return who may not read all of these files and folders, where files have modes."""
        return Privacy()

    def keeping(self, privacy: Privacy) -> "Store":
        """Return a store that keeps the same people out of the files and folders that it makes."""
        return self

    def dangling(self, url: str) -> list[str]:
        """Return the names of a folder's links that lead nowhere, which no listing shows."""
        return []

    def resolve(self, url: str) -> str:
        """Return the form of a user's URL that workers can use, with no trailing slash."""
        return url.rstrip("/")

    @abstractmethod
    def listing(self, url: str) -> Listing:
        """Return what lies directly in a folder: nothing if there is no such folder."""

    @abstractmethod
    def stat(self, url: str) -> StoredFile | None:
        """Return the file at a URL, or None if there is none or it is a folder."""

    @abstractmethod
    def open(self, file: StoredFile) -> Reader: ...

    @abstractmethod
    def put(self, url: str, data: bytes) -> None:
        """Write a small file, durably and all at once."""

    @abstractmethod
    def delete(self, url: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def begin(self, url: str, size: int, staging_url: str) -> Upload:
        """Start the file `url`. A store that stages by name uses `staging_url` meanwhile."""

    @abstractmethod
    def resume(self, url: str, handle: str) -> Upload: ...

    def get(self, file: StoredFile, limit: int) -> bytes | None:
        """Read a file that a live run may replace or remove at any time."""
        found: StoredFile | None = file
        while found is not None:
            try:
                return found.read_all(limit)
            except DamagedCheckpointError:
                found, before = self.stat(file.url), found
                if found == before:
                    raise
        return None

    def is_in_place(self, file: StoredFile, url: str, copies: int) -> bool:
        """Whether a file that is or will be `url` lies on every disk that should have it."""
        return True

    def delete_folder(self, url: str) -> None:
        """Remove a folder that holds only files."""
        self.map(self.delete, [file.url for file in self.listing(url).files.values()])

    def settle(self, urls: Iterable[str], top: str) -> None:  # noqa: B027
        """Make it durable that these files, below the folder `top`, have appeared or gone."""

    def prune(self, urls: Iterable[str], top: str) -> None:  # noqa: B027
        """Remove the empty folders between these files and the folder `top`."""

    def require_room(self, url: str, nbytes: int, staging_url: str | None) -> None:  # noqa: B027
        """Stop unless so many bytes fit, counting those in the folder `staging_url` as written."""

    def together(self, *requests: Callable[[], Any]) -> list[Any]:
        return self.map(lambda request: request(), requests)

    def map(self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Make a request for each item: concurrently, where each is a round trip."""
        if not self.remote:
            return list(map(request, items))
        items, threads = list(items), _share.get()

        def with_share(item: T) -> R:
            _share.set(max(_LEAST_SHARE, threads // len(items)))
            return request(item)

        with Pool(threads) as pool:
            return list(pool.map(with_share, items))


def refuse_pointer(head: bytes, url: str) -> None:
    if b"version https://git-lfs" in head[:32]:
        raise DamagedCheckpointError(
            f"{url} is a Git LFS pointer, not the weights. Run 'git lfs pull' in that repository."
        )
