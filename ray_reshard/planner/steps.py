"""A task as steps that fit its buffers: windows of the target, and the reads that fill them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ray_reshard.core.arrays import Ints, Mask, distinct
from ray_reshard.core.computed import Computation
from ray_reshard.planner.buffers import BLOCK
from ray_reshard.planner.copies import Copies, clip
from ray_reshard.planner.fills import Fill, plan_fill
from ray_reshard.planner.parts import Parts
from ray_reshard.planner.segments import file_of
from ray_reshard.planner.tasks import Task

# Room on each side of a window for an element that lies across its edge.
_MARGIN = 64
_SMALLEST_BLOCK = 4096
# A tile that lies across two steps must be kept, so steps that compute are longer.
_COMPUTED_BLOCK = 4 * BLOCK
MUCH = 32 * BLOCK
"""A task that transposes so many bytes, in steps as long, loads a compiled loop for it."""


@dataclass(frozen=True, slots=True, eq=False)
class Steps:
    """Consecutive steps, which use one buffer of `size` bytes in turn.

    `blocks` ascend by step and address, and `block_at` is each one's place in the buffer.
    The copies of `fill` write to the buffer, and their tag is their step.
    """

    size: int
    blocks: Parts
    block_step: Ints
    block_at: Ints
    fill: Fill


def steps_of(task: Task) -> Iterator[Steps]:
    """Steps between local files are one wave of blocks, which stays in cache."""
    buffers, blocks = task.buffers, task.parts
    stream = streams(task)
    block = max(_COMPUTED_BLOCK, buffers.computing.least_step) if buffers.computing else BLOCK
    if not buffers.whole_parts and (stream or blocks.nbytes > buffers.step):
        per_file = buffers.step // len(distinct(file_of(blocks.start)))
        size = max(_SMALLEST_BLOCK, 1 << max(per_file.bit_length() - 1, 0))
        blocks = blocks.in_blocks(min(size, block if stream else 8 * BLOCK))
        if not (stream or buffers.remote or buffers.computing):
            blocks = blocks.keeping_together(*_written_ranges(_large_transposes(task.copies)))
    edges = blocks.divide(min(block, buffers.step) if stream else buffers.step, buffers.step)
    step = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    unchecked = np.ones(len(task.predictions), dtype=bool)
    # Which tiles to keep depends on the later steps, so those are planned together.
    for first, stop in [(0, len(blocks))] if stream or buffers.computing else pairwise(edges):
        some = slice(first, stop)
        keeps = None if first else task.keeps
        yield _schedule(task, blocks.take(some), step[some] - step[first], unchecked, keeps)


def in_steps(task: Task, blocks: Parts, step: Ints) -> Steps:
    """Return the ascending steps that a caller has chosen for a task's blocks."""
    return _schedule(task, blocks, step, np.ones(len(task.predictions), dtype=bool), None)


def streams(task: Task) -> bool:
    """Each step reads across all of a transposed copy's source, so then steps should be few."""
    if task.buffers.remote or transposes_much(task.copies):
        return False
    return not any(_reads_transposed(s) for s in task.sources if isinstance(s, Computation))


def transposes_much(copies: Copies) -> bool:
    return len(_large_transposes(copies)) > 0


def needs_loops(task: Task) -> bool:
    """Whether its transposes are worth a compiled loop, or it has loaded others anyway."""
    copies = task.copies
    turned = (copies.rows * copies.columns * copies.width)[copies.is_transposed].sum()
    return bool(task.buffers.computing or min(turned, task.buffers.step) >= MUCH)


def _large_transposes(copies: Copies) -> Copies:
    turned = copies.take(copies.is_transposed)
    return turned.take(turned.rows * turned.columns * turned.width > BLOCK // 4)


def _written_ranges(copies: Copies) -> tuple[Ints, Ints]:
    """Return ascending starts and stops. Copies whose rows interleave share a range."""
    order = np.argsort(copies.write_at)
    starts, reach = copies.write_at[order], np.maximum.accumulate(copies.write_stop[order])
    first = np.flatnonzero(np.append(True, starts[1:] >= reach[:-1]))
    return starts[first], np.maximum.reduceat(reach, first)


def _reads_transposed(computation: Computation) -> bool:
    for tensor, _ in computation.inputs:
        (down, across), several = tensor.pieces.strides.T, min(tensor.shape) > 1
        if several and tensor.nbytes > BLOCK and ((down > 0) & (down < across)).any():
            return True
    return False


def _schedule(
    task: Task, blocks: Parts, step: Ints, unchecked: Mask, keeps: Copies | None
) -> Steps:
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
    block_at = blocks.start + shift[np.cumsum(opens) - 1]
    fill = plan_fill(task, Copies.concatenate([copies, keeps]) if keeps else copies, unchecked)
    return Steps(int((at + room).max()), blocks, step, block_at, fill)
