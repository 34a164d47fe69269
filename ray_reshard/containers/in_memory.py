"""A dict of numpy arrays or torch tensors as a checkpoint, and torch tensors as arrays.

A source stands for an entry of the dict, and looks it up whenever it is read. So a layout that
was made once serves any later values. torch is imported only for a caller who has done so.
"""

import math
import sys
from collections.abc import Hashable, Mapping
from contextlib import closing
from functools import cached_property, reduce
from operator import getitem
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from ray_reshard.containers.pickles.objects import Global, Instance
from ray_reshard.containers.pickles.state import flatten
from ray_reshard.core import limits
from ray_reshard.core.arrays import BITS, Array, Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError, UsageError
from ray_reshard.core.sources import State
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.units import MIB

FORMAT, URL = "dict", "the dict"

_Path = tuple[Hashable, ...]
_TENSOR = Global(__name__, "tensor")


def read_state(state: State) -> Checkpoint:
    """Return the dict as a checkpoint. Entries that share their memory are one source."""
    flat = flatten(_described(state, ()), URL, lambda value: value.kind == _TENSOR)
    if not flat.tensors:
        raise UsageError(f"The source is a dict with no arrays or tensors: {[*state][:5]}.")
    checkpoint = Checkpoint(FORMAT, URL, values=flat.values, skipped=flat.skipped, paths=flat.paths)
    known: dict[Hashable, tuple[int, EntrySource]] = {}
    for name, entry in flat.tensors.items():
        path, value = entry.args
        shape, dtype = _form(name, value)
        if (place := _place(value)) not in known:
            source = EntrySource(state, shape, dtype)
            known[place] = checkpoint.add_source(source), source
        number, source = known[place]
        source.paths[name] = path
        checkpoint.tensors[name] = Tensor.stored(number, 0, shape, dtype)
    return checkpoint


def _described(value: Any, path: _Path) -> Any:
    """Return a state as our reader of pickles would, so that its entries get the same names."""
    limits.require_at_most(len(path), limits.MAX_NESTING, "levels of nesting", URL)
    if isinstance(value, Mapping):
        return {key: _described(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_described(item, (*path, place)) for place, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if hasattr(value, "shape") or hasattr(value, "state_dict"):
        return Instance(_TENSOR, (path, value))
    return Global(type(value).__module__, type(value).__qualname__)


def _is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _form(name: str, value: Any) -> tuple[Shape, DType]:
    """Return the shape and the dtype of an entry, or refuse one that cannot be read."""
    kind, problem = type(value).__name__, ""
    if isinstance(value, np.ndarray | np.generic):
        dtype = value.dtype.name
    elif _is_torch(value):
        problem = _why_unreadable(value)
        dtype = "" if problem else str(value.dtype).removeprefix("torch.")
    elif hasattr(value, "state_dict"):
        dtype, problem = "", f"is a {kind}. Pass its state_dict()"
    else:
        dtype, problem = "", f"is a {kind}. Pass a numpy array or a torch tensor"
    if dtype not in BY_NAME:
        problem = problem or f"is {dtype}, which no checkpoint can hold. Cast it, or leave it out"
        raise UnsupportedError(f"The entry {name!r} of {URL} {problem}.")
    return tuple(value.shape), BY_NAME[dtype]


def _why_unreadable(tensor: Any) -> str:
    kind = type(tensor).__name__
    if hasattr(type(tensor), "full_tensor") or hasattr(type(tensor), "local_shards"):
        return (
            f"is a {kind}, of which this process holds only a part. Gather it on every rank first, "
            "with full_tensor() or get_model_state_dict(model, options=StateDictOptions("
            "full_state_dict=True)). Or save it with dcp.save, and name that folder"
        )
    if hasattr(tensor, "__tensor_flatten__") or tensor.is_quantized or tensor.is_nested:
        return f"is a {kind} that wraps other tensors. Pass its values as a plain tensor"
    if str(tensor.layout) != "torch.strided":
        return "is sparse. Pass its to_dense()"
    if tensor.is_meta or not _has_memory(tensor):
        return "has no values: it is on the meta device, or its memory was freed. Load it first"
    return ""


def _has_memory(tensor: Any) -> bool:
    """Trainers offload a tensor by shrinking its storage, and leave its shape as it was."""
    last = sum(
        (length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    return not tensor.numel() or bool(tensor.untyped_storage().nbytes() >= needed)


def _place(value: Any) -> Hashable:
    """Return what is equal for entries that are the same elements of the same memory."""
    if isinstance(value, np.generic) or 0 in value.shape:
        return id(value)
    if isinstance(value, np.ndarray):
        return value.__array_interface__["data"][0], value.shape, value.strides, value.dtype
    lazily = value.is_conj(), value.is_neg()
    return value.data_ptr(), value.shape, value.stride(), value.dtype, value.device, lazily


class EntrySource:
    """The bytes of an entry in row-major order, wherever and however its values lie."""

    url, remote = URL, False

    def __init__(self, state: State, shape: Shape, dtype: DType) -> None:
        self._state, self._form = state, (shape, dtype)
        self.size = math.prod(shape) * dtype.size
        self.paths: dict[str, _Path] = {}
        """The keys that lead to it, under each of its names. A tied weight has several."""

    @cached_property
    def version(self) -> str:
        digest, block = xxhash.xxh3_64(), np.empty(min(self.size, MIB), dtype=np.uint8).data
        with closing(self.open()) as reader:
            for start in range(0, self.size, MIB):
                reader.read_into(start, part := block[: self.size - start])
                digest.update(part)
        return digest.hexdigest()

    def open(self) -> "_EntryReader":
        values = [self._current(name) for name in self.paths]
        if len(values) > 1 and len(set(map(_place, values))) > 1:
            raise _changed(f"The entries {' and '.join(map(repr, self.paths))} are no longer tied")
        return _EntryReader(values[0], self._form[1])

    def stamp(self) -> Hashable:
        """Return what changes when the entry is replaced, or when torch writes to it."""
        value = self._current(next(iter(self.paths)))
        counts_writes = _is_torch(value) and not value.is_inference()
        return _place(value), value._version if counts_writes else 0

    def require_stamp(self, stamp: Hashable) -> None:
        if self.stamp() != stamp:
            raise DamagedCheckpointError(
                f"The entry {next(iter(self.paths))!r} of {URL} changed while a stream was under "
                "way, which would mix two states. End the stream before the values change."
            )

    def _current(self, name: str) -> Any:
        try:
            value: Any = reduce(getitem, self.paths[name], self._state)  # type: ignore[arg-type]
        except (LookupError, TypeError):
            raise _changed(f"The entry {name!r} is gone") from None
        if _form(name, value) != self._form:
            raise _changed(f"The entry {name!r} has another shape or dtype")
        return value


def _changed(what: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{what}, so {URL} has changed since it was opened. Open it again."
    )


class _EntryReader:
    def __init__(self, value: Any, dtype: DType) -> None:
        self._dtype: np.dtype[Any] = BITS[dtype.size]
        if _is_torch(value):
            self._values = bits_of(value) if is_on_host(value) else value.detach()
        elif value.dtype.isnative:
            self._values = np.asarray(value).view(self._dtype)
        else:
            self._values, self._dtype = np.asarray(value), dtype.to_numpy()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        width = self._dtype.itemsize
        first, skipped = divmod(offset, width)
        if skipped or len(buffer) % width:
            whole = np.empty(-(-(skipped + len(buffer)) // width), self._dtype)
            _copy_run(self._values, first, whole)
            buffer[:] = whole.view(np.uint8)[skipped:][: len(buffer)].data
        elif len(buffer):
            _copy_run(self._values, first, np.frombuffer(buffer, self._dtype))

    def close(self) -> None:
        pass


def _copy_run(values: Any, first: int, out: Array) -> None:
    """Fill `out` with the elements from number `first` on, counted in row-major order."""
    is_array = isinstance(values, np.ndarray)
    if values.flags.c_contiguous if is_array else values.is_contiguous():
        values = values.reshape(-1)
    width = math.prod(values.shape[1:])
    while len(out):
        row, column = divmod(first, width)
        if column or len(out) < width:
            count = min(width - column, len(out))
            _copy_run(values[row], column, out[:count])
        else:
            count = len(out) // width * width
            rows = values[row : row + count // width]
            rows = rows if is_array else bits_of(rows.cpu().resolve_conj().resolve_neg())
            out[:count].reshape(rows.shape)[...] = rows
        first, out = first + count, out[count:]


def is_on_host(tensor: Any) -> bool:
    """Whether a torch tensor's values are the very bits in this process's memory."""
    is_plain = tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
    return bool(is_plain and not _why_unreadable(tensor))


def bits_of(tensor: Any) -> Array:
    """Return the memory of a torch tensor that `is_on_host`, as unsigned integers.

    `Tensor.numpy` would forbid resizing the storage for good, which FSDP and offloading rely on.
    """
    width = tensor.element_size()
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), BITS[width])
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "typestr": BITS[width].str,
        "shape": tuple(tensor.shape),
        "strides": tuple(step * width for step in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor.detach()))


def torch_dtype(dtype: DType) -> Any:
    import torch

    if not hasattr(torch, dtype.name):
        raise UnsupportedError(f"torch {torch.__version__} has no {dtype}. Take a later release.")
    return getattr(torch, dtype.name)


def as_torch(bits: Array, dtype: DType) -> Any:
    """Return a torch tensor that shares the memory of an array of bits."""
    import torch

    return torch.from_numpy(bits.view(f"i{dtype.size}")).view(torch_dtype(dtype))
