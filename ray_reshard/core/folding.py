"""One name for tensors that differ only in their numbers: layers.{0-31}.mlp.weight."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from itertools import groupby, islice
from typing import TypeVar

K = TypeVar("K", bound=Hashable)

_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")

_Numbers = tuple[int, ...]


def folded(kinds: Mapping[str, K]) -> Iterator[tuple[str, K]]:
    """Yield each folded name, and the kind that all its names have."""
    groups: defaultdict[tuple[tuple[str, ...], K], list[_Numbers]] = defaultdict(list)
    for name, kind in kinds.items():
        parts = _NUMBER.split(name)
        groups[tuple(parts[::2]), kind].append(tuple(map(int, parts[1::2])))
    for (texts, kind), rows in groups.items():
        for columns in _products(rows):
            yield _spelt(texts, columns), kind


def first_kinds(names: Iterable[str], most: int) -> list[tuple[str, int]]:
    """Return the first few folded names, each with the number of names that it stands for."""
    groups: dict[tuple[str, ...], list[_Numbers]] = {}
    for name in dict.fromkeys(names):
        parts = _NUMBER.split(name)
        if (texts := tuple(parts[::2])) in groups or len(groups) < most:
            groups.setdefault(texts, []).append(tuple(map(int, parts[1::2])))
    kinds = (
        (_spelt(texts, columns), math.prod(map(len, columns)))
        for texts, rows in groups.items()
        for columns in _products(rows)
    )
    return [*islice(kinds, most)]


def _spelt(texts: tuple[str, ...], columns: tuple[_Numbers, ...]) -> str:
    return "".join(map(str.__add__, texts, (*map(_ranges, columns), "")))


def without_numbers(name: str) -> tuple[str, ...]:
    """Return what the names that are folded together have in common."""
    return tuple(_NUMBER.split(name)[::2])


def layer_of(name: str) -> str:
    """Return a name up to its first number, or all of it."""
    return name[: match.end()] if (match := _NUMBER.search(name)) else name


def prefix_pairs(
    first: Collection[str], second: Collection[str]
) -> dict[tuple[str, str], dict[str, str]]:
    """Pair the names of two lists that end alike, by the two prefixes in which they differ."""
    ends = {name[at:]: name for name in second for at in _starts(name)}
    pairs = defaultdict[tuple[str, str], dict[str, str]](dict)
    for name in first:
        if (at := next((at for at in _starts(name) if name[at:] in ends), None)) is not None:
            other = ends[name[at:]]
            pairs[name[:at], other.removesuffix(name[at:])][name] = other
    return pairs


def _starts(name: str) -> list[int]:
    """Return where its first parts begin. No prefix has more of them."""
    return [0, *(match.end() for match in islice(re.finditer(r"[./]", name), 8))]


def _products(rows: list[_Numbers]) -> list[tuple[_Numbers, ...]]:
    """Cover exactly these rows by products of sets, so that a missing expert shows."""
    if not rows[0]:
        return [()]
    rests: defaultdict[int, list[_Numbers]] = defaultdict(list)
    for row in sorted(rows):
        rests[row[0]].append(row[1:])
    firsts: defaultdict[tuple[_Numbers, ...], list[int]] = defaultdict(list)
    for first, rest in rests.items():
        firsts[tuple(rest)].append(first)
    return [(tuple(alike), *more) for rest, alike in firsts.items() for more in _products([*rest])]


def _ranges(numbers: _Numbers) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return "{" + ",".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in runs) + "}"
