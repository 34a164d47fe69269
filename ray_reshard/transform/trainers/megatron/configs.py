"""A Hugging Face config from Megatron's arguments, or a given one checked against them."""

import logging
from typing import Any

from ray_reshard.core.errors import LayoutError, UnsupportedError
from ray_reshard.layout.megatron import EMBEDDING, HEAD, Key
from ray_reshard.transform.trainers.megatron import parts, rope
from ray_reshard.transform.trainers.megatron.arguments import Arguments
from ray_reshard.transform.trainers.megatron.storing import Slices
from ray_reshard.transform.trainers.megatron.tables import tables

log = logging.getLogger(__name__)

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_WINDOWED = ("mistral", "mixtral")
# Megatron's defaults, for arguments that were not saved.
_ASSUMED = {"rms_norm_eps": 1e-5, "rope_theta": 10000.0}
_ASSUMED_OF_ROUTERS = {"num_experts_per_tok": 2}
_LATENT_EPSILON = 1e-6


def likely_family(args: Arguments, shown: set[str]) -> str:
    if parts.LATENT in shown:
        softmax = parts.ROUTER in shown and args.moe_router_score_function != "sigmoid"
        return "deepseek_v2" if softmax and parts.ROUTER_BIAS not in shown else "deepseek_v3"
    if parts.HEAD_NORMS in shown:
        return "qwen3_moe" if parts.ROUTER in shown else "qwen3"
    if parts.ROUTER in shown:
        return "qwen2_moe" if parts.SHARED in shown else "mixtral"
    if parts.QKV_BIAS in shown and parts.OUTPUT_BIAS not in shown:
        return "qwen2"
    return "mistral" if args.window_size else "llama"


class Trained:
    """What the arguments and tensors tell of a model, under the keys of one family's config."""

    def __init__(self, args: Arguments, slices: Slices, family: str, url: str) -> None:
        self._args, self._slices, self._family, self._url = args, slices, family, url
        self._shown, self._latent = parts.shown_by(slices), family.startswith("deepseek")
        self._whole = parts.is_whole(slices)
        facts = self._sizes() | (self._routing() if parts.ROUTER in self._shown else {})
        self._facts = {key: value for key, value in facts.items() if value is not None}

    def config(self) -> dict[str, Any]:
        config = self._facts | self._structure()
        needed = ["num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"]
        if self._latent:
            needed += ["kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
        if missing := [key for key in needed if key not in config]:
            raise LayoutError(
                f"{self._url} has no saved arguments that give the model's {missing[0]}. Give "
                "--config with the model's Hugging Face config.json, or its folder."
            )
        defaults = _ASSUMED | (_ASSUMED_OF_ROUTERS if parts.ROUTER in self._shown else {})
        if assumed := {key: value for key, value in defaults.items() if key not in config}:
            log.warning(
                "The saved arguments do not give all of config.json, so it has Megatron's "
                "defaults: %s. To be sure, give --config.",
                assumed,
            )
        if config.get("rope_scaling", {}).get("rope_type") == "default":
            del config["rope_scaling"]
        if self._args.window_size and self._family not in _WINDOWED:
            raise self._inexpressible(f"window_size={self._args.window_size}")
        if difference := self._difference():
            raise self._inexpressible(difference)
        self._warn_of_latent_norms(config | assumed)
        return dict(sorted((config | assumed).items()))

    def require_agreement(self, config: dict[str, Any]) -> None:
        given = {"tie_word_embeddings": False} | config | rope.rope_in(config)
        experts = next((config[key] for key in _EXPERTS if key in config), None)
        given |= dict.fromkeys(_EXPERTS, experts)
        if parts.ROUTER in self._shown and not _is_grouped(*map(config.get, _GROUPS)):
            given |= dict.fromkeys(_GROUPS, 1)
        if self._latent and not config.get("rope_interleave", True):
            raise self._disagreement("rope_interleave", False, True)
        if config.get("hidden_act", "silu") != "silu" and self._args.num_layers:
            raise self._disagreement("hidden_act", config["hidden_act"], "silu")
        for key, value in self._facts.items():
            if given.get(key) not in (None, value):
                raise self._disagreement(key, given[key], value)
        window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
        if self._args.window_size and window != self._window():
            log.warning(
                "The config has sliding_window=%s, but the model was trained with %d tokens.",
                *(window, self._window()),
            )
        if difference := self._difference():
            log.warning("With %s, transformers does not compute what Megatron did.", difference)
        self._warn_of_latent_norms(self._facts)

    def _sizes(self) -> dict[str, Any]:
        args, heads = self._args, self._args.num_attention_heads
        untied = args.untie_embeddings_and_output_weights
        if untied is None and self._whole and Key(HEAD) not in self._slices:
            untied = False
        facts: dict[str, Any] = {
            "num_hidden_layers": args.num_layers,
            "hidden_size": args.hidden_size,
            "num_attention_heads": heads,
            "tie_word_embeddings": None if untied is None else not untied,
            "rms_norm_eps": args.norm_epsilon,
            "rope_theta": args.rotary_base,
            "rope_scaling": rope.scaling_of(args, self._url, latent=self._latent),
        }
        if self._latent:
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
        args, family = self._args, self._family
        count_key = _EXPERTS[2 if self._latent else 1 if family == "mixtral" else 0]
        facts: dict[str, Any] = {
            count_key: self._length("mlp.router.weight", 0),
            "num_experts_per_tok": args.moe_router_topk,
        }
        if family.startswith("qwen") and args.moe_router_pre_softmax is not None:
            facts["norm_topk_prob"] = not args.moe_router_pre_softmax
        if self._latent and args.moe_router_topk:
            groups = (args.moe_router_num_groups, args.moe_router_group_topk)
            facts |= dict(zip(_GROUPS, groups if _is_grouped(*groups) else (1, 1), strict=True))
            facts["routed_scaling_factor"] = args.moe_router_topk_scaling_factor or 1.0
            facts["norm_topk_prob"] = family == "deepseek_v3" and args.moe_router_topk > 1
        return facts

    def _structure(self) -> dict[str, Any]:
        """Return the keys that a given config need not share, or that shapes check later."""
        args, family, shown = self._args, self._family, self._shown
        embedding = self._slices.get(Key(EMBEDDING))
        config: dict[str, Any] = {
            "architectures": [tables().families[family].architecture],
            "model_type": family,
            "hidden_act": "silu",
            "intermediate_size": self._length("mlp.linear_fc2.weight", 1) or args.ffn_hidden_size,
            "num_key_value_heads": self._facts.get("num_key_value_heads", args.num_attention_heads),
            "tie_word_embeddings": self._facts.get("tie_word_embeddings", False),
            "vocab_size": self._vocabulary(),
            "max_position_embeddings": args.max_position_embeddings,
            "dtype": embedding and embedding.dtype.name,
        }
        if args.hidden_size and args.num_attention_heads and not self._latent:
            config["head_dim"] = args.kv_channels or args.hidden_size // args.num_attention_heads
        if family.startswith(("llama", "qwen3")):
            config["attention_bias"] = parts.OUTPUT_BIAS in shown
        if family == "llama":
            config["mlp_bias"] = parts.MLP_BIAS in shown
        if family.endswith("_moe") or family == "mixtral" or self._latent:
            config |= self._experts()
        config = {key: value for key, value in config.items() if value is not None}
        if family in _WINDOWED:
            config["sliding_window"] = self._window()
        if self._latent:
            config["q_lora_rank"] = self._length("self_attention.linear_q_down_proj.weight", 0)
        # The tokenizer decides these, and the family's defaults would be another model's.
        return config | {"bos_token_id": None, "eos_token_id": None}

    def _experts(self) -> dict[str, Any]:
        keys, family = self._slices, self._family
        width = self._length("mlp.experts.experts.linear_fc2.weight", 1)
        shared = self._length("mlp.shared_experts.linear_fc2.weight", 1) or 0
        layers = [key for key in keys if key.block == "decoder"]
        dense = sorted({key.layer or 0 for key in layers if key.leaf == "mlp.linear_fc2.weight"})
        if family.startswith("qwen"):
            config: dict[str, Any] = {
                "moe_intermediate_size": width,
                "mlp_only_layers": dense,
                "norm_topk_prob": not self._args.moe_router_pre_softmax,
            }
            if family == "qwen2_moe":
                config["shared_expert_intermediate_size"] = shared
                config["qkv_bias"] = parts.QKV_BIAS in self._shown
            return config
        if dense != list(range(len(dense) if self._latent else 0)):
            raise self._inexpressible(f"a moe_layer_freq that leaves layers {dense} dense")
        if family == "mixtral":
            return {"intermediate_size": width}
        if width and shared % width:
            raise self._inexpressible(f"shared experts of width {shared}, and others of {width}")
        if width and not self._args.moe_router_topk:
            raise self._inexpressible("no saved moe_router_topk")
        return {
            "moe_intermediate_size": width,
            "n_shared_experts": width and shared // width,
            "first_k_dense_replace": len(dense),
            "num_nextn_predict_layers": len({key.layer for key in keys if key.block == "mtp"}),
        }

    def _length(self, leaf: str, axis: int) -> int | None:
        shapes = (tensor.shape for key, tensor in self._slices.items() if key.leaf == leaf)
        return next((shape[axis] for shape in shapes if len(shape) > axis), None)

    def _vocabulary(self) -> int | None:
        """A tokenizer that knows its own size overrules --vocab-size, and is not saved."""
        args, rows = self._args, self._length(EMBEDDING, 0)
        if args.vocab_size and args.tokenizer_type is None:
            return args.vocab_size
        if rows:
            log.warning(
                "The size of the vocabulary is not saved, so all %d rows are kept, padding "
                "included. Give --config to trim it.",
                rows,
            )
        return rows

    def _window(self) -> int | None:
        """Megatron counts the tokens before the current one, and transformers that one too."""
        window = self._args.window_size
        return window[0] + 1 if window else None

    def _difference(self) -> str | None:
        """transformers ranks a group of experts by its best two, Megatron by its share of all."""
        topk, groups = self._args.moe_router_topk, self._args.moe_router_group_topk
        grouped = self._facts.get("n_group", 1) > 1
        if grouped and topk and topk // groups != 2:
            return f"moe_router_topk={topk} from moe_router_group_topk={groups} groups"
        return None

    def _warn_of_latent_norms(self, facts: dict[str, Any]) -> None:
        if self._latent and facts.get("rms_norm_eps", _LATENT_EPSILON) != _LATENT_EPSILON:
            log.warning(
                "transformers normalises the latents with an epsilon of %g whatever the config "
                "says, and Megatron used %g, so the logits differ slightly.",
                *(_LATENT_EPSILON, facts["rms_norm_eps"]),
            )

    def _disagreement(self, key: str, given: object, trained: object) -> LayoutError:
        return LayoutError(
            f"The config has {key}={given!r}, but {self._url} was trained with {trained!r}. Give "
            "the --config of this model, or correct that key in a copy of it."
        )

    def _inexpressible(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._url} has {what}, so no {self._family} config can be made that computes the "
            "same. Give --config, or keep the stored names with --to safetensors."
        )


_GROUPS = ("n_group", "topk_group")


def _is_grouped(groups: object, chosen: object) -> bool:
    return type(groups) is int and type(chosen) is int and 0 < chosen < groups
