"""Tiny models of every family, made by transformers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_COMMON = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROUTED = {"moe_intermediate_size": 12, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 6},
    "gemma": {"head_dim": 6},
    "gemma2": {"head_dim": 6},
    "gemma3_text": {"head_dim": 6},
    "phi3": {},
    "gpt2": {},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 20, **_ROUTED},
    "qwen3_moe": {"num_experts": 4, **_ROUTED},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 8,
        "q_lora_rank": 14,
        "kv_lora_rank": 10,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 6,
        "v_head_dim": 5,
        **_ROUTED,
    },
}
MIXTURES = ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3"]
TOKENS = torch.tensor([[1, 100, 37, 52, 26, 99, 4, 77, 13, 50, 51, 8]])


def tiny_model(family):
    """Biases and norms are random too, so that one that is misplaced changes the logits."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_COMMON | FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config).eval()
    for tensor in model.state_dict().values():
        tensor.normal_(0, 0.3)
    return model


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens).logits[0]
