"""A family with the sizes of one config: its blocks, and each tensor's shape and cut."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import msgspec

from ray_reshard.core.errors import LayoutError
from ray_reshard.core.parameter import follower
from ray_reshard.core.patterns import NUMBER
from ray_reshard.core.wrappers import unwrapped
from ray_reshard.model.family import BlockSpec, Family, Steps
from ray_reshard.model.formulas import Scope
from ray_reshard.model.spec import ties_head
from ray_reshard.model.table import TIE
from ray_reshard.ops.spec import MapStep

Presence = Literal["required", "optional", "unknown", "absent"]
"""`unknown` is for the config to say, which it does not. `absent` is a bias that it rules out."""


@dataclass(frozen=True, slots=True)
class Share:
    """A stretch of the cut dimension. `lacks` is the config's key that would give its heads."""

    size: int | None
    formula: str
    heads: int | None = None
    repeat: bool = False
    lacks: str | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Slot:
    """One expected tensor, or with `{n}` in its role one for each expert. None is not known."""

    role: str
    shape: tuple[int | None, ...] | None
    presence: Presence
    cut: int | None = None
    shares: tuple[Share, ...] = ()
    output: int = 0
    """The axis along which a bias runs and branches are fused."""
    vocabulary: bool = False
    stacked: bool = False
    branches: tuple[str, ...] = ()
    """If it is fused, the names in its block of the tensors that it joins."""
    schemes: tuple[str, ...] | None = None
    """The only ones that --quantize may round it to."""

    @property
    def proportions(self) -> list[int] | None:
        """Those of the shares. Equal formulas need no config."""
        if len({share.formula for share in self.shares}) == 1:
            return [1] * len(self.shares)
        sizes = [share.size for share in self.shares if share.size]
        return sizes if len(sizes) == len(self.shares) else None


def in_family_words(role: str, names: Mapping[str, str]) -> str:
    """Return a role as a family spells it. The keys of `names` are whole dotted parts."""
    for old, new in names.items():
        before, found, after = f".{role}.".partition(f".{old}.")
        if found:
            return f"{before}.{new}.{after}"[1:-1]
    return role


_NUMBER = re.compile(r"\.(\d{1,9})\.")
_NUMBERS = ("sections", "groups", "head_size")
_LENGTHS = {"reshape": ("from", "to"), "pad": ("from", "to"), "trim": ("from", "to")}
ANYTHING = "*"
"""The role that stands for every tensor below a block that no other block has."""


def numbered_once(name: str) -> tuple[str, int | None]:
    """Return a name with `{n}` for its numbers after the layer's, and the first of those."""
    parts = _NUMBER.split(name)
    if len(parts) < 5:
        return name, None
    return f"{parts[0]}.{parts[1]}.{f'.{NUMBER}.'.join(parts[2::2])}", int(parts[3])


def one_expert_each(names: Iterable[str]) -> list[str]:
    """Return one of each set of names that differ only in an expert's number."""
    parts = ((*name.partition(".experts."), name) for name in names)
    return [
        *{(layer, inner.lstrip("0123456789")): name for layer, _, inner, name in parts}.values()
    ]


def template_of(name: str) -> str:
    return _NUMBER.sub(f".{NUMBER}.", name)


@dataclass(frozen=True, slots=True, eq=False)
class Layers:
    """A stack whose names are `prefix`, a number and a dot. `extra` more may follow `count`."""

    stack: str
    prefix: str
    count: int
    extra: int
    is_counted: bool
    """Whether the config states the count, and the stack must be there."""


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """One module of the model. Layers of one kind share their `slots`, which are by name."""

    lineage: tuple[tuple[str, BlockSpec], ...]
    scope: Scope
    names: Mapping[str, str]
    slots: Mapping[str, Slot]
    stack: str
    place: str
    """What all names of its layer, or of its stack, begin with."""
    at: str
    layers: Layers | None
    layer: int | None
    stage: int | None
    """0 or -1, or None if its layer's number decides."""
    optional: bool
    is_unstacked: bool = False
    """Whether these are experts that the source has one by one, where the family stacks them."""

    @property
    def kind(self) -> str:
        return self.lineage[0][0] if self.lineage else "tensors"

    @property
    def is_extra(self) -> bool:
        return self.layers is not None and (self.layer or 0) >= self.layers.count

    @property
    def is_tower(self) -> bool:
        return self.stack.startswith(("vision", "audio"))


class Place(NamedTuple):
    """Where a name belongs. With a `leaf`, it is a scale or the like of the slot's weight."""

    block: Block
    slot: Slot
    name: str
    """The model's own, in full."""
    leaf: str | None = None
    wrappers: int = 0


@dataclass(frozen=True, eq=False)
class Model:
    family: Family
    config: Mapping[str, Any]
    scope: Scope
    base: str
    """What the names of a model without a head leave out."""
    stacks: tuple[Layers, ...]
    blocks: tuple[Block, ...]
    _found: dict[str, Place] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.family.name

    @cached_property
    def places(self) -> dict[str, Place]:
        return {
            block.at + name: Place(block, slot, block.at + name)
            for block in self.blocks
            for name, slot in block.slots.items()
        }

    def find(self, name: str) -> Place | None:
        """Return the place of a name, which may have wrappers or lack the base."""
        key = numbered_once(name)[0]
        if (place := self._found.get(key)) is None:
            place = self._search(name)
            if place and (key == name or NUMBER in place.name):
                self._found[key] = place
        return place

    def own_name(self, name: str) -> str:
        """Remove a known name's wrappers. That of a bare base model stays bare."""
        place = self.find(name)
        return [*unwrapped(name)][place.wrappers] if place else name

    def _search(self, name: str) -> Place | None:
        forms = [
            (n, full) for n, own in enumerate(unwrapped(name)) for full in (self.base + own, own)
        ]
        for wrappers, full in forms:
            for key in dict.fromkeys((full, numbered_once(full)[0], template_of(full))):
                if place := self.places.get(key):
                    return place._replace(wrappers=wrappers)
                if (of := follower(key, self.places)) and of.kind != "bias":
                    return self.places[of.weight]._replace(leaf=of.leaf, wrappers=wrappers)
        for wrappers, full in forms:
            for place in self._subtrees:
                inner = (s.prefix for s in self.stacks if s.prefix.startswith(place.block.at))
                if full.startswith(place.block.at) and not full.startswith(tuple(inner)):
                    return place._replace(name=full, wrappers=wrappers)
        return None

    @cached_property
    def _subtrees(self) -> list[Place]:
        found = (place for place in self.places.values() if place.slot.role == ANYTHING)
        return sorted(found, key=lambda place: -len(place.block.at))

    def of_kind(self, kind: str) -> Iterator[Block]:
        return (block for block in self.blocks if kind in dict(block.lineage))

    @cached_property
    def head(self) -> str | None:
        return self._end("head")

    @cached_property
    def embedding(self) -> str | None:
        return self._end("embedding")

    def _end(self, kind: str) -> str | None:
        blocks = (block for block in self.blocks if block.kind == kind and block.layer is None)
        own = next((block.at + next(iter(block.slots)) for block in blocks if block.slots), None)
        return getattr(self.family.tied, kind, None) or own

    @cached_property
    def tied(self) -> tuple[str, str] | None:
        """The names of the head and of the embedding, if they are one weight."""
        if not (self.family.tied and self.head and self.embedding):
            return None
        is_tied = ties_head(self.config)
        if is_tied is None:
            is_tied = self.config[TIE] if TIE in self.config else self.scope.truth(TIE)
        if is_tied is None:
            is_tied = self.family.tied.default
        if is_tied is None and (entry := self.family.nearest_type):
            is_tied = entry.defaults.get(TIE)
        return (self.head, self.embedding) if is_tied else None


def resolved_steps(steps: Steps, scope: Scope, needed_by: str) -> list[MapStep]:
    """Return ops with numbers in place of their formulas, without those whose `when` is false."""

    def number(formula: Any) -> Any:
        if isinstance(formula, list):
            return list(map(number, formula))
        if isinstance(formula, str) and (size := scope.size(formula)):
            return size
        if isinstance(formula, str):
            raise LayoutError(
                f"{needed_by} depends on {scope.lacking(formula)}, which the config does not "
                "give. Give the model's own with --config."
            )
        return formula

    plain = [
        {
            key: number(value) if key in (*_NUMBERS, *_LENGTHS.get(step["op"], ())) else value
            for key, value in step.items()
            if key not in ("when", "cut")
        }
        | ({"by": scope.value(step["by"])} if "by" in step else {})
        for step in steps
        if scope.truth(step.get("when", True))
    ]
    return msgspec.convert(plain, list[MapStep])
