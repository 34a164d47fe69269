"""What the schemes are recognised from: the tensors beside a weight, and the config."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ray_reshard.compute.schemes.scheme import MisfitError, Part, Quantised, Scheme
from ray_reshard.core.arrays import Shape
from ray_reshard.core.computed import shape_over
from ray_reshard.core.dtypes import BYTE
from ray_reshard.core.parameter import part_name
from ray_reshard.core.tensor import Tensor
from ray_reshard.sharding.scales import has_block_axes


@dataclass(frozen=True, slots=True)
class Module:
    """`settings` is the quantization_config. Leaves are named as beside a plain `weight`."""

    weight: str
    tensors: Mapping[str, Tensor]
    settings: Mapping[str, Any]

    @property
    def method(self) -> object:
        return self.settings.get("quant_method")

    def name(self, leaf: str) -> str:
        return part_name(self.weight, leaf)

    def __contains__(self, leaf: str) -> bool:
        return self.name(leaf) in self.tensors

    def __getitem__(self, leaf: str) -> Tensor:
        if leaf not in self:
            raise MisfitError(f"{self.name(leaf)!r} is missing")
        return self.tensors[self.name(leaf)]

    def part(self, leaf: str, per: Shape, *, transposed: bool = False) -> Part:
        return Part(leaf, self[leaf].dtype, per, transposed)

    def block(self, leaf: str, shape: Shape, *candidates: Iterable[Shape]) -> Shape:
        """Return the one block, among the first candidates with any, that gives these scales."""
        matrix, stored = shape[-2:], self[leaf].shape
        grid = stored[len(shape) - 2 :] if math.prod(stored) > 1 else ()
        grid = (*grid, 1, 1)[:2] if len(grid) < 2 else grid
        grid = grid[::2] if has_block_axes(stored, shape) else grid
        for blocks in candidates:
            fitting = {
                tuple(
                    min(step or length, length) for step, length in zip(b, matrix, strict=True)
                ): b
                for b in reversed([*blocks])
                if shape_over(matrix, b) == grid
            }
            if len(fitting) == 1:
                return fitting.popitem()[1]
            if fitting:
                break
        raise MisfitError(
            f"its shape {list(shape)} and scales of shape {list(stored)} fit no known block size. "
            "Give a config.json with the right quantization_config"
        )

    def quantised(self, scheme: Scheme, shape: Shape, **more: Any) -> Quantised:
        """Check that every part has the size that the scheme gives it."""
        if len(shape) not in (2, 3):
            raise MisfitError("it is neither a matrix nor a stack of them")
        if not (scheme.scale.dtype.is_float or scheme.scale.dtype == BYTE):
            raise MisfitError(f"its scales are {scheme.scale.dtype}")
        for part in scheme.parts.values():
            found, wanted = self[part.leaf].shape, (*shape[:-2], *part.shape_for(shape[-2:]))
            is_shared = math.prod(found) == 1 == math.prod(wanted[-2:])
            is_folded = part is scheme.codes and found[:-2] == wanted[:-1]
            alike = _long(found) == _long(wanted) or is_shared
            if not (alike or (is_folded and math.prod(found) == math.prod(wanted))):
                raise MisfitError(
                    f"{self.name(part.leaf)!r} has shape {list(found)}, where {scheme.label} "
                    f"needs {list(wanted)}"
                )
        names = {role: self.name(part.leaf) for role, part in scheme.parts.items()}
        return Quantised(self.weight, shape, scheme, names, **more)


def _long(shape: Shape) -> list[int]:
    return [length for length in shape if length != 1]
