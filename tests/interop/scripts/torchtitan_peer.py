"""Runs one release of torchtitan on a CPU: `python torchtitan_peer.py RELEASE FOLDER`.

For each family in FOLDER it loads `given/` and records the logits. It then takes a step of Adam,
saves the state in `saved/` as torchtitan's checkpointer does, and records the logits again.
"""

import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch._inductor.compile_fx  # Looks for triton, and must not find the stand-in below.
import torch.distributed.checkpoint as dcp
from torch.distributed import pipelining
from torch.distributed.checkpoint import state_dict as states

# Every token goes to all experts, so that no rounding can tip the choice between two.
WIDTH, HEADS, KV_HEADS, HEAD, FFN, EXPERTS, LAYERS = 256, 16, 4, 16, 768, 4, 2
TOKENS = torch.arange(3, 2048, 97)[None]


def allow_a_cpu():
    """torchtitan imports GPU kernels, data loaders and a newer torch, which no model calls."""
    absent = "triton triton.language datasets datasets.distributed torch.utils.tensorboard"
    for name in [*absent.split(), "torchdata", "torchdata.stateful_dataloader"]:
        sys.modules[name] = MagicMock()
    sys.modules["torchdata.stateful_dataloader"].StatefulDataLoader = type("Loader", (), {})
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        vars(pipelining).setdefault(name, None)
    histogram = torch.histc  # Counts no integers on a CPU.
    torch.histc = lambda values, **bins: histogram(values.float(), **bins).to(values.dtype)


class CausalAttention(torch.nn.Module):
    """In place of the GPU kernels, after the projections and the rotary embedding."""

    def forward(self, q, k, v, *, scale=None, **_):
        q, k, v = (x.transpose(-3, -2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale, enable_gqa=True
        ).transpose(-3, -2)


def build_from_arguments(family):
    sizes = {"dim": WIDTH, "n_layers": LAYERS, "n_heads": HEADS, "n_kv_heads": KV_HEADS}
    if family == "llama":
        from torchtitan.models import llama3

        return llama3.Transformer(replace(llama3.llama3_args["debugmodel"], **sizes))
    from torchtitan.models import qwen3

    arguments = qwen3.qwen3_args["debugmodel_moe" if family == "qwen3_moe" else "debugmodel"]
    experts = replace(arguments.moe_args, num_experts=EXPERTS, top_k=EXPERTS, use_grouped_mm=False)
    sizes |= {"head_dim": HEAD, "hidden_dim": FFN, "moe_inter_dim": FFN, "moe_args": experts}
    return qwen3.Qwen3Model(replace(arguments, **sizes))


def build_from_config(family, release):
    """Take a debug flavour, with smaller layers and fewer KV heads than query heads."""
    package = "llama3" if family == "llama" else "qwen3"
    flavours = import_module(f"torchtitan.models.{package}{'.flavors' * (release == '0.4')}")
    experts = "_moe" * (family == "qwen3_moe")
    builder = f"_build_{package}{experts}_layers"
    build_layers = getattr(flavours, builder)
    sizes = {"n_layers": LAYERS, "n_heads": HEADS, "n_kv_heads": KV_HEADS, "head_dim": HEAD}
    sizes |= {"hidden_dim": FFN, "moe_hidden_dim": FFN, "num_experts": EXPERTS, "top_k": EXPERTS}

    def smaller(**given):
        given |= {key: sizes[key] for key in sizes.keys() & {*given, "n_kv_heads"}}
        return build_layers(**given | {"rope": replace(given["rope"], dim=HEAD)})

    setattr(flavours, builder, smaller)
    options = {}
    if release == "0.4":
        options = {"seq_len": 64, "parallelism": flavours.ParallelismConfig()}
    model = getattr(flavours, f"_debugmodel{experts}")("flex", **options).build()
    for layer in model.layers.values():
        layer.attention.inner_attention = CausalAttention()
    return model


def logits_of(model, release):
    with torch.no_grad():
        tokens = TOKENS[0] if release == "0.4" else TOKENS
        return model.eval()(tokens).reshape(*TOKENS.shape, -1)


def exercise(folder, release):
    family = folder.name
    model = build_from_arguments(family) if release == "0.2" else build_from_config(family, release)
    state = model.state_dict()
    dcp.load(state, checkpoint_id=folder / "given")
    model.load_state_dict(state)
    torch.save(logits_of(model, release), folder / "given.pt")

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    flat = states.StateDictOptions(flatten_optimizer_state_dict=True)
    others = {
        "optimizer": states.get_optimizer_state_dict(model, optimizer, options=flat),
        "train_state": {"step": 1, "ntokens_seen": 64},
    }
    dcp.save(model.state_dict() | others, checkpoint_id=folder / "saved")
    torch.save(logits_of(model, release), folder / "saved.pt")


if __name__ == "__main__":
    allow_a_cpu()
    torch.manual_seed(0)
    for family_folder in sorted(Path(sys.argv[2]).iterdir()):
        exercise(family_folder, sys.argv[1])
