"""A training run that goes wrong."""

import numpy as np

from tests.support.quantised import floats
from tests.support.tensors import save_file

SPIKE = "model.layers.2.self_attn.q_proj.weight"


def diverging_run(folder, pattern):
    """A weight grows 30-fold at step 200. Two layers are not finite at 1000, nor any at 1500."""
    tensors, _ = floats(dtype="f4", layers=12, hidden=8, head=2, ffn=8, vocab=8)
    for step in (50, 100, 200, 1000, 1500):
        tensors = {name: array * np.float32(1.005) for name, array in tensors.items()}
        if step == 200:
            tensors[SPIKE] *= 30
        if step == 1000:
            tensors["model.layers.10.mlp.up_proj.weight"][0, 0] = np.nan
            tensors["model.layers.11.mlp.up_proj.weight"][1] = -np.inf
        if step == 1500:
            tensors = {name: array * np.float32("nan") for name, array in tensors.items()}
        save_file(folder / pattern.format(step), tensors)
