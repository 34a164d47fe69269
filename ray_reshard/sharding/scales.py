"""The scales of quantised weights, which are cut with their weight and never through a block."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray_reshard.core.arrays import Shape
from ray_reshard.core.computed import WHOLE
from ray_reshard.core.errors import LayoutError
from ray_reshard.core.placement import CutError, Placement, Section
from ray_reshard.core.tensor import Tensor

_BLOCK_SCALE = "_scale_inv"
_USUAL_BLOCK = 128

Axes = tuple[int | None, ...]


def quantization_settings(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the settings of a config's quantisation.

    A composite model may state them in `text_config`, and MLX under a key of its own.
    """
    parts = [config or {}, *(part for part in (config or {}).values() if isinstance(part, dict))]
    stated = [*(part.get("quantization_config") for part in parts), parts[0].get("quantization")]
    return next((settings for settings in stated if isinstance(settings, dict)), {})


def configured_block(config: Mapping[str, Any] | None) -> Shape:
    """Return the block of the weights that are not packed, if the config states just one."""
    match quantization_settings(config):
        case {"weight_block_size": [int(rows), int(columns)]}:
            return (max(rows, 1), max(columns, 1))
        case {"config_groups": dict(groups)}:
            stated = (group.get("weights") for group in groups.values() if isinstance(group, dict))
            blocks = {block_of(w) for w in stated if isinstance(w, dict) and w.get("num_bits") != 4}
            blocks = {block for block in blocks if WHOLE not in block}
            return blocks.pop() if len(blocks) == 1 else ()
    return ()


def block_of(weights: Mapping[str, Any]) -> Shape:
    """Return what shares a scale, in one of compressed-tensors' groups of modules."""
    match weights:
        case {"block_structure": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return (rows, columns)
        case {"group_size": int(columns)} if columns > 0:
            return (1, columns)
        case {"strategy": "channel"} | {"group_size": -1}:
            return (1, WHOLE)
    return (WHOLE, WHOLE)


def has_block_axes(scale: Shape, weight: Shape) -> bool:
    """Whether a matrix's scales keep an axis of length 1 for each side of a block."""
    return len(weight) == 2 and len(scale) == 4 and scale[1::2] == (1, 1)


def varying_axes(name: str, scale: Shape, weight: Shape) -> Axes:
    """Return, for each axis of a scale, the weight's axis that it runs along, if any."""
    if has_block_axes(scale, weight):
        return (0 if scale[0] > 1 else None, None, 1 if scale[2] > 1 else None, None)
    per_row = len(scale) == 1 and scale == weight[:1]
    first = 0 if per_row else len(weight) - len(scale)
    has_blocks = name.endswith(_BLOCK_SCALE) and len(scale) == len(weight)
    return tuple(
        first + axis
        if first >= 0 and (length > 1 or (has_blocks and weight[axis] <= _USUAL_BLOCK))
        else None
        for axis, length in enumerate(scale)
    )


def block_length(length: int, scales: int, configured: Shape, axis_from_end: int) -> int | None:
    """Return how many elements along an axis share one scale, or None if that is not known."""
    stated = configured[axis_from_end:][:1] if -axis_from_end <= len(configured) else ()
    for block in (*(stated or (_USUAL_BLOCK,)), 1):
        if -(-length // block) == scales:
            return block
    return None


def placed_as_weights(
    weights: Mapping[str, str], tensors: Mapping[str, Tensor], placements: Mapping[str, Placement]
) -> dict[str, Placement]:
    """Return, for scales and their weights' names, placements that cut both alike."""
    alike: dict[tuple[int, Shape, Shape, bool], Placement] = {}
    result = {}
    for name, weight in weights.items():
        shapes = tensors[name].shape, tensors[weight].shape
        key = (id(placements[weight]), *shapes, name.endswith(_BLOCK_SCALE))
        if key not in alike:
            alike[key] = following(placements[weight], varying_axes(name, *shapes))
        result[name] = alike[key]
    return result


def following(weight: Placement, axes: Axes) -> Placement:
    # A rule that lists too few dimensions is reported for the weight.
    cuts: dict[int | None, tuple[str, ...]] = dict(enumerate(weight.shard))
    shard = tuple(cuts.get(axis, ()) for axis in axes)
    sections: tuple[Section, ...] = ()
    if (first := weight.main_cut) is not None and first in axes:
        # A head need not be whole blocks, so heads count only where they are repeated.
        parts = weight.mesh.parts(weight.shard[first])
        sections = tuple(
            section if section.repeat and (section.heads or 0) < parts else Section(section.weight)
            for section in weight.sections
        )
    storage = weight.storage if axes else ()
    along = axes.index(weight.along) if weight.along is not None and weight.along in axes else None
    return replace(weight, shard=shard, sections=sections, pad_to=1, storage=storage, along=along)


def require_whole_blocks(
    names: tuple[str, str],
    tensors: Mapping[str, Tensor],
    placements: Mapping[str, Placement],
    configured: Shape,
) -> None:
    """Check, for the names of a scale and its weight, that each rank gets its own blocks."""
    scale_name, name = names
    scale, weight = tensors[scale_name].shape, tensors[name].shape
    for scale_axis, axis in enumerate(varying_axes(scale_name, scale, weight)):
        if axis is None or placements[name].mesh.parts(placements[name].shard[axis]) == 1:
            continue
        block = block_length(weight[axis], scale[scale_axis], configured, axis - len(weight))
        if block is None:
            raise LayoutError(
                f"Tensor {name!r} of shape {list(weight)} has scales of shape {list(scale)}, which "
                "fit no known block size. Give a config.json with the right "
                "quantization_config.weight_block_size."
            )
        spans = spans_of(placements[name], weight, axis)
        for edge in sorted({edge for held in spans.values() for span in held for edge in span}):
            if edge % block and edge != weight[axis]:
                raise LayoutError(
                    f"Tensor {name!r} of shape {list(weight)} would be cut at index {edge} of "
                    f"dimension {axis}, inside a block of {block} that shares a scale in "
                    f"{scale_name!r}. Choose a degree that cuts between blocks, or --dequantize."
                )
        blocks = {r: {(a // block, -(-b // block)) for a, b in held} for r, held in spans.items()}
        if placements[scale_name].shard[scale_axis] and not holds(
            placements[scale_name], scale, scale_axis, blocks
        ):
            raise LayoutError(
                f"Tensor {scale_name!r} of shape {list(scale)} cannot be cut so that each rank has "
                f"the scales of its part of {name!r}. Choose another degree, or --dequantize."
            )


def spans_of(placement: Placement, shape: Shape, axis: int) -> dict[int, set[tuple[int, int]]]:
    # FSDP gathers its chunks before it computes, so those may end anywhere.
    return {
        rank: {(region.box.start[axis], region.box.stop[axis]) for region in selection.regions}
        for rank, selection in replace(placement, storage=()).selections(shape)
    }


def holds(
    placement: Placement, shape: Shape, axis: int, spans: dict[int, set[tuple[int, int]]]
) -> bool:
    try:
        return spans_of(placement, shape, axis) == spans
    except CutError:
        return False
