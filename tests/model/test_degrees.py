"""Degrees, --to hf, family files and selection."""

import json

import ml_dtypes
import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import LayoutError, ReshardError, UsageError
from tests.support.models import arrays, llama, mixture
from tests.support.tensors import assert_same_bits, load_ranks


def test_every_rank_of_a_three_axis_mesh(bench):
    tensors, config = llama(kv_heads=4)
    ranks = bench.ranks(bench.source(tensors, config), tp=2, fsdp=3, pp=2)
    for number, (pp, fsdp, tp) in enumerate(np.ndindex(2, 3, 2)):
        expected = {}
        for name, array in tensors.items():
            stage = int(name.split(".")[2]) if ".layers." in name else int("embed" not in name)
            if array.ndim == 2:
                array = np.split(array, 2, int("o_proj" in name or "down_proj" in name))[tp]
            chunk = -(-len(array) // 3)
            if stage == pp:
                expected[name] = array[fsdp * chunk : (fsdp + 1) * chunk]
        assert_same_bits(ranks[number], expected)


def test_fsdp_needs_no_family(bench):
    tensors = arrays({"anything": (2, 3), "scalar": ()})
    for number, rank in enumerate(bench.ranks(bench.source(tensors), fsdp=4)):
        assert_same_bits(rank, tensors | {"anything": tensors["anything"][number : number + 1]})


def test_experts_are_dealt_out_under_their_global_numbers(bench):
    tensors, config = mixture(experts=8)
    for number, rank in enumerate(bench.ranks(bench.source(tensors, config), ep=4)):
        others = [f".experts.{expert}." for expert in range(8) if expert // 2 != number]
        assert_same_bits(
            rank, {n: a for n, a in tensors.items() if not any(o in n for o in others)}
        )


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (llama(), {"tp": 3}, "--tp can be 1, 2, 4, 8"),
        (llama(heads=12, kv_heads=4), {"tp": 6}, "--tp can be 1, 2, 4, 12"),
        (llama(ffn=6), {"tp": 4}, r"mlp\..*--tp can be 1, 2\."),
        (llama(layers=5), {"pp": 6}, "--pp can be 1 to 5"),
        (llama(), {"ep": 2}, "has no experts"),
        (mixture(6), {"ep": 4}, "--ep can be 1, 2, 3, 6"),
        ((llama()[0], None), {"tp": 2}, "no config.json"),
        ((llama()[0], None), {"tp": 2, "model": "llama"}, "--config"),
        (llama(), {"tp": 2, "model": "alpaca"}, "no family.*mixtral"),
        ((llama()[0], {"model_type": "bert"}), {"fuse": True}, "model_type 'bert'"),
        (llama(), {"to": "hf", "fuse": True}, "Drop --fuse"),
    ],
)
def test_what_cannot_work_is_refused_with_what_can(bench, model, options, message):
    with pytest.raises(ReshardError, match=message):
        bench.convert(bench.source(*model), **options)


@pytest.mark.parametrize("options", [{"to": "hf"}, {"tp": 2}])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_key_value_heads": 4}, r"k_proj\.weight.*\[8, 16\].*\[16, 16\]"),
        ({"vocab_size": 101}, "embed_tokens"),
        ({"num_hidden_layers": 1}, "counts 1 layers"),
        ({"num_hidden_layers": 3}, "counts 3 layers"),
    ],
)
def test_shapes_that_contradict_the_config(bench, options, change, message):
    tensors, config = llama()
    with pytest.raises(LayoutError, match=message):
        bench.convert(bench.source(tensors, config | change), **options)


def test_block_scales_under_a_family(bench):
    tensors, config = llama(layers=1, heads=4, kv_heads=2)
    config["quantization_config"] = {"weight_block_size": [4, 4]}
    for name in [name for name in tensors if "_proj" in name]:
        rows, columns = tensors[name].shape
        tensors |= arrays({name: (rows, columns)}, ml_dtypes.float8_e4m3fn)
        tensors |= arrays({f"{name}_scale_inv": (rows // 4, columns // 4)}, seed=len(tensors))
    source = bench.source(tensors, config)
    with pytest.raises(LayoutError, match=r"inside a block of 4.*--tp can be 1, 2\."):
        bench.convert(source, tp=4)
    folder = bench.convert(source, tp=2, fuse=True)
    name = "model.layers.0.self_attn.{}_proj.weight_scale_inv"
    for number, rank in enumerate(load_ranks(folder)):
        halves = [np.split(tensors[name.format(branch)], 2)[number] for branch in "qkv"]
        assert rank[name.format("qkv")].tobytes() == np.concatenate(halves).tobytes()
        columns = np.split(tensors[name.format("o")], 2, 1)[number]
        assert rank[name.format("o")].tobytes() == columns.tobytes()
    assert_same_bits(bench.whole(folder, to="hf"), tensors)


def test_layers_for_multi_token_prediction_go_to_the_last_stage(bench):
    tensors = arrays({f"model.layers.{n}.input_layernorm.weight": (4,) for n in range(5)})
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 4, "num_nextn_predict_layers": 1}
    assert [len(stage) for stage in bench.ranks(bench.source(tensors, config), pp=2)] == [2, 3]


@pytest.mark.parametrize("model_type", ["llama", "unheard_of"])
@pytest.mark.parametrize("wrapper", ["", "model.", "module._orig_mod.", "model.module."])
def test_hf_has_the_weights_alone_and_unwrapped(bench, caplog, model_type, wrapper):
    caplog.set_level("DEBUG", "ray_reshard")
    tensors, config = llama()
    wrapped = {
        wrapper + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): array
        for name, array in tensors.items()
    }
    wrapped |= arrays({"optim.state.model.norm.weight.exp_avg": (16,), "rng_state": (9,)})
    source = bench.source(wrapped, config | {"model_type": model_type})
    assert_same_bits(bench.whole(source, to="hf"), tensors)
    assert "optim.state.model.norm.weight.exp_avg" in caplog.text
    assert "rng_state" in caplog.text


def test_the_model_prefix_of_a_tied_model_is_no_wrapper(bench):
    tensors, config = llama(tied=True)
    source = bench.source(tensors, config | {"model_type": "unheard_of"})
    assert_same_bits(bench.whole(source, to="hf"), tensors)


@pytest.mark.parametrize("model_type", ["llama", "unheard_of"])
def test_names_that_collide_once_unwrapped(bench, model_type):
    tensors, config = llama()
    tensors |= arrays({"module.model.norm.weight": (16,)}, seed=77)
    with pytest.raises(LayoutError, match=r"both be called 'model\.norm\.weight'"):
        bench.convert(bench.source(tensors, config | {"model_type": model_type}), to="hf")


def test_packed_experts_are_written_one_by_one(bench):
    tensors, config = mixture(experts=4)
    packed = {name: array for name, array in tensors.items() if ".experts." not in name}
    gate, up, down = (
        np.stack([tensors[f"model.layers.0.mlp.experts.{n}.{kind}_proj.weight"] for n in range(4)])
        for kind in ("gate", "up", "down")
    )
    packed["model.layers.0.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], 1)
    packed["model.layers.0.mlp.experts.down_proj"] = down
    source = bench.source(packed, config)
    assert_same_bits(bench.whole(source, to="hf"), tensors)
    assert_same_bits(bench.whole(bench.convert(source, ep=2, tp=2)), tensors)
    assert_same_bits(bench.whole(source), packed)


def test_a_family_file_extends_another(bench):
    tensors, config = llama(layers=1)
    (extra,) = arrays({"extra": (16, 6)}).values()
    family = bench.file(
        extends="llama",
        layer={"mlp.side.weight": {"shape": [6, "hidden"], "cut": 0}},
        transforms=[
            {"op": "rename", "from": "side", "to": "model.layers.0.mlp.side.weight"},
            {"op": "transpose", "match": "*.side.weight"},
        ],
    )
    ranks = bench.ranks(bench.source(tensors | {"side": extra}, config), tp=2, model=family)
    assert ranks[1]["model.layers.0.mlp.side.weight"].tobytes() == extra.T[3:].tobytes()
    with pytest.raises(LayoutError, match="unknown field `cuts`"):
        bench.convert(
            bench.source(tensors), tp=2, model=bench.file(extends="llama", layer={"a": {"cuts": 0}})
        )


def test_only_the_selected_tensors_are_read(bench, caplog):
    tensors, config = llama(tied=True)
    source = bench.convert(bench.source(tensors, config), pp=2)
    options = {"include": ["*.layers.1.*", "typo"], "exclude": ["*norm*"], "to": "hf"}
    expected = {name: a for name, a in tensors.items() if ".1." in name and "norm" not in name}
    assert_same_bits(bench.whole(source, **options), expected)
    assert "--include 'typo' matches no tensor" in caplog.text
    config_bytes = len(json.dumps(config))
    tensor_bytes = sum(array.nbytes for array in expected.values())
    assert ray_reshard.plan(source, **options).bytes_to_read <= tensor_bytes + config_bytes + 256
    with pytest.raises(UsageError, match="select no tensor"):
        bench.convert(source, include="layers.1")


def test_one_pass_rounds_once(bench):
    weight = np.linspace(-1, 1, 7, dtype=np.float16)
    source = bench.source({"w": weight})
    widened = bench.whole(
        source, transforms=[{"op": "cast", "match": "w", "dtype": "fp32"}], dtype="bf16"
    )
    assert_same_bits(widened, {"w": weight.astype(np.float32).astype(ml_dtypes.bfloat16)})
    with pytest.raises(ReshardError, match="one pass casts once"):
        bench.convert(
            source, transforms=[{"op": "cast", "match": "w", "dtype": "bf16"}], dtype="fp32"
        )
