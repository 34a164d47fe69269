"""Any other fsspec file system, such as hf:// or gs://. It takes a file from start to end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import fsspec

from ray_reshard.core.errors import StorageError, TransientStorageError, UsageError
from ray_reshard.storage.retries import with_retries
from ray_reshard.storage.store import Listing, Store, StoredFile

R = TypeVar("R")

_VERSION_KEYS = ("blob_id", "generation", "etag", "ETag", "mtime")


class GenericStore(Store):
    takes_parts = False

    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        self._protocol, self._options = protocol, dict(options)

    def __reduce__(self) -> tuple[type["GenericStore"], tuple[str, dict[str, Any]]]:
        return GenericStore, (self._protocol, self._options)

    @cached_property
    def fs(self) -> Any:
        # The hub's listings are of one commit. Without them, each read is two requests.
        settings = {} if self._protocol == "hf" else {"use_listings_cache": False}
        try:
            return fsspec.filesystem(self._protocol, **settings | self._options)
        except (ImportError, ValueError) as error:
            raise UsageError(f"Cannot use {self._protocol}:// URLs: {error}") from None

    def call(self, url: str, request: Callable[[Any], R]) -> R:
        """Make a request of the file system. FileNotFoundError is left to the caller."""
        fs = self.fs

        def attempt() -> R:
            try:
                return request(fs)
            except (FileNotFoundError, StorageError):
                raise
            except Exception as error:  # Each file system raises its own HTTP library's errors.
                status = getattr(getattr(error, "response", None), "status_code", None) or 0
                hopeless = isinstance(error, PermissionError | ValueError | NotImplementedError)
                hopeless |= 400 <= status < 500 and status not in (408, 429)
                kind = StorageError if hopeless else TransientStorageError
                raise kind(f"Cannot reach {url}: {type(error).__name__} {status or ''}.") from None

        return with_retries(attempt)

    def resolve(self, url: str) -> str:
        url = super().resolve(url)
        return self._pinned(url) if self._protocol == "hf" else url

    def _pinned(self, url: str) -> str:
        """Name the commit, so that a push during the run cannot mix two models."""
        from huggingface_hub import HfApi

        try:
            path = self.call(url, lambda fs: fs.resolve_path(url))
        except FileNotFoundError:
            raise StorageError(
                f"{url} is not on the Hugging Face Hub, or needs a login (set HF_TOKEN)."
            ) from None
        api = HfApi(endpoint=self.fs.endpoint, token=self.fs.token)
        where = {"repo_type": path.repo_type, "revision": path.revision}
        commit = self.call(url, lambda _: api.repo_info(path.repo_id, **where).sha)
        kind = "" if path.repo_type == "model" else f"{path.repo_type}s/"
        return f"hf://{kind}{path.repo_id}@{commit}/{path.path_in_repo}".rstrip("/")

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

    def open(self, file: StoredFile) -> "_Reader":
        return _Reader(self, file)

    def put(self, url: str, data: bytes) -> None:
        self._prepare_for(url)
        self.call(url, lambda fs: fs.pipe_file(url, data))

    def delete(self, url: str) -> None:
        if self.stat(url):
            self.call(url, lambda fs: fs.rm_file(url))

    def begin(self, url: str, size: int, staging_url: str) -> "_Staged":
        self.put(staging_url, b"")
        return self.resume(url, staging_url)

    def resume(self, url: str, handle: str) -> "_Staged":
        return _Staged(self, url, handle)

    def _prepare_for(self, url: str) -> None:
        if self._protocol == "hf":
            raise UsageError("hf:// is a source only. Convert to a folder, then 'hf upload' it.")
        self.call(url, lambda fs: fs.makedirs(url.rpartition("/")[0], exist_ok=True))


@dataclass(frozen=True, slots=True)
class _Reader:
    store: GenericStore
    file: StoredFile

    def read_into(self, offset: int, buffer: memoryview) -> None:
        def fetch(fs: Any) -> None:
            # The hub's files would read 5 MiB ahead.
            exactly = {"cache_type": "none"} if self.file.url.startswith("hf://") else {}
            data = fs.cat_file(self.file.url, start=offset, end=offset + len(buffer), **exactly)
            if len(data) != len(buffer):
                raise TransientStorageError(f"A read of {self.file.url} was cut short.")
            buffer[:] = data

        try:
            self.store.call(self.file.url, fetch)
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
        return _Stream(self.url, self.store.call(self.url, lambda fs: fs.open(self.handle, "wb")))

    def sync(self) -> None:
        """A stream is durable once it is closed."""

    def complete(self, receipts: Sequence[str]) -> None:
        self.store._prepare_for(self.url)
        self.store.call(self.url, lambda fs: fs.mv(self.handle, self.url))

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
