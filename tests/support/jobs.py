"""Job files, and the runs of training that they read."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import yaml

from benchmarks.models import llama_config, llama_shapes
from tests.support.tensors import random_bits, save_file

ROOT = Path(__file__).resolve().parents[2]


def write_job(folder, **keys):
    """Without keys, `runs/step_{step}` goes to `out/{step}`."""
    file = folder / "job.yaml"
    defaults = {"source": "runs/step_{step}", "targets": [{"path": "out/{step}"}]}
    file.write_text(yaml.safe_dump(defaults | keys))
    return file


def weights_at(step):
    return {"w": random_bits((8, 6), seed=step)}


def save_steps(folder, *steps):
    for step in steps:
        save_file(folder / f"runs/step_{step}/model.safetensors", weights_at(int(step)))


def save_trained_llama(folder, seed=0):
    """Finite float32 weights, as a trainer keeps them. Returns them rounded to bfloat16."""
    config = llama_config(2, width=32, ffn=48, heads=8, kv_heads=4, vocabulary=256)
    random = np.random.default_rng(seed)
    shapes = llama_shapes(config)
    tensors = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "float32"}))
    return {name: array.astype(ml_dtypes.bfloat16) for name, array in tensors.items()}


def statuses(report):
    return [(outcome.step, outcome.status) for outcome in report.outcomes]


def log_lines(text):
    return [json.loads(line) for line in text.splitlines()]
