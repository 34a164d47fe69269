"""A small Llama with random bits for weights."""

import json

import ml_dtypes

from benchmarks.models import llama_config, llama_shapes
from tests.support.tensors import random_bits, save_file


def save_llama(folder, layers=2, width=32, ffn=48, heads=8, kv_heads=4, vocabulary=64):
    config = llama_config(layers, width, ffn, heads, kv_heads, vocabulary)
    shapes = enumerate(llama_shapes(config).items())
    tensors = {name: random_bits(shape, ml_dtypes.bfloat16, seed) for seed, (name, shape) in shapes}
    save_file(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


def files_of(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
