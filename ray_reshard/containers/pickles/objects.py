"""Inert stand-ins for what a pickle would import, call or load, made within a budget of work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_MAX_KEY_PARTS = 256
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


@dataclass(frozen=True, slots=True)
class Global:
    """A class, function or constant that a pickle names."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


PERSISTENT = Global("pickle", "persistent id")
"""The `kind` of an Instance whose only argument is a persistent id."""


@dataclass(slots=True, eq=False, repr=False)
class Instance:
    """The result of calling `kind`, or with `new` of `kind.__new__`. It equals only itself.

    `items` and `entries` are what was added to it as to a list and as to a dict.
    """

    kind: Global
    args: tuple[Any, ...] = ()
    state: Any = None
    new: bool = False
    items: list[Any] | None = None
    entries: dict[Any, Any] | None = None

    @property
    def fields(self) -> dict[Any, Any]:
        """The attributes of an ordinary object: a dataclass or a Namespace, with slots or not."""
        state = self.state
        if type(state) is tuple and len(state) == 2:
            state = state[0] or state[1]
        return state if type(state) is dict else {}

    def __repr__(self) -> str:
        return f"<{self.kind}>"


@dataclass(frozen=True, slots=True)
class Blob:
    """Bytes that stay in the file. `data` has them too if they are few.

    With `text` they are a long string in UTF-8, which is how protocol 2 spells bytes.
    """

    offset: int
    length: int
    data: bytes | None = None
    text: bool = False


_CALL_OF_OBJECT = Global("operator", "call")


class MalformedError(Exception):
    """A pickle breaks the rules of its format.

    The reader adds the file and the position to the message.
    """


def make_global(module: object, name: object) -> Global:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
        raise MalformedError("a class or function has no proper name")
    return Global(_OLD_MODULES.get(module, module), name)


def require_keys(keys: Sequence[Any]) -> None:
    """Refuse keys that are too large to hash.

    Hashing a deep tuple overflows the C stack, and hashing a shared one may never end.
    """
    for key in keys:
        if type(key) is str or type(key) is Instance:
            continue
        parts = [key]
        for part in parts:
            if type(part) is tuple:
                parts += part[:_MAX_KEY_PARTS]
            if len(parts) > _MAX_KEY_PARTS or (type(part) is int and part.bit_length() > 64):
                raise MalformedError("a key of a dict or set is too large")


def set_items(target: Any, flat: Sequence[Any]) -> None:
    keys = flat[::2]
    require_keys(keys)
    if type(target) is not dict:
        if target.entries is None:
            target.entries = {}
        target = target.entries
    target.update(zip(keys, flat[1::2], strict=True))


def append_items(target: Any, items: Sequence[Any]) -> None:
    if type(target) is set:
        require_keys(items)
        target.update(items)
    elif type(target) is list:
        target += items
    elif target.items is None:
        target.items = list(items)
    else:
        target.items += items


class Calls:
    """Makes plain values of the few calls that spell them, and an Instance of any other.

    Those calls copy their argument, which the memo can supply again and again for two bytes.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget

    def call(self, kind: Any, args: Any) -> Any:
        if type(args) is not tuple:
            raise MalformedError("the arguments of a call are no tuple")
        if type(kind) is not Global:
            return Instance(_CALL_OF_OBJECT, (kind, args))
        match kind.name, kind.module, args:
            case "Size", "torch", (tuple() as lengths,):
                return lengths
            case ("OrderedDict", "collections", ()) | ("defaultdict", "collections", _):
                return {}
            case "OrderedDict", "collections", (list() as pairs,):
                self._spend(len(pairs))
                require_keys([key for key, _ in pairs])
                return dict(pairs)
            case "set", "builtins", (list() as items,):
                self._spend(len(items))
                require_keys(items)
                return set(items)
            case "bytes", "builtins", ():
                return b""
            case "encode", "_codecs", (str() as text, "latin1"):
                self._spend(len(text))
                return text.encode("latin1")
            case "_reconstructor", "copyreg", (Global() as real_kind, _, None):
                return Instance(real_kind, new=True)
        return Instance(kind, args)

    def _spend(self, work: int) -> None:
        self._budget -= work
        if self._budget < 0:
            raise MalformedError("it copies one value over and over")
