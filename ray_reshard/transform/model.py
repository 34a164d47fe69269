"""A preset with the sizes of one config: which tensors there are, and how each may be cut."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ray_reshard.transform.preset import Entry, Formula, Preset
from ray_reshard.transform.spec import Fuse
from ray_reshard.transform.wrappers import unwrapped

_NUMBER = re.compile(r"\.(\d{1,9})\.")
_SCALE_SUFFIXES = ("_scale", "_scale_inv")


@dataclass(frozen=True, slots=True)
class Slot:
    """What the model holds under one name, in every layer. A length of None is not known."""

    stage: int | None
    """The pipeline stage, 0 or -1, or None inside a layer."""
    shape: tuple[int | None, ...] | None
    cut: int | None = None
    branches: tuple[Entry, ...] = ()
    """The entry, or those that it is fused from."""
    is_scale: bool = False

    @property
    def is_vocabulary(self) -> bool:
        return self.cut is not None and any(entry.vocabulary for entry in self.branches)


def template_of(name: str) -> tuple[str, list[str]]:
    """Return a name with `{n}` for its layer and expert numbers, and those numbers."""
    parts = _NUMBER.split(name)
    return ".{n}.".join(parts[::2]), parts[1::2]


class Model:
    def __init__(self, preset: Preset, config: Mapping[str, Any] | None) -> None:
        self.preset, self.config = preset, config or {}
        self._sizes = {key: n for key, n in self.config.items() if type(n) is int and n >= 0}
        for name, choices in preset.sizes.items():
            sizes = map(self.size, choices if isinstance(choices, list) else [choices])
            if (size := next((size for size in sizes if size is not None), None)) is not None:
                self._sizes[name] = size
        self._slots = dict(self._weights())
        for name, slot in list(self._slots.items()):
            if name.endswith(".weight"):
                self._slots = self._followers(name, slot) | self._slots
        self._found: dict[str, Slot | None] = {}

    def size(self, formula: Formula) -> int | None:
        """Work out a sum of products and quotients, if the config has all that it names."""
        total = 0
        for term in str(formula).split(" + "):
            words, value = ["*", *term.split()], 1
            for sign, word in zip(words[::2], words[1::2], strict=True):
                factor = int(word) if word.isdecimal() else self._sizes.get(word)
                if factor is None or (sign == "//" and not factor):
                    return None
                value = value * factor if sign == "*" else value // factor
            total += value
        return total

    def config_key(self, formula: Formula) -> str:
        """Return what the config calls one of the preset's sizes."""
        choices = self.preset.sizes.get(str(formula), formula)
        return str(choices[0] if isinstance(choices, list) and choices else choices)

    @property
    def is_tied(self) -> bool:
        tied = self.preset.tied
        return bool(tied and self.config.get("tie_word_embeddings", tied.default))

    def slot(self, template: str) -> Slot | None:
        if template not in self._found:
            name = self.own_name(template)
            self._found[template] = self._slots[self.full_name(name)] if name else None
        return self._found[template]

    def own_name(self, name: str) -> str | None:
        """Return a known name without its wrappers. That of a bare base model stays bare."""
        known = (n for n in unwrapped(name) if self.full_name(template_of(n)[0]) in self._slots)
        return next(known, None)

    def full_name(self, name: str) -> str:
        """Add the prefix that a base model without a head leaves out."""
        return self.preset.base + name if self.preset.base + name in self._slots else name

    def fusions(self) -> list[Fuse]:
        """Return the steps that fuse the branches, with sections where the config tells them."""
        steps = []
        for fused, branches in self.preset.branches.items():
            slots = (s for name, s in self._slots.items() if name.endswith(f".{fused}.weight"))
            if branches and (slot := next(slots, None)):
                sources = [f"*.{branch}.weight" for branch in branches]
                sections = self.sections(slot)
                steps.append(Fuse(sources, f"*.{fused}.weight", self.preset.output_axis, sections))
        return steps

    def sections(self, slot: Slot) -> list[int] | None:
        """Return the proportions of a slot's branches. Equal formulas need no config."""
        lengths = [(e.shape or [1, 1])[self.preset.output_axis] for e in slot.branches]
        if len(set(lengths)) == 1:
            return [1] * len(lengths)
        sizes = [size for size in map(self.size, lengths) if size]
        return sizes if len(sizes) == len(lengths) else None

    def _weights(self) -> Iterator[tuple[str, Slot]]:
        preset = self.preset
        in_layers = {f"{preset.layers}.{{n}}.{name}": entry for name, entry in preset.layer.items()}
        for stage, entries in ((0, preset.first), (None, in_layers), (-1, preset.last)):
            for name, entry in entries.items():
                if entry is not None:
                    shape = None if entry.shape is None else tuple(map(self.size, entry.shape))
                    slot = Slot(stage, shape, entry.cut, (entry,))
                    yield name, slot
                    yield from self._fused(name, slot, entries)

    def _fused(
        self, name: str, slot: Slot, entries: Mapping[str, Entry | None]
    ) -> Iterator[tuple[str, Slot]]:
        axis = self.preset.output_axis
        for fused, branches in self.preset.branches.items():
            if not branches or not name.endswith(f".{branches[0]}.weight"):
                continue
            module = name.removesuffix(f"{branches[0]}.weight")
            found = (entries.get(f"{module}{branch}.weight") for branch in branches)
            parts = tuple(entry for entry in found if entry and len(entry.shape or ()) == 2)
            if slot.shape and len(parts) == len(branches):
                length = self.size(" + ".join(str(e.shape[axis]) for e in parts if e.shape))
                shape = (*slot.shape[:axis], length, *slot.shape[axis + 1 :])
                yield f"{module}{fused}.weight", replace(slot, shape=shape, branches=parts)

    def _followers(self, name: str, slot: Slot) -> dict[str, Slot]:
        """Any weight may have a bias and scales. A bias that is added after the sum is whole."""
        module, shape = name.removesuffix("weight"), slot.shape
        axis = (
            self.preset.output_axis if shape and len(shape) == 2 and not slot.is_vocabulary else 0
        )
        bias = replace(slot, shape=shape and (shape[axis],), cut=0 if slot.cut == axis else None)
        scales = {name + end: Slot(slot.stage, None, is_scale=True) for end in _SCALE_SUFFIXES}
        return {f"{module}bias": bias, f"{module}input_scale": Slot(slot.stage, ()), **scales}
