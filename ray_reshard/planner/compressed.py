"""What compressed sources and deltas cost. A task decodes each of its own chunks once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ray_reshard.core.arrays import ints
from ray_reshard.core.compressed import Compressed, Patched
from ray_reshard.core.computed import Computation, sources_of
from ray_reshard.core.rebuilt import Rebuilt, Spans
from ray_reshard.core.sources import MemorySource, Source
from ray_reshard.core.units import GIB, KIB, MIB
from ray_reshard.planner.buffers import LEAST_MEMORY, Buffers
from ray_reshard.planner.reads import Traffic

if TYPE_CHECKING:
    from ray_reshard.planner.tasks import Task

# Work is divided only where that decodes no more than this share of a task a second time.
_MOST_REPEATED = 1 / 16
# Files that are written one after the other keep all their chunks waiting, in a joined task.
_LARGEST_JOINED_FILE = GIB
_LONGEST_SPAN = 4 * MIB


def any_compressed(sources: Iterable[Source]) -> bool:
    """Whether tasks need memory for what they decode: chunks, or the blocks of a delta."""
    return any(isinstance(source, Compressed | Rebuilt) for source in sources)


def any_chunks(sources: Iterable[Source]) -> bool:
    """Whether any can only be decoded from its start, so that tasks had better not share it."""
    return any(
        isinstance(source, Compressed)
        or (isinstance(source, Rebuilt) and any_chunks(source.beneath))
        for source in sources
    )


def memory_for_chunks(memory: int, upload_part: int = 0) -> int:
    return max(0, min(memory // 2, memory - 2 * upload_part - LEAST_MEMORY))


def chunks_behind(task: "Task") -> list[set[Compressed]]:
    """Return the compressed sources that each source of a task is, or is computed from."""
    by_number = dict(zip(task.numbers.tolist(), task.sources, strict=False))

    def behind(source: Source) -> set[Compressed]:
        if isinstance(source, Computation):
            inputs = sources_of(tensor for tensor, _ in source.inputs)
            return {chunk for number in inputs for chunk in behind(by_number[number])}
        if isinstance(source, Rebuilt):
            return {chunk for inner in source.beneath for chunk in behind(inner)}
        return {source} if isinstance(source, Compressed) else set()

    return list(map(behind, task.sources))


def reaches(task: "Task") -> dict[Compressed, int]:
    """Return how many bytes of each compressed source a task decodes: all, for a computation."""
    if not any_chunks(task.sources):
        return {}
    copies, reach = task.copies, np.zeros(len(task.sources), dtype=np.int64)
    np.maximum.at(reach, copies.source, copies.read_at + copies.read_span)
    found: dict[Compressed, int] = {}
    for source, chunks, stop in zip(task.sources, chunks_behind(task), reach.tolist(), strict=True):
        for chunk in chunks if stop else ():
            is_direct = chunk is source and not isinstance(chunk, Patched)
            found[chunk] = max(found.get(chunk, 0), stop if is_direct else chunk.size)
    return found


def request_size(buffers: Buffers) -> int:
    return max(buffers.fetch, 128 * KIB)


def stored_reads(task: "Task") -> Traffic:
    """The start of a chunk is taken to compress like the whole."""
    requests, nbytes, size = 0, 0, request_size(task.buffers)
    for source, reach in reaches(task).items():
        if isinstance(source, Patched):
            requests += sum(-(-length // size) for length in source.stored)
            nbytes += sum(source.stored)
        elif not isinstance(source.file, MemorySource):
            count = -(-source.length * reach // (source.size * size))
            requests += count
            nbytes += min(source.length, count * size)
    spans, of_bases = record_spans(task)
    for starts, stops in spans.values():
        requests, nbytes = requests + len(starts), nbytes + sum(stops) - sum(starts)
    return Traffic(requests, nbytes) + of_bases


def record_spans(task: "Task") -> tuple[Spans, Traffic]:
    """Return the ranges in which a task fetches deltas' records, and what it reads of bases."""
    records, of_bases = defaultdict[str, list[tuple[int, int]]](list), Traffic()
    for source, first, stop in _wanted_blocks(task):
        some, nbytes = source.needs(first, stop)
        of_bases += Traffic(-(-nbytes // source.block), nbytes)
        for file, offset, length in some:
            records[file.url].append((offset, offset + length))
    # A span of each file of a chain is held at once.
    longest = min(_LONGEST_SPAN, task.buffers.decoded // 8 // max(1, len(records)))
    spans, gap = {}, task.buffers.gap
    for url, ranges in records.items():
        starts, stops = list[int](), list[int]()
        for start, stop in sorted(set(ranges)):
            if stops and start - stops[-1] <= gap and stop - starts[-1] <= longest:
                stops[-1] = stop
            else:
                starts.append(start)
                stops.append(stop)
        spans[url] = starts, stops
    return spans, of_bases


def _wanted_blocks(task: "Task") -> Iterator[tuple[Rebuilt, int, int]]:
    """Yield the runs of blocks that a task reads. A computation counts as reading all."""
    copies, ranges = task.copies, defaultdict[int, list[tuple[int, int]]](list)
    sizes = ints([source.block if isinstance(source, Rebuilt) else 0 for source in task.sources])
    if not sizes.any():
        return
    some = copies.take(sizes[copies.source] > 0)
    first, stop = (
        some.read_at // sizes[some.source],
        -(-(some.read_at + some.read_span) // sizes[some.source]),
    )
    for place, *blocks in sorted(
        {*zip(some.source.tolist(), first.tolist(), stop.tolist(), strict=True)}
    ):
        runs = ranges[place]
        if runs and blocks[0] <= runs[-1][1]:
            runs[-1] = (runs[-1][0], max(runs[-1][1], blocks[1]))
        else:
            runs.append((blocks[0], blocks[1]))
    for place, source in enumerate(task.sources):
        if isinstance(source, Rebuilt):
            for run in ranges.get(place) or [(0, -(-source.size // source.block))]:
                yield source, *run


def joined(
    work: Iterable[Sequence["Task"]], least: int, *, whole_files: bool = False
) -> Iterator[int]:
    """Yield where each group of `least` bytes or more stops, so that few chunks lie in two."""
    decoded: dict[Compressed, int] = {}
    held = count = 0
    for tasks in work:
        wanted = {source: reach for task in tasks for source, reach in reaches(task).items()}
        nbytes = tasks[0].parts.nbytes
        repeated = sum(decoded.get(source, 0) for source in wanted)
        is_cheap = held >= least and repeated <= held * _MOST_REPEATED
        if held and (is_cheap or (whole_files and nbytes > _LARGEST_JOINED_FILE)):
            yield count
            decoded, held = {}, 0
        for source, reach in wanted.items():
            decoded[source] = max(reach, decoded.get(source, 0))
        held, count = held + nbytes, count + 1
    if count:
        yield count
