"""Formulas over a config: a small part of Python's expressions, with "not known" as a value."""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence, Set
from functools import lru_cache
from typing import Any

Formula = bool | int | float | str
Choices = Formula | list[Formula]
"""Of a list, the first that has a value counts."""

_MAX_LENGTH = 400
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"len": len, "min": min, "max": max, "int": int}
_NODES = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.List, ast.Load),
    *(ast.BinOp, ast.Compare, ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub),
    *(ast.IfExp, *_ARITHMETIC, *_COMPARISONS),
)


class _UnknownError(Exception):
    """The config lacks the key that is its argument."""


@lru_cache(maxsize=4096)
def parse(text: str) -> ast.expr:
    """Raise ValueError for anything but a formula."""
    try:
        tree = ast.parse(text, mode="eval").body if len(text) <= _MAX_LENGTH else None
    except SyntaxError:
        tree = None
    if tree is None or not all(map(_is_allowed, ast.walk(tree))):
        raise ValueError(f"{text[:_MAX_LENGTH]!r} is no formula")
    return tree


def _is_allowed(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return getattr(node.func, "id", None) in _FUNCTIONS
    return isinstance(node, _NODES) and len(getattr(node, "ops", ())) < 2


def check(*many: Choices | None) -> None:
    for choices in many:
        if choices == []:
            raise ValueError("a list of formulas is empty")
        for formula in choices if isinstance(choices, list) else [choices]:
            if isinstance(formula, str):
                parse(formula)


def _item(items: Any, index: Any) -> Any:
    """JSON's keys are text, so the entry for layer 3 may be under "03"."""
    if isinstance(items, dict) and isinstance(index, int):
        return {int(key): item for key, item in items.items()}[index]
    return items[index]


class Scope:
    """Named formulas over plain values. An inner name hides an outer one, even from outer formulas.

    A formula that names itself means the next definition outwards.
    """

    def __init__(self, values: Mapping[str, Any], *levels: Mapping[str, Choices]) -> None:
        self._values, self._levels = values, levels
        self._known: dict[str, Any] = {}
        self._busy: set[tuple[str, int]] = set()
        self.asked: set[str] = set()

    def inner(self, *levels: Mapping[str, Choices]) -> "Scope":
        """The first level is the innermost."""
        return Scope(self._values, *levels, *self._levels)

    def given(self, values: Mapping[str, Any]) -> "Scope":
        return Scope({**self._values, **values}, *self._levels)

    def outer(self, *levels: Mapping[str, Choices]) -> "Scope":
        return Scope(self._values, *self._levels, *levels)

    def value(self, choices: Choices | None) -> Any:
        """Return None if the config does not tell, or has null."""
        try:
            return None if choices is None else self._first(choices)
        except _UnknownError:
            return None

    def size(self, choices: Choices | None) -> int | None:
        value = self.value(choices)
        return value if type(value) is int and value >= 0 else None

    def truth(self, choices: Choices) -> bool | None:
        """Return None only if the config does not tell: null is false."""
        try:
            return bool(self._first(choices))
        except _UnknownError:
            return None

    def lacking(self, formula: Formula) -> str:
        """Return what the config calls a size."""
        for level in self._levels:
            choices = level.get(str(formula), formula)
            formula = choices[0] if isinstance(choices, list) else choices
        return str(formula)

    def _first(self, choices: Choices) -> Any:
        if not isinstance(choices, list):
            return self._evaluate(parse(choices)) if isinstance(choices, str) else choices
        for formula in choices[:-1]:
            if (value := self.value(formula)) is not None:
                return value
        return self._first(choices[-1]) if choices else None

    def _named(self, name: str) -> Any:
        if name in self._known:
            return self._known[name]
        self.asked.add(name)
        is_outermost = not any(busy == name for busy, _ in self._busy)
        for place, level in enumerate(self._levels):
            if name in level and (name, place) not in self._busy:
                self._busy.add((name, place))
                try:
                    value = self._first(level[name])
                except _UnknownError:
                    break
                finally:
                    self._busy.discard((name, place))
                if is_outermost:
                    self._known[name] = value
                return value
        if name not in self._values:
            raise _UnknownError(name)
        return self._values[name]

    def _evaluate(self, node: ast.expr) -> Any:
        try:
            return self._of_node(node)
        except (TypeError, ValueError, LookupError, ArithmeticError):
            raise _UnknownError(ast.unparse(node)) from None

    def _of_node(self, node: ast.expr) -> Any:
        of = self._evaluate
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._named(name)
            case ast.Attribute(owner, key):
                return of(owner)[key]
            case ast.Subscript(owner, index):
                return _item(of(owner), of(index))
            case ast.List(items):
                return list(map(of, items))
            case ast.Call(ast.Name(function), arguments):
                return _FUNCTIONS[function](*map(of, arguments))
            case ast.BinOp(left, sign, right):
                return _ARITHMETIC[type(sign)](+of(left), +of(right))  # Numbers only.
            case ast.Compare(left, [sign], [right]):
                return _COMPARISONS[type(sign)](of(left), of(right))
            case ast.UnaryOp(sign, operand):
                return not of(operand) if isinstance(sign, ast.Not) else -of(operand)
            case ast.IfExp(test, then, otherwise):
                return of(then if of(test) else otherwise)
            case ast.BoolOp(sign, operands):
                return self._decided(operands, by=isinstance(sign, ast.Or))
        raise ValueError

    def _decided(self, operands: list[ast.expr], *, by: bool) -> Any:
        """One operand can decide `and` or `or`, even if another is not known."""
        value, unknown = None, None
        for operand in operands:
            try:
                if bool(value := self._evaluate(operand)) is by:
                    return value
            except _UnknownError as error:
                unknown = error
        if unknown:
            raise unknown
        return value


_KEY = re.compile(r"(?<!')\b[A-Za-z_][\w.]*")
_KIND = re.compile(r"([\w.]+)\[i\] == '\w+'")
_OPPOSITES = {" == ": " != ", " >= ": " < ", " not in ": " in "}
_ABSENT = object()


def keys_of(formula: str) -> list[str]:
    """Return the dotted paths that a formula may name."""
    return _KEY.findall(formula)


def is_by_layer(condition: str | None) -> bool:
    return "i" in keys_of(condition or "")


def _opposites(condition: str) -> set[str]:
    if condition.startswith("not (") and condition.endswith(")"):
        return {condition.removeprefix("not (")[:-1]}
    forms = {f"not ({condition})"}
    for one, other in _OPPOSITES.items() if " and " not in condition else ():
        old, new = (one, other) if one in condition else (other, one)
        forms.add(condition.replace(old, new))
    return forms - {condition}


class Values:
    """A config as the table's formulas see it. What it does not say for certain is not known."""

    def __init__(
        self,
        config: Mapping[str, Any],
        defaults: Mapping[str, Any],
        aliases: Mapping[str, str] | None = None,
        words: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self._config = _copied(config)
        for alias, key in (aliases or {}).items():
            if self.get(key, _ABSENT) is _ABSENT and self.get(alias, _ABSENT) is not _ABSENT:
                self._set(key, self.get(alias))
        for key, default in defaults.items():
            if self.get(key, _ABSENT) is _ABSENT:
                self._set(key, default)
        # An older release, or a later one, may have another word for a kind of layer.
        for key, known in (words or {}).items():
            value = self.get(key)
            if any(word not in known for word in (value if isinstance(value, list) else [value])):
                self._set(key, _ABSENT if value is not None else self.get(key, _ABSENT))
        self._scope, self._words = Scope(self._config), words or {}
        self._truths: dict[tuple[str, int | None], bool | None] = {}

    def get(self, path: str, default: Any = None) -> Any:
        value: Any = self._config
        for key in path.split("."):
            if not isinstance(value, dict) or key not in value:
                return default
            value = value[key]
        return value

    def holds(self, condition: str | None, layer: int | None = None) -> bool | None:
        """No condition always holds, and `?` begins one that the table does not know."""
        if condition is None or condition.startswith("?"):
            return True if condition is None else None
        if (condition, layer) not in self._truths:
            scope = self._scope if layer is None else self._scope.inner({"i": layer})
            self._truths[condition, layer] = scope.truth(condition)
        return self._truths[condition, layer]

    def kinds(self, condition: str, others: Set[str | None]) -> set[str]:
        """Return it with those of the others of which one holds whatever the config, or nothing."""
        if opposites := _opposites(condition) & others:
            return {condition, *opposites}
        key = match[1] if (match := _KIND.fullmatch(condition)) else ""
        every = {f"{key}[i] == {word!r}" for word in self._words.get(key, ())}
        return every if every <= others else set()

    def size(self, formula: str | None) -> int | None:
        return self._scope.size(formula)

    def sizes(self, formulas: Sequence[str]) -> tuple[int, ...]:
        """Return the lengths that an axis may have, or none if any is possible."""
        usable = [f for f in formulas if all(self.get(k, 0) is not None for k in keys_of(f))]
        lengths = [length for f in usable if (length := self.size(f)) is not None]
        return tuple(dict.fromkeys(lengths)) if len(lengths) == len(usable) else ()

    def _set(self, path: str, value: Any) -> None:
        outer, _, key = path.rpartition(".")
        if isinstance(part := self.get(outer) if outer else self._config, dict):
            part[key] = value
            if value is _ABSENT:
                del part[key]


def _copied(config: Mapping[str, Any]) -> dict[str, Any]:
    """Keys that differ from layer to layer have no single value, and are left out."""
    layers = config.get("per_layer_config")
    overrides = layers.values() if isinstance(layers, dict) else ()
    varying = {key for layer in overrides if isinstance(layer, dict) for key in layer}
    return {
        key: _copied(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in varying
    }
