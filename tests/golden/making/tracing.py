"""Finding where each value of a framework's tensor came from, in the notation of golden files."""

import re
from collections import defaultdict
from itertools import groupby

import numpy as np

from tests.golden.notation import JOINS, held_by, meant
from tests.support.tensors import assert_same_bits
from tests.support.vllm import decay


class UntraceableError(Exception):
    pass


def shape_text(shape):
    return "x".join(map(str, shape)) or "scalar"


def folded(entries):
    """Join the keys that differ in one number and have the same value."""
    for place in (2, 1, 0):
        groups = defaultdict(list)
        for key, value in entries.items():
            parts = re.split(r"(?<=[.\[])(\d+|\{[\d,]+\})(?=[.\]])", key)
            at = 2 * place + 1
            groups["".join(parts[:at]), "".join(parts[at + 1 :]), repr(value)].append(
                ("".join(parts[at : at + 1]), value)
            )
        entries = {}
        for (before, after, _), members in groups.items():
            numbers = ",".join(number for number, _ in members)
            entries[before + (f"{{{numbers}}}" if members[1:] else numbers) + after] = members[0][1]
    return entries


def shapes(by_name):
    texts = {name: shape_text(shape) for name, shape in sorted(by_name.items())}
    return folded({name: int(text) if text.isdigit() else text for name, text in texts.items()})


def _index_text(positions, length):
    if list(positions) == list(range(length)):
        return ":"
    words, rest = [], list(positions)
    while rest:
        step = rest[1] - rest[0] if rest[1:] else 0
        count = next((n for n, at in enumerate(rest) if at != rest[0] + n * step), len(rest))
        if step < 1 or count < 3:
            count = 1
        stop = f":{rest[count - 1] + 1}" + f":{step}" * (step != 1)
        words.append(f"{rest[0]}{stop * (count > 1)}")
        rest = rest[count:]
    return " ".join(words)


class Tracer:
    def __init__(self, source):
        self._source, self._names = source, list(source)
        values = np.concatenate([array.ravel() for array in source.values()])
        self._order = np.argsort(values)
        self._sorted = values[self._order]
        self._starts = np.cumsum([0, *(array.size for array in source.values())])

    def entries(self, ranks):
        """Describe every rank's tensors, and check that the description gives them back."""
        by_key = defaultdict(lambda: defaultdict(list))
        for rank, tensors in enumerate(ranks):
            for name in sorted(tensors):
                for key, text in self._slices(name, tensors[name]).items():
                    by_key[key][text].append(rank)
        entries = {}
        for key, texts in sorted(by_key.items()):
            labelled = {" ".join(map(str, r)) if r[1:] else r[0]: text for text, r in texts.items()}
            is_common = [*texts.values()] == [list(range(len(ranks)))]
            entries[key] = next(iter(texts)) if is_common else labelled
        entries = folded(entries)
        for rank, tensors in enumerate(ranks):
            assert_same_bits(held_by(rank, entries, self._source), tensors)
        return entries

    def _slices(self, key, array):
        if content := self._content(key, array):
            return {key: f"{shape_text(array.shape)} = {content}"}
        if array.ndim == 1 and (content := self._content(key, array + 1)):
            return {key: f"{shape_text(array.shape)} = {content} - 1"}
        if key.endswith(".A"):
            found = abs(array[:, None] - decay(self._sorted)).argmin(1)
            content = self._content(key, self._sorted[found])
            return {key: f"{shape_text(array.shape)} = -exp {content}"}
        if array.ndim < 2:
            raise UntraceableError(f"{key} has values that the model lacks: {array}")
        parts = [self._slices(f"{key}[{n}]", part) for n, part in enumerate(array)]
        return {key: text for part in parts for key, text in part.items()}

    def _content(self, key, array):
        if (array == array.flat[0]).all() and array.flat[0] in (0, 1):
            return f"{array.flat[0]:g}"
        found = np.searchsorted(self._sorted, array).clip(max=len(self._sorted) - 1)
        if not ((self._sorted[found] == array) | (array == 0)).all():
            return None
        places = np.where(array == 0, -1, self._order[found])
        if whole := self._term(key, places):
            return whole
        owners = np.searchsorted(self._starts, places, "right") - 1
        layers = {re.findall(r"\.\d+\.|$", self._names[n])[0] for n in np.unique(owners) if n >= 0}
        if array.squeeze().ndim > 2 or len(layers) > 1 or (array.ndim > 1 and len(array) == 1):
            return None
        for join, axis in JOINS.items():
            runs = groupby(np.moveaxis(owners, axis, 0).reshape(array.shape[axis], -1)[:, 0])
            ends = np.cumsum([len(list(run)) for _, run in runs])[:-1]
            terms = [
                f"zeros[{part.shape[axis]}]" if (part < 0).all() else self._term(key, part)
                for part in np.split(places, ends, axis)
            ]
            if all(terms):
                return join.join(terms)
        return None

    def _term(self, key, places):
        """Describe places that are all in one tensor, with a list of positions for each axis."""
        owner = np.searchsorted(self._starts, places.flat[0], "right") - 1
        name, within = self._names[owner], places.squeeze() - self._starts[owner]
        shape = self._source[name].shape
        if owner < 0 or within.min() < 0 or within.max() >= self._source[name].size:
            return None
        if not shape:
            return None if within.ndim else self._short(name, key)
        for swapped in ("", ".T")[: 1 + (within.ndim > 1)]:
            upright = within.swapaxes(-1, -2) if swapped else within
            axes = [
                [*dict.fromkeys(at.tolist())] for at in np.unravel_index(upright.ravel(), shape)
            ]
            if np.array_equal(np.ravel_multi_index(np.ix_(*axes), shape).ravel(), upright.ravel()):
                index = ", ".join(map(_index_text, axes, shape))
                index = re.sub(r"(^|, ):(, :)*$", "", index)
                return self._short(name, key) + f"[{index}]" * bool(index) + swapped
        return None

    def _short(self, name, key):
        parts = name.split(".")
        endings = (".".join(parts[-n:]) for n in range(2, len(parts) + 2))
        return next(ending for ending in endings if meant(ending, key, self._names) == [name])
