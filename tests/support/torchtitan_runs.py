"""Runs of torchtitan 0.4's own optimizers, moving average and checkpointers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers

from tests.interop.scripts import torchtitan_peer as peer
from tests.interop.test_torchtitan import FAMILIES, INSTALLED
from tests.support.megatron_runs import SCRIPTS, TOKENS


def save_config(folder):
    """Save the config of the Llama that the runs train."""
    transformers.LlamaConfig(
        vocab_size=2048,
        hidden_size=peer.WIDTH,
        intermediate_size=peer.FFN,
        num_hidden_layers=peer.LAYERS,
        num_attention_heads=peer.HEADS,
        num_key_value_heads=peer.KV_HEADS,
        head_dim=peer.HEAD,
        max_position_embeddings=131_072,
        **FAMILIES["llama"],
    ).save_pretrained(folder)
    return folder


def train(folder, jobs):
    """Return what each job reports. Its steps are in the subfolder of its name."""
    usual = {"tokens": TOKENS.tolist(), "backend": "dcp", "decays": [0.9], "muon": r"w(o|2|13)\."}
    listed = [
        usual | job | {"folder": folder / name, "result": folder / f"{name}.result"}
        for name, job in jobs.items()
    ]
    (file := Path(folder, "jobs.json")).write_text(json.dumps(listed, default=str))
    paths = (INSTALLED / "0.4", INSTALLED / "common")
    result = subprocess.run(
        [sys.executable, SCRIPTS / "torchtitan_run.py", file],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    return {name: torch.load(job["result"]) for name, job in zip(jobs, listed, strict=True)}
