"""What a plan will cost, without running it: its reads, its peak memory and its time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Literal

import numpy as np

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import Computation, Reduction
from ray_reshard.core.sources import Source
from ray_reshard.core.tensor import Pieces
from ray_reshard.core.units import GIB, KIB, MIB
from ray_reshard.planner.bands import memory_for_small_pieces
from ray_reshard.planner.buffers import Buffers
from ray_reshard.planner.compressed import any_compressed, stored_reads
from ray_reshard.planner.copies import Copies
from ray_reshard.planner.fills import checks_of
from ray_reshard.planner.parts import Parts
from ray_reshard.planner.reads import Traffic, coalesce
from ray_reshard.planner.steps import MUCH, steps_of, transposes_much
from ray_reshard.planner.tasks import Pace, Planner, Task

_TASKS_AT_ONCE = 12


def traffic_of(tasks: Iterable[Task]) -> Traffic:
    traffic = Traffic()
    for task in tasks:
        traffic += sum((steps.fill.all_traffic() for steps in steps_of(task)), stored_reads(task))
    return traffic


def planned_traffic(planner: Planner, runs: Sequence[Parts], buffers: Buffers) -> Traffic:
    """Exact, but for tasks that stream between local files: each counts as if it were one step.

    Those need not be built, since only where they read matters, not where they write.
    """
    if buffers.remote or buffers.computing or any_compressed(planner.sources):
        return traffic_of(planner.tasks(runs, buffers))
    traffic, unchecked = Traffic(), planner.unchecked()
    for first in range(0, len(runs), _TASKS_AT_ONCE):
        batch = runs[first : first + _TASKS_AT_ONCE]
        copies = planner.reading(batch)
        if transposes_much(copies):
            traffic += traffic_of(planner.task(parts, buffers, unchecked) for parts in batch)
        elif len(copies):
            rows, tasks = planner.claim(copies, unchecked)
            if len(rows):
                copies = Copies.concatenate([copies, checks_of(planner.predicted, rows, tasks)])
            reads = coalesce(copies, replace(buffers, fetch=GIB))
            traffic += reads.traffic(planner.is_stored)
    return traffic


# Python with numpy and pyarrow; and the clients of a remote store or of Ray, each.
_LIBRARIES = 128 * MIB
_CLIENT = 96 * MIB
# The worst case, a piece in a pickle; and a tensor's or a part's checksum, name and receipt.
_PER_PIECE = 2 * KIB
_PER_STRETCH = 1 * KIB
_PER_COPY = 1 * KIB
# numba and LLVM, while they compile a loop that is not yet in the cache.
_COMPILER = 128 * MIB
# The tiles that a task has planned ahead, for each level of nesting.
_TILE_TABLES = 8 * MIB
_TENSORS_AT_ONCE = 256
_SAMPLES = 3

_REQUEST_SECONDS = 0.03
_DRIVER_TASKS_PER_SECOND = 300
_START_SECONDS = 1.0
_CORES_PER_NODE = 16
# What one prefix of S3 takes each second, and S3 Standard's dollars for a request in us-east-1.
_READS_PER_SECOND, _WRITES_PER_SECOND = 5500, 3500
_READ_PRICE, _WRITE_PRICE = 0.0004 / 1000, 0.005 / 1000


def most_copies(planner: Planner, runs: Sequence[Parts], pace: Pace) -> int:
    """Return the copies of the largest of some tasks: a few at even steps, and the most finely cut.

    A task's tables grow with its copies, whatever their bytes.
    """
    segments = planner.segments
    fineness = [len(tensor.pieces) / (tensor.nbytes or np.inf) for tensor in segments.tensors]
    chosen = {*range(0, len(runs), len(runs) // _SAMPLES + 1)}
    for at in segments.start[segments.tensor == np.argmax([*fineness, 0])][:1]:
        chosen |= {n for n, run in enumerate(runs) if ((run.start <= at) & (at < run.stop)).any()}
    tasks = planner.tasks([runs[n] for n in chosen], pace.buffers)
    return max((len(task.copies) + _input_pieces(task.sources) for task in tasks), default=0)


def _input_pieces(sources: Iterable[Source]) -> int:
    made = (source for source in sources if isinstance(source, Computation))
    return sum(len(tensor.pieces) for source in made for tensor, _ in source.inputs)


def _needs_loops(planner: Planner, pace: Pace) -> bool:
    """Whether tasks may compute, cast or transpose, for which they load compiled loops."""
    if planner.demand or planner.reductions:
        return True
    by_ndim = sorted(planner.segments.tensors, key=lambda tensor: tensor.ndim)
    for _, group in groupby(by_ndim, lambda tensor: tensor.ndim):
        while some := list(islice(group, _TENSORS_AT_ONCE)):
            pieces = Pieces.concatenate([tensor.pieces for tensor in some])
            dtypes = np.repeat([t.dtype.code for t in some], [len(t.pieces) for t in some])
            strides = pieces.strides * (pieces.stop - pieces.start > 1)
            last = strides.max(axis=1, initial=0)
            for stride in strides.T:
                last = np.where(stride > 0, stride, last)
            is_turned = ((strides > 0) & (strides < last[:, None])).any()
            if (pieces.stored != dtypes).any() or (is_turned and pace.buffers.step >= MUCH):
                return True
    return False


def peak_memory(
    source: Checkpoint,
    planner: Planner,
    paces: Sequence[Pace],
    copies: int,
    held: int,
    *,
    ray: bool,
) -> int:
    """Return a bound on the resident memory of any one process.

    `paces` are those of the target and of the reductions before it. `held` is the most that this
    process has held so far, which the metadata cannot exceed.
    """
    segments, pace = planner.segments, paces[0]
    stored = sum(len(tensor.pieces) for tensor in source.tensors.values())
    wanted = sum(len(tensor.pieces) for tensor in segments.tensors)
    wanted += 2 * _input_pieces(planner.computations)
    metadata = min(held, (stored + wanted + len(segments.items)) * _PER_PIECE)
    tasks = max(each.concurrency * _task_memory(each.buffers, copies) for each in paces)
    progress = (len(segments.items) + len(planner.parts)) * _PER_STRETCH
    progress += memory_for_small_pieces(segments.tensors) if pace.bands else 0
    progress += 2 * sum(s.size for s in planner.sources if isinstance(s, Reduction))
    libraries = _LIBRARIES + _CLIENT * (pace.buffers.remote + ray)
    libraries += _COMPILER * _needs_loops(planner, pace)
    return libraries + metadata + progress + tasks


def _task_memory(buffers: Buffers, copies: int) -> int:
    levels = buffers.computing.depth if buffers.computing else 0
    return buffers.total + copies * _PER_COPY + levels * _TILE_TABLES


@dataclass(frozen=True, slots=True, kw_only=True)
class Estimate:
    """A model of the wall time on `nodes`, each with a link of `bandwidth` bytes a second."""

    nodes: int
    bandwidth: int
    seconds: float
    bottleneck: Literal["network", "requests", "driver"]
    store_seconds: float = 0.0
    """The least time in which a bucket takes the requests, however many nodes make them."""
    request_dollars: float = 0.0


def estimate(
    reads: Traffic, writes: Traffic, tasks: int, pace: Pace, nodes: int, bandwidth: int
) -> Estimate:
    """Reads and writes share a node's link, and the slowest of three limits sets the time."""
    busy = min(nodes, tasks) or 1
    in_flight = min(busy * _CORES_PER_NODE, tasks or 1) * pace.buffers.lanes
    gets, puts = (
        reads.requests * pace.buffers.remote_source,
        writes.requests * pace.buffers.whole_parts,
    )
    waiting = (reads.requests + writes.requests) * _REQUEST_SECONDS / in_flight
    store = max(gets / _READS_PER_SECOND, puts / _WRITES_PER_SECOND)
    limits: dict[Literal["network", "requests", "driver"], float] = {
        "network": (reads.nbytes + writes.nbytes) / (busy * bandwidth),
        "requests": max(waiting, store),
        "driver": tasks / _DRIVER_TASKS_PER_SECOND,
    }
    bottleneck = max(limits, key=limits.__getitem__)
    seconds = round(_START_SECONDS + limits[bottleneck], 1)
    return Estimate(
        nodes=nodes,
        bandwidth=bandwidth,
        seconds=seconds,
        bottleneck=bottleneck,
        store_seconds=round(store, 1),
        request_dollars=round(gets * _READ_PRICE + puts * _WRITE_PRICE, 6),
    )
