"""A task as steps that fit its buffers: windows of the target, and the reads that fill them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ray_reshard.core.arrays import Ints, Mask, distinct
from ray_reshard.planner.buffers import BLOCK
from ray_reshard.planner.copies import Copies, clip
from ray_reshard.planner.parts import Parts
from ray_reshard.planner.reads import Reads, coalesce
from ray_reshard.planner.segments import address, file_of
from ray_reshard.planner.tasks import Task, vouching

CHECK = -1
"""The dtype of a copy of one wide element, only compared with prediction `write_at`."""

# Room on each side of a window for an element that lies across its edge.
_MARGIN = 64
_SMALLEST_BLOCK = 4096


@dataclass(frozen=True, slots=True)
class Traffic:
    """Reads of stored files. Headers that the driver made, and zeros, cost nothing."""

    requests: int = 0
    nbytes: int = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.requests + other.requests, self.nbytes + other.nbytes)

    @property
    def average(self) -> float:
        return self.nbytes / self.requests if self.requests else float("inf")


@dataclass(frozen=True, slots=True, eq=False)
class Steps:
    """Consecutive steps, which use one buffer of `size` bytes in turn.

    `blocks` ascend by step and address, and `block_at` is each one's place in the buffer.
    The copies of `reads` write to the buffer, and their tag is their step.
    """

    size: int
    blocks: Parts
    block_step: Ints
    block_at: Ints
    reads: Reads
    traffic: Traffic


def steps_of(task: Task, *, stream: bool = True) -> Iterator[Steps]:
    """With `stream`, steps between local files are one wave of blocks, which stays in cache."""
    buffers, blocks = task.buffers, task.parts
    stream = stream and streams(task)
    if not buffers.whole_parts and (stream or blocks.nbytes > buffers.step):
        per_file = buffers.step // len(distinct(file_of(blocks.start)))
        size = max(_SMALLEST_BLOCK, 1 << max(per_file.bit_length() - 1, 0))
        blocks = blocks.in_blocks(min(size, BLOCK if stream else 8 * BLOCK))
    edges = blocks.divide(min(BLOCK, buffers.step) if stream else buffers.step, buffers.step)
    step = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    unchecked = np.ones(len(task.predictions), dtype=bool)
    for first, stop in [(0, len(blocks))] if stream else pairwise(edges):
        some = slice(first, stop)
        yield _schedule(task, blocks.take(some), step[some] - step[first], unchecked)


def streams(task: Task) -> bool:
    """Each step reads across all of a transposed copy's source, so then steps should be few."""
    copies = task.copies
    large = copies.rows * copies.columns * copies.width > BLOCK // 4
    return not task.buffers.remote and not (copies.is_transposed & large).any()


def _schedule(task: Task, blocks: Parts, step: Ints, unchecked: Mask) -> Steps:
    order = np.lexsort((blocks.start, step))
    blocks = blocks.take(order)
    # A window is a run of blocks that lie next to each other in their file and in the buffer.
    apart = (blocks.start[1:] != blocks.stop[:-1]) | (step[1:] != step[:-1])
    opens = np.append(True, apart)
    starts, stops, window_step = (
        blocks.start[opens],
        blocks.stop[np.append(apart, True)],
        step[opens],
    )
    room = (stops - starts + 4 * _MARGIN) // _MARGIN * _MARGIN
    at = np.cumsum(room) - room
    at -= at[np.searchsorted(window_step, window_step)]
    shift = at + _MARGIN + starts % _MARGIN - starts

    ascending = np.argsort(starts)
    copies = clip(task.copies, starts[ascending], stops[ascending])
    window = ascending[copies.tag]
    copies.write_at += shift[window]
    copies.tag = window_step[window]
    if len(task.predictions):
        copies = Copies.concatenate([copies, _checks(task.predictions, copies, unchecked)])
    block_at = blocks.start + shift[np.cumsum(opens) - 1]
    reads = coalesce(copies, task.buffers)
    widening = task.widening[reads.copies.source[reads.first[:-1]]]
    requests, nbytes = (column[widening > 0] for column in reads.requests_and_bytes())
    traffic = Traffic(int(requests.sum()), int((nbytes // widening[widening > 0]).sum()))
    return Steps(int((at + room).max()), blocks, step, block_at, reads, traffic)


def _checks(predictions: Ints, copies: Copies, unchecked: Mask) -> Copies:
    """Check a prediction in the first step that relies on it, where its bytes are next door."""
    source, offset, length, _ = predictions.T
    rows = vouching(address(source, offset), copies)
    never = np.iinfo(np.int64).max
    step = np.full(len(predictions), never)
    np.minimum.at(step, rows[rows >= 0], copies.tag[rows >= 0])
    rows = np.flatnonzero(unchecked & (step != never))
    unchecked[rows] = False
    checks = Copies.of_bytes(source[rows], offset[rows], rows, np.ones_like(rows))
    checks.dtype, checks.width, checks.tag = CHECK, length[rows], step[rows]
    return checks
