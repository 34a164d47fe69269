"""The computations of a task as tables, and their copies cut at the edges of tiles."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ray_reshard.core.arrays import Ints, Mask, Shape, expand, ints
from ray_reshard.core.computed import (
    FLOAT32,
    ORIGIN,
    OUTPUT_BITS,
    WHOLE,
    Computation,
    Output,
    shape_over,
)
from ray_reshard.core.sources import Source
from ray_reshard.core.tensor import Pieces
from ray_reshard.planner.buffers import Demand
from ray_reshard.planner.copies import Copies
from ray_reshard.planner.matching import PieceIndex

# Large enough that Python's share of the time is small, and small enough for the cache.
_TILE_ELEMENTS = 512 << 10
# Rows that share an input, as they do a factor of an adapter, are taken at least so many at once.
_SHARING_ROWS = 16
# The copies that are cut at tiles together come to about so many.
_MOST_USES = 8192
_USUAL_INPUTS = 4


def demand_of(computations: Sequence[Computation]) -> Demand:
    forms = {_form(made): made for made in computations}
    tile = rows = band = 0
    for made in forms.values():
        height, width = _least_tile(made)
        tile = max(tile, tile_bytes(made, (height, width)))
        rows = max(rows, tile_bytes(made, _tile_shape(made, 1 << 62)))
        # What is declared as float32 is mostly written in 16 bits.
        (dtype, per), *_ = made.outputs
        elements = math.prod(shape_over((height, made.shape[1]), per))
        band = max(band, (height > 1) * elements * min(dtype.size, 2))
    return Demand(max(made.depth for made in computations), tile, rows, band)


def _form(made: Computation) -> Hashable:
    """Return what decides its tiles. A model may have a hundred thousand of one form."""
    inputs = [(tensor.shape, tensor.dtype.code, per) for tensor, per in made.inputs]
    outputs = [(dtype.code, per) for dtype, per in made.outputs]
    kinds = [type(each.kernel) for each in (made, *filter(None, made.feeds))]
    return made.shape, made.grain, made.least_tile, *kinds, *inputs, *outputs


def tile_bytes(computation: Computation, tile: Shape) -> int:
    """Return the memory for evaluating a box of this shape."""
    total = computation.scratch(tile)
    for tensor, (down, across) in computation.inputs:
        rows = (tile[0] + 2 * down - 2) // down if down else tensor.shape[0]
        columns = -(-tile[1] // across) if across else tensor.shape[1]
        total += rows * columns * tensor.dtype.size
    outputs = computation.outputs
    return total + sum(math.prod(shape_over(tile, per)) * dtype.size for dtype, per in outputs)


def _least_tile(computation: Computation) -> Shape:
    height, width = computation.least_tile
    if any(down == WHOLE and across != WHOLE for _, (down, across) in computation.inputs):
        height = min(-(-_SHARING_ROWS // height) * height, computation.shape[0])
    return height, width


def _tile_shape(computation: Computation, room: int) -> Shape:
    """Whole grains, and whole rows if they fit, since those are read in one piece."""
    (height, width), (rows, columns) = _least_tile(computation), computation.shape
    down = max(1, _TILE_ELEMENTS // (height * columns))
    across = min(-(-columns // width), max(1, 16 * _TILE_ELEMENTS // (height * width)))
    while True:
        tile = (min(rows, down * height), min(columns, across * width))
        if down == across == 1 or tile_bytes(computation, tile) <= room:
            return tile
        down, across = (down // 2, across) if down > 1 else (1, -(-across // 2))


class Grids:
    """Each array has a row for every source of a task, which is blank unless it is computed.

    `*_per` and `*_shape` have axes for the source, its input or output, and rows and columns.
    """

    def __init__(self, sources: Sequence[Source], numbers: Ints, room: int) -> None:
        found = {n: s for n, s in enumerate(sources) if isinstance(s, Computation)}
        inputs = max(len(computation.inputs) for computation in found.values())
        outputs = max(len(computation.outputs) for computation in found.values())
        count = len(sources)
        self.shape, self.grain, self.tile = np.ones((3, count, 2), dtype=np.int64)
        self.pitch, self.input_count, self.first_dtype = np.zeros((3, count), dtype=np.int64)
        self.rounds = np.zeros(count, dtype=bool)
        """Whether the kernel can make its first output in 16 bits."""
        self.input_per, self.input_shape = np.zeros((2, count, inputs, 2), dtype=np.int64)
        self.input_dtype = np.zeros((count, inputs), dtype=np.int64)
        self.output_per = np.ones((count, outputs, 2), dtype=np.int64)
        self.output_width = np.zeros((count, outputs), dtype=np.int64)
        pieces, owners, tiles = [], [], dict[Hashable, Shape]()
        for n, made in found.items():
            self.shape[n], self.grain[n] = made.shape, made.grain
            if (form := _form(made)) not in tiles:
                tiles[form] = _tile_shape(made, room)
            self.tile[n], self.pitch[n] = tiles[form], made.pitch
            self.input_count[n], self.first_dtype[n] = len(made.inputs), made.outputs[0].dtype.code
            self.rounds[n] = made.kernel.takes_narrow_floats and made.outputs[0] == Output(FLOAT32)
            for place, (tensor, per) in enumerate(made.inputs):
                self.input_per[n, place], self.input_shape[n, place] = per, tensor.shape
                self.input_dtype[n, place] = tensor.dtype.code
                pieces.append(tensor.pieces)
                owners.append(n * inputs + place)
            for place, (dtype, per) in enumerate(made.outputs):
                self.output_per[n, place] = (per[0] or made.shape[0], per[1] or made.shape[1])
                self.output_width[n, place] = dtype.size
        joined = Pieces.concatenate(pieces)
        stored = joined.take(joined.replica == 0)
        stored.source[:] = np.searchsorted(numbers, stored.source)
        owner = np.repeat(ints(owners), list(map(len, pieces)))[joined.replica == 0]
        self.pieces = PieceIndex(stored, owner)
        """The owner of a piece is its source times the most inputs, plus the place of its input."""


@dataclass(frozen=True, slots=True, eq=False)
class Uses:
    """Copies out of one tile each, whose rows go down an output and whose columns go across.

    `first` and `step` count the output's elements. `start` and `stop` are on the grid.
    """

    copies: Copies
    output: Ints
    first: Ints
    step: Ints
    start: Ints
    stop: Ints

    def take(self, which: Ints) -> "Uses":
        columns = (self.output, self.first, self.step, self.start, self.stop)
        return Uses(self.copies.take(which), *(column[which] for column in columns))


def in_portions(copies: Copies, grids: Grids) -> Iterator[Copies]:
    """Yield computed copies in the order of their steps, so many at once as touch a few tiles."""
    copies = _upright(copies, grids.pitch)
    # The outputs of a tile stay side by side, so that one visit serves them.
    within = (copies.read_at - ORIGIN) % (1 << OUTPUT_BITS)
    yield from _in_portions(copies.take(np.lexsort((within, copies.source, copies.tag))), grids)


def _in_portions(copies: Copies, grids: Grids) -> Iterator[Copies]:
    output, first, step, count = _indices(copies, grids)
    length = -(-grids.tile[copies.source] // grids.output_per[copies.source, output])
    tiles = (first + (count - 1) * step) // length - first // length + 1
    costs = tiles.prod(axis=1) * -(-grids.input_count[copies.source] // _USUAL_INPUTS)
    totals, low = np.cumsum(costs), 0
    while low < len(copies):
        high = int(np.searchsorted(totals, totals[low] - costs[low] + _MOST_USES, side="right"))
        some = copies.take(np.arange(low, max(high, low + 1)))
        if high > low or tiles[low].max() == 1:
            yield some
        else:
            halves, axis = some.take(ints([0, 0])), int(tiles[low, 0] == 1)
            keep = (Copies.keep_rows, Copies.keep_columns)[axis]
            # The cut lies between tiles, or both halves would visit the one that it crosses.
            at = (low, axis)
            edge = (first[at] // length[at] + tiles[at] // 2) * length[at]
            half = -(-(edge - first[at]) // step[at])
            keep(halves, ints([0, half]), ints([half, count[at] - half]))
            yield from _in_portions(halves, grids)
        low += len(some)


def cut_at_tiles(copies: Copies, grids: Grids) -> Uses:
    """The copies are a portion, whose rows go down an output."""
    for axis, keep in enumerate((Copies.keep_rows, Copies.keep_columns)):
        output, first, step, count = _indices(copies, grids)
        first, step, count = first[:, axis], step[:, axis], count[:, axis]
        length = -(
            -grids.tile[copies.source, axis] // grids.output_per[copies.source, output, axis]
        )
        tiles = (first + (count - 1) * step) // length - first // length + 1
        copy, nth = expand(tiles)
        edge = (first // length * length - first)[copy] + nth * length[copy]
        stride = np.maximum(step[copy], 1)
        begin = np.maximum(-(-edge // stride), 0)
        finish = np.where(nth == tiles[copy] - 1, count[copy], -(-(edge + length[copy]) // stride))
        filled = begin < finish
        copies = copies.take(copy[filled])
        keep(copies, begin[filled], (finish - begin)[filled])
    output, first, step, count = _indices(copies, grids)
    per, grain = grids.output_per[copies.source, output], grids.grain[copies.source]
    stop = -(-(first + (count - 1) * step + 1) * per // grain) * grain
    stop = np.minimum(stop, grids.shape[copies.source])
    return Uses(copies, output, first, step, first * per // grain * grain, stop)


def _indices(copies: Copies, grids: Grids) -> tuple[Ints, Ints, Ints, Ints]:
    output, offset = np.divmod(copies.read_at - ORIGIN, 1 << OUTPUT_BITS)
    pitch = grids.pitch[copies.source]
    first = np.stack([offset // pitch, offset % pitch // copies.width], axis=1)
    step = np.stack([copies.read_row // pitch, copies.read_column // copies.width], axis=1)
    return output, first, step, np.stack([copies.rows, copies.columns], axis=1)


def _upright(copies: Copies, pitches: Ints) -> Copies:
    """A copy whose two axes run along one axis of its source becomes a copy for each row."""

    def is_turned() -> Mask:
        copies.read_row *= copies.rows > 1
        copies.read_column *= copies.columns > 1
        pitch = pitches[copies.source]
        turned: Mask = (copies.read_row % pitch != 0) | (copies.read_column >= pitch)
        return turned

    copies.transpose(is_turned())
    if (doubled := is_turned()).any():
        copies.transpose(doubled & (copies.rows > copies.columns))
        copy, row = expand(np.where(doubled, copies.rows, 1))
        copies = copies.take(copy)
        copies.keep_rows(row, np.where(doubled[copy], 1, copies.rows))
        copies.transpose(is_turned())
    return copies
