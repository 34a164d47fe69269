"""The kernel that turns the stored parts of any scheme into floats."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ray_reshard.compute.schemes.scheme import Float8, Integer, Scheme, unpack_rows
from ray_reshard.core.arrays import Array, Shape, Tile
from ray_reshard.core.computed import FLOAT32, Identity, Kernel, UnfitValuesError, too_large_for
from ray_reshard.core.dtypes import BY_NAME, BYTE
from ray_reshard.kernels.casts import cast_into, widened
from ray_reshard.kernels.floats import POWERS_OF_TWO
from ray_reshard.kernels.quantized import decode

# The height of a block that has all rows of any matrix.
_ALL_ROWS = 1 << 60


@dataclass(frozen=True, slots=True)
class Decode(Kernel):
    """Its inputs are the scheme's parts. With an index, it gets the scales of whole rows."""

    scheme: Scheme
    takes_narrow_floats = True

    @property
    def identity(self) -> Identity:
        return "decode", 1, self.scheme.identity

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        scheme, parts = self.scheme, dict(zip(self.scheme.parts, inputs, strict=True))
        block = block_within(scheme, out[0].shape)
        scales, zeros = as_factors(scheme, parts["scale"], parts.get("global_scale")), None
        if scheme.zero:
            zeros = _zero_points(scheme, parts["zero"], origin[0])[: len(scales)]
        if scheme.index:
            groups, block = _groups(parts["index"].array[0], block, scales.shape[1])
            scales = scales.take(groups, axis=1)
            zeros = None if zeros is None else zeros.take(groups, axis=1)
        stored = (parts["codes"].bits, scheme.stored_codes, scales, zeros, block, origin[0])
        if decode(out[0], *stored):
            return
        require_finite_scales(scales)
        # A code that is itself NaN or infinite stays so, as it would in a cast.
        decode(exact := Tile.empty(out[0].shape, FLOAT32), *stored)
        is_made = ~np.isfinite(exact.array)
        if isinstance(scheme.element, Float8):
            is_made &= np.isfinite(widened(parts["codes"]))
        if is_made.any() or not cast_into(out[0], exact):
            raise UnfitValuesError(too_large_for(out[0].dtype))


def require_finite_scales(*scales: Array) -> None:
    if not all(np.isfinite(each).all() for each in scales):
        raise UnfitValuesError(
            "has a scale that is NaN or infinite, and cannot be dequantized. "
            "Copy the file again, or convert an earlier checkpoint."
        )


def block_within(scheme: Scheme, shape: Shape) -> Shape:
    """Return the rows and columns that share a scale, as loops take them for a box."""
    return scheme.block[0] or _ALL_ROWS, scheme.block[1] or shape[1]


def as_factors(scheme: Scheme, scales: Tile, global_scale: Tile | None) -> Array:
    """Return what codes are multiplied by, as float32."""
    if scales.dtype == BYTE:  # Powers of two are mostly stored as plain bytes.
        scales = Tile(scales.bits, BY_NAME[POWERS_OF_TWO])
    if global_scale is None:
        return widened(scales)
    factors, overall = widened(scales), widened(global_scale)
    return factors * overall if scheme.global_multiplies else factors / overall


def _zero_points(scheme: Scheme, stored: Tile, first_row: int) -> Array:
    if not (isinstance(element := scheme.element, Integer) and scheme.is_packed):
        return stored.array.astype(np.float32)
    words = stored.bits
    if scheme.zeros_less_one == "word":
        words = words + sum(1 << element.bits * lane for lane in scheme.lanes)
    zeros = unpack_rows(words, element.bits, scheme.lanes)[first_row % len(scheme.lanes) :]
    if scheme.zeros_less_one == "each":
        zeros = (zeros + 1) & (2 * element.half - 1)
    return zeros.astype(np.float32) - element.half


def _groups(index: Array, block: Shape, count: int) -> tuple[Array, Shape]:
    """Return the group of each block of columns. Columns in order make long blocks."""
    if index.min() < 0 or index.max() >= count:
        raise UnfitValuesError(
            f"has a group index outside its {count} groups. The file is damaged: copy it again."
        )
    if (index[:: block[1]].repeat(block[1])[: len(index)] == index).all():
        return index[:: block[1]], block
    return index, (block[0], 1)
