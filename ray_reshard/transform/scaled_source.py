"""fp8 bytes that read as if their scales had been applied."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.dtypes import BY_NAME, BYTE, DTYPES, DType
from ray_reshard.core.sources import ZEROS, Source, Widened
from ray_reshard.core.tensor import Tensor

Floats = NDArray[np.float32]

# Elements worked on at once, and scales held at once: a reader needs about half a MiB.
_TILE = 32 << 10
_SCALES_HELD = 16 << 10


@dataclass(slots=True, eq=False)  # Not frozen, which is slow for a source to each tensor.
class Scales:
    """A matrix with a scale for each `block` of a weight, and the sources of its pieces."""

    tensor: Tensor
    block: Shape
    sources: Mapping[int, Source]

    def transposed(self) -> "Scales":
        return Scales(remap.transpose(self.tensor, [1, 0]), self.block[::-1], self.sources)

    def read(self, start: int, stop: int) -> Floats:
        rows = remap.narrow(self.tensor, 0, start, stop)
        values, pieces = np.zeros(rows.shape, np.float32), rows.pieces
        for row in np.flatnonzero((pieces.replica == 0) & (pieces.source != ZEROS)):
            first, last, strides = pieces.start[row], pieces.stop[row], pieces.strides[row]
            dtype = DTYPES[pieces.stored[row]]
            data = bytearray(int((last - first - 1) @ strides) + dtype.size)
            with closing(self.sources[int(pieces.source[row])].open()) as reader:
                reader.read_into(int(pieces.offset[row]), memoryview(data))
            # MXFP8 stores its powers of two as plain bytes.
            kind = (BY_NAME["float8_e8m0fnu"] if dtype is BYTE else dtype).to_numpy()
            stored = np.ndarray(tuple(last - first), kind, data, strides=tuple(strides))
            values[tuple(map(slice, first, last))] = stored
        return values


@dataclass(slots=True, eq=False)
class ScaledSource(Widened):
    """Element i is byte `offset + i` of `file`, widened to float32, scaled, and made `dtype`.

    The bytes are rows `pitch` apart, and the first is the weight's element at `corner`.
    """

    file: Source
    offset: int
    count: int
    pitch: int
    corner: Shape
    stored: DType
    scales: Scales
    dtype: DType

    @property
    def url(self) -> str:
        return self.file.url

    @property
    def size(self) -> int:
        return self.count * self.dtype.size

    @property
    def widening(self) -> int:
        return self.dtype.size

    @property
    def version(self) -> str:
        scales = self.scales
        files = [source.version for source in (self.file, *scales.sources.values())]
        weight = (self.offset, self.pitch, self.corner, self.stored.name, self.dtype.name)
        return repr((files, weight, scales.block, scales.tensor.pieces.table.tolist()))

    @property
    def remote(self) -> bool:
        return self.file.remote

    def open(self) -> "_ScaledReader":
        return _ScaledReader(self)


class _ScaledReader:
    def __init__(self, source: ScaledSource) -> None:
        self._source, self._file = source, source.file.open()
        self._held: tuple[int, Floats] = (0, np.empty((0, 0), np.float32))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        source, width = self._source, self._source.dtype.size
        first, skipped = divmod(offset, width)
        if skipped or len(buffer) % width:
            whole = memoryview(bytearray(-(-(skipped + len(buffer)) // width) * width))
            self.read_into(offset - skipped, whole)
            buffer[:] = whole[skipped : skipped + len(buffer)]
            return
        # One request fills the end of the buffer, and the results never catch up with it.
        results = np.frombuffer(buffer, source.dtype.to_numpy())
        codes = buffer[len(buffer) - len(results) :]
        self._file.read_into(source.offset + first, codes)
        with np.errstate(all="ignore"):
            self._scale(first, np.frombuffer(codes, np.uint8), results)

    def _scale(self, first: int, codes: NDArray[np.uint8], results: NDArray[Any]) -> None:
        table, done = _widened(self._source.stored), 0
        for rows, factors in self._tiles(first, first + len(codes)):
            span = slice(done, done + rows * factors.shape[1])
            values = table.take(codes[span], mode="clip").reshape(rows, -1)
            values *= factors
            results[span], done = values.ravel(), span.stop

    def _tiles(self, at: int, stop: int) -> Iterator[tuple[int, Floats]]:
        """Cut a range into whole rows or parts of one. Yield the rows' number and their scales."""
        source, (height, width) = self._source, self._source.scales.block
        known, factors = None, self._held[1]
        while at < stop:
            row, column = divmod(at, source.pitch)
            columns = min(source.pitch - column, stop - at, _TILE)
            rows = min(stop - at, _TILE) // columns if columns == source.pitch else 1
            row, column = row + source.corner[0], column + source.corner[1]
            if height > 1:
                rows = min(rows, height - row % height)
            wanted = (row // height, rows if height == 1 else 1, column, columns)
            if wanted != known:
                blocks = np.arange(column, column + columns) // width
                # Bytes between the rows of a piece lie past the last block, and are never used.
                known, factors = wanted, self._rows(*wanted[:2]).take(blocks, axis=1, mode="clip")
            yield rows, factors
            at += rows * columns

    def _rows(self, first: int, count: int) -> Floats:
        start, held = self._held
        if not start <= first <= start + len(held) - count:
            total, columns = self._source.scales.tensor.shape
            most = max(count, _SCALES_HELD // columns)
            start = max(0, min(first, total - most))
            held = self._source.scales.read(start, min(start + most, total))
            self._held = (start, held)
        return held[first - start : first - start + count]

    def close(self) -> None:
        self._file.close()


@cache
def _widened(dtype: DType) -> Floats:
    return np.arange(256, dtype=np.uint8).view(dtype.to_numpy()).astype(np.float32)
