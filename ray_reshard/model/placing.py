"""A checkpoint's tensors in the blocks of a family, and that family as a spec to check them by."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.patterns import NUMBER
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.wrappers import may_be_training_state, unwrapped
from ray_reshard.model.formulas import Values
from ray_reshard.model.naming import Match, best_match, weight_names
from ray_reshard.model.spec import LANGUAGE_HEADS, Spec
from ray_reshard.model.structure import (
    ANYTHING,
    Block,
    Model,
    Place,
    Slot,
    numbered_once,
    one_expert_each,
)
from ray_reshard.model.templates import RULED_OUT, Lengths, Loop, Template

_EXPERT = ".experts.{n}."
_LAYER = "{i}"


@dataclass(frozen=True, slots=True)
class Places:
    """Where each tensor belongs in a model, which tells how it is cut."""

    model: Model
    checkpoint: Checkpoint
    places: dict[str, Place] = field(default_factory=dict)
    """An optimizer's tensor has the place of its weight."""
    experts: dict[str, int] = field(default_factory=dict)
    """The number of each tensor that is one expert's."""
    alike: dict[tuple[Slot, str | None, Shape], list[str]] = field(default_factory=dict)
    """All but step counts, by slot, leaf and shape."""
    loose: list[str] = field(default_factory=list)
    """Single numbers that belong to the training, and to no weight."""
    unknown: list[str] = field(default_factory=list)

    @staticmethod
    def of(model: Model, checkpoint: Checkpoint) -> "Places":
        found, states = Places(model, checkpoint), checkpoint.parameters.states
        of_experts: dict[tuple[str, str], Place] = {}  # A layer's experts share their place.
        for name, tensor in checkpoint.tensors.items():
            state = states.get(name)
            weight = state.owner if state else name
            layer, _, inner = weight.partition(".experts.")
            number, _, leaf = inner.partition(".")
            is_expert = number.isdecimal() and len(number) < 10
            place = of_experts.get((layer, leaf)) if is_expert else None
            if place := place or model.find(weight):
                found.places[name] = place
                if not (state and state.is_count):
                    found.alike.setdefault((place.slot, place.leaf, tensor.shape), []).append(name)
                if is_expert and _EXPERT in place.name:
                    found.experts[name], of_experts[layer, leaf] = int(number), place
            elif tensor.size == 1 and (state.is_count if state else may_be_training_state(name)):
                found.loose.append(name)
            else:
                found.unknown.append(name)
        return found

    def spelling(self) -> tuple[str, bool]:
        """Return the wrapper around the model's names, and whether they lack its base prefix."""
        states = self.checkpoint.parameters.states
        inner = (n for n, place in self.places.items() if place.name.startswith(self.model.base))
        for name in sorted(inner, key=states.__contains__)[:1]:
            weight = states[name].owner if name in states else name
            own = self.model.own_name(weight)
            wrapper = weight.removesuffix(own) if weight.endswith(own) else ""
            return wrapper, not own.startswith(self.model.base)
        return "", False

    def weights(self, *, is_bare: bool) -> dict[str, Tensor]:
        """Return the weights under the family's own names, and the unknown tensors unwrapped.

        An optimizer's state stands for its weight only in a checkpoint without weights.
        """
        tensors, states = self.checkpoint.tensors, self.checkpoint.parameters.states
        base, named = self.model.base, {}
        kinds = (
            n for (slot, leaf, _), n in self.alike.items() if not leaf and slot.role != ANYTHING
        )
        described = list(chain.from_iterable(kinds))
        for name in [name for name in described if name not in states] or described:
            own = self.places[name].name
            if NUMBER in own:
                weight = states[name].owner if name in states else name
                own = own.replace(
                    NUMBER, str(self.experts.get(name) or numbered_once(weight)[1] or 0)
                )
            named[own] = tensors[name]
        # Among these may be layers past the config's count.
        for name in (name for name in self.unknown if name not in states):
            named.setdefault(base + [*unwrapped(name)][-1].removeprefix(base), tensors[name])
        return {own.removeprefix(base * is_bare): tensor for own, tensor in named.items()}


def spec_of_family(model: Model, names: Iterable[str], *, is_bare: bool = False) -> Spec:
    """Describe a family's model as the table describes a type. A bare model lacks the base prefix.

    `names` show which layers have experts, and which head the model has.
    """
    held = [place for name in names if (place := model.find(name))]
    sparse = {place.block.place for place in held if _EXPERT in place.name}
    has_score = any(place.block.kind == "score" for place in held)
    match model.config.get("architectures"):
        case [str(architecture), *_] if not architecture.endswith(LANGUAGE_HEADS):
            needs_head = False
        case _:
            needs_head = not (has_score or is_bare)
    values, strip = Values({}, {}), model.base * is_bare
    templates: dict[str, Template] = {}
    by_layer: defaultdict[str, dict[int, Template]] = defaultdict(dict)
    shared: dict[tuple[str, Slot, str | None], Template] = {}
    conditions: dict[object, str] = {}
    ignored = []

    def together(*key: object) -> str:
        """Tensors under one condition that no config settles must all be there, or none."""
        return conditions.setdefault(key, f"together_{len(conditions)}")

    def condition(block: Block, name: str, slot: Slot) -> str | None:
        if slot.presence == "absent":
            return RULED_OUT
        if block.is_extra and _EXPERT in name and slot.presence == "required":
            return together(block)
        is_spare = name == model.head and not needs_head
        if block.optional or is_spare or slot.presence == "optional":
            return "?"
        if slot.presence == "unknown":
            return "?" if slot.shape is None else together(slot, block.place in sparse)
        return None

    for block in model.blocks:
        at, loops = block.at, tuple[Loop, ...]()
        if layers := block.layers:
            at = layers.prefix + _LAYER + at.removeprefix(f"{layers.prefix}{block.layer}")
            listed = layers.prefix.removeprefix(strip).removesuffix(".")
            loops = (Loop(listed, layers.count if layers.is_counted else None, extra=layers.extra),)
        at = at.removeprefix(strip)
        for local, slot in block.slots.items():
            if slot.role == ANYTHING:
                inner = [s.prefix for s in model.stacks if s.prefix.startswith(block.at)]
                others = "".join(f"(?!{re.escape(p.removeprefix(strip))})" for p in inner)
                ignored.append(f"^{others}{re.escape(block.at.removeprefix(strip))}")
                continue
            name, when = at + local, condition(block, block.at + local, slot)
            if (name, slot, when) not in shared:
                count = block.scope.size("experts") if _EXPERT in name else None
                numbered = (Loop(name.partition(f".{NUMBER}")[0], count),) if NUMBER in name else ()
                shared[name, slot, when] = Template(
                    name,
                    _lengths(slot),
                    values,
                    when,
                    (*loops, *numbered),
                    vocabulary=slot.cut if slot.vocabulary else None,
                    joins=tuple(at + branch for branch in slot.branches),
                )
            templates[name] = shared[name, slot, when]
            if block.layer is not None:
                by_layer[name][block.layer] = templates[name]
    ties = [(model.tied[0], model.tied[1].removeprefix(strip), True)] if model.tied else []
    described = (replace(t, by_layer=by_layer.get(name, {})) for name, t in templates.items())
    return Spec.of_files(model.name, model.config, described, ties, ignored)


def match_family(model: Model, checkpoint: Checkpoint) -> Match | None:
    """Return how a checkpoint's names fit a family, with the base prefix or without it."""
    names = weight_names(checkpoint)
    sample = one_expert_each((*names, *checkpoint.left_out.tensors))
    forms = (False, True) if model.base else (False,)
    return best_match(names, (partial(spec_of_family, model, sample, is_bare=b) for b in forms))


def _lengths(slot: Slot) -> tuple[Lengths, ...] | None:
    return None if slot.shape is None else tuple(() if n is None else (n,) for n in slot.shape)
