"""The tasks that find reductions, before the tasks that read their results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ray_reshard.core.arrays import Ints
from ray_reshard.core.box import Box
from ray_reshard.core.computed import Computation, Reduction, sources_of, with_inputs
from ray_reshard.core.shard import FileImage, Selection, Shard
from ray_reshard.core.sources import Source
from ray_reshard.core.units import MIB
from ray_reshard.planner.buffers import Buffers
from ray_reshard.planner.compressed import any_compressed, memory_for_chunks, stored_reads
from ray_reshard.planner.fills import Fill, plan_fill
from ray_reshard.planner.reads import Traffic
from ray_reshard.planner.tasks import Pace, Planner, Task

_ELEMENTS_PER_TASK = 64 << 20
# A task ends when its totals take this much, since they travel to the driver.
_TOTALS_PER_TASK = MIB
_BOOKKEEPING = 1024
# What is read from a disk at once stays in the processor's cache until it is folded.
_LOCAL_BATCH = 2 * MIB


def in_levels(numbers: Sequence[int], sources: Sequence[Source]) -> list[list[int]]:
    """Return these reductions and all that they rely on. Each relies only on earlier levels."""
    levels: dict[int, int] = {}

    def level_of(number: int) -> int:
        if number not in levels:
            reduction = sources[number]
            assert isinstance(reduction, Reduction)
            read = with_inputs(sources_of(reduction.members), sources)
            earlier = (level_of(n) for n in read if isinstance(sources[n], Reduction))
            levels[number] = 1 + max(earlier, default=-1)
        return levels[number]

    count = 1 + max(map(level_of, numbers), default=-1)
    return [[n for n in sorted(levels) if levels[n] == level] for level in range(count)]


@dataclass(frozen=True, slots=True, eq=False)
class Level:
    """Reductions that one pass finds.

    The boxes that a task folds are planned as if they were a file, which is never written.
    `owners` has for each task the reduction that each of its computations belongs to.
    """

    planner: Planner
    pace: Pace
    owners: list[dict[int, int]]

    @staticmethod
    def of(
        numbers: Sequence[int],
        sources: Sequence[Source],
        predictions: Ints | None,
        memory: int,
        cores: int,
    ) -> "Level":
        images, owners = list[FileImage](), list[dict[int, int]]()
        room = room_for_totals = 0
        for number in numbers:
            reduction = sources[number]
            assert isinstance(reduction, Reduction)
            total = reduction.reducer.start().nbytes + _BOOKKEEPING
            for member in reduction.members:
                for source, box, elements in _runs(member.shape, sources_of([member]), sources):
                    if elements > room or room_for_totals <= 0:
                        images.append(FileImage("", []))
                        owners.append({})
                        room, room_for_totals = _ELEMENTS_PER_TASK, _TOTALS_PER_TASK
                    images[-1].segments.append(Shard("", member, Selection.of_box(box)))
                    owners[-1][source] = number
                    room, room_for_totals = room - elements, room_for_totals - total
        planner = Planner(images, sources, predictions)
        decoded = memory_for_chunks(memory) if any_compressed(sources) else 0
        buffers = Buffers.within(
            memory - decoded,
            cores,
            remote_source=any(source.remote for source in sources),
            whole_parts=False,
            largest_part=0,
            demand=planner.demand,
        )
        concurrency = max(1, min(cores, (memory - decoded) // buffers.total))
        buffers = replace(buffers, step=0, decoded=decoded // concurrency)
        if buffers.computing and not buffers.remote_source:
            batch = min(buffers.computing.batch, _LOCAL_BATCH)
            buffers = replace(buffers, computing=replace(buffers.computing, batch=batch))
        return Level(planner, Pace(buffers, 1, concurrency, whole_files=True), owners)

    def tasks(self) -> Iterator[Task]:
        runs = self.planner.divide(replace(self.pace, concurrency=1))
        return self.planner.tasks(runs, self.pace.buffers)

    def traffic(self) -> Traffic:
        each = (fill_of(task).all_traffic() + stored_reads(task) for task in self.tasks())
        return sum(each, Traffic())


def _runs(
    shape: tuple[int, ...], numbers: list[int], sources: Sequence[Source]
) -> Iterator[tuple[int, Box, int]]:
    """Yield a member's computation with each of its boxes, and about how many elements that has."""
    for number in numbers:  # An empty member has none.
        computation = sources[number]
        assert isinstance(computation, Computation)
        down, across = computation.outputs[0].per
        each = (down or computation.shape[0]) * (across or computation.shape[1])
        # A box that ended within a grain would have it folded twice.
        height = -(-computation.grain[0] // (down or computation.shape[0]))
        rows = max(1, _ELEMENTS_PER_TASK // (each * shape[1] * height)) * height
        for top in range(0, shape[0], rows):
            box = Box((top, 0), (min(top + rows, shape[0]), shape[1]))
            yield number, box, box.size * each


def fill_of(task: Task) -> Fill:
    """Return the visits that fold all of a task's boxes, as its one step."""
    return plan_fill(task, task.copies, np.ones(len(task.predictions), dtype=bool))
