"""A strategy file, as protobuf or JSON: how each parameter of each pipeline stage is cut."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import msgspec
import numpy as np

from ray_reshard.containers.protobuf import (
    Message,
    TruncatedError,
    Wire,
    WireError,
    nested,
    numbers,
)
from ray_reshard.core import limits
from ray_reshard.core.arrays import Shape
from ray_reshard.core.documents import parse_json
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
)
from ray_reshard.core.placement import CutError, Placement
from ray_reshard.core.sources import MemorySource
from ray_reshard.sharding.grid import axis_names, grids, mesh_on

STAGE, OPTIMIZER = "pp", "optimizer"

# A field of our own, which MindSpore skips. It tells cut tensors from gathered ones.
_GLOBAL_SHAPE = 1000
_MAX_AXES = 24


@dataclass(frozen=True, slots=True)
class TensorMap:
    """How a strategy cuts one tensor.

    `axes` has, for each dimension, the places in `devices` that cut it, the major one first. Of the
    ranks that then hold one block, the p-th keeps part `p % optimizer_parts` of its rows.
    """

    devices: Shape
    axes: tuple[Shape, ...]
    optimizer_parts: int = 1

    @property
    def free_axes(self) -> list[int]:
        used = {axis for axes in self.axes for axis in axes}
        return [axis for axis in range(len(self.devices)) if axis not in used]

    @property
    def replicas(self) -> int:
        return math.prod(self.devices[axis] for axis in self.free_axes)

    @property
    def parts(self) -> Shape:
        """Return how many equal parts each dimension has."""
        counts = [math.prod(self.devices[axis] for axis in axes) for axes in self.axes]
        return tuple(n * (1 if place else self.optimizer_parts) for place, n in enumerate(counts))


@lru_cache(maxsize=4096)
def placement_of(cut: TensorMap, stages: tuple[int, ...], stage_count: int) -> Placement:
    names = axis_names(len(cut.devices))
    shard = tuple(tuple(names[axis] for axis in axes) for axes in cut.axes)
    axes = {STAGE: stage_count} | dict(zip(names, cut.devices, strict=True))
    ranks = np.arange(math.prod(axes.values())).reshape(stage_count, -1)
    storage = (OPTIMIZER,) if cut.optimizer_parts > 1 else ()
    if storage:
        # With the free axes moved to the front, they regroup into copies and optimizer parts.
        used = [axis for axis in range(len(names)) if axis not in cut.free_axes]
        within = np.arange(ranks.shape[1]).reshape(cut.devices).transpose(*cut.free_axes, *used)
        ranks = ranks[:, within.ravel()]
        axes = {STAGE: stage_count, "copy": cut.replicas // cut.optimizer_parts}
        axes |= {OPTIMIZER: cut.optimizer_parts} | {names[a]: cut.devices[a] for a in used}
    if stage_count == 1:
        del axes[STAGE]
    mesh = mesh_on(tuple(axes), tuple(axes.values()), tuple(ranks.ravel().tolist()))
    only = ((STAGE, stages),) if len(stages) < stage_count else ()
    return Placement(mesh, shard, only, storage=storage)


def require_even(parts: Shape, shape: Shape) -> None:
    for axis, (length, count) in enumerate(zip(shape, parts, strict=True)):
        if length % count:
            raise CutError(
                f"dimension {axis} has length {length}, and MindSpore cannot cut that into "
                f"{count} equal parts. Choose another degree, or do not cut this tensor"
            )


@lru_cache(maxsize=4096)
def cut_of(placement: Placement, shape: Shape, stage: range) -> TensorMap:
    """Return the entry that gives the ranks of one stage the shards that a placement does."""
    plain = [_plain(grid) for grid in grids(placement, shape, stage)]
    if not plain:
        raise CutError(
            f"no device matrix gives ranks {stage.start} to {stage.stop - 1}, one pipeline stage, "
            "these shards. Cut it into equal parts within a stage, and list the mesh axes that "
            "hold stages or experts first"
        )
    require_even(plain[0].parts, placement.padded(shape))
    sharded = [cut for whole in plain for cut in _with_optimizer_shard(whole)]
    candidates = [*sharded, *plain] if placement.storage else [*plain, *sharded]
    # Fewer of MindSpore's tools take several axes on one dimension.
    return min(candidates, key=lambda cut: any(len(axes) > 1 for axes in cut.axes))


def _plain(grid: Placement) -> TensorMap:
    mesh = grid.mesh
    return TensorMap(mesh.sizes, tuple(tuple(map(mesh.names.index, axes)) for axes in grid.shard))


def _with_optimizer_shard(cut: TensorMap) -> Iterator[TensorMap]:
    """Yield the cut with the minor axes of dimension 0 as an optimizer shard, where they can be."""
    for kept in reversed(range(len(cut.axes[0]) if cut.axes else 0)):
        major, minor = cut.axes[0][:kept], cut.axes[0][kept:]
        parts = math.prod(cut.devices[axis] for axis in minor)
        sharded = TensorMap(cut.devices, (major, *cut.axes[1:]), parts)
        free = [axis for axis in sharded.free_axes if axis in minor or cut.devices[axis] > 1]
        if parts > 1 and tuple(free[-len(minor) :]) == minor:
            yield sharded


@dataclass(frozen=True, slots=True)
class StrategyEntry:
    """What a strategy says of one parameter."""

    cut: TensorMap
    shape: Shape | None = None
    """The global shape, if the file records it."""


Stages = dict[int, dict[str, StrategyEntry]]


class _Layout(msgspec.Struct):
    dev_matrix: tuple[int, ...]
    tensor_map: tuple[int | tuple[int, ...], ...]
    field: int = 0
    opt_weight_shard_step: int = 0
    opt_weight_shard_size: int = 0
    param_split_shape: tuple[int, ...] | None = None
    tensor_shape: tuple[int, ...] | None = None


class _Operator(msgspec.Struct):
    stage: int = 0


class _Json(msgspec.Struct):
    parallel_layout_item: dict[str, _Layout]
    parallel_strategy_item: dict[str, _Operator] | None = None


def is_strategy(name: str, data: bytes) -> bool:
    """Whether a file is meant as a strategy. No text begins with the tag of one of its fields."""
    if name.lower().endswith(".json"):
        return b'"parallel_layout_item"' in data
    return name.lower().endswith(".ckpt") or data.startswith((b"\x08", b"\x12", b"\x1a"))


def decode(data: bytes, url: str) -> Stages:
    stage, layouts = (_from_json if url.lower().endswith(".json") else _from_protobuf)(data, url)
    if not layouts:
        raise _damaged(url, "it lists no parameter, so it may be truncated", short=True)
    stages: defaultdict[int, dict[str, StrategyEntry]] = defaultdict(dict)
    for name, layout in layouts.items():
        merged = re.fullmatch(r"([0-9]{1,9})-(.*)", name, re.DOTALL)
        own_stage, own_name = (int(merged[1]), merged[2]) if merged else (stage, name)
        stages[own_stage][own_name] = StrategyEntry(_cut(layout, name, url), layout.tensor_shape)
    return dict(stages)


def _from_json(data: bytes, url: str) -> tuple[int, dict[str, _Layout]]:
    document = parse_json(data, _Json, url)
    first = next(iter((document.parallel_strategy_item or {}).values()), _Operator())
    return first.stage, document.parallel_layout_item


def _from_protobuf(data: bytes, url: str) -> tuple[int, dict[str, _Layout]]:
    if data.startswith(b"\x0a"):
        raise _damaged(url, "it begins like the weights of a rank")
    try:
        file = Message(Wire(MemorySource(url, data), len(data)), range(len(data)))
        operator = next(file.messages(2), None)
        stage = 0 if operator is None else operator.message(2).number(1)
        return stage, {item.text(1): _layout(item.message(2)) for item in file.messages(3)}
    except WireError as error:
        raise _damaged(url, str(error), short=isinstance(error, TruncatedError)) from None


def _layout(message: Message) -> _Layout:
    maps = [tensor_map.numbers(1) for tensor_map in message.messages(2)]
    return _Layout(
        dev_matrix=message.message(1).numbers(1),
        tensor_map=maps[0] if len(maps) == 1 else tuple(filter(None, maps)),
        field=message.number(5),
        opt_weight_shard_step=message.number(6),
        opt_weight_shard_size=message.number(7),
        param_split_shape=message.message(3).numbers(1) if 3 in message else None,
        tensor_shape=message.numbers(_GLOBAL_SHAPE) or None,
    )


def _cut(layout: _Layout, name: str, url: str) -> TensorMap:
    if layout.param_split_shape or layout.field > 0:
        raise UnsupportedError(
            f"Tensor {name!r} in {url} is an embedding table cut by 'param_split_shape' or "
            "'field', which cannot be converted. Merge it with MindSpore first."
        )
    devices = layout.dev_matrix or (1,)
    maps = [(entry,) if isinstance(entry, int) else entry for entry in layout.tensor_map]
    axes = tuple(tuple(len(devices) - 1 - m for m in entry if m != -1) for entry in maps)
    used = [axis for entry in axes for axis in entry]
    if len(devices) > _MAX_AXES or min(devices) < 1:
        raise _damaged(url, f"tensor {name!r} has the device matrix {list(devices[:_MAX_AXES])}")
    limits.require_at_most(math.prod(devices), limits.MAX_RANKS, "ranks", url)
    if len(set(used).intersection(range(len(devices)))) != len(used):
        raise _damaged(
            url,
            f"the tensor map {list(layout.tensor_map)} of tensor {name!r} does not name distinct "
            f"axes of its device matrix {list(devices)}",
        )
    cut, size = TensorMap(devices, axes), layout.opt_weight_shard_size
    if not (size and layout.opt_weight_shard_step):
        return cut
    parts = cut.replicas if size == -1 else size
    if parts < 1 or cut.replicas % parts or not axes:
        raise _damaged(
            url,
            f"tensor {name!r} has an optimizer shard of size {size}, which does not fit its "
            f"{cut.replicas} replicas",
        )
    return replace(cut, optimizer_parts=parts)


def _damaged(url: str, cause: str, *, short: bool = False) -> DamagedCheckpointError:
    return (IncompleteCheckpointError if short else DamagedCheckpointError)(
        f"{url} is not a sound MindSpore strategy: {cause}. "
        "Copy the file again, or name the strategy that the training run saved."
    )


def encode(stages: Mapping[int, Mapping[str, StrategyEntry]]) -> bytes:
    """Return a protobuf strategy, in the merged form if there are several stages."""
    fields = [numbers(1, [1])]
    for stage in stages:  # MindSpore's tools learn a file's stage from its first operator.
        fields.append(nested(2, nested(1, b"stage%d" % stage) + nested(2, numbers(1, [stage]))))
    for stage, parameters in stages.items():
        prefix = f"{stage}-" if len(stages) > 1 else ""
        fields += [
            nested(3, nested(1, f"{prefix}{name}".encode()) + nested(2, _encode_layout(parameter)))
            for name, parameter in parameters.items()
        ]
    return b"".join(fields)


def _encode_layout(parameter: StrategyEntry) -> bytes:
    cut, step, size = parameter.cut, 0, 0
    devices = cut.devices
    maps = [[len(devices) - 1 - axis for axis in axes] or [-1] for axes in cut.axes]
    if cut.optimizer_parts > 1:
        free = [axis for axis in cut.free_axes if devices[axis] > 1]
        step, size = math.prod(devices[free[-1] + 1 :]), cut.optimizer_parts
        used = [axis for axes in cut.axes for axis in axes]
        if free == [0] and used != sorted(used):
            devices = (1, *devices)  # Else MindSpore's converter takes the axes as sorted.
    if all(len(entry) == 1 for entry in maps):
        maps = [[entry[0] for entry in maps]]
    elif len(maps) == 1:
        maps.append([])  # A lone message would be read as one axis per dimension.
    return b"".join(
        [
            _lists(1, [devices]) + _lists(2, maps) + _lists(3, [[]]) + _lists(4, [[]]),
            numbers(5, [0]) + numbers(6, [step]) + numbers(7, [size]),
            numbers(_GLOBAL_SHAPE, parameter.shape or ()),
        ]
    )


def _lists(number: int, lists: Iterable[Iterable[int]]) -> bytes:
    return b"".join(nested(number, numbers(1, values)) for values in lists)
