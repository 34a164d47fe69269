"""What `inspect` opens with, and how it folds."""

import json
import re
from itertools import product

import ml_dtypes
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import ray_reshard
from ray_reshard.core.folding import folded
from tests.support.command import run
from tests.support.llama import save_llama
from tests.support.tensors import save_file


def test_it_opens_with_the_model_and_folds_its_layers(tmp_path):
    tensors = save_llama(tmp_path, layers=12)
    shown = run("inspect", tmp_path).stdout
    count = sum(array.size for array in tensors.values())
    opening = [re.split(r"  +", line)[1] for line in shown.splitlines()[:4]]
    assert opening == ["llama", f"{count:,}", "none", "safetensors, whole tensors"]
    assert shown.count("down_proj") == 1
    assert "model.layers.{0-11}.mlp.down_proj.weight" in shown
    unfolded = run("inspect", tmp_path, "--all").stdout
    assert all(name in unfolded for name in tensors)


def test_scales_and_moments_are_no_parameters(tmp_path):
    weight, norm = np.zeros((4, 6), ml_dtypes.float8_e4m3fn), np.ones(6, np.float32)
    tensors = {"a.weight": weight, "a.weight_scale_inv": norm[:1], "n.weight": norm}
    save_file(tmp_path / "model.safetensors", tensors | {"n.weight.exp_avg": norm})
    config = {"quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = ray_reshard.inspect(tmp_path)
    assert (found.parameters, found.quantization) == (30, "fp8, float8_e4m3fn")


def unfold(name):
    def choices(part):
        if not part.startswith("{"):
            return [part]
        runs = [list(map(int, run.split("-"))) for run in part[1:-1].split(",")]
        return [str(number) for run in runs for number in range(run[0], run[-1] + 1)]

    return map(".".join, product(*map(choices, name.split("."))))


@given(st.dictionaries(st.tuples(st.integers(0, 4), st.integers(0, 4)), st.booleans()))
def test_folded_names_stand_for_exactly_the_tensors(kinds):
    kinds = {f"layers.{layer}.experts.{expert}.w1": kind for (layer, expert), kind in kinds.items()}
    listed = [(name, kind) for line, kind in folded(kinds) for name in unfold(line)]
    assert sorted(listed) == sorted(kinds.items())
