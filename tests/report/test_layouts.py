import json
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import LayoutError, UsageError
from tests.support.command import run
from tests.support.tensors import load_ranks, random_bits, save_file

AXES = ("tp", "pp", "ep", "fsdp")


def save_model(folder, *, experts=0, tied=False, fp8=False):
    """3 layers, 6 heads, 2 of them KV heads, and a vocabulary that no degree divides."""
    hidden, ffn, vocab = 24, 36, 101
    shapes = {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    shapes |= {} if tied else {"lm_head.weight": (vocab, hidden)}
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    for name, rows in {"q": hidden, "k": 8, "v": 8, "o": hidden}.items():
        layer[f"self_attn.{name}_proj"] = (rows, hidden)
    mlp = [(ffn, hidden), (hidden, ffn), (ffn, hidden)]
    if experts:
        layer["block_sparse_moe.gate"] = (experts, hidden)
        for n, w in product(range(experts), range(3)):
            layer[f"block_sparse_moe.experts.{n}.w{w + 1}"] = mlp[w]
    else:
        layer |= dict(zip(["mlp.gate_proj", "mlp.down_proj", "mlp.up_proj"], mlp, strict=True))
    shapes |= {f"model.layers.{n}.{k}.weight": s for n in range(3) for k, s in layer.items()}
    tensors = {name: random_bits(shape) for name, shape in shapes.items()}
    if fp8:
        name = "model.layers.0.mlp.up_proj.weight"
        tensors[name] = random_bits((ffn, hidden), ml_dtypes.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = np.ones((3, 2), np.float32)
    save_file(folder / "model.safetensors", tensors)
    config = {
        "model_type": "mixtral" if experts else "llama",
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "vocab_size": vocab,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "num_local_experts": experts,
        "tie_word_embeddings": tied,
    }
    config |= {"quantization_config": {"weight_block_size": [12, 12]}} if fp8 else {}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def degrees(choice):
    return {axis: getattr(choice, axis) for axis in AXES if getattr(choice, axis) > 1}


@pytest.mark.parametrize(
    ("kind", "devices"), [({"experts": 4}, 12), ({"tied": True}, 12), ({"fp8": True}, 4)]
)
def test_each_verdict_and_size_is_that_of_a_real_conversion(tmp_path, kind, devices):
    src = save_model(tmp_path / "src", **kind)
    found = ray_reshard.layouts(src, devices=devices)
    every = [d for d in product(range(1, devices + 1), repeat=4) if np.prod(d) == devices]
    choices = found.workable + found.refused
    assert sorted(tuple(getattr(choice, axis) for axis in AXES) for choice in choices) == every
    assert len(found.workable) > 1
    assert found.refused
    for number, choice in enumerate(found.workable):
        ray_reshard.convert(src, tmp_path / str(number), **degrees(choice))
        sizes = [
            sum(a.nbytes for a in rank.values()) for rank in load_ranks(tmp_path / str(number))
        ]
        assert (choice.bytes_per_rank, choice.least_bytes_per_rank) == (max(sizes), min(sizes))
    for refusal in found.refused:
        with pytest.raises(LayoutError):
            ray_reshard.plan(src, **degrees(refusal))


def test_the_command_lists_choices_reasons_and_norm_strategies(tmp_path):
    src = save_model(tmp_path)
    text = run("layouts", src, "--devices", 4, "--norm-input", "2,6,24").stdout
    assert text.splitlines()[1].split()[:4] == ["1", "1", "1", "4"]
    assert "--tp 4 cannot work: it does not divide the 6 attention heads" in text
    assert "--pp 4 cannot work: the model has 3 layers" in text
    assert "and 6 like it, normalised from axis 2" in text
    result = json.loads(run("layouts", src, "--devices=4", "--norm-input=2,6,24", "--json").stdout)
    assert list(result) == ["source", "devices", "workable", "refused", "norms"]
    cuts = [strategy["input_cuts"] for strategy in result["norms"][0]["strategies"]]
    assert cuts == [[1, 1, 1], [1, 2, 1], [2, 1, 1], [2, 2, 1]]
    assert "no shape" in run("layouts", src, "--devices=4", "--norm-input=2x6", status=2).stderr


def test_without_a_family_fsdp_works_and_a_layout_declares_the_norms(tmp_path):
    tensors = {"ln.g": random_bits((6, 8)), "ln.b": random_bits((8,)), "step": random_bits(())}
    src = save_file(tmp_path / "model.safetensors", tensors)
    norms = [{"gamma": "*.g", "beta": "*.b"}]
    layout = {"mesh": {"dp": 4}, "rules": [{"match": "*"}], "norms": norms}
    found = ray_reshard.layouts(src, devices=4, layout=layout, norm_input=(1, 6, 8))
    (choice,) = found.workable
    assert (choice.fsdp, choice.bytes_per_rank, choice.least_bytes_per_rank) == (4, 76, 12)
    assert all("needs the model's family" in refusal.reason for refusal in found.refused)
    cuts = [(s.gamma_cuts, s.beta_cuts) for s in found.norms[0].strategies]
    assert cuts == [((1, 1), (1,)), ((2, 1), (1,))]
    (norm,) = ray_reshard.layouts(src, devices=4, layout=layout, norm_input=(1, 6, 9)).norms
    assert (norm.strategies, norm.misfit) == (
        [],
        "its input ends in [6, 8], which [1, 6, 9] does not",
    )


def test_a_layout_file_that_cuts_a_norm_is_refused_before_anything_is_written(tmp_path):
    src = save_file(tmp_path / "model.safetensors", {"ln.g": random_bits((8,))})

    def layout(axis):
        rules = [{"match": "*", "shard": [axis]}]
        return {"mesh": {axis: 2}, "rules": rules, "norms": [{"gamma": "*.g"}]}

    with pytest.raises(LayoutError, match="mean and variance"):
        ray_reshard.convert(src, tmp_path / "dst", layout=layout("tp"))
    assert not (tmp_path / "dst").exists()
    ray_reshard.convert(src, tmp_path / "dst", layout=layout("fsdp"))
    assert [rank["ln.g"].shape for rank in load_ranks(tmp_path / "dst")] == [(4,), (4,)]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"devices": 0}, "from 1 to"),
        ({"devices": 10**12}, "from 1 to"),
        ({"devices": 2, "norm_input": [2, 0]}, "positive lengths"),
        ({"devices": 2, "norm_input": [2, 8]}, "needs a normalisation"),
        ({"devices": 2, "layout": {}}, "Add --norm-input"),
        ({"devices": 2, "model": "lama"}, "no family"),
    ],
)
def test_wrong_options_are_named(tmp_path, options, problem):
    src = save_file(tmp_path / "model.safetensors", {"w": random_bits((8,))})
    with pytest.raises(UsageError, match=problem):
        ray_reshard.layouts(src, **options)
