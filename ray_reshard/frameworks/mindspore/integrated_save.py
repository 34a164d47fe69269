"""Telling shards from the gathered whole tensors that `integrated_save` leaves in every rank.

No metadata shows which it is, and MindSpore decides it for each parameter. One differing byte
proves that a tensor is cut. Equal shards prove nothing if they repeat one number, as a new bias
or moment does, so those follow the other tensors. Any other equal shards stop the run.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from ray_reshard.core import remap
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.dtypes import BYTE
from ray_reshard.core.errors import DamagedCheckpointError, some_names
from ray_reshard.core.tensor import Tensor
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)

_PROBE_BYTES = 4096
_IF_SHARDS = "describe the files with a layout file in --source-layout"


@dataclass(frozen=True, slots=True)
class Unproven:
    """A tensor that the strategy cuts into `parts`, and whose global shape nothing records."""

    name: str
    parts: list[Tensor]
    joined: Tensor


class _Look(Enum):
    DIFFERENT = auto()
    CONSTANT = auto()
    EQUAL = auto()


def advice(first_file: str) -> str:
    return (
        f"If it was saved with integrated_save, name {first_file} itself as the source, "
        "with no strategy."
    )


def require_shards(
    checkpoint: Checkpoint, doubts: Sequence[Unproven], origin: str, first_file: StoredFile
) -> None:
    """Refuse tensors that seem to be gathered though the strategy cuts them.

    A few small reads nearly always settle a tensor. The rest are compared before the commit.
    """
    doubts = [doubt for doubt in doubts if doubt.joined.size]
    by_look: dict[_Look, list[Unproven]] = {look: [] for look in _Look}
    for doubt, look in zip(
        doubts, first_file.store.map(partial(_probe, checkpoint), doubts), strict=True
    ):
        by_look[look].append(doubt)
    if by_look[_Look.DIFFERENT]:
        checkpoint.comparisons.extend(
            [_must_differ(doubt, origin) for doubt in by_look[_Look.EQUAL]]
        )
        for doubt in by_look[_Look.CONSTANT]:
            _require_fit(doubt, checkpoint, origin)
        if constant := [doubt.name for doubt in by_look[_Look.CONSTANT]]:
            log.warning(
                "%s looks like one number repeated on every rank. It is joined as %s says, since "
                "other tensors are stored as shards.",
                *(some_names(constant), origin),
            )
    elif doubts:
        problem = (
            f"{origin} says that {doubts[0].name!r} is cut, but it and every other cut tensor look "
            f"the same on all ranks of {checkpoint.url}, so the files may hold whole tensors. "
            f"{advice(first_file.url)} If they are equal shards, {_IF_SHARDS}."
        )
        if by_look[_Look.EQUAL]:
            raise DamagedCheckpointError(problem)
        pairs = [(doubt.parts[0], other) for doubt in doubts for other in doubt.parts[1:]]
        first, second = (_bytes(side) for side in zip(*pairs, strict=True))
        checkpoint.comparisons.append(Comparison(first, second, problem, equal=False))


def _require_fit(doubt: Unproven, checkpoint: Checkpoint, origin: str) -> None:
    """Refuse a constant tensor that is already as large as its weight calls for.

    A moment has the shape of its weight, and a bias the length of one of its dimensions.
    """
    name, shape, stored = doubt.name, doubt.joined.shape, doubt.parts[0].shape
    if weight := checkpoint.tensors.get(name.partition(".")[2]):
        is_whole = weight.shape == stored
    elif name.endswith(".bias") and (weight := checkpoint.tensors.get(f"{name[:-4]}weight")):
        is_whole = len(shape) == 1 and shape[0] not in weight.shape and stored[0] in weight.shape
    else:
        return
    if is_whole:
        raise DamagedCheckpointError(
            f"{origin} says that {name!r} is cut, but each rank holds all that its weight calls "
            f"for, so integrated_save seems to have gathered it. To read it, {_IF_SHARDS}."
        )


def _must_differ(doubt: Unproven, origin: str) -> Comparison:
    repeated = doubt.parts[0]
    for axis, length in enumerate(doubt.joined.shape):
        repeated = remap.concatenate([repeated] * (length // repeated.shape[axis]), axis)
    problem = (
        f"{origin} says that {doubt.name!r} is cut, and other tensors are, but this one has the "
        "same bytes on all ranks. It may be a whole tensor that integrated_save gathered. Leave "
        f"it out with --exclude, or say which it is: {_IF_SHARDS}."
    )
    return Comparison(doubt.joined, repeated, problem, equal=False)


def _probe(checkpoint: Checkpoint, doubt: Unproven) -> _Look:
    """Compare the first and the last part at their middle and their ends."""
    first, last = (_bytes([part]) for part in (doubt.parts[0], doubt.parts[-1]))
    length, width = min(_PROBE_BYTES, first.size), doubt.joined.dtype.size
    end = first.size - length
    seen = bytearray()
    for start in dict.fromkeys((end // 2 // width * width, 0, end)):
        stretch = _read(checkpoint, first, start, length)
        if stretch != _read(checkpoint, last, start, length):
            return _Look.DIFFERENT
        seen += stretch
    return _Look.CONSTANT if seen[width:] == seen[:-width] else _Look.EQUAL


def _read(checkpoint: Checkpoint, data: Tensor, start: int, length: int) -> bytearray:
    result = bytearray()
    for source, offset, size in _runs(remap.narrow(data, 0, start, start + length)):
        reader, part = checkpoint.sources[source].open(), bytearray(size)
        try:
            reader.read_into(offset, memoryview(part))
        finally:
            reader.close()
        result += part
    return result


def _runs(local: Tensor) -> list[tuple[int, int, int]]:
    """Return the source, offset and length of a stored tensor's pieces, in row-major order."""
    pieces = remap.reshape(local, (local.size,)).pieces
    pieces = pieces.take(pieces.start[:, 0].argsort())
    lengths = (pieces.stop - pieces.start)[:, 0] * local.dtype.size
    return list(zip(pieces.source.tolist(), pieces.offset.tolist(), lengths.tolist(), strict=True))


def _bytes(tensors: Sequence[Tensor]) -> Tensor:
    runs = [run for local in tensors for run in _runs(local)]
    return remap.concatenate([Tensor.stored(s, at, (n,), BYTE) for s, at, n in runs], 0)
