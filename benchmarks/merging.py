"""Each method of `merge` on two tuned models, against mergekit.

The arguments are the model's width, its layers, the rounds, and `alone` to leave mergekit out.
"""

import sys

import numpy as np

from benchmarks.computing import PEER, weights
from benchmarks.harness import (
    MEMORY_BACKED,
    MIB,
    RESHARD,
    measure,
    print_table,
    race,
    remove,
    scratch,
)
from benchmarks.models import llama_config, write_model
from tests.support.merges import has_base, recipe

CASES = {
    "linear": {},
    "task-arithmetic": {},
    "slerp": {},
    "ties": {"density": 0.3},
    "dare": {"density": 0.3},
    "dare-ties": {"density": 0.3},
}


def tuned(seed):
    """They move far enough that SLERP takes the arc."""
    values = (weights().astype(np.uint32) << 16).view(np.float32)
    values += np.random.default_rng(seed).standard_normal(len(values), np.float32) * 0.002
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def main(width="2048", layers="2", rounds="3", peers="with peers"):
    config = llama_config(int(layers), int(width), 7 * int(width) // 2)
    with scratch(MEMORY_BACKED) as folder:
        base, out = write_model(folder / "base", config, weights()), folder / "out"
        sources = [write_model(folder / str(seed), config, tuned(seed)) for seed in (1, 2)]
        commands = {
            method: [*RESHARD, "merge", *sources, out, "--to", "hf", "--method", method]
            + ["--base", base] * has_base(method)
            + [f"--{name}={value}" for name, value in settings.items()]
            for method, settings in CASES.items()
        }
        race(commands, before=lambda: remove(out), rounds=1)  # It compiles the loops.
        rows = []
        for method, run in race(commands, before=lambda: remove(out), rounds=int(rounds)).items():
            rows.append([method, run, f"{run.processor:.2f} s", f"{run.peak / MIB:.0f} MiB"])
            if peers != "alone":
                remove(out)
                text = recipe(sources, base, "bfloat16", method, [1, 1], **CASES[method])
                peer = measure([*PEER, "mergekit-recipe", out, text])
                rows[-1] += [f"{peer.seconds:.1f} s, {peer.peak / MIB:.0f} MiB"]
                rows[-1] += [f"{peer.seconds / run.seconds:.1f}x"]
        header = ["method", "best, median", "processor", "peak memory", "mergekit", "faster by"]
        size = (base / "model.safetensors").stat().st_size / MIB
        print_table(f"Merging two models of {size:.0f} MiB", header[: len(rows[0])], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
