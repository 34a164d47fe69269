"""Loading a pickle of millions of like records, with runs of them as columns.

The interpreter still reads whatever is not such a run, and all of a pickle that uses a run in
any other way than to fill a list or a dict.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ray_reshard.containers.pickles.objects import Instance, MalformedError
from ray_reshard.containers.pickles.reader import Machine
from ray_reshard.containers.pickles.records import Records
from ray_reshard.core import limits
from ray_reshard.core.arrays import Ints, ints
from ray_reshard.core.errors import DamagedCheckpointError, IncompleteCheckpointError
from ray_reshard.storage.store import StoredFile

_FRAME, _HEADER = 0x95, 9

Form = tuple[Instance, ...]
"""An item of a list, or a key and a value of a dict."""

_WINDOW = 2 << 20
_MIN_RUN = 4
_SHORT_MEMO = 256  # The interpreter fetches these entries by itself, so none may be skipped.
_OPENING = re.compile(rb"(?:h(.)|j(....))\)\x81", re.DOTALL)  # Fetch a class, and make one.


class Unframing(Machine):
    """Takes the headers of frames out of a pickle as it is read.

    One comes every 64 KiB, nearly always in the middle of a record, and would end a run of them.
    `_base` is right for what follows the last header that was taken out of the window.
    """

    _next_frame = -1

    def _rare(self, code: int, at: int) -> int:
        if code == _FRAME:
            self._next_frame = self._base + at - 1 + self._frame_size(at - 1)
        return super()._rare(code, at)

    def _slide(self, at: int) -> None:
        super()._slide(at)
        buffer, safe, parts, start = memoryview(self._buffer), self._safe(), [], 0
        header = self._next_frame - self._base
        while 0 <= header <= safe - _HEADER and buffer[header] == _FRAME:
            if (size := self._frame_size(header)) > self._size:
                break
            parts.append(buffer[start:header])
            start, header = header + _HEADER, header + size
        self._next_frame = self._base + header
        self._base += _HEADER * len(parts)
        self._buffer = b"".join([*parts, buffer[start:]])

    def _frame_size(self, header: int) -> int:
        return _HEADER + int.from_bytes(self._buffer[header + 1 : header + _HEADER], "little")


@dataclass(frozen=True, slots=True, eq=False)
class RecordRun:
    """Stands for consecutive items of a list. In a dict it is both their key and their value."""

    form: Form
    columns: list[Ints]

    def __len__(self) -> int:
        return len(self.columns[0])


class Texts(dict[str, int]):
    """Numbers strings in the order in which they are first looked up."""

    def __missing__(self, text: str) -> int:
        self[text] = number = len(self)
        return number


class _Memo(dict[bytes, int]):
    """A cache that is twice as quick as functools.cache, which makes a tuple of each key."""

    def __init__(self, function: Callable[[bytes], int]) -> None:
        self._function = function

    def __missing__(self, key: bytes) -> int:
        self[key] = value = self._function(key)
        return value


def load_skimming(file: StoredFile, forms: Sequence[Form], texts: Texts) -> Any:
    """Return the value of a pickle, in which a Run may replace records of these forms."""
    limits.require_at_most(file.size, limits.MAX_METADATA_BYTES, "bytes", file.url)
    try:
        return _Skimmer(file, forms, texts).load()
    except IncompleteCheckpointError:
        raise
    except DamagedCheckpointError:
        pass
    return Machine(file.read, file.size, file.url, _WINDOW).load()


class _Window:
    """The records of one form that match in a buffer."""

    def __init__(self, records: Records) -> None:
        rows = np.flatnonzero(records.matched)
        self.starts, self.stops = records.starts[rows], records.stops[rows]
        self.columns = [column[rows] for column in records.columns]
        self.entries = np.concatenate([[0], np.cumsum(records.memoized[rows])])
        """How many entries of the memo the records before each one make."""
        self.text_entries = {
            hole: self.entries[:-1] + before[rows] for hole, before in records.text_entries.items()
        }
        self._breaks = [*(np.flatnonzero(self.stops[:-1] != self.starts[1:]) + 1), len(rows)]

    def rows_from(self, at: int) -> slice:
        """Return the records that follow each other from a position."""
        first = int(self.starts.searchsorted(at))
        if first == len(self.starts) or self.starts[first] != at:
            return slice(0, 0)
        return slice(first, self._breaks[bisect_right(self._breaks, first)])


class _Gap(NamedTuple):
    """The entries of the memo that a run makes. Only its strings are kept."""

    stop: int
    skipped: int
    """By this run and all before it."""
    strings: list[tuple[Ints, Ints]]
    """Entries, in order, and the number of the string in each."""


class _Skimmer(Unframing):
    def __init__(self, file: StoredFile, forms: Sequence[Form], texts: Texts) -> None:
        super().__init__(file.read, file.size, file.url, _WINDOW)
        self._forms, self._texts = forms, texts
        self._recall, self._after_build = self._entry, self._skim
        self._windows: dict[Form, _Window] = {}
        self._windows_base = 0
        self._gap_starts, self._gaps = [0], [_Gap(0, 0, [])]
        self._runs: list[tuple[RecordRun, Any]] = []
        self._spellings: dict[int, str] = {}
        self._number_of_bytes = _Memo(lambda data: self._number(data[:-1].decode())).__getitem__
        self._number_in_entry = cache(lambda index: self._number(self._entry(index)))

    def load(self) -> Any:
        try:
            return super().load()
        finally:
            vars(self).clear()  # Its cycles would keep every column until the next collection.

    def _run(self) -> Any:
        """Interpret the opcodes, and take runs of records at once.

        No opcode copies a value but through the memo, so a run that is in place is unused.
        """
        root = super()._run()
        holders = {id(holder): holder for _, holder in self._runs}
        placed = {
            (item, id(holder))
            for holder in holders.values()
            for item in holder
            if type(item) is RecordRun and (type(holder) is list or holder[item] is item)
        }
        if len(placed) != len(self._runs) or RecordRun in map(type, self._memo):
            raise MalformedError("it takes a run of records apart")
        return root

    def _skim(self, at: int) -> int:
        """Take the run that starts at a position, if there is one. Return where to go on."""
        opening = _OPENING.match(self._buffer, at)
        if not opening or not self._marks:
            return at
        entry = int.from_bytes(opening[1] or opening[2], "little")
        for form in self._forms:
            if not self._holds(entry, form[0].kind) or (holder := self._holder(form)) is None:
                continue
            window = self._window_of(form, opening[0])
            rows = window.rows_from(at)
            memoizes = window.entries[rows.stop] > window.entries[rows.start]
            if rows.stop - rows.start >= _MIN_RUN and not (
                memoizes and len(self._memo) < _SHORT_MEMO
            ):
                run = RecordRun(form, [column[rows] for column in window.columns])
                self._skip_entries(run, window, rows)
                self._runs.append((run, holder))
                self._stack += [run] * len(form)
                return int(window.stops[rows.stop - 1])
        return at

    def _holder(self, form: Form) -> Any:
        """Return the list or dict that is being filled, if a record of this form comes next."""
        holder, loose = self._stack[self._marks[-1] - 1], len(self._stack) - self._marks[-1]
        fits = type(holder) is (list if len(form) == 1 else dict) and loose % len(form) == 0
        return holder if fits and loose > 0 and type(self._stack[-1]) is Instance else None

    def _window_of(self, form: Form, opening: bytes) -> _Window:
        if self._windows_base != self._base:
            self._windows, self._windows_base = {}, self._base
        if form not in self._windows:
            records = Records(self._buffer, opening, form, self._holds, self._number_of_bytes)
            self._windows[form] = _Window(records)
        return self._windows[form]

    def _skip_entries(self, run: RecordRun, window: _Window, rows: slice) -> None:
        """Count the run's entries of the memo, and look up the strings that it fetches."""
        skipped = self._gaps[-1].skipped
        start = len(self._memo) + skipped
        before, after = window.entries[[rows.start, rows.stop]].tolist()
        gap = _Gap(start + after - before, skipped + after - before, [])
        self._gap_starts.append(start)
        self._gaps.append(gap)
        holes = [
            (entries[rows] + (start - before), run.columns[hole], run.columns[hole] >= 0)
            for hole, entries in window.text_entries.items()
        ]
        gap.strings.extend((entries[spelt], numbers[spelt]) for entries, numbers, spelt in holes)
        for entries, numbers, spelt in holes:
            fetched = ~numbers[~spelt]
            if (fetched >= entries[~spelt]).any():
                raise MalformedError("it uses a value that it has not made yet")
            changes = np.append(True, fetched[1:] != fetched[:-1])[: len(fetched)]
            found = ints(list(map(self._number_in_entry, fetched[changes].tolist())))
            numbers[~spelt] = found[changes.cumsum() - 1]

    def _entry(self, index: int) -> Any:
        gap = self._gaps[bisect_right(self._gap_starts, index) - 1]
        if index >= gap.stop:
            return self._memo[index - gap.skipped]
        for entries, numbers in gap.strings:
            row = entries.searchsorted(index)
            if row < len(entries) and entries[row] == index:
                return self._spellings[numbers[row]]
        raise MalformedError("it shares a part of a record")

    def _holds(self, index: int, value: Any) -> bool:
        with suppress(IndexError, MalformedError):
            return bool(self._entry(index) == value)
        return False

    def _number(self, text: Any) -> int:
        if type(text) is not str:
            raise MalformedError("a name is no string")
        self._spellings[self._texts[text]] = text
        return self._texts[text]

    def _put(self, index: int) -> None:
        """Add a value to the memo.

        Records were matched against the memo as it was, so it may only grow.
        """
        if index != len(self._memo) + self._gaps[-1].skipped:
            raise MalformedError("its memo is out of order")
        self._memo.append(self._stack[-1])
