"""A checkpoint bound to its model, which is what the stages pass on."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import DType
from ray_reshard.core.errors import LayoutError, ReshardError
from ray_reshard.core.patterns import FirstMatch
from ray_reshard.core.tensor import Tensor
from ray_reshard.model.building import model_of
from ray_reshard.model.check import findings_by_family, fitted, of_another_model
from ray_reshard.model.family import Family, family_names, family_of, named_family, required_family
from ray_reshard.model.findings import Findings, base_of, findings_of
from ray_reshard.model.naming import (
    Match,
    best_match,
    is_own,
    recognise,
    weight_names,
    without_inner_wrappers,
)
from ray_reshard.model.placing import Places, match_family
from ray_reshard.model.spec import Spec, spec_of_base, spec_of_own_tensors
from ray_reshard.model.structure import Model, Slot, numbered_once, one_expert_each
from ray_reshard.model.table import loaded_names
from ray_reshard.model.templates import Template, filled

Kind = Literal["linear", "experts", "embedding", "head", "router", "other"]

_BLOCK_KINDS: dict[str, Kind] = {
    "embedding": "embedding",
    "positions": "embedding",
    "head": "head",
    "score": "head",
    "router": "router",
}
# These serve every model, also one that neither a family nor the table describes.
_STACKED_EXPERTS = re.compile(r"\.experts\.\w+_proj$")
_TOWER = re.compile(
    r"(?<![^.])(\w*(vision|visual|audio|speech|image)\w*|vit|\w*modal_projector|mm_projector"
    r"|connector)(?=\.)"
)
# A router adds its bias to scores that differ by less than a 16-bit float can tell.
_ALWAYS_FLOAT32 = (
    *("*e_score_correction_bias", "*expert_bias", "*router[._]bias"),
    *("*moe.gate.bias", "*mlp.gate.bias", "*ffn.gate.bias", "*.inv_freq"),
)
_STORAGE_KEYS = frozenset({"dtype", "torch_dtype", "quantization_config"})


@dataclass(frozen=True, slots=True)
class Parameter:
    """What a weight is to its model. Casts, quantisers and adapters ask this, and not its name."""

    kind: Kind
    """`linear` is the matrix of a linear layer, and `experts` a stack of such matrices."""
    tower: str | None = None
    """The name of the module for images or sound that it lies in."""
    is_transposed: bool | None = None
    """Whether it is stored inputs by outputs, or None if that is not known."""


@dataclass(frozen=True)
class Weights:
    """A checkpoint with what is known of its model, which may be nothing."""

    checkpoint: Checkpoint
    model: Model | None = None
    """Its family's blocks, which say how tensors are cut, fused and mapped to a framework."""
    match: Match | None = None
    """The spec that it is checked against, and how its names fit that."""
    _parameters: dict[str, Parameter] = field(default_factory=dict, repr=False)

    def holding(self, checkpoint: Checkpoint) -> "Weights":
        """Return the same model with other tensors. It is bound anew only if its config differs."""
        if checkpoint is self.checkpoint:
            return self
        old, new = ((each.config or {}).items() for each in (self.checkpoint, checkpoint))
        if [i for i in old if i[0] not in _STORAGE_KEYS] != [
            i for i in new if i[0] not in _STORAGE_KEYS
        ]:
            return self.bound_anew(checkpoint)
        result = replace(self, checkpoint=checkpoint)
        if (
            checkpoint.tensors is self.checkpoint.tensors
            and "findings" in vars(self)
            and old == new
        ):
            vars(result)["findings"] = self.findings
        return result

    def bound_anew(self, checkpoint: Checkpoint) -> "Weights":
        if not (self.model or self.match):
            return Weights(checkpoint)
        result = bind(checkpoint, self.model.family if self.model else None, by_base=True)
        if result.match and self.match:
            return replace(result, match=replace(result.match, removed=self.match.removed))
        return result

    @cached_property
    def findings(self) -> Findings:
        """The tensors held against the spec. They must have the names of its files."""
        assert self.match is not None
        return findings_of(self.checkpoint, self.match.spec)

    @cached_property
    def spec(self) -> Spec:
        """The spec that its names fit, or else one that is read off its own tensors."""
        match = self._match_of_files
        return match.spec if match else spec_of_own_tensors(self.checkpoint)

    @property
    def wrapper(self) -> str:
        """What its names have before those of `spec`'s files."""
        return self._match_of_files.wrapper if self._match_of_files else ""

    @property
    def _match_of_files(self) -> Match | None:
        match = self.match
        return match if match and not (match.in_memory or match.rivals) else None

    @cached_property
    def file_names(self) -> dict[str, str]:
        """For each tensor, the name by which `spec` knows it in files."""
        names = self.checkpoint.tensors
        if self._match_of_files is None:
            return {name: name for name in names}
        respelled, wrapper = self.spec.in_files.respelled, self.wrapper
        return {n: respelled(without_inner_wrappers(n).removeprefix(wrapper)) for n in names}

    def template(self, name: str) -> Template | None:
        found = self.spec.in_files.find(self.file_names.get(name, name.removeprefix(self.wrapper)))
        return self.spec.files.get(found.pattern) if found.rest is None else None

    @cached_property
    def ties(self) -> dict[str, str]:
        """Each further name of a tied weight, with its first. Only one of them need be stored."""
        stored, ties = {own: name for name, own in self.file_names.items()}, {}
        for copy, original, holds in self.spec.ties_in_files:
            pairs = [(copy, original)]
            if "{" in original:
                found = (at for at in map(self.spec.in_files.find, stored) if at.rest is None)
                places = (at.numbers for at in found if at.pattern == original)
                pairs = [(filled(copy, at), filled(original, at)) for at in places]
            for pair in pairs:
                is_tied = pair[0] not in stored if holds is None else holds
                if is_tied and not stored.keys().isdisjoint(pair):
                    further, first = (stored.get(own, self.wrapper + own) for own in pair)
                    ties[further] = first
        return ties

    def with_tied_copies(self) -> dict[str, Tensor]:
        """Return the tensors, with each tied weight under all of its names."""
        stored = self.checkpoint.tensors
        firsts = {first: stored[copy] for copy, first in self.ties.items() if first not in stored}
        tensors = stored | firsts
        return tensors | {copy: tensors[first] for copy, first in self.ties.items()}

    def parameter(self, name: str) -> Parameter:
        key = numbered_once(name)[0]
        if key not in self._parameters:
            self._parameters[key] = self._described(name)
        return self._parameters[key]

    def live_name(self, name: str) -> str:
        """Return what a live transformers model calls a tensor."""
        if self.match is None or not self.match.spec.entries:
            return name
        spec, own = self.match.spec, without_inner_wrappers(name).removeprefix(self.match.wrapper)
        if spec.in_files.find(own).rest is None and not self.match.in_memory:
            return spec.to_memory(own)
        forms = (own, *loaded_names(spec.entries[0], own), *loaded_names(spec.entries[0], name))
        return next((f for f in forms if spec.in_memory.find(f).rest is None), spec.to_memory(own))

    def stays_float32(self, dtype: DType) -> Callable[[str], bool]:
        """Return a test of whether a float32 weight stays so when the model is cast to `dtype`."""
        is_listed = FirstMatch(
            [*_ALWAYS_FLOAT32, *(self.model.family.keep_fp32 if self.model else ())]
        )
        globs = []
        if self.match and dtype.size == 2:
            globs = self.match.spec.declared("float32")
            globs += self.match.spec.declared("float32_beside_float16") * (dtype.name == "float16")
        search = re.compile("|".join(glob.replace("*", ".*") for glob in globs) or "$^").search
        return lambda name: (
            is_listed(name) is not None or bool(globs and search(self.live_name(name)))
        )

    def required_model(self, needed_by: str, error: type[ReshardError] = LayoutError) -> Model:
        config, url = self.checkpoint.config, self.checkpoint.url
        alike = partial(similar_families, self.checkpoint)
        others = "--to hf, --to safetensors, --to dcp, --fsdp and --layout work without one."
        return self.model or model_of(
            required_family(config, url, needed_by, error, alike, others), config
        )

    def _described(self, name: str) -> Parameter:
        place, tensor = self.model and self.model.find(name), self.checkpoint.tensors.get(name)
        slot = place.slot if place and place.slot.shape else None
        ndim = tensor.ndim if tensor else len(slot.shape or ()) if slot else 0
        kind: Kind = "other"
        if place and place.block.kind in _BLOCK_KINDS:
            kind = _BLOCK_KINDS[place.block.kind]
        elif slot and slot.vocabulary:
            kind = "embedding"
        elif ndim == 3 and (slot.stacked if slot else _STACKED_EXPERTS.search(name)):
            kind = "experts"
        elif ndim == 2 and name.endswith(".weight") and self._is_linear(name, slot):
            kind = "linear"
        return Parameter(kind, tower_of(name), slot.output > slot.stacked if slot else None)

    def _is_linear(self, name: str, slot: Slot | None) -> bool:
        """The table lists a Conv1D among the others, and a family knows it for a transposed one."""
        if self.match is None or (slot and slot.output):
            return True
        spec = self.match.spec
        return spec.in_memory.find(self.live_name(name)).pattern not in spec.declared("not_linear")


def tower_of(name: str) -> str | None:
    """Return the name of the module for images or sound that a tensor lies in."""
    found = _TOWER.search(name)
    return found[0] if found else None


def bind(checkpoint: Checkpoint, given: Family | None = None, *, by_base: bool = False) -> Weights:
    """Find a checkpoint's family, and the one spec that describes it. No tensor changes.

    The table's is taken where it knows these names, unless the user gave a family's file. Then come
    the headers of --config DIR, with `by_base`, and last the family.
    """
    family = given or family_of(checkpoint.config)
    model = model_of(family, checkpoint.config, checkpoint) if family else None
    is_overruled = model and (
        not model.family.is_listed or any(b.is_unstacked for b in model.blocks)
    )
    match = None if is_overruled else recognise(checkpoint)
    if match and is_own(checkpoint, match):
        return Weights(checkpoint, model, match)
    is_given = family is not family_of(checkpoint.config)
    if by_base and not (is_given or is_overruled) and (base := base_of(checkpoint)):
        spec = spec_of_base(base, checkpoint.config or {})
        match = best_match(weight_names(checkpoint), [lambda: spec])
        if match is None:
            raise of_another_model(checkpoint)
        return Weights(checkpoint, model, match)
    return Weights(checkpoint, model, match_family(model, checkpoint) if model else None)


def similar_families(checkpoint: Checkpoint) -> list[str]:
    """Return the families that have just these tensors, the plainest first."""
    # One expert of each layer is enough to rule most out.
    names = one_expert_each(checkpoint.tensors)
    sample = replace(checkpoint, tensors={name: checkpoint.tensors[name] for name in names})
    found: list[Family] = []
    for family in sorted(map(named_family, family_names()), key=lambda each: len(each.lineage)):
        if any(other.lineage[0] in family.lineage for other in found):
            continue
        with suppress(ReshardError):
            model = model_of(family, checkpoint.config, sample)
            if not Places.of(model, sample).unknown:
                fitted(placed := Places.of(model, checkpoint))
                found += [] if findings_by_family(placed)[1] else [family]
    return [family.lineage[0] for family in found]
