"""Runs in MindSpore's own environment: `python mindspore_peer.py JOBS.json`.

Each job has MindSpore convert `src` from one strategy to another (or to whole tensors), and
leaves every rank of the result, as its loader reads it, in `out/rank_N.npz`.
"""

import json
import sys
from pathlib import Path

import mindspore as ms
import numpy as np


def as_arrays(path):
    arrays = {}
    for name, parameter in ms.load_checkpoint(str(path)).items():
        if parameter.dtype == ms.bfloat16:
            widened = parameter.astype(ms.float32).asnumpy()
            arrays[f"bf16:{name}"] = (widened.view(np.uint32) >> 16).astype(np.uint16)
        else:
            arrays[name] = parameter.asnumpy()
    return arrays


for job in json.loads(Path(sys.argv[1]).read_text()):
    out, loaded = Path(job["out"]), Path(job["src"])
    out.mkdir()
    if job["strategy"]:
        ms.transform_checkpoints(job["src"], job["out"], "net", job["strategy"], job["target"])
        loaded = out
    for path in loaded.glob("rank_*/*.ckpt"):
        np.savez(out / f"{path.parent.name}.npz", **as_arrays(path))
