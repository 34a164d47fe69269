"""Delivering shards to memory, along the same path as to files."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ray_reshard.core.arrays import Array, Ints
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.core.sources import Source
from ray_reshard.planner.buffers import DEFAULT_MEMORY
from ray_reshard.planner.pacing import choose_pace
from ray_reshard.planner.rounds import Rounds
from ray_reshard.planner.tasks import Planner
from ray_reshard.runtime.executor import ThreadExecutor
from ray_reshard.runtime.progress import silent
from ray_reshard.runtime.reductions import with_reductions
from ray_reshard.runtime.resources import Resources
from ray_reshard.runtime.task import CopyJob, refuse_overflow


class ArraySink:
    """Arrays of bytes that stand in for one file, in which they would follow each other."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.arrays = [np.empty(size, dtype=np.uint8) for size in sizes]
        self._starts = list(accumulate(sizes, initial=0))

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


def read_arrays(
    shards: Sequence[Shard],
    sources: Sequence[Source],
    predictions: Ints | None = None,
    memory: int = DEFAULT_MEMORY,
) -> list[Array]:
    """Return new arrays, reading only the ranges that they need."""
    planner = Planner([FileImage("memory", [*shards])], sources, predictions)
    sink, executor = ArraySink([shard.nbytes for shard in shards]), ThreadExecutor()
    planner, _ = with_reductions(planner, Resources(executor, memory, silent))
    pace = choose_pace(planner, memory, executor.cores, remote_target=False)
    for tasks in (rounds := Rounds(planner, pace)):
        jobs = (CopyJob(task, {0: sink}, checksums=False) for task in tasks)
        for outcome in executor.run(jobs, pace.concurrency):
            refuse_overflow(outcome, planner)
            rounds.hold(outcome.kept)
    return [
        data.view(shard.tensor.dtype.to_numpy()).reshape(shard.shape)
        for shard, data in zip(shards, sink.arrays, strict=True)
    ]
