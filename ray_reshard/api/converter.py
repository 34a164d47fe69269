"""Paddle's Converter, for arrays in memory: one rank's tensors under another strategy."""

import logging
import math
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ray_reshard.core import remap
from ray_reshard.core.arrays import Array, Shape
from ray_reshard.core.box import Box
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.shard import Selection, Shard
from ray_reshard.core.sources import MemorySource, Source
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.paddle.dist_attr import (
    DistAttr,
    Held,
    Partitions,
    box_of,
    cut_points,
    locate,
    merge_block,
    part_of,
    position,
    view,
)
from ray_reshard.runtime.arrays import read_arrays

log = logging.getLogger(__name__)

Attr = Mapping[str, Any]


class _ArrayCopies:
    """Collects boxes of the caller's arrays, which the planner then copies in one run.

    An element is a last axis of unsigned words here, so that any dtype can be copied.
    """

    def __init__(self) -> None:
        self._results: list[Array | None] = []
        self._wanted: list[tuple[int, np.dtype[Any], Shape]] = []
        self._shards: list[Shard] = []
        self._sources: list[Source] = []

    def keep(self, array: Array) -> None:
        self._results.append(array)

    def request(self, shape: Shape, held: Held, box: Box) -> None:
        """Ask for a box of a tensor. If it is one of the held arrays, that is the result."""
        dtype = held[0][1].dtype
        if dtype.hasobject:
            raise TypeError(f"Arrays of {dtype} hold Python objects, which cannot be resharded.")
        same = next((array for own, array in held if own == box), None)
        if same is not None or box.size * dtype.itemsize == 0:
            self.keep(np.empty(box.shape, dtype) if same is None else same)
            return
        words = dtype.itemsize // math.gcd(dtype.itemsize, 8)
        blocks = []
        for own, array in held:
            start, stop = map(max, own.start, box.start), map(min, own.stop, box.stop)
            common = Box(tuple(start), tuple(stop))
            if min(common.shape, default=1) > 0:
                corners = (tuple(np.subtract(c, own.start)) for c in (common.start, common.stop))
                blocks.append(((*common.start, 0), self._tensor(view(array, Box(*corners)), words)))
        tensor = remap.assemble((*shape, words), blocks)
        wanted = Selection.of_box(Box((*box.start, 0), (*box.stop, words)))
        self._shards.append(Shard("array", tensor, wanted))
        self._wanted.append((len(self._results), dtype, box.shape))
        self._results.append(None)

    def _tensor(self, array: Array, words: int) -> Tensor:
        if min(array.strides, default=0) < 0:
            array = array.copy()  # Pieces cannot run backwards.
        extent = sum((n - 1) * step for n, step in zip(array.shape, array.strides, strict=True))
        first = as_strided(array, (1,), (array.itemsize,)).view(np.uint8)
        data = as_strided(first, (extent + array.itemsize,), (1,), writeable=False).data
        self._sources.append(MemorySource("an array in memory", data))
        word = BY_NAME[f"uint{8 * array.itemsize // words}"]
        strides = (*array.strides, word.size)
        return Tensor.stored(len(self._sources) - 1, 0, (*array.shape, words), word, strides)

    def run(self) -> list[Array]:
        """Return what was kept and requested, in that order of calls."""
        copied = read_arrays(self._shards, self._sources) if self._shards else []
        for (place, dtype, shape), words in zip(self._wanted, copied, strict=True):
            self._results[place] = words.reshape(-1).view(dtype).reshape(shape)
        return [array for array in self._results if array is not None]


class Converter:
    """Takes each tensor's arrays in `process_group` order, and dist_attrs by tensor name.

    `rank` defaults to PADDLE_TRAINER_ID, then RANK, then 0. See docs/reference/converter.md.
    """

    def __init__(
        self,
        tensors_dict: dict[str, list[Array]],
        pre_strategy: dict[str, Attr],
        cur_strategy: dict[str, Attr],
        *,
        rank: int | None = None,
    ) -> None:
        for name, given in (("tensors_dict", tensors_dict), ("pre_strategy", pre_strategy)):
            if not given:
                raise ValueError(f"'{name}' is None or empty, so there is nothing to convert.")
            _require_dict(name, given)
        if not cur_strategy:
            warnings.warn("'cur_strategy' is None or empty: no tensor is wanted.", stacklevel=2)
        _require_dict("cur_strategy", cur_strategy)
        self._tensors, self._pre, self._cur = tensors_dict, pre_strategy, cur_strategy
        self._rank = _rank(rank)

    def convert(self, strict: bool = True) -> dict[str, Array]:
        """Return this rank's arrays. Without `strict`, names may differ in their last `_part`."""
        only_cur = [name for name in self._cur if name not in self._pre]
        only_pre = [name for name in self._pre if name not in self._cur]
        both = [name for name in self._cur if name in self._pre]
        result = self._convert({name: name for name in both if name in self._tensors})
        matched_pre: list[str] = []
        if not strict:
            result, _, matched_pre = self.convert_with_prefix_match(result, only_cur, only_pre)
        for names, problem in (
            (set(only_cur) - result.keys(), "are not found in last training strategy"),
            (set(only_pre) - set(matched_pre), "are not found in current training strategy"),
            (
                [name for name in both if name not in self._tensors],
                "are found in pre_strategy, but are not found in checkpoint files",
            ),
        ):
            if names:
                warnings.warn(f"tensors [{names}] {problem}.", stacklevel=2)
        return result

    def convert_with_prefix_match(
        self,
        tensors_dict: dict[str, Array],
        tensor_not_in_pre: Iterable[str],
        tensor_not_in_cur: Iterable[str],
    ) -> tuple[dict[str, Array], list[str], list[str]]:
        """Add what matches to `tensors_dict`. Return it, the new names, and their old names."""
        matches = _match_stems(tensor_not_in_pre, list(tensor_not_in_cur))
        tensors_dict.update(self._convert(matches))
        for cur_name, pre_name in matches.items():
            log.info("tensor [%s] is matched with tensor [%s]", cur_name, pre_name)
        return tensors_dict, list(matches), list(matches.values())

    def _convert(self, pre_names: dict[str, str]) -> dict[str, Array]:
        copies = _ArrayCopies()
        for name, pre_name in pre_names.items():
            try:
                _request(
                    copies,
                    self._tensors[pre_name],
                    self._pre[pre_name],
                    self._cur[name],
                    self._rank,
                )
            except ValueError as error:
                origin = "" if pre_name == name else f" by '{pre_name}'"
                raise ValueError(f"Fail to convert tensor '{name}'{origin}. {error}") from None
        return dict(zip(pre_names, copies.run(), strict=True))

    @staticmethod
    def merge_and_slice(
        tensor_list: list[Array],
        pre_dist_attr: Attr,
        cur_dist_attr: Attr,
        *,
        rank: int | None = None,
    ) -> Array:
        """Return this rank's block under `cur_dist_attr`, without building the whole tensor."""
        copies = _ArrayCopies()
        _request(copies, tensor_list, pre_dist_attr, cur_dist_attr, _rank(rank))
        return copies.run()[0]

    @staticmethod
    def merge_with_dist_attr(tensor_list: list[Array], dist_attr: Attr) -> Array:
        """Return the whole tensor. Of replicas, the first counts."""
        whole = {
            "process_shape": [],
            "process_group": [0],
            "dims_mapping": [-1] * tensor_list[0].ndim,
        }
        return Converter.merge_and_slice(list(tensor_list), dist_attr, whole, rank=0)

    @staticmethod
    def slice_with_dist_attr(tensor: Array, dist_attr: Attr, *, rank: int | None = None) -> Array:
        """Return a view of this rank's block."""
        attr = DistAttr.parse(dist_attr)
        if not attr.dims_mapping:
            return tensor
        return view(tensor, box_of(attr, tensor.shape, _rank(rank)))

    @staticmethod
    def merge(
        partition_tensor_list: Partitions,
        tensor: Array,
        partition_index: list[list[int]],
        complete_shape: Sequence[int],
    ) -> None:
        """Add a block to a list of (array, [[start, stop], ...]), and join the ones that touch."""
        merge_block(partition_tensor_list, tensor, partition_index, complete_shape)

    @staticmethod
    def split(
        complete_tensor: Array, partition_index_list: Sequence[Sequence[int]], length: int
    ) -> list[Array]:
        """Cut the last `length` dimensions at the given points, into views in row-major order."""
        parts = [complete_tensor]
        for axis in range(complete_tensor.ndim - length, complete_tensor.ndim):
            parts = [p for part in parts for p in np.split(part, partition_index_list[axis], axis)]
        return parts

    @staticmethod
    def _get_split_indices(
        complete_shape: Sequence[int],
        dims_mapping: list[int],
        process_shape: list[int],
        process_group: list[int],
    ) -> list[list[int]]:
        attr = DistAttr(tuple(process_shape), tuple(process_group), tuple(dims_mapping))
        return cut_points(attr, tuple(complete_shape))

    @staticmethod
    def _get_sliced_index(
        rank_id: int,
        complete_shape: Sequence[int],
        dims_mapping: list[int],
        process_shape: list[int],
        process_group: list[int],
    ) -> int:
        attr = DistAttr(tuple(process_shape), tuple(process_group), tuple(dims_mapping))
        return int(np.ravel_multi_index(part_of(attr, rank_id), attr.parts))


def _require_dict(name: str, given: object) -> None:
    if not isinstance(given, dict):
        raise TypeError(f"The type of '{name}' should be 'dict', but got '{type(given)}'.")


def _rank(given: int | None) -> int:
    if given is not None:
        return given
    return int(os.environ.get("PADDLE_TRAINER_ID") or os.environ.get("RANK") or 0)


def _request(copies: _ArrayCopies, arrays: list[Array], pre: Attr, cur: Attr, rank: int) -> None:
    if not (isinstance(arrays, list) and all(isinstance(array, np.ndarray) for array in arrays)):
        raise AssertionError("The arrays of a tensor must be a list of numpy.ndarray.")
    source, target = DistAttr.parse(pre), DistAttr.parse(cur)
    if (source, source.dim_names) == (target, target.dim_names):
        copies.keep(arrays[position(target, rank)])
        return
    shape, held = locate(arrays, source)
    copies.request(shape, held, box_of(target, shape, rank if target.is_cut else None))


def _match_stems(cur_names: Iterable[str], pre_names: list[str]) -> dict[str, str]:
    """Return the old name that has the stem of each new one.

    A stem is a name without its last `_part`. It matches only whole words, up to that part.
    """
    stems = [(name.rpartition("_")[0], name) for name in pre_names]
    stems += [(name, name) for name in pre_names]
    by_stem: dict[str, str] = {}
    for stem, name in stems:
        by_stem.setdefault(stem, name)
    for stem, name in stems:
        for separator in re.finditer(r"[\W_]", stem):
            by_stem.setdefault(stem[separator.end() :], name)
    by_stem.pop("", None)
    return {
        name: by_stem[stem] for name in cur_names if (stem := name.rpartition("_")[0]) in by_stem
    }
