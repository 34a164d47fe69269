"""What the arguments and tensors tell of a model, under the keys of a Hugging Face config."""

import logging
from collections.abc import Mapping
from typing import Any

from ray_reshard.core.errors import UnsupportedError
from ray_reshard.frameworks.megatron import parts, rope
from ray_reshard.frameworks.megatron.arguments import Arguments
from ray_reshard.frameworks.megatron.keys import HEAD, Key
from ray_reshard.frameworks.megatron.parts import Part
from ray_reshard.frameworks.megatron.storing import Slices
from ray_reshard.mapping.block_map import Routes

log = logging.getLogger(__name__)

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
GROUPS = ("n_group", "topk_group")
_LATENT_EPSILON = 1e-6


def is_grouped(groups: object, chosen: object) -> bool:
    return type(groups) is int and type(chosen) is int and 0 < chosen < groups


def of_language_model(config: Mapping[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    return dict(text if isinstance(text, dict) else config)


class Trained:
    """`facts` has the keys on which any config of the model must agree."""

    def __init__(self, args: Arguments, slices: Slices, routes: Routes, url: str) -> None:
        self.args, self.slices, self.routes, self.url = args, slices, routes, url
        self.shown, self.latent = (
            parts.shown_by(slices),
            any(routes.model.of_kind("latent_attention")),
        )
        self.has_experts = Part.ROUTER in self.shown
        self._whole = parts.is_whole(slices)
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
            "rope_scaling": rope.scaling_of(args, self.url, latent=self.latent),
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
