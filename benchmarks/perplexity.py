"""A real model's perplexity with its weights in each scheme, by us and by llmcompressor.

The arguments are the schemes to measure, by default all, and `alone` to leave llmcompressor out.
Its widest search takes about ten minutes.
"""

import sys
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import ray_reshard
from benchmarks.computing_peers import llmcompressor, preset
from benchmarks.harness import print_table, remove, scratch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "tokenizer*.json", "special_tokens_map.json", "model.safetensors"]
WINDOWS, WINDOW = 32, 512
PLAIN, CLIPPING, SEARCH = "memoryless_minmax", "memoryless_mse", "nvfp4_expanded_mse"
# llmcompressor's scheme for each of ours, and the observers that need no data.
PRESETS = {
    "fp8": ("FP8_BLOCK", [PLAIN]),
    "fp8-channel": ("FP8_DYNAMIC", [PLAIN]),
    "int8": ("W8A8", [PLAIN]),
    "int4": ("W4A16", [PLAIN, CLIPPING]),
    "mxfp4": ("MXFP4A16", [PLAIN, CLIPPING]),
    "nvfp4": ("NVFP4A16", [PLAIN, CLIPPING, SEARCH]),
}


def sample_of_text(folder):
    """Return windows of tokens from all over Python's manual."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[0]
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    return windows[:: len(windows) // WINDOWS][:WINDOWS]


def main(*arguments):
    original = snapshot_download(MODEL, allow_patterns=FILES)
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    windows = sample_of_text(original)

    @torch.no_grad()
    def perplexity(folder=None):
        if folder:
            for name, array in ray_reshard.load(folder, dequantize=True, dtype="fp32").items():
                model.get_parameter(name).copy_(torch.from_numpy(array))
            remove(folder)
        losses = [model(tokens[None], labels=tokens[None]).loss for tokens in windows]
        return f"{torch.stack(losses).mean().exp():.2f}"

    title = f"Perplexity of {MODEL} on {windows.numel():,} tokens, {perplexity()} as published"
    rows = []
    with scratch() as folder:
        (bare := folder / "config.json").write_text("{}")
        for scheme in [name for name in arguments if name != "alone"] or PRESETS:
            # No server could load these sizes in fp8, so that is rounded as bare tensors.
            options = {"config": bare} if scheme == "fp8" else {"to": "hf"}
            report = ray_reshard.convert(original, folder / "ours", quantize=scheme, **options)
            worst = f"{max(report.relative_errors.values()):.1%}"
            ours, (name, observers), theirs = perplexity(folder / "ours"), PRESETS[scheme], []
            # As ours: rows of 576 are no groups of 128.
            settings = {"group_size": 64} if scheme == "int4" else {}
            for observer in () if "alone" in arguments else observers:
                llmcompressor(
                    folder / "theirs", original, preset(name, observer=observer, **settings)
                )
                theirs.append(f"{perplexity(folder / 'theirs')} with `{observer}`")
            rows.append([f"`{scheme}`", worst, ours, "; ".join(theirs)])
    print_table(title, ["scheme", "worst relative error", "ray-reshard", "llmcompressor"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
