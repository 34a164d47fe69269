"""The checks that read a source's data, for a caller who reads that source a part at a time.

A conversion makes all of them before it writes. Here a read first makes those that concern it,
so that a slice stays cheap, and whoever reads everything has made them all.
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ray_reshard.core import remap
from ray_reshard.core.arrays import Ints, Mask, distinct, ints
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.computed import ORIGIN, Computation, sources_of, with_inputs
from ray_reshard.core.shard import Shard
from ray_reshard.core.sources import ZEROS, Source
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.units import KIB, MIB
from ray_reshard.planner.segments import address
from ray_reshard.runtime.compare import check_comparisons
from ray_reshard.runtime.resources import Resources
from ray_reshard.runtime.source_checksums import LEAST_LOCAL_BYTES, check_receipts

# A comparison of so few bytes is made by the first read, whatever it is about.
_SMALL_COMPARISON = 64 * KIB
# A receipt is sampled anew whenever the reads have come to so many times more bytes.
_FIRST_SAMPLE, _GROWTH = MIB, 4

_Boxes = dict[Comparison, tuple[Box, ...]]


class ReadChecks:
    """Keeps track of the checks that a source has passed. Threads may share it.

    `held` is the size of all that the caller can read, as one of so many `ranks`.
    """

    def __init__(self, checkpoint: Checkpoint, roots: list[str], held: int, ranks: int) -> None:
        self._checkpoint, self._roots, self._held, self._ranks = checkpoint, roots, held, ranks
        self._lock = threading.Lock()
        self._small = [each for each in checkpoint.comparisons if _size(each) <= _SMALL_COMPARISON]
        self._large = {
            each: _stored_ranges([each.first, each.second], checkpoint.sources)
            for each in checkpoint.comparisons
            if _size(each) > _SMALL_COMPARISON
        }
        self._partly_compared: set[Comparison] = set()
        self._asked = 0
        self._next_sample: float = 0 if held <= LEAST_LOCAL_BYTES else _FIRST_SAMPLE

    def before_some(self, shards: Sequence[Shard], nbytes: int, resources: Resources) -> None:
        """Make the small checks, and those that concern shards of which `nbytes` will be read."""
        with self._lock:
            self._asked += nbytes
            if self._asked < self._held:
                whole, parts = self._concerning(shards)
                self._compare([*self._small, *whole], parts, resources)
                if self._asked >= self._next_sample:
                    part = self._ranks * self._held / max(1, self._asked)
                    check_receipts(self._checkpoint, self._roots, resources, part, every_file=False)
                    self._next_sample = _GROWTH * self._asked
                return
        self.before_all(shards, resources)

    def before_all(self, shards: Sequence[Shard], resources: Resources, readers: int = 1) -> None:
        """Make every check, for the first of several `readers` that divide the tensors."""
        with self._lock:
            _, parts = self._concerning(shards)
            # What this reader takes only a part of, the others take and compare the rest of.
            divided = parts.keys() | (self._partly_compared if readers > 1 else ())
            whole = [each for each in self._large if each not in divided]
            self._compare([*self._small, *whole], parts, resources)
        self.sample_once(resources, readers, is_first=True)

    def sample_once(self, resources: Resources, readers: int, *, is_first: bool) -> None:
        """Sample the receipts once for several `readers`, in place of each as its reads grow."""
        with self._lock:
            if is_first and self._next_sample < math.inf:
                check_receipts(self._checkpoint, self._roots, resources, self._ranks * readers)
            self._next_sample = math.inf

    def before_share(self, shards: Sequence[Shard], resources: Resources) -> None:
        """Make the checks that the first of several readers leaves to the others."""
        with self._lock:
            self._compare([], self._concerning(shards)[1], resources)

    def _concerning(self, shards: Sequence[Shard]) -> tuple[list[Comparison], _Boxes]:
        """Return the large comparisons that read these shards: whole, or only in some boxes."""
        whole, parts = list[Comparison](), _Boxes()
        if not (self._large and shards):
            return whole, parts
        ranges = [_stored_ranges([shard.tensor], self._checkpoint.sources) for shard in shards]
        owner, read = np.repeat(np.arange(len(shards)), [*map(len, ranges)]), np.vstack(ranges)
        for comparison, compared in self._large.items():
            touched = [shards[place] for place in distinct(owner[_overlap(read, compared)])]
            if touched and all(_is_part_of(shard, comparison) for shard in touched):
                boxes = (region.box for shard in touched for region in shard.selection.regions)
                parts[comparison] = tuple(dict.fromkeys(boxes))
            elif touched:
                whole.append(comparison)
        return whole, parts

    def _compare(self, whole: list[Comparison], parts: _Boxes, resources: Resources) -> None:
        due = [*whole, *(replace(each, boxes=boxes) for each, boxes in parts.items() if boxes)]
        check_comparisons(replace(self._checkpoint, comparisons=due), resources)
        passed = set(whole)
        self._partly_compared |= parts.keys()
        self._small = [each for each in self._small if each not in passed]
        self._large = {each: at for each, at in self._large.items() if each not in passed}


def _size(comparison: Comparison) -> int:
    boxes, tensor = comparison.boxes, comparison.first
    return tensor.nbytes if boxes is None else sum(box.size for box in boxes) * tensor.dtype.size


def _is_part_of(shard: Shard, comparison: Comparison) -> bool:
    """Whether a shard holds only some boxes of one side, so that comparing those will do."""
    if not comparison.equal or comparison.boxes or shard.selection.size >= shard.tensor.size:
        return False

    def has(side: Tensor, box: Box) -> bool:
        if side.ndim != shard.tensor.ndim or np.greater(box.stop, side.shape).any():
            return False
        return np.array_equal(
            remap.crop(side, box).pieces.table, remap.crop(shard.tensor, box).pieces.table
        )

    boxes = [region.box for region in shard.selection.regions]
    sides = (comparison.first, comparison.second)
    return any(all(has(side, box) for box in boxes) for side in sides)


def _stored_ranges(tensors: Sequence[Tensor], sources: Sequence[Source]) -> Ints:
    """Return a row for each stored piece behind some tensors: its first and its last address."""
    made = (sources[number] for number in with_inputs(sources_of(tensors), sources))
    inputs = [each for source in made if isinstance(source, Computation) for each in source.inputs]
    ranges = [ints([]).reshape(0, 2)]
    for tensor in (*tensors, *(each.tensor for each in inputs)):
        pieces = tensor.pieces
        pieces = pieces.take((pieces.source != ZEROS) & (pieces.offset < ORIGIN))
        first = address(pieces.source, pieces.offset)
        reach = ((pieces.stop - pieces.start - 1) * pieces.strides).sum(axis=1)
        ranges.append(np.column_stack([first, first + reach]))
    return np.concatenate(ranges)


def _overlap(ranges: Ints, others: Ints) -> Mask:
    """Return which of `ranges` share an address with any of `others`."""
    firsts, lasts = others[others[:, 0].argsort()].T
    reach = np.maximum.accumulate(np.append(-1, lasts))
    found: Mask = reach[firsts.searchsorted(ranges[:, 1], side="right")] >= ranges[:, 0]
    return found
