"""Choosing the sizes of tasks and buffers, and whether to read in bands, by counting samples."""

from dataclasses import replace

from ray_reshard.core.units import GIB, KIB, MIB
from ray_reshard.planner.bands import MANY_PIECES, SmallPieces
from ray_reshard.planner.buffers import Buffers
from ray_reshard.planner.compressed import any_chunks, any_compressed, memory_for_chunks
from ray_reshard.planner.costs import traffic_of
from ray_reshard.planner.parts import Parts
from ray_reshard.planner.steps import transposes_much
from ray_reshard.planner.tasks import Pace, Planner

_FIRST_STEP = 16 * MIB
_SAMPLES = 6
# Enough tasks to keep a cluster, or one process, evenly busy. More would only cost planning.
_CLUSTER_TASKS = 4096
_PROCESS_TASKS = 512


def choose_pace(
    planner: Planner, memory: int, cores: int, *, remote_target: bool, whole_files: bool = False
) -> Pace:
    """`cores` is how many tasks one process would like to run: 1 for a Ray worker."""
    parts = planner.parts
    total, largest_part = parts.nbytes, int((parts.stop - parts.start).max(initial=0))
    remote_source = any(source.remote for source in planner.sources)
    compressed, joins = any_compressed(planner.sources), any_chunks(planner.sources)
    least = largest_part if remote_target else 0
    decoded = memory_for_chunks(memory, least) if compressed else 0

    def pace_for(tasks: int, step: int | None = None) -> Pace:
        buffers = Buffers.within(
            memory - decoded,
            tasks,
            remote_source=remote_source,
            whole_parts=remote_target,
            largest_part=largest_part,
            demand=planner.demand,
        )
        share = decoded // max(1, min(tasks, (memory - decoded) // buffers.total))
        buffers = replace(buffers, decoded=share)
        buffers = replace(buffers, step=max(least, min(buffers.step, step or total, 2 * GIB), 4096))
        small = buffers.step if buffers.remote else min(128 * MIB, total // 8 + 1)
        many = _CLUSTER_TASKS if cores == 1 else _PROCESS_TASKS
        task_bytes = max(small, min(total // many, 2 * GIB))
        concurrency = max(1, min(tasks, memory // buffers.total))
        return Pace(buffers, task_bytes, concurrency, whole_files, joins=joins)

    if not (remote_source or remote_target):
        pace = pace_for(cores)
        if cores == 1 or compressed or pace.buffers.computing:
            return pace
        # A transposed tensor is read whole by each task that makes any of it.
        longer = min(total // (4 * pace.concurrency), 2 * GIB)
        if longer > pace.task_bytes and _transposes(planner):
            pace = replace(pace, task_bytes=longer)
        return replace(pace, tapers=True)
    # Waiting for a store needs no core, so more tasks overlap than there are cores.
    most_tasks = 1 if cores == 1 else max(4, cores)
    if compressed:  # A task reads each chunk once, whatever its steps.
        return pace_for(most_tasks)
    if (remote_source or cores == 1) and not (planner.demand or whole_files):
        long = Buffers.for_long_reads(
            memory,
            remote_source=remote_source,
            whole_parts=remote_target,
            largest_part=largest_part,
        )
        if long.step >= largest_part and (banded := in_bands(planner, long)):
            return banded
    candidates, step = [], _FIRST_STEP
    for tasks in sorted({1, min(2, most_tasks), most_tasks}, reverse=True):
        largest = pace_for(tasks)
        while step < largest.buffers.step:
            candidates.append(pace_for(tasks, step))
            step *= 2
        candidates.append(largest)
    return _first_good(planner, candidates)


def _transposes(planner: Planner) -> bool:
    some = planner.parts.take(slice(None, None, len(planner.parts) // _SAMPLES + 1))
    return transposes_much(planner.reading([some]))


def _first_good(planner: Planner, candidates: list[Pace]) -> Pace:
    """Return the smallest steps that neither read bytes again nor make small requests."""

    def sample(pace: Pace) -> tuple[float, float]:
        runs = planner.divide(replace(pace, task_bytes=pace.buffers.step, whole_files=False))
        places = sorted({(2 * n + 1) * len(runs) // (2 * _SAMPLES) for n in range(_SAMPLES)})
        runs = [runs[place] for place in places] if runs else []
        traffic = traffic_of(planner.tasks(runs, pace.buffers))
        average = traffic.average if pace.buffers.remote_source else GOOD_REQUEST
        return traffic.nbytes / max(1, sum(run.nbytes for run in runs)), average

    wave = planner.parts.typical_wave()
    whole_waves = [p for p in candidates if p.buffers.step >= wave or not p.buffers.whole_parts]
    candidates = whole_waves or candidates[-1:]
    best_reading, best_request = sample(candidates[-1])
    for pace in candidates[:-1]:
        reading, request = sample(pace)
        if reading <= 1.25 * best_reading and request >= min(GOOD_REQUEST, 0.8 * best_request):
            return pace
    return candidates[-1]


GOOD_REQUEST = 4.5 * MIB

_BAND_SAMPLES = 24
_GAPS = (MIB, 256 * KIB, 64 * KIB)
_FEWEST_RANKS = 8
# Bands must save this share of the requests, and may read this much more.
_FEWER_REQUESTS, _MORE_BYTES = 0.7, 1.08


def in_bands(planner: Planner, buffers: Buffers) -> Pace | None:
    """Return a pace with bands, if tasks with these buffers would else make many small reads."""
    ranks = max((len(tensor.pieces) for tensor in planner.segments.tensors), default=0)
    if ranks < MANY_PIECES or planner.parts.nbytes < 2 * buffers.step:
        return None
    pace = Pace(replace(buffers, long_gap=_GAPS[-1]), buffers.step, concurrency=1)
    requests, nbytes = _cost(planner, planner.divide(pace), pace.buffers)
    if nbytes >= requests * GOOD_REQUEST:
        return None
    small_pieces = SmallPieces(planner.segments.tensors, planner.is_stored)
    small_pieces.pretend_to_hold(unclaimed_too=True)
    best, fewest = None, _FEWER_REQUESTS * requests
    for bands in (2**power for power in range(1, (ranks // _FEWEST_RANKS).bit_length())):
        early, late = planner.places.rounds(planner.parts, planner.undone(()), bands, buffers.step)
        for gap in _GAPS:
            long = replace(buffers, long_gap=gap)
            first, second = _cost(planner, early, long), _cost(planner, late, long, small_pieces)
            if first[0] + second[0] >= fewest:
                break
            if first[1] + second[1] <= _MORE_BYTES * nbytes:
                best, fewest = replace(pace, buffers=long, bands=bands), first[0] + second[0]
                break
        if best and bands >= 4 * best.bands:
            break
    return best


def _cost(
    planner: Planner, runs: list[Parts], buffers: Buffers, given: SmallPieces | None = None
) -> tuple[float, float]:
    """Return the requests and bytes of all these tasks, judging by some."""
    # Steps of the golden ratio fall in with no period of the layers or the bands.
    places = {int(len(runs) * (n * 0.618034 % 1)) for n in range(1, _BAND_SAMPLES + 1)}
    some = runs if len(runs) <= _BAND_SAMPLES else [runs[place] for place in sorted(places)]
    unchecked = planner.unchecked()
    traffic = traffic_of(planner.task(parts, buffers, unchecked, given=given) for parts in some)
    scale = sum(run.nbytes for run in runs) / max(1, sum(run.nbytes for run in some))
    return traffic.requests * scale, traffic.nbytes * scale
