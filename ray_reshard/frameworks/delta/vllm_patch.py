"""vLLM's `sparse_disk/1`: a file for each version, with the positions and values that changed.

The receiver checks no hash, and would apply a patch to any model. So a patch is added to a folder
only if its base is, by content, what the patch before it leads to.
"""

import json
import re
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from ray_reshard.containers.merge import joined_with
from ray_reshard.containers.options import ReadOptions
from ray_reshard.containers.safetensors import file_image
from ray_reshard.core.arrays import Array, Ints, Tile, ints
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.encoding import Encoded, Encoding, Finished, Pair
from ray_reshard.core.errors import BaseError, SequenceError, UnsupportedError, some_names
from ray_reshard.core.shard import Shard
from ray_reshard.core.tensor import Pieces, Tensor
from ray_reshard.frameworks.delta import PATCH_FILES, blocks
from ray_reshard.frameworks.delta.writing import require_same_config
from ray_reshard.frameworks.framework import EncodingRequest
from ray_reshard.kernels.deltas import changed_places
from ray_reshard.storage.folder import Folder

FORMAT = "sparse_disk/1"
_MOST_FOR_INT32 = 1 << 31


def refuse_to_read(folder: Folder, options: ReadOptions) -> Checkpoint:
    raise UnsupportedError(
        f"{folder.url} holds patches for a running vLLM, which say nothing of the model that they "
        "apply to. Read the step that they were made from. To keep steps, use --to delta."
    )


def _index_dtype(count: int) -> DType:
    return BY_NAME["int64" if count > _MOST_FOR_INT32 else "int32"]


def _encode(
    first: int, count: int, new: Tile, old: Tile | None
) -> tuple[Sequence[bytes | Array], Sequence[int]]:
    """The record is the positions and then the values. Notes are their number and two hashes."""
    assert old is not None
    after, before = new.bits[0], old.bits[0]
    places = changed_places(after, before)
    positions = (places.astype(np.int64) + first).astype(_index_dtype(count).name)
    notes = (len(places), blocks.hash_of(before), blocks.hash_of(after))
    return [positions.view(np.uint8), after[places].view(np.uint8)], notes


class PatchEncoding(Encoding):
    """The next version in a folder of patches."""

    def __init__(self, request: EncodingRequest) -> None:
        step, base = request.checkpoint, _as_served(request)
        self.checkpoint, olds = joined_with(step, base, base.tensors)
        self.bases = (request.base_url, *base.bases)
        self.pairs = [Pair(name, tensor, olds[name]) for name, tensor in step.tensors.items()]
        self.encoder, self.notes, self.block = _encode, 3, blocks.BLOCK
        self.identity, self.images = FORMAT, []
        self.kept, self._urls = request.earlier_files, (request.target_url, request.base_url)
        versions = (
            int(re.sub(r"\D", "", name)) for name in self.kept if re.fullmatch(PATCH_FILES, name)
        )
        self.names = [f"patch-{max(versions, default=0) + 1:012}.safetensors"]

    def finish(self, encoded: Encoded) -> Finished:
        counts = np.bincount(encoded.pair, encoded.notes[:, 0], len(self.pairs)).astype(np.int64)
        # Tensors that need wide positions get groups of their own, so that the others do not.
        kinds = [(new.dtype, _index_dtype(new.size)) for _, new, _ in self.pairs]
        changed = np.flatnonzero(counts).tolist()
        groups = {kind: n for n, kind in enumerate(dict.fromkeys(kinds[n] for n in changed))}
        patches = [
            {"name": name, "shape": new.shape, "group": groups[kinds[n]], "count": int(counts[n])}
            for n in changed
            for name, new, _ in [self.pairs[n]]
        ]
        group_of = ints([groups.get(kind, -1) for kind in kinds])[encoded.pair]
        shards = [
            shard
            for kind, number in groups.items()
            for shard in _group(number, *kind, encoded, np.flatnonzero(group_of == number))
        ]
        shards.sort(key=lambda shard: -shard.tensor.dtype.size)
        metadata = {"format": FORMAT, "patches": json.dumps(patches)}
        content = " ".join(self._hash_of(encoded, side) for side in (1, 2))
        return Finished([file_image(self.names[0], shards, metadata, marker=True)], content)

    def _hash_of(self, encoded: Encoded, column: int) -> str:
        """Hash the base or the step in the order of the names, which no layout changes."""
        edges = np.searchsorted(encoded.pair, np.arange(len(self.pairs) + 1)).tolist()
        digest, hashes = xxhash.xxh3_128(), np.ascontiguousarray(encoded.notes[:, column])
        for name, number in sorted((pair.name, n) for n, pair in enumerate(self.pairs)):
            digest.update(name.encode() + hashes[edges[number] : edges[number + 1]].tobytes())
        return digest.hexdigest()

    def require_next(self, before: str, content: str) -> None:
        if before.partition(" ")[2] != content.partition(" ")[0]:
            target, base = self._urls
            raise SequenceError(
                f"The last patch in {target} does not lead to {base}, so a server that applied "
                "both would hold a wrong model. Name the step of that patch with --base, or "
                "choose another folder for a server that starts from this base."
            )


def _group(
    number: int, dtype: DType, positions: DType, encoded: Encoded, rows: Ints
) -> Iterator[Shard]:
    """Yield a group's two tensors, each with a piece in the record of every block."""
    counts, offset = encoded.notes[rows, 0], encoded.offset[rows]
    stop = np.cumsum(counts)[:, None]
    for leaf, kind, at in (
        ("indices", positions, offset),
        ("values", dtype, offset + counts * positions.size),
    ):
        pieces = Pieces.from_columns(
            source=encoded.source[rows],
            offset=at,
            stored=kind.code,
            start=stop - counts[:, None],
            stop=stop,
            strides=np.full_like(stop, kind.size),
        )
        yield Shard.whole(f"{number}.{leaf}", Tensor((int(counts.sum()),), kind, pieces))


def _as_served(request: EncodingRequest) -> Checkpoint:
    """Return the base as the server has it: as it is stored, or else converted like the step."""
    step, stored = request.checkpoint, request.base
    assert stored is not None
    require_same_config(step, stored)
    if (misfit := _misfit(step, stored)) is None:
        return stored
    if converted := request.converted_base():
        if (other := _misfit(step, converted)) is None:
            return converted
        misfit = misfit if step.tensors.keys() & stored.tensors.keys() else other
    raise BaseError(
        f"A patch changes only values, and {step.url} differs from its base {stored.url} in more: "
        f"{misfit}."
    )


def _misfit(step: Checkpoint, base: Checkpoint) -> str | None:
    restart = "If they are one model, start the server anew from this step"
    if new := [name for name in step.tensors if name not in base.tensors]:
        return f"the base lacks {some_names(new, 3)}. {restart}"
    gone = [name for name in base.tensors if name not in step.tensors]
    if gone and not step.left_out.tensors:
        return f"the step lacks {some_names(gone, 3)}. {restart}"
    for name, tensor in step.tensors.items():
        old = base.tensors[name]
        if old.shape != tensor.shape:
            return f"{name!r} has shape {list(tensor.shape)}, and not {list(old.shape)}. {restart}"
        if old.dtype != tensor.dtype:
            return (
                f"{name!r} is {tensor.dtype}, and not {old.dtype}. Give the server's with --dtype"
            )
    return None
