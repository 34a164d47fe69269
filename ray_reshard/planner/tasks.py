"""Dividing a target into tasks, which are built one at a time."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise, zip_longest

import numpy as np

from ray_reshard.core.arrays import Ints, Mask, distinct, ints
from ray_reshard.core.compressed import Compressed
from ray_reshard.core.computed import ORIGIN, Computation, Reduction, sources_of, with_inputs
from ray_reshard.core.rebuilt import Rebuilt
from ray_reshard.core.shard import FileImage
from ray_reshard.core.sources import ZEROS, MemorySource, Source
from ray_reshard.core.tensor import Pieces
from ray_reshard.planner.bands import Places, SmallPieces, has_small_pieces
from ray_reshard.planner.buffers import Buffers, Demand
from ray_reshard.planner.compressed import joined
from ray_reshard.planner.copies import Copies
from ray_reshard.planner.matching import Matcher
from ray_reshard.planner.parts import JointOutputs, Parts, cut_into_parts
from ray_reshard.planner.segments import LITERAL, Segments, address, file_of, overlaps
from ray_reshard.planner.tiles import demand_of

_ZEROS = MemorySource("zeros", bytes(16))
_NOT_READ_BY_RANGE = (MemorySource, Computation, Reduction, Compressed, Rebuilt)
# The places that are tried for the edges of tasks, between compressed chunks.
_CUTS = 2048
_SHORTEST_TASK = 32 << 20


@dataclass(frozen=True, slots=True, eq=False)
class Task:
    """Some parts of the target, with all that is needed to make them and nothing else."""

    parts: Parts
    copies: Copies
    sources: list[Source]
    numbers: Ints
    """Each source's place in the checkpoint, by which the inputs of computations name it."""
    is_stored: Mask
    """For each source, whether its ranges are read from storage, and not carried or decoded."""
    stretches: Ints
    """Starts and stops, ascending: a tensor's or a header's share of a part has one checksum."""
    predictions: Ints
    """Those of `Checkpoint.predictions` that this task checks."""
    buffers: Buffers
    keeps: Copies | None = None
    """The small pieces that it reads for a later round."""


@dataclass(frozen=True, slots=True)
class Pace:
    """`concurrency` tasks of about `task_bytes` run at once in a process."""

    buffers: Buffers
    task_bytes: int
    concurrency: int
    whole_files: bool = False
    joins: bool = False
    """Whether tasks grow until few compressed chunks lie in two of them."""
    tapers: bool = False
    """Whether the last tasks are shorter, so that no thread waits long for another to end."""
    bands: int = 0
    """Into how many the source's ranks are divided, if at all: see bands.py."""


class Planner:
    def __init__(
        self,
        images: Sequence[FileImage],
        sources: Sequence[Source],
        predictions: Ints | None = None,
    ) -> None:
        self.sources, self.predictions = sources, predictions
        # ZEROS is -1, the last place.
        self._sources_and_zeros = [*sources, _ZEROS]
        self.is_stored = np.array(
            [not isinstance(s, _NOT_READ_BY_RANGE) for s in self._sources_and_zeros]
        )
        self._computes = any(isinstance(source, Computation | Reduction) for source in sources)
        rows = np.zeros((0, 4), dtype=np.int64) if predictions is None else predictions
        self.predicted = rows.take(address(rows[:, 0], rows[:, 1]).argsort(kind="stable"), 0)
        self._predicted_at = address(self.predicted[:, 0], self.predicted[:, 1])
        self._take(images)

    def _take(self, images: Sequence[FileImage]) -> None:
        sources, self.segments = self.sources, Segments(images)
        self.parts = cut_into_parts(self.segments)
        self.demand: Demand | None = None
        self._joint: JointOutputs | None = None
        self.reductions: list[int] = []
        """The sources that must be reduced before any task runs."""
        self.computations: list[Computation] = []
        if self._computes:
            used = with_inputs(sources_of(self.segments.tensors), sources)
            self.reductions = [n for n in used if isinstance(sources[n], Reduction)]
            made = [source for n in used if isinstance(source := sources[n], Computation)]
            self.computations, self.demand = made, demand_of(made) if made else None
            if any(len(source.outputs) > 1 for source in made):
                self._joint = JointOutputs(self.segments, sources)
        self._matcher = Matcher(self.segments)

    def for_images(self, images: Sequence[FileImage]) -> "Planner":
        """Return the plan of another target, in a time that does not grow with the sources."""
        planner = copy.copy(self)
        vars(planner).pop("places", None)
        planner._take(images)
        return planner

    def reading_from(self, sources: Sequence[Source]) -> "Planner":
        """Return the same plan with these sources, in which results stand for reductions."""
        planner = copy.copy(self)
        planner.sources, planner._sources_and_zeros = sources, [*sources, _ZEROS]
        planner.reductions = []
        return planner

    @cached_property
    def places(self) -> Places:
        tiny = has_small_pieces(self.segments.tensors)
        return Places.of(self.parts, self.segments, self._matcher.regions, tiny)

    def undone(self, done: Collection[tuple[int, int]]) -> Mask:
        finished = address(*ints(list(done)).reshape(-1, 2).T)
        return ~np.isin(address(file_of(self.parts.start), self.parts.number), finished)

    def divide(
        self, pace: Pace, done: Collection[tuple[int, int]] = (), files: Ints | None = None
    ) -> list[Parts]:
        """Return the parts of each task, leaving out those done, given as file and number."""
        parts = self.parts.take(self.undone(done)) if done else self.parts
        if files is not None:
            parts = parts.take(np.isin(file_of(parts.start), files))
        return self.divide_parts(parts, pace)

    def divide_parts(self, parts: Parts, pace: Pace) -> list[Parts]:
        if pace.whole_files:
            parts = parts.take(np.argsort(parts.start))
            edges = [*np.unique(file_of(parts.start), return_index=True)[1].tolist(), len(parts)]
        elif self._joint is not None:
            edges = self._joint.divide(parts, pace.task_bytes, pace.buffers.step)
        else:
            goal = (
                min(pace.task_bytes, parts.nbytes // _CUTS + 1) if pace.joins else pace.task_bytes
            )
            edges = parts.divide(goal, max(pace.task_bytes, pace.buffers.step))
        if pace.joins:
            small = [parts.take(slice(first, stop)) for first, stop in pairwise(edges)]
            work = ([task] for task in self.tasks(small, pace.buffers))
            stops = joined(work, pace.task_bytes, whole_files=pace.whole_files)
            edges = [0, *(edges[stop] for stop in stops)]
        runs = [parts.take(slice(first, stop)) for first, stop in pairwise(edges)]
        # Writers of one file take turns, so tasks that run together come from far apart.
        length = max(1, -(-len(runs) // pace.concurrency))
        runs = in_turns(runs[first : first + length] for first in range(0, len(runs), length))
        if pace.tapers and runs and not pace.whole_files:
            last, goal = runs.pop(), max(_SHORTEST_TASK, pace.task_bytes // 4)
            edges = last.divide(goal, max(goal, pace.buffers.step))
            runs += [last.take(slice(first, stop)) for first, stop in pairwise(edges)]
        return runs

    def tasks(self, runs: Sequence[Parts], buffers: Buffers) -> Iterator[Task]:
        unchecked = self.unchecked()
        for parts in runs:
            yield self.task(parts, buffers, unchecked)

    def unchecked(self) -> Mask:
        """Return a mark for each prediction, which the first task that relies on it clears."""
        return np.ones(len(self.predicted), dtype=bool)

    def reading(self, runs: Sequence[Parts]) -> Copies:
        """Return fewer copies that read the same as these tasks, tagged with each one's place."""
        starts = np.concatenate([run.start for run in runs])
        order = np.argsort(starts)
        stops = np.concatenate([run.stop for run in runs])[order]
        tags = np.repeat(np.arange(len(runs)), list(map(len, runs)))[order]
        boxes = self._matcher.regions.boxes(starts[order], stops, tags)
        copies = self._matcher.copies(boxes.joined() if len(boxes) else boxes)
        copies.source %= len(self._sources_and_zeros)
        return copies

    def copies_of(self, parts: Parts) -> Copies:
        """Return those that fill ascending parts, tagged with each one's place."""
        places = np.arange(len(parts))
        return self._matcher.copies(self._matcher.regions.boxes(parts.start, parts.stop, places))

    def claim(self, copies: Copies, unchecked: Mask) -> tuple[Ints, Ints]:
        """Return the predictions that these copies are the first to rely on, and the first tags."""
        return first_uses(self._predicted_at, copies, unchecked)

    def task(
        self,
        parts: Parts,
        buffers: Buffers,
        unchecked: Mask,
        *,
        keeping: SmallPieces | None = None,
        given: SmallPieces | None = None,
    ) -> Task:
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
        boxes = self._matcher.regions.boxes(starts, stops, np.zeros_like(starts))
        copies, served, small_pieces = self._matcher.copies(boxes), None, b""
        if given:
            copies, served, small_pieces = given.hand_on(copies)
        keeps = keeping.claim(copies) if keeping else None
        numbers = np.flatnonzero(np.bincount(copies.source - ZEROS)) + ZEROS
        inputs = Pieces.none(2)
        if self.demand:
            numbers = np.sort(with_inputs([ZEROS, *numbers[numbers >= 0].tolist()], self.sources))
            inputs = self._inputs(numbers)
        reading = Copies.concatenate([copies, keeps]) if keeps else copies
        predictions = self._claim_predictions(reading, inputs, unchecked)
        place = np.empty(len(self._sources_and_zeros), dtype=np.int64)
        place[numbers] = np.arange(len(numbers))
        copies.source, predictions[:, 0] = place[copies.source], place[predictions[:, 0]]
        sources = list(map(self._sources_and_zeros.__getitem__, numbers.tolist()))
        is_stored = np.append(self.is_stored[numbers], [False, False])
        if keeps:
            keeps.source = place[keeps.source]
        if served:
            served.source = len(sources)
            sources.append(MemorySource("small pieces", small_pieces))
            copies = Copies.concatenate([copies, served])
        if is_literal.any():
            literals = self._literals(row[is_literal], stretches[:, is_literal], sources)
            copies = Copies.concatenate([copies, literals])
        return Task(
            parts, copies, sources, numbers, is_stored, stretches, predictions, buffers, keeps
        )

    def _inputs(self, numbers: Ints) -> Pieces:
        sources = map(self._sources_and_zeros.__getitem__, numbers.tolist())
        inputs = [t.pieces for s in sources if isinstance(s, Computation) for t, _ in s.inputs]
        return Pieces.concatenate([Pieces.none(2), *inputs])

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

    def _claim_predictions(self, copies: Copies, inputs: Pieces, unchecked: Mask) -> Ints:
        """The first task that relies on a prediction checks it, for all.

        A task may read only some of its computations' inputs, so it answers for none of those.
        """
        rows, _ = self.claim(copies, unchecked)
        if len(inputs) and len(self.predicted):
            shared = vouching(self._predicted_at, inputs.source, inputs.offset)
            rows = distinct(np.append(rows, shared[shared >= 0]))
        return self.predicted.take(rows, axis=0)


def in_turns(lanes: Iterable[Sequence[Parts]]) -> list[Parts]:
    return [run for run in chain.from_iterable(zip_longest(*lanes)) if run is not None]


def vouching(predicted_at: Ints, source: Ints, offset: Ints) -> Ints:
    """Return the prediction that the bytes at each offset rely on, or -1."""
    rows = np.searchsorted(predicted_at, address(source, offset), side="right") - 1
    return np.where((file_of(predicted_at[rows]) == source) & (offset < ORIGIN), rows, -1)


def first_uses(predicted_at: Ints, copies: Copies, unchecked: Mask) -> tuple[Ints, Ints]:
    """Clear the marks of the predictions that copies rely on. Return each with its lowest tag."""
    if len(predicted_at) == 0:
        return predicted_at, predicted_at
    order = np.argsort(address(copies.source, copies.read_at))  # Sorted, the search stays in cache.
    rows = vouching(predicted_at, copies.source[order], copies.read_at[order])
    new = (rows >= 0) & unchecked[rows]
    rows, tags = rows[new], copies.tag[order[new]]
    first = np.flatnonzero(np.diff(rows, prepend=-1))
    unchecked[rows] = False
    return rows[first], np.minimum.reduceat(tags, first)
