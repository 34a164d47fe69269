"""Quantising, dequantising, merging and averaging, beside a plain conversion and the usual tools.

The arguments are the model's size in GiB, the rounds, and `alone` to leave the peers out, or
`quick` to leave out only the slow search for the scales of NVFP4.
"""

import json
import shutil
import sys

import numpy as np

from benchmarks.harness import (
    MEMORY_BACKED,
    MIB,
    RESHARD,
    ROOT,
    make_room,
    measure,
    print_table,
    race,
    remove,
    scratch,
)
from benchmarks.models import llama_shapes, write_llama, write_safetensors
from ray_reshard.options import SCHEMES

PEER = [ROOT / ".venv-quant/bin/python", "-m", "benchmarks.computing_peers"]
RANK = 32
# llmcompressor's search takes hours on the whole model, so both get this much.
SEARCHED = {"w.weight": ("BF16", (14336, 4096))}


def weights():
    """Random bits would hold subnormal numbers, which no trained model is slowed by."""
    values = np.random.default_rng(0).standard_normal(8 * MIB + 7, np.float32) * 0.02
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def write_adapter(folder, base, noise, *, dora=False):
    tensors = {}
    for name, shape in llama_shapes(json.loads((base / "config.json").read_text())).items():
        if "_proj" in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = ("BF16", (RANK, shape[1]))
            tensors[f"{module}.lora_B.weight"] = ("BF16", (shape[0], RANK))
            if dora:
                tensors[f"{module}.lora_magnitude_vector"] = ("BF16", shape[:1])
    write_safetensors(folder / "adapter_model.safetensors", tensors, noise=noise)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 64, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"use_dora": dora}))


def searching(folder):
    """Return our run of the search, and the peer's."""
    out, small = folder / "out", folder / "small"
    write_safetensors(small / "model.safetensors", SEARCHED, noise=weights())
    (small / "config.json").write_text("{}")
    search = "to nvfp4, 112 MiB"
    command = [*RESHARD, "convert", small, out, "--quantize", "nvfp4"]
    runs = race({search: command}, before=lambda: remove(out), rounds=3)
    return runs, {search: ("llmcompressor-search", small)}


def against_peers(folder, runs, peers, gib):
    out, rows = folder / "out", []
    for case, (peer, *inputs) in peers.items():
        make_room(out, 2 * gib)
        theirs = measure([*PEER, peer, out, *inputs])
        slower = f"{theirs.seconds / runs[case].seconds:.1f}x"
        rows.append([case, peer, f"{theirs.seconds:.1f} s", f"{theirs.peak / MIB:.0f} MiB", slower])
    print_table("Their peers", ["job", "peer", "time", "peak memory", "we are faster by"], rows)


def main(gib="4", rounds="5", peers="with peers"):
    with scratch(MEMORY_BACKED) as folder:
        base, other, int4, lora, out = (
            folder / n for n in ("base", "other", "int4", "lora", "out")
        )
        write_llama(base, float(gib), noise=weights())
        shutil.copytree(base, other)
        write_adapter(lora, base, weights())
        measure([*RESHARD, "convert", base, int4, "--quantize", "int4"])
        cases = {
            "plain": ["convert", base, out],
            **{f"to {name}": ["convert", base, out, "--quantize", name] for name in SCHEMES},
            "int4 to bf16": ["convert", int4, out, "--dequantize"],
            "mean of two": ["average", base, other, out],
            f"LoRA of rank {RANK}": ["convert", base, out, "--adapter", lora],
        }
        commands = {case: [*RESHARD, *ours, "--to", "hf"] for case, ours in cases.items()}
        race(commands, before=lambda: remove(out), rounds=1)  # It compiles the loops.
        runs = race(commands, before=lambda: make_room(out, 1.2 * float(gib)), rounds=int(rounds))
        plain = runs["plain"]
        rows = [
            [case, run, f"{run.user:.2f} s", f"{run.peak / MIB:.0f} MiB", *run.against(plain)[:2]]
            for case, run in runs.items()
        ]
        for row, run in zip(rows, runs.values(), strict=True):
            row.append(f"{run.user / plain.user:.2f}x")
        header = ["job", "best, median", "user time", "peak memory", "best against plain", "median"]
        print_table(f"Computing on {gib} GiB", [*header, "user time"], rows)
        if peers != "alone":
            usual = {
                "to fp8": ("llmcompressor", base),
                "int4 to bf16": ("compressed-tensors", int4),
                "mean of two": ("mergekit", base, other),
                f"LoRA of rank {RANK}": ("peft", base, lora),
            }
            ours, theirs = ({}, {}) if peers == "quick" else searching(folder)
            against_peers(folder, runs | ours, usual | theirs, float(gib))


if __name__ == "__main__":
    main(*sys.argv[1:])
