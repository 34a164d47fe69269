"""Pickles of plain values and stand-ins, with room left for the bytes of shards."""

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ray_reshard.containers.pickles.objects import PERSISTENT, Global, Instance
from ray_reshard.core.shard import Shard

_SHORT_TUPLES = (b")", b"\x85", b"\x86", b"\x87")
_ENCODE = Global("_codecs", "encode")
_SET = Global("builtins", "set")
_BATCH = 1000  # Entries of a dict. It keeps a reader's stack short.


@dataclass(frozen=True, slots=True, eq=False)
class Repeated:
    """Stands for many items of a list, or as a key for many entries of a dict.

    `make` turns a row into an item, or into a key and a value. It must use each cell once and in
    order, and not look at it. The rows come in blocks of columns. A column holds strings, integers
    or tuples of integers. One that is a tuple itself is encoded once for all blocks.
    """

    make: Callable[..., tuple[Any, ...]]
    blocks: Iterable[Sequence[Sequence[Any]]]


def dumps(value: Any) -> bytes:
    """Return a pickle of protocol 2, in the opcodes that torch's `weights_only` accepts."""
    emitter = _Emitter(protocol=2)
    emitter.add(value)
    emitter.out += b"."
    return bytes(emitter.out)


def segments(value: Any) -> list[bytes | Shard]:
    """Return a pickle of protocol 4, in which each Shard is a bytes object."""
    emitter = _Emitter(protocol=4)
    emitter.add(value)
    return [*emitter.done, bytes(emitter.out + b".")]


class _Emitter:
    """Writes one pickle.

    Only strings and globals enter the memo, so equal values give equal bytes.
    """

    def __init__(self, protocol: int) -> None:
        self.done: list[bytes | Shard] = []
        self.out = bytearray((0x80, protocol))
        self._protocol = protocol
        self._recall: dict[str | Global, bytes] = {}
        self._columns: dict[int, tuple[Sequence[Any], list[bytes]]] = {}

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind is int:
            self.out += _integer(value)
        elif kind is str or kind is Global:
            self.out += self._recall.get(value) or self._first_mention(value)
        elif kind is tuple:
            if len(value) < len(_SHORT_TUPLES):
                self._add_all(b"", value, _SHORT_TUPLES[len(value)])
            else:
                self._add_all(b"(", value, b"t")
        elif kind is Instance:
            self._add_instance(value)
        elif kind is dict:
            self.out += b"}"
            self._add_entries(value)
        elif kind is list:
            self._add_all(b"](", value, b"e")
        elif kind is Repeated:
            self._add_repeated(value, b"")
        elif value is ...:
            self.done.append(bytes(self.out))
            self.out.clear()
        elif value is None or kind is bool:
            self.out += b"N" if value is None else b"\x88" if value else b"\x89"
        elif kind is float:
            self.out += b"G" + struct.pack(">d", value)
        elif kind is set:
            self.add(Instance(_SET, (sorted(value, key=repr),)))
        elif kind is bytes and self._protocol == 2:
            self.add(Instance(_ENCODE, (value.decode("latin1"), "latin1")))
        elif kind is bytes:
            self.out += b"\x8e" + struct.pack("<Q", len(value)) + value
        elif kind is Shard and self._protocol > 2:
            self.done += (bytes(self.out + b"\x8e" + struct.pack("<Q", value.nbytes)), value)
            self.out.clear()
        else:
            raise TypeError(f"{kind} has no pickle of protocol {self._protocol}")

    def _add_all(self, before: bytes, values: Iterable[Any], after: bytes) -> None:
        self.out += before
        for value in values:
            self.add(value)
        self.out += after

    def _add_entries(self, entries: dict[Any, Any]) -> None:
        for number, (key, value) in enumerate(entries.items()):
            if number % _BATCH == 0:
                self.out += b"u(" if number else b"("
            if type(key) is Repeated:
                self._add_repeated(key, b"u(")
            else:
                self.add(key)
                self.add(value)
        if entries:
            self.out += b"u"

    def _add_repeated(self, repeated: Repeated, between_batches: bytes) -> None:
        """Write all the rows of a `Repeated`.

        The first row puts what all share into the memo, so the rest differ in cells only.
        """
        template, done = b"", 0
        for block in repeated.blocks:
            first, count = int(done == 0), len(block[0])
            if first and count:
                self._add_all(b"", repeated.make(*(column[0] for column in block)), b"")
                template = self._template(repeated.make(*[...] * len(block)))
            rows = list(map(template.__mod__, zip(*self._cells(block), strict=True)))
            for row in range(-done % _BATCH, count, _BATCH):
                rows[row] = between_batches + rows[row]
            self.out += b"".join(rows[first:])
            done += count

    def _cells(self, block: Sequence[Sequence[Any]]) -> list[list[Any]]:
        """Return the bytes of the cells in which the rows differ.

        New strings enter the memo row by row, as a reader will meet them.
        """
        columns = list(map(self._column, block))
        new = [
            (row, place)
            for place, cells in enumerate(columns)
            if not all(cells)
            for row, cell in enumerate(cells)
            if cell is None
        ]
        for row, place in sorted(new):
            text = block[place][row]
            columns[place][row] = self._recall.get(text) or self._first_mention(text)
        return columns

    def _column(self, column: Sequence[Any]) -> list[Any]:
        if column and type(column[0]) is str:
            return list(map(self._recall.get, column))
        if type(column) is not tuple:
            return list(map(_numbers, column))
        if id(column) not in self._columns:  # It is kept, so that its id stays its own.
            self._columns[id(column)] = column, list(map(_numbers, column))
        return self._columns[id(column)][1]

    def _template(self, values: tuple[Any, ...]) -> bytes:
        """Return their opcodes as a format, with a field for each Ellipsis."""
        draft = _Emitter(self._protocol)
        draft.out, draft._recall = bytearray(), self._recall
        draft._add_all(b"", (*values, ...), b"")
        return b"%b".join(part.replace(b"%", b"%%") for part in draft.done if type(part) is bytes)

    def _add_instance(self, value: Instance) -> None:
        if value.kind == PERSISTENT:
            self._add_all(b"", value.args, b"Q")
            return
        self._add_all(b"", (value.kind, value.args), b"\x81" if value.new else b"R")
        if value.items:
            self._add_all(b"(", value.items, b"e")
        if value.entries:
            self._add_entries(value.entries)
        if value.state is not None:
            self._add_all(b"", (value.state,), b"b")

    def _first_mention(self, value: str | Global) -> bytes:
        if isinstance(value, str):
            text = value.encode("utf-8", "surrogatepass")
            opcodes = b"X" + struct.pack("<I", len(text)) + text
        else:
            opcodes = f"c{value.module}\n{value.name}\n".encode()
        index = len(self._recall)
        put, get, code = (b"q", b"h", "B") if index < 256 else (b"r", b"j", "<I")
        self._recall[value] = get + struct.pack(code, index)
        return opcodes + put + struct.pack(code, index)


@lru_cache(maxsize=1 << 14)
def _numbers(value: int | tuple[int, ...]) -> bytes:
    return _integer(value) if isinstance(value, int) else dumps(value)[2:-1]


def _integer(value: int) -> bytes:
    if 0 <= value < 256:
        return b"K%c" % value
    if -(1 << 31) <= value < 1 << 31:
        return b"J" + struct.pack("<i", value)
    data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    if len(data) < 256:
        return b"\x8a%c" % len(data) + data
    return b"\x8b" + struct.pack("<I", len(data)) + data
