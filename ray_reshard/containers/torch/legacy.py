"""The two formats that torch.save had before PyTorch 1.6 made it a zip.

The later one is five pickles and then the storages, each behind its number of elements. The one
from before 2017, which torchvision's first models have, is a tar. Both are shown as the zip would
be: a record for each storage, and persistent ids that name those records.
"""

import struct
import tarfile
from collections.abc import Callable, Iterable
from typing import Any

from ray_reshard.containers.pickles.objects import PERSISTENT, Global, Instance, MalformedError
from ray_reshard.containers.pickles.reader import Machine
from ray_reshard.containers.torch.archive import TYPED_STORAGES, Record, Records
from ray_reshard.core import limits
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.storage.store import StoredFile

_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_VERSION = 1001
_COUNT = struct.Struct("<q")
_LONGEST_KEY = 64
_MOST_TAR_MEMBERS = 16
_REBUILD = Global("torch._utils", "_rebuild_tensor")
# Those that cannot be cut are here too, since what lies behind them can still be read.
_ELEMENT_BYTES = {storage: BY_NAME[name].size for name, storage in TYPED_STORAGES.items()} | {
    **dict.fromkeys(("UntypedStorage", "QInt8Storage", "QUInt8Storage"), 1),
    **{"QUInt4x2Storage": 1, "QUInt2x4Storage": 1, "QInt32Storage": 4, "ComplexDoubleStorage": 16},
}


def legacy_records(file: StoredFile, head: bytes) -> Records | None:
    """Return the records of a file that begins with `head`, if it is in one of these formats."""
    if head.startswith(b"\x80") and _MAGIC in head[:32]:
        return _Stream(file, head)
    if head[257:262] == b"ustar" and not head.startswith(b"PK"):
        return _Tar(file, head)
    return None


class _Legacy(Records):
    """What both formats have in common. The whole description is read when the file is opened."""

    def __init__(self, file: StoredFile, head: bytes) -> None:
        super().__init__(file, 0, file.size, file.url, head)
        self._at, self._end = 0, file.size
        try:
            self._root = self._parse()
        except (AttributeError, LookupError, TypeError, ValueError, struct.error):
            raise self.damaged("its description of the storages is malformed") from None

    def root(self) -> Any:
        return self._root

    def _parse(self) -> Any:
        raise NotImplementedError

    def starts(self, names: Iterable[str]) -> dict[str, int]:
        return {name: self.records[name].header for name in names}

    def _next_pickle(self, persistent: Callable[[Any], Any] | None = None) -> Any:
        start, size = self._at, self._end - self._at

        def read(at: int, length: int) -> bytes:
            return self.read(start + at, min(length, size - at)) if at < size else b""

        window = (64 if self.file.remote else 4) << 10
        machine = Machine(read, size, self.label, window, persistent=persistent)
        value = machine.load()
        self._at += machine.stopped_at
        return value

    def _skip(self, length: int) -> int:
        """Move past some bytes, and return where they start."""
        start, self._at = self._at, self._at + length
        if self._at > self._end:
            cause = f"it is truncated, and lacks at least {self._at - self._end:,} bytes"
            raise self.damaged(cause, short=self._end == self.size)
        return start

    def _element_bytes(self, kind: Global) -> int:
        if kind.name not in _ELEMENT_BYTES:
            raise UnsupportedError(
                f"{self.label} holds a {kind}, whose elements are of an unknown size. Load the "
                "file with torch.load, and save it again with torch.save."
            )
        return _ELEMENT_BYTES[kind.name]

    def _add(self, key: str, start: int, size: int) -> None:
        limits.require_at_most(len(self.records), limits.MAX_TENSORS, "storages", self.label)
        if f"data/{key}" in self.records:
            raise self.damaged(f"it has the storage {key!r} twice")
        self.records[f"data/{key}"] = Record(start, 0, size, False, start + size)

    def _add_view(self, key: str, of: str, offset: int, size: int) -> None:
        """Up to PyTorch 0.4, a storage could be a stretch of another."""
        whole = self.records[f"data/{of}"]
        if offset + size > whole.size:
            raise self.damaged(f"its storage {key!r} reaches out of the one that it is a part of")
        self._add(key, whole.header + offset, size)


class _Stream(_Legacy):
    """The format from PyTorch 0.1.11 on, which `_use_new_zipfile_serialization=False` still writes.

    Its data is little-endian, whatever the third pickle says of the machine.
    """

    def _parse(self) -> Any:
        self._storages: dict[str, tuple[int, int]] = {}
        self._views: dict[str, tuple[str, int, int]] = {}
        _, version, _ = (self._next_pickle() for _ in range(3))
        if version != _VERSION:
            raise self.damaged("its version is none that torch has written")
        root = self._next_pickle(self._persistent)
        keys = list(map(_key, self._next_pickle()))
        for key in keys:
            length, width = self._storages[key]
            self._add(key, self._skip(_COUNT.size + length * width) + _COUNT.size, length * width)
        self._require_end()
        self._require_lengths(keys)
        for key, view in self._views.items():
            self._add_view(key, *view)
        return root

    def _persistent(self, saved_id: Any) -> Any:
        match saved_id:
            case ("module", Global() as kind, *_):  # A class, with its source code.
                return kind
            case ("storage", Global() as kind, key, _, length, view):
                key, width = _key(key), self._element_bytes(kind)
                stored, stored_width = self._storages.setdefault(key, (_count(length), width))
                if stored * stored_width != _count(length) * width:
                    raise MalformedError(f"it gives the storage {key!r} two sizes")
                if view is not None:
                    whole, (key, offset, length) = key, view
                    self._views[_key(key)] = whole, _count(offset) * width, _count(length) * width
                return _storage(kind, key, length)
        raise MalformedError("a persistent id is neither a storage nor a class")

    def _require_end(self) -> None:
        if self._at == self.size:
            return
        if _MAGIC in self.file.read(self._at, 32):
            raise UnsupportedError(
                f"{self.label} holds several objects that torch.save wrote one after the other. "
                "Load the one that you mean with torch.load, and save it to a file of its own."
            )
        raise self.damaged(f"{self.size - self._at:,} stray bytes follow its last storage")

    def _require_lengths(self, keys: list[str]) -> None:
        """Each place was worked out from the sizes before it, so these numbers prove them all."""

        def stated(key: str) -> bytes:
            return self.read(self.records[f"data/{key}"].header - _COUNT.size, _COUNT.size)

        for key, found in zip(keys, self.file.store.map(stated, keys), strict=True):
            if found != _COUNT.pack(self._storages[key][0]):
                raise self.damaged(f"its storage {key!r} is not where the sizes before it say")


class _Tar(_Legacy):
    """A tar of `storages`, `tensors` and `pickle`, whose persistent ids name tensors too."""

    def _parse(self) -> Any:
        members = self._members()
        self._objects: dict[str, Instance] = {}
        self._at, self._end = members["storages"]
        self._read_storages()
        self._at, self._end = members["tensors"]
        self._read_tensors()
        self._at, self._end = members["pickle"]
        return self._next_pickle(self._persistent)

    def _members(self) -> dict[str, tuple[int, int]]:
        members = {}
        for _ in range(_MOST_TAR_MEMBERS):
            block = self.read(self._skip(tarfile.BLOCKSIZE), tarfile.BLOCKSIZE)
            try:
                member = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
            except tarfile.TarError:
                break
            members[member.name] = self._skip(_count(member.size)), self._at
            if members.keys() >= {"storages", "tensors", "pickle"}:
                return members
            self._skip(-member.size % tarfile.BLOCKSIZE)
        raise self.damaged("it is a tar without torch's members, so unpack it if it is an archive")

    def _read_storages(self) -> None:
        kinds = {}
        for _ in range(_count(self._next_pickle())):
            number, _, kind = self._next_pickle()
            key, length = str(_number(number)), _count(self._integers(1)[0])
            size = length * self._element_bytes(kind)
            self._add(key, self._skip(size), size)
            kinds[key], self._objects[key] = kind, _storage(kind, key, length)
        for number, whole, offset, length in self._next_pickle():
            key, of = str(_number(number)), str(_number(whole))
            width = self._element_bytes(kinds[of])
            self._add_view(key, of, _count(offset) * width, _count(length) * width)
            self._objects[key] = _storage(kinds[of], key, length)

    def _read_tensors(self) -> None:
        total = _count(self._next_pickle())
        limits.require_at_most(total, limits.MAX_TENSORS, "tensors", self.label)
        for _ in range(total):
            number, storage, _ = self._next_pickle()
            ndim = self._integers(1)[0] & 0xFFFFFFFF  # The other half is not initialised.
            limits.require_at_most(ndim, limits.MAX_DIMENSIONS, "dimensions", self.label)
            *sizes, offset = self._integers(2 * ndim + 1)
            args = self._objects[str(_number(storage))], offset, (*sizes[:ndim],), (*sizes[ndim:],)
            self._objects[str(_number(number))] = Instance(_REBUILD, args)

    def _integers(self, count: int) -> tuple[int, ...]:
        size = count * _COUNT.size
        return struct.unpack(f"<{count}q", self.read(self._skip(size), size))

    def _persistent(self, saved_id: Any) -> Any:
        match saved_id:
            case (Global() as kind, *_):  # A class, with its source code.
                return kind
            case str() if saved_id in self._objects:
                return self._objects[saved_id]
        raise MalformedError("a persistent id names no tensor or storage of the file")


def _storage(kind: Global, key: str, length: int) -> Instance:
    return Instance(PERSISTENT, (("storage", kind, key, "cpu", length),))


def _key(value: Any) -> str:
    if type(value) is not str or len(value) > _LONGEST_KEY:
        raise TypeError("a storage's key is no short string")
    return value


def _number(value: Any) -> int:
    if type(value) is not int:
        raise TypeError("a key is no integer")
    return value


def _count(value: Any) -> int:
    if not 0 <= _number(value) <= limits.MAX_FILE_BYTES:
        raise ValueError("a size or offset is negative or huge")
    return int(value)
