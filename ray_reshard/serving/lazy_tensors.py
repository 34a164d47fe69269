"""torch tensors of which only the parts that are used get read.

A server's rank is handed whole tensors, takes a view of each, and copies that. Here a view costs
nothing, and any other operation first reads the box that holds the view. So the values are always
those of a real tensor, whatever the server does with it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ray_reshard.core.arrays import Array, Shape
from ray_reshard.core.box import Box

Fill = Callable[[Box, Array], bool]
"""Reads a box into these bytes, or returns False if it would rather hand over a tensor."""


class _Stored:
    """The tensor behind some views, with the boxes of it that were read."""

    def __init__(
        self, shape: Shape, dtype: Any, read: Callable[[Box], Any], fill: Fill | None
    ) -> None:
        self._whole, self._itemsize, self._read = Box.of_shape(shape), dtype.itemsize, read
        self._fill = fill
        self._boxes: dict[Box, Any] = {}

    def fills(self, target: Any, view: Any) -> bool:
        """Read a view straight into a tensor on the CPU, if both have their values in one order."""
        is_plain = type(target) in (torch.Tensor, torch.nn.Parameter) and target.is_cpu
        if self._fill is None or self._boxes or not (is_plain and target.is_contiguous()):
            return False
        is_alike = (target.shape, target.dtype) == (view.shape, view.dtype)
        if not (is_alike and view.numel() and view.dtype.itemsize == self._itemsize):
            return False
        if (found := self._within(view)) is None or found[0].size != view.numel():
            return False
        if not torch.empty_strided(view.shape, found[2], device="meta").is_contiguous():
            return False
        return self._fill(found[0], target.detach().view(-1).view(torch.uint8).numpy())

    def values(self, view: Any, *, shared: bool) -> Any:
        """Return a view's values. If `shared`, all views see what is written to them."""
        if not view.numel():
            return torch.empty(view.shape, dtype=view.dtype, device="cpu")
        box, offset, strides = self._whole, view.storage_offset(), view.stride()
        if not (shared or box in self._boxes or view.dtype.itemsize != self._itemsize):
            box, offset, strides = self._within(view) or (box, offset, strides)
        if box not in self._boxes:
            self._boxes[box] = self._read(box)
        values = torch.empty(0, dtype=view.dtype, device="cpu")
        return values.set_(self._boxes[box].untyped_storage(), offset, view.shape, strides)

    def _within(self, view: Any) -> tuple[Box, int, Shape] | None:
        """Return a view's box and its place in that, unless one of its axes spans several."""
        shape = self._whole.stop
        start = _index(view.storage_offset(), shape)
        moves = [_index(stride, shape) for stride in view.stride()]
        stop = tuple(
            first + 1 + sum((n - 1) * move[axis] for n, move in zip(view.shape, moves, strict=True))
            for axis, first in enumerate(start)
        )
        if any(last > length for last, length in zip(stop, shape, strict=True)):
            return None
        box = Box(start, stop)
        return box, 0, tuple(_offset(move, box.shape) for move in moves)


def _index(offset: int, shape: Shape) -> Shape:
    """Unravel an offset. One that lies past the end gives a first index that does so too."""
    index = []
    for axis in range(len(shape)):
        place, offset = divmod(offset, math.prod(shape[axis + 1 :]))
        index.append(place)
    return tuple(index)


def _offset(index: Shape, shape: Shape) -> int:
    return sum(place * math.prod(shape[axis + 1 :]) for axis, place in enumerate(index))


class LazyTensor(torch.Tensor):  # type: ignore[misc]
    """A view of a tensor on the CPU whose values are not read yet."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    _stored: _Stored
    _view: Any
    """The same view of a tensor on the meta device."""

    @staticmethod
    def of(
        shape: Shape, dtype: Any, read: Callable[[Box], Any], fill: Fill | None = None
    ) -> "LazyTensor":
        """`read` returns a box as a contiguous tensor that has a storage of its own."""
        whole = torch.empty(shape, dtype=dtype, device="meta")
        return LazyTensor(_Stored(shape, dtype, read, fill), whole)

    def __new__(cls, stored: _Stored, view: Any) -> "LazyTensor":
        self: LazyTensor = torch.Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device="cpu"
        )
        self._stored, self._view = stored, view
        return self

    def loaded(self, *, shared: bool = True) -> Any:
        """Return an ordinary tensor. Unless it is `shared`, it must not be written to."""
        return self._stored.values(self._view, shared=shared)

    @classmethod
    def __torch_dispatch__(
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode `reshape` and `to` arrive as they are, and may or may not be views.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op.is_view and isinstance(base := args[0], cls):
            views = op(base._view, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda view: cls(base._stored, view), views)
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], cls):
            raise NotImplementedError(f"{op} cannot change the shape of a tensor that is not read")
        is_copied = op is torch.ops.aten.copy_.default and isinstance(args[1], cls)
        if is_copied and args[1]._stored.fills(args[0], args[1]._view):
            return args[0]
        written = _written(op, args, kwargs)
        args, kwargs = tree_map_only(
            cls, lambda lazy: lazy.loaded(shared=id(lazy) in written), (args, kwargs)
        )
        return op(*args, **kwargs)

    # These reach for the memory, and torch does not dispatch them.
    def tolist(self) -> Any:
        return self.loaded(shared=False).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.loaded().numpy(force=force)

    def data_ptr(self) -> Any:
        return self.loaded().data_ptr()


def _written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> set[int]:
    """Return the ids of the arguments that an operation changes."""
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    changed = [given.get(each.name) for each in declared if each.is_write]
    return set(map(id, tree_leaves(changed)))
