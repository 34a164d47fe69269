"""bitsandbytes' NF4, FP4 and int8, which are read but never written.

At 4 bits a weight is flattened, so a block may run from one row into the next. Its shape and its
block size are JSON in a tensor of bytes. With nested scales, the scales are codes themselves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import msgspec
import numpy as np

from ray_reshard.compute.schemes.bytewise import INT8
from ray_reshard.compute.schemes.decoding import require_finite_scales
from ray_reshard.compute.schemes.module import Module
from ray_reshard.compute.schemes.scheme import TENSOR_WIDE, MisfitError
from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape, Tile
from ray_reshard.core.checkpoint import Checkpoint, read_bits
from ray_reshard.core.computed import (
    FLOAT32,
    Identity,
    Input,
    Kernel,
    UnfitValuesError,
    compute,
    is_computed,
    too_large_for,
)
from ray_reshard.core.dtypes import BYTE, DType
from ray_reshard.core.errors import MispredictedError
from ray_reshard.core.stopping import Pool
from ray_reshard.core.tensor import Tensor
from ray_reshard.kernels.tables import look_up

METHOD = "bitsandbytes"
_STATES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")
_LONGEST_RECORD = 4096
_READS_AT_ONCE = 32
_SIGNED_BYTES = np.arange(256, dtype=np.uint8).view(np.int8).astype(np.float32)[None]

_BlockSize = Literal[32, 64, 128, 256, 512, 1024, 2048, 4096]


class _State(msgspec.Struct):
    """What `quant_state` holds."""

    quant_type: Literal["nf4", "fp4"]
    blocksize: _BlockSize
    shape: Annotated[
        tuple[Annotated[int, msgspec.Meta(gt=0)], ...], msgspec.Meta(min_length=1, max_length=8)
    ]
    nested_blocksize: _BlockSize | None = None
    nested_dtype: Literal["float32"] = "float32"
    nested_offset: float | None = None


@dataclass(frozen=True, slots=True)
class LookUp(Kernel):
    """Its inputs are codes, a scale for each `width` columns, and a table unless codes are int8.

    It computes in the order that bitsandbytes does, and so gives the same bits.
    """

    width: int
    factor: float = 1.0
    offset: float = -0.0
    """Adding -0 changes nothing, not even the sign of a zero."""
    takes_narrow_floats = True

    @property
    def identity(self) -> Identity:
        return "look up", 1, self.width, self.factor, self.offset

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        scales, table = inputs[1].array, inputs[2].array if inputs[2:] else _SIGNED_BYTES
        # The last word of a wider storage type is padded.
        count = -(-out[0].shape[1] // 2) if table.size == 16 else None
        codes = inputs[0].bits.view(np.uint8)[:, :count]
        if not look_up(out[0], codes, table, scales, self.width, self.factor, self.offset):
            require_finite_scales(scales, table)
            raise UnfitValuesError(too_large_for(out[0].dtype))


def holds(module: Module) -> bool:
    """Whether it is a weight of bitsandbytes, sound or not."""
    leaves = ("absmax", *_STATES)
    return "SCB" in module or any(f"{module.weight}.{leaf}" in module.tensors for leaf in leaves)


def count_of_codes(module: Module) -> int:
    """It needs no read, and so counts the few that pad the last word too."""
    return module["weight"].nbytes * (1 if "SCB" in module else 2)


def records(checkpoint: Checkpoint, modules: Sequence[Module]) -> dict[str, bytes]:
    """Read the few bytes that describe each weight. The plan depends on them."""
    tensors = checkpoint.tensors
    names = [
        name
        for module in modules
        for name in (*(f"{module.weight}.{leaf}" for leaf in _STATES), module.name("weight_format"))
        if name in tensors and tensors[name].nbytes <= _LONGEST_RECORD
    ]
    names = [name for name in names if not is_computed(tensors[name]).any()]
    with Pool(_READS_AT_ONCE) as pool:
        found = pool.map(lambda name: read_bits(tensors[name], checkpoint.sources), names)
        return {name: bits.tobytes() for name, bits in zip(names, found, strict=True)}


def decoded(
    checkpoint: Checkpoint, module: Module, read: dict[str, bytes]
) -> tuple[Tensor, list[str]]:
    """Return the weight as float32, and the names of the tensors that it is made of."""
    parts = _Parts(checkpoint, module, read, [module.weight])
    return parts.of_8_bits() if "SCB" in module else parts.of_4_bits(), parts.used


@dataclass(frozen=True, slots=True)
class _Parts:
    """Takes the tensors of one weight, checks them, and notes which it has `used`."""

    checkpoint: Checkpoint
    module: Module
    read: dict[str, bytes]
    used: list[str]

    def of_8_bits(self) -> Tensor:
        codes, form = self.module["weight"], self.module.name("weight_format")
        if codes.dtype != INT8 or codes.ndim != 2 or not codes.size:
            raise MisfitError("it has the scales of bitsandbytes' int8, and is no matrix of int8")
        if form in self.module.tensors and any(self._record(form)):
            raise MisfitError(f"it is tiled for one kind of GPU, as {form!r} says")
        rows, columns = codes.shape
        scales = self._take(self.module.name("SCB"), FLOAT32, (rows, 1))
        inputs = [Input(codes), Input(scales, (1, columns))]
        return self._computed(LookUp(columns, factor=1 / 127), codes.shape, inputs)

    def of_4_bits(self) -> Tensor:
        name, codes, state = self.module.weight, self.module["weight"], self._state()
        size, block, last = math.prod(state.shape), state.blocksize, state.shape[-1]
        # Where blocks run across rows, the whole weight is one long row.
        rows, columns = (1, size) if last % block else (size // last, last)
        per_word = 2 * codes.dtype.size
        codes = self._take(name, codes.dtype, (rows, -(-columns // per_word)))
        scales = self._scales(state, -(-size // block))
        inputs = [
            Input(codes, (1, per_word)),
            Input(remap.reshape(scales, (rows, scales.size // rows)), (1, block)),
            Input(self._take(f"{name}.quant_map", FLOAT32, (1, 16)), TENSOR_WIDE),
        ]
        return remap.reshape(self._computed(LookUp(block), (rows, columns), inputs), state.shape)

    def _scales(self, state: _State, count: int) -> Tensor:
        name, block, offset = self.module.weight, state.nested_blocksize, state.nested_offset
        if block is None or offset is None:
            return self._take(f"{name}.absmax", FLOAT32, (1, count))
        inputs = [
            Input(self._take(f"{name}.absmax", BYTE, (1, count))),
            Input(
                self._take(f"{name}.nested_absmax", FLOAT32, (1, -(-count // block))), (1, block)
            ),
            Input(self._take(f"{name}.nested_quant_map", FLOAT32, (1, 256)), TENSOR_WIDE),
        ]
        return self._computed(LookUp(block, offset=offset), (1, count), inputs)

    def _state(self) -> _State:
        names = [f"{self.module.weight}.{leaf}" for leaf in _STATES]
        name = next((name for name in names if name in self.module.tensors), None)
        if name is None:
            raise MisfitError(f"'{self.module.weight}.quant_state.*' is missing")
        try:
            return msgspec.json.decode(self._record(name), type=_State)
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            problem = f"{name!r} is not the state that bitsandbytes writes ({error})"
        if self.checkpoint.predictions is not None:
            raise MispredictedError(f"{problem}.")
        raise MisfitError(problem)

    def _record(self, name: str) -> bytes:
        if name not in self.read:
            raise MisfitError(f"{name!r} is computed, or longer than {_LONGEST_RECORD} bytes")
        self.used.append(name)
        return self.read[name]

    def _take(self, name: str, dtype: DType, shape: Shape) -> Tensor:
        if (tensor := self.module.tensors.get(name)) is None:
            raise MisfitError(f"{name!r} is missing")
        if (tensor.dtype, tensor.size) != (dtype, math.prod(shape)):
            raise MisfitError(
                f"{name!r} has {tensor.size} elements of {tensor.dtype}, where bitsandbytes needs "
                f"{math.prod(shape)} of {dtype}"
            )
        self.used.append(name)
        return remap.reshape(replace(tensor, fusion=None), shape)

    def _computed(self, kernel: LookUp, shape: Shape, inputs: list[Input]) -> Tensor:
        name = self.module.weight
        return compute(self.checkpoint, name, kernel, shape, inputs, grain=(1, kernel.width))[0]
