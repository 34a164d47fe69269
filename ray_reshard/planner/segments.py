"""The segments of all target files, as columns in one address space."""

import json
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import xxhash

from ray_reshard.core import limits
from ray_reshard.core.arrays import Ints, expand, ints
from ray_reshard.core.packed import Packed
from ray_reshard.core.shard import FileImage, Selection, Shard
from ray_reshard.core.sources import Source
from ray_reshard.core.tensor import Tensor

N = TypeVar("N", int, Ints)

LITERAL = -1
_OFFSET_BITS = limits.MAX_FILE_BYTES.bit_length() - 1


def address(file: N, offset: N | int) -> N:
    """Return a number for a byte of a numbered file, by which bytes sort file by file."""
    return (file << _OFFSET_BITS) + offset


def file_of(address: N) -> N:
    return address >> _OFFSET_BITS


def offset_of(address: N) -> N:
    return address & ((1 << _OFFSET_BITS) - 1)


def overlaps(starts: Ints, stops: Ints, range_starts: Ints, range_stops: Ints) -> tuple[Ints, Ints]:
    """Pair each range with the ascending, disjoint intervals that it meets: return both indices."""
    first = np.searchsorted(stops, range_starts, side="right")
    which, nth = expand(np.searchsorted(starts, range_stops) - first)
    return first[which] + nth, which


class Segments:
    """One row per segment that is not empty. `tensor` and `selection` index the distinct ones."""

    def __init__(self, images: Sequence[FileImage]) -> None:
        limits.require_at_most(len(images), limits.MAX_FILES, "files", "The target")
        tensors: dict[Tensor, int] = {}
        selections: dict[Selection, int] = {}
        self.items = [item for image in images for item in image.segments]
        rows = []
        for item in self.items:
            if isinstance(item, Shard):
                tensor, selection = item.tensor, item.selection
                rows.append(selection.size * tensor.dtype.size)
                rows.append(tensors.setdefault(tensor, len(tensors)))
                rows.append(selections.setdefault(selection, len(selections)))
            else:
                rows += (len(item), LITERAL, LITERAL)
        size, tensor_column, selection_column = ints(rows).reshape(-1, 3).T
        counts = ints([len(image.segments) for image in images])
        file = np.repeat(np.arange(len(images)), counts)
        position = np.concatenate([[0], np.cumsum(size)])
        file_starts = position[np.concatenate([[0], np.cumsum(counts)])]
        self.names = [image.name for image in images]
        self.file_sizes = np.diff(file_starts)
        for name, file_size in zip(self.names, self.file_sizes.tolist(), strict=True):
            limits.require_at_most(file_size, limits.MAX_FILE_BYTES - 1, "bytes", name)
        self.item = np.flatnonzero(size)
        self.start = address(file, position[:-1] - file_starts[file])[self.item]
        self.stop = self.start + size[self.item]
        self.tensor, self.selection = tensor_column[self.item], selection_column[self.item]
        self.tensors, self.selections = list(tensors), list(selections)

    def names_at(self, addresses: Ints) -> list[str | None]:
        """Return the name of the shard at each address, or None in a file's own structure."""
        rows = self.item[np.searchsorted(self.stop, addresses, side="right")]
        items = map(self.items.__getitem__, rows.tolist())
        return [item.name if isinstance(item, Shard) else None for item in items]

    def fingerprint(self, sources: Sequence[Source]) -> str:
        """Hash all that decides the bytes of the target, and no name of a class or a field."""
        read = [[s.url, s.size, s.version] for s in sources if not isinstance(s, Packed)]
        digest = xxhash.xxh3_128(json.dumps([self.names, read]).encode())
        for column in (self.start, self.stop, self.tensor, self.selection):
            digest.update(column.tobytes())
        for tensor in self.tensors:
            digest.update(f"{tensor.dtype.name}{tensor.shape}{len(tensor.pieces)}".encode())
            digest.update(tensor.pieces.table.tobytes())
        numbers: list[int] = []
        for selection in self.selections:
            numbers += (len(selection.shape), len(selection.regions), *selection.shape)
            for region in selection.regions:
                numbers += (*region.box.start, *region.box.stop, *region.local_start)
        digest.update(ints(numbers).tobytes())
        for row in self.item[self.tensor == LITERAL].tolist():
            literal = self.items[row]
            assert isinstance(literal, bytes)
            digest.update(literal)
        return digest.hexdigest()
