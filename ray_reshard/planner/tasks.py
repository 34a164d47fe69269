"""Dividing a target into tasks, which are built one at a time."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, zip_longest

import numpy as np

from ray_reshard.core.arrays import Ints, Mask, distinct, ints
from ray_reshard.core.shard import FileImage
from ray_reshard.core.sources import MemorySource, Source, Widened
from ray_reshard.planner.buffers import Buffers
from ray_reshard.planner.copies import Copies, clip
from ray_reshard.planner.matching import Matcher
from ray_reshard.planner.parts import Parts, cut_into_parts
from ray_reshard.planner.segments import LITERAL, Segments, address, file_of, overlaps

_ZEROS = MemorySource("zeros", bytes(16))


@dataclass(frozen=True, slots=True, eq=False)
class Task:
    """Some parts of the target, with all that is needed to make them and nothing else."""

    parts: Parts
    copies: Copies
    sources: list[Source]
    widening: Ints
    """For each source, the bytes that it gives per byte read: 0 if the task carries them."""
    stretches: Ints
    """Starts and stops, ascending: a tensor's or a header's share of a part has one checksum."""
    predictions: Ints
    """Those of `Checkpoint.predictions` that this task checks."""
    buffers: Buffers


@dataclass(frozen=True, slots=True)
class Pace:
    """`concurrency` tasks of about `task_bytes` run at once in a process."""

    buffers: Buffers
    task_bytes: int
    concurrency: int
    whole_files: bool = False


class Planner:
    def __init__(
        self,
        images: Sequence[FileImage],
        sources: Sequence[Source],
        predictions: Ints | None = None,
    ) -> None:
        self.segments = Segments(images)
        self.parts = cut_into_parts(self.segments)
        self.sources = sources
        # ZEROS is -1, the last place.
        self._sources_and_zeros = [*sources, _ZEROS]
        self._widening = ints(list(map(_widening, self._sources_and_zeros)))
        self._matcher = Matcher(self.segments)
        rows = np.zeros((0, 4), dtype=np.int64) if predictions is None else predictions
        self._predictions = rows[np.argsort(address(rows[:, 0], rows[:, 1]))]
        self._predicted_at = address(self._predictions[:, 0], self._predictions[:, 1])

    def divide(self, pace: Pace, done: Collection[tuple[int, int]] = ()) -> list[Parts]:
        """Return the parts of each task, leaving out those done, given as file and number."""
        parts = self.parts
        if done:
            finished = address(*ints(list(done)).T)
            parts = parts.take(~np.isin(address(file_of(parts.start), parts.number), finished))
        if pace.whole_files:
            parts = parts.take(np.argsort(parts.start))
            edges = [*np.unique(file_of(parts.start), return_index=True)[1].tolist(), len(parts)]
        else:
            edges = parts.divide(pace.task_bytes, max(pace.task_bytes, pace.buffers.step))
        runs = [parts.take(slice(first, stop)) for first, stop in pairwise(edges)]
        # Writers of one file take turns, so tasks that run together come from far apart.
        length = max(1, -(-len(runs) // pace.concurrency))
        lanes = (runs[first : first + length] for first in range(0, len(runs), length))
        return [run for run in chain.from_iterable(zip_longest(*lanes)) if run is not None]

    def tasks(self, runs: Sequence[Parts], buffers: Buffers) -> Iterator[Task]:
        unchecked = np.ones(len(self._predictions), dtype=bool)
        for parts in runs:
            yield self._task(parts, buffers, unchecked)

    def _task(self, parts: Parts, buffers: Buffers, unchecked: Mask) -> Task:
        segments = self.segments
        starts, stops = np.sort(parts.start), np.sort(parts.stop)
        row, part = overlaps(segments.start, segments.stop, starts, stops)
        stretches = np.stack(
            [
                np.maximum(segments.start[row], starts[part]),
                np.minimum(segments.stop[row], stops[part]),
            ]
        )
        is_literal = segments.tensor[row] == LITERAL
        apart = starts[1:] != stops[:-1]
        copies = clip(
            self._matcher.copies(distinct(row[~is_literal])),
            starts[np.append(True, apart)],
            stops[np.append(apart, True)],
        )
        predictions = self._claim_predictions(copies, unchecked)
        numbers, copies.source = np.unique(copies.source, return_inverse=True)
        predictions[:, 0] = np.searchsorted(numbers, predictions[:, 0])
        sources = [self._sources_and_zeros[number] for number in numbers.tolist()]
        widening = np.append(self._widening[numbers], 0)
        if is_literal.any():
            literals = self._literals(row[is_literal], stretches[:, is_literal], sources)
            copies = Copies.concatenate([copies, literals])
        return Task(parts, copies, sources, widening, stretches, predictions, buffers)

    def _literals(self, rows: Ints, stretches: Ints, sources: list[Source]) -> Copies:
        segments = self.segments
        starts, stops = (stretches - segments.start[rows]).tolist()
        chunks = []
        for item, start, stop in zip(segments.item[rows].tolist(), starts, stops, strict=True):
            literal = segments.items[item]
            assert isinstance(literal, bytes)
            chunks.append(literal[start:stop])
        sources.append(MemorySource("headers", b"".join(chunks)))
        lengths = stretches[1] - stretches[0]
        read_at = np.cumsum(lengths) - lengths
        return Copies.of_bytes(len(sources) - 1, read_at, stretches[0], lengths)

    def _claim_predictions(self, copies: Copies, unchecked: Mask) -> Ints:
        """The first task that relies on a prediction checks it, for all."""
        if len(self._predictions) == 0:
            return self._predictions
        rows = vouching(self._predicted_at, copies)
        rows = distinct(rows[rows >= 0])
        rows = rows[unchecked[rows]]
        unchecked[rows] = False
        return self._predictions[rows]


def _widening(source: Source) -> int:
    if isinstance(source, Widened):
        return source.widening
    return 0 if isinstance(source, MemorySource) else 1


def vouching(predicted_at: Ints, copies: Copies) -> Ints:
    """Return the prediction that each copy relies on, or -1."""
    rows = np.searchsorted(predicted_at, address(copies.source, copies.read_at), side="right") - 1
    return np.where(file_of(predicted_at[rows]) == copies.source, rows, -1)
