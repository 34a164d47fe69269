"""Matching many pickled records of one form at once, an opcode of each at every step.

A form is the value of a record, with a Hole wherever records differ.
"""

from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np

from ray_reshard.containers.pickles.objects import Instance
from ray_reshard.core import limits
from ray_reshard.core.arrays import Ints, Mask

ABSENT = -1
_MARGIN = bytes(4096)  # Further than a cursor strays once its record has failed to match.
_MARK, _EMPTY_TUPLE, _TUPLE, _TUPLE1, _EMPTY_DICT, _SETITEMS, _NONE = b"()t\x85}uN"
_NEWOBJ, _REDUCE, _BUILD, _MEMOIZE, _BINGET, _LONG_BINGET, _SHORT_TEXT = b"\x81Rb\x94hj\x8c"


class Hole(Enum):
    """A place in a record where the values differ from one record to the next."""

    COUNT = "an integer that is not negative"
    COUNTS = "a tuple of those, as a row that is filled up with ABSENT"
    TEXT = "a string, as the number that it was given"


def _integer_spellings() -> Ints:
    """Tabulate, by an opcode and its next byte, an integer's offset, width and limit."""
    table = np.zeros((3, 256, 256), dtype=np.int64)
    for code, width, bits in ((0x4B, 1, 8), (0x4D, 2, 16), (0x4A, 4, 31)):
        table[:, :, code] = [[1], [width], [(1 << bits) - 1]]
    for width in range(1, 7):  # LONG1
        table[:, width, 0x8A] = 2, width, (1 << 8 * width - 1) - 1
    return table.reshape(3, -1)


_BEFORE, _WIDTH, _GREATEST = _integer_spellings()


class Records:
    """What would follow from each place in `buffer` at which `opening` comes after a BUILD.

    A row means something only where it is `matched`, and only to an interpreter that arrives at
    its start: the same bytes may lie inside a string.
    """

    def __init__(
        self,
        buffer: bytes,
        opening: bytes,
        form: tuple[Instance, ...],
        remembered: Callable[[int, Any], bool],
        number_of: Callable[[bytes], int],
    ) -> None:
        self._buffer, self._remembered, self._number_of = buffer + _MARGIN, remembered, number_of
        self._bytes = np.frombuffer(self._buffer, np.uint8)
        self._words: Ints = np.ndarray(len(self._buffer) - 7, "<i8", self._buffer, strides=(1,))
        self.starts = self._find(b"%c%b" % (_BUILD, opening)) + 1
        self.stops = self.starts.copy()
        self.matched: Mask = np.ones(len(self.starts), dtype=bool)
        self.memoized = np.zeros_like(self.starts)
        """How many entries each record adds to the memo."""
        self.columns: list[Ints] = []
        """One for each hole. A string from entry i of the memo is ~i."""
        self.text_entries: dict[int, Ints] = {}
        """By the column of a string: how many entries its record adds before it."""
        for part in form:
            self._match(part)

    def _find(self, wanted: bytes) -> Ints:
        """Return where records may begin. The last byte of an opening is the rarest."""
        found = np.flatnonzero(self._bytes[len(wanted) - 1 :] == wanted[-1])
        for place, byte in enumerate(wanted[:-1]):
            found = found[self._bytes[found + place] == byte]
        return found

    def _match(self, form: Any) -> None:
        if form is Hole.COUNT:
            self.columns.append(self._count())
            self.matched &= self.columns[-1] != ABSENT
        elif form is Hole.COUNTS:
            self.columns.append(self._counts())
        elif form is Hole.TEXT:
            self.columns.append(self._text())
        elif form is None:
            self._require(_NONE)
        elif type(form) is not Instance:
            self._constant(form)
        elif form.new:
            self._constant(form.kind)
            self._require(_EMPTY_TUPLE)
            self._make(_NEWOBJ)
            self._make(_EMPTY_DICT)
            self._require(_MARK)
            for key, value in form.state.items():
                self._constant(key)
                self._match(value)
            self._require(_SETITEMS)
            self._require(_BUILD)
        else:
            (argument,) = form.args
            self._constant(form.kind)
            self._match(argument)
            self._make(_TUPLE1)
            self._make(_REDUCE)

    def _accept(self, code: int) -> Mask:
        found: Mask = self._bytes.take(self.stops) == code
        self.stops += found
        return found

    def _require(self, code: int | Ints) -> None:
        self.matched &= self._bytes.take(self.stops) == code
        self.stops += 1

    def _make(self, code: int | Ints) -> None:
        self._require(code)
        self.memoized += self._accept(_MEMOIZE)

    def _fetch(self) -> Ints:
        """Return the entry of the memo that each record fetches here, or ABSENT."""
        words = self._words[self.stops]
        short, long = words & 0xFF == _BINGET, words & 0xFF == _LONG_BINGET
        self.stops += 2 * short + 5 * long
        return np.where(short | long, words >> 8 & np.where(short, 0xFF, 0xFFFFFFFF), ABSENT)

    def _constant(self, value: Any) -> None:
        """Match a value that all records have.

        Records share their classes and keys, so the first to fetch one speaks for all.
        """
        words = self._words[self.stops]
        codes = words.astype(np.uint8)
        self.matched &= (codes == _BINGET) | (codes == _LONG_BINGET)
        first = self.matched.argmax()
        size = 2 if codes[first] == _BINGET else 5
        words &= (1 << 8 * size) - 1
        self.matched &= (words == words[first]) & self._remembered(int(words[first]) >> 8, value)
        self.stops += size

    def _count(self) -> Ints:
        """Return the integer at each position, or ABSENT, and step over it."""
        words = self._words[self.stops]
        spelling = words & 0xFFFF
        before, width = _BEFORE.take(spelling), _WIDTH.take(spelling)
        values = words >> 8 * before & (1 << 8 * width) - 1
        self.matched &= values <= _GREATEST.take(spelling)
        self.stops += before + width
        return np.where(width > 0, values, ABSENT)

    def _counts(self) -> Ints:
        marked = self._accept(_MARK)
        lengths, columns = np.zeros_like(self.stops), []
        for _ in range(limits.MAX_DIMENSIONS):
            column = self._count()
            if not (present := (column != ABSENT) & self.matched).any():
                break
            lengths += present
            columns.append(column)
        self.matched &= marked | (lengths <= 3)
        self._make(np.where(marked, _TUPLE, np.where(lengths, _TUPLE1 - 1 + lengths, _EMPTY_TUPLE)))
        return np.array(columns, dtype=np.int64).reshape(len(columns), len(lengths)).T

    def _text(self) -> Ints:
        self.text_entries[len(self.columns)] = self.memoized.copy()
        entries = self._fetch()
        numbers = ~entries
        rows = np.flatnonzero((entries == ABSENT) & self.matched)
        at = self.stops[rows]
        ends = at + 2 + self._bytes[at + 1]
        sound = (self._bytes[at] == _SHORT_TEXT) & (self._bytes[ends] == _MEMOIZE)
        self.matched[rows] = sound
        rows, at, ends = rows[sound], at[sound], ends[sound]
        if len(rows):
            numbers[rows] = self._number_texts(at + 2, ends - at - 2)
        self.stops[rows] = ends + 1
        self.memoized[rows] += 1
        return numbers

    def _number_texts(self, starts: Ints, lengths: Ints) -> Ints:
        """Give a number to each distinct string.

        numpy drops the zeros at the end of a string, so each keeps the opcode that follows.
        """
        width = int(lengths.max()) + 1
        everywhere = np.ndarray(len(self._buffer) - width, f"S{width}", self._buffer, strides=(1,))
        texts = everywhere[starts]
        kept = np.tri(width, dtype=np.uint8).take(lengths, axis=0)
        texts.view(np.uint8).reshape(-1, width)[...] *= kept
        return np.fromiter(map(self._number_of, texts.tolist()), np.int64, len(starts))
