"""Planning for the largest models, from sparse files that have only their headers."""

import json
import math

from benchmarks.harness import GIB, MIB, RESHARD, measure, print_table, scratch
from benchmarks.models import llama_405b_with_adam, write_safetensors
from benchmarks.sparse_dcp import write_llama_405b_dcp

_DEEPSEEK = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def write_llama_405b(folder, ranks):
    """FSDP ranks in the native format, with the two moments of Adam."""
    config, tensors = llama_405b_with_adam()
    tensors = dict(sorted(tensors.items(), key=lambda item: item[1][0] == "BF16"))
    for rank in range(ranks):
        local = {
            name: (dtype, (_chunk(shape[0], ranks, rank), *shape[1:]))
            for name, (dtype, shape) in tensors.items()
        }
        write_safetensors(folder / f"rank-{rank:05}.safetensors", local, sparse=True)
    names = {"BF16": "bfloat16", "F32": "float32"}
    manifest = {
        "format": "ray-reshard",
        "version": 1,
        "mesh": {"fsdp": ranks},
        "placements": [{"shard": [[]] * ndim, "storage": ["fsdp"]} for ndim in (1, 2)],
        "tensors": {
            name: {"shape": shape, "dtype": names[dtype], "placement": len(shape) - 1}
            for name, (dtype, shape) in tensors.items()
        },
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _chunk(length, parts, part):
    size = math.ceil(length / parts)
    return max(0, min(size, length - part * size))


def _deepseek_layer(dense):
    linears = {
        "self_attn.q_a_proj": (1536, 7168),
        "self_attn.q_b_proj": (24576, 1536),
        "self_attn.kv_a_proj_with_mqa": (576, 7168),
        "self_attn.kv_b_proj": (32768, 512),
        "self_attn.o_proj": (7168, 16384),
    }
    experts = ["mlp.shared_experts", *(f"mlp.experts.{number}" for number in range(256))]
    for mlp, width in [("mlp", 18432)] if dense else [(expert, 2048) for expert in experts]:
        linears[f"{mlp}.gate_proj"] = linears[f"{mlp}.up_proj"] = (width, 7168)
        linears[f"{mlp}.down_proj"] = (7168, width)
    tensors = {
        "input_layernorm.weight": ("BF16", (7168,)),
        "post_attention_layernorm.weight": ("BF16", (7168,)),
        "self_attn.q_a_layernorm.weight": ("BF16", (1536,)),
        "self_attn.kv_a_layernorm.weight": ("BF16", (512,)),
    }
    if not dense:
        tensors["mlp.gate.weight"] = ("BF16", (256, 7168))
        tensors["mlp.gate.e_score_correction_bias"] = ("F32", (256,))
    for name, shape in linears.items():
        tensors[f"{name}.weight"] = ("F8_E4M3", shape)
        tensors[f"{name}.weight_scale_inv"] = ("F32", [math.ceil(n / 128) for n in shape])
    return tensors


def write_deepseek(folder, layers=62):
    """Hugging Face files of about 4 GB each."""
    tensors = [("model.embed_tokens.weight", ("BF16", (129280, 7168)))]
    for number in range(layers):
        layer = _deepseek_layer(dense=number < 3)
        tensors += [(f"model.layers.{number}.{name}", entry) for name, entry in layer.items()]
    tensors += [("model.norm.weight", ("BF16", (7168,))), ("lm_head.weight", tensors[0][1])]
    starts, weight_map = range(0, len(tensors), 565), {}
    for number, start in enumerate(starts, 1):
        name, some = f"model-{number:05}-of-{len(starts):06}.safetensors", tensors[start:][:565]
        write_safetensors(folder / name, dict(some), sparse=True)
        weight_map |= dict.fromkeys(dict(some), name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(_DEEPSEEK | {"num_hidden_layers": layers}))
    return folder


def _plan(source, *options):
    run = measure(["taskset", "-c", 0, *RESHARD, "plan", source, *options, "--json"])
    return run, json.loads(run.stdout)


def main():
    with scratch() as folder:
        llama, degrees = write_llama_405b(folder / "llama", 1024), ("--tp", 8, "--pp", 16)
        deepseek = write_deepseek(folder / "deepseek")
        cases = {
            "Llama 405B with Adam, FSDP 1,024 to TP 8 x PP 16": (llama, *degrees),
            "the same from 102 ranks": (write_llama_405b(folder / "few", 102), *degrees),
            "the same from a DCP of 1,024": (write_llama_405b_dcp(folder / "dcp", 1024), *degrees),
            "DeepSeek-V3 to EP 64": (deepseek, "--ep", 64),
            "DeepSeek-V3 to TP 8": (deepseek, "--tp", 8),
            "the same with a tenth of its tensors": (
                write_deepseek(folder / "tenth", 9),
                "--tp",
                8,
            ),
        }
        rows = []
        for case, arguments in cases.items():
            run, plan = _plan(*arguments)
            figures = [f"{plan['tensors']:,}", f"{plan['bytes_to_write'] / GIB:,.0f} GiB"]
            rows.append([case, *figures, f"{run.seconds:.1f} s", f"{run.peak / MIB:,.0f} MiB"])
        print_table("Planning on one core", ["case", "tensors", "target", "time", "peak"], rows)
        rows = []
        for nodes in (16, 64):
            cluster = ("--nodes", nodes, "--bandwidth", "25Gbit/s", "--memory", "1GiB")
            _, plan = _plan(llama, "s3://bucket/target", *degrees, *cluster)
            estimate, requests = plan["estimate"], plan["read_requests"] + plan["write_requests"]
            rows.append(
                [nodes, f"{estimate['seconds']} s", f"{requests:,}", estimate["bottleneck"]]
            )
        title = "Estimate, not measured: that Llama to S3 at 25 Gbit/s a node"
        print_table(title, ["nodes", "time", "requests", "bottleneck"], rows)


if __name__ == "__main__":
    main()
