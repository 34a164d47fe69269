"""Telling shards from the gathered whole tensors that `integrated_save` leaves in every rank.

No metadata shows which it is. One tensor may have equal shards by chance, as zeros do, but the
save gathers all of them or none, so a single differing byte proves that the files hold shards.
"""

from collections.abc import Sequence

from ray_reshard.core import remap
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.dtypes import BYTE
from ray_reshard.core.tensor import Tensor

_PROBES, _PROBE_BYTES = 8, 4096

Pair = tuple[Tensor, Tensor]
"""Two local tensors that the strategy calls different parts of one tensor."""


def advice(first_file: str) -> str:
    return (
        f"If it was saved with integrated_save, name {first_file} itself as the source, "
        "with no strategy."
    )


def require_shards(
    checkpoint: Checkpoint, pairs: dict[str, list[Pair]], origin: str, first_file: str
) -> None:
    """Stop the run unless a pair differs. A few small reads nearly always settle it."""
    flat = [pair for of_tensor in pairs.values() for pair in of_tensor if pair[0].size]
    probes = flat[:: -(-len(flat) // _PROBES) or 1]
    if not flat or any(_head(checkpoint, a) != _head(checkpoint, b) for a, b in probes):
        return
    problem = (
        f"{origin} says that {next(iter(pairs))!r} is cut, but it and every other cut tensor have "
        f"the same bytes on all ranks of {checkpoint.url}, so the files may hold whole tensors. "
        f"{advice(first_file)} If they are equal shards, describe them with a layout file in "
        "--source-layout."
    )
    first, second = (_bytes(side) for side in zip(*flat, strict=True))
    checkpoint.comparisons.append(Comparison(first, second, problem, equal=False))


def _runs(local: Tensor) -> list[tuple[int, int, int]]:
    """Return the source, offset and length of a stored tensor's pieces, in row-major order."""
    pieces = remap.reshape(local, (local.size,)).pieces
    pieces = pieces.take(pieces.start[:, 0].argsort())
    lengths = (pieces.stop - pieces.start)[:, 0] * local.dtype.size
    return list(zip(pieces.source.tolist(), pieces.offset.tolist(), lengths.tolist(), strict=True))


def _head(checkpoint: Checkpoint, local: Tensor) -> bytearray:
    head = bytearray()
    for source, offset, length in _runs(local):
        if part := bytearray(min(length, _PROBE_BYTES - len(head))):
            reader = checkpoint.sources[source].open()
            try:
                reader.read_into(offset, memoryview(part))
            finally:
                reader.close()
            head += part
    return head


def _bytes(tensors: Sequence[Tensor]) -> Tensor:
    runs = [run for local in tensors for run in _runs(local)]
    return remap.concatenate([Tensor.stored(s, at, (n,), BYTE) for s, at, n in runs], 0)
