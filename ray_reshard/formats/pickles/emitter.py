"""Pickles of plain values and stand-ins, with room left for the bytes of shards."""

import struct
from collections.abc import Iterable
from typing import Any

from ray_reshard.core.shard import Shard
from ray_reshard.formats.pickles.objects import PERSISTENT, Global, Instance

_SHORT_TUPLES = (b")", b"\x85", b"\x86", b"\x87")
_ENCODE = Global("_codecs", "encode")
_SET = Global("builtins", "set")


def dumps(value: Any) -> bytes:
    """Return a pickle of protocol 2, in the opcodes that torch's `weights_only` accepts."""
    emitter = _Emitter(protocol=2)
    emitter.add(value)
    return bytes(emitter.out + b".")


def segments(value: Any) -> list[bytes | Shard]:
    """Return a pickle of protocol 4, in which each Shard is a bytes object."""
    emitter = _Emitter(protocol=4)
    emitter.add(value)
    return [*emitter.done, bytes(emitter.out + b".")]


class _Emitter:
    """Only strings and globals enter the memo, so equal values give equal bytes."""

    def __init__(self, protocol: int) -> None:
        self.done: list[bytes | Shard] = []
        self.out = bytearray((0x80, protocol))
        self._protocol = protocol
        self._recall: dict[str | Global, bytes] = {}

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
            if number % 1000 == 0:  # In batches, which keep a reader's stack short.
                self.out += b"u(" if number else b"("
            self.add(key)
            self.add(value)
        if entries:
            self.out += b"u"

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


def _integer(value: int) -> bytes:
    if 0 <= value < 256:
        return b"K%c" % value
    if -(1 << 31) <= value < 1 << 31:
        return b"J" + struct.pack("<i", value)
    data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    if len(data) < 256:
        return b"\x8a%c" % len(data) + data
    return b"\x8b" + struct.pack("<I", len(data)) + data
