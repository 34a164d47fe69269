"""Files on a disk or a shared file system, without the cost of importing fsspec."""

import errno
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from ray_reshard.core.errors import StorageError
from ray_reshard.core.units import format_size
from ray_reshard.storage.store import Listing, Privacy, Store, StoredFile

_THIS_PROCESS = os.urandom(8)


def _failure(action: str, path: str, error: OSError) -> StorageError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    advice = " Make room, and run the same command again to resume." if full else ""
    return StorageError(f"Cannot {action} {path}: {error.strerror}.{advice}")


@contextmanager
def reporting(action: str, path: str) -> Iterator[None]:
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


def _sync_folder(path: str) -> None:
    try:
        _sync(path)
    except OSError as error:
        # It is gone, we may not list it, or its file system has no such call.
        if error.errno not in (errno.ENOENT, errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def _folders_between(paths: Iterable[str], top: str) -> list[str]:
    """Return the folders that hold these paths below `top`, the deepest first."""
    folders = set()
    for path in paths:
        while (path := os.path.dirname(path)).startswith(f"{top}/") and path not in folders:
            folders.add(path)
    return sorted(folders, reverse=True)


@dataclass(frozen=True)
class LocalStore(Store):
    """The store behind a path. What it makes is as private as `kept` says."""

    remote = False
    driver: bytes = field(default=_THIS_PROCESS, compare=False, repr=False)
    """Tells a worker that the paths are another process's."""
    kept: Privacy = field(default=Privacy(), compare=False)

    def privacy(self, urls: Sequence[str]) -> Privacy:
        umask, groups = 0, set()
        for url in urls:
            with suppress(OSError):  # Reading it will fail, and say why.
                status = os.stat(url)
                mode = status.st_mode >> (0 if stat.S_ISDIR(status.st_mode) else 2)
                umask |= (0 if mode & 0o010 else 0o070) | (0 if mode & 0o001 else 0o007)
                if not mode & 0o001:
                    groups.add(status.st_gid)
        return Privacy(umask, frozenset(groups))

    def keeping(self, privacy: Privacy) -> "LocalStore":
        return replace(self, kept=privacy)

    def umask_in(self, folder: str) -> int:
        """Return the bits to take from the mode of something new in a folder.

        A new file may belong to another group than the source, which then gets no access.
        """
        if not self.kept.groups:
            return self.kept.umask
        status = os.stat(folder)
        inherits = status.st_mode & stat.S_ISGID or sys.platform == "darwin"
        group = status.st_gid if inherits else os.getegid()
        return self.kept.umask | (0 if self.kept.groups == {group} else 0o070)

    def create(self, path: str, flags: int = os.O_WRONLY | os.O_CREAT | os.O_TRUNC) -> int:
        """Open a new file, which is as private as it will stay from its first moment."""
        self.make_folder(folder := os.path.dirname(path))
        return os.open(path, flags, 0o666 & ~self.umask_in(folder))

    def make_folder(self, path: str) -> None:
        if not os.path.isdir(path):
            self.make_folder(above := os.path.dirname(path))
            os.makedirs(path, 0o777 & ~self.umask_in(above), exist_ok=True)

    def resolve(self, url: str) -> str:
        return os.path.abspath(os.path.expanduser(url.removeprefix("file://")))

    def listing(self, url: str) -> Listing:
        listing = Listing({}, [])
        with reporting("list", url), suppress(FileNotFoundError, NotADirectoryError):
            for name in sorted(os.listdir(url)):
                path = f"{url}/{name}"
                try:
                    file = self.stat(path)
                except StorageError:
                    if os.path.islink(path):  # A loop, or one into a closed folder, dangles.
                        continue
                    raise
                if file:
                    listing.files[name] = file
                elif os.path.isdir(path):
                    listing.folders.append(name)
        return listing

    def stat(self, url: str) -> StoredFile | None:
        with reporting("open", url), suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(url)
            if stat.S_ISREG(status.st_mode):
                return StoredFile(self, url, status.st_size, _version(status))
        return None

    def stamp(self, file: StoredFile) -> tuple[int, int] | None:
        with suppress(OSError):  # Reading it will fail, and say why.
            status = os.stat(file.url)
            return status.st_ino, status.st_ctime_ns
        return None

    def dangling(self, url: str) -> list[str]:
        if not os.path.isdir(url):
            return []
        with os.scandir(url) as entries:
            return sorted(e.name for e in entries if e.is_symlink() and not os.path.exists(e.path))

    def open(self, file: StoredFile) -> "_Reader":
        with reporting("read", file.url):
            return _Reader(file, self.open_shared(file.url, os.O_RDONLY))

    def open_shared(self, path: str, flags: int) -> int:
        """Open a file that the driver has seen."""
        try:
            return os.open(path, flags)
        except (FileNotFoundError, NotADirectoryError):
            if self.driver == _THIS_PROCESS:
                raise
            raise StorageError(
                f"A worker on {os.uname().nodename} cannot see {path}, which the driver saw. "
                "Storage must be shared: mount it at the same path on every node, or use s3://."
            ) from None

    def put(self, url: str, data: bytes) -> None:
        with reporting("write", url):
            with os.fdopen(self.create(partial := f"{url}.partial"), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, url)
            _sync_folder(os.path.dirname(url))

    def delete(self, url: str) -> None:
        with reporting("remove", url), suppress(FileNotFoundError):
            os.unlink(url)

    def delete_folder(self, url: str) -> None:
        if os.path.islink(url):
            self.delete(url)
            return
        super().delete_folder(url)
        with suppress(OSError):
            os.rmdir(url)

    def settle(self, urls: Iterable[str], top: str) -> None:
        if paths := list(urls):
            with reporting("write", top):
                for folder in (*_folders_between(paths, top), top):
                    _sync_folder(folder)

    def prune(self, urls: Iterable[str], top: str) -> None:
        for folder in _folders_between(urls, top):
            with suppress(OSError):
                os.rmdir(folder)

    def require_room(self, url: str, nbytes: int, staging_url: str | None) -> None:
        with reporting("write", url):
            disk = os.statvfs(url)
            for entry in os.scandir(staging_url) if staging_url else ():
                nbytes -= entry.stat().st_blocks * 512
        free = disk.f_bavail * disk.f_frsize
        if disk.f_blocks and nbytes > free:  # Some mounts report no size at all.
            raise StorageError(
                f"There is not enough free space for {url}: it needs {format_size(nbytes)} more, "
                f"and its disk has {format_size(free)}. Make room, or choose another target."
            )

    def begin(self, url: str, size: int, staging_url: str) -> "_StagedFile":
        with reporting("write", staging_url), os.fdopen(self.create(staging_url), "wb") as file:
            file.truncate(size)
        return self.resume(url, staging_url)

    def resume(self, url: str, handle: str) -> "_StagedFile":
        return _StagedFile(self, url, handle)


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
    store: LocalStore
    url: str
    handle: str

    def open(self) -> "_Writer":
        with reporting("write", self.url):
            return _Writer(self.url, self.store.open_shared(self.handle, os.O_WRONLY))

    def sync(self) -> None:
        with reporting("write", self.url):
            _sync(self.handle)

    def complete(self, receipts: Sequence[str]) -> None:
        with reporting("write", self.url):
            self.store.make_folder(os.path.dirname(self.url))
            # The source may have been closed since an earlier run staged the file.
            umask = self.store.umask_in(os.path.dirname(self.handle))
            if umask and (mode := stat.S_IMODE(os.stat(self.handle).st_mode)) & umask:
                with suppress(OSError):  # Some mounts give all files one mode.
                    os.chmod(self.handle, mode & ~umask)
            os.replace(self.handle, self.url)

    def abort(self) -> None:
        self.store.delete(self.handle)


@dataclass(slots=True)
class _Writer:
    """Writes to a staged file, of which it has touched the range from `start` to `stop`."""

    url: str
    descriptor: int
    start: int = 0
    stop: int = 0

    def write(self, part: int, offset: int, data: memoryview) -> str:
        self.start = min(self.start, offset) if self.stop else offset
        self.stop = max(self.stop, offset + len(data))
        try:
            while (count := os.pwrite(self.descriptor, data, offset)) < len(data):
                data, offset = data[count:], offset + count
        except OSError as error:
            raise _failure("write", self.url, error) from error
        return ""

    def close(self) -> None:
        if hasattr(os, "posix_fadvise"):
            # Starts the write-back, so that a later fsync has little to wait for.
            with suppress(OSError):
                os.posix_fadvise(
                    self.descriptor, self.start, self.stop - self.start, os.POSIX_FADV_DONTNEED
                )
        with reporting("write", self.url):
            os.close(self.descriptor)
