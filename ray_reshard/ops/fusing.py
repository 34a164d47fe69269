"""Joining parallel branches into one tensor and splitting them back, with biases and scales."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape, Tile
from ray_reshard.core.box import replaced
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import Identity, Input, Kernel, Output, compute
from ray_reshard.core.errors import LayoutError, some_names
from ray_reshard.core.parameter import Follower, Parameters
from ray_reshard.core.patterns import pattern
from ray_reshard.core.tensor import Fusion, Tensor
from ray_reshard.ops.changes import Changes, Tensors, axis_of
from ray_reshard.ops.spec import Deinterleave, Fuse, Interleave, Split
from ray_reshard.sharding.scales import block_length, configured_block

log = logging.getLogger(__name__)

_MANY_ROWS = 64


def _joined(step: Fuse, branches: Tensors, axis: int, checkpoint: Checkpoint) -> Tensor:
    """Join tensors so that each of `groups` groups has its share of every one."""
    parts, groups = list(branches.values()), step.groups
    sizes = tuple(part.shape[axis] for part in parts)
    if isinstance(step, Interleave) and _is_worth_computing(parts, axis, groups):
        joined = _interleaved(checkpoint, next(iter(branches)), parts)
    elif isinstance(step, Interleave):
        joined = remap.concatenate([_grouped(part, axis, groups) for part in parts], axis + 1)
        joined = remap.reshape(joined, replaced(parts[0].shape, axis, sum(sizes)))
    elif groups > 1:
        shares = [remap.split(p, axis, [p.shape[axis] // groups] * groups) for p in parts]
        joined = remap.concatenate([s for group in zip(*shares, strict=True) for s in group], axis)
    else:
        joined = remap.concatenate(parts, axis)
    return replace(joined, fusion=Fusion(axis, tuple(branches), sizes, groups))


def _grouped(tensor: Tensor, axis: int, groups: int) -> Tensor:
    return remap.reshape(tensor, replaced(tensor.shape, axis, groups, tensor.shape[axis] // groups))


def _separate(step: Split, tensors: list[Tensor], fusion: Fusion) -> list[list[Tensor]]:
    """Return the branches of each of some tensors that were fused alike."""
    axis, count, groups = fusion.axis, len(fusion.sizes), fusion.groups
    shares = [size // groups for size in fusion.sizes]
    if isinstance(step, Deinterleave):
        grouped = remap.split_all([_grouped(t, axis, groups) for t in tensors], axis + 1, shares)
        shapes = [replaced(tensors[0].shape, axis, size) for size in fusion.sizes]
        return [list(map(remap.reshape, parts, shapes)) for parts in grouped]
    many = remap.split_all(tensors, axis, shares * groups)
    if groups == 1:
        return many
    return [[remap.concatenate(parts[n::count], axis) for n in range(count)] for parts in many]


def fuse(step: Fuse, tensors: Tensors, checkpoint: Checkpoint) -> Changes:
    block = configured_block(checkpoint.config)
    target, parameters = pattern(step.target), Parameters(tensors)
    found: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for place, source in enumerate(step.source):
        for name, captures in pattern(source).find(tensors):
            found[target.fill(captures)][name] = place
    changes: Changes = {}
    for fused in sorted(found, key=lambda fused: next(iter(found[fused])) in parameters.followers):
        branches = {name: tensors[name] for name in found[fused] if name not in changes}
        if len(branches) < (step.min_branches or len(step.source)):
            continue
        axis = axis_of(*next(iter(branches.items())), step.axis)
        if not _agree(branches, axis):
            log.warning("Did not fuse %s: shapes or dtypes differ.", some_names(branches))
            continue
        _require_sections(step, branches, list(found[fused].values()), axis)
        joined = {fused: _joined(step, branches, axis, checkpoint)}
        for leaf in dict.fromkeys(leaf for n in branches for leaf in parameters.of(n).followers):
            followers = _gather_followers([Follower(n, leaf).name for n in branches], tensors)
            at = _fused_follower_axis(followers, joined[fused], block)
            joined[Follower(fused, leaf).name] = _joined(step, followers, at, checkpoint)
        for name, tensor in joined.items():
            assert tensor.fusion is not None
            names = tensor.fusion.names
            changes |= {branch: {} for branch in names}
            first = min(names, key=[*tensors].index) if isinstance(step, Interleave) else names[0]
            changes[first] = {name: tensor}
    return changes


def split(step: Split, tensors: Tensors, block: Shape) -> Changes:
    fusions = _fusions_to_undo(step, tensors, block)
    alike: defaultdict[tuple[object, ...], list[str]] = defaultdict(list)
    for name, fusion in fusions.items():
        if len(set(fusion.names)) < len(fusion.sizes):
            raise _not_told_apart(fusion)
        alike[tensors[name].shape, fusion.axis, fusion.sizes, fusion.groups].append(name)
    changes: Changes = {name: {} for name in fusions}
    for names in alike.values():
        fusion = fusions[names[0]]
        if any(size % fusion.groups for size in fusion.sizes):
            raise _not_told_apart(fusion)
        separated = _separate(step, [tensors[name] for name in names], fusion)
        for name, branches in zip(names, separated, strict=True):
            changes[name] = dict(zip(fusions[name].names, branches, strict=True))
    return changes


def _fusions_to_undo(step: Split, tensors: Tensors, block: Shape) -> dict[str, Fusion]:
    fusions: dict[str, Fusion] = {}
    parameters, found = Parameters(tensors), pattern(step.source).find(tensors)
    targets = list(map(pattern, step.target or ()))
    for name, captures in sorted(found, key=lambda match: match[0] in parameters.followers):
        tensor = tensors[name]
        if name in fusions or (step.target is None and tensor.fusion is None):
            continue
        names = tuple([target.fill(captures) for target in targets])
        fusions[name] = fusion = _fusion_to_undo(step, name, tensor, names)
        for leaf, follower in parameters.of(name).followers.items():
            held = tensors[follower]
            at, sizes = _follower_sections(follower, held.shape, tensor.shape, fusion, block)
            branches = tuple(Follower(branch, leaf).name for branch in fusion.names)
            recorded = tensor.fusion is None or tensor.fusion.sizes
            groups = fusion.groups if recorded else _groups(step, held, at)
            fusions[follower] = Fusion(at, branches, sizes, groups)
    return fusions


def _not_told_apart(fusion: Fusion) -> LayoutError:
    return LayoutError(
        f"Branches {some_names(fusion.names)} of lengths {list(fusion.sizes)} cannot be told "
        f"apart in {fusion.groups} groups. Give 'to', 'sections' and 'groups' in a 'split'."
    )


def _agree(branches: Tensors, axis: int) -> bool:
    kinds = {(t.dtype.code, t.ndim, replaced(t.shape, axis)) for t in branches.values()}
    return len(kinds) == 1


def _require_sections(step: Fuse, branches: Tensors, places: Sequence[int], axis: int) -> None:
    sizes = [tensor.shape[axis] for tensor in branches.values()]
    weights = [step.sections[place] for place in places] if step.sections else sizes
    if any(size % step.groups for size in sizes) or _shares(sum(sizes), weights) != tuple(sizes):
        raise LayoutError(
            f"Tensors {some_names(branches)} have lengths {sizes} on axis {axis}, which are not "
            f"sections {weights} in {step.groups} equal groups. Correct 'sections' or 'groups'."
        )


def _shares(length: int, weights: Sequence[int]) -> Shape:
    return tuple(length * weight // max(sum(weights), 1) for weight in weights)


def _fusion_to_undo(step: Split, name: str, tensor: Tensor, names: tuple[str, ...]) -> Fusion:
    record = tensor.fusion
    axis = record.axis if record and step.axis is None else axis_of(name, tensor, step.axis or 0)
    if record and record.sizes and record.axis == axis:
        if not names or set(record.names) < set(names):
            return record
        agrees = _shares(tensor.shape[axis], step.sections or record.sizes) == record.sizes
        if agrees and len(names) == len(record.names):
            return replace(record, names=names)
    if step.sections is None or not names:
        raise LayoutError(
            f"Tensor {name!r} has no record of being fused from such branches, so its sections are "
            "not known. Give 'sections' in the transform, or the model's --config."
        )
    groups, sizes = _groups(step, tensor, axis), _shares(tensor.shape[axis], step.sections)
    if sum(sizes) != tensor.shape[axis] or any(size % groups for size in sizes):
        raise LayoutError(
            f"Tensor {name!r} of shape {list(tensor.shape)} has no sections {step.sections} in "
            f"{groups} equal groups along axis {axis}. Correct 'sections' or 'groups'."
        )
    return Fusion(axis, names, sizes, groups)


def _groups(step: Split, tensor: Tensor, axis: int) -> int:
    """A record has the groups even if it lacks sizes, as for shards that were laid end to end."""
    record = tensor.fusion
    if record and record.axis == axis and step.groups in (None, 1):
        return record.groups
    return step.groups or 1


def _gather_followers(names: list[str], tensors: Tensors) -> Tensors:
    if missing := [name for name in names if name not in tensors]:
        raise LayoutError(
            f"Tensor {some_names(missing)} is absent, though a parallel branch has its like, so "
            "the branches cannot be fused. Leave them apart."
        )
    return {name: tensors[name] for name in names}


def _fused_follower_axis(followers: Tensors, fused: Tensor, block: Shape) -> int:
    assert fused.fusion is not None
    name, first = next(iter(followers.items()))
    axis = _aligned_axis(first.ndim, fused.ndim, fused.fusion.axis)
    if axis < 0 or not _agree(followers, axis):
        raise _cannot_follow(name, first.shape, fused.shape, fused.fusion)
    sizes = tuple(follower.shape[axis] for follower in followers.values())
    shape = replaced(first.shape, axis, sum(sizes))
    if _follower_sections(name, shape, fused.shape, fused.fusion, block)[1] != sizes:
        raise _cannot_follow(name, first.shape, fused.shape, fused.fusion)
    return axis


def _aligned_axis(follower_ndim: int, ndim: int, axis: int) -> int:
    """Align as broadcasting does. A vector acts on the output, so it runs along the fused axis."""
    return 0 if follower_ndim == 1 else axis - (ndim - follower_ndim) if follower_ndim else -1


def _follower_sections(
    name: str, shape: Shape, weight: Shape, fusion: Fusion, configured: Shape
) -> tuple[int, Shape]:
    """Return a fused follower's axis and sections. No block may straddle two sections."""
    axis = _aligned_axis(len(shape), len(weight), fusion.axis)
    if axis >= 0:
        from_end = fusion.axis - len(weight)
        block = block_length(weight[fusion.axis], shape[axis], configured, from_end)
        inner = fusion.sizes if fusion.groups > 1 else fusion.sizes[:-1]
        if block and not any(size % (block * fusion.groups) for size in inner):
            return axis, tuple(-(-size // block) for size in fusion.sizes)
    raise _cannot_follow(name, shape, weight, fusion)


def _cannot_follow(name: str, shape: Shape, weight: Shape, fusion: Fusion) -> LayoutError:
    return LayoutError(
        f"Tensor {name!r} of shape {list(shape)} cannot follow a weight of shape {list(weight)} "
        f"with sections {list(fusion.sizes)} on axis {fusion.axis}: it needs one value for each "
        "row, or for each whole block, of every section. Leave the branches as they are stored, "
        "or --dequantize."
    )


def _is_worth_computing(parts: Sequence[Tensor], axis: int, groups: int) -> bool:
    alike = all(part.shape[axis] == groups and part.ndim <= 2 for part in parts)
    return alike and axis == 0 and groups >= _MANY_ROWS


def _interleaved(checkpoint: Checkpoint, name: str, parts: Sequence[Tensor]) -> Tensor:
    """Take rows from the parts in turn, where pieces would have to name each single row."""
    first, count = parts[0], len(parts)
    length, *rest = first.shape
    if rest:
        grid, per = (count * length, *rest), (count, 1)
    else:
        grid, per = (1, count * length), (1, count)
    inputs = [Input(part if rest else remap.reshape(part, (1, length)), per) for part in parts]
    function = _Interleave(per.index(count))
    (made,) = compute(checkpoint, name, function, grid, inputs, [Output(first.dtype)], per)
    return remap.reshape(made, (count * length, *rest))


@dataclass(frozen=True, slots=True)
class _Interleave(Kernel):
    axis: int

    @property
    def identity(self) -> Identity:
        return "interleave", 1, self.axis

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        turns = out[0].bits.T if self.axis else out[0].bits
        for turn, (bits, _) in enumerate(inputs):
            turns[turn :: len(inputs)] = bits.T if self.axis else bits
