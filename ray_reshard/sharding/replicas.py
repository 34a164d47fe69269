"""Comparisons that prove declared replicas equal: by sample, or whole for --check-replicas."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from operator import add

import numpy as np

from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.computed import Computation, sources_of, with_inputs
from ray_reshard.core.dtypes import DTYPES
from ray_reshard.core.sources import ZEROS
from ray_reshard.core.tensor import Pieces, Tensor
from ray_reshard.core.units import KIB, MIB

_WHOLE_BYTES, _SAMPLE_BYTES = MIB, 8 * KIB


def sampled_replicas(
    checkpoint: Checkpoint, names: Iterable[str], origin: str, advice: Callable[[str], str]
) -> list[Comparison]:
    """Compare small replicas whole, and large ones at their start, middle and end.

    A layout that takes a cut tensor for a replicated one would keep one rank's share of it.
    """
    comparisons = []
    for name in names:
        tensor = checkpoint.tensors[name]
        for number in range(1, int(tensor.pieces.replica.max(initial=0)) + 1):
            copy = tensor.pieces.take(tensor.pieces.replica == number)
            if not len(copy):
                continue
            copy.replica[:] = 0
            corners = zip(copy.start.tolist(), copy.stop.tolist(), strict=True)
            boxes = [Box(tuple(start), tuple(stop)) for start, stop in corners]
            if tensor.nbytes > _WHOLE_BYTES:
                most = _SAMPLE_BYTES // tensor.dtype.size
                boxes = [sample for box in boxes for sample in _samples(box, most)]
            problem = (
                f"{origin} makes tensor {name!r} of {checkpoint.url} a replica, but the ranks hold "
                f"different values. {advice(name)}"
            )
            second = Tensor(tensor.shape, tensor.dtype, copy)
            comparisons.append(Comparison(tensor, second, problem, boxes=tuple(boxes)))
    return comparisons


def _samples(box: Box, most: int) -> list[Box]:
    first = next(box.runs(most))
    room = [length - taken for length, taken in zip(box.shape, first.shape, strict=True)]
    shifts = dict.fromkeys(tuple(length * n // 2 for length in room) for n in range(3))
    return [
        Box(*(tuple(map(add, at, shift)) for at in (first.start, first.stop))) for shift in shifts
    ]


def replica_comparisons(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with these comparisons in place of its own."""
    tensors = [*checkpoint.tensors.items()]
    for number in with_inputs(sources_of(checkpoint.tensors.values()), checkpoint.sources):
        if isinstance(source := checkpoint.sources[number], Computation):
            tensors += [(source.name, tensor) for tensor, _ in source.inputs]
    comparisons = [
        comparison
        for name, tensor in tensors
        if tensor.pieces.replica.any()
        for comparison in _comparisons(name, tensor.pieces, checkpoint)
    ]
    return replace(checkpoint, comparisons=comparisons)


def _comparisons(name: str, pieces: Pieces, checkpoint: Checkpoint) -> Iterator[Comparison]:
    originals = pieces.take(pieces.replica == 0)
    for row in np.flatnonzero(pieces.replica).tolist():
        copy = pieces.take(np.array([row]))
        start, stop = copy.start[0], copy.stop[0]
        original = originals.clipped(start, stop).without_empty().moved(-start)
        copy = copy.moved(-start)
        copy.replica[:] = 0
        # As stored: a cast could round a difference away.
        shape, dtype = tuple((stop - start).tolist()), DTYPES[copy.stored[0]]
        first, second = (
            "zeros" if side.source[0] == ZEROS else checkpoint.sources[side.source[0]].url
            for side in (original, copy)
        )
        problem = (
            f"The replicas of tensor {name!r} differ between {first} and {second}. The ranks have "
            "drifted apart, or the tensor is cut and not replicated: check the source's layout."
        )
        yield Comparison(Tensor(shape, dtype, original), Tensor(shape, dtype, copy), problem)
