"""Any other fsspec file system, such as sftp://. It takes a file from start to end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from glob import has_magic
from typing import Any, TypeVar

import fsspec

from ray_reshard.core.errors import ReshardError, StorageError, TransientStorageError, UsageError
from ray_reshard.core.sources import Reader
from ray_reshard.storage import retries
from ray_reshard.storage.attempt import in_thread, receive
from ray_reshard.storage.objects import TRANSIENT_STATUSES
from ray_reshard.storage.retries import Retrier, RetryBudget
from ray_reshard.storage.store import Listing, Store, StoredFile

R = TypeVar("R")

_VERSION_KEYS = ("blob_id", "generation", "etag", "ETag", "mtime")
_MAY_PASS = (ConnectionError, TimeoutError, EOFError)


class GenericStore(Store):
    """The store behind any other fsspec URL."""

    takes_parts = False
    settings: Mapping[str, Any] = {"use_listings_cache": False}

    def __init__(
        self, protocol: str, options: Mapping[str, Any], run: RetryBudget | None = None
    ) -> None:
        self._protocol, self.options = protocol, dict(options)
        self._retrier = Retrier(self.service, run or retries.current_budget())

    def __reduce__(self) -> tuple[type["GenericStore"], tuple[object, ...]]:
        return type(self), (self._protocol, self.options, self._retrier.budget)

    @property
    def service(self) -> str:
        return f"The {self._protocol}:// store"

    @cached_property
    def fs(self) -> Any:
        try:
            return fsspec.filesystem(self._protocol, **{**self.settings, **self.options})
        except (ImportError, TypeError, ValueError) as error:
            raise UsageError(f"Cannot use {self._protocol}:// URLs: {error}") from None

    def call(self, url: str, request: Callable[[Any], R], *, slow: bool = False) -> R:
        """Make a request of the file system. FileNotFoundError is left to the caller."""
        fs = self.fs

        def attempt() -> R:
            try:
                return request(fs)
            except (FileNotFoundError, ReshardError):
                raise
            except Exception as error:  # Each file system raises its own library's errors.
                raise self.explained(error, url) from None

        return self._retrier.run(url, lambda: in_thread(attempt), slow=slow)

    def explained(self, error: Exception, url: str) -> StorageError:
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
        name = type(error).__name__
        # HTTP libraries have no common base for a connection that failed, but name it alike.
        cut = isinstance(error, _MAY_PASS) or any(
            w in name for w in ("onnect", "Timeout", "Payload")
        )
        kind = TransientStorageError if cut or status in TRANSIENT_STATUSES else StorageError
        return kind(f"Cannot reach {url}: {name}{f' {status}' if status else ''}.")

    def listing(self, url: str) -> Listing:
        listing = Listing({}, [])
        try:
            entries = self.call(url, lambda fs: fs.ls(url, detail=True))
        except FileNotFoundError:
            return listing
        own_path = self.fs._strip_protocol(url).strip("/")
        for entry in sorted(entries, key=lambda entry: entry["name"]):
            path = entry["name"].strip("/")
            name = path.rpartition("/")[2]
            if path != own_path and entry["type"] == "directory":
                listing.folders.append(name)
            elif path != own_path:
                listing.files[name] = self._file(f"{url}/{name}", entry)
        return listing

    def stat(self, url: str) -> StoredFile | None:
        try:
            entry = self.call(url, lambda fs: fs.info(url))
        except FileNotFoundError:
            return None
        return self._file(url, entry) if entry["type"] == "file" else None

    def _file(self, url: str, entry: Mapping[str, Any]) -> StoredFile:
        version = next((entry[key] for key in _VERSION_KEYS if key in entry), "")
        return StoredFile(self, url, entry["size"], f"{entry['size']}-{version}")

    def open(self, file: StoredFile) -> Reader:
        return _GenericReader(self, file)

    def put(self, url: str, data: bytes) -> None:
        self._prepare_for(url)
        self._change(url, lambda fs: fs.pipe_file(url, data))

    def delete(self, url: str) -> None:
        if self.stat(url):
            self._change(url, lambda fs: fs.rm_file(url))

    def begin(self, url: str, size: int, staging_url: str) -> "_Staged":
        self.put(staging_url, b"")
        return self.resume(url, staging_url)

    def resume(self, url: str, handle: str) -> "_Staged":
        return _Staged(self, url, handle)

    def _prepare_for(self, url: str) -> None:
        self._change(url, lambda fs: fs.makedirs(url.rpartition("/")[0], exist_ok=True))

    def _change(self, url: str, request: Callable[[Any], R]) -> R:
        """Make a request that writes or removes.

        It is never given up for its silence, since it could still take effect later.
        """
        try:
            return self.call(url, request, slow=True)
        except FileNotFoundError:
            raise StorageError(f"Cannot write {url}: there is no such place.") from None


@dataclass(frozen=True, slots=True)
class _GenericReader:
    store: GenericStore
    file: StoredFile

    def read_into(self, offset: int, buffer: memoryview) -> None:
        def fetch(fs: Any) -> None:
            data = fs.cat_file(self.file.url, start=offset, end=offset + len(buffer))
            if len(data) != len(buffer):
                raise TransientStorageError(f"A read of {self.file.url} was cut short.")
            receive(buffer, 0, data)

        try:
            self.store.call(self.file.url, fetch, slow=True)
        except FileNotFoundError:
            raise self.file.changed() from None

    def close(self) -> None:
        now = self.store.stat(self.file.url)
        if now is None or now.version != self.file.version:
            raise self.file.changed()


@dataclass(frozen=True, slots=True)
class _Staged:
    store: GenericStore
    url: str
    handle: str

    def open(self) -> "_Stream":
        stream = self.store._change(self.url, lambda fs: fs.open(self.handle, "wb"))
        return _Stream(self.url, stream)

    def sync(self) -> None:
        """Do nothing, as a stream is durable once it is closed."""

    def complete(self, receipts: Sequence[str]) -> None:
        def move(fs: Any) -> None:
            if not has_magic(self.handle):
                fs.mv(self.handle, self.url)
            else:  # `mv` would take the name as a pattern.
                fs.cp_file(self.handle, self.url)
                fs.rm_file(self.handle)

        self.store._prepare_for(self.url)
        self.store._change(self.url, move)

    def abort(self) -> None:
        self.store.delete(self.handle)


@dataclass(frozen=True, slots=True)
class _Stream:
    url: str
    stream: Any

    def write(self, part: int, offset: int, data: memoryview) -> str:
        assert self.stream.tell() == offset
        self._once(lambda: self.stream.write(data))
        return ""

    def close(self) -> None:
        self._once(self.stream.close)

    def _once(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            raise StorageError(f"Cannot write {self.url}: {type(error).__name__}.") from None
