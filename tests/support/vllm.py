"""Running real releases of vLLM, and opening the files of its sharded_state."""

import json
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path

import numpy as np

from tests.support.tensors import load_file

ROOT = Path(__file__).parents[2]
ENVIRONMENT = ROOT / ".venv-vllm"
RELEASES = ("0.20", "0.32", "0.35", "0.36")
# Releases give these the same keys and shapes, and other rows.
ALIKE_IN_KEYS = ("phi3", "glm")
_SETTINGS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_KIMI_K3_GEMM_AR": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


def job(model, saved, load_format="auto", *, tp=1, pp=1, ep=1):
    places = {"model": str(model), "saved": str(saved)}
    return places | {"format": load_format, "tp": tp, "pp": pp, "ep": ep}


def run(release, jobs, scratch, script="vllm_peer.py"):
    installed = ENVIRONMENT / "releases" / release
    assert installed.is_dir(), "Run make .venv-vllm/.ready."
    (scratch / "jobs.json").write_text(json.dumps(jobs))
    peer = ROOT / "tests/interop/scripts" / script
    command = [ENVIRONMENT / "bin/python", "-Wignore", peer, scratch / "jobs.json"]
    path = os.pathsep.join(map(str, [installed, ROOT]))  # vLLM finds our entry point.
    places = {"PYTHONPATH": path, "VLLM_CACHE_ROOT": str(scratch / "cache")}
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | _SETTINGS | places
    )
    assert done.returncode == 0, done.stderr[-6000:]


def failure(saved):
    return "".join(file.read_text() for file in Path(saved).glob("failure.txt"))


def ranks_in(folder):
    """Return the tensors of each rank, stage after stage."""
    ranks = defaultdict(dict)
    for file in Path(folder).glob("model-*-part-*.safetensors"):
        ranks[*map(int, re.findall(r"\d+", file.name)[:-1])].update(load_file(file))
    return [ranks[place] for place in sorted(ranks)]


def results_in(folder):
    """Return what each rank of a job has reported."""
    assert not failure(folder), failure(folder)
    ranks = [json.loads(file.read_text()) for file in sorted(Path(folder).glob("rank-*.json"))]
    assert ranks, folder
    return ranks


def decay(logarithms):
    return -np.exp(logarithms.astype(np.float64)).astype(np.float32)


def comparable(held, weights):
    """Return a rank's tensors without what depends on vLLM's kernels and on torch's rounding.

    Those pad attention sinks and choose the width of integers. torch's exponential, of which
    Mamba's A is made, may be off in its last bit.
    """
    held = dict(held)
    for key, array in held.items():
        if key.endswith(".attn_sink"):
            held[key] = array[array != -np.inf]
        elif key.endswith(".tid2eid"):
            held[key] = array.astype(np.int64)
        elif key.endswith(".A"):
            ending = key.removeprefix("model") + "_log"
            (exact,) = (decay(weights[name]) for name in weights if name.endswith(ending))
            held[key] = exact[abs(array[:, None] - exact).argmin(1)]
            np.testing.assert_array_max_ulp(array, held[key], 1)
    return held


def file_name(rank, stage=None, part=0):
    place = f"rank-{rank}" if stage is None else f"pp-{stage}-tp-{rank}"
    return f"model-{place}-part-{part}.safetensors"
