"""Tensors whose elements are a pure function of other tensors.

A computation works on a grid of rows and columns. Its inputs and outputs are matrices that lie
over that grid, so any box of the grid names a box of each. The pieces of an output point into
the computation as others point into a file, and every remapping applies to them.

A reduction folds whole grids into a small matrix. It is found by a pass before the tasks that
need it, and is then a source of bytes like any other.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import xxhash

from ray_reshard.core import remap
from ray_reshard.core.arrays import Array, Mask, Shape, Tile
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME, BYTE, DTYPES, DType
from ray_reshard.core.sources import ZEROS, Reader, Source
from ray_reshard.core.tensor import Tensor

FLOAT32 = BY_NAME["float32"]
NARROW_FLOATS = (BY_NAME["bfloat16"], BY_NAME["float16"])
WHOLE = 0
"""In `per`: every box needs, or makes, all of this axis."""
ORIGIN = 1 << 62
"""Computed pieces have offsets from here on, past the end of any file."""
OUTPUT_BITS = 56
# A tile takes in the grains of the computations that it reads, up to this length if it turns them.
_LONGEST_TURNED_GRAIN = 512

Identity = Sequence[object]
"""Strings, numbers, None, and lists or tuples of these."""


class Loss(NamedTuple):
    """The sums of the squares of a lossy kernel's errors, and of the exact values."""

    error: float
    norm: float


class UnfitValuesError(Exception):
    """Raised by a kernel. The text continues a sentence that begins with the tensor.

    `place` is that of the input which is at fault, if one is.
    """

    def __init__(self, text: str, place: int | None = None) -> None:
        super().__init__(text)
        self.place = place


def too_large_for(dtype: DType) -> str:
    """Return the rest of the sentence that refuses to make an infinity."""
    wider = "Use --dtype bf16 or --dtype fp32" if dtype.name == "float16" else "Use a wider --dtype"
    remedy = wider if dtype.size < 8 else "Convert an earlier checkpoint"
    return f"would have values too large for {dtype}, and so infinities. {remedy}."


class Kernel(ABC):
    """A pure function from a box of each input to a box of each output. It is pickled.

    It gives the same bits for a box as for each grain of it, and changes no input. It makes no
    NaN and no infinity, and raises UnfitValuesError instead.
    """

    __slots__ = ()
    takes_narrow_floats: ClassVar[bool] = False
    """Whether float32 inputs over the whole grid may come in 16 bits, and such an output be asked
    for in 16 bits. The kernel then widens and rounds in its own loop, which spares two passes."""

    @property
    @abstractmethod
    def identity(self) -> Identity:
        """A name, a version and every setting. It enters the plan hash, as Python's names do not.

        Raise the version when the bits change.
        """

    def scratch(self, shape: Shape) -> int:
        """Return the most bytes that it allocates for a box of this shape."""
        return 8 * shape[0] * shape[1] + 16 * shape[1]

    @abstractmethod
    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> Loss | None:
        """Fill `out` for the box of whole grains that begins at `origin` of the grid.

        Only at the grid's end is a grain short. The rows of `out` may have gaps between them.
        """


class Reducer(Kernel):
    """A kernel that folds each box into a total, which is its one `out`.

    Boxes come in any sizes and any order, on any workers. So `merge`, which joins two totals,
    must be exact, and sums of floats are kept as integers.
    """

    __slots__ = ()

    def merge(self, one: Array, other: Array) -> Array:
        total: Array = one + other
        return total

    @abstractmethod
    def start(self) -> Array:
        """Return the total of no boxes, as a matrix."""

    def finish(self, total: Array) -> Tile:
        """Return the result, from the total of all boxes."""
        return Tile.of(total)


class Input(NamedTuple):
    """A matrix with one element `per` so many rows and columns of the grid.

    A kernel gets every element that its box touches, so the first may begin before the box.
    """

    tensor: Tensor
    per: Shape = (1, 1)


class Output(NamedTuple):
    dtype: DType
    per: Shape = (1, 1)


@dataclass(frozen=True, slots=True, eq=False)
class Computation:
    """The source of computed pieces. `name` is what messages and reports call it.

    It is a chain of kernels on one grid. `feeds` has an entry for each input of the last
    `kernel`: the computation that makes it, or None if it is gathered. `inputs` are all that the
    chain gathers, in that order. What lies between two kernels exists for one box at a time.
    """

    name: str
    url: str
    kernel: Kernel
    feeds: "tuple[Computation | None, ...]"
    shape: Shape
    grain: Shape
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    depth: int
    """How many computations deep its gathered inputs go, itself included."""
    least_tile: Shape
    """With a smaller tile, the grains of those computations would be made many times over."""

    size: ClassVar[int] = (1 << 63) - 1
    remote: ClassVar[bool] = False

    @property
    def pitch(self) -> int:
        """Between rows of an output. The gap keeps any run of elements inside one row."""
        return 32 * self.shape[1]

    @property
    def version(self) -> str:
        outputs = [(dtype.name, per) for dtype, per in self.outputs]
        pers = [source.per for source in self.inputs]
        stated = (self._kernels(), self.shape, self.grain, outputs, pers)
        return _digest(stated, (source.tensor for source in self.inputs))

    def _kernels(self) -> Identity:
        return self.kernel.identity, [feed and feed._kernels() for feed in self.feeds]

    def scratch(self, shape: Shape) -> int:
        """Return the most bytes that `evaluate` allocates for a box of this shape."""
        feeds = [feed for feed in self.feeds if feed]
        between = math.prod(shape) * sum(feed.outputs[0].dtype.size for feed in feeds)
        return between + max([self.kernel.scratch(shape), *(feed.scratch(shape) for feed in feeds)])

    def evaluate(
        self, origin: Shape, shape: Shape, inputs: Sequence[Tile], out: Sequence[Tile]
    ) -> Loss | None:
        """Run the chain on one box. The `place` of an error is among the gathered inputs."""
        given, firsts, first = list[Tile](), list[int](), 0
        for feed in self.feeds:
            firsts.append(first)
            if feed is None:
                given.append(inputs[first])
                first += 1
                continue
            given.append(Tile.empty(shape, feed.outputs[0].dtype))
            try:
                feed.evaluate(origin, shape, inputs[first:], given[-1:])
            except UnfitValuesError as error:
                error.place = first + (error.place or 0)
                raise
            first += len(feed.inputs)
        try:
            return self.kernel(origin, given, out)
        except UnfitValuesError as error:
            error.place = firsts[error.place or 0]
            raise

    def open(self) -> Reader:
        raise TypeError(f"{self.name} is computed by tasks, and has no bytes to read")


@dataclass(frozen=True, slots=True, eq=False)
class Reduction:
    """The source of a reducer's result. A run puts the bytes that it found in the place of this.

    Each of `members` is the output of a computation with that reducer. It has an element for
    each grain, by which a task is told what to fold.
    """

    name: str
    url: str
    reducer: Reducer
    members: tuple[Tensor, ...]
    size: int

    remote: ClassVar[bool] = False

    @property
    def version(self) -> str:
        return _digest(self.reducer.identity, self.members)

    def open(self) -> Reader:
        raise TypeError(f"{self.name} must be reduced before it is read")


def compute(
    checkpoint: Checkpoint,
    name: str,
    kernel: Kernel,
    shape: Shape,
    inputs: Sequence[Input],
    outputs: Sequence[Output] = (Output(FLOAT32),),
    grain: Shape = (1, 1),
) -> list[Tensor]:
    """Add a computation on a grid of this shape to the sources, and return its outputs.

    The grain is widened until no element of an output lies across two grains. An input that is
    all of another computation's output, as it lies, joins this one in a chain.
    """
    shapes = [shape_over(shape, output.per) for output in outputs]
    if 0 in shape:
        return [Tensor.zeros(s, output.dtype) for s, output in zip(shapes, outputs, strict=True)]
    feeds, gathered = list[Computation | None](), list[Input]()
    grains = [grain, *(output.per for output in outputs)]
    for source in inputs:
        tensor, per = source
        wanted = zip(tensor.shape, shape_over(shape, per), per, strict=True)
        if any(step != WHOLE and found != length for found, length, step in wanted):
            raise ValueError(f"{tensor.shape} is not one element per {per} of {shape}")
        feeds.append(feed := _computation_as_it_lies(source, checkpoint.sources))
        if feed:
            gathered += feed.inputs
            grains.append(feed.grain)
        else:
            gathered.append(_as_stored(source) if kernel.takes_narrow_floats else source)
    grain = tuple(
        min(length, math.lcm(*(each[axis] or length for each in grains)))
        for axis, length in enumerate(shape)
    )
    used = [checkpoint.sources[n] for n in sources_of(source.tensor for source in gathered)]
    depth = 1 + max((s.depth for s in used if isinstance(s, Computation)), default=0)
    made = Computation(
        name,
        used[0].url if used else checkpoint.url,
        kernel,
        (*feeds,),
        shape,
        grain,
        (*gathered,),
        (*outputs,),
        depth,
        _least_tile(grain, shape, gathered, checkpoint.sources) if depth > 1 else grain,
    )
    number = checkpoint.add_source(made)
    return [
        Tensor.stored(number, ORIGIN + (n << OUTPUT_BITS), size, dtype, (made.pitch, dtype.size))
        for n, (size, (dtype, _)) in enumerate(zip(shapes, outputs, strict=True))
    ]


def _computation_as_it_lies(source: Input, sources: Sequence[Source]) -> Computation | None:
    tensor, pieces = source.tensor, source.tensor.pieces
    if source.per != (1, 1) or not starts_computed(tensor):
        return None
    inner = sources[number := pieces.table.item(0)]
    if not isinstance(inner, Computation):
        return None
    if (inner.shape, inner.outputs) != (tensor.shape, (Output(tensor.dtype),)):
        return None
    strides = np.array([inner.pitch, tensor.dtype.size])
    in_place = (pieces.source == number) & (pieces.offset == ORIGIN + pieces.start @ strides)
    upright = (pieces.strides == strides) | (pieces.stop - pieces.start == 1)
    return inner if in_place.all() and upright.all() else None


def _as_stored(source: Input) -> Input:
    tensor, stored = source.tensor, set(source.tensor.pieces.stored.tolist())
    if source.per != (1, 1) or len(stored) != 1 or tensor.dtype != FLOAT32:
        return source
    dtype = DTYPES[stored.pop()]
    return Input(replace(tensor, dtype=dtype)) if dtype in NARROW_FLOATS else source


def _least_tile(
    grain: Shape, shape: Shape, inputs: Sequence[Input], sources: Sequence[Source]
) -> Shape:
    least = grain
    for tensor, _ in inputs:
        pieces = tensor.pieces.take(is_computed(tensor))
        is_turned = (pieces.strides[:, 0] > 0) & (pieces.strides[:, 0] < pieces.strides[:, 1])
        for number, turned in set(zip(pieces.source.tolist(), is_turned.tolist(), strict=True)):
            if isinstance(inner := sources[number], Computation):
                tile = inner.least_tile
                if turned:
                    tile = tuple(min(length, _LONGEST_TURNED_GRAIN) for length in tile[::-1])
                least = tuple(map(max, least, tile))
    return tuple(
        min(length, -(-wanted // step) * step)
        for length, wanted, step in zip(shape, least, grain, strict=True)
    )


def as_inputs(tensors: Sequence[Tensor]) -> list[Input]:
    """Return tensors as matrices of float32, or of float64 if one of them is that."""
    dtype = max((FLOAT32, *(tensor.dtype for tensor in tensors)), key=lambda dtype: dtype.size)
    return [Input(replace(as_matrix(tensor), dtype=dtype)) for tensor in tensors]


def elementwise(
    checkpoint: Checkpoint,
    name: str,
    kernel: Kernel,
    *tensors: Tensor,
    whole: Sequence[Tensor] = (),
) -> Tensor:
    """Return a function of tensors of one shape, rounded to the first one's dtype when written.

    The kernel gets them `as_inputs`, and makes that dtype. After them it gets all of each matrix in
    `whole`, such as the result of a reduction.
    """
    first, inputs = tensors[0], as_inputs(tensors)
    grid = inputs[0].tensor
    inputs += [Input(matrix, (WHOLE, WHOLE)) for matrix in whole]
    (made,) = compute(checkpoint, name, kernel, grid.shape, inputs, [Output(grid.dtype)])
    return replace(remap.reshape(made, first.shape), dtype=first.dtype, fusion=first.fusion)


def reduce(
    checkpoint: Checkpoint,
    reducer: Reducer,
    members: Sequence[tuple[str, Sequence[Input]]],
    result: tuple[Shape, DType],
    grain: Shape = (1, 1),
) -> Tensor:
    """Add a reduction to the sources, and return its result, of this shape and dtype.

    Each member is a name and the inputs of one grid, whose shape is that of the first input.
    All members are folded into one total. An input may be the result of another reduction.
    """
    marks, (shape, dtype) = list[Tensor](), result
    for name, inputs in members:
        grid = inputs[0].tensor.shape
        marks += compute(checkpoint, name, reducer, grid, inputs, [Output(BYTE, grain)])
    nbytes = math.prod(shape) * dtype.size
    made = Reduction(members[0][0], checkpoint.url, reducer, (*marks,), nbytes)
    return Tensor.stored(checkpoint.add_source(made), 0, shape, dtype)


def as_matrix(tensor: Tensor) -> Tensor:
    if tensor.ndim == 2:
        return tensor
    return remap.reshape(tensor, (math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])))


def shape_over(grid: Shape, per: Shape) -> Shape:
    return tuple(-(-length // step) if step else 1 for length, step in zip(grid, per, strict=True))


def is_computed(tensor: Tensor) -> Mask:
    """Which pieces are. They are rounded once, from their own dtype to the tensor's last."""
    return tensor.pieces.offset >= ORIGIN


def starts_computed(tensor: Tensor) -> bool:
    return len(table := tensor.pieces.table) > 0 and table.item(1) >= ORIGIN


def sources_of(tensors: Iterable[Tensor]) -> list[int]:
    numbers = dict.fromkeys(n for tensor in tensors for n in tensor.pieces.source.tolist())
    return [number for number in numbers if number != ZEROS]


def with_inputs(numbers: Iterable[int], sources: Sequence[Source]) -> list[int]:
    """Return these sources, and all that the computations among them read, however deep."""
    found = list(numbers)
    seen = set(found)
    for number in found:
        if number != ZEROS and isinstance(source := sources[number], Computation):
            new = set(sources_of(tensor for tensor, _ in source.inputs)) - seen
            seen |= new
            found += sorted(new)
    return found


def _digest(stated: object, tensors: Iterable[Tensor]) -> str:
    tensors = list(tensors)
    forms = [(tensor.dtype.name, tensor.shape, len(tensor.pieces)) for tensor in tensors]
    digest = xxhash.xxh3_128(json.dumps([stated, forms], default=int).encode())
    for tensor in tensors:
        digest.update(tensor.pieces.table.tobytes())
    return digest.hexdigest()
