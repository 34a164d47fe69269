"""From a model's parameters to the tensors of vLLM's own modules, on the ranks that hold them."""

import logging
from dataclasses import replace
from functools import cache, partial

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import LayoutError, UnsupportedError, UsageError, some_names
from ray_reshard.core.placement import Placement
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.framework import Request
from ray_reshard.frameworks.vllm import BLOCKS, NEWEST, OLDEST, RELEASES
from ray_reshard.frameworks.vllm.files import DECAY, DECAY_LOG, decay_of, scale_of_one
from ray_reshard.frameworks.vllm.keys import (
    EXPERT_NUMBERS,
    PAD_TO,
    SUMMED,
    Release,
    Stages,
    is_for_drafts,
    mesh_of,
    placed,
    side_by_side,
    stages_of,
    stored_fused,
    with_zeros_beside,
)
from ray_reshard.mapping import block_map
from ray_reshard.mapping.parameters import to_framework, without_blocks
from ray_reshard.model.bind import Weights
from ray_reshard.model.building import model_of
from ray_reshard.model.degrees import ModelLayouts
from ray_reshard.model.forms import with_branches
from ray_reshard.model.placing import Places
from ray_reshard.model.structure import Model
from ray_reshard.ops.apply import apply
from ray_reshard.ops.changes import without
from ray_reshard.ops.spec import Drop, Rename
from ray_reshard.sharding.arrangement import Arrangement

log = logging.getLogger(__name__)

# vLLM computes these, and fails on a key that its modules lack.
_COMPUTED = [Drop("*.rotary_emb.inv_freq"), Drop("*.attn.bias"), Drop("*.attn.masked_bias")]
_DRAFTS = "they predict further tokens, which vLLM's sharded_state has no place for"
_UNUSED = "the model does not use them, and vLLM has no place for them"


def accept(weights: Weights, request: Request) -> None:
    model, checkpoint = weights.required_model("--to vllm"), weights.checkpoint
    if request.layout is not None or request.options.fuse is False:
        raise UsageError(
            "--to vllm fuses and cuts as vLLM does. Give only --tp and --pp, or use --to ranks."
        )
    for axis in (axis for axis in ("ep", "fsdp") if request.degrees.get(axis, 1) > 1):
        raise _refusal(f"its files tell tensor and pipeline ranks apart, and not --{axis}")
    release = _release(model, request)
    working = [each.name for each in _releases(model, request) if not each.obstacle()]
    way = f"It works with --to {' or '.join(working)}, and with --to hf." if working else None
    release.require_possible(checkpoint.url, way)


def _releases(model: Model, request: Request) -> list[Release]:
    """Return the tested releases that have files for these degrees, the oldest first."""
    mesh = mesh_of(*(request.degrees.get(axis, 1) for axis in ("tp", "pp")))
    return [Release(model, name, mesh) for name in [*RELEASES]["pp" in mesh.names :]]


def _release(model: Model, request: Request) -> Release:
    """With none named, take the oldest that can serve the model at these degrees."""
    named, releases = request.writer.name, _releases(model, request)
    if named == OLDEST != releases[0].name:
        raise _refusal(
            "0.20 has no files for stages. With a later release, --pp works with --to vllm-0.32"
        )
    if named != "vllm":
        return Release(model, named, releases[0].mesh)
    return next((release for release in releases if not release.obstacle()), releases[-1])


def _refusal(cause: str) -> UnsupportedError:
    advice = block_map.load(BLOCKS).advice
    return UnsupportedError(f"Cannot write vLLM's sharded_state: {cause}. {advice}")


def exported(weights: Weights, request: Request) -> Weights:
    model = weights.required_model("vLLM")
    release, checkpoint = _release(model, request), apply(weights.checkpoint, _COMPUTED)
    if release.has("nests_tower"):
        checkpoint = _as_nested_tower(checkpoint)
        model = model_of(model.family, model.config, checkpoint)
        release = Release(model, release.name, release.mesh)
    checkpoint = without_blocks(model, checkpoint, is_for_drafts, _DRAFTS)
    _require_plain(model, checkpoint)
    to_cut = without_blocks(model, checkpoint, release.is_kept, "")
    ModelLayouts(Places.of(model, to_cut), to_cut, pad_to=PAD_TO).check(request.degrees)
    checkpoint = with_branches(model, checkpoint, fused=stored_fused(model))
    unused = {name: _UNUSED for name in release.unused() if name in checkpoint.tensors}
    checkpoint = to_framework(release, replace(checkpoint, skipped=checkpoint.skipped | unused))
    if strays := [key for key in checkpoint.tensors if not release.find(key)]:
        raise _refusal(
            f"it has no key {some_names(strays)}. It fuses branches, which must all be selected "
            "and of one --dtype"
        )
    _announce(release, request)
    # Files for the default release keep the bytes that they had before a release was recorded.
    is_default = release.name == OLDEST != request.writer.name
    return Weights(replace(checkpoint, naming=None if is_default else release.name), model)


def _as_nested_tower(checkpoint: Checkpoint) -> Checkpoint:
    """transformers saves SigLIP without the inner module that published files and vLLM have."""
    outer, inner = "vision_tower.*", "vision_tower.vision_model.*"
    checkpoint = apply(checkpoint, [Rename(inner, outer), Rename(outer, inner)])
    head = [name for name in checkpoint.tensors if ".vision_model.head." in name]
    skipped = checkpoint.skipped | dict.fromkeys(head, "vLLM does not build the tower's head")
    return replace(without(checkpoint, head), skipped=skipped)


def _require_plain(model: Model, checkpoint: Checkpoint) -> None:
    is_scale = checkpoint.parameters.is_scale
    quantised = [
        name
        for name, tensor in checkpoint.tensors.items()
        if tensor.dtype.size == 1 or not tensor.dtype.is_float or is_scale(name)
        if not name.endswith(EXPERT_NUMBERS)
    ]
    if quantised or (checkpoint.config or {}).get("quantization_config"):
        what = some_names(quantised) or "quantization_config"
        raise _refusal(f"it repacks quantised weights, and without --dequantize there is {what}")
    if others := [name for name in checkpoint.tensors if _is_of_another_class(model, name)]:
        raise _refusal(f"tensor {some_names(others)} is not one of a causal language model")


def _is_of_another_class(model: Model, name: str) -> bool:
    """A classifier has a score, and a bare model lacks the prefix."""
    place = model.find(name)
    return place is not None and (
        place.block.kind == "score" or not name.startswith(place.block.at)
    )


def _announce(release: Release, request: Request) -> None:
    if release.name not in RELEASES:
        log.warning(
            "Unchecked: %s is untested, so the files are those for %s, the newest that is tested. "
            "--to hf works with every release.",
            *(release, NEWEST.replace("vllm-", "vLLM ")),
        )
    elif release.name != request.writer.name:
        others = [each for each in _releases(release.model, request) if each.name != release.name]
        others = [each for each in others if not each.obstacle()]
        misled = [str(each) for each in others if release.cut_otherwise(each, release.keys)]
        log.warning(
            "Unchecked: the files are for %s, since --to names no release.%s%s",
            release,
            f" {' and '.join(misled)} would load them and compute wrongly." * bool(misled),
            f" For another, give --to {' or '.join(each.name for each in others)}." * bool(others),
        )
    if release.model.family.lineage[0] not in release.map.judged:
        log.warning(
            "Unchecked: vLLM was never run on %s, so it gets the keys of the family that it "
            "extends. They fit if the config's architecture is served by the same code.",
            release.model.name,
        )


def sharded(weights: Weights, request: Request) -> Arrangement:
    model, checkpoint = weights.required_model("vLLM"), weights.checkpoint
    release, tensors = _release(model, request), dict(checkpoint.tensors)
    mesh, tp, pp = release.mesh, release.mesh.axes["tp"], release.mesh.axes.get("pp", 1)
    keys = release.keys | {key: held for key in tensors if (held := release.find(key))}
    holders = cache(partial(stages_of, release, count=pp))
    stages = {key: holders(held.block) for key, held in keys.items()}
    slots = {key: held.slot for key, held in keys.items()}
    for key in (key for key in tensors if key.endswith(SUMMED)):
        tensors[key] = with_zeros_beside(tensors[key], tp)
        slots[key] = side_by_side(slots[key], tp)
    stored_names = _tie(release, tensors, stages)
    one = scale_of_one(checkpoint, "vLLM's attention scales")
    for key in checkpoint.tensors:
        for scale in release.scales_beside(key):
            tensors[scale], stages[scale] = one, stages[key]
    place = cache(partial(placed, mesh, pad_to=PAD_TO))
    placements = {key: place(slots.get(key), t.ndim, stages[key]) for key, t in tensors.items()}
    for key in (key for key in checkpoint.tensors if key.endswith(DECAY)):
        # No rank holds the original, which gets a file of its own.
        name = key.removesuffix(DECAY) + DECAY_LOG
        tensors[name], tensors[key] = tensors[key], decay_of(checkpoint, name, tensors[key])
        placements[name] = replace(Placement.replicated(mesh, 1), only=(("tp", ()),))
    _require_own_heads(release, tp)
    _require_experts_on_each_stage(release, pp)
    return Arrangement(replace(checkpoint, tensors=tensors), mesh, placements, stored_names)


def _tie(release: Release, tensors: dict[str, Tensor], stages: dict[str, Stages]) -> dict[str, str]:
    """A stage that has both ends saves the head, whose key sorts first. Return the stored names."""
    if not (release.model.tied and release.has("head_module")):
        return {}
    head, embedding = map(release.key_of, release.model.tied)
    if embedding not in tensors:
        return {}
    shared = stages[head] if release.has("ties") else ()
    if not (own := tuple(stage for stage in stages[embedding] if stage not in shared)):
        return {embedding: head}
    tensors[head], stages[embedding] = tensors[embedding], own
    return {}


def _require_own_heads(release: Release, tp: int) -> None:
    heads = release.model.scope.size("kv_heads") or tp
    if heads < tp and not release.has("fuses_qkv"):
        raise LayoutError(
            f"--tp {tp} cannot work: {release} does not repeat the {heads} KV heads of "
            f"{release.model.name}. Choose a degree that divides them, or --to vllm-0.35."
        )


def _require_experts_on_each_stage(release: Release, pp: int) -> None:
    blocks = (block for block in release.model.of_kind("experts") if not is_for_drafts(block))
    stages = {stages_of(release, block, pp) for block in blocks}
    if 0 < len(stages) < pp and release.has("needs_experts_on_each_stage"):
        raise LayoutError(
            f"--pp {pp} cannot work: {release} does not start {release.model.name} if a stage has "
            "no layer of experts. Choose fewer stages."
        )
