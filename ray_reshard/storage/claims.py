"""One run at a time on a target: who holds it, and the file lock that a disk uses for that."""

import errno
import fcntl
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import msgspec

from ray_reshard.core.errors import TargetError
from ray_reshard.storage.local import LocalStore, reporting

log = logging.getLogger(__name__)

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_ATTEMPTS = 20


class ClaimedError(TargetError):
    """Another run holds the target."""


class Claim(Protocol):
    """The right of one run to write to a target."""

    @property
    def lost(self) -> bool:
        """Whether it is known, with no request, that another run has taken over."""

    def renew(self) -> bool:
        """Ask the storage, and return whether the claim is still ours."""

    def release(self) -> None: ...


class Holder(msgspec.Struct, frozen=True):
    """The process that holds a claim."""

    host: str
    pid: int
    since: str
    machine: str
    """Processes with the same value see each other's numbers. Empty where that is not known."""
    started: str
    """Tells the process from a later one with its number."""

    @staticmethod
    def this_process() -> "Holder":
        since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
        return Holder(os.uname().nodename, os.getpid(), since, _machine(), _started(os.getpid()))

    def is_alive(self) -> bool | None:
        """Return None for a process that cannot be seen from here."""
        if not self.machine or self.machine != _machine():
            return None
        return _started(self.pid) == self.started


def held_by(holder: Holder | None, url: str) -> ClaimedError:
    who = "" if holder is None else f": process {holder.pid} on {holder.host}, since {holder.since}"
    return ClaimedError(
        f"Another run holds {url}{who}. Wait until it ends, or choose another target."
    )


def _machine() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return ""


def _started(pid: int) -> str:
    """Return the tick at which a process began, or nothing if it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return ""
    return "" if state == b"Z" else fields[18].decode()


class FileLock:
    """Folders that were made for the lock go with it, if nothing else has been put in them."""

    lost = False

    def __init__(self, store: LocalStore, target: str, path: str) -> None:
        self._store, self._target, self._path = store, target, Path(path)
        folder, *above = self._path.parents
        if folder.is_symlink():  # What it leads to would be swept.
            raise TargetError(f"{folder} is a symbolic link, and must be a folder. Remove it.")
        self._made = [folder, *(parent for parent in above if not os.path.exists(parent))]
        with reporting("write", target):
            # A run that is just ending removes the file, and perhaps its folders.
            if not any(self._acquire() for _ in range(_ATTEMPTS)):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        with suppress(OSError):  # A full disk must not keep `clean` from making room.
            os.ftruncate(self._descriptor, 0)
            os.write(self._descriptor, msgspec.json.encode(Holder.this_process()))

    def _acquire(self) -> bool:
        try:
            # The folders around the target are not ours to make private.
            os.makedirs(os.path.dirname(self._target), exist_ok=True)
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            self._descriptor = self._store.create(str(self._path), flags)
        except FileNotFoundError:
            return False
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                holder = self._holder()
                os.close(self._descriptor)
                raise held_by(holder, self._target) from None
            log.warning("%s has no file locks. Start no second run on it.", self._target)
        if self.renew():
            return True
        os.close(self._descriptor)
        return False

    def _holder(self) -> Holder | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(os.read(self._descriptor, 4096), type=Holder)
        return None

    def renew(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except OSError:
            return False

    def release(self) -> None:
        if self.renew():
            with suppress(OSError):
                self._path.unlink()
        os.close(self._descriptor)
        with suppress(OSError):
            for folder in self._made:
                folder.rmdir()
