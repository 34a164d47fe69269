"""Turning each stand-in back into the parts of its packed weight, placed as the stand-in was."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.computed import ORIGIN
from ray_reshard.core.dtypes import DType
from ray_reshard.core.errors import LayoutError
from ray_reshard.core.packed import Packed, PackedPart, packed_of
from ray_reshard.core.parameter import part_name
from ray_reshard.core.tensor import Tensor
from ray_reshard.ops.changes import Changes, changed
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.cut_checks import placed_part

_STACK = -3
# A matrix of a packed weight, a box of it, and the index where that box now starts.
_Share = tuple[Packed, int, Box, Shape]


def repacked(arrangement: Arrangement) -> Arrangement:
    checkpoint = arrangement.checkpoint
    if not checkpoint.has_stand_ins:
        return arrangement
    for check in checkpoint.comparisons:
        if any(packed_of(side, checkpoint.sources) for side in (check.first, check.second)):
            raise LayoutError(
                f"{checkpoint.url} has a packed weight that its config ties to another, or whose "
                "vocabulary is padded. Correct the config, or add --dequantize."
            )
    placements, stored_names = dict(arrangement.placements), dict(arrangement.stored_names)
    checks = list(checkpoint.comparisons)
    order: Mapping[str, object] = {}
    changes: Changes = {}
    for name, tensor in checkpoint.tensors.items():
        if (packed := packed_of(tensor, checkpoint.sources)) is None:
            continue
        placement, local = placements.pop(name), stored_names.pop(name, None)
        changes[name], order = {}, packed.order
        for part in parts_of(checkpoint, name, packed, checks):
            changes[name][new := part_name(name, part.leaf)] = part.tensor
            placements[new] = placed_part(new, tensor.shape, placement, part)
            stored_names |= {new: part_name(local, part.leaf)} if local else {}
    tensors = (checkpoint := changed(checkpoint, changes)).tensors
    if tensors.keys() <= order.keys():
        tensors = {name: tensors[name] for name in order if name in tensors}
    checkpoint = replace(checkpoint, tensors=tensors, comparisons=checks, has_stand_ins=False)
    return Arrangement(checkpoint, arrangement.mesh, placements, stored_names)


def shape_record(checkpoint: Checkpoint, shape: Shape, dtype: DType) -> Tensor:
    data = checkpoint.literal("shape", np.array(shape, dtype.to_numpy()).tobytes())
    return Tensor.stored(int(data.pieces.source[0]), 0, (len(shape),), dtype)


def parts_of(
    checkpoint: Checkpoint, name: str, first: Packed, checks: list[Comparison]
) -> list[PackedPart]:
    """Return the parts of a stand-in. Those that joined weights must share go into `checks`."""
    tensor, record = checkpoint.tensors[name], first.shape_record
    pieces = tensor.pieces
    is_whole = len(pieces) == 1 and tensor.shape == first.shape
    if is_whole and tuple(pieces.strides[0].tolist()) == first.strides:
        return [*first.parts, *filter(None, [record])]
    shares = list(_shares(checkpoint, name, first))
    parts = [_joined(name, tensor.shape, shares, n, checks) for n in range(len(first.parts))]
    if record:
        stated = shape_record(checkpoint, tensor.shape, record.tensor.dtype)
        parts.append(replace(record, tensor=stated))
    return parts


def _shares(checkpoint: Checkpoint, name: str, first: Packed) -> Iterator[_Share]:
    tensor = checkpoint.tensors[name]
    pieces = tensor.pieces
    for number, offset, start, stop, strides in zip(
        *(c.tolist() for c in (pieces.source, pieces.offset, pieces.start, pieces.stop)),
        pieces.strides.tolist(),
        strict=True,
    ):
        packed = checkpoint.sources[number] if offset >= ORIGIN else None
        if not isinstance(packed, Packed) or packed.scheme != first.scheme:
            raise _refusal(name, "would be joined with a tensor in another form")
        lengths = Box((*start,), (*stop,)).shape
        moves = zip(strides[::-1], (*packed.strides[::-1], 0), lengths[::-1], strict=False)
        if tensor.ndim not in (2, 3) or any(a != b and length > 1 for a, b, length in moves):
            raise _refusal(name, "would be transposed, or have its rows reordered")
        rest, index = offset - ORIGIN, [0]
        for stride in packed.strides:
            place, rest = divmod(rest, stride)
            index.append(place)
        box = Box((*index[-2:],), (index[-2] + lengths[-2], index[-1] + lengths[-1]))
        for axis in (-2, -1):
            ends = box.stop[axis] == packed.shape[axis] and stop[axis] == tensor.shape[axis]
            edges = (box.start[axis], start[axis], 0 if ends else lengths[axis])
            if any(edge % (unit := packed.unit(axis)) for edge in edges):
                raise _refusal(name, f"would be parted or joined inside a group of {unit}")
        if packed.has_index and not lengths[-1] == packed.shape[-1] == tensor.shape[-1]:
            raise _refusal(name, "would have its indexed groups taken apart")
        for nth in range(lengths[0] if tensor.ndim == 3 else 1):
            yield packed, index[-3] + nth, box, (*[start[0] + nth][: tensor.ndim - 2], *start[-2:])


def _joined(
    name: str, shape: Shape, shares: list[_Share], place: int, checks: list[Comparison]
) -> PackedPart:
    blocks: dict[Shape, Tensor] = {}
    for packed, matrix, box, start in shares:
        part = _of_matrix(packed.parts[place], matrix)
        block, corner = part.tensor, [*start[:-2]]
        for own, (axis, step) in enumerate(zip(part.axes, part.steps, strict=True)):
            corner.append(0 if axis is None else start[axis] // step)
            if axis is not None:
                block = remap.narrow(
                    block, own, box.start[axis] // step, -(-box.stop[axis] // step)
                )
        block = remap.stack([block]) if len(shape) == 3 else block
        if not (known := blocks.setdefault((*corner,), block)).has_same_pieces(block):
            problem = _refusal(name, f"would be joined from weights that differ in {part.leaf}")
            if known.shape != block.shape:
                raise problem
            checks.append(Comparison(known, block, str(problem)))
    stack = [(_STACK, 1)] * (len(shape) - 2)
    axes = [*stack, *zip(part.axes, part.steps, strict=True)]
    lengths = tuple(
        length if axis is None else -(-shape[axis] // step)
        for (axis, step), length in zip(axes, block.shape, strict=True)
    )
    along, steps = (tuple(axis for axis, _ in axes), tuple(step for _, step in axes))
    return PackedPart(part.leaf, remap.assemble(lengths, blocks.items()), along, steps)


def _of_matrix(part: PackedPart, matrix: int) -> PackedPart:
    if part.axes[:1] != (_STACK,):
        return part
    (tensor,) = remap.unstack(remap.narrow(part.tensor, 0, matrix, matrix + 1))
    return PackedPart(part.leaf, tensor, part.axes[1:], part.steps[1:])


def _refusal(name: str, cause: str) -> LayoutError:
    return LayoutError(
        f"Tensor {name!r} is packed, and {cause}. Convert it as it is, or add --dequantize."
    )
