"""The keys of one release's model, each with its shape and cut, which follow from its parts'."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from msgspec import structs

from ray_reshard.core.patterns import NUMBER, pattern
from ray_reshard.frameworks.vllm import BLOCKS, RELEASES
from ray_reshard.mapping import block_map
from ray_reshard.mapping.block_map import OWN, Route, Routes
from ray_reshard.model.family import family_of
from ray_reshard.model.formulas import Scope
from ray_reshard.model.structure import ANYTHING, Block, Model, Share, Slot, in_family_words
from ray_reshard.ops import spec

FUSED = ("qkv_proj", "gate_up_proj")
"""The modules that vLLM and a family, if it fuses them, have in common."""

_SCALED = {"attention": ".attn", "latent_attention": ".mla_attn"}

Slots = Mapping[str, Slot]


class Key(NamedTuple):
    block: Block
    slot: Slot
    """Its role is that of the first of the block's tensors that it is made of."""


class Release(Routes):
    """One release's form of a model."""

    def __init__(self, model: Model, name: str, stages: int = 1) -> None:
        # vLLM chooses its code by the config, whatever --model says.
        if (own := family_of(model.config)) and own is not model.family:
            family = structs.replace(
                model.family, lineage=own.lineage, stored_fused=own.stored_fused
            )
            model = replace(model, family=family)
        given = {"release": RELEASES[name], "stages": stages}
        super().__init__(block_map.load(BLOCKS), model, given)
        self.name = name

    def __str__(self) -> str:
        return self.name.replace("vllm-", "vLLM ")

    def has(self, trait: str) -> bool:
        return bool(self._model_scope.truth(trait))

    def of(self, block: Block) -> Route | None:
        if is_for_drafts(block) or (route := super().of(block)) is None:
            return None
        return replace(route, prefix=self._nested(block, route.prefix))

    @cached_property
    def keys(self) -> dict[str, Key]:
        keys, alike = {}, dict[int, Slots]()
        for block in self.model.blocks:
            if (route := self.of(block)) is None:
                continue
            if id(block.slots) not in alike:
                alike[id(block.slots)] = self._slots(block, route)
            for name, slot in alike[id(block.slots)].items():
                keys[route.prefix + name] = Key(block, slot)
        return keys

    def find(self, key: str) -> Key | None:
        """A key that no other block has may belong to one that is kept whole."""
        below = (held for start, held in self._subtrees if key.startswith(start))
        return self.keys.get(key) or next(below, None)

    def key_of(self, name: str) -> str:
        """Return the key of a block that is one tensor, such as the embedding."""
        block = self.model.places[name].block
        return next(key for key, held in self.keys.items() if held.block is block)

    def scales_beside(self, key: str) -> Iterator[str]:
        """Attention has four scales for its cache, in a module beside its last projection."""
        held = self.keys.get(key)
        if held and held.slot.role == "o_proj.weight" and not held.block.is_tower:
            kinds = dict(held.block.lineage) if self.has("has_scales") else {}
            for module in (_SCALED[kind] for kind in kinds if kind in _SCALED):
                outer = key.rsplit(".", 2)[0] + module * self.has("wraps_attention")
                yield from (f"{outer}._{of}_scale" for of in ("q", "k", "v", "prob"))

    def unused(self) -> Iterator[str]:
        """Yield the names of what a model's files may have, and vLLM has no module for."""
        for block in self.model.blocks:
            for step in route.steps if (route := self.of(block)) else ():
                if isinstance(step, spec.Drop):
                    roles = {slot.role: name for name, slot in block.slots.items()}
                    yield from (block.at + roles[r] for r, _ in pattern(step.match).find(roles))

    @cached_property
    def _subtrees(self) -> list[tuple[str, Key]]:
        found = ((key, held) for key, held in self.keys.items() if held.slot.role == ANYTHING)
        starts = [(key.removesuffix(ANYTHING), held) for key, held in found]
        return sorted(starts, key=lambda start: -len(start[0]))

    @cached_property
    def _model_scope(self) -> Scope:
        return self.scope()

    @cached_property
    def _has_tower(self) -> bool:
        return any(block.is_tower for block in self.model.blocks)

    def _nested(self, block: Block, prefix: str) -> str:
        """Beside a tower, the whole text model is one module."""
        if not self._has_tower:
            return prefix
        if block.is_tower:
            return prefix.removeprefix("model.")
        parts = prefix.split(".")
        while parts[0] in ("model", "language_model"):
            del parts[0]
        return f"language_model.{'model.' * (block.kind != 'head')}{'.'.join(parts)}"

    def _slots(self, block: Block, route: Route) -> Slots:
        plain = (s for s in block.slots.values() if not s.branches and s.presence != "absent")
        slots: Slots = {slot.role.replace(NUMBER, "0"): slot for slot in plain}
        if self.is_kept(block):
            slots = {role: replace(slot, cut=None) for role, slot in slots.items()}
        slots = {**slots, **{role: _cut(slots, role, how) for role, how in route.cuts.items()}}
        for step in route.steps:
            slots = _after(step, slots, block.scope.size("experts"))
        named = {
            name.removeprefix(OWN)
            if name.startswith(OWN)
            else in_family_words(name, block.names): slot
            for name, slot in slots.items()
            if route.keep or name.startswith(OWN)
        }
        if self.has("borrowed") and FUSED[1] in stored_fused(self.model):
            # It takes a gate_up_proj that transformers has fused for one plain projection.
            named |= {n: _undivided(s) for n, s in named.items() if n.startswith(FUSED[1])}
        return named


def stored_fused(model: Model) -> list[str]:
    stored = model.family.stored_fused
    return [m for m in FUSED if stored is True or m in (stored or ())]


def is_for_drafts(block: Block) -> bool:
    """Layers for multi-token prediction are another model to vLLM."""
    return block.is_extra or block.stack.startswith("mtp")


def _after(step: spec.MapStep, slots: Slots, experts: int | None) -> Slots:
    """Return what an op makes of some tensors, as far as their shapes and cuts go."""
    made: dict[str, tuple[str, Slot]] = {}
    match step:
        case spec.Rename() | spec.Stack():
            for name, captures in pattern(step.source).find(slots):
                slot = (
                    _stacked(slots[name], experts) if isinstance(step, spec.Stack) else slots[name]
                )
                made[name] = pattern(step.target).fill(captures), slot
        case spec.Drop():
            dropped = dict(pattern(step.match).find(slots))
            return {name: slot for name, slot in slots.items() if name not in dropped}
        case spec.Untie():
            originals = pattern(step.original).find(slots)
            return {**slots, **{pattern(step.copy).fill(at): slots[n] for n, at in originals}}
        case spec.Transpose():
            made = {n: (n, _transposed(slots[n])) for n, _ in pattern(step.match).find(slots)}
        case spec.Reshape():
            for name, _ in pattern(step.match).find(slots):
                made[name] = name, replace(slots[name], shape=tuple(step.target))
        case spec.Fuse():
            for leaf in (".weight", ".bias"):
                *names, fused = (n.replace(".weight", leaf) for n in (*step.source, step.target))
                if all(name in slots for name in names):
                    made |= dict.fromkeys(
                        names, (fused, _fused([slots[n] for n in names], step.axis))
                    )
    return dict(made.get(name, (name, slot)) for name, slot in slots.items())


def _cut(slots: Slots, role: str, how: int | str) -> Slot:
    slot = slots.get(role) or Slot(role, None, "optional")
    if isinstance(how, int):
        return replace(slot, cut=how)
    return replace(slot, cut=slots[how].cut, shares=slots[how].shares)


def _stacked(slot: Slot, count: int | None) -> Slot:
    cut = None if slot.cut is None else slot.cut + 1
    return replace(slot, shape=(count, *(slot.shape or ())), cut=cut, stacked=True)


def _transposed(slot: Slot) -> Slot:
    *outer, rows, columns = slot.shape or ()
    cut = None if slot.cut is None else 2 * len(outer) + 1 - slot.cut
    return replace(slot, shape=(*outer, columns, rows), cut=cut)


def _fused(parts: Sequence[Slot], axis: int) -> Slot:
    lengths = [(part.shape or ())[axis] for part in parts]
    total = None if None in lengths else sum(filter(None, lengths))
    shares = tuple(share for part in parts for share in part.shares)
    shape = tuple(total if at == axis else n for at, n in enumerate(parts[0].shape or ()))
    return replace(parts[0], shape=shape, shares=shares)


def _undivided(slot: Slot) -> Slot:
    return replace(slot, shares=(Share(slot.shape[0] if slot.shape else None, slot.role),))
