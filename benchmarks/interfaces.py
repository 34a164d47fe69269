"""Each feature through the command, Python and a job file, on a small and a large model.

The large one has sizes that nothing was tuned to. The argument is the number of rounds.
"""

import sys

import yaml

import ray_reshard
from benchmarks.computing import weights, write_adapter
from benchmarks.harness import GIB, MEMORY_BACKED, RESHARD, print_table, race, remove, scratch
from benchmarks.models import llama_config, write_model

_MODELS = [llama_config(2, 256, 256, 4, 2, 300), llama_config(11, 1536, 8960, 12, 2, 50_257)]


def _features(folder, config):
    """Return the call of each feature: its function, its paths and its options."""
    base, ranks, fp8, lora, out = (str(folder / n) for n in ("base", "ranks", "fp8", "lora", "out"))
    write_model(folder / "base", config, weights())
    write_adapter(folder / "lora", folder / "base", weights())
    ray_reshard.convert(base, ranks, to="dcp", fsdp=3)
    ray_reshard.convert(base, fp8, to="hf", quantize="fp8")
    return {
        "publish a DCP": ("convert", [ranks, out], {"to": "hf"}),
        "DCP to TP 2": ("convert", [ranks, out], {"tp": 2}),
        "to Megatron": ("convert", [base, out], {"to": "megatron", "tp": 2}),
        "to vLLM": ("convert", [base, out], {"to": "vllm", "tp": 2}),
        "cast": ("convert", [ranks, out], {"to": "hf", "dtype": "fp16"}),
        "quantise to int4": ("convert", [ranks, out], {"to": "hf", "quantize": "int4"}),
        "dequantise fp8": ("convert", [fp8, out], {"to": "hf", "dequantize": True}),
        "merge an adapter": ("convert", [base, out], {"to": "hf", "adapter": lora}),
        "`diff`": ("diff", [base, ranks], {}),
        "`verify`": ("verify", [ranks], {}),
        "`plan`": ("plan", [ranks], {"tp": 2}),
        "`inspect`": ("inspect", [ranks], {}),
    }


def _commands(function, paths, options, job):
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]
    call = f"import ray_reshard; ray_reshard.{function}(*{paths!r}, **{options!r})"
    commands = {
        "command": [*RESHARD, function, *paths, *flags],
        "Python": [sys.executable, "-c", call],
    }
    if function == "convert":
        job.write_text(
            yaml.safe_dump({"source": paths[0], "targets": [{"path": paths[1]}]} | options)
        )
        commands["job"] = [*RESHARD, "run", job]
    return commands


def main(rounds=3):
    for config in _MODELS:
        with scratch(MEMORY_BACKED) as folder:
            rows = []
            for name, call in _features(folder, config).items():
                commands = _commands(*call, folder / "job.yaml")
                runs = race(commands, before=lambda: remove(folder / "out"), rounds=rounds)
                times = [*map(str, runs.values()), ""][:3]
                rows.append([name, *times, f"{runs['command'].user:.2f} s"])
            size = (folder / "base/model.safetensors").stat().st_size / GIB
        header = ["feature", "command: best, median", "Python", "job", "the command's user time"]
        print_table(f"Interfaces, on {size:.3f} GiB", header, rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
