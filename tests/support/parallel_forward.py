"""Forward passes from the files of ranks. Each reads only its own, and partial results are summed.

Ranks are numbered with pp slowest, then ep, then tp. Nothing here reads the manifest.
"""

import torch
from safetensors.torch import load_file
from torch.nn import functional as F


class Rank:
    def __init__(self, file, prefix=""):
        self.tensors = file if isinstance(file, dict) else load_file(file)
        self.prefix = prefix

    def at(self, module):
        return Rank(self.tensors, f"{self.prefix}{module}.")

    def has(self, module):
        return f"{self.prefix}{module}.weight" in self.tensors

    def __getitem__(self, name):
        return self.tensors[self.prefix + name].float()

    def linear(self, module, x, *, bias=True):
        """A layer cut by input has its bias added once, so only one rank asks for it."""
        y = x @ self[f"{module}.weight"].T
        has_bias = f"{self.prefix}{module}.bias" in self.tensors
        return y + self[f"{module}.bias"] if bias and has_bias else y

    def rms(self, module, x, config):
        return F.rms_norm(x, x.shape[-1:], self[f"{module}.weight"], config.rms_norm_eps)

    def layer_norm(self, module, x):
        return F.layer_norm(x, x.shape[-1:], self[f"{module}.weight"], self[f"{module}.bias"])


def _embed(tables, tokens):
    total = 0
    for number, table in enumerate(tables):
        local = tokens - number * len(table)
        mine = (local >= 0) & (local < len(table))
        total = total + table[local * mine] * mine[:, None]
    return total


def _attend(q, k, v):
    """Each is [token, head, feature]."""
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


def _rotate(x, config):
    size = x.shape[-1]
    frequencies = config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    angles = (torch.arange(len(x))[:, None] * frequencies).repeat(1, 2)[:, None]
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def _attention(rank, x, config, tp):
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if rank.has("qkv_proj"):
        heads = [config.num_attention_heads // tp, *[max(config.num_key_value_heads // tp, 1)] * 2]
        branches = rank.linear("qkv_proj", x).split([count * size for count in heads], -1)
    else:
        branches = [rank.linear(f"{name}_proj", x) for name in "qkv"]
    q, k, v = (branch.unflatten(1, (-1, size)) for branch in branches)
    if rank.has("q_norm"):
        q, k = rank.rms("q_norm", q, config), rank.rms("k_norm", k, config)
    return _attend(_rotate(q, config), _rotate(k, config), v)


def _latent_attention(rank, x, config, tp):
    heads, plain = config.num_attention_heads // tp, config.qk_nope_head_dim
    q = rank.linear("q_b_proj", rank.rms("q_a_layernorm", rank.linear("q_a_proj", x), config))
    latent, k_rotary = rank.linear("kv_a_proj_with_mqa", x).tensor_split([config.kv_lora_rank], -1)
    kv = rank.linear("kv_b_proj", rank.rms("kv_a_layernorm", latent, config))
    q, q_rotary = q.unflatten(1, (heads, -1)).tensor_split([plain], -1)
    k, v = kv.unflatten(1, (heads, -1)).tensor_split([plain], -1)
    q_rotary, k_rotary = (
        _rotate(torch.cat([pairs[..., ::2], pairs[..., 1::2]], -1), config)
        for pairs in (q_rotary, k_rotary[:, None].expand(-1, heads, -1))
    )
    return _attend(torch.cat([q, q_rotary], -1), torch.cat([k, k_rotary], -1), v)


def _mlp(rank, x, *, bias=False):
    mixtral = rank.has("w2")
    gate, up, down, fused = (
        ("w1", "w3", "w2", "w13")
        if mixtral
        else ("gate_proj", "up_proj", "down_proj", "gate_up_proj")
    )
    if rank.has(fused):
        gated, passed = rank.linear(fused, x).chunk(2, -1)
    else:
        gated, passed = rank.linear(gate, x), rank.linear(up, x)
    return rank.linear(down, F.silu(gated) * passed, bias=bias)


def _routing(rank, x, config):
    """Return each expert's weight for each token."""
    deepseek, scores = config.model_type == "deepseek_v3", rank.linear("gate", x)
    scores = scores.sigmoid() if deepseek else scores.softmax(-1)
    ranked = scores + rank["gate.e_score_correction_bias"] if deepseek else scores
    chosen = ranked.topk(config.num_experts_per_tok).indices
    weights = scores * torch.zeros_like(scores).scatter(1, chosen, 1)
    if getattr(config, "norm_topk_prob", True):
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * getattr(config, "routed_scaling_factor", 1)


def _feed_forward(layer, x, config, ep_rank, tp_rank):
    """A rank computes the experts that it holds. What all ep ranks hold, the first computes."""
    rank = layer.at("block_sparse_moe" if config.model_type == "mixtral" else "mlp")
    if not rank.has("gate"):
        return _mlp(rank, x, bias=tp_rank == 0) * (ep_rank == 0)
    total = torch.zeros_like(x)
    for number, weights in enumerate(_routing(rank, x, config).T):
        expert = rank.at(f"experts.{number}")
        if expert.has("down_proj") or expert.has("w2"):
            total += weights[:, None] * _mlp(expert, x)
    if ep_rank == 0 and rank.has("shared_experts.down_proj"):
        total += _mlp(rank.at("shared_experts"), x)
    if ep_rank == 0 and rank.has("shared_expert_gate"):
        total += rank.linear("shared_expert_gate", x).sigmoid() * _mlp(rank.at("shared_expert"), x)
    return total


def decoder_logits(files, config, tokens, *, tp=1, ep=1):
    """Llama and its like, dense or with experts."""
    ranks = [Rank(file) for file in files]
    stages = [ranks[first : first + ep * tp] for first in range(0, len(ranks), ep * tp)]
    attention = _latent_attention if config.model_type == "deepseek_v3" else _attention
    x = _embed([rank["model.embed_tokens.weight"] for rank in stages[0][:tp]], tokens)
    for number in range(config.num_hidden_layers):
        candidates = ([rank.at(f"model.layers.{number}") for rank in stage] for stage in stages)
        (layers,) = [stage for stage in candidates if stage[0].has("input_layernorm")]
        x = x + sum(
            layer.linear(
                "self_attn.o_proj",
                attention(
                    layer.at("self_attn"), layer.rms("input_layernorm", x, config), config, tp
                ),
                bias=place == 0,
            )
            for place, layer in enumerate(layers[-tp:])
        )
        x = x + sum(
            _feed_forward(
                layer, layer.rms("post_attention_layernorm", x, config), config, *divmod(place, tp)
            )
            for place, layer in enumerate(layers)
        )
    head = "lm_head" if stages[-1][0].has("lm_head") else "model.embed_tokens"
    parts = [rank.linear(head, rank.rms("model.norm", x, config)) for rank in stages[-1][:tp]]
    return torch.cat(parts, -1)[:, : config.vocab_size]


def gpt2_logits(files, config, tokens):
    ranks = [Rank(file) for file in files]
    x = (
        _embed([rank["wte.weight"] for rank in ranks], tokens)
        + ranks[0]["wpe.weight"][: len(tokens)]
    )

    def attention(layer, x):
        qkv = layer.layer_norm("ln_1", x) @ layer["attn.c_attn.weight"] + layer["attn.c_attn.bias"]
        heads = qkv.unflatten(1, (3, config.n_head // len(ranks), -1))
        return _attend(*heads.unbind(1)) @ layer["attn.c_proj.weight"]

    def mlp(layer, x):
        wide = layer.layer_norm("ln_2", x) @ layer["mlp.c_fc.weight"] + layer["mlp.c_fc.bias"]
        return F.gelu(wide, approximate="tanh") @ layer["mlp.c_proj.weight"]

    for number in range(config.n_layer):
        layers = [rank.at(f"h.{number}") for rank in ranks]
        x = x + sum(attention(layer, x) for layer in layers) + layers[-1]["attn.c_proj.bias"]
        x = x + sum(mlp(layer, x) for layer in layers) + layers[-1]["mlp.c_proj.bias"]
    parts = [rank.layer_norm("ln_f", x) @ rank["wte.weight"].T for rank in ranks]
    return torch.cat(parts, -1)[:, : config.vocab_size]
