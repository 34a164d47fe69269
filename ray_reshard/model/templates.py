"""Names with variables for their numbers, and finding the one that a stored name has."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ray_reshard.model.formulas import Values

Lengths = tuple[int, ...]
"""Those that an axis may have. Empty if any is possible."""

RULED_OUT = "False"
"""The condition of a tensor that a family has with other configs, and not with this one."""
_VARIABLE = re.compile(r"\{\w\}")
_NUMBER = "#"
_EXPERTS = ".experts."
# save_pretrained writes ESM's one rotary table under this number. Published, each layer has one.
_ANY_LAYER = "*"
# transformers still loads these spellings of older releases.
_OLD_LEAVES = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
_OLD_ENDINGS = tuple(_OLD_LEAVES)
_OLD_TOWER, _TOWER = "vision_tower.vision_model.", "vision_tower."


class Loop(NamedTuple):
    """A list of modules, or an axis of experts. `key` is where the config counts it."""

    name: str
    count_: int | None
    when: str | None = None
    key: str | None = None
    extra: int = 0
    """How many more may follow, as the layers that predict further tokens do."""


@dataclass(frozen=True, slots=True, eq=False)
class Template:
    """One expected tensor for each number of each loop, where `when` holds for `values`."""

    name: str
    shape: tuple[Lengths, ...] | None
    values: Values
    when: str | None = None
    loops: tuple[Loop, ...] = ()
    vocabulary: int | None = None
    labels: int | None = None
    """The axes that have an entry for each token, and for each label of a classifier."""
    either_way: bool = False
    by_layer: "Mapping[int, Template]" = field(default_factory=dict)
    """Where layers differ, the template of each that may have this tensor."""
    joins: tuple[str, ...] = ()
    """If it is fused, the templates whose place it takes."""

    def at(self, numbers: tuple[int, ...]) -> "Template | None":
        return self.by_layer.get(numbers[0]) if self.by_layer else self

    def axis_of_tokens(self, shape: tuple[int, ...], tokens: int) -> int | None:
        """Return the axis with an entry for each token. The table has no length for some biases."""
        axis = 0 if self.shape == ((),) and not self.loops else self.vocabulary
        return axis if axis is not None and shape[axis : axis + 1] == (tokens,) else None

    def allows(self, shape: tuple[int, ...]) -> bool:
        return self.has(shape) or (self.either_way and self.has((*shape[:-2], *shape[:-3:-1])))

    def has(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None or (not self.shape and math.prod(shape) == 1):
            return True
        pairs = zip(shape, self.shape, strict=False)
        return len(shape) == len(self.shape) and all(not ok or n in ok for n, ok in pairs)


def with_variables(name: str, like: "Lookup") -> str | None:
    """Return a name as a pattern, if it has the numbers of another name in their order."""
    pending = list(zip(map(str, like.numbers), _VARIABLE.findall(like.pattern), strict=True))
    parts = [pending.pop(0)[1] if pending and p == pending[0][0] else p for p in name.split(".")]
    return None if pending else ".".join(parts)


def filled(pattern: str, numbers: Iterable[int]) -> str:
    return _VARIABLE.sub("{}", pattern).format(*numbers) if "{" in pattern else pattern


@dataclass(slots=True)
class _Node:
    children: dict[str, "_Node"] = field(default_factory=dict)
    pattern: str = ""
    is_leaf: bool = False


class Lookup(NamedTuple):
    """How far a name leads: to a whole pattern, or to a module's with `rest` left over."""

    pattern: str
    numbers: tuple[int, ...]
    rest: str | None


class Index:
    """Patterns as a tree of their dotted parts. A module's pattern ends with a dot."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._root, self._tower, self._saves_old_leaves = _Node(), _TOWER, False
        self._of_experts: dict[tuple[str, str], Lookup] = {}
        for pattern in patterns:
            self._tower = _OLD_TOWER if _OLD_TOWER in pattern else self._tower
            self._saves_old_leaves |= pattern.endswith(_OLD_ENDINGS)
            node = self._root
            for part in pattern.removesuffix(".").split("."):
                key = _NUMBER if _VARIABLE.fullmatch(part) else part
                if key not in node.children:
                    node.children[key] = _Node(pattern=f"{node.pattern}{part}.")
                node = node.children[key]
            node.is_leaf |= not pattern.endswith(".")

    def respelled(self, name: str) -> str:
        name = name.replace(_OLD_TOWER, self._tower)
        if self._saves_old_leaves or not name.endswith(_OLD_ENDINGS):
            return name
        old = next(filter(name.endswith, _OLD_ENDINGS))
        return name.removesuffix(old) + _OLD_LEAVES[old]

    def find(self, name: str) -> Lookup:
        """Most names of a large model differ only in an expert's number, and are looked up once."""
        layer, _, inner = name.partition(_EXPERTS)
        number, _, leaf = inner.partition(".")
        if not (number.isdecimal() and len(number) < 10):
            return self._walk(name)
        if (known := self._of_experts.get((layer, leaf))) is not None:
            return Lookup(known.pattern, (*known.numbers[:-1], int(number)), known.rest)
        found = self._walk(name)
        if found.pattern.rpartition("}")[0][:-2].endswith(_EXPERTS):
            self._of_experts[layer, leaf] = found
        return found

    def _walk(self, name: str) -> Lookup:
        node, parts = self._root, name.split(".")
        numbers: list[int] = []
        for at, part in enumerate(parts):
            child = node.children.get(part)
            is_number = child is None and part.isdecimal() and len(part) < 10
            if is_number and _ANY_LAYER in node.children and name.endswith(".inv_freq"):
                child, is_number = node.children[_ANY_LAYER], False
            elif is_number:
                child = node.children.get(_NUMBER)
            if child is None or child.is_leaf != (at == len(parts) - 1):
                return Lookup(node.pattern, tuple(numbers), ".".join(parts[at:]))
            if is_number:
                numbers.append(int(part))
            node = child
        return Lookup(node.pattern[:-1], tuple(numbers), None)


class Renaming:
    """From patterns to others. What lies beside a known name, as scales do, moves with it."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._new = dict(pairs)
        self.is_idle = all(old == new for old, new in self._new.items())
        self._index = Index(self._new)
        for old, new in list(self._new.items()):
            olds, news = old.removesuffix(".").split("."), new.removesuffix(".").split(".")
            while len(olds) > 1 and len(news) > 1 and olds[-1].count("{") == news[-1].count("{"):
                if olds.pop() != news.pop() and len(olds) != len(news):
                    break
                self._new.setdefault(".".join(olds) + ".", ".".join(news) + ".")

    def __call__(self, name: str) -> str:
        if self.is_idle:
            return name
        pattern, numbers, rest = self._index.find(name)
        new = self._new.get(pattern)
        return name if new is None else filled(new, numbers) + (rest or "")
