"""Parts of target files, in the order that lets them share their source bytes.

Imagine all tensors end to end. A part's `progress` is how far along that line its content
lies, so the parts that hold slivers of the same source rows have the same progress. Such
a run of parts is a wave, and work is divided between waves wherever memory allows.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ray_reshard.core.arrays import Ints, Mask, expand, ints
from ray_reshard.core.computed import Computation, sources_of
from ray_reshard.core.sources import Source
from ray_reshard.core.units import MIB
from ray_reshard.planner.segments import LITERAL, Segments, address, offset_of, overlaps

Floats = NDArray[np.float64]

SMALLEST_PART = 8 * MIB
MOST_PARTS = 10_000


def part_size(file_size: int) -> int:
    """Parts are equal and MiB-aligned, and depend on nothing but the file's size."""
    return max(SMALLEST_PART, -(-file_size // (MOST_PARTS * MIB)) * MIB)


@dataclass(frozen=True, slots=True, eq=False)
class Parts:
    """Ranges of addresses. `number` counts a file's parts from 0."""

    start: Ints
    stop: Ints
    number: Ints
    progress: Floats
    """Two columns: at the start and at the stop."""

    def __len__(self) -> int:
        return len(self.start)

    @property
    def nbytes(self) -> int:
        return int((self.stop - self.start).sum())

    def take(self, which: Ints | Mask | slice) -> "Parts":
        return Parts(self.start[which], self.stop[which], self.number[which], self.progress[which])

    def by_progress(self) -> "Parts":
        return self.take(np.lexsort((self.start, self.progress.sum(axis=1))))

    def in_blocks(self, size: int) -> "Parts":
        part, nth = expand(-(-(self.stop - self.start) // size))
        start = self.start[part] + nth * size
        return self._cut(part, start, np.minimum(start + size, self.stop[part])).by_progress()

    def keeping_together(self, starts: Ints, stops: Ints) -> "Parts":
        """Cut at the edges of ascending, disjoint ranges, and give all in one the same progress."""
        edges = np.concatenate([[0], np.stack([starts, stops], axis=1).ravel(), [1 << 62]])
        zone, part = overlaps(edges[:-1], edges[1:], self.start, self.stop)
        start = np.maximum(self.start[part], edges[zone])
        stop = np.minimum(self.stop[part], edges[zone + 1])
        filled = start < stop
        blocks, zone = self._cut(part[filled], start[filled], stop[filled]), zone[filled]
        spans = np.full((len(edges), 2), [np.inf, -np.inf])
        np.minimum.at(spans[:, 0], zone, blocks.progress[:, 0])
        np.maximum.at(spans[:, 1], zone, blocks.progress[:, 1])
        in_range = zone % 2 == 1
        blocks.progress[in_range] = spans[zone[in_range]]
        return blocks.by_progress()

    def _cut(self, part: Ints, start: Ints, stop: Ints) -> "Parts":
        whole = self.take(part)
        share = (np.stack([start, stop]) - whole.start) / (whole.stop - whole.start)
        begin, end = whole.progress.T
        progress = np.minimum(begin + share * (end - begin), end)
        return Parts(start, stop, whole.number, progress.T)

    def divide(self, goal: int, most: int) -> list[int]:
        """Return the edges of runs of whole waves that reach `goal` bytes but not past `most`.

        A wave of over `most` bytes is split. A run has at least one part.
        """
        waves, total = self._waves()
        wave_totals, totals = total[waves].tolist(), total.tolist()
        edges = [0]
        while edges[-1] < len(self):
            done = totals[edges[-1]]
            enough = bisect_left(wave_totals, done + goal)
            wave = min(enough, bisect_right(wave_totals, done + most) - 1)
            if wave >= 0 and waves[wave] > edges[-1]:
                edges.append(waves[wave])
            else:
                edges.append(max(edges[-1] + 1, bisect_right(totals, done + most) - 1))
        return edges

    def typical_wave(self) -> int:
        """Return the size that the waves of nine tenths of all bytes do not exceed."""
        waves, total = self._waves()
        sizes = np.sort(np.diff(total[[0, *waves]]))
        return int(sizes[np.searchsorted(np.cumsum(sizes), 0.9 * total[-1])])

    def _waves(self) -> tuple[list[int], Ints]:
        """Return where each wave stops, and the bytes before each part."""
        middle, width = self.progress.mean(axis=1), np.diff(self.progress, axis=1)[:, 0]
        apart = np.diff(middle) >= np.minimum(width[1:], width[:-1]) / 2
        total = np.concatenate([[0], np.cumsum(self.stop - self.start)])
        return [*(np.flatnonzero(apart) + 1).tolist(), len(self)], total


def cut_into_parts(segments: Segments) -> Parts:
    sizes = ints([part_size(size) for size in segments.file_sizes.tolist()])
    file, number = expand(-(-segments.file_sizes // sizes))
    start = address(file, number * sizes[file])
    stop = np.minimum(start + sizes[file], address(file, segments.file_sizes[file]))
    file_starts = address(np.arange(len(sizes) + 1), 0)
    part_edges = np.searchsorted(start, file_starts).tolist()
    by_file = _shards_by_file(segments)
    line, widths = tensor_line(segments, by_file)
    progress = np.zeros((len(start), 2))
    for rows, first, last in zip(by_file, part_edges, part_edges[1:], strict=False):
        if len(rows):
            edges = offset_of(np.stack([start[first:last], stop[first:last]], axis=1))
            progress[first:last] = np.interp(edges, *_landmarks(segments, rows, line, widths))
    return Parts(start, stop, number, progress).by_progress()


def _shards_by_file(segments: Segments) -> list[Ints]:
    shards = np.flatnonzero(segments.tensor != LITERAL)
    file_starts = address(np.arange(1, len(segments.file_sizes)), 0)
    return np.split(shards, np.searchsorted(segments.start[shards], file_starts))


def tensor_line(segments: Segments, by_file: list[Ints] | None = None) -> tuple[Floats, Floats]:
    """Return the progress at which each tensor begins, and its width."""
    widths = np.array([float(tensor.nbytes) for tensor in segments.tensors])
    sequences = [segments.tensor[rows] for rows in by_file or _shards_by_file(segments)]
    order = _common_order(sequences, len(widths))
    line = np.zeros(len(widths))
    line[order] = np.cumsum(widths[order]) - widths[order]
    return line, widths


def _common_order(sequences: list[Ints], count: int) -> Ints:
    """Merge the files' orders: a new tensor goes just before the next known one of its file."""
    order = np.zeros(0, dtype=np.int64)
    place = np.full(count, -1)
    for sequence in sequences:
        new = place[sequence] < 0
        if new.any():
            known = np.where(new, len(order), place[sequence])
            before = np.minimum.accumulate(known[::-1])[::-1]
            firsts = np.sort(np.unique(sequence, return_index=True)[1])
            firsts = firsts[new[firsts]]
            order = np.insert(order, before[firsts], sequence[firsts])
            moved = int(before[firsts].min())
            place[order[moved:]] = np.arange(moved, len(order))
    return order


def _landmarks(segments: Segments, rows: Ints, line: Floats, widths: Floats) -> tuple[Ints, Floats]:
    """Return offsets in one file and the progress there, where each tensor begins and ends."""
    tensor = segments.tensor[rows]
    changes = tensor[1:] != tensor[:-1]
    first, last = np.append(True, changes), np.append(changes, True)
    offsets = np.stack([segments.start[rows[first]], segments.stop[rows[last]]], axis=1)
    begin = line[tensor[first]]
    progress = np.stack([begin, begin + widths[tensor[first]]], axis=1)
    return offset_of(offsets.ravel()), np.maximum.accumulate(progress.ravel())


_TOLERATED = 0.05
_LONGEST_TASK = 512 * MIB
# With short steps there is no room to keep the scales of a longer task.
_MOST_STEPS = 32


class JointOutputs:
    def __init__(self, segments: Segments, sources: Sequence[Source]) -> None:
        line, widths = tensor_line(segments)
        spans: dict[int, tuple[float, float]] = {}
        for tensor, begin, end in zip(segments.tensors, line, line + widths, strict=True):
            for number in sources_of([tensor]):
                if isinstance(source := sources[number], Computation) and len(source.outputs) > 1:
                    known = spans.get(number, (begin, end))
                    spans[number] = (min(known[0], begin), max(known[1], end))
        self._begins, ends = np.array([*sorted(spans.values()), (np.inf, np.inf)]).T
        self._reach = np.maximum.accumulate(ends)

    def divide(self, parts: Parts, goal: int, step: int) -> list[int]:
        """Return the edges of runs of whole waves, each of at least `goal` bytes."""
        longest = max(goal, min(_LONGEST_TASK, _MOST_STEPS * step))
        totals = np.append(0, np.cumsum(parts.stop - parts.start))
        waves = np.array([*parts.divide(1, longest)[1:-1]], dtype=np.int64)
        at, done = parts.progress[waves, 0], totals[waves]
        repeated = np.maximum(at - self._begins[np.searchsorted(self._reach, at, side="right")], 0)
        edges = [0]
        while True:
            first, last = np.searchsorted(
                done, totals[edges[-1]] + np.array([max(goal, 1), longest])
            )
            shares = repeated[first : last + 1] / (done[first : last + 1] - totals[edges[-1]])
            if (good := np.flatnonzero(shares <= _TOLERATED)).size:
                edges.append(int(waves[first + good[0]]))
            elif last < len(waves):
                edges.append(int(waves[first + shares.argmin()]))
            else:
                break
        return [*edges, len(parts)] if len(parts) else edges
