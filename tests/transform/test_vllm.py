"""The keys and shards that the source of vLLM 0.20.2 calls for, made with numpy."""

import json

import ml_dtypes
import numpy as np
import pytest

from ray_reshard.core.errors import ReshardError
from tests.support.models import arrays, llama, mixture
from tests.support.tensors import assert_same_bits, load_file, save_file


def vllm_rank(tensors, rank, *, tied):
    """One of 4 ranks of a model with 2 KV heads and a vocabulary of 100."""
    state = {name: array for name, array in tensors.items() if "norm" in name}
    for name in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        padded = np.pad(tensors[name], [(0, 28), (0, 0)])
        state["lm_head.weight" if tied else name] = np.split(padded, 4)[rank]
    for layer in ("model.layers.0", "model.layers.1"):
        q, k, v, o = (tensors[f"{layer}.self_attn.{name}_proj.weight"] for name in "qkvo")
        gate, up, down = (tensors[f"{layer}.mlp.{n}_proj.weight"] for n in ("gate", "up", "down"))
        heads = [np.split(q, 4)[rank], np.split(k, 2)[rank // 2], np.split(v, 2)[rank // 2]]
        state[f"{layer}.self_attn.qkv_proj.weight"] = np.concatenate(heads)
        state[f"{layer}.self_attn.o_proj.weight"] = np.split(o, 4, 1)[rank]
        rows = [np.split(gate, 4)[rank], np.split(up, 4)[rank]]
        state[f"{layer}.mlp.gate_up_proj.weight"] = np.concatenate(rows)
        state[f"{layer}.mlp.down_proj.weight"] = np.split(down, 4, 1)[rank]
        for kind in ("q", "k", "v", "prob"):
            state[f"{layer}.self_attn.attn._{kind}_scale"] = np.array(1, np.float32)
    return state


def saved_by_vllm(folder, tensors, config, change=None):
    """Each rank's state in two parts."""
    for rank in range(4):
        items = list((vllm_rank(tensors, rank, tied=False) | (change or {})).items())
        for part in range(2):
            save_file(folder / f"model-rank-{rank}-part-{part}.safetensors", dict(items[part::2]))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("tied", [False, True])
def test_written_and_read_back(bench, tied):
    tensors, config = llama(tied=tied)
    folder = bench.convert(bench.source(tensors, config), to="vllm", tp=4)
    for rank in range(4):
        held = load_file(folder / f"model-rank-{rank}-part-0.safetensors")
        assert_same_bits(held, vllm_rank(tensors, rank, tied=tied))
    assert_same_bits(bench.whole(folder, to="hf"), tensors)
    assert_same_bits(bench.whole(bench.convert(folder, to="vllm", tp=2), to="hf"), tensors)


def test_gemma_has_no_head_module(bench):
    tensors, config = llama(tied=True)
    folder = bench.convert(bench.source(tensors, config | {"model_type": "gemma"}), to="vllm")
    held = load_file(folder / "model-rank-0-part-0.safetensors")
    assert "lm_head.weight" not in held
    assert held["model.embed_tokens.weight"].shape == (128, 16)


def test_ranks_in_several_parts(bench, tmp_path):
    tensors, config = llama()
    assert_same_bits(bench.whole(saved_by_vllm(tmp_path / "v", tensors, config), to="hf"), tensors)


@pytest.mark.parametrize("lost", ["rank-1-*", "rank-[23]-*", "rank-3-*", "rank-2-part-1*"])
def test_a_lost_file_is_noticed(bench, tmp_path, lost):
    folder = saved_by_vllm(tmp_path / "v", *llama())
    for file in folder.glob(f"model-{lost}"):
        file.unlink()
    with pytest.raises(ReshardError, match="model-rank-"):
        bench.convert(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.layers.0.self_attn.attn._k_scale": np.array(2, np.float32)}, "calibrated"),
        (arrays({"model.layers.0.mlp.experts.w13_weight": (2, 4, 4)}), "w13_weight"),
    ],
)
def test_what_cannot_be_read_back(bench, tmp_path, change, message):
    with pytest.raises(ReshardError, match=message):
        bench.convert(saved_by_vllm(tmp_path / "v", *llama(), change))


FP8 = arrays({"model.layers.0.mlp.up_proj.weight": (24, 16)}, ml_dtypes.float8_e4m3fn)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (llama(), {"pp": 2}),
        (mixture(), {}),
        ((llama()[0], {"model_type": "deepseek_v3"}), {}),
        ((llama()[0] | FP8, llama()[1]), {}),
    ],
    ids=["stages", "experts", "latent attention", "quantised"],
)
def test_what_is_not_confirmed_points_to_hf(bench, model, options):
    with pytest.raises(ReshardError, match="Use --to hf"):
        bench.convert(bench.source(*model), to="vllm", **options)


def test_a_tied_model_gets_its_embedding_back_under_a_preset(bench):
    tensors, config = llama(tied=True)
    folder = bench.convert(bench.source(tensors, config), to="vllm", tp=4)
    assert_same_bits(bench.whole(bench.convert(folder, tp=2, fuse=False)), tensors)
