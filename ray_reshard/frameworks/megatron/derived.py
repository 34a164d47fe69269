"""A Hugging Face config, made from Megatron's arguments and the shapes of the tensors."""

import logging
from typing import Any

from msgspec.structs import asdict

from ray_reshard.core.errors import LayoutError, UnsupportedError
from ray_reshard.frameworks.megatron.arguments import Arguments
from ray_reshard.frameworks.megatron.facts import Trained
from ray_reshard.frameworks.megatron.hybrid import is_hybrid
from ray_reshard.frameworks.megatron.keys import EMBEDDING, INDEXER, Key
from ray_reshard.frameworks.megatron.parts import Part, shown_by
from ray_reshard.frameworks.megatron.settings import Derivation, settings
from ray_reshard.frameworks.megatron.storing import Slices
from ray_reshard.model.formulas import Scope

log = logging.getLogger(__name__)

# Megatron's defaults, for arguments that were not saved.
_ASSUMED = {"rms_norm_eps": 1e-5, "rope_theta": 10000.0}
_ASSUMED_OF_ROUTERS = {"num_experts_per_tok": 2}
# What a config calls a layer, by the first of these leaves that it has.
_MIXERS = {
    "self_attention.A_log": "linear_attention",
    "mixer.A_log": "linear_attention",
    "self_attention.linear_proj.weight": "full_attention",
    "mlp.router.weight": "moe",
    "mlp.linear_fc2.weight": "mlp",
}
_MLPS = {"mlp.router.weight": "sparse", "mlp.linear_fc2.weight": "dense"}
_INDEXERS = {
    INDEXER: "full",
    "self_attention.linear_proj.weight": "shared",
}


def _shown(args: Arguments, slices: Slices) -> Scope:
    shown = shown_by(slices)
    norms = (
        t.shape for key, t in slices.items() if key.leaf == "self_attention.q_layernorm.weight"
    )
    head = args.kv_channels or (args.hidden_size or 0) // (args.num_attention_heads or 1)
    seen = {
        "full_norms": Part.HEAD_NORMS in shown and next(norms, (head,)) != (head,) and head > 0,
        "hybrid": is_hybrid(slices),
    }
    return Scope(asdict(args) | {part.name.lower(): part in shown for part in Part} | seen)


def derivation_for(args: Arguments, slices: Slices) -> Derivation:
    scope = _shown(args, slices)
    return next(derivation for derivation in settings().configs if scope.truth(derivation.when))


def config_of(trained: Trained, saved: dict[str, Any]) -> dict[str, Any]:
    """Return a config for the family that the tensors were found to fit."""
    model_type = trained.routes.model.family.lineage[0]
    derivation = next(d for d in settings().configs if d.model_type == model_type)
    config = trained.facts | _structure(trained, derivation)
    config |= _particulars(trained, derivation, saved)
    needed = ["num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"]
    if trained.latent:
        needed += ["kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
        needed += ["rope_scaling"]
    if missing := [key for key in needed if key not in config]:
        raise _unsaved(trained, missing[0])
    defaults = _ASSUMED | (_ASSUMED_OF_ROUTERS if trained.has_experts else {})
    if assumed := {key: value for key, value in defaults.items() if key not in config}:
        log.warning(
            "The saved arguments do not give all of config.json, so it has Megatron's "
            "defaults: %s. To be sure, give --config.",
            assumed,
        )
    if config.get("rope_scaling", {}).get("rope_type") == "default":
        del config["rope_scaling"]
    if trained.window() and "sliding_window" not in derivation.keys:
        raise _inexpressible(trained, f"window_size={trained.args.window_size}")
    trained.require_same_experts()
    trained.warn_of_latent_norms(config | assumed)
    config |= assumed
    return {key: config[key] for key in sorted(config) if key not in derivation.without}


def _structure(trained: Trained, derivation: Derivation) -> dict[str, Any]:
    """Return the keys that a given config need not share, or that shapes check later."""
    args = trained.args
    embedding = trained.slices.get(Key(EMBEDDING))
    config: dict[str, Any] = {
        "architectures": [derivation.architecture],
        "model_type": derivation.model_type,
        "hidden_act": "silu",
        "intermediate_size": trained.length("mlp.linear_fc2.weight", 1) or args.ffn_hidden_size,
        "num_key_value_heads": trained.facts.get("num_key_value_heads", args.num_attention_heads),
        "tie_word_embeddings": trained.facts.get("tie_word_embeddings", False),
        "vocab_size": _vocabulary(trained),
        "max_position_embeddings": args.max_position_embeddings,
        "dtype": embedding and embedding.dtype.name,
    }
    if args.hidden_size and args.num_attention_heads and not trained.latent:
        config["head_dim"] = args.kv_channels or args.hidden_size // args.num_attention_heads
    config = {key: value for key, value in config.items() if value is not None}
    # The tokenizer decides these, and the family's defaults would be another model's.
    return config | {"bos_token_id": None, "eos_token_id": None}


def _particulars(trained: Trained, derivation: Derivation, saved: dict[str, Any]) -> dict[str, Any]:
    layers = [key for key in trained.slices if key.block == "decoder"]
    seen = {
        "expert_width": trained.length("mlp.experts.experts.linear_fc2.weight", 1),
        "shared_width": trained.length("mlp.shared_experts.linear_fc2.weight", 1) or 0,
        "query_rank": trained.length("self_attention.linear_q_down_proj.weight", 0),
        "dense_layers": sorted({k.layer or 0 for k in layers if k.leaf == "mlp.linear_fc2.weight"}),
        "prediction_layers": len({key.layer for key in trained.slices if key.block == "mtp"}),
        "window": trained.window(),
        "mixers": _kinds(trained.slices, "decoder", _MIXERS),
        "prediction_mixers": _kinds(trained.slices, "mtp", _MIXERS),
        "mlps": _kinds(trained.slices, "decoder", _MLPS),
        "indexers": _kinds(trained.slices, "decoder", _INDEXERS),
        "saved": saved,
    }
    scope = _shown(trained.args, trained.slices).given(seen)
    for formula, what in derivation.unless.items():
        if scope.truth(formula):
            raise _inexpressible(trained, what)
    values = {key: scope.value(formula) for key, formula in derivation.keys.items()}
    lacking = [key for key, v in values.items() if v is None and key not in derivation.nullable]
    if lacking and derivation.complete:
        raise _unsaved(trained, lacking[0])
    return {key: v for key, v in values.items() if v is not None or key in derivation.nullable}


def _kinds(slices: Slices, block: str, marks: dict[str, str]) -> list[str]:
    layers = sorted({key.layer or 0 for key in slices if key.block == block})
    found = (
        [kind for leaf, kind in marks.items() if Key(leaf, block, n) in slices] for n in layers
    )
    return [kinds[0] for kinds in found if kinds]


def _vocabulary(trained: Trained) -> int | None:
    """A tokenizer that knows its own size overrules --vocab-size, and is not saved."""
    args, rows = trained.args, trained.length(EMBEDDING, 0)
    if args.vocab_size and args.tokenizer_type is None:
        return args.vocab_size
    if rows:
        log.warning(
            "The size of the vocabulary is not saved, so all %d rows are kept, padding "
            "included. Give --config to trim it.",
            rows,
        )
    return rows


def _unsaved(trained: Trained, key: str) -> LayoutError:
    return LayoutError(
        f"{trained.url} has no saved arguments that give the model's {key}. Give --config with "
        "the model's Hugging Face config.json, or its folder."
    )


def _inexpressible(trained: Trained, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{trained.url} has {what}, so no config can be made for {trained.routes.model.name} "
        "that computes the same. Give --config, or keep the stored names with --to safetensors."
    )
