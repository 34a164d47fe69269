"""Models to merge, and what mergekit makes of them.

`make golden` runs this module with mergekit, to write tests/golden/mergekit.safetensors.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from tests.support.models import Bench
from tests.support.quantised import floats
from tests.support.tensors import load_file, save_file

RECORDED = Path(__file__).parents[1] / "golden/mergekit.safetensors"
TINY = {"hidden": 16, "heads": 2, "kv_heads": 1, "head": 8, "ffn": 24, "vocab": 10, "layers": 1}
# DARE keeps everything here, since mergekit's mask is torch's.
CASES = [
    {"method": "linear", "weights": [1, 2, 0.5]},
    {"method": "task-arithmetic", "weights": [0.7, -0.4, 1.5]},
    {"method": "ties", "weights": [1, 1, 1], "density": 0.2},
    {"method": "ties", "weights": [0.3, 0.9, 2], "density": 0.63},
    {"method": "dare", "weights": [0.5, 0.6, -1], "density": 1},
    {"method": "dare-ties", "weights": [0.5, 0.6, -1], "density": 1},
    {"method": "slerp", "weights": [0.7, 0.3]},
]


def tuned(count, dtype=np.float32, **sizes):
    """Return a Llama, so many that were tuned from it, and their config."""
    base, config = floats(0, dtype, **sizes)
    noises = (floats(seed + 1, np.float32, **sizes)[0] for seed in range(count))
    models = [{n: (base[n] + noise[n] / 4).astype(dtype) for n in base} for noise in noises]
    return base, models, config


def peer_models():
    """Among the tensors are a frozen one, one that barely moves, and one that is all zeros."""
    base, models, config = tuned(3, **TINY)
    slow, zero = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "down"))
    for model in models:
        model["model.norm.weight"] = base["model.norm.weight"]
        model[slow] = base[slow] + (model[slow] - base[slow]) / 100
    models[0][zero] = np.zeros_like(base[zero])
    return base, models, config | {"architectures": ["LlamaForCausalLM"]}


def has_base(method):
    return method not in ("linear", "slerp")


def recipe(sources, base, dtype, method, weights, density=None):
    """Return mergekit's settings for one of our merges, as text."""
    names = {"dare": "dare_linear"}
    stated = {"merge_method": names.get(method, method.replace("-", "_")), "dtype": dtype}
    if method == "slerp":
        stated |= {"base_model": str(sources[0]), "parameters": {"t": weights[1] / sum(weights)}}
    elif has_base(method):
        stated["base_model"] = str(base)
    more = {} if density is None else {"density": density}
    listed = [
        {"model": str(source), "parameters": {"weight": weight} | more}
        for source, weight in zip(sources, weights, strict=False)
    ]
    return json.dumps(stated | {"models": listed})


if __name__ == "__main__":
    from benchmarks.computing_peers import mergekit_recipe

    with tempfile.TemporaryDirectory() as scratch:
        bench, (base, models, config), made = Bench(Path(scratch)), peer_models(), {}
        base, *sources = (bench.source(each, config) for each in (base, *models))
        for number, case in enumerate(CASES):
            out = Path(scratch, f"out{number}")
            mergekit_recipe(str(out), recipe(sources, base, "float32", **case))
            for file in out.glob("*.safetensors"):
                made |= {f"{number}/{name}": array for name, array in load_file(file).items()}
        save_file(RECORDED, dict(sorted(made.items())))
