"""Normalisations that a layout declares: the cuts that they forbid, and the ways to spread them.

The strategies are derived as MindSpore's LayerNorm derives them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec

from ray_reshard.core.arrays import Shape
from ray_reshard.core.errors import LayoutError
from ray_reshard.core.limits import MAX_DIMENSIONS
from ray_reshard.core.patterns import FirstMatch
from ray_reshard.sharding.arrangement import Arrangement

# Shards along this mesh axis are gathered before any computation.
_STORAGE_AXIS = "fsdp"

UNCUT = -1


class Norm(msgspec.Struct, forbid_unknown_fields=True, frozen=True, omit_defaults=True):
    """Normalises an input of `input_rank` dimensions over those from `begin_norm_axis` on.

    `gamma` and `beta` are globs on tensor names. Those tensors line up with the input's end.
    """

    gamma: str
    beta: str | None = None
    input_rank: Annotated[int, msgspec.Meta(ge=1, le=MAX_DIMENSIONS)] = 3
    begin_norm_axis: int = -1

    def __post_init__(self) -> None:
        if not -self.input_rank <= self.begin_norm_axis < self.input_rank:
            raise ValueError(
                f"begin_norm_axis is {self.begin_norm_axis}, but with input_rank "
                f"{self.input_rank} it must be from {-self.input_rank} to {self.input_rank - 1}"
            )

    @property
    def first_axis(self) -> int:
        return self.begin_norm_axis % self.input_rank


def matching(glob: str | None, names: Iterable[str]) -> list[str]:
    first = FirstMatch([] if glob is None else [glob])
    return [name for name in names if first(name) is not None]


def require_uncut(norms: Sequence[Norm], arrangement: Arrangement) -> None:
    """Refuse a gamma or beta that is cut, for computation, along a normalised axis."""
    names = arrangement.checkpoint.tensors
    for norm in norms:
        for name in (*matching(norm.gamma, names), *matching(norm.beta, names)):
            _require_tensor_uncut(norm, name, arrangement)


def _require_tensor_uncut(norm: Norm, name: str, arrangement: Arrangement) -> None:
    shape, placement = arrangement.checkpoint.tensors[name].shape, arrangement.placements[name]
    if len(shape) > norm.input_rank:
        raise LayoutError(
            f"Tensor {name!r} has {len(shape)} dimensions, but the input of its normalisation "
            f"has only {norm.input_rank}. Correct 'input_rank' or the glob in 'norms'."
        )
    for dimension, axes in enumerate(placement.shard[: len(shape)]):
        input_axis = norm.input_rank - len(shape) + dimension
        cutting = [a for a in axes if a != _STORAGE_AXIS and placement.mesh.axes[a] > 1]
        if cutting and input_axis >= norm.first_axis:
            raise LayoutError(
                f"Tensor {name!r} of shape {list(shape)} is cut on dimension {dimension} by mesh "
                f"axis {cutting[0]!r}, but that is axis {input_axis} of an input that is "
                f"normalised from axis {norm.first_axis} on: each rank would take the mean and "
                "variance of its own slice. Replicate the tensor, or shard it for storage only, "
                f"with 'storage' or a mesh axis named {_STORAGE_AXIS}."
            )


@dataclass(frozen=True, slots=True)
class NormStrategy:
    """Cuts count the parts of each dimension. Maps count device axes from the right.

    The output is cut and mapped as the input is. `statistics` are the mean and the variance.
    `repeats` devices compute the same slice, and `bytes_per_device` covers all six tensors.
    """

    input_cuts: Shape
    gamma_cuts: Shape
    beta_cuts: Shape | None
    device_matrix: Shape
    input_map: Shape
    gamma_map: Shape
    beta_map: Shape | None
    statistics_shape: Shape
    statistics_map: Shape
    repeats: int
    bytes_per_device: int


@dataclass(frozen=True, slots=True)
class SizedNorm:
    """A normalisation with the shapes of its tensors, all of `item_size` bytes an element."""

    norm: Norm
    input: Shape
    gamma: Shape
    beta: Shape | None
    item_size: int

    def misfit(self) -> str | None:
        """Return why the input is not one of this normalisation, or None if it is."""
        if len(self.input) != self.norm.input_rank:
            return f"its input has {self.norm.input_rank} dimensions, not {len(self.input)}"
        for shape in (self.gamma, self.beta or ()):
            if _tail(self.input, shape) != shape:
                return f"its input ends in {list(shape)}, which {list(self.input)} does not"
        return None

    def strategies(self, devices: int) -> list[NormStrategy]:
        """Return every valid strategy, those that leave devices to repeat the work included."""
        first = self.norm.first_axis
        whole = (1,) * (len(self.input) - first)
        return [self.strategy(cuts + whole, devices) for cuts in _cuts(self.input[:first], devices)]

    def strategy(self, cuts: Shape, devices: int) -> NormStrategy:
        """Derive everything else from the cuts of the input."""
        if problem := self.misfit() or self._fault(cuts, devices):
            raise LayoutError(
                f"The normalisation with gamma {self.norm.gamma!r} cannot be cut into "
                f"{list(cuts)} on {devices} devices: {problem}."
            )
        first, repeats = self.norm.first_axis, devices // math.prod(cuts)
        matrix = (*cuts, repeats) if repeats > 1 else cuts
        input_map = tuple(len(matrix) - 1 - axis for axis in range(len(cuts)))
        normalised = len(cuts) - first
        statistics = self.input[:first] + (1,) * normalised
        shapes = [self.input, self.input, statistics, statistics, self.gamma]
        shapes += [] if self.beta is None else [self.beta]
        elements = sum(math.prod(shape) // math.prod(_tail(cuts, shape)) for shape in shapes)
        return NormStrategy(
            input_cuts=cuts,
            gamma_cuts=_tail(cuts, self.gamma),
            beta_cuts=None if self.beta is None else _tail(cuts, self.beta),
            device_matrix=matrix,
            input_map=input_map,
            gamma_map=_tail(input_map, self.gamma),
            beta_map=None if self.beta is None else _tail(input_map, self.beta),
            statistics_shape=statistics,
            statistics_map=input_map[:first] + (UNCUT,) * normalised,
            repeats=repeats,
            bytes_per_device=elements * self.item_size,
        )

    def _fault(self, cuts: Shape, devices: int) -> str | None:
        if len(cuts) != len(self.input):
            return f"the input has {len(self.input)} dimensions"
        for axis, (length, parts) in enumerate(zip(self.input, cuts, strict=True)):
            if parts < 1 or length % parts:
                return f"{parts} parts do not divide axis {axis} of length {length}"
            if parts > 1 and axis >= self.norm.first_axis:
                return f"axis {axis} is normalised, so its mean and variance need all of it"
        if devices % math.prod(cuts):
            return f"{math.prod(cuts)} parts do not divide the devices"
        return None


def _tail(values: Shape, like: Shape) -> Shape:
    return values[max(0, len(values) - len(like)) :]


def _cuts(lengths: Shape, devices: int) -> Iterator[Shape]:
    if not lengths:
        yield ()
        return
    for parts in divisors(math.gcd(lengths[0], devices)):
        for rest in _cuts(lengths[1:], devices // parts):
            yield (parts, *rest)


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
