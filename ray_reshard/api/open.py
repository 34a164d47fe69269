"""`open`: a checkpoint's tensors one by one, in any form that `convert` could give them."""

import copy
import operator
from collections.abc import Generator, Sequence
from contextlib import closing
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any, Self

import numpy as np

from ray_reshard.containers.in_memory import as_torch, torch_dtype
from ray_reshard.core.arrays import Array, Shape
from ray_reshard.core.box import Box
from ray_reshard.core.dtypes import DType
from ray_reshard.core.errors import UsageError
from ray_reshard.core.shard import Shard
from ray_reshard.opening import Opened, Share, Wanted, options_for
from ray_reshard.options import Options
from ray_reshard.stages.inputs import Sources

# safetensors takes these spellings too.
_IS_TORCH = {"np": False, "numpy": False, "pt": True, "torch": True, "pytorch": True}
_ALONE = Share(0, 1)


def open(
    src: Sources, framework: str = "np", rank: int | None = None, **options: Any
) -> "OpenCheckpoint":
    """Open a checkpoint, or a dict of arrays or tensors, reading only its metadata.

    `framework` is "np" for numpy arrays, or "pt" for torch tensors. The `options` are those of
    `convert` that shape tensors, such as `to`, `names`, `dtype`, `adapter` and `quantize`. With
    degrees or a layout, `rank` says whose tensors are meant. See docs/reference/loading.md.
    """
    return OpenCheckpoint(src, options_for("open", options), framework, rank)


class MissingTensorError(UsageError, KeyError):
    """No tensor has the name that was asked for."""

    __str__ = Exception.__str__


class OpenCheckpoint:
    """What `open` returns. Each read gives new tensors, and threads may share it."""

    def __init__(self, src: Sources, options: Options, framework: str, rank: int | None) -> None:
        if framework not in _IS_TORCH:
            raise UsageError(f'framework is {framework!r}. Give "np" for numpy, or "pt" for torch.')
        self._is_torch = _IS_TORCH[framework]
        if self._is_torch and not find_spec("torch"):
            raise UsageError('framework="pt" needs torch. Install it, or take framework="np".')
        self._opened = Opened.of(src, options, rank)

    def __enter__(self) -> Self:
        self._opened.require_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the reading ahead of every stream. Tensors that were handed out stay valid."""
        self._opened.close()

    @property
    def config(self) -> dict[str, Any] | None:
        """The config.json that goes with these tensors, if there is one."""
        return copy.deepcopy(self._opened.checkpoint.config)

    def keys(self) -> list[str]:
        """Return the names of the tensors, in the order of `stream`."""
        self._opened.require_open()
        return list(self._opened.shards)

    def __contains__(self, name: object) -> bool:
        return name in self._opened.shards

    def get_tensor(self, name: str) -> Any:
        """Read one tensor."""
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, Any]:
        """Read every tensor, at once."""
        return dict(self._each(self.keys(), bounded=False))

    def get_slice(self, name: str) -> "TensorSlice":
        """Return a tensor's shape and dtype. Indexing the result reads only those elements."""
        self._opened.require_open()
        if name not in self:
            like = get_close_matches(str(name), self._opened.shards, n=1)
            raise MissingTensorError(
                f"{self._opened.checkpoint.url} has no tensor {name!r}. "
                + (f"The nearest name is {like[0]!r}." if like else "keys() lists the names.")
            )
        return TensorSlice(self._opened, self._opened.shards[name], is_torch=self._is_torch)

    def stream(self) -> Generator[tuple[str, Any], None, None]:
        """Yield the name and the values of each tensor, and read ahead within `memory`."""
        return self._each(self.keys(), bounded=True)

    def _each(
        self, names: Sequence[str], *, bounded: bool
    ) -> Generator[tuple[str, Any], None, None]:
        opened, is_torch = self._opened, self._is_torch
        with closing(opened.read([*map(Wanted, names)], bounded=bounded, share=_ALONE)) as arrays:
            for name in names:
                # No variable holds the array, so it is freed as soon as the caller drops it.
                yield name, _typed(next(arrays), opened.shards[name].tensor.dtype, is_torch)


class TensorSlice:
    """A tensor that is not read yet. It takes numpy's integers, slices, `...` and None."""

    def __init__(self, opened: Opened, shard: Shard, *, is_torch: bool) -> None:
        self._opened, self._shard, self._is_torch = opened, shard, is_torch

    @property
    def shape(self) -> Shape:
        return self._shard.shape

    @property
    def dtype(self) -> Any:
        """numpy's or torch's own dtype."""
        dtype = self._shard.tensor.dtype
        return torch_dtype(dtype) if self._is_torch else dtype.to_numpy()

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        """Return the dtype as safetensors names it, such as "BF16"."""
        return self._shard.tensor.dtype.safetensors

    def __getitem__(self, index: Any) -> Any:
        ranges, shape = _ranges(index, self.shape)
        ascending = [each if each.step > 0 else each[::-1] for each in ranges]
        start = tuple(each[0] if each else 0 for each in ascending)
        stop = tuple(each[-1] + 1 if each else 0 for each in ascending)
        steps = tuple(each.step if len(each) > 1 else 1 for each in ascending)
        (bits,) = self._opened.read([Wanted(self._shard.name, Box(start, stop), steps)])
        if backwards := tuple(axis for axis, each in enumerate(ranges) if each.step < 0):
            bits = np.flip(bits, backwards).copy() if bits.size else bits
        return _typed(bits.reshape(shape), self._shard.tensor.dtype, self._is_torch)


def _typed(bits: Array, dtype: DType, is_torch: bool) -> Any:
    return as_torch(bits, dtype) if is_torch else bits.view(dtype.to_numpy())


def _ranges(index: Any, shape: Shape) -> tuple[list[range], Shape]:
    """Return the places that an index takes along each axis, and the shape of its result."""
    items = [*index] if isinstance(index, tuple) else [index]
    dots = [place for place, item in enumerate(items) if item is ...]
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(dots) > 1:
        raise IndexError(f"{index!r} is no index of a tensor of shape {list(shape)}")
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [slice(None)] * spare
    ranges, result = list[range](), list[int]()
    for item in items:
        if item is None:
            result.append(1)
            continue
        length = shape[len(ranges)]
        if isinstance(item, slice):
            ranges.append(range(length)[item])
            result.append(len(ranges[-1]))
        elif not -length <= (place := _integer(item)) < length:
            raise IndexError(f"index {place} is outside axis {len(ranges)} of {list(shape)}")
        else:
            ranges.append(range(place % length, place % length + 1))
    return ranges, tuple(result)


def _integer(item: Any) -> int:
    """To numpy and torch, a boolean is a mask and an array of one number is a list."""
    is_boolean = isinstance(item, bool) or "bool" in str(getattr(item, "dtype", ""))
    if is_boolean or getattr(item, "ndim", None) not in (None, 0) or not hasattr(item, "__index__"):
        raise TypeError(
            f"A slice takes integers, slices, ... and None, and no {type(item).__name__}. "
            "Read a range first, and index that."
        )
    return operator.index(item)
