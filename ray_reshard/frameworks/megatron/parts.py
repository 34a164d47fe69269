"""The optional parts of a model: those that its tensors show, and those that a config calls for."""

import re
from collections.abc import Collection, Iterable
from enum import Enum

from ray_reshard.core.errors import LayoutError
from ray_reshard.frameworks.megatron.keys import EMBEDDING, Key
from ray_reshard.model.structure import Model


class Part(Enum):
    """What messages call it, the leaves that show it, and its blocks and role in a model."""

    QKV_BIAS = "QKV biases", r"self_attention\.linear_qkv\.bias", "attention", "q_proj.bias"
    OUTPUT_BIAS = "attention output biases", r"self_attention\.linear_proj\.bias", "", "o_proj.bias"
    MLP_BIAS = "feed-forward biases", r"mlp\.linear_fc\d\.bias", "gated_mlp mlp", "down_proj.bias"
    EXPERT_BIAS = "experts' biases", r"mlp\.experts\..*\.bias", "", "down_proj_bias"
    LOGIT_BIAS = "biases of the routers' logits", r"mlp\.router\.bias", "router", "bias"
    SINKS = "attention sinks", r".*\.softmax_offset", "", "sinks"
    INDEXER = "indexers", r".*\.indexer\..*", "indexer", "wk.weight"
    DELTA_NET = "gated delta nets", r"self_attention\.A_log", "gated_delta_net", "A_log"
    MAMBA = "Mamba layers", r"mixer\.A_log", "mamba2", "A_log"
    HEAD_NORMS = "q and k norms", r"self_attention\.k_layernorm\..*", "attention", "k_norm.weight"
    LATENT = "latent attention", r"self_attention\.linear_kv_up_proj\..*", "", "kv_b_proj.weight"
    LATENT_NORMS = "norms of the latents", r"\w+\.kv_layernorm\..*", "", "kv_a_layernorm.weight"
    ROUTER = "experts", r"mlp\.router\.weight", "router", "weight"
    ROUTER_BIAS = "router biases", r"mlp\.router\.expert_bias", "", "e_score_correction_bias"
    SHARED = "shared experts", r"mlp\.shared_experts\.linear_.*", "shared_expert", "up_proj.weight"
    SHARED_GATE = (
        "gates of shared experts",
        r"mlp\.\w+\.gate_weight",
        "shared_expert_gate",
        "weight",
    )

    def __init__(self, noun: str, leaves: str, blocks: str, role: str) -> None:
        self.noun, self.leaves, self.blocks, self.role = noun, leaves, blocks.split(), role


def shown_by(keys: Iterable[Key]) -> set[Part]:
    leaves = {key.leaf for key in keys if not key.in_tower}
    return {part for part in Part if any(re.fullmatch(part.leaves, leaf) for leaf in leaves)}


def require_parts(keys: Collection[Key], model: Model, url: str) -> None:
    """transformers would ignore a tensor too many, and fill a missing one at random."""
    kinds = {id(block.slots): block for block in model.blocks if block.stage != 0}.values()
    found = [
        (part, "unknown" if block.optional and slot.presence == "required" else slot.presence)
        for block in kinds
        for slot in block.slots.values()
        for part in Part
        if slot.role == part.role and (not part.blocks or dict(block.lineage).keys() & part.blocks)
    ]
    shown = shown_by(keys)
    extra = shown - {part for part, presence in found if presence != "absent"}
    missing = {part for part, presence in found if presence == "required"} - shown
    for parts, ours, theirs in (
        (extra, "has", "lacks"),
        (is_whole(keys) and missing, "lacks", "has"),
    ):
        if parts:
            raise LayoutError(
                f"{url} {ours} {' and '.join(sorted(part.noun for part in parts))}, which "
                f"{model.name} {theirs} with this config. Give the --config of a model with the "
                "same parts, or keep the stored names with --to safetensors."
            )


def is_whole(keys: Collection[Key]) -> bool:
    """Whether the tensors are those of a model from end to end, and no selection."""
    ends = (Key(EMBEDDING), Key("decoder.final_layernorm.weight"))
    return all(end in keys for end in ends) and any(key.block for key in keys)
