"""One torch.save file: its nested object, and where the bytes of its tensors are."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from ray_reshard.containers.pickles.objects import PERSISTENT, Global, Instance
from ray_reshard.containers.torch.archive import FIRST_READ, TYPED_STORAGES, Archive, Records
from ray_reshard.containers.torch.legacy import legacy_records
from ray_reshard.core import limits
from ray_reshard.core.arrays import Shape
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError
from ray_reshard.core.tensor import Tensor
from ray_reshard.storage.store import StoredFile

_DTYPES = BY_NAME | {storage: BY_NAME[name] for name, storage in TYPED_STORAGES.items()}

_PLAIN = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_PARAMETERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")
_WITH_TYPE = ("_rebuild_from_type", "_rebuild_from_type_v2")
_OTHER_TENSORS = ("ShardedTensor", "DTensor")
# Before PyTorch 1.0, these were pickled as their classes.
_OLD_WRAPPERS = ("Parameter", "Variable")
_OLD_TENSORS = {storage.replace("Storage", "Tensor") for storage in TYPED_STORAGES.values()}


@contextmanager
def expecting(what: str, url: str) -> Iterator[None]:
    """Blame the file if the block finds a field missing or of another type."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(
            f"{url} does not hold {what} in a known form ({type(error).__name__}: "
            f"{_short(error)}). If the file is not damaged, load it with the program that wrote "
            "it, and save a plain state_dict()."
        ) from None


def _short(error: Exception) -> str:
    return next((text[:200] for text in error.args if type(text) is str), "no detail")


def count(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= limits.MAX_FILE_BYTES:
        raise ValueError("a size or offset is negative, huge or no integer")
    return value


def counts(values: Any) -> Shape:
    """Return a shape, an index or strides."""
    if type(values) not in (tuple, list) or len(values) > limits.MAX_DIMENSIONS:
        raise ValueError(f"a shape is no list of at most {limits.MAX_DIMENSIONS} lengths")
    return tuple(map(count, values))


def text(value: Any) -> str:
    if type(value) is not str:
        raise TypeError("a name is no string")
    return value


def dtype_of(kind: Any, name: str, url: str) -> DType:
    """Return the dtype that a `torch.<dtype>` or a storage class stands for."""
    if type(kind) is not Global:
        raise TypeError("a dtype is no global")
    if kind.name not in _DTYPES:
        raise UnsupportedError(
            f"Tensor {name!r} in {url} is a {kind}, which is not among the dtypes that can be "
            f"cut: {', '.join(BY_NAME)}. Save a view of it as uint8, or cast it."
        )
    return _DTYPES[kind.name]


def is_tensor(value: Any) -> bool:
    """Whether a value is a tensor of any kind. `Saved.tensor` refuses the kinds it cannot read."""
    if type(value) is not Instance or value.kind.module.partition(".")[0] != "torch":
        return False
    name = value.kind.name
    return name.startswith("_rebuild_") or name in (*_OTHER_TENSORS, *_OLD_WRAPPERS, *_OLD_TENSORS)


def unwrapped(value: Instance) -> Instance:
    """Take off what makes a tensor a Parameter or gives it attributes.

    A subclass that keeps its data in attributes becomes an Instance of that subclass.
    """
    for _ in range(limits.MAX_NESTING):
        if value.kind.name in _PARAMETERS:
            value = value.args[0]
        elif value.kind.name in _OLD_WRAPPERS:
            value = (value.state or value.args)[0]
        elif value.kind.name in _OLD_TENSORS:
            value = Instance(Global("torch._utils", _PLAIN[0]), tuple(value.state))
        elif value.kind.name in _WITH_TYPE:
            function, subclass, args, state = value.args
            if type(function) is not Global or type(subclass) is not Global:
                break
            if function.name == "_rebuild_wrapper_subclass":
                return Instance(subclass, args, state)
            value = Instance(function, args)
        else:
            return value
    raise ValueError("a tensor's wrappers are malformed")


class Saved:
    """A file that torch.save wrote.

    `root` is what was saved, with an inert Instance for each tensor and unknown object.
    """

    def __init__(self, archive: Records) -> None:
        self.archive, self.url = archive, archive.label
        self.root = archive.root()

    @staticmethod
    def open(file: StoredFile) -> "Saved":
        head = file.read(0, FIRST_READ)
        return Saved(legacy_records(file, head) or Archive(file, head=head))

    @cached_property
    def storage_starts(self) -> dict[str, int]:
        return self.archive.starts(name for name in self.archive.records if name[:5] == "data/")

    def tensor(self, value: Any, name: str, source: int = 0) -> Tensor:
        """Return a tensor found in `root`, as a piece of source number `source`."""
        with expecting(f"tensor {name!r}", self.url):
            plain = self._require_plain(unwrapped(value), name)
            storage, offset, shape, strides, *rest = plain.args
            if storage.kind != PERSISTENT:
                raise TypeError("its storage is no persistent id")
            _, kind, key, *_ = storage.args[0]
            if plain.kind.name == "_rebuild_tensor_v3":
                kind = rest.pop(2)
            if any(flags and any(flags.values()) for flags in rest[2:]):
                raise UnsupportedError(
                    f"Tensor {name!r} in {self.url} is a lazily negated or conjugated view. "
                    "Call resolve_neg() and resolve_conj() on it, and save again."
                )
            dtype, record = dtype_of(kind, name, self.url), f"data/{text(key)}"
            offset, shape, strides = count(offset), counts(shape), counts(strides)
            last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
            count(math.prod(filter(None, shape)))
        if record not in self.archive.records:
            raise self.archive.damaged(f"it lacks {record[:80]!r}, the data of tensor {name!r}")
        size = self.archive.records[record].size
        if 0 not in shape and (last + 1) * dtype.size > size:
            raise self.archive.damaged(
                f"tensor {name!r} needs {(last + 1) * dtype.size:,} bytes of a record of {size:,}"
            )
        start = self.archive.start + self.storage_starts[record] + offset * dtype.size
        return Tensor.stored(source, start, shape, dtype, tuple(n * dtype.size for n in strides))

    def _require_plain(self, value: Instance, name: str) -> Instance:
        if value.kind.name in _PLAIN:
            return value
        if value.kind.name == "DTensor":
            raise UnsupportedError(
                f"Tensor {name!r} in {self.url} is a DTensor, so the file is one rank's share. "
                "Name the folder that holds every rank's model_world_size_N_rank_R.pt, with no "
                "--source-layout, or save with torch.distributed.checkpoint."
            )
        raise UnsupportedError(
            f"Tensor {name!r} in {self.url} is made by {value.kind}, and is no dense tensor with "
            "its data in the file. Save a dense, unquantised copy, or, if it is sharded, save "
            "with torch.distributed.checkpoint."
        )
