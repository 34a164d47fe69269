"""From Megatron's tensors to the parameters of a model, and back."""

import logging
from dataclasses import replace
from typing import Any

from ray_reshard.core import remap
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import is_computed
from ray_reshard.core.errors import LayoutError, UnsupportedError, some_names
from ray_reshard.core.omissions import leave_out
from ray_reshard.core.wrappers import unwrapped
from ray_reshard.frameworks.megatron import BLOCKS, arguments, storing
from ray_reshard.frameworks.megatron.arguments import require_implied, saved_centring
from ray_reshard.frameworks.megatron.hf_config import (
    Trained,
    config_of,
    derivation_for,
    of_language_model,
    require_agreement,
    require_no_other_window,
)
from ray_reshard.frameworks.megatron.keys import (
    ARGUMENTS,
    BESIDE_TOWER,
    COMMON_FILE,
    COMMON_ITEM,
    EMBEDDING,
    HEAD,
    Key,
    Part,
    as_hybrid,
    from_hybrid,
    is_hybrid,
    is_whole,
    require_parts,
    shown_by,
)
from ray_reshard.frameworks.megatron.storing import Slices
from ray_reshard.mapping import block_map
from ray_reshard.mapping.block_map import Routes
from ray_reshard.mapping.parameters import from_framework, shared_weights, to_framework
from ray_reshard.model.building import model_of
from ray_reshard.model.family import Family, named_family, required_family
from ray_reshard.model.forms import with_branches
from ray_reshard.model.structure import Model
from ray_reshard.ops.changes import renamed
from ray_reshard.ops.config import with_config

log = logging.getLogger(__name__)

# The config takes the place of these, or they describe only how Megatron stored the tensors.
_BOOKKEEPING = (ARGUMENTS, COMMON_FILE, COMMON_ITEM, "checkpoint_version")
_ADVICE = "Give the model's own --config, or keep the stored names with --to safetensors."
_NEEDED_BY = "Reading Megatron's names"


def imported(checkpoint: Checkpoint, family: Family | None) -> Checkpoint:
    """Return the model's parameters and config. The optimizer's tensors follow their weights."""
    checkpoint, url = renamed(checkpoint, _bare), checkpoint.url
    checkpoint = replace(checkpoint, comparisons=[*checkpoint.comparisons])
    slices = storing.tied_once(checkpoint, storing.sliced(checkpoint))
    left_out = {_bare(name): tensor for name, tensor in checkpoint.left_out.tensors.items()}
    gone = storing.sliced(replace(checkpoint, tensors=left_out, comparisons=[]))
    routes = _routes(checkpoint, slices | gone, family)
    if routes.scope().truth("is_hybrid"):
        slices, gone = _in_model_layers(routes, url, slices, gone)
    config = _config(checkpoint, slices, routes)
    if checkpoint.config is None:
        routes = Routes(
            routes.map, model_of(family or routes.model.family, config), routes.settings
        )
    model = routes.model
    require_implied(checkpoint, routes)
    routes.require_possible(url, _ADVICE)
    require_parts(slices, model, url)
    _require_layers(slices, model, url)
    stored = replace(
        checkpoint,
        tensors=_by_name(slices if checkpoint.keeps_padding else _unpadded(slices, model, url)),
        left_out=replace(checkpoint.left_out, tensors=_by_name(gone)),
        naming=None,
        placements={},
        values={name: v for name, v in checkpoint.values.items() if not _is_bookkeeping(name)},
        opaque={name: v for name, v in checkpoint.opaque.items() if not _is_bookkeeping(name)},
    )
    converted = from_framework(routes, stored)
    _require_all_placed(stored, converted, model)
    warn_of_shifts(routes, converted)
    tensors = converted.tensors
    copies = {copy: tensors[name] for copy, name in shared_weights(model, tensors).items()}
    return with_config(replace(converted, tensors=tensors | copies), config)


def _bare(name: str) -> str:
    name = [*unwrapped(name)][-1]
    return name.replace(BESIDE_TOWER, "", 1) if Key.of(name).outer else name


def _by_name(slices: Slices) -> dict[str, Any]:
    return {key.plain: tensor for key, tensor in slices.items()}


def _routes(checkpoint: Checkpoint, slices: Slices, family: Family | None) -> Routes:
    """Return the map for the config's family, or without a config for one that the tensors fit."""
    saved, url, config = arguments.saved_in(checkpoint), checkpoint.url, checkpoint.config
    args = arguments.typed(saved, url)
    if config is None and any(key.in_tower for key in slices):
        raise LayoutError(
            f"{url} has a vision tower, whose sizes are not among the saved arguments. Give "
            "--config with the model's Hugging Face config.json, or its folder."
        )
    if config is None:
        family = named_family(derivation_for(args, slices).model_type)
    settings = {
        "rotary_interleaved": args.rotary_interleaved,
        "saved_centred": saved_centring(saved),
        "saved_hybrid": is_hybrid(slices),
    }
    model = model_of(family or required_family(config, url, _NEEDED_BY), config)
    return Routes(block_map.load(BLOCKS), model, settings)


def _in_model_layers(routes: Routes, url: str, *many: Slices) -> list[Slices]:
    paired = not routes.scope().truth("single_mixers")
    length = 1 + max(key.inner or 0 for slices in many for key in slices)
    return [from_hybrid(slices, url, paired=paired, length=length) for slices in many]


def _config(checkpoint: Checkpoint, slices: Slices, routes: Routes) -> dict[str, Any]:
    saved, url, config = arguments.saved_in(checkpoint), checkpoint.url, checkpoint.config
    trained = Trained(arguments.typed(saved, url), slices, routes, url)
    arguments.require_computable(
        saved, routes, url, routes_tokens=trained.has_experts, has_config=config is not None
    )
    if config is None:
        config = config_of(trained, saved)
    else:
        tying = {"tie_word_embeddings": routes.model.tied is not None}
        require_agreement(trained, of_language_model(config) | tying)
        require_no_other_window(checkpoint, of_language_model(config))
    if "rotary_interleaved" not in saved:
        log.warning(
            "Unchecked: %s does not record rotary_interleaved and apply_layernorm_1p. The first "
            "is assumed to be off and the second %s, as is usual for %s.",
            *(url, "on" if routes.scope().truth("centred") else "off", routes.model.name),
        )
    return config


def _require_layers(slices: Slices, model: Model, url: str) -> None:
    if (count := model.scope.size("layers")) is None:
        lacking = model.scope.lacking("layers")
        raise LayoutError(f"The config of {url} has no {lacking}. Give a whole --config.")
    for key in slices:
        if key.block == "decoder" and (key.layer or 0) >= count:
            raise LayoutError(
                f"{url} has tensor {str(key)!r}, but the config counts {count} layers. Check that "
                "the config is this model's."
            )


def _require_all_placed(stored: Checkpoint, converted: Checkpoint, model: Model) -> None:
    """A few tensors have one name in Megatron and in the model."""
    same = (name for name in converted.tensors if name in stored.tensors)
    if unknown := [name for name in same if not model.find(name[len(Key.of(name).state) :])]:
        raise UnsupportedError(
            f"Tensor {some_names(unknown)} of {stored.url} has no known place in a model of "
            f"{model.name}. --to safetensors keeps the stored names."
        )


def _unpadded(slices: Slices, model: Model, url: str) -> Slices:
    size, trimmed = model.scope.size("vocab"), {}
    for key, tensor in slices.items():
        if size and key.leaf in (EMBEDDING, HEAD) and tensor.ndim:
            if tensor.shape[0] < size:
                raise LayoutError(
                    f"Tensor {str(key)!r} of {url} has {tensor.shape[0]:,} rows, but vocab_size "
                    f"is {size:,}. Give a --config whose vocab_size is the tokenizer's."
                )
            trimmed[key] = remap.narrow(tensor, 0, 0, size)
    return slices | trimmed


def _is_bookkeeping(name: str) -> bool:
    return name in _BOOKKEEPING or name.startswith("content_metadata") or "_extra_state/" in name


def as_slices(model: Model, checkpoint: Checkpoint) -> tuple[Checkpoint, Slices]:
    checkpoint = with_branches(model, checkpoint, fused=False)
    checkpoint = replace(checkpoint, comparisons=[*checkpoint.comparisons])
    tensors = dict(checkpoint.tensors)
    for copy, original in shared_weights(model, tensors).items():
        if copy in tensors:
            kept, dropped = (original, tensors[original]), (copy, tensors.pop(copy))
            storing.require_equal(checkpoint, kept, dropped)
    computed = [name for name in tensors if name.endswith(".rotary_emb.inv_freq")]
    leave_out(computed, "Megatron computes them")
    checkpoint = replace(
        checkpoint, tensors={n: t for n, t in tensors.items() if n not in computed}
    )
    routes = Routes(block_map.load(BLOCKS), model)
    checkpoint = to_framework(routes, checkpoint)
    warn_of_shifts(routes, checkpoint)
    slices = {Key.of(name): tensor for name, tensor in checkpoint.tensors.items()}
    require_parts(slices, model, checkpoint.url)
    _require_all_biases_or_none(slices, checkpoint.url)
    if is_whole(slices) and not (model.tied or Key(HEAD) in slices):
        raise UnsupportedError(
            f"{checkpoint.url} has no head, and its config does not tie one, but Megatron always "
            "builds one. Convert the model with its head, or set tie_word_embeddings to true in "
            "its config.json to use the embedding as one."
        )
    return checkpoint, slices


def as_built(routes: Routes, slices: Slices) -> Slices:
    """Put the layers where the model that Megatron-Bridge builds for the family has them."""
    scope = routes.scope()
    if scope.truth("hybrid"):
        slices = as_hybrid(slices, paired=not scope.truth("single_mixers"))
    if scope.truth("tower"):
        return {k if k.in_tower else k._replace(outer=BESIDE_TOWER): t for k, t in slices.items()}
    return slices


def _require_all_biases_or_none(slices: Slices, url: str) -> None:
    shown = shown_by(slices) & {Part.OUTPUT_BIAS, Part.MLP_BIAS, Part.EXPERT_BIAS}
    if len(shown) == 1 and is_whole(slices):
        raise UnsupportedError(
            f"{url} has {shown.pop().noun}, but not a bias in every linear layer. Megatron has "
            "them in all, in QKV alone or in none, and would ignore these. Add zeros to the rest."
        )


def warn_of_shifts(routes: Routes, checkpoint: Checkpoint) -> None:
    """Say which zero-centred norms were rounded when 1 was added or taken away."""
    if not routes.scope().truth("centred or zero_centred"):
        return
    norms = {name: t for name, t in checkpoint.tensors.items() if t.ndim == 1 and "norm" in name}
    if shifted := [name for name, tensor in norms.items() if is_computed(tensor).any()]:
        dtype = norms[shifted[0]].dtype
        log.warning(
            "Megatron and transformers differ by 1 in the norms %s. In %s, the shift may round a "
            "value that ends further from 0 than it began.%s",
            some_names(shifted, most=2),
            dtype.name,
            " --dtype float32 avoids that." * (dtype.size < 4),
        )
