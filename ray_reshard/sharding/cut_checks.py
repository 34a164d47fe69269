"""Cutting fused and packed tensors, and refusing a cut that would tear one apart."""

from dataclasses import replace
from functools import lru_cache
from itertools import accumulate

from ray_reshard.core.arrays import Shape
from ray_reshard.core.errors import LayoutError
from ray_reshard.core.packed import Packed, PackedPart, packed_of
from ray_reshard.core.placement import Placement, Section
from ray_reshard.core.tensor import Tensor
from ray_reshard.sharding import scales
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.scales import following, holds, spans_of


def by_sections(name: str, placement: Placement, tensor: Tensor) -> Placement:
    """Cut a fused tensor by what it was joined from, where the rule says nothing of that."""
    fusion = tensor.fusion
    if fusion is None or len(placement.shard) != tensor.ndim or not placement.shard[fusion.axis]:
        return placement
    if fusion.axis != placement.main_cut:
        if fusion.groups > 1 or placement.mesh.parts(placement.shard[fusion.axis]) == 1:
            return placement
        raise LayoutError(
            f"Tensor {name!r} is fused along dimension {fusion.axis}, and sections apply only to "
            "the first dimension that is cut. Cut one dimension, or add --unfuse."
        )
    if fusion.groups > 1 and len(placement.sections) > 1:
        raise LayoutError(
            f"Tensor {name!r} is interleaved in {fusion.groups} groups, but its rule takes it for "
            "plain sections. Remove 'sections', or add --unfuse."
        )
    if not placement.sections:
        return _sectioned(placement, fusion.sizes, fusion.groups)
    is_cut = placement.mesh.parts(placement.shard[fusion.axis]) > 1
    if is_cut and fusion.groups == 1 and _mixes_branches(placement.sections, fusion.sizes):
        raise LayoutError(
            f"Tensor {name!r} was fused from branches of lengths {list(fusion.sizes)}, but its "
            f"rule takes it for sections {[section.weight for section in placement.sections]}. "
            "Correct or remove 'sections' and 'heads', or add --unfuse."
        )
    return placement


@lru_cache(maxsize=4096)
def _mixes_branches(sections: tuple[Section, ...], sizes: tuple[int, ...]) -> bool:
    """Whether a section spans two branches. `sections: [1]` asks for that."""
    weights = [section.weight for section in sections]
    edges = {edge * sum(sizes) for edge in accumulate(weights, initial=0)}
    asked = len(sections) == 1 and sections[0].heads is None
    return not (asked or edges >= {edge * sum(weights) for edge in accumulate(sizes)})


@lru_cache(maxsize=4096)
def _sectioned(placement: Placement, sizes: tuple[int, ...], groups: int) -> Placement:
    plain = tuple(Section(size) for size in sizes if size)
    return replace(placement, sections=(Section(heads=groups),) if groups > 1 else plain)


def require_sound_cuts(arrangement: Arrangement) -> None:
    """Try one tensor of each geometry, so that a cut that cannot work is refused here."""
    tensors, placements = arrangement.checkpoint.tensors, arrangement.placements
    geometry = {name: (id(placements[name]), tensor.shape) for name, tensor in tensors.items()}
    weights = arrangement.checkpoint.parameters.grids
    for name in {
        geometry[name]: name for name in reversed(tensors) if name not in weights
    }.values():
        arrangement.selections(name)
    if arrangement.checkpoint.has_stand_ins:
        for name, tensor in tensors.items():
            if packed := packed_of(tensor, arrangement.checkpoint.sources):
                require_whole_groups(name, tensor.shape, placements[name], packed)
    block = scales.configured_block(arrangement.checkpoint.config)
    pairs = {(geometry[a], geometry[b]): (a, b) for a, b in reversed(weights.items())}
    for pair in pairs.values():
        scales.require_whole_blocks(pair, tensors, placements, block)
        arrangement.selections(pair[0])


def require_whole_groups(name: str, shape: Shape, placement: Placement, packed: Packed) -> None:
    for axis in (-2, -1):
        if (
            edge := _inner_edge(placement, shape, len(shape) + axis, packed.unit(axis))
        ) is not None:
            raise LayoutError(
                f"Tensor {name!r} of shape {list(shape)} would be cut at index {edge} of dimension "
                f"{len(shape) + axis}, inside a group of {packed.unit(axis)} that shares a scale "
                "or a word. Choose another degree, or --dequantize."
            )
    if placement.padded(shape) != shape:
        raise LayoutError(
            f"Tensor {name!r} of shape {list(shape)} is packed, and cannot be padded. "
            "Choose another degree, or --dequantize."
        )


@lru_cache(maxsize=4096)
def _inner_edge(placement: Placement, shape: Shape, axis: int, unit: int) -> int | None:
    held = spans_of(placement, shape, axis).values()
    edges = sorted({edge for spans in held for span in spans for edge in span})
    return next((edge for edge in edges if edge % unit and edge != shape[axis]), None)


def placed_part(name: str, shape: Shape, placement: Placement, part: PackedPart) -> Placement:
    """Return the placement of one part of a packed weight.

    `shape` and `placement` are the stand-in's.
    """
    axes = tuple(None if axis is None else len(shape) + axis for axis in part.axes)
    if (placed := _placed(placement, shape, part.tensor.shape, axes, part.steps)) is None:
        raise LayoutError(
            f"Tensor {name!r} of shape {list(part.tensor.shape)} cannot be cut as its weight is. "
            "Choose another degree, or --dequantize."
        )
    return placed


@lru_cache(maxsize=4096)
def _placed(
    weight: Placement, shape: Shape, stored: Shape, axes: tuple[int | None, ...], steps: Shape
) -> Placement | None:
    placement = following(weight, axes)
    for own, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        if axis is not None and weight.shard[axis]:
            spans = spans_of(weight, shape, axis)
            wanted = {r: {(a // step, -(-b // step)) for a, b in held} for r, held in spans.items()}
            if not holds(placement, stored, own, wanted):
                return None
    return placement
