"""The proof that every element has one source, and that its bytes exist."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ray_reshard.core import limits
from ray_reshard.core.arrays import Ints, Shape, ints
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import SIZE_BY_CODE
from ray_reshard.core.errors import DamagedCheckpointError, IncompleteCheckpointError, some_names
from ray_reshard.core.sources import ZEROS, Source
from ray_reshard.core.tensor import Pieces, Tensor

_BATCH_PIECES = 100_000


def prove_complete(checkpoint: Checkpoint) -> None:
    """Refuse holes, undeclared overlaps, and pieces outside their tensor or their file."""
    tensors = checkpoint.tensors
    limits.require_at_most(len(tensors), limits.MAX_TENSORS, "tensors", checkpoint.url)
    limits.require_at_most(len(checkpoint.sources), limits.MAX_FILES, "files", checkpoint.url)
    for name, tensor in tensors.items():
        if tensor.ndim > limits.MAX_DIMENSIONS or tensor.nbytes > limits.MAX_FILE_BYTES:
            where = f"Tensor {name!r} of {checkpoint.url}"
            limits.require_at_most(tensor.ndim, limits.MAX_DIMENSIONS, "dimensions", where)
            limits.require_at_most(tensor.nbytes, limits.MAX_FILE_BYTES, "bytes", where)
    sizes = ints([source.size for source in checkpoint.sources])
    proved: set[tuple[Shape, bytes]] = set()
    for batch in _batches([*tensors.items(), *checkpoint.opaque.items()]):
        pieces = Pieces.concatenate([tensor.pieces for _, tensor in batch])
        counts = ints([len(tensor.pieces) for _, tensor in batch])
        owner = np.repeat(np.arange(len(batch)), counts)
        shapes = ints([tensor.shape for _, tensor in batch])[owner]
        _require_stored([name for name, _ in batch], owner, pieces, sizes, checkpoint.sources)
        whole = (pieces.start == 0).all(axis=1) & (pieces.stop == shapes).all(axis=1)
        trivial = np.zeros(len(batch), dtype=bool)
        trivial[owner[whole & (pieces.replica == 0)]] = True
        for index in np.flatnonzero(~trivial | (counts != 1)).tolist():
            _require_tiling(*batch[index], checkpoint, proved)


def _batches(tensors: Sequence[tuple[str, Tensor]]) -> Iterator[list[tuple[str, Tensor]]]:
    batches: defaultdict[int, list[tuple[str, Tensor]]] = defaultdict(list)
    counts: defaultdict[int, int] = defaultdict(int)
    for name, tensor in tensors:
        batches[tensor.ndim].append((name, tensor))
        counts[tensor.ndim] += len(tensor.pieces)
        if counts[tensor.ndim] > _BATCH_PIECES:
            del counts[tensor.ndim]
            yield batches.pop(tensor.ndim)
    yield from batches.values()


def _require_stored(
    names: list[str], owner: Ints, pieces: Pieces, sizes: Ints, sources: Sequence[Source]
) -> None:
    # In floats, because int64 would wrap on a hostile stride.
    reach = ((pieces.stop - pieces.start - 1.0) * pieces.strides).sum(axis=1)
    end = reach + pieces.offset + SIZE_BY_CODE[pieces.stored]
    negative = (pieces.offset < 0) | (pieces.strides < 0).any(axis=1)
    outside = negative | (end > np.append(sizes, 0)[pieces.source])
    for row in np.flatnonzero(outside & (pieces.source != ZEROS))[:1]:
        name, source = names[owner[row]], sources[pieces.source[row]]
        if negative[row]:
            raise DamagedCheckpointError(
                f"Tensor {name!r} has a negative offset or stride in {source.url}. "
                "The metadata is damaged: copy the checkpoint again."
            )
        raise IncompleteCheckpointError(
            f"Tensor {name!r} needs {end[row]:,.0f} bytes of {source.url}, which has only "
            f"{source.size:,}. The file is truncated: copy it again, or use an earlier checkpoint."
        )


def _require_tiling(
    name: str, tensor: Tensor, checkpoint: Checkpoint, proved: set[tuple[Shape, bytes]]
) -> None:
    pieces = tensor.pieces
    columns = (pieces.start, pieces.stop, pieces.replica)
    geometry = (tensor.shape, b"".join(column.tobytes() for column in columns))
    if geometry in proved:
        return

    def refuse(
        problem: str, rows: Ints, kind: type[DamagedCheckpointError] = DamagedCheckpointError
    ) -> DamagedCheckpointError:
        numbers = sorted(set(pieces.source[rows].tolist()) - {ZEROS})
        files = some_names([checkpoint.sources[number].url for number in numbers])
        return kind(
            f"Tensor {name!r} of shape {list(tensor.shape)} in {checkpoint.url} {problem}"
            f"{f' (its pieces are in {files})' if files else ''}. A rank's file may be missing "
            "or belong to another save: check that the checkpoint is complete."
        )

    outside = ((pieces.start < 0) | (pieces.stop > ints(tensor.shape))).any(axis=1)
    if outside.any():
        raise refuse("has a piece outside that shape", np.flatnonzero(outside))
    primary = pieces.take(pieces.replica == 0)
    fault = _first_fault(primary, tensor.shape) if tensor.size else None
    if fault is not None:
        inside = np.flatnonzero(((pieces.start <= fault) & (fault < pieces.stop)).all(axis=1))
        if (pieces.replica[inside] == 0).any():
            raise refuse(f"has pieces that overlap at {fault.tolist()} and are no replicas", inside)
        hole = _hole_from(fault, primary, tensor.shape)
        rows = f", rows {hole.start[0]}-{hole.stop[0] - 1}" if tensor.ndim else ""
        problem = f"has a hole: nothing covers {hole}{rows}"
        raise refuse(problem, np.arange(len(pieces)), IncompleteCheckpointError)
    proved.add(geometry)


def _first_fault(pieces: Pieces, shape: Shape) -> Ints | None:
    """Return the first index that is not covered exactly once.

    A box is a signed sum of the orthants at its corners, so boxes tile the tensor exactly
    when their corners cancel those of the tensor.
    """
    start = np.vstack([pieces.start, np.zeros((1, len(shape)), dtype=np.int64)])
    stop = np.vstack([pieces.stop, ints([shape])])
    sign = np.append(np.ones(len(pieces), dtype=np.int64), -1)
    for axis, length in enumerate(shape):
        inner = stop[:, axis] < length
        corner = start[inner]
        corner[:, axis] = stop[inner, axis]
        start, stop = np.vstack([start, corner]), np.vstack([stop, stop[inner]])
        sign = np.append(sign, -sign[inner])
    flat = np.ravel_multi_index(tuple(start.T), shape) if shape else np.zeros_like(sign)
    _, first, group = np.unique(flat, return_index=True, return_inverse=True)
    left = np.flatnonzero(np.bincount(group, weights=sign))
    return start[first[left[0]]] if len(left) else None


def _hole_from(index: Ints, pieces: Pieces, shape: Shape) -> Box:
    stop = index + 1
    for axis in reversed(range(len(shape))):
        stop[axis] = shape[axis]
        blocking = ((pieces.start < stop) & (index < pieces.stop)).all(axis=1)
        stop[axis] = pieces.start[blocking, axis].min(initial=shape[axis])
    return Box(tuple(index.tolist()), tuple(stop.tolist()))
