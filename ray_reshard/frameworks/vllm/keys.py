"""The keys that one release of vLLM has for a model, and which ranks hold what of each."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from msgspec import structs

from ray_reshard.core import remap
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.patterns import NUMBER, pattern
from ray_reshard.core.placement import Placement
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.vllm import BLOCKS, NEWEST, RELEASES
from ray_reshard.mapping import block_map
from ray_reshard.mapping.block_map import OWN, Route, Routes
from ray_reshard.model.degrees import placement_of
from ray_reshard.model.family import family_of
from ray_reshard.model.formulas import Scope
from ray_reshard.model.structure import ANYTHING, Block, Model, Share, Slot, in_family_words
from ray_reshard.ops import spec

FUSED = ("qkv_proj", "gate_up_proj")
"""The modules that vLLM and a family, if it fuses them, have in common."""

Slots = Mapping[str, Slot]
PAD_TO = 64
SUMMED = "w2_bias"
"""The ranks' results are added, so the first has this bias, and the others have zeros."""
EXPERT_NUMBERS = ".tid2eid"
"""A table of integers. vLLM's kernels choose their width, and its loader casts to that."""
SINKS = ".attn_sink"
"""vLLM's kernels choose how far to pad them, and its loader fills only the start."""
Stages = tuple[int, ...]


class Key(NamedTuple):
    block: Block
    slot: Slot
    """Its role is that of the first of the block's tensors that it is made of."""


class Release(Routes):
    """One release's form of a model."""

    def __init__(self, model: Model, name: str, mesh: Mesh) -> None:
        # vLLM chooses its code by the config, whatever --model says.
        if (own := family_of(model.config)) and own is not model.family:
            family = structs.replace(
                model.family, lineage=own.lineage, stored_fused=own.stored_fused
            )
            model = replace(model, family=family)
        number = RELEASES.get(name, RELEASES[NEWEST])
        given = {"release": number, "ranks": mesh.axes["tp"], "stages": mesh.axes.get("pp", 1)}
        super().__init__(block_map.load(BLOCKS), model, given)
        self.name, self.mesh = name, mesh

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
        keys, alike = dict[str, Key](), dict[int, Slots]()
        for block in self.model.blocks:
            if (route := self.of(block)) is None:
                continue
            if id(block.slots) not in alike:
                alike[id(block.slots)] = self._slots(block, route)
            for name, slot in alike[id(block.slots)].items():
                keys.setdefault(route.prefix + name, Key(block, slot))
        return keys

    def find(self, key: str) -> Key | None:
        """A key that no other block has may belong to one that is kept whole."""
        below = (
            held
            for start, layers, held in self._subtrees
            if key.startswith(start) and not key.startswith(layers)
        )
        return self.keys.get(key) or next(below, None)

    def key_of(self, name: str) -> str:
        """Return the key of a block that is one tensor, such as the embedding."""
        block = self.model.places[name].block
        return next(key for key, held in self.keys.items() if held.block is block)

    def scales_beside(self, key: str) -> Iterator[str]:
        """Attention has four scales for its cache, in a module beside its last projection."""
        held = self.keys.get(key)
        if held and held.slot.role == "o_proj.weight" and not held.block.is_tower:
            modules = {"attention": "'.attn'", "latent_attention": "latent_scales"}
            for kind in modules.keys() & dict(held.block.lineage) if self.has("has_scales") else ():
                outer = key.rsplit(".", 2)[0] + self._model_scope.value(modules[kind])
                yield from (f"{outer}._{of}_scale" for of in ("q", "k", "v", "prob"))

    def cut_otherwise(self, other: "Release", keys: Iterable[str]) -> str | None:
        """Return a key that both releases have, and under which a rank holds different rows."""
        common = (key for key in keys if key in self.keys and key in other.keys)
        for key in common if self.mesh.axes["tp"] > 1 else ():
            ours, theirs = self.keys[key].slot, other.keys[key].slot
            if (ours.role, ours.cut, ours.shares) != (theirs.role, theirs.cut, theirs.shares):
                return key
        return None

    def unused(self) -> Iterator[str]:
        """Yield the names of what a model's files may have, and vLLM has no module for."""
        for block in self.model.blocks:
            for step in route.steps if (route := self.of(block)) else ():
                if isinstance(step, spec.Drop):
                    roles = {slot.role: name for name, slot in block.slots.items()}
                    yield from (block.at + roles[r] for r, _ in pattern(step.match).find(roles))

    @cached_property
    def _subtrees(self) -> list[tuple[str, tuple[str, ...], Key]]:
        """The start of each block that is kept whole, and those of the layers below it."""
        found = []
        for key, held in self.keys.items():
            if held.slot.role == ANYTHING:
                stacks = (s.prefix for s in self.model.stacks if s.prefix.startswith(held.block.at))
                layers = tuple(self._nested(held.block, prefix) for prefix in stacks)
                found.append((key.removesuffix(ANYTHING), layers, held))
        return sorted(found, key=lambda subtree: -len(subtree[0]))

    @cached_property
    def _model_scope(self) -> Scope:
        return self.scope()

    @cached_property
    def _has_tower(self) -> bool:
        return any(block.is_tower for block in self.model.blocks)

    def _nested(self, block: Block, prefix: str) -> str:
        """Beside a tower, the whole text model is one module."""
        if self.has("rebased") and block.kind != "head":
            return "model." + prefix.removeprefix(self.model.base)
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
                made[name] = name, _reshaped(slots[name], tuple(step.target))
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


def _reshaped(slot: Slot, shape: tuple[int, ...]) -> Slot:
    """The cut stays on its axis, unless all elements lie along one."""
    is_vector = slot.cut is not None and math.prod(shape) == max(shape)
    return replace(slot, shape=shape, cut=shape.index(max(shape)) if is_vector else slot.cut)


def _fused(parts: Sequence[Slot], axis: int) -> Slot:
    lengths = [(part.shape or ())[axis] for part in parts]
    total = None if None in lengths else sum(filter(None, lengths))
    shares = tuple(
        # A part that is whole on every rank, among parts that are cut, is like one repeated head.
        replace(share, heads=1, repeat=True) if part.cut is None else share
        for part in parts
        for share in part.shares
    )
    shape = tuple(total if at == axis else n for at, n in enumerate(parts[0].shape or ()))
    return replace(parts[0], shape=shape, shares=shares)


def _undivided(slot: Slot) -> Slot:
    return replace(slot, shares=(Share(slot.shape[0] if slot.shape else None, slot.role),))


def mesh_of(tp: int, pp: int) -> Mesh:
    return Mesh.of({"pp": pp, "tp": tp} if pp > 1 else {"tp": tp})


def placed(mesh: Mesh, slot: Slot | None, ndim: int, stages: Stages, pad_to: int) -> Placement:
    only = (("pp", stages),) if "pp" in mesh.names else ()
    if slot is None:
        return replace(Placement.replicated(mesh, ndim), only=only)
    return placement_of(mesh, slot, ndim, only, pad_to)


def side_by_side(slot: Slot, tp: int) -> Slot:
    """Return the slot of all the ranks' copies of a summed bias, as one tensor."""
    experts, width = slot.shape or ()
    return replace(slot, shape=(experts, width and width * tp), cut=1, shares=slot.shares[:1])


def with_zeros_beside(bias: Tensor, tp: int) -> Tensor:
    return remap.pad(bias, 1, bias.shape[1] * tp)


def stages_of(release: Release, block: Block, count: int) -> Stages:
    every = tuple(range(count))
    if block.is_tower:
        return every if release.has("tower_everywhere") else (0,)
    if block.layers and block.layer is not None:
        return (_stage_of_layer(block.layer, block.layers.count, count),)
    last = {"head": "head", "hyper_connection": "mixer"}.get(block.kind, "norm")
    end = "embedding" if block.stage == 0 else last
    return every if release.has(f"{end}_everywhere") else (every[block.stage or 0],)


def _stage_of_layer(layer: int, layers: int, stages: int) -> int:
    """The layers that are left over go to the stages just before the last."""
    each, left = divmod(layers, stages)
    for stage in range(stages - 1):
        layer -= each + (stage >= stages - 1 - left)
        if layer < 0:
            return stage
    return stages - 1
