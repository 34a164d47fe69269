"""The layout file for MaxText, against the arithmetic of MaxText's own converter, in numpy."""

import ml_dtypes
import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import ReshardError
from ray_reshard.frameworks.orbax import write
from tests.support.maxtext import HEAD, LAYOUT, WIDTH, both_forms, saved, times
from tests.support.tensors import assert_same_bits, load_whole, save_file


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_one_file_serves_both_directions(dtype, tmp_path):
    model, tree = both_forms(dtype)
    base = saved(tmp_path / "base", model)
    ray_reshard.convert(base, tmp_path / "start", to="orbax", layout=LAYOUT)
    assert_same_bits(ray_reshard.load(tmp_path / "start"), tree)

    moments = {f"opt_state.0.mu.{name.removeprefix('params.')}": tree[name] for name in tree}
    state = save_file(tmp_path / "state.safetensors", tree | moments | {"step": np.array(5)})
    ray_reshard.convert(state, step := tmp_path / "checkpoints/5/items", to="orbax")
    ray_reshard.convert(step, tmp_path / "back", to="hf", source_layout=LAYOUT, config=base)
    for name in (name for name in model if "q_proj" in name):
        model[name] = times(times(model[name], 1 / np.sqrt(HEAD)), np.sqrt(HEAD))
    assert_same_bits(load_whole(tmp_path / "back"), model)


@pytest.mark.parametrize(
    ("name", "array", "named"),
    [
        ("self_attn.q_proj.bias", np.ones(4, np.float32), r"q_proj\.bias"),
        ("self_attn.q_proj.weight", np.ones((HEAD, 2 * WIDTH), np.float32), "cannot be reshaped"),
        ("self_attn.q_proj.weight", np.ones((HEAD, WIDTH), np.int32), "cannot be scaled"),
        ("self_attn.q_proj.weight.exp_avg", np.ones((HEAD, WIDTH), np.float32), "optimizer"),
    ],
)
def test_what_maxtext_has_no_place_for_is_refused(name, array, named, tmp_path):
    source = save_file(tmp_path / "a.safetensors", {f"model.layers.0.{name}": array})
    with pytest.raises(ReshardError, match=named):
        ray_reshard.convert(source, tmp_path / "out", to="orbax", layout=LAYOUT)


def test_a_layout_of_several_ranks_does_not_describe_orbax(tmp_path):
    source = save_file(tmp_path / "a.safetensors", {"w": np.ones(4)})
    ray_reshard.convert(source, tmp_path / "tree", to="orbax")
    (layout := tmp_path / "layout.yaml").write_text("{mesh: {tp: 2}, rules: [{match: w}]}")
    with pytest.raises(ReshardError, match="the size 1"):
        ray_reshard.inspect(tmp_path / "tree", source_layout=layout)


def test_the_chunks_of_transposed_layers_do_not_each_read_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "CHUNK_BYTES", 1 << 20)
    model, tree = both_forms(np.float32)
    options = {"to": "orbax", "layout": LAYOUT}
    ray_reshard.convert(base := saved(tmp_path / "base", model), tmp_path / "start", **options)
    assert_same_bits(ray_reshard.load(tmp_path / "start"), tree)
    plan = ray_reshard.plan(base, **options)
    assert plan.bytes_to_read < 2 * sum(array.nbytes for array in model.values())
