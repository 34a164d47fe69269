"""What a framework calls each block, and how it arranges its tensors, as a list of ops.

Ops see a block's tensors under their roles. A name that begins with `/` is the framework's own,
below its name for the layer. Reading runs the same list backwards. A step's `cut` is for the
framework's own code.
"""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ray_reshard.core.documents import check_document, load_own_yaml
from ray_reshard.core.errors import LayoutError, UnsupportedError
from ray_reshard.model.family import BlockSpec, Sizes, Steps
from ray_reshard.model.formulas import Formula, Scope
from ray_reshard.model.structure import ANYTHING, Block, Model, resolved_steps
from ray_reshard.ops.spec import MapStep, Shift
from ray_reshard.sharding.spec import Strict

OWN = "/"


class Rule(Strict, frozen=True):
    """With `keep`, what no step takes keeps the family's name, and `/` is the family's module.

    With `beside`, `/` is the family's module around the layer's block of that kind.
    """

    steps: Steps = []
    when: Formula = True
    keep: bool = False
    beside: str | None = None
    leaves: list[str] = []
    """Further ones than the map's."""
    cuts: dict[str, int | str] = {}
    """What the framework cuts and the family does not: along an axis, or like another role."""


_KEPT = Rule(keep=True)


class Move(Strict, frozen=True):
    """Layers that the framework holds in another list, where `first` of them has the number 0."""

    when: Formula
    at: str
    first: Formula


class BlockMap(Strict, frozen=True):
    """The first of a block's rules whose `when` is not false counts.

    `stacks` has the framework's prefix for each of a family's stacks, and `extra` that of the
    layers past their count. Without `stacks`, all keep the family's. `unless` has the models
    that the framework would compute otherwise, each with the reason. `families` has sizes that
    hold for a family and those that extend it, where the framework treats it in its own way.
    """

    name: str
    advice: str
    blocks: dict[str, Rule | list[Rule]]
    stacks: dict[str, str] = {}
    moves: list[Move] = []
    unless: dict[str, str] = {}
    kept: Formula = False
    """The blocks that the framework takes from transformers, names and all."""
    leaves: list[str] = []
    """What it stores beside a weight, such as `bias`."""
    sizes: Sizes = {}
    families: dict[str, Sizes] = {}
    judged: list[str] = []
    """The families whose result the real framework has loaded."""
    shared: Any = None
    """A place for YAML's anchors."""


@cache
def load(file: Path) -> BlockMap:
    return check_document(load_own_yaml(file), BlockMap, file.name, LayoutError)


@dataclass(frozen=True, slots=True)
class Route:
    """The way of one block's tensors, whose names in the framework begin with `prefix`."""

    steps: tuple[MapStep, ...]
    prefix: str
    keep: bool
    leaves: frozenset[str]
    cuts: Mapping[str, int | str]


class Routes:
    """A map applied to one model. `settings` are further values for its formulas.

    Those also see the model's `blocks` and `stacks`, and a block's `stack`, `at` and `names`.
    """

    def __init__(self, block_map: BlockMap, model: Model, settings: Mapping[str, Any] = {}) -> None:
        self.map, self.model, self.settings = block_map, model, settings
        self._values = {**settings, "blocks": [*{block.kind for block in model.blocks}]}
        self._values["stacks"] = [*{block.stack for block in model.blocks}]
        inherited = (block_map.families.get(name, {}) for name in model.family.lineage)
        self._sizes = (*inherited, block_map.sizes)
        self._steps: dict[int, tuple[MapStep, ...]] = {}
        self._of_kind: dict[str, dict[str, str]] = {}
        self._shifts = True

    def for_moments(self) -> "Routes":
        """Adding a number to a weight changes none of its gradients."""
        routes = copy(self)
        routes._steps, routes._shifts = {}, False
        return routes

    def scope(self, block: Block | None = None) -> Scope:
        values = dict(self._values, stack=block and block.stack)
        if block:
            values.update(at=block.at.removeprefix(block.place), names=block.names)
        return (block or self.model).scope.given(values).inner(*self._sizes)

    def obstacle(self) -> str | None:
        """Return why the framework cannot hold the model, if it cannot."""
        for formula, reason in self.map.unless.items():
            if self.scope().truth(formula):
                return reason
        kinds = {id(block.slots): block for block in self.model.blocks if not block.optional}
        for block in kinds.values():
            # Tensors outside any block are only those of some models, unless they are required.
            counting = ("required", "unknown") if block.lineage else ("required",)
            slots = block.slots.values()
            is_needed = any(slot.presence in counting or slot.role == ANYTHING for slot in slots)
            if is_needed and self._rule(block) is None:
                return f"{self.map.name} has no place for the block {block.kind!r} at {block.at}*"
        return None

    def require_possible(self, url: str, advice: str | None = None) -> None:
        if obstacle := self.obstacle():
            raise UnsupportedError(
                f"{url} is a model of {self.model.name}, but {obstacle}. "
                f"{advice or self.map.advice}"
            )

    def of(self, block: Block) -> Route | None:
        if (found := self._rule(block)) is None:
            return None
        if found[1] is _KEPT:
            return Route((), block.at, True, frozenset(self.map.leaves), {})
        before, rule = found
        if id(block.slots) not in self._steps:
            self._steps[id(block.slots)] = self._resolved([*before, *rule.steps], block)
        prefix = self._place(block)
        prefix += block.at.removeprefix(block.place) if rule.keep else ""
        prefix += self._around(rule.beside, block) if rule.beside else ""
        leaves = frozenset((*self.map.leaves, *rule.leaves))
        return Route(self._steps[id(block.slots)], prefix, rule.keep, leaves, rule.cuts)

    def is_kept(self, block: Block) -> bool:
        return bool(self.map.kept and self.scope(block).truth(self.map.kept))

    def _place(self, block: Block) -> str:
        at, first = self.map.stacks.get(block.stack, block.place), 0
        if block.is_extra and block.layers and "extra" in self.map.stacks:
            at, first = self.map.stacks["extra"], block.layers.count
        for move in self.map.moves if block.layers else ():
            if (scope := self.scope(block)).truth(move.when):
                at, first = move.at, scope.size(move.first) or 0
        return at.replace("{layer}", str((block.layer or 0) - first))

    def _around(self, kind: str, block: Block) -> str:
        if kind not in self._of_kind:
            self._of_kind[kind] = {other.place: other.at for other in self.model.of_kind(kind)}
        inner = self._of_kind[kind].get(block.place, block.at).removeprefix(block.place)
        return inner.removesuffix(f"{kind}.")

    def _rule(self, block: Block) -> tuple[Steps, Rule] | None:
        """A block goes the way of the one that it extends, if it can be made one of those."""
        if self.map.stacks and block.stack not in self.map.stacks:
            return None
        if self.is_kept(block):
            return [], _KEPT
        before: Steps = []
        for kind, spec in block.lineage or [(block.kind, BlockSpec())]:
            rules = self.map.blocks.get(kind, [])
            for rule in rules if isinstance(rules, list) else [rules]:
                if rule.when is True or self.scope(block).truth(rule.when) is not False:
                    return before, rule
            if rules or (spec.tensors and not spec.plain):
                break
            before += spec.plain
        return None

    def _resolved(self, steps: Steps, block: Block) -> tuple[MapStep, ...]:
        made = resolved_steps(steps, self.scope(block), f"{self.map.name}'s form of {block.at}*")
        return tuple(step for step in made if self._shifts or not isinstance(step, Shift))
