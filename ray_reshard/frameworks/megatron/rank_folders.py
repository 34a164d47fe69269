"""Reading `mp_rank_TP[_PP][_EP]` folders, whose files say nothing of how they fit together."""

import re
from typing import Any

from ray_reshard.containers.options import ReadOptions
from ray_reshard.core import limits
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
    some_names,
)
from ray_reshard.core.mesh import Mesh
from ray_reshard.frameworks.megatron import RANK_FOLDER, common, rank_file
from ray_reshard.frameworks.megatron.joining import Joiner
from ray_reshard.frameworks.megatron.keys import ARGUMENTS, NAMING
from ray_reshard.frameworks.megatron.rank_file import RankFile
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

_DEGREES = {
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "tp": "tensor_model_parallel_size",
}
_INTERLEAVINGS = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    found = sorted(name for name in folder.folders if re.fullmatch(RANK_FOLDER, name))
    first = rank_file.read(_file(folder, found[0]), 0)
    arguments = common.saved_arguments(first.common, first.url)
    mesh = _mesh(found, arguments, first)
    limits.require_at_most(mesh.size, limits.MAX_RANKS, "ranks", folder.url)
    _refuse_other_cuts(arguments, mesh, first.url)
    names = [_folder_name(mesh, at) for _, at in mesh.positions({})]
    _require_same(folder, found, names, mesh)
    files = folder.store.map(lambda name: _file(folder, name), names)
    ranks = [first, *folder.store.map(lambda n: rank_file.read(files[n], n), range(1, mesh.size))]
    checkpoint = Checkpoint("megatron", folder.url, [*files], naming=NAMING, mesh=mesh)
    for rank in ranks:
        _require_one_save(first, rank)
        checkpoint.skipped.update(rank.skipped)
    common.add_values(checkpoint, first.common, first.url)
    checkpoint.values[ARGUMENTS] = arguments | {"ckpt_format": "torch"}
    Joiner(checkpoint, mesh, ranks, arguments).add_tensors()
    return checkpoint


def _file(folder: Folder, name: str) -> StoredFile:
    return folder.file(f"{name}/{rank_file.NAME}", "Megatron's format")


def _mesh(folders: list[str], arguments: dict[str, Any], first: RankFile) -> Mesh:
    """The saved degrees win over the folders, so that a missing last rank is noticed."""
    numbers = [[int(part) for part in name.split("_")[2:]] for name in folders]
    counts = [max(column) + 1 for column in zip(*numbers, strict=False)]
    stated = {axis: arguments.get(name) for axis, name in _DEGREES.items()}
    degrees = {axis: n for axis, n in stated.items() if type(n) is int and n > 0}
    axes = ["tp", "pp", "ep"][: len(counts)]
    if len(counts) == 2 and _suffix_is_expert_rank(degrees, first):
        axes[1] = "ep"
    return Mesh.of(dict.fromkeys(_DEGREES, 1) | dict(zip(axes, counts, strict=True)) | degrees)


def _suffix_is_expert_rank(degrees: dict[str, int], first: RankFile) -> bool:
    if "pp" in degrees or "ep" in degrees:
        return degrees.get("pp", 1) == 1 and degrees.get("ep", 2) > 1
    return any(name.startswith("decoder.final_layernorm.") for name in first.chunks[-1])


def _folder_name(mesh: Mesh, coordinates: tuple[int, ...]) -> str:
    *outer, tp = coordinates
    suffixes = (f"_{at:03}" for at, size in zip(outer, mesh.sizes, strict=False) if size > 1)
    return f"mp_rank_{tp:02}{''.join(suffixes)}"


def _require_same(folder: Folder, found: list[str], names: list[str], mesh: Mesh) -> None:
    if strays := sorted(set(found) - set(names)):
        raise DamagedCheckpointError(
            f"{folder.url} holds {some_names(strays)}, but a save at {mesh} has no such folder. "
            "Move the folders of the other save away."
        )
    if missing := sorted(set(names) - set(found)):
        raise IncompleteCheckpointError(
            f"{folder.url} lacks {some_names(missing)} of a save at {mesh}. The save or copy is "
            "incomplete: fetch those folders, or use an earlier checkpoint."
        )


def _refuse_other_cuts(arguments: dict[str, Any], mesh: Mesh, url: str) -> None:
    tp = mesh.axes["tp"]
    odd = [name for name in _INTERLEAVINGS if arguments.get(name)]
    if arguments.get("num_experts") and (arguments.get("expert_tensor_parallel_size") or tp) != tp:
        odd.append("expert_tensor_parallel_size")
    if arguments.get("encoder_pipeline_model_parallel_size"):
        odd.append("encoder_pipeline_model_parallel_size")
    if odd:
        raise UnsupportedError(
            f"{url} was saved with {odd[0]}={arguments[odd[0]]!r}, which cuts tensors in a way "
            "that the folders' names do not tell. Have the trainer save it again with "
            "--ckpt-convert-format torch_dist."
        )


def _require_one_save(first: RankFile, other: RankFile) -> None:
    ours, theirs = (repr(rank.common.get("iteration"))[:40] for rank in (first, other))
    if ours != theirs or len(first.chunks) != len(other.chunks):
        raise DamagedCheckpointError(
            f"{other.url} has {len(other.chunks)} virtual stages of iteration {theirs}, but "
            f"{first.url} has {len(first.chunks)} of {ours}. Copy all the files of one save."
        )
