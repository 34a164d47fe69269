"""Evaluating the tiles that the planner has scheduled."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Protocol

import numpy as np

from ray_reshard.core import stopping
from ray_reshard.core.arrays import BITS, Array, Shape, Tile
from ray_reshard.core.computed import (
    Computation,
    Reducer,
    UnfitValuesError,
    shape_over,
    sources_of,
    too_large_for,
)
from ray_reshard.core.dtypes import DTYPES
from ray_reshard.core.errors import DamagedCheckpointError
from ray_reshard.core.units import MIB
from ray_reshard.planner.copies import Copy
from ray_reshard.planner.fills import KEPT, Fill, Visits
from ray_reshard.planner.tasks import Task

Errors = dict[str, tuple[float, float]]
"""By tensor: the sums of the squares of a lossy kernel's errors, and of the exact values."""


def add_errors(total: Errors, more: Errors) -> None:
    for name, (error, norm) in more.items():
        before = total.get(name, (0.0, 0.0))
        total[name] = (before[0] + error, before[1] + norm)


def relative_errors(errors: Errors) -> dict[str, float]:
    ratios = {
        name: float(f"{(error / norm) ** 0.5:.3g}") if norm else 0.0
        for name, (error, norm) in errors.items()
    }
    return dict(sorted(ratios.items(), key=lambda item: (-item[1], item[0])))


@dataclass(slots=True)
class Results:
    """What a task's kernels report beside their outputs. `totals` are by the place of a source."""

    errors: Errors = field(default_factory=dict)
    totals: dict[int, Array] = field(default_factory=dict)


class InputOverflowError(Exception):
    """The cast of an input overflowed, in a copy to this offset of the inner buffer."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


class Destination(Protocol):
    """The buffer that tiles are computed for."""

    def put(self, copy: Copy, bits: Array, buffer: memoryview) -> None:
        """Copy bits into it."""

    def check(self, copy: Copy, bits: Array) -> None:
        """Look at bits that a kernel has written there itself."""

    def inner(self, fill: Fill) -> Callable[[int, memoryview], None]:
        """Return what fills another buffer with the inputs of a batch."""


@cache
def _reuse_freed_arrays() -> None:
    """glibc gives a tile's arrays back to the system, at a page fault for each 4 KiB next time.

    It keeps arrays that are smaller than the largest it has seen freed.
    """
    np.empty(30 * MIB, dtype=np.uint8)


class Tiles:
    """Makes the visits of one fill, step by step."""

    def __init__(
        self, planned: Iterator[Visits], task: Task, destination: Destination, results: Results
    ) -> None:
        self._planned, self._task = planned, task
        self._destination, self._results = destination, results
        _reuse_freed_arrays()
        self._inputs = memoryview(b"")
        self._kept: dict[int, dict[int, Array]] = {}
        self._steps: list[int] = []
        self._next = 0

    def fill(self, step: int, buffer: memoryview) -> None:
        """Steps must come in their order."""
        while self._has_next() and self._steps[self._next] == step:
            stopping.check()
            self._visit(self._next, buffer)
            self._next += 1

    def _has_next(self) -> bool:
        if self._next < len(self._steps):
            return True
        if (visits := next(self._planned, None)) is None:
            return False
        self._visits, self._steps, self._next = visits, visits.step.tolist(), 0
        self._gather, self._batch = self._destination.inner(visits.inner), KEPT
        if len(self._inputs) < visits.inner_size:
            self._inputs = memoryview(b"")  # Freed before the larger one is made.
            self._inputs = np.empty(visits.inner_size, dtype=np.uint8).data
        return True

    def _visit(self, visit: int, buffer: memoryview) -> None:
        visits, uses = self._visits, self._visits.uses
        some, tile = slice(*visits.first[visit : visit + 2].tolist()), visits.tile.item(visit)
        copies = list(map(Copy._make, uses.copies.table[:, some].T.tolist()))
        computation = self._task.sources[source := copies[0].source]
        assert isinstance(computation, Computation)
        if isinstance(computation.kernel, Reducer):
            if source not in self._results.totals:
                self._results.totals[source] = computation.kernel.start()
            self._evaluate(visit, computation, [Tile.of(self._results.totals[source])], False)
            return
        outputs, keep = uses.output[some].tolist(), visits.keep[visit].tolist()
        firsts, steps = uses.first[some].tolist(), uses.step[some].tolist()
        in_place = False
        if (arrays := self._kept.pop(tile, None)) is None:
            out = self._empty_outputs(visit, computation)
            # The first output is nearly all of the bytes. It goes straight to its place, if that
            # is one box of the buffer.
            if outputs[0] == 0 and outputs.count(0) == 1 and not keep[0]:
                in_place = _is_all_of(copies[0], steps[0], out[0])
            if in_place:
                copy = copies[0]
                strides = (copy.write_row, out[0].dtype.size)
                bits = np.ndarray(copy[:2], out[0].bits.dtype, buffer, copy.write_at, strides)
                out[0] = Tile(bits, out[0].dtype)
            self._evaluate(visit, computation, out, 0 in outputs)
            arrays = {output: made.bits for output, made in enumerate(out)}
        corner = visits.start[visit].tolist()
        for copy, output, first, step in zip(copies, outputs, firsts, steps, strict=True):
            if in_place and output == 0:
                self._destination.check(copy, arrays[0])
                continue
            down, across = computation.outputs[output].per
            top, left = first[0] - corner[0] // (down or 1), first[1] - corner[1] // (across or 1)
            rows = slice(top, top + (copy.rows - 1) * step[0] + 1, step[0] or 1)
            columns = slice(left, left + (copy.columns - 1) * step[1] + 1, step[1] or 1)
            bits = arrays[output][rows, columns]
            if bits.shape != (copy.rows, copy.columns):
                bits = np.broadcast_to(bits, (copy.rows, copy.columns))
            self._destination.put(copy, bits, buffer)
        if any(keep):
            self._kept[tile] = {output: bits for output, bits in arrays.items() if keep[output]}

    def _box(self, visit: int) -> tuple[Shape, Shape]:
        """Return its origin and its shape."""
        top, left = self._visits.start[visit].tolist()
        bottom, right = self._visits.stop[visit].tolist()
        return (top, left), (bottom - top, right - left)

    def _empty_outputs(self, visit: int, computation: Computation) -> list[Tile]:
        shape, (first, *others) = self._box(visit)[1], computation.outputs
        outputs = [(DTYPES[self._visits.dtype.item(visit)], first.per), *others]
        return [Tile.empty(shape_over(shape, per), dtype) for dtype, per in outputs]

    def _evaluate(
        self, visit: int, computation: Computation, out: list[Tile], counts_loss: bool
    ) -> None:
        if (batch := self._visits.batch.item(visit)) != self._batch:
            try:
                self._gather(batch, self._inputs)
            except InputOverflowError as error:
                raise self._overflow_in(batch, error.offset) from None
            self._batch = batch
        places = zip(self._visits.inputs[visit].tolist(), computation.inputs, strict=False)
        inputs = [
            Tile(np.ndarray(shape, BITS[tensor.dtype.size], self._inputs, at), tensor.dtype)
            for (at, *shape), (tensor, _) in places
        ]
        try:
            with np.errstate(all="ignore"):
                loss = computation.evaluate(*self._box(visit), inputs, out)
        except UnfitValuesError as error:
            raise self._refusal(computation, error.place or 0, str(error)) from None
        if counts_loss and loss:
            add_errors(self._results.errors, {computation.name: loss})

    def _overflow_in(self, batch: int, offset: int) -> DamagedCheckpointError:
        visits = self._visits
        at, rows, _ = np.moveaxis(visits.inputs, 2, 0)
        is_before = (visits.batch == batch)[:, None] & (rows > 0) & (at <= offset)
        visit, place = np.unravel_index(np.argmax(np.where(is_before, at, -1)), at.shape)
        computation = self._task.sources[visits.uses.copies.source[visits.first[visit]]]
        assert isinstance(computation, Computation)
        text = too_large_for(computation.inputs[place].tensor.dtype)
        return self._refusal(computation, int(place), text)

    def _refusal(self, computation: Computation, place: int, text: str) -> DamagedCheckpointError:
        """It names the first file of the input that is at fault."""
        numbers = sources_of([computation.inputs[place].tensor])[:1]
        places = np.searchsorted(self._task.numbers, numbers).tolist()
        url = self._task.sources[places[0]].url if places else computation.url
        return DamagedCheckpointError(f"Tensor {computation.name!r} of {url} {text}")


def _is_all_of(copy: Copy, step: list[int], made: Tile) -> bool:
    """Whether a copy takes every element of an output, as it is, into rows without gaps."""
    has_rows = copy.columns == 1 or (copy.write_column == made.dtype.size and step[1] == 1)
    is_whole = copy[:2] == made.shape and (copy.rows == 1 or step[0] == 1)
    return has_rows and is_whole and copy.dtype == copy.stored
