"""The claim on a local target: a file lock, which ends with its process."""

import errno
import fcntl
import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from ray_reshard.core.errors import TargetError
from ray_reshard.storage.holder import Holder, held_by
from ray_reshard.storage.local import LocalStore, reporting

log = logging.getLogger(__name__)

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_ATTEMPTS = 20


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
