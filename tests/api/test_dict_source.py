"""A dict of arrays as a source. tests/interop has the same for torch's tensors."""

import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import ray_reshard
from ray_reshard import ReshardError, pipeline
from ray_reshard.containers.in_memory import read_state
from tests.support.models import Bench, llama
from tests.support.places import ready_for
from tests.support.tensors import assert_same_bits, load_whole, random_bits

EMBEDDING, UP = "model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def model(tmp_path, **sizes):
    tensors, config = llama(layers=1, hidden=128, ffn=256, head=64, heads=2, **sizes)
    (tmp_path / "config.json").write_text(json.dumps(config))
    draw = np.random.default_rng(0)
    return {n: draw.standard_normal(a.shape, np.float32) for n, a in tensors.items()}, config


@given(data=st.data(), shape=array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
def test_any_range_of_any_view_has_the_bytes_of_its_copy(data, shape):
    dtype = data.draw(st.sampled_from([np.uint8, ml_dtypes.bfloat16, np.complex64, ">i4"]))
    base = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
    view = np.asarray(base[data.draw(basic_indices(shape, allow_newaxis=True))])
    view = view.transpose(data.draw(st.permutations(range(view.ndim))))
    view = np.broadcast_to(view, (2, *view.shape)) if data.draw(st.booleans()) else view
    expected = view.astype(np.int32 if dtype == ">i4" else dtype)
    assert_same_bits(ray_reshard.load({"w": view}), {"w": expected})
    start, stop = sorted(data.draw(st.integers(0, view.nbytes)) for _ in range(2))
    found = bytearray(stop - start)
    read_state({"w": view}).sources[0].open().read_into(start, memoryview(found))
    assert found == expected.tobytes()[start:stop]


@pytest.mark.parametrize("options", [{"to": "hf"}, {"tp": 2}, {"to": "megatron", "tp": 2}], ids=str)
def test_it_converts_as_its_file_does(tmp_path, bench, options):
    state, config = model(tmp_path)
    file = bench.source(state, config)
    ours = bench.convert(state, config=tmp_path / "config.json", **options)
    assert ray_reshard.diff(ours, bench.convert(file, **options)).equal
    assert ray_reshard.diff(state, file).equal


def test_diff_compares_two_dicts_and_runs_in_threads(caplog):
    first, second = {"a": np.arange(4.0), "b": np.ones(2)}, {"a": np.array([0, 1, 2, 5.0])}
    found = ray_reshard.diff(first, second, ray="local").differences
    assert [(each.tensor, each.kind, each.first_index) for each in found] == [
        ("a", "values", (3,)),
        ("b", "only_in_a", None),
    ]
    assert "in place of Ray" in caplog.text


def test_a_target_is_done_only_while_the_values_are_the_same(tmp_path):
    state = {"w": np.zeros((4, 4), np.float32)}
    assert not ray_reshard.convert(state, tmp_path / "out").already_done
    assert ray_reshard.convert(state, tmp_path / "out").already_done
    state["w"][3, 3] = 1
    with pytest.raises(ReshardError, match="--overwrite"):
        ray_reshard.convert(state, tmp_path / "out")
    ray_reshard.convert(state, tmp_path / "out", overwrite=True)
    assert_same_bits(load_whole(tmp_path / "out"), state)


def test_several_dicts_stand_for_their_mean():
    mean = ray_reshard.load([{"w": np.full((2, 2), value, np.float32)} for value in (1, 2)])
    assert mean["w"].tolist() == [[1.5, 1.5], [1.5, 1.5]]


def test_nested_state_keeps_its_names_and_values(bench):
    state = {"model": {"w": np.ones(3)}, "moments": [np.float32(2)], "step": 7, "what": object()}
    expected = {"model.w": np.ones(3), "moments.0": np.array(2, np.float32)}
    assert_same_bits(ray_reshard.load(state), expected)
    assert ray_reshard.inspect(bench.convert(state, to="torch")).values == {"step": 7}


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_one_layout_serves_new_values_with_new_scales(tmp_path, bench, monkeypatch, scheme):
    state, config = model(tmp_path)
    options = {"to": "hf", "quantize": scheme}
    with ray_reshard.open(state, config=tmp_path / "config.json", **options) as opened:
        for factor in (1, 3, 5):
            state[UP] *= factor
            state[EMBEDDING] = state[EMBEDDING].T.copy().T + 1
            expected = bench.whole(bench.source(state, config), **options)
            with monkeypatch.context() as patch:
                patch.setattr(pipeline, "read_inputs", None)
                assert_same_bits(dict(opened.stream()), expected)
                state[UP] *= 2
                doubled = opened.get_tensor(
                    f"{UP}_scale_inv" if scheme == "fp8" else f"{UP}_global_scale"
                )
            (name,) = (n for n in expected if n in (f"{UP}_scale_inv", f"{UP}_global_scale"))
            assert np.array_equal(doubled, expected[name] * (2 if scheme == "fp8" else 0.5))


def test_a_tied_head_is_left_out_for_as_long_as_it_is_tied(tmp_path):
    state, _ = model(tmp_path, tied=True)
    expected = dict(state)
    state["lm_head.weight"] = state[EMBEDDING][...]
    options = {"to": "hf", "config": tmp_path / "config.json"}
    with ray_reshard.open(state, **options) as opened:
        assert_same_bits(dict(opened.stream()), expected)
        state["lm_head.weight"] = state[EMBEDDING].copy()
        with pytest.raises(ReshardError, match="no longer tied"):
            opened.get_tensor(EMBEDDING)
    with ray_reshard.open(state, **options) as opened:
        assert_same_bits(dict(opened.stream()), expected)
        state["lm_head.weight"] += 1
        with pytest.raises(ReshardError, match="differ"):
            next(opened.stream())


def test_an_entry_that_is_replaced_during_a_stream_is_an_error():
    state = {name: np.ones((2, 3), np.float32) for name in "ab"}
    with ray_reshard.open(state, dtype="bf16") as opened:
        next(stream := opened.stream())
        state["b"] = state["b"] + 1
        with pytest.raises(ReshardError, match=r"'b' .* would mix two states"):
            next(stream)
        assert dict(opened.stream())["b"].tolist() == [[2] * 3] * 2


def test_a_dict_of_another_form_is_an_error():
    state = {"a": random_bits((2, 3)), "b": random_bits((2, 3))}
    with ray_reshard.open(state) as opened:
        state["a"] = state["a"].T
        del state["b"]
        for name, message in (("a", "another shape"), ("b", "is gone")):
            with pytest.raises(ReshardError, match=f"'{name}' .*{message}"):
                opened.get_tensor(name)


def test_its_adapter_is_merged_with_the_settings_beside_its_config(tmp_path, bench):
    state, config = model(tmp_path)
    folder = ready_for("peft", bench.source(state, config))
    expected, state = bench.whole(folder, to="hf", merge_lora=True), load_whole(folder)
    (folder / "model.safetensors").unlink()
    assert_same_bits(ray_reshard.load(state, to="hf", merge_lora=True, config=folder), expected)
    with pytest.raises(ReshardError, match=r"adapter_config\.json"):
        ray_reshard.load(state, to="hf", merge_lora=True, config=folder / "config.json")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "no arrays"),
        ({"a": "a/path"}, "no arrays"),
        ({"a": np.array(["text"])}, "'a' of the dict is str"),
        ({"a": np.ones(2, np.complex128)}, "complex128"),
        ({"a": memoryview(b"ab")}, "is a memoryview"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "both would be"),
        (3, "not a int|state_dict"),
        (np.ones(3), "state_dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_what_is_no_state_is_refused(source, message):
    with pytest.raises(ReshardError, match=message):
        ray_reshard.open(source)
