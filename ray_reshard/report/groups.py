"""Tensors sorted by how they are cut before and after, so that each kind is studied once."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import xxhash

from ray_reshard.core import limits
from ray_reshard.core.arrays import Ints, Shape, ints
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import DType
from ray_reshard.core.placement import Placement
from ray_reshard.core.sources import ZEROS
from ray_reshard.core.tensor import Tensor
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.tiling import Distribution

# Files that are numbered for their size alone, as in model-00001-of-00004.safetensors.
_WHOLE_TENSORS = re.compile(r"\d+-of-\d+")
_RANK_FROM_ONE = re.compile(r"shard-0*([1-9]\d{0,8})-model-")


@dataclass(frozen=True, slots=True, eq=False)
class Change:
    """Tensors that go from one cut to another, both in the target's padded shape."""

    source: Distribution
    target: Distribution
    source_placement: Placement | None
    target_placement: Placement
    dtype: DType
    transformed: bool
    names: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """Changes that are the same but for their ranks, as those of two pipeline stages are."""

    changes: list[Change]

    @property
    def example(self) -> Change:
        return self.changes[0]

    @property
    def names(self) -> list[str]:
        return [name for change in self.changes for name in change.names]


def group_tensors(source: Checkpoint, arrangement: Arrangement) -> list[Group]:
    """Return the groups in the order of their first tensors."""
    sorter = _Sorter(source, arrangement)
    for name in arrangement.checkpoint.tensors:
        sorter.add(name)
    groups: dict[Hashable, Group] = {}
    for change in sorter.changes.values():
        groups.setdefault(_without_ranks(change), Group([])).changes.append(change)
    return list(groups.values())


def _without_ranks(change: Change) -> Hashable:
    source, target = change.source, change.target
    labels: dict[int, int] = {}
    ranks = [labels.setdefault(r, len(labels)) for r in source.rank.tolist() + target.rank.tolist()]
    columns = (ints(ranks), source.start, source.stop, target.start, target.stop)
    digest = xxhash.xxh3_128_digest(b"".join(column.tobytes() for column in columns))
    return target.shape, change.dtype.code, change.transformed, len(source.rank), digest


class _Sorter:
    def __init__(self, source: Checkpoint, arrangement: Arrangement) -> None:
        self.changes: dict[Hashable, Change] = {}
        self._source, self._arrangement = source, arrangement
        # ZEROS is -1, and so finds the last entry.
        self._ranks = np.append(rank_of_sources(arrangement.checkpoint), ZEROS)
        self._originals = {_identity(tensor): name for name, tensor in source.tensors.items()}
        self._placed: dict[tuple[Placement, Shape, Shape], Distribution] = {}

    def add(self, name: str) -> None:
        tensor, after = (
            self._arrangement.checkpoint.tensors[name],
            self._arrangement.placements[name],
        )
        original = self._originals.get(_identity(tensor))
        before = None if original is None else self._source.placements.get(original)
        if before is not None and before.padded(tensor.shape) != tensor.shape:
            before = None  # Its boxes include padding, which the reader has taken off.
        held = before or self._piece_digest(tensor)
        key = (held, after, tensor.shape, tensor.dtype.code, original is None)
        change = self.changes.get(key)
        if change is None:
            self._arrangement.selections(name)  # Names the tensor if its placement does not fit.
            shape = after.padded(tensor.shape)
            source = self._cut(before, tensor, shape) if before else self._piece_cut(tensor, shape)
            target = self._cut(after, tensor, shape)
            change = Change(source, target, before, after, tensor.dtype, original is None)
            self.changes[key] = change
        change.names.append(name)

    def _cut(self, placement: Placement, tensor: Tensor, shape: Shape) -> Distribution:
        key = (placement, tensor.shape, shape)
        if key not in self._placed:
            self._placed[key] = Distribution.of_selections(
                shape, placement.selections(tensor.shape)
            )
        return self._placed[key]

    def _piece_digest(self, tensor: Tensor) -> bytes:
        pieces = tensor.pieces
        ranks = self._ranks[pieces.source]
        return xxhash.xxh3_128_digest(
            ranks.tobytes() + pieces.start.tobytes() + pieces.stop.tobytes()
        )

    def _piece_cut(self, tensor: Tensor, shape: Shape) -> Distribution:
        pieces = tensor.pieces.take(tensor.pieces.source != ZEROS)
        return Distribution.of_boxes(shape, self._ranks[pieces.source], pieces.start, pieces.stop)


def _identity(tensor: Tensor) -> Hashable:
    """Return a key that stays the same when a tensor is only renamed or cast."""
    return tensor.shape, xxhash.xxh3_128_digest(tensor.pieces.table.tobytes())


def rank_of_sources(checkpoint: Checkpoint) -> Ints:
    """Return a rank for each of the checkpoint's sources.

    If one number varies among the names, it is the rank. Else files count in the order read.
    """
    extras = [*checkpoint.side_files.values()]
    ignored = {number for tensor in extras for number in tensor.pieces.source.tolist()}
    keys = {
        number: key
        for number, source in enumerate(checkpoint.sources)
        if number not in ignored and (key := _numbers(source.url.removeprefix(checkpoint.url)))
    }
    # A file with fewer numbers, such as ZeRO's model states, is shared, and rank 0 writes it.
    most = max(map(len, keys.values()), default=0)
    keys = {number: key for number, key in keys.items() if len(key) == most}
    rank_of = _ranks(list(dict.fromkeys(keys.values())))
    ranks = np.zeros(len(checkpoint.sources), dtype=np.int64)
    ranks[ints(list(keys))] = [rank_of[key] for key in keys.values()]
    return ranks


def _numbers(name: str) -> tuple[int, ...]:
    if shard := _RANK_FROM_ONE.search(name):
        return (int(shard[1]) - 1,)
    if _WHOLE_TENSORS.search(name):
        return ()
    numbers = tuple(map(int, re.findall(r"\d{1,9}", name)))
    # A rank of a distributed checkpoint writes several files, told apart by a last number.
    return numbers[:-1] if name.endswith(".distcp") else numbers


def _ranks(keys: list[tuple[int, ...]]) -> dict[tuple[int, ...], int]:
    varying = {column for column in zip(*keys, strict=True) if len(set(column)) > 1}
    if len(varying) == 1 and max(column := varying.pop()) < limits.MAX_RANKS:
        return dict(zip(keys, column, strict=True))
    return {key: rank for rank, key in enumerate(keys)}
