"""Finding what differs between two rows of elements, and applying it again.

Elements are unsigned integers that hold the bits of any dtype, and differences wrap around. So
every bit comes back, also of a NaN or a signed zero. docs/stored-formats.md describes the layouts.
"""

from typing import Any

import numpy as np

from ray_reshard.core.arrays import BITS, Array, Ints
from ray_reshard.core.units import KIB
from ray_reshard.kernels.loops import (
    Loop,
    Matrix,
    Scalar,
    advanced,
    compiled,
    inlined,
    require_shapes,
    row,
    viewed,
)

_HEADER = 12
"""A list of changes begins with three counts of 32 bits: of gaps, codes and wide values."""
_SKIP = 255
"""This gap passes over so many elements, and changes none."""
_WIDE = 15
"""This code says that the difference is the next of the wide values."""
# The words of 8 bytes that are compared before those that differ are looked into.
_STRIP = 1024
_STRETCH = 32 * KIB

u64: Any = np.uint64


def most_bytes_of_changes(count: Ints, width: Ints) -> Ints:
    """Return the longest that the list of changes to so many elements can be."""
    return _HEADER + count + (count + 1) // 2 + count * width


@inlined
def _zigzag(difference: Scalar, bits: int) -> Scalar:
    """Number the differences 0, -1, 1, -2 and so on, so that small ones have small numbers."""
    return (u64(difference) << u64(1)) ^ (u64(0) - (u64(difference) >> u64(bits - 1)))


@inlined
def _from_zigzag(number: Scalar) -> Scalar:
    return (u64(number) >> u64(1)) ^ (u64(0) - (u64(number) & u64(1)))


def changed_places(new: Array, old: Array) -> Array:
    """Return where two rows of fewer than 2**32 elements differ."""
    require_shapes(new.shape, old)
    places, words = np.empty(len(new) + 1, np.uint32), np.empty(_STRIP + 1, np.uint32)
    return places[: int(_find(new.itemsize)(new[None], old[None], words[None], places[None]))]


@compiled
def _find(width: int) -> Loop:
    """A branch for each change would be mispredicted, so places are counted in without one."""
    lanes = 8 // width

    def loop(new: Matrix, old: Matrix, strip: Matrix, out: Matrix) -> Scalar:
        a, b, words, places = row(new, 0), row(old, 0), row(strip, 0), row(out, 0)
        count, whole_words = 0, new.columns // lanes
        for first in range(0, whole_words, _STRIP):
            x, y = advanced(viewed(a, np.uint64), first), advanced(viewed(b, np.uint64), first)
            found = 0
            for i in range(min(_STRIP, whole_words - first)):
                words[found] = i
                found += x[i] != y[i]
            for k in range(found):
                start = (first + words[k]) * lanes
                for lane in range(lanes):
                    places[count] = start + lane
                    count += a[start + lane] != b[start + lane]
        for i in range(whole_words * lanes, new.columns):
            places[count] = i
            count += a[i] != b[i]
        return count

    return loop


def list_changes(new: Array, old: Array, places: Array) -> list[Array]:
    """Return the bytes that turn `old` into `new`, in sections that are best compressed apart.

    `places` are those that `changed_places` returned for the two.
    """
    count, width = len(places), new.itemsize
    gaps = np.empty(_HEADER + count + len(new) // _SKIP, np.uint8)
    codes, wide = np.zeros((count + 1) // 2, np.uint8), np.empty((width, count), np.uint8)
    _list(width)(new[None], old[None], places[None], gaps[None], codes[None], wide)
    gap_count, _, wide_count = gaps[:_HEADER].view("<u4").tolist()
    return [gaps[: _HEADER + gap_count], codes, *wide[:, :wide_count]]


@compiled
def _list(width: int) -> Loop:
    element = BITS[width].type

    def loop(
        new: Matrix, old: Matrix, changed: Matrix, head: Matrix, nibbles: Matrix, wide: Matrix
    ) -> Scalar:
        a, b, places, codes = row(new, 0), row(old, 0), row(changed, 0), row(nibbles, 0)
        counts, gaps = viewed(row(head, 0), np.uint32), advanced(row(head, 0), _HEADER)
        gap_count = wide_count = position = 0
        for k in range(changed.columns):
            place: Scalar = np.int64(places[k])
            while place - position >= _SKIP:
                gaps[gap_count] = _SKIP
                gap_count, position = gap_count + 1, position + _SKIP
            gaps[gap_count] = place - position
            gap_count, position = gap_count + 1, place + 1
            number = element(_zigzag(element(a[place] - b[place]), 8 * width))
            code = np.int64(min(u64(number) - u64(1), u64(_WIDE)))
            codes[k >> 1] |= code << 4 * (k & 1)
            if code == _WIDE:
                for plane in range(width):
                    row(wide, plane)[wide_count] = u64(number) >> u64(8 * plane)
                wide_count += 1
        counts[0], counts[1], counts[2] = gap_count, changed.columns, wide_count
        return 0

    return loop


def apply_changes(elements: Array, lists: Array, count: int) -> bool:
    """Apply so many lists of changes that lie end to end, and return whether all were sound.

    They are untrusted: nothing is read or written outside the two arrays, whatever they hold.
    """
    cursors = np.zeros((count, 5), np.int64)
    return _apply(elements.itemsize)(elements[None], lists[None], cursors) == 0


@compiled
def _apply(width: int) -> Loop:
    """All lists are applied to one stretch before the next, while that is in the processor's cache.

    A cursor has where its list begins, the next element, and the gaps, codes and wide values used.
    """

    def loop(elements: Matrix, lists: Matrix, cursors: Matrix) -> Scalar:
        out, start = row(elements, 0), 0
        for n in range(cursors.rows):
            if start + _HEADER > lists.columns:
                return 1
            row(cursors, n)[0], head = start, advanced(row(lists, 0), start)
            start += _HEADER + _count_at(head, 0) + (_count_at(head, 4) + 1) // 2
            start += _count_at(head, 8) * width
        if start != lists.columns:
            return 1
        for first in range(0, elements.columns, _STRETCH // width):
            stop = min(first + _STRETCH // width, elements.columns)
            for n in range(cursors.rows):
                cursor = row(cursors, n)
                head = advanced(row(lists, 0), cursor[0])
                gap_count, count = _count_at(head, 0), _count_at(head, 4)
                wide_count, gaps = _count_at(head, 8), advanced(head, _HEADER)
                codes = advanced(gaps, gap_count)
                wide = advanced(codes, (count + 1) // 2)
                position, i, k, w = cursor[1], cursor[2], cursor[3], cursor[4]
                while i < gap_count and position + gaps[i] < stop:
                    if k >= count:
                        return 1
                    # A gap that only skips adds zero, since a branch would be mispredicted.
                    position, changes = position + gaps[i], 1 - ((gaps[i] + 1) >> 8)
                    number = u64((((codes[k >> 1] >> 4 * (k & 1)) & 15) + 1) * changes)
                    if number == _WIDE + 1:
                        if w >= wide_count:
                            return 1
                        number = u64(0)
                        for plane in range(width):
                            number |= u64(wide[plane * wide_count + w]) << u64(8 * plane)
                        w += 1
                    out[position] += _from_zigzag(number)
                    position, i, k = position + changes, i + 1, k + changes
                if stop == elements.columns and i < gap_count:
                    return 1
                cursor[1], cursor[2], cursor[3], cursor[4] = position, i, k, w
        return 0

    return loop


@inlined
def _count_at(head: Any, at: int) -> Scalar:
    """Lists have any length, so their counts are not aligned."""
    low = np.int64(head[at]) | np.int64(head[at + 1]) << 8
    return low | np.int64(head[at + 2]) << 16 | np.int64(head[at + 3]) << 24


def to_planes(new: Array, old: Array | None = None) -> Array:
    """Return a row for each byte of the elements, or of their differences from `old`."""
    planes = np.empty((new.itemsize, len(new)), np.uint8)
    if old is not None:
        require_shapes(new.shape, old)
    _split(new.itemsize, old is not None)(new[None], (new if old is None else old)[None], planes)
    return planes


@compiled
def _split(width: int, subtracts: bool) -> Loop:
    element = BITS[width].type

    def loop(new: Matrix, old: Matrix, planes: Matrix) -> Scalar:
        a, b = row(new, 0), row(old, 0)
        for i in range(new.columns):
            number = element(_zigzag(element(a[i] - b[i]), 8 * width)) if subtracts else a[i]
            for plane in range(width):
                row(planes, plane)[i] = u64(number) >> u64(8 * plane)
        return 0

    return loop


def from_planes(elements: Array, planes: Array, *, adds: bool) -> None:
    """Undo `to_planes`. With `adds`, the planes are differences from what `elements` holds."""
    require_shapes((elements.itemsize, len(elements)), planes)
    _join(elements.itemsize, adds)(elements[None], planes)


@compiled
def _join(width: int, adds: bool) -> Loop:
    element = BITS[width].type

    def loop(elements: Matrix, planes: Matrix) -> Scalar:
        out = row(elements, 0)
        for i in range(elements.columns):
            number = element(0)
            for plane in range(width):
                number = element(u64(number) | u64(row(planes, plane)[i]) << u64(8 * plane))
            out[i] = element(out[i] + element(_from_zigzag(number))) if adds else number
        return 0

    return loop
