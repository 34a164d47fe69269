"""Layouts from --tp, --pp, --ep and --fsdp, read off the model's expected parameters."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from ray_reshard.core import limits
from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import LayoutError
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import Placement, Section
from ray_reshard.model.forms import stored_once, tied_names, with_head_copy
from ray_reshard.model.placing import Places
from ray_reshard.model.structure import Block, Model, Slot
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.cut_checks import by_sections, require_sound_cuts
from ray_reshard.sharding.norms import require_uncut
from ray_reshard.sharding.rules import mesh_of
from ray_reshard.sharding.scales import placed_as_weights
from ray_reshard.sharding.spread import Only, dealt

_LARGEST_SUGGESTED = 256
_COUNT = Slot("a step count", None, "optional")
_WHOLE = Slot("a follower that is whole on every rank", None, "optional")

_PER_EXPERT = Slot("one number for each stacked expert", None, "optional", stacked=True)
Degrees = Mapping[str, int]


class ModelLayouts:
    """The layouts of one checkpoint under its model, at any degrees."""

    def __init__(self, fit: Places, checkpoint: Checkpoint, *, pad_to: int | None = None) -> None:
        """`checkpoint` is that of `fit`, once checked. The vocabulary is padded to a multiple of
        `pad_to`, which by default is --tp.
        """
        self.model: Model = fit.model
        self.checkpoint, self._pad_to, self._fit = checkpoint, pad_to, fit

    def check(self, degrees: Degrees) -> None:
        """Raise LayoutError if the degrees cannot work. This tries one tensor of each kind."""
        for axis, degree in mesh_of(degrees).axes.items():
            if (problem := self._problem(axis, degree)) is not None:
                candidates = range(1, _LARGEST_SUGGESTED + 1)
                working = [n for n in candidates if self._problem(axis, n) is None]
                runs = len(working) > 3 and working[-1] == len(working)
                choices = f"1 to {working[-1]}" if runs else ", ".join(map(str, working))
                raise LayoutError(
                    f"--{axis} {degree} cannot work: {problem} With {self.model.name}, "
                    f"--{axis} can be {choices}."
                )

    def arrange(self, degrees: Degrees, *, head_copy: bool = True) -> Arrangement:
        self.check(degrees)
        checkpoint, fit = self.checkpoint, self._fit
        if tied := tied_names(self.model, checkpoint):
            if tied[1] not in checkpoint.tensors:
                checkpoint = stored_once(self.model, checkpoint)
            if head_copy and degrees.get("pp", 1) > 1:
                checkpoint = with_head_copy(checkpoint, *tied)
            if checkpoint.tensors.keys() - fit.places.keys() - {*fit.loose}:
                fit = Places.of(self.model, checkpoint)
        return self._arranged(fit, checkpoint, mesh_of(degrees))

    @cached_property
    def _layers(self) -> int:
        staged = (block.layers for block in self.model.blocks if block.stage is None)
        return min((layers.count for layers in staged if layers), default=0)

    @cached_property
    def _experts(self) -> int:
        """Where the config does not count them, the tensors do."""
        fit = self._fit
        stacked = (shape[0] for slot, leaf, shape in fit.alike if slot.stacked and not leaf)
        held = max(max(fit.experts.values(), default=-1) + 1, max(stacked, default=0))
        return held and (self.model.scope.size("experts") or held)

    def _problem(self, axis: str, degree: int) -> str | None:
        if degree == 1 or axis == "fsdp":
            return None
        if axis == "pp":
            return f"the model has {self._layers} layers." if degree > self._layers else None
        if axis == "ep":
            if not (experts := self._experts):
                return "the model has no experts."
            return f"it does not divide the {experts} experts." if experts % degree else None
        if (heads := self.model.scope.size("heads")) and heads % degree:
            return f"it does not divide the {heads} attention heads."
        self._require_heads()
        try:
            self._arranged(self._fit, self._sample, Mesh.of({"tp": degree}))
        except LayoutError as error:
            return str(error).partition(". Choose another degree")[0].rstrip(".") + "."
        return None

    def _require_heads(self) -> None:
        slots = (slot for slot, _, _ in self._fit.alike if slot.cut is not None)
        for key in (share.lacks for slot in slots for share in slot.shares if share.lacks):
            raise LayoutError(
                f"--tp cuts between attention heads, but no config gives {key} for "
                f"{self.model.name}. Name the model's config.json with --config."
            )

    @cached_property
    def _sample(self) -> Checkpoint:
        tensors, grids = self.checkpoint.tensors, self.checkpoint.parameters.grids
        names = [names[0] for names in self._fit.alike.values()]
        names += [grids[name] for name in names if name in grids]
        return replace(self.checkpoint, tensors={name: tensors[name] for name in names})

    def _arranged(self, fit: Places, checkpoint: Checkpoint, mesh: Mesh) -> Arrangement:
        limits.require_at_most(mesh.size, limits.MAX_RANKS, "ranks", self.model.name)
        tensors, states = checkpoint.tensors, checkpoint.parameters.states
        grids, ep = checkpoint.parameters.grids, mesh.axes.get("ep", 1)
        stages = {block: _stage(block, mesh) for block in self.model.blocks}
        alike: dict[tuple[Slot, int, Only], Placement] = {}
        placements = {}
        for name, tensor in tensors.items():
            if name in grids:
                continue
            slot, place = _COUNT, fit.places.get(name)
            only = stages[place.block] if place else ()
            if place:
                if ep > 1 and name in fit.experts:
                    only += (("ep", (dealt(fit.experts[name], self._experts, ep)[0],)),)
                if not (name in states and states[name].is_count):
                    slot = (
                        place.slot
                        if place.leaf is None
                        else _of_follower(name, tensor.shape, place.slot, mesh)
                    )
            key = (slot, tensor.ndim, only)
            if key not in alike:
                alike[key] = placement_of(mesh, *key, self._pad_to)
            placements[name] = (
                by_sections(name, alike[key], tensor) if tensor.fusion else alike[key]
            )
        placements |= placed_as_weights(grids, tensors, placements)
        arrangement = Arrangement(checkpoint, mesh, placements)
        require_sound_cuts(arrangement)
        require_uncut(self.model.family.norms, arrangement)
        return arrangement


def placement_of(
    mesh: Mesh, slot: Slot, ndim: int, only: Only = (), pad_to: int | None = None
) -> Placement:
    storage = ("fsdp",) if "fsdp" in mesh.names and ndim and slot is not _COUNT else ()
    shard: list[tuple[str, ...]] = [()] * ndim
    by_expert = slot.stacked and mesh.axes.get("ep", 1) > 1
    if by_expert:
        shard[0] = ("ep",)
    if slot.cut is None or (mesh.axes.get("tp", 1) == 1 and pad_to is None):
        return Placement(mesh, tuple(shard), only, storage=storage)
    shard[slot.cut] = ("tp",)
    pad_to = (pad_to or mesh.axes["tp"]) if slot.vocabulary else 1
    along = slot.cut if by_expert else None
    return Placement(mesh, tuple(shard), only, "error", _sections(slot), pad_to, storage, along)


def _of_follower(name: str, shape: Shape, weight: Slot, mesh: Mesh) -> Slot:
    """Return the slot of a scale that is not cut along with a weight, as one of activations is."""
    if weight.stacked and len(shape) == 1 and shape == (weight.shape or ())[:1]:
        return _PER_EXPERT
    is_cut = weight.cut is not None and mesh.axes.get("tp", 1) > 1
    if math.prod(shape) > 1 and (is_cut or (weight.stacked and mesh.axes.get("ep", 1) > 1)):
        raise LayoutError(
            f"Tensor {name!r} has no quantised weight beside it, so how to cut it would be a "
            "guess. Select it together with its weight."
        )
    return _WHOLE


def _stage(block: Block, mesh: Mesh) -> Only:
    stages = mesh.axes.get("pp", 0)
    if not stages or (stages == 1 and block.layer is not None):
        return ()
    if block.stage is not None:
        return (("pp", (block.stage % stages,)),)
    if block.layers is None or block.layer is None:
        return ()
    return (("pp", (dealt(block.layer, block.layers.count, stages)[0],)),)


def _sections(slot: Slot) -> tuple[Section, ...]:
    shares = slot.shares
    if len(shares) == 1 and shares[0].heads is None:
        return ()
    heads = [share.heads for share in shares]
    weights = (slot.proportions if len(shares) > 1 else None) or heads
    if None in weights:
        raise LayoutError(
            f"The config does not give the lengths of the sections of {slot.role!r}, so it cannot "
            "be cut. Name the model's config.json with --config."
        )
    return tuple(
        Section(weight or 1, share.heads, share.repeat)
        for weight, share in zip(weights, shares, strict=True)
    )
