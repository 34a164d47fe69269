"""Merging the source ranges of copies into reads: a pure function of gaps and sizes."""

from dataclasses import dataclass

import numpy as np

from ray_reshard.core.arrays import Ints, Mask, expand
from ray_reshard.planner.buffers import Buffers
from ray_reshard.planner.copies import Copies


@dataclass(frozen=True, slots=True, eq=False)
class Reads:
    """Read i is `start[i]:stop[i]` of one source, and feeds `copies[first[i]:first[i + 1]]`."""

    copies: Copies
    first: Ints
    start: Ints
    stop: Ints


def coalesce(copies: Copies, buffers: Buffers) -> Reads:
    """Only copies with one tag share a read. Reads ascend by tag, source and offset."""
    # From here on, rows are the axis that is the outer one in the source.
    copies.transpose(
        (copies.columns > 1) & ((copies.rows == 1) | (copies.read_column > copies.read_row))
    )
    copies = _shorten_rows(copies, buffers.longest_row)
    reads = _merge(copies, buffers.gap)
    sparse = _is_sparse(reads, buffers.request_cost)
    if sparse.any():
        reads = _merge(_row_by_row(reads.copies, sparse), buffers.gap)
    return _cut(reads, buffers.fetch)


def _shorten_rows(copies: Copies, longest: int) -> Copies:
    if copies.row_span.max() <= longest:
        return copies
    fitting = np.maximum(longest // np.maximum(copies.read_column, 1), 1)
    fitting = np.where(copies.row_span > longest, fitting, copies.columns)
    copy, nth = expand(-(-copies.columns // fitting))
    copies, fitting = copies.take(copy), fitting[copy]
    copies.keep_columns(nth * fitting, np.minimum(fitting, copies.columns - nth * fitting))
    return copies


def _merge(copies: Copies, gap: int) -> Reads:
    span = copies.read_span
    room = int((copies.read_at + span).max()) + gap + 1
    group = copies.tag * (int(copies.source.max()) + 1) + copies.source
    if (int(group.max()) + 1) * room >= 1 << 62:
        group = np.unique(group, return_inverse=True)[1]
    key = group * room + copies.read_at
    order = np.argsort(key, kind="stable")
    reach = np.maximum.accumulate((key + span)[order])
    return _bounded(copies.take(order), key[order[1:]] > reach[:-1] + gap)


def _bounded(copies: Copies, begins_anew: Mask) -> Reads:
    first = np.flatnonzero(np.concatenate([[True], begins_anew, [True]]))
    start = np.minimum.reduceat(copies.read_at, first[:-1])
    stop = np.maximum.reduceat(copies.read_at + copies.read_span, first[:-1])
    return Reads(copies, first, start, stop)


def _is_sparse(reads: Reads, request_cost: int) -> Mask:
    """Which copies have rows so far apart, with nothing wanted between, that each is a read."""
    copies, first = reads.copies, reads.first[:-1]
    span = copies.row_span
    gapped: Mask = (copies.rows > 1) & (copies.read_row > span + request_cost)
    if not gapped.any():
        return gapped
    waste = reads.stop - reads.start - np.add.reduceat(copies.rows * span, first)
    requests = np.add.reduceat(np.where(gapped, copies.rows, 0), first)
    gapped &= np.repeat(waste > requests * request_cost, np.diff(reads.first))
    return gapped


def _row_by_row(copies: Copies, which: Mask) -> Copies:
    copy, row = expand(np.where(which, copies.rows, 1))
    copies = copies.take(copy)
    copies.keep_rows(row, np.where(which[copy], 1, copies.rows))
    return copies


def _cut(reads: Reads, longest: int) -> Reads:
    """Divide long reads into equal cells. A row goes to the cell in which it starts."""
    length = reads.stop - reads.start
    cells = -(-length // longest)
    if cells.max() == 1:
        return reads
    read = np.repeat(np.arange(len(length)), np.diff(reads.first))
    copies, width = reads.copies, (-(-length // cells))[read]
    offset = copies.read_at - reads.start[read]
    first_cell = offset // width
    last_cell = (offset + (copies.rows - 1) * copies.read_row) // width
    copy, nth = expand(last_cell - first_cell + 1)
    cell, offset, width = first_cell[copy] + nth, offset[copy], width[copy]
    stride, rows = np.maximum(copies.read_row[copy], 1), copies.rows[copy]
    begin = np.maximum(-((offset - cell * width) // stride), 0)
    finish = -((offset - (cell + 1) * width) // stride)
    finish = np.where(cell == last_cell[copy], rows, finish)
    filled = np.flatnonzero(begin < finish)
    key = ((np.cumsum(cells) - cells)[read[copy]] + cell)[filled]
    order = np.argsort(key, kind="stable")
    filled, key = filled[order], key[order]
    copies = copies.take(copy[filled])
    copies.keep_rows(begin[filled], (finish - begin)[filled])
    return _bounded(copies, key[1:] != key[:-1])
