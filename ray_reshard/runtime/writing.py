"""Checksumming the blocks that a task has filled, and writing them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash

from ray_reshard.core.arrays import Ints
from ray_reshard.planner.segments import file_of, offset_of, overlaps
from ray_reshard.planner.steps import Steps
from ray_reshard.runtime.requests import Handles
from ray_reshard.storage.store import PartWriter


class Block(NamedTuple):
    """`at` is its place in a buffer. `hashed` has a stretch and its range in the buffer, each."""

    file: int
    part: int
    offset: int
    at: int
    length: int
    hashed: list[list[int]]


def blocks_by_step(steps: Steps, stretches: Ints) -> Iterator[list[Block]]:
    blocks, (starts, stops) = steps.blocks, stretches
    stretch, block = overlaps(starts, stops, blocks.start, blocks.stop)
    shift = (steps.block_at - blocks.start)[block]
    low = np.maximum(starts[stretch], blocks.start[block]) + shift
    high = np.minimum(stops[stretch], blocks.stop[block]) + shift
    hashed = np.stack([stretch, low, high], axis=1).tolist()
    edges = np.searchsorted(block, np.arange(len(blocks) + 1)).tolist()
    columns = (file_of(blocks.start), blocks.number, offset_of(blocks.start), steps.block_at)
    rows = list(
        map(
            Block,
            *(column.tolist() for column in (*columns, blocks.stop - blocks.start)),
            (hashed[first:stop] for first, stop in pairwise(edges)),
        )
    )
    for first, stop in pairwise([0, *np.flatnonzero(np.diff(steps.block_step)) + 1, len(rows)]):
        yield rows[first:stop]


class Output:
    """The blocks of one part must come in order."""

    def __init__(self, writers: Handles[PartWriter], *, checksums: bool) -> None:
        self._writers, self._checksums = writers, checksums
        self._hashes: defaultdict[int, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
        self.receipts: dict[tuple[int, int], str] = {}

    def write(self, buffer: memoryview, block: Block) -> None:
        file, part, offset, at, length, hashed = block
        for stretch, low, high in hashed if self._checksums else ():
            self._hashes[stretch].update(buffer[low:high])
        self.receipts[file, part] = self._writers[file].write(
            part, offset, buffer[at : at + length]
        )

    def checksums(self) -> list[int]:
        return [self._hashes[number].intdigest() for number in range(len(self._hashes))]


class Backlog:
    """Blocks whose file another thread is writing, which wait while the next steps are filled.

    Writers of one local file take turns, and the kernel spins while it waits.
    """

    def __init__(
        self, buffers: list[memoryview], busy: set[int], write: Callable[[memoryview, Block], None]
    ) -> None:
        self._buffers, self._busy, self._write = buffers, busy, write
        self._waiting: list[tuple[int, Block]] = []
        self._current = 0

    @property
    def buffer(self) -> memoryview:
        """The one to fill next."""
        return self._buffers[self._current]

    def add(self, blocks: list[Block]) -> None:
        self._waiting += [(self._current, block) for block in blocks]
        self._write_to_free_files()
        while len(held := {place for place, _ in self._waiting}) == len(self._buffers):
            self._write_oldest()
        # The first is the likeliest to be in the processor's cache.
        self._current = min(set(range(len(self._buffers))) - held)

    def finish(self) -> None:
        while self._waiting:
            self._write_oldest()

    def _write_oldest(self) -> None:
        self._write_one(*self._waiting.pop(0))
        self._write_to_free_files()

    def _write_to_free_files(self) -> None:
        """A file that is passed over stays so, or its blocks would be hashed out of order."""
        waiting, self._waiting, passed = self._waiting, [], set[int]()
        for place, block in waiting:
            if block.file in passed or block.file in self._busy:
                passed.add(block.file)
                self._waiting.append((place, block))
            else:
                self._write_one(place, block)
        if 0 < len(self._waiting) < len(waiting):
            self._write_to_free_files()

    def _write_one(self, place: int, block: Block) -> None:
        self._busy.add(block.file)
        self._write(self._buffers[place], block)
        self._busy.discard(block.file)
