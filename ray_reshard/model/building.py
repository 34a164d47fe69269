"""Building a family's model for a config. The source's names settle what that leaves open."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from msgspec import structs

from ray_reshard.core import limits
from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import LayoutError
from ray_reshard.core.parameter import Follower
from ray_reshard.core.patterns import NUMBER
from ray_reshard.core.wrappers import unwrapped
from ray_reshard.model.family import (
    Entry,
    Family,
    LayerStack,
    Stretch,
    Use,
    block_lineage,
    family_of,
)
from ray_reshard.model.formulas import Scope
from ray_reshard.model.structure import (
    Block,
    Layers,
    Model,
    Presence,
    Share,
    Slot,
    in_family_words,
    numbered_once,
    one_expert_each,
)

_LAYER = "{layer}"
_STAGES = {None: None, "first": 0, "last": -1}
_NUMBERED = re.compile(r"(.*?\.)(\d{1,9})\.")


def model_of(
    family: Family, config: Mapping[str, Any] | None, shown: Checkpoint | None = None
) -> Model:
    """Without a checkpoint that shows the family's names, every block that may exist is there."""
    return _Builder(family, config or {}, shown).model()


def _shapes_by_name(checkpoint: Checkpoint) -> dict[str, Shape]:
    states, once = checkpoint.parameters.states, {}
    tensors = checkpoint.left_out.tensors | checkpoint.tensors
    for name in one_expert_each(tensors):
        if not (state := states.get(name)) or not state.is_count:
            once[numbered_once(state.owner if state else name)[0]] = tensors[name].shape
    return {own: shape for name, shape in once.items() for own in unwrapped(name)}


def _listed(choices: str | list[str]) -> list[str]:
    return [choices] if isinstance(choices, str) else choices or [""]


class _Builder:
    def __init__(self, family: Family, config: Mapping[str, Any], shown: Checkpoint | None) -> None:
        self._family, self._config, self._sees = family, config, shown is not None
        self._shapes = _shapes_by_name(shown) if shown else {}
        self._prefix = self._held_of(_listed(family.prefix))
        self._base = self._prefix if family.base is None else family.base
        self._shapes = {self._base + n: shape for n, shape in self._shapes.items()} | self._shapes
        self._numbers: defaultdict[str, set[int]] = defaultdict(set)
        for match in filter(None, map(_NUMBERED.match, self._shapes)):
            self._numbers[match[1]].add(int(match[2]))
        self._shared: dict[object, Block] = {}

    def model(self) -> Model:
        family, config = self._family, self._config
        defaults = family.defaults if not config or family_of(config) is family else {}
        nested = config.get(family.config or "")
        text = nested if isinstance(nested, dict) else config
        scope = Scope({**defaults, **text, "top": config}, family.sizes)
        stacks, blocks = [], []
        for name, stack in family.stacks.items():
            if stack is None:
                continue
            stack = self._with_blocks(stack)
            inner = self._scope_of(stack, scope, defaults)
            if inner is None or (inner.truth(stack.when) is False and not family.loose):
                continue
            at = self._held_of([self._dotted(at) for at in _listed(stack.at)])
            if _LAYER not in at:
                blocks += self._layer(name, stack, inner, at, None, None)
                continue
            stacks.append(layers := self._layers(name, stack, inner, at.partition(_LAYER)[0]))
            for layer in range(layers.count + layers.extra):
                place = at.replace(_LAYER, str(layer))
                blocks += self._layer(name, stack, inner, place, layers, layer)
        return Model(family, config, scope, self._base, tuple(stacks), tuple(blocks))

    def _with_blocks(self, stack: LayerStack) -> LayerStack:
        if stack.like is None:
            return stack
        if (other := self._family.stacks.get(stack.like)) is None:
            raise LayoutError(f"{self._family.name} has no stack {stack.like!r}. Correct 'like'.")
        blocks, sizes = other.blocks | stack.blocks, other.sizes | stack.sizes
        tensors = other.tensors | stack.tensors
        return structs.replace(
            stack, blocks=blocks, tensors=tensors, sizes=sizes, either=other.either
        )

    def _scope_of(
        self, stack: LayerStack, text: Scope, defaults: Mapping[str, Any]
    ) -> Scope | None:
        """A tower has its own sizes, and is not there if the config has null for it."""
        if stack.config is None:
            return text.inner(stack.sizes)
        own = self._config.get(stack.config, {})
        if not isinstance(own, dict):
            return None
        return Scope({**defaults.get(stack.config, {}), **own, "top": self._config}, stack.sizes)

    def _dotted(self, at: str) -> str:
        at = at.replace("{prefix}", self._prefix)
        return at if not at or at.endswith(".") else f"{at}."

    def _held_of(self, places: list[str], outer: str = "") -> str:
        """Of the names that releases have given a module, take the longest that the source has."""
        for at in sorted(places, key=len, reverse=True) if len(places) > 1 else ():
            start = outer + at.partition(_LAYER)[0]
            if any(name.startswith(start) for name in self._shapes):
                return at
        return places[0]

    def _layers(self, name: str, stack: LayerStack, scope: Scope, prefix: str) -> Layers:
        stated, extra = scope.size(stack.count), scope.size(stack.extra) or 0
        seen = max(self._numbers[prefix], default=-1) + 1 if self._sees else 1
        count = seen if stated is None else stated
        extra = extra if stated is not None else 0
        limits.require_at_most(count + extra, limits.MAX_LAYERS, "layers", "The model")
        return Layers(name, prefix, count, extra, stated is not None and not stack.optional)

    def _layer(
        self,
        name: str,
        stack: LayerStack,
        scope: Scope,
        at: str,
        layers: Layers | None,
        layer: int | None,
    ) -> list[Block]:
        """Try both values of each flag that the config leaves open, and keep the better fit."""
        own = {} if layer is None else {"layer": layer}
        ask = scope.inner(own)
        flags = {flag: ask.truth(flag) for flag in stack.either}
        choices = [[False, True] if v is None and self._sees else [v] for v in flags.values()]
        is_extra = layers is not None and (layer or 0) >= layers.count
        blank = Block(
            *((), ask, {}, {}, name, at, at, layers, layer),
            stage=-1 if is_extra else _STAGES[stack.stage],
            optional=stack.optional or is_extra,
        )
        candidates = []
        for values in product(*choices):
            settled = {flag: v for flag, v in zip(flags, values, strict=True) if v is not None}
            candidates.append(list(self._blocks(stack, scope, settled, blank)))
        return candidates[0] if len(candidates) == 1 else max(candidates, key=self._score)

    def _score(self, blocks: list[Block]) -> int:
        return sum(
            1 + (shape == slot.shape)
            for block in blocks
            for name, slot in block.slots.items()
            if (shape := self._shapes.get(block.at + name)) is not None
        )

    def _blocks(
        self, stack: LayerStack, outer: Scope, flags: dict[str, bool], blank: Block
    ) -> Iterator[Block]:
        claimed: set[str] = set()
        own = {} if blank.layer is None else {"layer": blank.layer}
        for key, use in [*stack.blocks.items(), ("", Use("", at=""))]:
            if use is None:
                continue
            scope = outer.inner(use.sizes, flags, own)
            wanted = None if self._family.loose else scope.truth(use.when)
            if wanted is False:
                continue
            places = [self._dotted(at) for at in _listed(key if use.at is None else use.at)]
            at = self._held_of(places, blank.at)
            if unstacked := self._unstacked_at(use, at, blank):
                use, at = Use("experts", when=use.when), unstacked
                scope = outer.inner(flags, own)
            kind = (blank.stack, key, at, use.block, wanted, *flags.items())
            if (block := self._shared.get(kind)) is None:
                block = self._block(stack, use, scope, at, claimed, blank, is_sure=bool(wanted))
                if "layer" not in block.scope.asked:
                    self._shared[kind] = block
            claimed.update(at + name for name in block.slots)
            if block.slots:
                yield replace(
                    blank,
                    lineage=block.lineage,
                    scope=block.scope if block.layer == blank.layer else block.scope.inner(own),
                    names=block.names,
                    slots=block.slots,
                    at=blank.at + at,
                    is_unstacked=bool(unstacked),
                )

    def _unstacked_at(self, use: Use, at: str, blank: Block) -> str | None:
        """Quantisers store each expert as a linear layer of its own, whatever the family does."""
        at = at.removesuffix("experts.") + "experts."
        if not use.block or f"{blank.at}{at}{NUMBER}.down_proj.weight" not in self._shapes:
            return None
        return at if "experts" in dict(block_lineage(self._family, use.block)[1:]) else None

    def _block(
        self,
        stack: LayerStack,
        use: Use,
        scope: Scope,
        at: str,
        claimed: set[str],
        blank: Block,
        *,
        is_sure: bool,
    ) -> Block:
        """A stack's own tensors replace those of its blocks, and the rest are one more block."""
        family = self._family
        names = {old: self._held_of(_listed(new), blank.at + at) for old, new in use.names.items()}
        specs = block_lineage(family, use.block) if use.block else ()
        scope = scope.outer(*(spec.sizes for _, spec in specs))
        listed: dict[str, Entry | None] = {}
        for _, spec in reversed(specs):
            listed |= spec.tensors
        if not specs:
            listed = {name: entry for name, entry in stack.tensors.items() if name not in claimed}
        entries = {
            role: structs.replace(entry, when=True) if family.loose else entry
            for role, default in listed.items()
            if (entry := stack.tensors.get(at + in_family_words(role, names), default))
        }
        axis = 0 if specs else family.output_axis
        found = slots_of(entries, scope, is_sure=is_sure, output_axis=axis)
        slots: dict[str, Slot] = {in_family_words(slot.role, names): slot for slot in found}
        for module, branches in family.branches.items():
            # Where the files have a module fused, single experts still keep their branches apart.
            is_stored = isinstance(family.stored_fused, list) and module in family.stored_fused
            if branches and not (is_stored and use.block == "experts"):
                slots = dict(fused(slots, module, branches)) | slots
        return replace(blank, lineage=specs, scope=scope, names=names, slots=slots)


def slots_of(
    entries: Mapping[str, Entry], scope: Scope, *, is_sure: bool, output_axis: int = 0
) -> Iterator[Slot]:
    """Yield each entry that the config does not rule out, and its bias."""
    for role, entry in entries.items():
        if (wanted := scope.truth(entry.when)) is False:
            continue
        presence: Presence = "required" if wanted and is_sure else "unknown"
        presence = "optional" if scope.truth(entry.optional) else presence
        slot = _slot(role, entry, scope, presence, output_axis)
        yield slot
        name = Follower(role, "bias").name
        if (role.endswith("weight") or entry.bias is not None) and name not in entries:
            yield _bias(name, slot, None if entry.bias is None else scope.truth(entry.bias))


def _slot(role: str, entry: Entry, scope: Scope, presence: Presence, output_axis: int) -> Slot:
    if entry.shape is None:
        return Slot(role, None, presence, stacked=entry.stacked)
    lengths, cut, output = list(entry.shape), entry.cut, int(entry.stacked)
    if len(lengths) == 2 + entry.stacked and not entry.vocabulary:
        if scope.truth("transposed"):
            lengths[-2:] = lengths[:-3:-1]
            cut, output = cut if cut is None else 2 * output + 1 - cut, output + 1
        else:
            output += output_axis
    along = None if not lengths else lengths[output if cut is None else cut]
    whole = Stretch("None" if along is None else along, entry.heads, entry.repeat)
    shares = tuple(
        Share(
            scope.size(part.size),
            str(part.size),
            scope.size(part.heads) or None,
            bool(scope.truth(part.repeat)),
            None if part.heads is None or scope.size(part.heads) else scope.lacking(part.heads),
        )
        for part in entry.sections or [whole]
    )
    shape = tuple(map(scope.size, lengths))
    slot = Slot(role, shape, presence, cut, shares, output, entry.vocabulary, entry.stacked)
    return slot if entry.schemes is None else replace(slot, schemes=tuple(entry.schemes))


def _bias(role: str, weight: Slot, is_wanted: bool | None) -> Slot:
    """One that is added after the ranks' sum is whole."""
    presence: Presence = "unknown" if is_wanted is None else "absent"
    if is_wanted or weight.presence == "optional":
        presence = weight.presence
    shape = weight.shape and (*weight.shape[: weight.stacked], weight.shape[weight.output])
    axis = int(weight.stacked)
    cut = axis if weight.cut == weight.output else None
    return replace(weight, role=role, shape=shape, presence=presence, cut=cut, output=axis)


def fused(
    slots: Mapping[str, Slot], module: str, branches: Sequence[str]
) -> Iterator[tuple[str, Slot]]:
    """Yield what the branches that lie side by side in a block would be as one module."""
    for name, first in slots.items():
        outer, found, leaf = f".{name}".rpartition(f".{branches[0]}.")
        if not found or leaf not in ("weight", "bias") or not first.shape:
            continue
        *names, joined = (f"{outer}.{branch}.{leaf}"[1:] for branch in (*branches, module))
        parts = [
            slots[n] for n in names if n in slots and len(slots[n].shape or ()) == len(first.shape)
        ]
        if len(parts) == len(names) and len(first.shape) == 1 + (leaf == "weight"):
            lengths = [part.shape[first.output] for part in parts if part.shape]
            total = None if None in lengths else sum(filter(None, lengths))
            shape = (*first.shape[: first.output], total, *first.shape[first.output + 1 :])
            shares = tuple(share for part in parts for share in part.shares)
            slot = replace(first, role=joined, shape=shape, shares=shares, branches=tuple(names))
            yield joined, replace(slot, presence="optional")
