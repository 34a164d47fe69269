"""Finding the reductions that a target relies on, before its tasks run."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from ray_reshard.core.arrays import Array, Ints
from ray_reshard.core.computed import Reduction, UnfitValuesError
from ray_reshard.core.errors import DamagedCheckpointError
from ray_reshard.core.sources import MemorySource, Source
from ray_reshard.planner.reads import Traffic
from ray_reshard.planner.reductions import Level, fill_of, in_levels
from ray_reshard.planner.tasks import Planner, Task
from ray_reshard.runtime.decompression import DecodedChunks
from ray_reshard.runtime.filling import Filler
from ray_reshard.runtime.progress import Advance
from ray_reshard.runtime.requests import Handles, Requests
from ray_reshard.runtime.resources import Resources


@dataclass(frozen=True, slots=True)
class _ReductionJob:
    task: Task
    owners: dict[int, int]

    @property
    def memory(self) -> int:
        return self.task.buffers.total

    def __call__(self) -> tuple[list[tuple[int, Array]], Traffic]:
        """Return the total of each computation, with the number of its reduction."""
        task = self.task
        with ExitStack() as stack:
            decoded = stack.enter_context(closing(DecodedChunks([task])))
            readers = Handles(lambda n: decoded.open(task.sources[n]))
            stack.callback(readers.close)
            filler = Filler(task, readers, Requests(task.buffers, stack), check_finite=False)
            filler.fold(fill_of(task))
        totals = filler.results.totals.items()
        found = [(self.owners[int(task.numbers[place])], total) for place, total in totals]
        return found, filler.traffic + decoded.traffic


def with_reductions(planner: Planner, resources: Resources) -> tuple[Planner, Traffic]:
    """Return a planner whose tasks carry the results that they need, and what finding those read.

    A result is found once in a run, and is then among its resources.
    """
    if not planner.reductions:
        return planner, Traffic()
    sources = list(planner.sources)
    traffic = find_reductions(planner.reductions, sources, planner.predictions, resources)
    return planner.reading_from(sources), traffic


def find_reductions(
    reductions: Sequence[int],
    sources: list[Source],
    predictions: Ints | None,
    resources: Resources,
    advance: Advance | None = None,
) -> Traffic:
    """Put their results in their places among `sources`. `advance` is told the bytes read."""
    traffic = Traffic()
    for numbers in in_levels(reductions, sources):
        if wanted := [number for number in numbers if sources[number] not in resources.reduced]:
            cores = resources.executor.cores
            level = Level.of(wanted, sources, predictions, resources.memory, cores)
            traffic += _reduce(level, wanted, sources, resources, advance)
        for number in numbers:
            sources[number] = MemorySource(sources[number].url, resources.reduced[sources[number]])
    return traffic


def _reduce(
    level: Level,
    numbers: list[int],
    sources: list[Source],
    resources: Resources,
    advance: Advance | None,
) -> Traffic:
    """A total is finished as soon as its last task ends, since it may be large."""
    reductions = {n: source for n in numbers if isinstance(source := sources[n], Reduction)}
    waiting = Counter(number for owners in level.owners for number in owners.values())
    totals, traffic = dict[int, Array](), Traffic()
    for number, reduction in reductions.items():
        if not waiting[number]:
            resources.reduced[reduction] = _finish(reduction, reduction.reducer.start())
    jobs = map(_ReductionJob, level.tasks(), level.owners)
    for found, read in resources.executor.run(jobs, level.pace.concurrency):
        traffic += read
        if advance:
            advance(read.nbytes)
        for number, total in found:
            reduction, waiting[number] = reductions[number], waiting[number] - 1
            if number in totals:
                total = reduction.reducer.merge(totals.pop(number), total)
            if waiting[number]:
                totals[number] = total
            else:
                resources.reduced[reduction] = _finish(reduction, total)
    return traffic


def _finish(reduction: Reduction, total: Array) -> bytes:
    try:
        with np.errstate(all="ignore"):
            return reduction.reducer.finish(total).bits.tobytes()
    except UnfitValuesError as error:
        raise DamagedCheckpointError(
            f"Tensor {reduction.name!r} of {reduction.url} {error}"
        ) from None
