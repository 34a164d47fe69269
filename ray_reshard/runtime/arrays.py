"""Reading shards into arrays, with the plans and the tasks that write files.

The shards are planned as if they lay in files, one after the other. A task then makes its copies
straight into the arrays, with no buffer between.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ray_reshard.core.arrays import BITS, Array, Ints, ints
from ray_reshard.core.computed import starts_computed
from ray_reshard.core.errors import DamagedCheckpointError, some_names
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.core.sources import Source
from ray_reshard.core.stopping import Pool
from ray_reshard.core.units import GIB, KIB, MIB
from ray_reshard.planner.buffers import DEFAULT_MEMORY, LEAST_MEMORY, Buffers
from ray_reshard.planner.compressed import any_compressed
from ray_reshard.planner.fills import plan_fill
from ray_reshard.planner.pacing import choose_pace
from ray_reshard.planner.parts import Parts
from ray_reshard.planner.segments import address, file_of
from ray_reshard.planner.steps import Steps, transposes_much
from ray_reshard.planner.tasks import Pace, Planner, Task
from ray_reshard.runtime.decompression import DecodedChunks
from ray_reshard.runtime.executor import ThreadExecutor, local_cores
from ray_reshard.runtime.filling import Filler
from ray_reshard.runtime.progress import silent
from ray_reshard.runtime.reductions import with_reductions
from ray_reshard.runtime.requests import Handles, Requests
from ray_reshard.runtime.resources import Resources
from ray_reshard.runtime.task import CopyJob, Outcome, refuse_overflow

# So many groups of arrays are read ahead. The oldest is handed out while the others fill.
_GROUPS_AHEAD = 4
# Waiting for a store needs no core, so at least so many tasks overlap.
_REMOTE_TASKS = 4
_REMOTE_REQUEST = 4 * MIB
# The shortest and the longest task. A long one merges more of a store's requests.
_LOCAL_TASK, _REMOTE_TASK = (8 * MIB, 128 * MIB), (32 * MIB, GIB)
# numpy asks for huge pages only for large arrays. On small pages, faults cost more than the copy.
_HUGE_PAGES_FROM, _LEAST_IN_SLAB, _SLAB, _ALIGNMENT = 4 * MIB, 128 * KIB, 64 * MIB, 64


class ArraySink:
    """Arrays of bytes that stand in for one file, in which they would follow each other."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays = arrays
        self._starts = list(accumulate(map(len, arrays), initial=0))

    def open(self) -> "ArraySink":
        return self

    def write(self, part: int, offset: int, data: memoryview) -> str:
        while len(data):
            number = bisect_right(self._starts, offset) - 1
            room = self.arrays[number][offset - self._starts[number] :][: len(data)]
            room[:] = np.frombuffer(data[: len(room)], dtype=np.uint8)
            data, offset = data[len(room) :], offset + len(room)
        return ""

    def close(self) -> None:
        pass


class TargetArrays:
    """The arrays of one planned file, as a single buffer that spans them all.

    One request can then fill many arrays. The buffer also spans memory that is not theirs, so
    every copy is held against the bounds of its array before it is made.
    """

    def __init__(self, file: int, arrays: Sequence[Array]) -> None:
        filled = [array.reshape(-1).view(np.uint8) for array in arrays if array.size]
        self.sink = ArraySink(filled)
        sizes, places = ints([(len(a), a.__array_interface__["data"][0]) for a in filled]).T
        self._stops: Ints = np.cumsum(sizes) + address(file, 0)
        self._starts: Ints = self._stops - sizes
        self._places: Ints = places - places.min()
        span = int((self._places + sizes).max())
        self.buffer = as_strided(filled[places.argmin()], (span,), (1,)).data

    def steps_of(self, task: Task) -> Steps:
        """Return the task as one step, whose blocks are the arrays."""
        copies = replace(task.copies, table=task.copies.table.copy())  # The task may run again.
        array = self._stops.searchsorted(copies.write_at, side="right")
        if (
            (copies.write_at < self._starts[array]) | (copies.write_stop > self._stops[array])
        ).any():
            raise ValueError("a copy lies outside its array")
        copies.write_at += (self._places - self._starts)[array]
        copies.tag = 0
        order = self._places.argsort()
        zeros = np.zeros_like(order)
        blocks = Parts(self._starts[order], self._stops[order], zeros, np.zeros((len(order), 2)))
        fill = plan_fill(task, copies, np.ones(len(task.predictions), dtype=bool))
        return Steps(len(self.buffer), blocks, zeros, self._places[order], fill)


def fill_arrays(
    task: Task,
    destination: TargetArrays,
    *,
    check_finite: bool = False,
    decoded: DecodedChunks | None = None,
) -> Outcome:
    if task.buffers.step:  # Only a task that works in steps lets go of the chunks that it decodes.
        sinks = {int(file_of(task.parts.start[0])): destination.sink}
        return CopyJob(task, sinks, checksums=False, check_finite=check_finite, decoded=decoded)()
    with ExitStack() as stack:
        readers = stack.enter_context(closing(Handles(lambda n: task.sources[n].open())))
        filler = Filler(task, readers, Requests(task.buffers, stack), check_finite=check_finite)
        filler.of_steps(destination.steps_of(task))(0, destination.buffer)
    return Outcome(task.stretches, overflowed=filler.overflowed, not_finite=filler.not_finite)


@dataclass(slots=True)
class _Group:
    """The arrays of one planned file that are not handed out yet, and their tasks."""

    arrays: deque[Array]
    tasks: deque[Future[Outcome]]


class ArrayReader:
    """Reads any shards of one checkpoint. Threads may share it, and each call has `memory`."""

    def __init__(
        self,
        sources: Sequence[Source],
        predictions: Ints | None = None,
        memory: int = DEFAULT_MEMORY,
        *,
        check_finite: bool = False,
        confirm: Callable[[Sequence[Source]], None] = lambda sources: None,
    ) -> None:
        """`confirm` is given the sources of each task that has ended, and may refuse them."""
        self._planner = Planner([], sources, predictions)
        self._memory, self._check_finite, self._confirm = memory, check_finite, confirm
        self._is_remote = any(source.remote for source in sources)
        self._is_compressed = any_compressed(sources)
        self._pools: set[Pool] = set()

    def read(
        self,
        shards: Sequence[Shard],
        reduced: dict[Source, bytes],
        into: Sequence[Array | None] = (),
        *,
        bounded: bool = False,
    ) -> Generator[Array, None, None]:
        """Yield the bits of each shard, in order.

        `reduced` keeps the results of reductions for later calls. `into` may have a contiguous
        array for each shard, and the others get new ones. If `bounded`, those that are read ahead
        take at most half of the memory. A larger one is read when it is asked for.
        """
        into = into or [None] * len(shards)
        sizes = [shard.nbytes * (given is None) for shard, given in zip(shards, into, strict=True)]
        ahead = self._memory // 2 if bounded and any(sizes) else 0
        memory = max(self._memory - ahead, min(self._memory, LEAST_MEMORY))
        groups = _groups(shards, sizes, ahead // _GROUPS_AHEAD if ahead else sum(sizes))
        planner = self._planner.for_images([FileImage("memory", [*shards[g]]) for g in groups])
        planner, _ = with_reductions(planner, Resources(ThreadExecutor(), memory, silent, reduced))
        pace, unchecked = self._pace(planner, memory), planner.unchecked()
        parts = planner.parts.take(np.argsort(planner.parts.start))
        edges = file_of(parts.start).searchsorted(np.arange(len(groups) + 1)).tolist()

        def run(some: Parts, destination: TargetArrays) -> Outcome:
            task = planner.task(some, pace.buffers, unchecked)
            outcome = fill_arrays(task, destination, check_finite=self._check_finite)
            self._confirm(task.sources)
            return outcome

        def start(file: int) -> _Group:
            arrays = _arrays_for(shards[groups[file]], into[groups[file]], slabs=not bounded)
            if edges[file] == edges[file + 1]:
                return _Group(deque(arrays), deque())
            runs = self._divide(planner, parts.take(slice(*edges[file : file + 2])), pace)
            destination = TargetArrays(file, arrays)
            return _Group(deque(arrays), deque(pool.submit(run, r, destination) for r in runs))

        before = list(accumulate(sizes, initial=0))
        started, count = deque[_Group](), 0
        with Pool(pace.concurrency) as pool, ExitStack() as stack:
            self._pools.add(pool)
            stack.callback(self._pools.discard, pool)
            for place in range(len(shards)):
                # Start this shard's group, and those that fit ahead of it.
                limit = before[place + 1] + ahead
                while count < len(groups) and (not started or before[groups[count].stop] <= limit):
                    started.append(start(count))
                    count += 1
                group = started[0] if len(started[0].arrays) > 1 else started.popleft()
                while group.tasks:
                    _refuse_faults(group.tasks.popleft().result(), planner)
                yield group.arrays.popleft()

    def stop(self) -> None:
        """End the threads of every read that is under way, or that its caller has left."""
        for pool in list(self._pools):
            pool.abandon()

    def _pace(self, planner: Planner, memory: int) -> Pace:
        cores = local_cores()
        if self._is_compressed:
            return choose_pace(planner, memory, cores, remote_target=False)
        tasks = max(_REMOTE_TASKS, cores) if self._is_remote else cores
        buffers = Buffers.within(
            memory,
            tasks,
            remote_source=self._is_remote,
            whole_parts=False,
            largest_part=0,
            demand=planner.demand,
            request=_REMOTE_REQUEST,
        ).without_step()
        return Pace(buffers, 0, max(1, min(tasks, memory // buffers.total)))

    def _divide(self, planner: Planner, parts: Parts, pace: Pace) -> list[Parts]:
        """Return the parts of each task of one group, so that all threads have a share of it."""
        if self._is_compressed:
            return planner.divide_parts(parts, replace(pace, concurrency=1))
        least, most = _REMOTE_TASK if self._is_remote else _LOCAL_TASK
        shares = pace.concurrency * (1 if self._is_remote else 2)
        size = min(max(parts.nbytes // shares, least), most)
        if parts.nbytes <= size:
            return [parts]
        # Each task that makes any of a transposed tensor reads across all of it.
        if transposes_much(planner.reading([parts.take(slice(None, None, len(parts) // 8 + 1))])):
            size = max(size, parts.nbytes // (1 if self._is_remote else pace.concurrency))
        longest = replace(pace.buffers, step=size)
        return planner.divide_parts(parts, Pace(longest, size, concurrency=1))


def _groups(shards: Sequence[Shard], sizes: Sequence[int], most: int) -> list[slice]:
    """Return runs of shards whose `sizes` come to at most `most`, or else single shards.

    A weight stays with its scales, so that they are computed once.
    """
    edges, held = [0], 0
    for place, size in enumerate(sizes):
        if held and held + size > most and not _are_made_together(*shards[place - 1 : place + 1]):
            edges.append(place)
            held = 0
        held += size
    return [slice(*pair) for pair in pairwise([*edges, len(sizes)]) if sizes]


def _are_made_together(first: Shard, second: Shard) -> bool:
    if first.tensor is second.tensor or not (
        starts_computed(first.tensor) and starts_computed(second.tensor)
    ):
        return False
    return bool(first.tensor.pieces.source[0] == second.tensor.pieces.source[0])


def _arrays_for(
    shards: Sequence[Shard], into: Sequence[Array | None], *, slabs: bool
) -> list[Array]:
    """Return the given arrays, and new ones for the other shards.

    With `slabs`, neighbours that are each too small for huge pages share an allocation that is not.
    """
    sizes = [
        -(-shard.nbytes // _ALIGNMENT) * _ALIGNMENT
        if slabs and given is None and _LEAST_IN_SLAB <= shard.nbytes < _HUGE_PAGES_FROM
        else 0
        for shard, given in zip(shards, into, strict=True)
    ]
    arrays, left, slab = [], sum(sizes), np.empty(0, np.uint8)
    for shard, given, size in zip(shards, into, sizes, strict=True):
        bits = BITS[shard.tensor.dtype.size]
        if size:
            if size > len(slab):
                slab = np.empty(min(left, _SLAB), np.uint8)
            given = slab[: shard.nbytes].view(bits).reshape(shard.shape)
            slab, left = slab[size:], left - size
        elif given is None:
            given = np.empty(shard.shape, bits)
        if given.nbytes != shard.nbytes or not (given.flags.c_contiguous and given.flags.writeable):
            raise ValueError(f"the array for {shard.name} cannot be filled in place")
        arrays.append(given)
    return arrays


def _refuse_faults(outcome: Outcome, planner: Planner) -> None:
    refuse_overflow(outcome, planner)
    if outcome.not_finite:
        names = dict.fromkeys(planner.segments.names_at(ints(sorted(outcome.not_finite))))
        raise DamagedCheckpointError(
            f"Tensor {some_names(names)} holds NaN or infinity. Take an earlier checkpoint, or "
            "drop check_finite."
        )


def read_arrays(
    shards: Sequence[Shard],
    sources: Sequence[Source],
    predictions: Ints | None = None,
    memory: int = DEFAULT_MEMORY,
) -> list[Array]:
    """Return new arrays, reading only the ranges that they need."""
    arrays = list(ArrayReader(sources, predictions, memory).read(shards, {}))
    return [
        bits.view(shard.tensor.dtype.to_numpy()) for shard, bits in zip(shards, arrays, strict=True)
    ]
