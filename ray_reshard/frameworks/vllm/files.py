"""Reading and writing the files of the ranks. Ours record which release they are for.

For Mamba's `A_log`, vLLM holds `A`, which is -exp(A_log). No logarithm gives the same bits back, so
we keep `A_log` in one more file.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ray_reshard.containers.merge import adopt
from ray_reshard.containers.options import WriteOptions
from ray_reshard.containers.safetensors import file_image, read_header
from ray_reshard.core import limits, remap
from ray_reshard.core.arrays import Shape, Tile
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import Identity, Input, Kernel, UnfitValuesError, as_matrix, compute
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import DamagedCheckpointError, some_names
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.shard import FileImage
from ray_reshard.core.sources import MemorySource
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.vllm import ORIGINALS, RANK_FILES
from ray_reshard.frameworks.vllm.keys import mesh_of
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

_RELEASE = "release"
DECAY, DECAY_LOG = ".A", ".A_log"


@dataclass(frozen=True, slots=True)
class _NegativeExponential(Kernel):
    @property
    def identity(self) -> Identity:
        return "negative exponential", 1

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        # In float64 and rounded once, the result is the same on every processor.
        with np.errstate(over="ignore"):
            out[0].array[...] = -np.exp(inputs[0].array.astype(np.float64))
        if not np.isfinite(out[0].array).all():
            raise UnfitValuesError("has a value whose exponential, which vLLM holds, is not finite")


def decay_of(checkpoint: Checkpoint, name: str, logarithm: Tensor) -> Tensor:
    row = as_matrix(logarithm)
    (made,) = compute(checkpoint, name, _NegativeExponential(), row.shape, [Input(row)])
    return remap.reshape(made, logarithm.shape)


@dataclass(frozen=True, slots=True)
class Ranks:
    mesh: Mesh
    files: list[list[StoredFile]]
    tensors: list[dict[str, Tensor]]
    release: str | None
    """As the files record it."""

    def file_of(self, rank: int) -> str:
        return self.files[rank][0].url


def file_name(mesh: Mesh, rank: int, part: int = 0) -> str:
    stage, within = divmod(rank, mesh.axes["tp"])
    place = f"pp-{stage}-tp-{within}" if "pp" in mesh.names else f"rank-{rank}"
    return f"model-{place}-part-{part}.safetensors"


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    """vLLM cannot start without the first rank's file, so that one is the marker."""
    release = arrangement.checkpoint.naming
    metadata = {"format": "pt", _RELEASE: release} if release else None
    images = [
        file_image(file_name(arrangement.mesh, rank), shards, metadata, marker=rank == 0)
        for rank, shards in enumerate(arrangement.shards_by_rank())
    ]
    tensors = arrangement.checkpoint.tensors
    names = [key.removesuffix(DECAY) + DECAY_LOG for key in tensors if key.endswith(DECAY)]
    if names:
        originals = replace(arrangement.checkpoint, tensors={name: tensors[name] for name in names})
        images.append(file_image(ORIGINALS, Arrangement.on_one_rank(originals).shards_of(0)))
    return images


def read_originals(folder: Folder, checkpoint: Checkpoint) -> dict[str, Tensor]:
    if ORIGINALS not in folder.names:
        return {}
    file = folder.file(ORIGINALS, "vLLM's sharded_state")
    part = Checkpoint("safetensors", file.url, [file], read_header(file, source=0).tensors)
    return adopt(checkpoint, part)


def read_ranks(folder: Folder, checkpoint: Checkpoint) -> Ranks:
    """The files become sources of the checkpoint."""
    mesh, files = _files_by_rank(folder)
    listed = [(rank, file) for rank, parts in enumerate(files) for file in parts]
    headers = folder.store.map(lambda pair: read_header(pair[1], source=0), listed)
    tensors: list[dict[str, Tensor]] = [{} for _ in files]
    recorded: dict[str | None, str] = {}
    for (rank, file), header in zip(listed, headers, strict=True):
        if twice := sorted(tensors[rank].keys() & header.tensors.keys()):
            raise DamagedCheckpointError(
                f"Tensor {some_names(twice)} is in {file.url} and in an earlier part of rank "
                f"{rank}. Check that the files are from one save."
            )
        part = Checkpoint("safetensors", file.url, [file], header.tensors)
        tensors[rank] |= adopt(checkpoint, part)
        recorded.setdefault(header.metadata.get(_RELEASE), file.url)
    if len(recorded) > 1:
        raise DamagedCheckpointError(
            f"{some_names(recorded.values())} were not written for one release of vLLM. Check that "
            "the files are from one save."
        )
    return Ranks(mesh, files, tensors, next(iter(recorded)))


def _files_by_rank(folder: Folder) -> tuple[Mesh, list[list[StoredFile]]]:
    found = folder.matching(RANK_FILES)
    kinds = {match[1] is None: file.url for match, file in found}
    if len(kinds) > 1:
        raise DamagedCheckpointError(
            f"{some_names(kinds.values())} are from two saves, one with pipeline stages and one "
            "without. Move the files of one of them away."
        )
    last_parts: dict[tuple[int, int], int] = {}
    for stage, rank, part in (map(int, match.groups("0")) for match, _ in found):
        last_parts[stage, rank] = max(part, last_parts.get((stage, rank), 0))
    stages, tp = (max(numbers) + 1 for numbers in zip(*last_parts, strict=True))
    mesh = mesh_of(tp, stages if True in kinds else max(stages, 2))
    limits.require_at_most(mesh.size, limits.MAX_RANKS, "ranks", folder.url)
    return mesh, [
        [
            folder.file(file_name(mesh, rank, part), "the numbering of the other files")
            for part in range(last_parts.get(divmod(rank, tp), 0) + 1)
        ]
        for rank in range(mesh.size)
    ]


def scale_of_one(checkpoint: Checkpoint, called: str) -> Tensor:
    source = checkpoint.add_source(MemorySource(called, struct.pack("<f", 1)))
    return Tensor.stored(source, 0, (), BY_NAME["float32"])
