"""What needs no framework. tests/interop/test_torchtitan.py compares logits with torchtitan's."""

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import LayoutError, ReshardError, UnsupportedError, UsageError
from tests.golden import notation
from tests.support.models import arrays, llama, mixture
from tests.support.tensors import assert_same_bits, load_whole, random_bits

TARGETS = ("torchtitan", "torchtitan-0.3", "torchtitan-0.2")
MODELS = {"llama": llama(), "tied": llama(tied=True), "mixture": mixture()}


def titan(bench, model, to="torchtitan-0.2"):
    return bench.whole(bench.convert(bench.source(*model), to=to))


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("model", MODELS)
def test_there_and_back_through_shards_cut_inside_heads(bench, model, to):
    tensors, config = MODELS[model]
    saved = bench.convert(bench.source(tensors, config), to=to, fsdp=7)
    assert_same_bits(bench.whole(saved, to="hf"), tensors)


def test_llamas_rows_are_reordered_and_qwens_are_not(bench):
    for name, order in {"llama": [0, 2, 1, 3, 4, 6, 5, 7], "mixture": list(range(8))}.items():
        keys = MODELS[name][0]["model.layers.0.self_attn.k_proj.weight"]
        result = titan(bench, MODELS[name])["layers.0.attention.wk.weight"]
        assert result.tobytes() == keys[order].tobytes()


def test_one_release_becomes_another(bench):
    old = bench.convert(bench.source(*mixture()), to="torchtitan-0.2")
    new = bench.whole(bench.convert(old, to="torchtitan"))
    assert_same_bits(new, titan(bench, mixture(), "torchtitan"))


def test_training_state_and_buffers_are_named_as_they_are_left_out(bench, caplog):
    caplog.set_level("DEBUG", "ray_reshard")
    tensors, config = llama()
    saved = titan(bench, (tensors, config), "torchtitan")
    for name, weight in list(saved.items()):
        saved[f"optimizer.state.{name}.exp_avg"] = weight
        saved[f"optimizer.state.{name}.step"] = np.ones((), np.float32)
    saved["freqs_cis"] = random_bits((8, 2), np.complex64)
    assert_same_bits(bench.whole(bench.source(saved, config), to="hf"), tensors)
    assert "freqs_cis" in caplog.text
    assert "optimizer.state" in caplog.text


def test_a_trained_router_bias_is_dropped_only_on_request(bench, tmp_path):
    tensors, config = mixture()
    saved = titan(bench, (tensors, config))
    saved["layers.0.moe.expert_bias"] = np.eye(8, dtype=np.float32)[5]
    source = bench.source(saved, config)
    with pytest.raises(ReshardError, match=r"expert_bias.*other experts.*--exclude"):
        ray_reshard.convert(source, tmp_path / "out", to="hf")
    assert not load_whole(tmp_path / "out")
    assert_same_bits(bench.whole(source, to="hf", exclude="*.expert_bias*"), tensors)


@pytest.mark.parametrize("config", [None, {"model_type": "gemma2"}])
def test_the_row_order_is_never_guessed(bench, config):
    with pytest.raises(UnsupportedError, match="--config"):
        bench.convert(bench.source(titan(bench, llama()), config), to="hf")


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("wrong", [{"num_key_value_heads": 4}, {"num_hidden_layers": 3}])
def test_another_models_config_is_refused(bench, to, wrong):
    tensors, config = llama()
    with pytest.raises(LayoutError):
        bench.convert(bench.source(titan(bench, (tensors, config), to), config | wrong), to="hf")


def test_what_torchtitan_cannot_load_is_refused(bench):
    tensors, config = llama()
    with pytest.raises(UsageError, match="no degree but --fsdp"):
        bench.convert(bench.source(tensors, config), to="torchtitan", tp=2)
    rows = {"q": 32, "k": 8, "v": 8, "o": 16}
    bias = {
        f"model.layers.{n}.self_attn.{kind}_proj.bias": random_bits((length,))
        for n in range(2)
        for kind, length in rows.items()
    }
    with pytest.raises(UnsupportedError, match=r"no place for.*self_attn"):
        bench.convert(
            bench.source(tensors | bias, config | {"attention_bias": True}), to="torchtitan"
        )
    fp8 = {"lm_head.weight": random_bits((100, 16), "float8_e4m3fn")}
    with pytest.raises(UnsupportedError, match="--dequantize"):
        bench.convert(bench.source(tensors | fp8, config), to="torchtitan")


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("prefix", ["model.", "module.", "app.model._orig_mod."])
def test_names_below_a_wrapper_are_recognised(bench, prefix, to):
    tensors, config = llama()
    saved = {prefix + name: weight for name, weight in titan(bench, llama(), to).items()}
    saved["optimizer.state.norm.weight.exp_avg"] = tensors["model.norm.weight"]
    assert_same_bits(bench.whole(bench.source(saved, config), to="hf"), tensors)
    with pytest.raises(UnsupportedError, match="--config"):
        bench.convert(bench.source(saved), to="hf")


def test_internlm2_keeps_its_similar_names(bench):
    names = ("tok_embeddings", "layers.0.attention.wqkv", "layers.0.attention.wo")
    tensors = {f"model.{name}.weight": random_bits((4, 4)) for name in names}
    source = bench.source(tensors, {"model_type": "internlm2"})
    assert_same_bits(bench.whole(source, to="hf"), tensors)


def test_the_trainer_as_a_model_leads_to_the_right_option(bench):
    with pytest.raises(UsageError, match="--to torchtitan"):
        bench.convert(bench.source(*llama()), to="dcp", model="torchtitan")


def test_an_embedding_alone_does_not_make_a_source_torchtitans(bench):
    tensors = {"tok_embeddings.weight": random_bits((4, 4)), "dense.weight": random_bits((4, 4))}
    assert_same_bits(bench.whole(bench.source(tensors), to="hf"), tensors)


def with_prediction_layer():
    tensors = dict(notation.weights("deepseek_v3"))
    last = {name: array for name, array in tensors.items() if "layers.1." in name}
    own = {"enorm": (16,), "hnorm": (16,), "eh_proj": (16, 32), "shared_head.norm": (16,)}
    shapes = {name.replace("layers.1.", "layers.2."): array.shape for name, array in last.items()}
    tensors |= arrays(shapes | {f"model.layers.2.{name}.weight": own[name] for name in own})
    tensors["model.layers.2.embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    tensors["model.layers.2.shared_head.head.weight"] = tensors["lm_head.weight"]
    return tensors, notation.golden("deepseek_v3")["config"] | {"num_nextn_predict_layers": 1}


def test_deepseeks_layer_that_predicts_further_tokens_goes_there_and_back(bench):
    tensors, config = with_prediction_layer()
    saved = titan(bench, (tensors, config), "torchtitan")
    last, extra = (
        {name.removeprefix(at) for name in saved if name.startswith(at)}
        for at in ("layers.1.", "mtp_layers.0.")
    )
    assert extra == last | {f"{name}.weight" for name in ("enorm", "hnorm", "eh_proj", "mtp_norm")}
    assert_same_bits(bench.whole(bench.source(saved, config), to="hf"), tensors)


@pytest.mark.parametrize(
    ("case", "to", "changes", "cause"),
    [
        ("deepseek_v3", "torchtitan-0.3", {}, "release 0.4"),
        ("gpt_oss", "torchtitan-0.2", {}, "release 0.4"),
        ("deepseek_v3", "torchtitan", {"rope_interleave": False}, "something else"),
        ("granite", "torchtitan", {}, "something else"),
        ("glm4_moe", "torchtitan", {}, "no place"),
        ("qwen3_vl", "torchtitan", {}, "no place"),
    ],
)
def test_a_model_that_torchtitan_lacks_is_refused(bench, case, to, changes, cause):
    source = bench.source(notation.weights(case), notation.golden(case)["config"] | changes)
    with pytest.raises(UnsupportedError, match=cause):
        bench.convert(source, to=to)
