"""The kernels that round floats to any scheme: they choose scales, and then the nearest codes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ray_reshard.compute.reducers import LargestMagnitude
from ray_reshard.compute.schemes.decoding import as_factors, block_within
from ray_reshard.compute.schemes.scheme import TENSOR_WIDE, Integer, Scheme, pack_rows
from ray_reshard.core.arrays import Array, Shape, Tile
from ray_reshard.core.computed import FLOAT32, Identity, Kernel, Loss, UnfitValuesError
from ray_reshard.core.dtypes import BYTE
from ray_reshard.kernels.casts import cast_into, widened
from ray_reshard.kernels.floats import MANTISSA, POWERS_OF_TWO, limits
from ray_reshard.kernels.quantized import block_maxima, encode, halve_scales, search_scales


@dataclass(frozen=True, slots=True)
class Encode(Kernel):
    """It makes the codes, then the scales and zero points of blocks.

    A scale that spans the tensor is a second input instead.
    """

    scheme: Scheme
    takes_narrow_floats = True

    @property
    def identity(self) -> Identity:
        return "encode", 1, self.scheme.identity

    def scratch(self, shape: Shape) -> int:
        height, width = block_within(self.scheme, shape)
        return 32 * -(-shape[0] // height) * -(-shape[1] // width) + 20 * shape[1]

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> Loss:
        scheme, values = self.scheme, inputs[0]
        block, global_scale = block_within(scheme, values.shape), None
        if scheme.block == TENSOR_WIDE:
            factors, zeros = as_factors(scheme, inputs[1], None), None
            largest = factors.item() * scheme.element.largest
        else:
            global_scale = inputs[1] if scheme.global_scale else None
            reach, below = _reach(scheme, values, block)
            largest = _require_finite(reach.max())
            _write_scales(out[1], scheme, reach, global_scale)
            if scheme.search and global_scale:
                search_scales(out[1], values, _divisor(scheme, global_scale).item(), *scheme.search)
            elif scheme.search:
                halve_scales(out[1].bits, values, reach)
            factors = as_factors(scheme, out[1], global_scale)
            zeros = None if scheme.symmetric else _zero_points(scheme, below / factors)
            if scheme.zero:
                _write_zero_points(out[2], scheme, np.zeros_like(reach) if zeros is None else zeros)
        codes = scheme.stored_codes
        return Loss(*encode(out[0].bits, values, codes, factors, zeros, block, largest))


@dataclass(frozen=True)
class TensorScale(LargestMagnitude):
    """The scale that spans a tensor, or several that are served as one."""

    scheme: Scheme

    @property
    def identity(self) -> Identity:
        return "tensor scale", 1, self.scheme.identity

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        super().__call__(origin, inputs, out)
        _require_finite(out[0].bits.view(np.float32).item())

    def finish(self, total: Array) -> Tile:
        scheme, largest = self.scheme, total.view(np.float32)
        scale = Tile.empty((1, 1), (scheme.global_scale or scheme.scale).dtype)
        if scheme.global_scale is None:
            _write_scales(scale, scheme, largest, None)
        else:
            reach = scheme.element.largest * limits(scheme.scale.dtype)[1]
            exact = largest / reach if scheme.global_multiplies else reach / largest
            _store(scale, np.where(np.isfinite(reach / largest), exact, 1))
        return scale


def _divisor(scheme: Scheme, global_scale: Tile) -> Array:
    """Return what the stored scales of blocks are divided by."""
    stored = widened(global_scale)
    return np.minimum(1 / stored, limits(FLOAT32)[1]) if scheme.global_multiplies else stored


def _reach(scheme: Scheme, values: Tile, block: Shape) -> tuple[Array, Array]:
    """Return what each block's largest positive code must stand for, and its least value negated.

    The second counts only where there are zero points.
    """
    if scheme.symmetric and not scheme.fills_negative_range:
        return (sizes := block_maxima(values, block)), sizes
    above, below = (block_maxima(values, block, side) for side in ("positives", "negatives"))
    if not scheme.symmetric:
        return above / 2 + below / 2, below
    largest = scheme.element.largest
    return np.maximum(above, below * np.float32(largest / (largest + 1))), below


def _require_finite(largest: float) -> float:
    if not math.isfinite(largest):
        raise UnfitValuesError(
            "holds NaN or infinity, which cannot be quantised. Convert an earlier checkpoint."
        )
    return float(largest)


def _write_scales(out: Tile, scheme: Scheme, reach: Array, global_scale: Tile | None) -> None:
    largest = scheme.element.largest
    if scheme.exponents == "mx":
        # As compressed-tensors does, a block whose mantissa reaches 1.75 takes the next power.
        powers = reach.view(np.int32) + (1 << MANTISSA - 2) >> MANTISSA
        return _write_powers_of_two(out, powers - int(math.log2(largest)))
    scales = reach / np.float32(largest)
    if scheme.exponents == "up":
        return _write_powers_of_two(out, scales.view(np.int32) + (1 << MANTISSA) - 1 >> MANTISSA)
    least, most = limits(out.dtype)
    if global_scale is not None:
        scales = np.minimum(scales * _divisor(scheme, global_scale), most)
    # No scale is 0, since a block of zeros would then give NaN.
    return _store(out, np.maximum(scales, max(least, float(np.finfo(np.float32).tiny))))


def _write_powers_of_two(out: Tile, biased: Array) -> None:
    biased = np.minimum(np.maximum(biased, 1), 254)
    if out.dtype == BYTE or out.dtype.name == POWERS_OF_TWO:
        out.bits[...] = biased
    else:
        _store(out, np.maximum((biased << MANTISSA).view(np.float32), limits(out.dtype)[0]))


def _store(out: Tile, scales: Array) -> None:
    if out.dtype == FLOAT32:
        out.bits[...] = scales.view(np.uint32)
    elif not cast_into(out, Tile.of(scales)):
        raise UnfitValuesError(f"needs a scale too large for {out.dtype}. Choose another --dtype.")


def _zero_points(scheme: Scheme, steps_below_zero: Array) -> Array:
    element = scheme.element
    assert isinstance(element, Integer)
    lowest = bool(scheme.zeros_less_one) - element.half
    zeros: Array = np.rint(np.clip(steps_below_zero - element.half, lowest, element.half - 1))
    return zeros


def _write_zero_points(out: Tile, scheme: Scheme, zeros: Array) -> None:
    if isinstance(element := scheme.element, Integer) and scheme.is_packed:
        unsigned = zeros + (element.half - bool(scheme.zeros_less_one))
        out.bits[...] = pack_rows(unsigned, element.bits, scheme.lanes)
    else:
        out.array[...] = zeros
