"""Comparing pairs of tensors in batches that fit in memory."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import accumulate, chain, count, islice, pairwise, tee

import numpy as np

from ray_reshard.core.arrays import Array, Shape
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import DType
from ray_reshard.core.errors import DamagedCheckpointError
from ray_reshard.core.shard import FileImage, Selection, Shard
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.units import MIB
from ray_reshard.planner.buffers import LEAST_MEMORY, Buffers
from ray_reshard.planner.compressed import any_compressed, joined, memory_for_chunks
from ray_reshard.planner.tasks import Pace, Planner, Task
from ray_reshard.runtime.arrays import TargetArrays, fill_arrays
from ray_reshard.runtime.decompression import DecodedChunks
from ray_reshard.runtime.reductions import with_reductions
from ray_reshard.runtime.resources import Resources
from ray_reshard.runtime.task import Workspace

_BATCH = 32 * MIB
_TILE = 1 << 17
_ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class Tolerance:
    """Values are close if |a - b| <= atol + rtol * |b|."""

    atol: float
    rtol: float


@dataclass(frozen=True, slots=True)
class Mismatch:
    """How two tensors differ."""

    count: int
    first_index: Shape
    largest: float
    """The largest absolute difference: infinite if only one side is a number."""
    nans: tuple[int, int]
    """For each side, how many elements are NaN there alone."""

    def __add__(self, other: "Mismatch") -> "Mismatch":
        return Mismatch(
            self.count + other.count,
            min(self.first_index, other.first_index),
            max(self.largest, other.largest),
            (self.nans[0] + other.nans[0], self.nans[1] + other.nans[1]),
        )


@dataclass(frozen=True, slots=True)
class _ComparedBox:
    pair: int
    box: Box
    dtypes: tuple[DType, DType]


@dataclass(frozen=True, slots=True)
class _Batch:
    number: int
    chunks: list[_ComparedBox]
    tasks: tuple[Task, Task]


@dataclass(frozen=True, slots=True)
class _CompareJob:
    """One batch, or those that share compressed chunks."""

    batches: list[_Batch]
    tolerance: Tolerance | None
    memory: int
    workspaces: tuple[Workspace, Workspace]

    def __call__(self) -> tuple[int, list[tuple[int, Mismatch]]]:
        with ExitStack() as stack:
            sides = zip(*(batch.tasks for batch in self.batches), strict=True)
            decoded = [stack.enter_context(closing(DecodedChunks(tasks))) for tasks in sides]
            found = [each for batch in self.batches for each in self._compare(batch, decoded)]
        return sum(batch.tasks[0].parts.nbytes for batch in self.batches), found

    def _compare(self, batch: _Batch, decoded: list[DecodedChunks]) -> list[tuple[int, Mismatch]]:
        sides = []
        for side, task in enumerate(batch.tasks):
            sizes = [chunk.box.size * chunk.dtypes[side].size for chunk in batch.chunks]
            starts = list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
            room = np.frombuffer(self.workspaces[side].buffer(starts[-1]), np.uint8)
            sides.append([room[at : at + size] for at, size in zip(starts, sizes, strict=False)])
            fill_arrays(task, TargetArrays(batch.number, sides[-1]), decoded=decoded[side])
        tile = min(_TILE, self.memory // 512)
        return [
            (chunk.pair, mismatch)
            for chunk, first, second in zip(batch.chunks, *sides, strict=True)
            for mismatch in _mismatches(chunk, first, second, self.tolerance, tile)
        ]


def compare(
    pairs: Sequence[tuple[Tensor, Tensor]],
    sides: tuple[Checkpoint, Checkpoint],
    resources: Resources,
    tolerance: Tolerance | None = None,
    *,
    thorough: bool = True,
    boxes: Sequence[Sequence[Box] | None] = (),
) -> dict[int, Mismatch]:
    """Return the pairs that differ, by their place. Both tensors of a pair have one shape.

    Without a tolerance, bits are compared. Unless `thorough`, a pair is left once it differs.
    `boxes` may limit each pair to some parts.
    """
    concurrency = max(1, min(resources.executor.cores, resources.memory // (2 * LEAST_MEMORY)))
    share = max(resources.memory // concurrency, 2 * LEAST_MEMORY)
    batches = _batches(pairs, boxes, min(_BATCH, share // 6))
    both = zip(
        *(_tasks(batches, pairs, side, sides[side], share // 2, resources) for side in (0, 1)),
        strict=True,
    )
    found: dict[int, Mismatch] = {}
    tasks, ahead = tee(both)
    waiting = map(_Batch, count(), batches, tasks)
    edges = pairwise(chain([0], joined(ahead, least=0)))
    groups = (list(islice(waiting, stop - first)) for first, stop in edges)
    workspaces = Workspace(), Workspace()
    jobs = (
        _CompareJob(group, tolerance, share, workspaces)
        for group in groups
        if thorough or any(chunk.pair not in found for batch in group for chunk in batch.chunks)
    )
    total = sum(chunk.box.size * chunk.dtypes[0].size for batch in batches for chunk in batch)
    with resources.progress("Comparing", total) as advance:
        for nbytes, mismatches in resources.executor.run(jobs, concurrency):
            advance(nbytes)
            for pair, mismatch in mismatches:
                found[pair] = found[pair] + mismatch if pair in found else mismatch
    return found


def check_comparisons(checkpoint: Checkpoint, resources: Resources) -> None:
    """Stop if the data contradicts what readers and transforms had to take on trust."""
    if comparisons := checkpoint.comparisons:
        pairs = [(comparison.first, comparison.second) for comparison in comparisons]
        boxes = [comparison.boxes for comparison in comparisons]
        differing = compare(pairs, (checkpoint, checkpoint), resources, thorough=False, boxes=boxes)
        for place, comparison in enumerate(comparisons):
            if (place in differing) == comparison.equal:
                raise DamagedCheckpointError(comparison.problem)


def _batches(
    pairs: Sequence[tuple[Tensor, Tensor]], boxes: Sequence[Sequence[Box] | None], most_bytes: int
) -> list[list[_ComparedBox]]:
    batches: list[list[_ComparedBox]] = []
    room = 0
    for place, (first, second) in enumerate(pairs):
        width = max(first.dtype.size, second.dtype.size)
        parts = (boxes and boxes[place]) or [Box.of_shape(first.shape)]
        for box in (run for part in parts if part.size for run in part.runs(most_bytes // width)):
            if box.size * width > room:
                batches.append([])
                room = most_bytes
            batches[-1].append(_ComparedBox(place, box, (first.dtype, second.dtype)))
            room -= box.size * width
    return batches


def _tasks(
    batches: list[list[_ComparedBox]],
    pairs: Sequence[tuple[Tensor, Tensor]],
    side: int,
    checkpoint: Checkpoint,
    memory: int,
    resources: Resources,
) -> Iterator[Task]:
    """Plan each batch as a file, made by one task."""
    images = [
        FileImage("", [Shard("", pairs[c.pair][side], Selection.of_box(c.box)) for c in chunks])
        for chunks in batches
    ]
    planner = Planner(images, checkpoint.sources, checkpoint.predictions)
    remote = any(source.remote for source in checkpoint.sources)
    planner, _ = with_reductions(planner, resources)
    decoded = memory_for_chunks(memory) if any_compressed(checkpoint.sources) else 0
    buffers = Buffers.within(
        memory - decoded,
        1,
        remote_source=remote,
        whole_parts=False,
        largest_part=0,
        demand=planner.demand,
    )
    runs = planner.divide(Pace(buffers, _BATCH, concurrency=1, whole_files=True))
    return planner.tasks(
        runs, replace(buffers, decoded=decoded) if decoded else buffers.without_step()
    )


def _mismatches(
    chunk: _ComparedBox, first: Array, second: Array, tolerance: Tolerance | None, tile: int
) -> Iterator[Mismatch]:
    dtype_a, dtype_b = chunk.dtypes
    if dtype_a == dtype_b and len(first) % 8 == 0 and (first.view("u8") == second.view("u8")).all():
        return
    first, second = first.view(f"u{dtype_a.size}"), second.view(f"u{dtype_b.size}")
    for start in range(0, len(first), tile):
        a, b = first[start : start + tile], second[start : start + tile]
        suspects = np.flatnonzero(a != b) if dtype_a == dtype_b else np.arange(len(a))
        if len(suspects) == 0:
            continue
        with np.errstate(all="ignore"):
            a, b = _as_numbers(a[suspects], dtype_a), _as_numbers(b[suspects], dtype_b)
            is_nan = np.isnan(a), np.isnan(b)
            same = (a == b) | (is_nan[0] & is_nan[1])
            distance = np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
            if tolerance is not None:
                close = distance <= tolerance.atol + tolerance.rtol * np.abs(b)
                suspects = suspects[~(same | (close & np.isfinite(distance)))]
            elif dtype_a != dtype_b:
                suspects = suspects[~same]
        if len(suspects):
            inside = np.unravel_index(start + suspects[0], chunk.box.shape)
            index = tuple(int(i) + at for i, at in zip(inside, chunk.box.start, strict=True))
            in_a, in_b = (int(np.count_nonzero(side & ~same)) for side in is_nan)
            yield Mismatch(len(suspects), index, float(distance.max()), (in_a, in_b))


def _as_numbers(bits: Array, dtype: DType) -> Array:
    """Return bits as the numbers that they stand for.

    Long doubles hold every 64-bit integer, on the processors that have them.
    """
    values = bits.view(dtype.to_numpy())
    if dtype.name.startswith("complex"):
        return values.astype(np.complex128)
    return values.astype(np.float64 if dtype.is_float else np.longdouble)
