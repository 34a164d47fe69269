"""Files on a disk or a shared file system, without the cost of importing fsspec."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ray_reshard.core.errors import StorageError
from ray_reshard.storage.store import Listing, Store, StoredFile


def _failure(action: str, path: str, error: OSError) -> StorageError:
    return StorageError(f"Cannot {action} {path}: {error.strerror}.")


@contextmanager
def _reporting(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _failure(action, path, error) from error


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _move_into_place(staged: str, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.replace(staged, path)
    _sync(os.path.dirname(path))


@dataclass(frozen=True)
class LocalStore(Store):
    remote = False

    def resolve(self, url: str) -> str:
        return os.path.abspath(os.path.expanduser(url.removeprefix("file://")))

    def listing(self, url: str) -> Listing:
        listing = Listing({}, [])
        with _reporting("list", url), suppress(FileNotFoundError, NotADirectoryError):
            for name in sorted(os.listdir(url)):
                if file := self.stat(f"{url}/{name}"):
                    listing.files[name] = file
                elif os.path.isdir(f"{url}/{name}"):
                    listing.folders.append(name)
        return listing

    def stat(self, url: str) -> StoredFile | None:
        with _reporting("open", url), suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(url)
            if stat.S_ISREG(status.st_mode):
                return StoredFile(self, url, status.st_size, _version(status))
        return None

    def open(self, file: StoredFile) -> "_Reader":
        with _reporting("read", file.url):
            return _Reader(file, os.open(file.url, os.O_RDONLY))

    def put(self, url: str, data: bytes) -> None:
        with _reporting("write", url):
            os.makedirs(os.path.dirname(url), exist_ok=True)
            with open(f"{url}.partial", "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            _move_into_place(file.name, url)

    def delete(self, url: str) -> None:
        with _reporting("remove", url), suppress(FileNotFoundError):
            os.unlink(url)

    def begin(self, url: str, size: int, staging_url: str) -> "_StagedFile":
        with _reporting("write", staging_url):
            os.makedirs(os.path.dirname(staging_url), exist_ok=True)
            with open(staging_url, "wb") as file:
                file.truncate(size)
        return self.resume(url, staging_url)

    def resume(self, url: str, handle: str) -> "_StagedFile":
        return _StagedFile(url, handle)


@dataclass(frozen=True, slots=True)
class _Reader:
    file: StoredFile
    descriptor: int

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            while (count := os.preadv(self.descriptor, [buffer], offset)) < len(buffer):
                if count == 0:
                    raise self.file.changed()
                buffer, offset = buffer[count:], offset + count
        except OSError as error:
            raise _failure("read", self.file.url, error) from error

    def close(self) -> None:
        status = os.fstat(self.descriptor)
        os.close(self.descriptor)
        if _version(status) != self.file.version:
            raise self.file.changed()


@dataclass(frozen=True, slots=True)
class _StagedFile:
    url: str
    handle: str

    def open(self) -> "_Writer":
        with _reporting("write", self.url):
            return _Writer(self.url, os.open(self.handle, os.O_WRONLY))

    def sync(self) -> None:
        with _reporting("write", self.url):
            _sync(self.handle)

    def complete(self, receipts: Sequence[str]) -> None:
        with _reporting("write", self.url):
            _move_into_place(self.handle, self.url)

    def abort(self) -> None:
        LocalStore().delete(self.handle)


@dataclass(frozen=True, slots=True)
class _Writer:
    url: str
    descriptor: int

    def write(self, part: int, offset: int, data: memoryview) -> str:
        try:
            while (count := os.pwrite(self.descriptor, data, offset)) < len(data):
                data, offset = data[count:], offset + count
        except OSError as error:
            raise _failure("write", self.url, error) from error
        return ""

    def close(self) -> None:
        with _reporting("write", self.url):
            os.close(self.descriptor)
