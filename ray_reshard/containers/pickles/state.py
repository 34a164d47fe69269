"""Between a pickle's nested state and flat, dotted names, in both directions."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ray_reshard.containers.pickles.objects import Blob, Global, Instance
from ray_reshard.core import limits
from ray_reshard.core.errors import UnsupportedError, some_names

Path = tuple[str | int, ...]

_MODEL_KEYS = ("model", "module", "net", "network")
_SCALARS = (type(None), bool, int, float)
# Shared parts count once for each use. State that grows more than this by it is a bomb.
_MAX_GROWTH, _FREE_WEIGHT = 16, 100_000


@dataclass(slots=True)
class FlatState:
    """A state under flat names. `values`, `paths` and `skipped` are those of a Checkpoint."""

    tensors: dict[str, Instance] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    paths: dict[str, Path] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


def flatten(root: Any, url: str, is_tensor: Callable[[Instance], bool]) -> FlatState:
    """Return a state under flat, dotted names.

    Enter dicts, lists that hold a dict, and whatever holds a tensor. A root that is none of those
    gets the name `value`.
    """
    survey = _Survey(url, is_tensor)
    flat = FlatState()
    seen: dict[str, Path] = {}

    def visit(value: Any, path: Path, name: str) -> None:
        limits.require_at_most(len(name), limits.MAX_NAME_LENGTH, "characters in a name", url)
        found = survey.of(value)
        if found.entered:
            for key, item in _children(value):
                visit(item, (*path, key), f"{name}.{key}" if path else str(key))
            return
        name = name if path else "value"
        if name in seen:
            raise UnsupportedError(
                f"{url} has entries at {list(seen[name])} and {list(path)}, and both would be "
                f"called {name!r}. Rename one, and save again."
            )
        seen[name] = path
        if found.has_tensor:
            flat.tensors[name] = value
        elif found.foreign is None:
            flat.values[name] = found.plain
        elif name in _MODEL_KEYS and type(value) is Instance and "_parameters" in value.fields:
            raise UnsupportedError(
                f"{name!r} in {url} is a pickled {value.kind}, whose weights only its own code "
                "can name. Load the file with torch, and save that model's state_dict()."
            )
        else:
            flat.skipped[name] = f"{found.foreign} is neither a tensor nor a plain value"
            return
        if len(path) > 1:
            flat.paths[name] = path

    survey.require_bounded(root)
    if root != {}:
        visit(root, (), "")
    return flat


def plain_value(root: Any, url: str) -> tuple[bool, Any]:
    """Return whether a loaded value is plain all through, and if so a form for `values`."""
    survey = _Survey(url, lambda _: False)
    survey.require_bounded(root)
    found = survey.of(root)
    return found.foreign is None, found.plain


class _Surveyed(NamedTuple):
    plain: Any = None
    foreign: str | None = None
    """The first thing inside that is not plain."""
    weight: int = 1
    depth: int = 0
    has_tensor: bool = False
    entered: bool = False


class _Survey:
    """Looks at each object once, however often the pickle refers to it."""

    def __init__(self, url: str, is_tensor: Callable[[Instance], bool]) -> None:
        self._url, self._is_tensor = url, is_tensor
        self._known: dict[int, _Surveyed] = {}
        self._own_weight = 0

    def require_bounded(self, root: Any) -> None:
        weight = self.of(root).weight
        limit = _FREE_WEIGHT + _MAX_GROWTH * self._own_weight
        limits.require_at_most(weight, limit, "values once its repeats are spelt out", self._url)

    def of(self, value: Any, level: int = 0) -> _Surveyed:
        if type(value) in _SCALARS:
            return _Surveyed(value)
        found = self._known.get(id(value))
        if level + (found.depth if found else 0) > limits.MAX_NESTING:
            raise UnsupportedError(
                f"{self._url} has a value that contains itself, or is nested more than "
                f"{limits.MAX_NESTING} deep. Save the state without that value."
            )
        if found is None:
            found = self._known[id(value)] = self._look(value, level)
        return found

    def _look(self, value: Any, level: int) -> _Surveyed:
        if type(value) is Blob:
            if value.data is None:
                return _Surveyed(foreign="a long string of bytes")
            value = value.data
        if type(value) in (str, bytes):
            self._own_weight += len(value) // 64
            return _Surveyed(value, weight=1 + len(value) // 64)
        if type(value) is Global:
            return _Surveyed(foreign=str(value))
        if type(value) is not Instance:
            return self._look_inside(value, level)
        if self._is_tensor(value):
            return _Surveyed(foreign="a tensor", has_tensor=True)
        if value.entries and (as_dict := self.of(value.entries, level + 1)).has_tensor:
            return as_dict
        number = _numpy_number(value)
        return _Surveyed(foreign=str(value.kind)) if number is None else _Surveyed(number)

    def _look_inside(self, value: Any, level: int) -> _Surveyed:
        is_dict = type(value) is dict
        keys = [self.of(key, level + 1) for key in value] if is_dict else []
        items = [self.of(item, level + 1) for item in (value.values() if is_dict else value)]
        parts = keys + items
        self._own_weight += len(parts)
        has_tensor = type(value) is not set and any(item.has_tensor for item in items)
        if is_dict:
            named = all(type(key) is str for key in value)
            if has_tensor and not all(type(key) in (str, int) for key in value):
                raise UnsupportedError(
                    f"{self._url} keeps tensors under a key that is neither a string nor a "
                    "number, so they have no name. Save a state_dict() instead."
                )
            entered = has_tensor or (named and bool(value))
        else:
            entered = has_tensor or (type(value) is list and any(item.entered for item in items))
        foreign = next((part.foreign for part in parts if part.foreign), None)
        plain = None
        if foreign is None:
            contents = [item.plain for item in items]
            pairs = zip((key.plain for key in keys), contents, strict=True)
            plain = dict(pairs) if is_dict else type(value)(contents)
        weight = 1 + sum(part.weight for part in parts)
        depth = 1 + max((part.depth for part in parts), default=0)
        return _Surveyed(plain, foreign, weight, depth, has_tensor, entered)


def _children(value: Any) -> list[tuple[str | int, Any]]:
    """Return the keys and items of a container.

    Keys become strings, so that a number in a path is always a place in a list.
    """
    if type(value) is Instance:
        value = value.entries
    if type(value) is dict:
        return [(str(key), item) for key, item in value.items()]
    return list(enumerate(value))


def _numpy_number(value: Instance) -> Any:
    """Return the Python number for a numpy scalar, which schedulers and counters often are."""
    if value.kind.name != "scalar" or not value.kind.module.startswith("numpy."):
        return None
    match value.args:
        case (Instance(args=(str(code), *_), state=(_, "<" | "|", *_)), payload):
            data = _bytes_in(payload)
            known = re.fullmatch(r"b1|[iu][1248]|f[248]", code)
            if known and type(data) is bytes and len(data) == int(code[1]):
                return np.frombuffer(data, f"<{code}")[0].item()
    return None


def _bytes_in(value: Any) -> Any:
    """Python 2 pickles bytes as a string, which was decoded if it happened to be UTF-8."""
    match value:
        case Blob(data=data) | Instance(kind=Global("builtins", "str"), args=(data,)):
            return data
        case str():
            return value[:16].encode()
    return value


def require_distinct(names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UnsupportedError(
            f"Two tensors or values would be stored as {some_names(repeated)}. Rename one."
        )


def paths_of(names: Iterable[str], known: Mapping[str, Path]) -> dict[str, Path]:
    """Return each name's path. It is the name itself once that no longer fits its old path."""
    paths: dict[str, Path] = {}
    for name in names:
        path = known.get(name, ())
        paths[name] = path if path and ".".join(map(str, path)) == name else (name,)
    leaves = set(paths.values())
    for name, path in paths.items():
        if any(path[:length] in leaves for length in range(1, len(path))):
            paths[name] = (name,)
    return paths


class _Branch(dict[str | int, Any]):
    """A level of nesting in the making, as opposed to a dict that is a plain value."""


def nested(leaves: Mapping[str, Any], paths: Mapping[str, Path]) -> Any:
    root = _Branch()
    for name, leaf in leaves.items():
        branch = root
        for key in paths[name][:-1]:
            branch = branch.setdefault(key, _Branch())
        branch[paths[name][-1]] = leaf
    return _finished(root)


def _finished(value: Any) -> Any:
    if type(value) is not _Branch:
        return value
    items = {key: _finished(item) for key, item in value.items()}
    if items and all(place in items for place in range(len(items))):
        return [items[place] for place in range(len(items))]
    state = items.get("state")
    # Paths spell a dict's keys as text, but torch.optim looks its state up by number.
    if "param_groups" in items and type(state) is dict and all(map(_is_number, state)):
        items["state"] = {int(key): item for key, item in state.items()}
    return items


def _is_number(key: object) -> bool:
    return type(key) is str and key.isdecimal() and len(key) < 19 and str(int(key)) == key
