"""Random routes to --to hf, whose result must be that of the direct one.

`python -m tests.support.routes COUNT [FIRST]` tries that many seeds.
"""

import json
import logging
import random
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np

import ray_reshard
from ray_reshard.options import SCHEMES
from tests.golden import notation
from tests.support.tensors import assert_same_bits, load_whole, save_file

FORMATS = [
    *({"tp": 2}, {"tp": 2, "fuse": True}, {"pp": 2}, {"ep": 2}, {"tp": 2, "pp": 2, "fsdp": 2}),
    *({"to": "safetensors", "fuse": fuse} for fuse in (True, False)),
    *({"to": "dcp", "fsdp": 3}, {"to": "dcp", "names": "state_dict"}, {"to": "dcp", "tp": 2}),
    *({"to": "megatron"}, {"to": "megatron", "tp": 2, "pp": 2}),
    *({"to": "vllm"}, {"to": "vllm-0.35", "tp": 2}, {"to": "vllm-0.32", "pp": 2}),
    *({"to": "torchtitan"}, {"to": "torchtitan-0.2", "fsdp": 2}),
    *({"to": to} for to in ("deepspeed", "torch", "hf", "orbax")),
    *({"to": to, "tp": 2} for to in ("paddle", "mindspore")),
]


def save_model(folder, case, seed):
    """The values are 64ths, which every dtype holds, also once Megatron has added 1 to a norm."""
    draw, config = np.random.default_rng(seed), notation.golden(case)["config"]
    dtype = ml_dtypes.bfloat16 if seed % 2 else np.float32
    tensors = {}
    for name, array in notation.weights(case).items():
        # Only a value that a 16-bit float does not hold shows whether a cast has spared it.
        steps = 64 if "norm" in name or dtype is not np.float32 else 1 << 20
        tensors[name] = (draw.integers(-steps, steps, array.shape) / steps).astype(dtype)
    save_file(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config | {"dtype": np.dtype(dtype).name}))
    return tensors, config


def save_adapter(folder, source, draw):
    """Adapt two matrices of the layers, under the names that peft would see."""
    live = ray_reshard.load(source, names="state_dict")
    names = [n for n, a in live.items() if a.ndim == 2 and n.endswith("proj.weight")]
    factors = {}
    for name in draw.sample(names, min(2, len(names))):
        module, (rows, columns) = "base_model.model." + name[:-7], live[name].shape
        factors[f"{module}.lora_A.weight"] = np.full((2, columns), 0.25, np.float32)
        factors[f"{module}.lora_B.weight"] = np.arange(2 * rows, dtype="f4").reshape(rows, 2) / 64
    save_file(folder / "adapter_model.safetensors", factors)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 4}')
    return folder


def options_for(source, config, folder, draw):
    options = {}
    if draw.random() < 0.4:
        options["dtype"] = draw.choice(["bf16", "fp16", "fp32"])
    if draw.random() < 0.4:
        options["quantize"] = draw.choice(SCHEMES)
    if "text_config" in config and draw.random() < 0.4:
        options["part"] = "text"
    elif draw.random() < 0.3:
        options["adapter"] = save_adapter(folder / "adapter", source, draw)
    return options


def tensors_in(folder):
    """transformers loads SigLIP with or without an inner module, and a live model has none."""
    tensors = load_whole(folder).items()
    return {name.replace("tower.vision_model.", "tower."): array for name, array in tensors}


def try_route(seed, folder):
    """Return the route's result, or None if a step was refused. Anything else is a fault."""
    draw = random.Random(seed)
    case = draw.choice(notation.cases())
    source = folder / "source"
    _, config = save_model(source, case, seed)
    try:
        if draw.random() < 0.2:  # The source is a quantised model.
            ray_reshard.convert(source, folder / "rounded", to="hf", quantize=draw.choice(SCHEMES))
            source = folder / "rounded"
            options = draw.choice([{}, {"dequantize": True}, {"quantize": "fp8-channel"}])
            options |= {"part": "text"} if "text_config" in config and draw.random() < 0.5 else {}
        else:
            options = options_for(source, config, folder, draw)
        steps = [*(dict(draw.choice(FORMATS)) for _ in range(draw.randint(1, 2))), {"to": "hf"}]
        draw.choice([*steps, steps[-1]]).update(options)
        if seed % 2 or any(step.keys() & {"dtype", "dequantize"} for step in steps[:-1]):
            # DeepSpeed's universal format holds only float32, and so widens what it is given.
            steps = [s | {"to": "torch"} if s.get("to") == "deepspeed" else s for s in steps]
        ray_reshard.convert(source, folder / "direct", to="hf", **options)
        for number, step in enumerate(steps):
            ray_reshard.convert(source, source := folder / str(number), **step)
    except ray_reshard.ReshardError:
        return None
    except Exception as error:
        error.add_note(f"Seed {seed}: {case} by {locals().get('steps')}")
        raise
    try:
        assert_same_bits(*map(tensors_in, (source, folder / "direct")))
    except AssertionError as error:
        raise AssertionError(f"Seed {seed}: {case} by {steps}: {error}") from None
    return source


def main(count, first=0):
    logging.disable(logging.WARNING)
    outcomes = Counter()
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcomes["equal" if try_route(seed, Path(folder)) else "refused"] += 1
            except Exception:
                outcomes["wrong"] += 1
                print(traceback.format_exc(-2), flush=True)
    print(dict(outcomes))
    return bool(outcomes["wrong"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
