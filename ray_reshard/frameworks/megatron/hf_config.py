"""The Hugging Face config of a run: deriving one, or checking one against what was saved."""

import logging
from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import LayoutError, UnsupportedError
from ray_reshard.frameworks.megatron.arguments import Arguments, Derivation, settings
from ray_reshard.frameworks.megatron.keys import (
    ARGUMENTS,
    EMBEDDING,
    HEAD,
    INDEXER,
    Key,
    Part,
    is_hybrid,
    is_whole,
    shown_by,
)
from ray_reshard.frameworks.megatron.storing import Slices
from ray_reshard.mapping.block_map import Routes
from ray_reshard.model.formulas import Scope

log = logging.getLogger(__name__)

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
GROUPS = ("n_group", "topk_group")
_LATENT_EPSILON = 1e-6
_ASSUMED = {"rms_norm_eps": 1e-5, "rope_theta": 10000.0}
_OF_LATER_RELEASES = ("use_rope_scaling", "multi_latent_attention", "moe_router_score_function")
_ASSUMED_OF_ROUTERS = {"num_experts_per_tok": 2}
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
_UNSCALED = {"rope_type": "default"}
_LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 0}


def is_grouped(groups: object, chosen: object) -> bool:
    return type(groups) is int and type(chosen) is int and 0 < chosen < groups


def of_language_model(config: Mapping[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    return dict(text if isinstance(text, dict) else config)


class Trained:
    """What the saved arguments and the tensors tell of a model.

    `facts` has the keys on which any config of the model must agree.
    """

    def __init__(self, args: Arguments, slices: Slices, routes: Routes, url: str) -> None:
        self.args, self.slices, self.routes, self.url = args, slices, routes, url
        self.shown, self.latent = (
            shown_by(slices),
            any(routes.model.of_kind("latent_attention")),
        )
        self.has_experts = Part.ROUTER in self.shown
        self._whole = is_whole(slices)
        facts = self._sizes() | (self._routing() if self.has_experts else {})
        self.facts = {key: value for key, value in facts.items() if value is not None}

    def _sizes(self) -> dict[str, Any]:
        args, heads = self.args, self.args.num_attention_heads
        paired = self.routes.scope().truth("is_hybrid and not single_mixers")
        untied = args.untie_embeddings_and_output_weights
        if untied is None and self._whole and Key(HEAD) not in self.slices:
            untied = False
        facts: dict[str, Any] = {
            "num_hidden_layers": args.num_layers and args.num_layers // (2 if paired else 1),
            "hidden_size": args.hidden_size,
            "num_attention_heads": heads,
            "tie_word_embeddings": None if untied is None else not untied,
            "rms_norm_eps": args.norm_epsilon,
            "rope_theta": args.rotary_base,
            "rope_scaling": scaling_of(args, self.url, latent=self.latent),
        }
        if self.latent:
            return facts | {
                "q_lora_rank": args.q_lora_rank,
                "kv_lora_rank": args.kv_lora_rank,
                "qk_nope_head_dim": args.qk_head_dim,
                "qk_rope_head_dim": args.qk_pos_emb_head_dim,
                "v_head_dim": args.v_head_dim,
            }
        groups = args.num_query_groups if args.group_query_attention else heads
        return facts | {"num_key_value_heads": groups, "head_dim": args.kv_channels}

    def _routing(self) -> dict[str, Any]:
        args, scope = self.args, self.routes.scope()
        facts: dict[str, Any] = {
            scope.lacking("experts"): self.length("mlp.router.weight", 0),
            "num_experts_per_tok": args.moe_router_topk,
        }
        is_sigmoid, is_free = scope.value("scoring") == "sigmoid", scope.truth("top_first") is None
        if not (self.latent or is_sigmoid) and is_free and args.moe_router_pre_softmax is not None:
            facts["norm_topk_prob"] = not args.moe_router_pre_softmax
        if (self.latent or is_sigmoid) and args.moe_router_topk:
            groups = (args.moe_router_num_groups, args.moe_router_group_topk)
            facts |= dict(zip(GROUPS, groups if is_grouped(*groups) else (1, 1), strict=True))
            facts["routed_scaling_factor"] = args.moe_router_topk_scaling_factor or 1.0
            facts["norm_topk_prob"] = is_sigmoid and args.moe_router_topk > 1
        return facts

    def length(self, leaf: str, axis: int) -> int | None:
        shapes = (tensor.shape for key, tensor in self.slices.items() if key.leaf == leaf)
        return next((shape[axis] for shape in shapes if len(shape) > axis), None)

    def window(self) -> int | None:
        """Megatron counts the tokens before the current one, and transformers that one too."""
        window = self.args.window_size
        return window[0] + 1 if window and window[0] >= 0 else None

    def require_same_experts(self) -> None:
        """transformers ranks a group of experts by its best two, Megatron by its share of all."""
        topk, groups = self.args.moe_router_topk, self.args.moe_router_group_topk
        if self.facts.get("n_group", 1) > 1 and topk and topk // groups != 2:
            raise UnsupportedError(
                f"{self.url} was trained with moe_router_topk={topk} from "
                f"moe_router_group_topk={groups} groups, and transformers would choose other "
                "experts. --to safetensors and --to megatron keep the weights as they are."
            )

    def warn_of_latent_norms(self, facts: dict[str, Any]) -> None:
        if self.latent and facts.get("rms_norm_eps", _LATENT_EPSILON) != _LATENT_EPSILON:
            log.warning(
                "transformers normalises the latents with an epsilon of %g whatever the config "
                "says, and Megatron used %g, so the logits differ slightly.",
                *(_LATENT_EPSILON, facts["rms_norm_eps"]),
            )


# What Megatron had built in, before it had arguments for these.
# A release that saves any of these has both arguments, so there an absent one is not the default.
# What a config calls a layer, by the first of these leaves that it has.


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
    assumable = {key: value for key, value in _ASSUMED.items() if key not in derivation.without}
    if saved.keys() & _OF_LATER_RELEASES:
        needed += assumable
    if missing := [key for key in needed if key not in config]:
        raise _unsaved(trained, missing[0])
    assumable |= _ASSUMED_OF_ROUTERS if trained.has_experts else {}
    if assumed := {key: value for key, value in assumable.items() if key not in config}:
        log.warning(
            "Unchecked: the saved arguments do not give all of config.json, so it has "
            "Megatron's defaults: %s. To be sure, give --config.",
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


def require_agreement(trained: Trained, config: dict[str, Any]) -> None:
    given = {"tie_word_embeddings": False} | config | rope_in(config)
    experts = next((config[key] for key in EXPERT_COUNTS if key in config), None)
    given |= dict.fromkeys(EXPERT_COUNTS, experts)
    if trained.has_experts and not is_grouped(*map(config.get, GROUPS)):
        given |= dict.fromkeys(GROUPS, 1)
    if trained.latent and not config.get("rope_interleave", True):
        raise _disagreement(trained, "rope_interleave", False, True)
    if config.get("hidden_act", "silu") != "silu" and trained.args.num_layers:
        raise _disagreement(trained, "hidden_act", config["hidden_act"], "silu")
    for key, value in trained.facts.items():
        if given.get(key) not in (None, value):
            raise _disagreement(trained, key, given[key], value)
    if trained.window() not in (None, window := _window_in(config)):
        raise _disagreement(trained, "sliding_window", window, trained.window())
    trained.require_same_experts()
    trained.warn_of_latent_norms(trained.facts)


def require_no_other_window(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    """Refuse a window that is shorter than the sequences of a run that attended to all of each."""
    saved, window = checkpoint.values.get(ARGUMENTS), _window_in(config)
    if not isinstance(saved, dict) or saved.get("window_size", "not saved") is not None:
        return
    length, kinds = saved.get("seq_length"), config.get("layer_types") or "sliding_attention"
    slides = type(window) is int and "sliding_attention" in str(kinds)
    if slides and type(length) is int and window < length:
        raise LayoutError(
            f"The config has sliding_window={window}, but {checkpoint.url} was trained without a "
            f"window, on {length} tokens at once. Set that key to null in a copy of the config."
        )


def _window_in(config: dict[str, Any]) -> Any:
    return config.get("sliding_window") if config.get("use_sliding_window", True) else None


def _disagreement(trained: Trained, key: str, given: object, saved: object) -> LayoutError:
    return LayoutError(
        f"The config has {key}={given!r}, but {trained.url} was trained with {saved!r}. Give "
        "the --config of this model, or correct that key in a copy of it."
    )


# Megatron has no arguments for these.


def scaling_of(args: Arguments, url: str, *, latent: bool) -> dict[str, Any] | None:
    """Return None if the arguments do not tell."""
    if latent:
        return _yarn(args, url)
    if args.position_embedding_type == "yarn":
        return _plain_yarn(args)
    stretch = args.rotary_seq_len_interpolation_factor or 1
    if args.use_rope_scaling and stretch != 1:
        raise _no_equal("use_rope_scaling and rotary_seq_len_interpolation_factor", url)
    if args.use_rope_scaling:
        return {"rope_type": "llama3", "factor": args.rope_scaling_factor, **_LLAMA3}
    if stretch != 1:
        return {"rope_type": "linear", "factor": stretch}
    return None if args.use_rope_scaling is None else _UNSCALED


def _plain_yarn(args: Arguments) -> dict[str, Any]:
    """Megatron-Bridge has its own name for the factor."""
    factor = args.yarn_rotary_scaling_factor or args.rotary_scaling_factor or 1
    scaling = _YARN_DEFAULTS | {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": args.yarn_original_max_position_embeddings,
        "beta_fast": args.yarn_beta_fast,
        "beta_slow": args.yarn_beta_slow,
    }
    rounding = {} if args.yarn_correction_range_round_to_int else {"truncate": False}
    return _UNSCALED if factor == 1 else scaling | rounding


def _yarn(args: Arguments, url: str) -> dict[str, Any] | None:
    factor = args.rotary_scaling_factor
    if factor is None:
        return _UNSCALED if args.rope_type == "rope" else None
    if factor == 1 or (args.rope_type == "rope" and not args.mscale_all_dim):
        return _UNSCALED
    # transformers takes mscale into account only if neither of the two is 0.
    if args.rope_type != "yarn" or not (args.mscale == 1 or (args.mscale and args.mscale_all_dim)):
        flags = f"rope_type={args.rope_type}, mscale={args.mscale}"
        raise _no_equal(f"{flags} and mscale_all_dim={args.mscale_all_dim}", url)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": args.original_max_position_embeddings,
        **{name: getattr(args, name) for name in _YARN_DEFAULTS},
    }


def _no_equal(flags: str, url: str) -> UnsupportedError:
    return UnsupportedError(
        f"{url} was trained with {flags}, which no rotary embedding of transformers matches. "
        "--to safetensors and --to megatron keep the weights as they are."
    )


def rope_in(config: dict[str, Any]) -> dict[str, Any]:
    """Return `rope_theta` and `rope_scaling` as `scaling_of` would, from a config of any age."""
    given = config.get("rope_scaling") or config.get("rope_parameters")
    items = given.items() if isinstance(given, dict) else ()
    scaling = {key: value for key, value in items if not key.startswith(("mrope_", "partial_"))}
    if scaling.get("truncate"):
        del scaling["truncate"]
    theta = scaling.pop("rope_theta", config.get("rope_theta"))
    older_type = scaling.pop("type", "default")
    kind = scaling.setdefault("rope_type", older_type)
    if kind in ("default", "mrope") or scaling.get("factor") == 1:
        scaling = _UNSCALED
    elif kind == "yarn":
        scaling = _YARN_DEFAULTS | scaling
    return {"rope_scaling": scaling} | ({} if theta is None else {"rope_theta": theta})
