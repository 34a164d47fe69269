"""Thousands of small expert matrices beside a dense model of the same size, from Megatron."""

import sys

from benchmarks.computing import weights
from benchmarks.harness import (
    GIB,
    MEMORY_BACKED,
    RATIOS,
    RESHARD,
    measure,
    print_table,
    race,
    remove,
    scratch,
)
from benchmarks.models import experts_config, llama_config, write_model

_MODELS = {
    "dense": (llama_config(16, 2048, 6400, 16, 4, 4096), "--tp"),
    "experts": (experts_config(), "--ep"),
}
_JOBS = {"to Hugging Face": [], "to fp8": ["--quantize", "fp8"]}


def main(rounds=7):
    with scratch(MEMORY_BACKED) as folder:
        out, commands, sizes = folder / "out", {}, {}
        for name, (config, degree) in _MODELS.items():
            model, source = write_model(folder / f"{name}-hf", config, weights()), folder / name
            sizes[name] = (model / "model.safetensors").stat().st_size
            measure([*RESHARD, "convert", model, source, "--to", "megatron", degree, 2])
            for job, options in _JOBS.items():
                commands[job, name] = [*RESHARD, "convert", source, out, "--to", "hf", *options]
        race(commands, before=lambda: remove(out), rounds=1)  # It compiles the loops.
        runs = race(commands, before=lambda: remove(out), rounds=rounds)
    rows = []
    for job in _JOBS:
        experts, dense = runs[job, "experts"], runs[job, "dense"]
        rows.append([job, experts, dense, *experts.against(dense)])
    title = " and ".join(f"{size / GIB:.2f} GiB {name}" for name, size in sizes.items())
    print_table(title, ["job", "experts: best, median", "dense", *RATIOS], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
