"""Writing what torch.save would: with room left for shards, or a small file again once edited."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ray_reshard.containers.pickles.emitter import dumps
from ray_reshard.containers.pickles.objects import PERSISTENT, Global, Instance
from ray_reshard.containers.torch.archive import TYPED_STORAGES, T, zip_segments
from ray_reshard.containers.torch.saved import Saved, expecting, text
from ray_reshard.core import limits
from ray_reshard.core.arrays import Shape, row_major_strides
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.shard import Selection

_NO_HOOKS = Instance(Global("collections", "OrderedDict"))

_MAX_VALUES = 1_000_000
_MAX_BYTES = 16 << 20


def tensor_call(key: int, dtype: DType, selection: Selection) -> Instance:
    """Return what stands in a pickle for a row-major tensor that fills storage number `key`."""
    typed = TYPED_STORAGES.get(dtype.name)
    kind = Global("torch", typed) if typed else Global("torch.storage", "UntypedStorage")
    length = selection.size * (1 if typed else dtype.size)
    storage = Instance(PERSISTENT, (("storage", kind, str(key), "cpu", length),))
    strides = row_major_strides([max(1, n) for n in selection.shape])
    args = (storage, 0, selection.shape, strides, False, _NO_HOOKS)
    if typed:
        return Instance(Global("torch._utils", "_rebuild_tensor_v2"), args)
    return Instance(
        Global("torch._utils", "_rebuild_tensor_v3"), (*args, Global("torch", dtype.name))
    )


def saved_segments(root: Any, storages: list[tuple[T, int]]) -> list[bytes | T]:
    """Return the file of a value whose `tensor_call`s count `storages`, each with its size."""
    literals = {"data.pkl": dumps(root), "byteorder": b"little", "version": b"3\n"}
    records: list[tuple[str, bytes | T, int]] = [
        (f"archive/{name}", data, len(data)) for name, data in literals.items()
    ]
    records += [(f"archive/data/{key}", *storage) for key, storage in enumerate(storages)]
    return zip_segments(records)


def saved_value(value: Any) -> bytes:
    """Return the file of plain values and stand-ins."""
    no_storages: list[tuple[bytes, int]] = []
    return b"".join(saved_segments(value, no_storages))


@lru_cache(maxsize=4096)
def frame(dtype: DType, shape: Shape) -> tuple[bytes, bytes]:
    """Return what comes before and after the data in the file of one tensor."""
    selection = Selection(shape, ())
    call = tensor_call(0, dtype, selection)
    head, _, tail = saved_segments(call, [(None, selection.size * dtype.size)])
    assert head is not None
    assert tail is not None
    return head, tail


def detached(saved: Saved) -> Any:
    """Return the root, in which each storage's `state` is a function that fetches its bytes."""
    for storage in _storages(saved.root, saved.url):
        storage.state = partial(_fetch, saved, storage.args)
    return saved.root


def _fetch(saved: Saved, args: Any) -> bytes:
    with expecting("a trainer's state", saved.url):
        _, _, key, _, _ = args[0]
        size = saved.archive.records[record := f"data/{text(key)}"].size
    limits.require_at_most(size, _MAX_BYTES, "bytes in one tensor", saved.url)
    return saved.archive.content(record)


def scalar(value: float, dtype: str) -> Instance:
    """Return a detached tensor of one number."""
    call = tensor_call(0, BY_NAME[dtype], Selection((), ()))
    call.args[0].state = np.array(value, dtype).tobytes
    return call


def float_of(value: Any) -> float | None:
    """Return the number in a detached tensor of one float32."""
    match value:
        case Instance(args=(Instance(args=((_, Global(name="FloatStorage"), *_),)) as storage, *_)):
            data = storage.state() if storage.kind == PERSISTENT else b""
            return float(np.frombuffer(data, "<f4")[0]) if len(data) == 4 else None
    return None


def resaved(root: Any) -> bytes:
    """Return the file of a value that is made of plain values and detached ones."""
    storages = list(dict.fromkeys(_storages(root, "The trainer's state")))
    contents = [storage.state() for storage in storages]
    for key, storage in enumerate(storages):
        mark, kind, _, _, length = storage.args[0]
        storage.args = ((mark, kind, str(key), "cpu", length),)
    return b"".join(saved_segments(root, [(data, len(data)) for data in contents]))


def number_in(saved: Saved, value: Any, name: str) -> Any:
    """Return a number as it is, and the first element of a tensor as a number."""
    if type(value) in (int, float, bool):
        return value
    tensor = saved.tensor(value, name)
    with expecting(f"a number as {name!r}", saved.url):
        data = saved.archive.read(int(tensor.pieces.offset[0]), tensor.dtype.size)
    return np.frombuffer(data, tensor.dtype.to_numpy())[0].real.item()


def _storages(root: Any, url: str) -> Iterator[Instance]:
    """Yield the storages in a value.

    Shared parts count at each use, as they will when they are saved.
    """
    pending, count = [(root, 0)], 0
    while pending:
        value, depth = pending.pop()
        count += 1 + (len(value) // 64 if type(value) is bytes else 0)
        limits.require_at_most(count + len(pending), _MAX_VALUES, "values", url)
        limits.require_at_most(depth, limits.MAX_NESTING, "levels of nesting", url)
        inside: Any = ()
        if type(value) is Instance and value.kind == PERSISTENT:
            yield value
        elif type(value) is Instance:
            inside = (value.args, value.state, value.items, value.entries)
        elif type(value) is dict:
            inside = (*value, *value.values())
        elif type(value) in (list, tuple, set):
            inside = value
        pending += ((item, depth + 1) for item in inside)
