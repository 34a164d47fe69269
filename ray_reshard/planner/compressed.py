"""What compressed sources cost. A task decodes each of its own once, as far as it needs it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ray_reshard.core.compressed import Compressed
from ray_reshard.core.computed import Computation, sources_of
from ray_reshard.core.sources import MemorySource, Source
from ray_reshard.core.units import GIB, KIB
from ray_reshard.planner.buffers import LEAST_MEMORY, Buffers
from ray_reshard.planner.reads import Traffic

if TYPE_CHECKING:
    from ray_reshard.planner.tasks import Task

# Work is divided only where that decodes no more than this share of a task a second time.
_MOST_REPEATED = 1 / 16
# Files that are written one after the other keep all their chunks waiting, in a joined task.
_LARGEST_JOINED_FILE = GIB


def any_compressed(sources: Iterable[Source]) -> bool:
    return any(isinstance(source, Compressed) for source in sources)


def memory_for_chunks(memory: int, upload_part: int = 0) -> int:
    return max(0, min(memory // 2, memory - 2 * upload_part - LEAST_MEMORY))


def chunks_behind(task: "Task") -> list[set[Compressed]]:
    """Return the compressed sources that each source of a task is, or is computed from."""
    by_number = dict(zip(task.numbers.tolist(), task.sources, strict=False))

    def behind(source: Source) -> set[Compressed]:
        if isinstance(source, Computation):
            inputs = sources_of(tensor for tensor, _ in source.inputs)
            return {chunk for number in inputs for chunk in behind(by_number[number])}
        return {source} if isinstance(source, Compressed) else set()

    return list(map(behind, task.sources))


def reaches(task: "Task") -> dict[Compressed, int]:
    """Return how many bytes of each compressed source a task decodes: all, for a computation."""
    if not any_compressed(task.sources):
        return {}
    copies, reach = task.copies, np.zeros(len(task.sources), dtype=np.int64)
    np.maximum.at(reach, copies.source, copies.read_at + copies.read_span)
    found: dict[Compressed, int] = {}
    for source, chunks, stop in zip(task.sources, chunks_behind(task), reach.tolist(), strict=True):
        for chunk in chunks if stop else ():
            found[chunk] = max(found.get(chunk, 0), stop if chunk is source else chunk.size)
    return found


def request_size(buffers: Buffers) -> int:
    return max(buffers.fetch, 128 * KIB)


def stored_reads(task: "Task") -> Traffic:
    """The start of a chunk is taken to compress like the whole."""
    requests, nbytes, size = 0, 0, request_size(task.buffers)
    for source, reach in reaches(task).items():
        if not isinstance(source.file, MemorySource):
            count = -(-source.length * reach // (source.size * size))
            requests += count
            nbytes += min(source.length, count * size)
    return Traffic(requests, nbytes)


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
