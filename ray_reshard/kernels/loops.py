"""What loops are written with: two decorators, and the few operations that Python lacks.

A loop is plain Python that numba compiles. Importing numba costs more than most loops ever run,
so nothing here imports it: `machine_code.py` loads what was compiled before, and asks
`compiler.py` only for what is missing.

These habits let LLVM vectorise a loop:

- The innermost loop runs over one row, from `row(matrix, index)`, and has no branch that cannot
  become a select.
- numba widens integers to 64 bits at every step, so narrow them again with `u32` or `i32`.
- A loop never raises or allocates. It takes its scratch rows as arguments, and returns a number.

No index is checked, so the function that calls a loop must check the shapes.
"""

import struct
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ray_reshard.core.arrays import Array

Scalar = Any
"""A number within a loop, whose type numba infers."""
Row = Any
"""A pointer within a loop, which is indexed as an array of one dimension is."""
Loop = Callable[..., Scalar]
F = TypeVar("F", bound=Callable[..., Any])

u32: Callable[[Scalar], Scalar] = np.uint32
i32: Callable[[Scalar], Scalar] = np.int32
f32: Callable[[Scalar], Scalar] = np.float32
f64: Callable[[Scalar], Scalar] = np.float64

LANES = 16
"""How many elements `fill_lanes` writes, and the side of what `transpose_square` moves."""

HELPERS: list[Callable[..., Any]] = []


class Matrix(NamedTuple):
    """What a loop gets for an array. `pitch` is the bytes from one row to the next."""

    data: Row
    rows: int
    columns: int
    pitch: int


def inlined(helper: F) -> F:
    """Let loops call a function."""
    HELPERS.append(helper)
    return helper


def compiled(build: Callable[..., Loop]) -> Callable[..., Callable[..., float]]:
    """Turn a function that builds a loop from constants into one that returns it compiled.

    The compiled loop takes integers, floats, and arrays of two dimensions whose columns lie next
    to each other. It releases the GIL.
    """

    @cache
    def machine_code(constants: tuple[Hashable, ...], kinds: str) -> Callable[[bytes], float]:
        from ray_reshard.kernels.machine_code import load

        return load(f"{build.__qualname__}{constants!r}", lambda: build(*constants), kinds)

    @cache
    def specialised(*constants: Hashable) -> Callable[..., float]:
        def call(*arguments: Array | int | float) -> float:
            kinds, packed = _packed(arguments)
            return machine_code(constants, kinds)(packed)

        return call

    return specialised


def _packed(arguments: tuple[Array | int | float, ...]) -> tuple[str, bytes]:
    """Return a letter for the type of each argument, and all of them as words of 64 bits."""
    kinds, layout, words = "", "", list[int | float]()
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            (rows, columns), (pitch, step) = argument.shape, argument.strides
            if step != argument.itemsize and columns > 1:
                raise ValueError(f"The columns of an array are {step} bytes apart.")
            kinds, layout = kinds + argument.dtype.char, layout + "Qqqq"
            words += (argument.ctypes.data, rows, columns, pitch)
        else:
            is_float = isinstance(argument, float)
            kinds, layout = kinds + ("." if is_float else "#"), layout + ("d" if is_float else "q")
            words.append(argument)
    return kinds, struct.pack(layout, *words)


def require_shapes(shape: tuple[int, ...], *arrays: Array) -> None:
    for array in arrays:
        if array.shape != shape:
            raise ValueError(f"An array has shape {array.shape}, where a loop needs {shape}.")


# The rest exist only within loops: compiler.py gives each its instructions.


def row(matrix: Matrix, index: int) -> Row:
    raise NotImplementedError


def advanced(pointer: Row, elements: int) -> Row:
    """Return the row that begins so many elements further on."""
    raise NotImplementedError


def viewed(pointer: Row, kind: type) -> Row:
    """Return the same memory as numbers of another type. Neighbours vectorise best as one word."""
    raise NotImplementedError


def bits_of(value: Scalar) -> Scalar:
    """Return the bits of a float32 or float64, as an unsigned integer of its width."""
    raise NotImplementedError


def float_of(bits: Scalar) -> Scalar:
    """Return the float32 whose bits are the low 32 of an integer."""
    raise NotImplementedError


def add_square(total: Scalar, term: Scalar) -> Scalar:
    """Add to a sum that may be vectorised. Its last bits then depend on the processor."""
    raise NotImplementedError


def fill_lanes(pointer: Row, value: Scalar) -> None:
    """Set `LANES` elements to one value."""
    raise NotImplementedError


def transpose_square(source: Row, source_pitch: int, target: Row, target_pitch: int) -> None:
    """Copy `LANES` rows of `LANES` elements, so that they become columns."""
    raise NotImplementedError
