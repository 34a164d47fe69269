"""What a server makes of a model's linear layers: which it fuses, leaves plain, and how it cuts.

`serving.json` has that for each model type, as `make serving-table` recorded it from vLLM.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from ray_reshard.core.arrays import Shape
from ray_reshard.core.patterns import NUMBER
from ray_reshard.model.bind import Weights, tower_of
from ray_reshard.model.formulas import Values
from ray_reshard.model.structure import Share, one_expert_each

TABLE = Path(__file__).with_name("serving.json")
_NUMBERS = re.compile(r"(?<=\.)\d{1,9}(?=\.|$)")
# Releases and servers nest a model's parts differently under these.
_CONTAINERS = re.compile(r"(?<![^.])(model|language_model|backbone)\.")
# Every server fuses these wherever they lie side by side, also in a type that the table lacks.
_USUAL_BRANCHES = (
    *(("q_proj", "k_proj", "v_proj"), ("wq", "wk", "wv")),
    *(("gate_proj", "up_proj"), ("w1", "w3")),
    *(("q_a_proj", "kv_a_proj_with_mqa"), ("wq_a", "wkv_a_with_mqa")),
)


class Served(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One type's modules, with `{n}` for their numbers."""

    layers: list[tuple[str, list[str]]] = []
    """The server's name for a layer that it fuses or renames, and the source of each branch."""
    experts: list[tuple[str, list[str]]] = []
    plain: list[str] = []
    """Those that it loads unquantised, whatever the config says."""
    branches: list[tuple[str, ...]] = []
    """Where it could not load a tiny model, the modules that its class says it fuses."""


@cache
def _table() -> dict[str, Served]:
    return msgspec.json.decode(TABLE.read_bytes(), type=dict[str, Served])


def numbers_as_n(module: str) -> str:
    return _NUMBERS.sub(NUMBER, module)


def experts_module(module: str) -> str:
    """Return the module that holds all experts of a layer, given one's projection or a stack."""
    outer, found, _ = module.partition(".experts.")
    return f"{outer if found else module.rpartition('.')[0]}.experts"


def _in_layer(module: str) -> tuple[str, str]:
    """Return the beginning of a name up to its layer's number, and the rest."""
    number = re.search(r"\.(\d{1,9}|\{n\})\.", module)
    end = number.end() if number else module.rfind(".") + 1
    return module[:end], numbers_as_n(module[end:])


def _key(module: str) -> str:
    return _CONTAINERS.sub("", numbers_as_n(module))


class Serving:
    """The table's entries for a model's type, its text model's type and its family.

    Modules are known by their names inside a layer, so that all spellings of a model share them,
    as do its layers for predicting further tokens.
    """

    def __init__(self, weights: Weights) -> None:
        config, family = weights.checkpoint.config or {}, weights.model and weights.model.family
        parts = [config, *(part for part in config.values() if isinstance(part, dict))]
        types = [str(part.get("model_type")) for part in parts]
        types += [name for name in (family.lineage if family else ()) if name in _table()][:1]
        entries = [_table()[name] for name in dict.fromkeys(types) if name in _table()]
        layers = [layer for entry in entries for layer in entry.layers]
        experts = [layer for entry in entries for layer in entry.experts]
        self._plain = {_in_layer(m)[1] for e in entries for m in e.plain if not tower_of(m)}
        self._experts = {_in_layer(m)[1] for _, sources in experts for m in sources}
        fused = (
            tuple(_in_layer(module)[1] for module in sources)
            for _, sources in layers
            if len(sources) > 1 and not tower_of(sources[0])
        )
        self._fused = sorted(dict.fromkeys(fused), key=lambda group: -len({*group}))
        own = [*(family.branches.values() if family else ())]
        own += [[*branches] for entry in entries for branches in entry.branches]
        self._branches = [*(tuple(branches) for branches in own if branches), *_USUAL_BRANCHES]
        self._names: defaultdict[str, list[str]] = defaultdict(list)
        for served, sources in (*layers, *((s, [*map(experts_module, m)]) for s, m in experts)):
            for module in dict.fromkeys(sources):
                self._names[_key(module)].append(served)

    def is_plain(self, module: str) -> bool:
        return _in_layer(module)[1] in self._plain

    def holds_experts(self, module: str) -> bool:
        return _in_layer(module)[1] in self._experts

    def names_of(self, module: str) -> Iterator[str]:
        """Yield the other names under which the server looks for a module in the config."""
        numbers = _NUMBERS.findall(module)
        for served in self._names.get(_key(module), ()):
            if served.count(NUMBER) == len(numbers):
                yield served.replace(NUMBER, "{}").format(*numbers)

    def fusions(self, modules: Iterable[str]) -> list[tuple[str, ...]]:
        """Return the modules that become one matrix, in the order of its branches.

        A module is there several times if it fills several branches.
        """
        left, found = dict.fromkeys(modules), []
        for layer in dict.fromkeys(_in_layer(module)[0] for module in left):
            for tails in self._fused:
                if all(layer + tail in left for tail in tails):
                    found.append(group := tuple(layer + tail for tail in tails))
                    for module in {*group}:
                        del left[module]
        siblings: defaultdict[str, set[str]] = defaultdict(set)
        for outer, dot, leaf in (module.rpartition(".") for module in left):
            siblings[outer + dot].add(leaf)
        for outer, leaves in siblings.items():
            for branches in self._branches:
                if len(held := [leaf for leaf in branches if leaf in leaves]) > 1:
                    found.append(tuple(outer + leaf for leaf in held))
                    leaves.difference_update(held)
        return found


def branch_rows(weights: Weights, fusion: Iterable[str]) -> Iterator[tuple[str, int | None]]:
    """Yield each branch of a fused layer as its weight and its rows, if those are known."""
    for name, repeats in groupby(fusion):
        (rows, columns), count = weights.checkpoint.tensors[name].shape, len([*repeats])
        place = weights.model and weights.model.find(name)
        lengths: Sequence[int | None] = [None] * count
        if place and place.slot.shape:
            lengths = [share.size for share in place.slot.shares]
            lengths = lengths if len(lengths) > 1 else [rows] * count
        elif count < 3 or rows == count * columns:
            lengths = [rows // count] * count
        elif count == 3:
            lengths = _attention_rows(weights.checkpoint.config or {}, rows)
        yield from ((name, length) for length in lengths)


def _attention_rows(config: Mapping[str, Any], rows: int) -> list[int | None]:
    """Divide the rows of one projection among queries, keys and values."""
    text = config.get("text_config")
    values = Values(text if isinstance(text, dict) else config, {})
    heads = values.size("num_attention_heads") or 1
    others = values.size("num_key_value_heads") or values.size("num_kv_heads") or heads
    head, rest = divmod(rows, heads + 2 * (1 if values.get("multi_query") else others))
    keys = (rows - heads * head) // 2
    return [None] * 3 if rest else [heads * head, keys, keys]


def serving_degrees(
    weights: Weights, blocks: Mapping[str, Shape], *, cuts_experts: bool
) -> list[int] | None:
    """Return the TP degrees that give every rank whole heads, and whole `blocks` of each weight.

    Without a family and its number of heads, they are not known.
    """
    model = weights.model
    if model is None or not (heads := model.scope.size("heads")):
        return None
    cuts: set[tuple[Share, int]] = set()
    for name in one_expert_each(weights.checkpoint.tensors):
        place = model.find(name)
        if place is None or place.leaf or place.slot.cut is None or place.slot.vocabulary:
            continue
        if cuts_experts or "experts" not in dict(place.block.lineage):
            step = blocks.get(name, (1, 1))[place.slot.cut != place.slot.output]
            shares = place.slot.shares
            if name in blocks and len(shares) > 1:  # vLLM repeats Mamba's one group only in floats.
                shares = tuple(replace(s, repeat=s.repeat and s.heads != 1) for s in shares)
            cuts |= {(share, step) for share in shares}
    experts = 0 if cuts_experts else model.scope.size("experts") or 0
    degrees = (n for n in range(2, min(heads, 256) + 1) if heads % n == 0 == experts % n)
    return [1, *(n for n in degrees if all(_divides(share, step, n) for share, step in cuts))]


def _divides(share: Share, step: int, degree: int) -> bool:
    if share.repeat and share.heads and degree % share.heads == 0:
        degree = share.heads
    if share.size is None:
        return step == 1
    return (share.heads or share.size) % degree == 0 and share.size % (degree * step) == 0
