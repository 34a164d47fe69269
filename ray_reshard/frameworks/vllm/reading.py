"""Reading sharded_state: which release saved the files, and the model's tensors that they hold.

The files record no cuts, so those follow from the config. The keys tell the release, unless two
releases cut one key in different ways.
"""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from ray_reshard.containers.options import ReadOptions
from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape, Tile
from ray_reshard.core.checkpoint import CONFIG, Checkpoint, Comparison
from ray_reshard.core.computed import FLOAT32, Identity, Input, Kernel, Output, compute
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import (
    IncompleteCheckpointError,
    UnsupportedError,
    UsageError,
    some_names,
)
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import CutError, Placement
from ray_reshard.core.tensor import Fusion, Tensor
from ray_reshard.discovery.side_files import read_config
from ray_reshard.frameworks.vllm import (
    NEWEST,
    OLDEST,
    ORIGINALS,
    RANK_FILES,
    RELEASES,
    release_named,
)
from ray_reshard.frameworks.vllm.files import (
    DECAY,
    DECAY_LOG,
    Ranks,
    decay_of,
    file_name,
    read_originals,
    read_ranks,
    scale_of_one,
)
from ray_reshard.frameworks.vllm.keys import (
    EXPERT_NUMBERS,
    FUSED,
    PAD_TO,
    SINKS,
    SUMMED,
    Release,
    Stages,
    mesh_of,
    placed,
    side_by_side,
)
from ray_reshard.mapping.parameters import from_framework
from ray_reshard.model.building import model_of
from ray_reshard.model.family import required_family
from ray_reshard.model.structure import Block, Model, Slot
from ray_reshard.ops.config import with_config
from ray_reshard.ops.spec import Fuse
from ray_reshard.sharding.join import join
from ray_reshard.storage import state
from ray_reshard.storage.folder import Folder

log = logging.getLogger(__name__)
DERIVED = (".W_UV", ".W_UK_T")
"""Views of kv_b_proj, which latent attention makes anew after every load."""
_ADVICE = "Convert the model that these files were made from."


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    config = options.config or read_config(folder.file(CONFIG, "vLLM's sharded_state"))
    family = options.family or required_family(config, folder.url, "vLLM's sharded_state")
    checkpoint = Checkpoint("vllm", folder.url)
    ranks = read_ranks(folder, checkpoint)
    is_ours = ranks.release is not None or _has_receipt(folder)
    release = release_of(ranks, model_of(family, config), options.release, is_ours=is_ours)
    stages = _stages_by_key(ranks)
    _require_last_stage(release, ranks, stages)
    for key in stages:
        if key.endswith(DERIVED):
            checkpoint.skipped[key] = "vLLM derives them from kv_b_proj"
        else:
            _add(checkpoint, release, ranks, key, stages[key])
    _restore_originals(checkpoint, folder, is_ours=is_ours)
    if not is_ours and any(key.endswith("w13_weight") for key in stages):
        log.warning(
            "Unchecked: the experts of %s are read in the order that vLLM loads. If it saved them "
            "while it ran FlashInfer's or AITER's kernels, their rows are in another order, which "
            "no file shows. Save with --moe-backend triton.",
            folder.url,
        )
    checkpoint = _as_the_familys(checkpoint, release, ranks.mesh, stages)
    return _without_towers_head(checkpoint, config) if release.has("nests_tower") else checkpoint


@dataclass(frozen=True, slots=True)
class _Widened(Kernel):
    @property
    def identity(self) -> Identity:
        return "widened integers", 1

    def __call__(self, origin: Shape, inputs: Sequence[Tile], out: Sequence[Tile]) -> None:
        out[0].array[...] = inputs[0].array


def _restore_originals(checkpoint: Checkpoint, folder: Folder, *, is_ours: bool) -> None:
    """Undo what vLLM computes from a weight as it loads it."""
    originals, int64 = read_originals(folder, checkpoint), BY_NAME["int64"]
    for key, held in checkpoint.tensors.items():
        if key.endswith(EXPERT_NUMBERS) and not is_ours and held.dtype.name == "int32":
            inputs, outputs = [Input(held)], [Output(int64)]
            (wide,) = compute(checkpoint, key, _Widened(), held.shape, inputs, outputs)
            checkpoint.tensors[key] = wide
        elif key.endswith(DECAY):
            name = key.removesuffix(DECAY) + DECAY_LOG
            original = originals.get(name)
            if original is None or (original.shape, held.dtype) != (held.shape, FLOAT32):
                raise UnsupportedError(
                    f"Tensor {key!r} of {folder.url} is -exp(A_log), from which the bits of A_log "
                    f"cannot be had back, and no {ORIGINALS} beside it has them. {_ADVICE}"
                )
            problem = (
                f"Tensor {key!r} of {folder.url} is not -exp of {name!r} in {ORIGINALS}, so these "
                f"files are not from one conversion. {_ADVICE}"
            )
            expected = decay_of(checkpoint, name, original)
            checkpoint.comparisons.append(Comparison(held, expected, problem))
            checkpoint.tensors[key] = original


def _without_towers_head(checkpoint: Checkpoint, config: dict[str, Any]) -> Checkpoint:
    """transformers builds SigLIP's pooling head unless told not to, and vLLM never does."""
    tower = config.get("vision_config")
    if not isinstance(tower, dict) or not tower.get("vision_use_head", True):
        return checkpoint
    log.info(
        "%s lacks the tower's pooling head, which vLLM does not build and the model does not use. "
        "So vision_config.vision_use_head is now false, as it must be in any --config.",
        checkpoint.url,
    )
    return with_config(checkpoint, config | {"vision_config": tower | {"vision_use_head": False}})


def _has_receipt(folder: Folder) -> bool:
    """Whether we wrote these very files."""
    is_there = state.FOLDER in folder.folders
    receipt = state.TargetState.read(folder.store, folder.url).receipt if is_there else None
    sizes = {match[0]: file.size for match, file in folder.matching(RANK_FILES)}
    return receipt is not None and sizes.items() <= receipt.files.items()


def _stages_by_key(ranks: Ranks) -> dict[str, Stages]:
    stages: dict[str, dict[int, None]] = {}
    for rank, tensors in enumerate(ranks.tensors):
        for key in tensors:
            stages.setdefault(key, {})[rank // ranks.mesh.axes["tp"]] = None
    return {key: tuple(held) for key, held in stages.items()}


def _require_last_stage(release: Release, ranks: Ranks, stages: dict[str, Stages]) -> None:
    blocks = (release.keys[key].block for key in stages if key in release.keys)
    held = {(block.layers, block.layer) for block in blocks if block.stage is None}
    for layers in {layers for layers, _ in held if layers} if "pp" in ranks.mesh.names else ():
        if (layers, layers.count - 1) not in held:
            raise IncompleteCheckpointError(
                f"No stage beside {ranks.file_of(0)} holds {layers.prefix}{layers.count - 1}, the "
                f"config's last layer. {file_name(ranks.mesh, ranks.mesh.size)} and any later "
                "ranks may be missing: fetch them, or give the right --config."
            )


def _add(checkpoint: Checkpoint, release: Release, ranks: Ranks, key: str, stages: Stages) -> None:
    local = {rank: tensors[key] for rank, tensors in enumerate(ranks.tensors) if key in tensors}
    held, tp = release.find(key), ranks.mesh.axes["tp"]
    slot = held.slot if held else None
    slot = side_by_side(slot, tp) if slot and key.endswith(SUMMED) else slot
    if slot and key.endswith(SINKS) and (heads := (slot.shape or (0,))[0]):
        local = {rank: _start_of(sinks, heads // tp) for rank, sinks in local.items()}
    placement = _placement(key, slot, next(iter(local.values())), ranks, stages)
    tensor = join(key, placement, local, ranks.file_of)
    if slot is None:
        return _require_one(checkpoint, key, tensor)
    if slot.vocabulary and slot.shape:
        tensor = remap.narrow(tensor, 0, 0, slot.shape[0] or 0)
    if key.endswith(SUMMED):
        tensor, *others = remap.split(tensor, 1, [tensor.shape[1] // tp] * tp)
        problem = f"Tensor {key!r} of {checkpoint.url} is not zero on the ranks after the first."
        zeros = Tensor.zeros(tensor.shape, tensor.dtype)
        checkpoint.comparisons.extend(Comparison(other, zeros, problem) for other in others)
    checkpoint.tensors[key], checkpoint.placements[key] = tensor, placement
    return None


def _start_of(tensor: Tensor, length: int) -> Tensor:
    return remap.narrow(tensor, 0, 0, min(length, *tensor.shape)) if tensor.ndim == 1 else tensor


def _placement(
    key: str, slot: Slot | None, shard: Tensor, ranks: Ranks, stages: Stages
) -> Placement:
    """Hold one rank's shape against the config's. One that is too long shows a lost last rank."""
    mesh, url, tp = ranks.mesh, ranks.file_of(0), ranks.mesh.axes["tp"]
    if slot is None or slot.shape is None or (slot.cut is None and None in slot.shape):
        return placed(mesh, slot, shard.ndim, stages, 1)
    if 0 in (shape := tuple(length or 0 for length in slot.shape)):
        raise UnsupportedError(
            f"The config for {url} does not give the shape of {key!r}, which says how its ranks "
            "fit together. Give the model's whole config.json with --config."
        )
    # vLLM pads the vocabulary further for LoRA.
    rows = shard.shape[0] * tp if slot.vocabulary and shard.ndim else 0
    placement = placed(mesh, slot, len(shape), stages, max(rows, 1))
    with suppress(CutError):
        if placement.selections(shape)[0][1].shape == shard.shape:
            return placement
    if slot.stacked and shard.shape[:1] != shape[:1]:
        raise UnsupportedError(
            f"Tensor {key!r} of {url} does not hold the config's {shape[0]} experts, so it was "
            "saved with expert parallelism. Convert the model that these files were made from."
        )
    next_file = file_name(mesh_of(tp + 1, mesh.size // tp), tp)
    raise IncompleteCheckpointError(
        f"Tensor {key!r} has shape {list(shard.shape)} on each of the {tp} ranks beside {url}, "
        f"which contradicts the config's {list(shape)}. {next_file} and any later "
        "ranks may be missing: fetch them, or give the right --config."
    )


def _require_one(checkpoint: Checkpoint, name: str, scale: Tensor) -> None:
    """These scales are vLLM's own, and can be left out only while they change nothing."""
    problem = (
        f"Tensor {name!r} of {checkpoint.url} is not a float32 1, so the KV cache was calibrated, "
        "and no other format has a place for that. Convert the model that these files came from."
    )
    one = scale_of_one(checkpoint, "a scale of 1")
    if (scale.shape, scale.dtype) != (one.shape, one.dtype):
        raise UnsupportedError(problem)
    checkpoint.comparisons.append(Comparison(scale, one, problem))


def _as_the_familys(
    checkpoint: Checkpoint, release: Release, mesh: Mesh, stages: dict[str, Stages]
) -> Checkpoint:
    """What the family too can hold fused stays so, with a record of its sections."""
    model = release.model
    fusions = {key: fusion for key in checkpoint.tensors if (fusion := _fusion(release, key))}
    tensors = {
        key: replace(tensor, fusion=fusions[key]) if key in fusions else tensor
        for key, tensor in checkpoint.tensors.items()
    }
    result = from_framework(release, replace(checkpoint, tensors=tensors), but=fusions)
    held: dict[Block, Stages] = {at.block: stages[k] for k in stages if (at := release.find(k))}
    place = cache(partial(placed, mesh, pad_to=PAD_TO))
    is_kept, placements = cache(release.is_kept), {}
    for name, tensor in result.tensors.items():
        if name in checkpoint.placements and tensor.shape == checkpoint.tensors[name].shape:
            placements[name] = checkpoint.placements[name]
        elif found := model.find(name):
            slot = None if is_kept(found.block) else found.slot
            placements[name] = place(slot, tensor.ndim, held[found.block])
    return replace(result, mesh=mesh, placements=placements)


def _fusion(release: Release, key: str) -> Fusion | None:
    place = release.model.places.get(key)
    if place is None or not place.slot.branches or key.split(".")[-2] not in FUSED:
        return None
    route = release.of(place.block)
    if route is None or not all(isinstance(step, Fuse) for step in route.steps):
        return None
    names = tuple(place.block.at + branch for branch in place.slot.branches)
    return Fusion(place.slot.output, names, tuple(share.size or 0 for share in place.slot.shares))


def release_of(ranks: Ranks, model: Model, given: str | None, *, is_ours: bool) -> Release:
    url = ranks.file_of(0)
    names = _candidates(ranks, given, is_ours=is_ours)
    releases = [Release(model, name, ranks.mesh) for name in names]
    releases = [release for release in releases if not release.obstacle()] or releases[-1:]
    releases[0].require_possible(url, _ADVICE)
    held = dict.fromkeys(key for tensors in ranks.tensors for key in tensors)
    unknown = {release: _unknown(release, held) for release in releases}
    fitting = [release for release in releases if not unknown[release]]
    if not fitting or model.config.get("quantization_config"):
        strange = some_names(min(unknown.values(), key=len)) or "quantised weights"
        raise UnsupportedError(
            f"{url} has {strange}, which {model.name} lacks in {', '.join(map(str, releases))}. "
            f"It is from another release, or vLLM has repacked it for its kernels. {_ADVICE}"
        )
    first, *others = fitting
    for other in others:
        if key := first.cut_otherwise(other, held):
            raise UnsupportedError(
                f"{first} and {other} put different rows into a rank's {key!r}, and nothing in "
                f"{url} tells which release saved it. Say so with --source-release, which takes "
                f"{_choices()}."
            )
    if first.name not in (*RELEASES, ranks.release):
        log.warning("Unchecked: %s is untested, so %s is read as that of %s.", first, url, NEWEST)
    return first


def _candidates(ranks: Ranks, given: str | None, *, is_ours: bool) -> list[str]:
    url, recorded = ranks.file_of(0), ranks.release or (OLDEST if is_ours else None)
    if recorded and release_named(recorded) != recorded:
        raise UnsupportedError(
            f"{url} was written for {str(recorded)[:40]!r}, which this ray-reshard does not know. "
            "Upgrade it."
        )
    if given is None:
        return [recorded] if recorded else [*RELEASES]["pp" in ranks.mesh.names :]
    if (name := release_named(given)) is None:
        raise UsageError(f"--source-release takes {_choices()}, and not {given!r}.")
    if recorded not in (None, name):
        raise UsageError(f"{url} was written for {recorded}. Drop --source-release {given}.")
    return [name]


def _choices() -> str:
    return ", ".join(name.removeprefix("vllm-") for name in RELEASES) + " or a later one"


def _unknown(release: Release, held: Collection[str]) -> list[str]:
    scales = {scale for key in release.keys for scale in release.scales_beside(key)}
    others = (key for key in held if not release.find(key) and key not in scales)
    return [key for key in others if not key.endswith(DERIVED)]
