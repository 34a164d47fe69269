"""An interpreter of pickle protocols 2 to 5 whose time and memory are linear in the input.

The result may share parts or contain itself. Walk it to a fixed depth, or through `state`.
"""

import struct
from collections.abc import Callable
from typing import Any

from ray_reshard.containers.pickles.objects import (
    PERSISTENT,
    Blob,
    Calls,
    Global,
    Instance,
    MalformedError,
    append_items,
    make_global,
    set_items,
)
from ray_reshard.core import limits
from ray_reshard.core.errors import DamagedCheckpointError, IncompleteCheckpointError
from ray_reshard.storage.store import StoredFile, refuse_pointer

MAX_INLINE_BYTES = 4096
_MAX_INLINE_TEXT = 1 << 20
_MAX_INTEGER_BYTES = 1024
_MAX_STACK = 4_000_000
_MAX_WINDOW = 1 << 20
_MARGIN = 1100  # More than any opcode takes, but for those that go through `_payload`.

_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False}
# The width of the length, and the type, of what follows each of these opcodes.
_PAYLOADS: dict[int, tuple[int, type]] = {
    0x8C: (1, str),
    0x58: (4, str),
    0x8D: (8, str),
    0x55: (1, str),
    0x54: (4, str),
    0x43: (1, bytes),
    0x42: (4, bytes),
    0x8E: (8, bytes),
    0x96: (8, bytes),
    0x8A: (1, int),
    0x8B: (4, int),
}
_signed = struct.Struct("<i").unpack_from
_unsigned = struct.Struct("<I").unpack_from
_double = struct.Struct(">d").unpack_from


def load_bytes(data: bytes, url: str) -> Any:
    """Return the value of a pickle in memory. Its bytes objects are `bytes`."""
    return Machine(lambda at, count: data[at : at + count], len(data), url, _MAX_WINDOW).load()


def load_file(file: StoredFile) -> Any:
    """Return the value of a pickle, read by ranges. Each of its bytes objects is a `Blob`."""
    window = (64 if file.remote else 8) << 10
    return Machine(file.read, file.size, file.url, window, blobs=True).load()


def _text(data: bytes) -> str | Instance:
    """Decode a string.

    A string with lone surrogates stays inert, as no JSON header could hold it.
    """
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Instance(Global("builtins", "str"), (data,))


class Machine:
    """Interprets the opcodes of a pickle, and runs none of its code.

    `_buffer` is a window on the input that starts at `_base`. Positions count from there.
    """

    def __init__(
        self,
        read: Callable[[int, int], bytes],
        size: int,
        url: str,
        window: int,
        *,
        blobs: bool = False,
        persistent: Callable[[Any], Any] | None = None,
    ) -> None:
        self.stopped_at = 0
        """How many bytes the pickle took, once it is loaded."""
        self._persistent = persistent or (lambda saved_id: Instance(PERSISTENT, (saved_id,)))
        self._read, self._size, self._url, self._blobs = read, size, url, blobs
        self._first_window = self._window = window
        self._buffer, self._base, self._fetched = b"", 0, 0
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: list[Any] = []
        self._recall: Callable[[int], Any] = self._memo.__getitem__
        self._after_build: Callable[[int], int] | None = None
        self._calls = Calls(budget=2 * min(size, limits.MAX_METADATA_BYTES))

    def load(self) -> Any:
        self._slide(0)
        refuse_pointer(self._buffer, self._url)
        try:
            if self._buffer[:2] not in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
                raise MalformedError("it does not start like one of protocol 2 to 5")
            return self._run()
        except MalformedError as error:
            cause = str(error)
        except (IndexError, struct.error):
            cause = "it is truncated, or uses a value that it never made"
        except (AttributeError, TypeError, ValueError):
            cause = "an opcode does not fit its operands"
        stopped = self._read(max(0, self._size - 1), 1) == b"."
        cut_short = not stopped and (self._size < 2 or "truncated" in cause)
        raise (IncompleteCheckpointError if cut_short else DamagedCheckpointError)(
            f"{self._url} is not a sound pickle: {cause}. "
            "Copy the file again, or use an earlier checkpoint."
        )

    def _run(self) -> Any:
        """Interpret the opcodes in the window.

        One flat loop for the common opcodes, by frequency: a call each would double the time.
        """
        stack, marks, memo, call = self._stack, self._marks, self._memo, self._calls.call
        push, pop, remember = stack.append, stack.pop, memo.append
        recall, after_build = self._recall, self._after_build
        buffer, at, safe = self._buffer, 0, self._safe()
        while True:
            if at > safe:
                self._slide(at)
                buffer, at, safe = self._buffer, 0, self._safe()
            code = buffer[at]
            at += 1
            if code == 0x94:  # MEMOIZE
                remember(stack[-1])
            elif code == 0x68:  # BINGET
                push(memo[buffer[at]])
                at += 1
            elif code == 0x4B:  # BININT1
                push(buffer[at])
                at += 1
            elif code == 0x85:  # TUPLE1
                stack[-1] = (stack[-1],)
            elif code == 0x52:  # REDUCE
                args = pop()
                stack[-1] = call(stack[-1], args)
            elif code == 0x6A:  # LONG_BINGET
                push(recall(_unsigned(buffer, at)[0]))
                at += 4
            elif code == 0x86:  # TUPLE2
                second = pop()
                stack[-1] = (stack[-1], second)
            elif code == 0x28:  # MARK
                marks.append(len(stack))
            elif code == 0x29:  # EMPTY_TUPLE
                push(())
            elif code == 0x7D:  # EMPTY_DICT
                push({})
            elif code == 0x4D:  # BININT2
                push(buffer[at] | buffer[at + 1] << 8)
                at += 2
            elif code == 0x81:  # NEWOBJ
                args, kind = pop(), stack[-1]
                if type(kind) is not Global or type(args) is not tuple:
                    raise MalformedError("an object has no class")
                stack[-1] = Instance(kind, args, None, True)
            elif code == 0x75:  # SETITEMS
                start = marks.pop()
                set_items(stack[start - 1], stack[start:])
                del stack[start:]
            elif code == 0x62:  # BUILD. A state_dict has attributes, which are of no use.
                state = pop()
                if type(stack[-1]) is not dict:
                    stack[-1].state = state
                if after_build:
                    at = after_build(at)
            elif code == 0x4A:  # BININT
                push(_signed(buffer, at)[0])
                at += 4
            elif code == 0x71:  # BINPUT
                self._put(buffer[at])
                at += 1
            elif code == 0x72:  # LONG_BINPUT
                self._put(_unsigned(buffer, at)[0])
                at += 4
            elif code == 0x74:  # TUPLE
                start = marks.pop()
                stack[start:] = (tuple(stack[start:]),)
            elif code in _PAYLOADS:
                at = self._payload(at, *_PAYLOADS[code])
            elif code in _CONSTANTS:
                push(_CONSTANTS[code])
            elif code == 0x2E:  # STOP
                self.stopped_at = self._base + at
                return pop()
            else:
                at = self._rare(code, at)

    def _rare(self, code: int, at: int) -> int:
        stack = self._stack
        match code:
            case 0x87:  # TUPLE3
                stack[-3:] = ((stack[-3], stack[-2], stack[-1]),)
            case 0x51:  # BINPERSID
                stack[-1] = self._persistent(stack[-1])
            case 0x5D:  # EMPTY_LIST
                stack.append([])
            case 0x8F:  # EMPTY_SET
                stack.append(set())
            case 0x61 | 0x65 | 0x90:  # APPEND, APPENDS, ADDITEMS
                items = [stack.pop()] if code == 0x61 else self._pop_to_mark()
                append_items(stack[-1], items)
            case 0x73:  # SETITEM
                set_items(stack[-3], stack[-2:])
                del stack[-2:]
            case 0x47:  # BINFLOAT
                stack.append(_double(self._buffer, at)[0])
                return at + 8
            case 0x63:  # GLOBAL
                module, name = self._lines(at, 2, _MARGIN)
                stack.append(make_global(module.decode(), name.decode()))
                return at + len(module) + len(name) + 2
            case 0x49:  # INT, which Python 2 writes for a number of over 32 bits
                (digits,) = self._lines(at, 1, 32)
                stack.append(digits == b"01" if digits in (b"00", b"01") else int(digits))
                return at + len(digits) + 1
            case 0x6F:  # OBJ, which it writes for an object of an old-style class
                kind, *args = self._pop_to_mark()
                stack.append(self._calls.call(kind, tuple(args)))
            case 0x93:  # STACK_GLOBAL
                stack[-2:] = (make_global(stack[-2], stack[-1]),)
            case 0x91:  # FROZENSET
                stack.append(Instance(Global("builtins", "frozenset"), (self._pop_to_mark(),)))
            case 0x92:  # NEWOBJ_EX
                stack[-3:] = (self._calls.call(stack[-3], tuple(stack[-2:])),)
            case 0x30:  # POP
                stack.pop()
            case 0x31:  # POP_MARK
                self._pop_to_mark()
            case 0x80:  # PROTO
                return at + 1
            case 0x95:  # FRAME
                return at + 8
            case 0x98:  # READONLY_BUFFER
                pass
            case _:
                raise MalformedError(f"byte {self._base + at - 1:,} is no opcode of a data file")
        return at

    def _pop_to_mark(self) -> list[Any]:
        start = self._marks.pop()
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _put(self, index: int) -> None:
        memo = self._memo
        if index != len(memo):
            if index > self._fetched:
                raise MalformedError(f"its memo jumps to entry {index:,}")
            memo += [None] * (index + 1 - len(memo))
            memo[index] = self._stack[-1]
        else:
            memo.append(self._stack[-1])

    def _payload(self, at: int, width: int, kind: type) -> int:
        length = int.from_bytes(self._buffer[at : at + width], "little")
        at += width
        offset = self._base + at
        if offset + length > self._size:
            raise MalformedError(f"it is truncated inside a value of {length:,} bytes")
        if kind is int and length > _MAX_INTEGER_BYTES:
            raise MalformedError(f"it has an integer of {length:,} bytes")
        if self._blobs and length > (_MAX_INLINE_TEXT if kind is str else MAX_INLINE_BYTES):
            self._stack.append(Blob(offset, length, text=kind is str))
            return at + length
        data = self._buffer[at : at + length]
        if len(data) < length:
            data = self._fetch(offset, length)
        if kind is str:
            self._stack.append(_text(data))
        elif kind is int:
            self._stack.append(int.from_bytes(data, "little", signed=True))
        else:
            self._stack.append(Blob(offset, length, data) if self._blobs else data)
        return at + length

    def _slide(self, at: int) -> None:
        """Move the window to a position. It grows for as long as nothing is skipped."""
        if len(self._stack) + len(self._marks) > _MAX_STACK:
            raise MalformedError(f"it has over {_MAX_STACK:,} loose values")
        in_sequence = at < len(self._buffer)
        grown = min(2 * self._window, _MAX_WINDOW) if in_sequence else 0
        self._window = max(grown, self._first_window)
        self._base += at
        self._buffer = self._fetch(self._base, self._window)

    def _lines(self, at: int, count: int, longest: int) -> list[bytes]:
        text = self._buffer[at : at + longest]
        *lines, _ = text.split(b"\n", count)
        if len(lines) < count and len(text) < longest:
            raise IndexError("the pickle ends within a line")
        return lines

    def _fetch(self, offset: int, length: int) -> bytes:
        self._fetched += max(0, min(length, self._size - offset))
        limits.require_at_most(
            self._fetched, limits.MAX_METADATA_BYTES, "bytes of pickled metadata", self._url
        )
        return self._read(offset, length)

    def _safe(self) -> int:
        """Return the last position at which the window surely holds a whole opcode."""
        at_end = self._base + len(self._buffer) >= self._size
        return len(self._buffer) - (0 if at_end else _MARGIN)
