"""Norms that Megatron stores less 1."""

import ml_dtypes
import numpy as np
import pytest

import ray_reshard
from tests.support import megatron_files as files
from tests.support.tensors import assert_same_bits, load_whole


def model(seed, dtype=np.float32):
    random = np.random.default_rng(seed)
    shapes = {name: array.shape for name, array in files.hugging_face_model().items()}
    return {name: random.normal(0, 0.1, shape).astype(dtype) for name, shape in shapes.items()}


def plus_one(weights, dtype=np.float32):
    norms = {n: weights[n].astype(np.float32) + 1 for n in weights if n.endswith("norm.weight")}
    return {name: array.astype(dtype) for name, array in (weights | norms).items()}


@pytest.mark.parametrize("flag", ["apply_layernorm_1p", "layernorm_zero_centered_gamma"])
def test_weights_and_master_weights_move_and_moments_do_not(tmp_path, flag):
    kinds = {"": model(0), "optimizer.state.param.": model(1), "optimizer.state.exp_avg.": model(2)}
    stored = {k + n: a for k in kinds for n, a in files.stacked_model(kinds[k]).items()}
    source = files.save_distributed(tmp_path / "source", stored, {flag: True})
    ray_reshard.convert(source, tmp_path / "out", tp=2)
    moved = {kind: kinds[kind] if "exp_avg" in kind else plus_one(kinds[kind]) for kind in kinds}
    expected = {kind + name: array for kind in moved for name, array in moved[kind].items()}
    assert_same_bits(ray_reshard.load(tmp_path / "out"), expected)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_the_sum_is_rounded_once_and_a_warning_says_so(tmp_path, caplog, dtype):
    weights = model(0, ml_dtypes.bfloat16)
    stored, flags = files.stacked_model(weights), {"apply_layernorm_1p": True}
    source = files.save_distributed(tmp_path / "source", stored, flags)
    ray_reshard.convert(source, tmp_path / "out", to="hf", dtype=np.dtype(dtype).name)
    assert_same_bits(load_whole(tmp_path / "out"), plus_one(weights, dtype))
    assert "--dtype float32 avoids that" in caplog.text
