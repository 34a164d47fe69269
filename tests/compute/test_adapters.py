"""Against numpy. tests/interop/test_lora.py has peft make the adapters and judge the merges."""

import json

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import ReshardError, UnsupportedError
from tests.support.command import run
from tests.support.models import llama
from tests.support.quantised import FORMS, adapter_for, floats, meaning, quantised, with_adapter
from tests.support.tensors import assert_same_bits, load_whole, random_bits, save_file

Q = "base_model.model.model.layers.0.self_attn.q_proj"
ADAPTER = {f"{Q}.lora_A.weight": random_bits((2, 16)), f"{Q}.lora_B.weight": random_bits((32, 2))}


@pytest.mark.parametrize(
    "name",
    [
        f"{Q}.lora_A.default.weight",
        f"{Q}.base_layer.weight",
        f"{Q}.lora_magnitude_vector",
        "model.embed_tokens.lora_embedding_B.default",
        "layers.0.attention.wo.lora_a.weight",
        "attn.to_q.lora_down.weight",
        "attn.to_q.lora.up.weight",
        "decoder.layers.mlp.linear_fc1.adapter.linear_in.weight",
    ],
)
def test_adapters_are_refused_even_if_they_are_excluded(bench, name):
    tensors, config = llama()
    source = bench.source(tensors | {name: random_bits((2, 16))}, config)
    with pytest.raises(UnsupportedError, match=r"LoRA.*--merge-lora"):
        bench.convert(source, to="hf", exclude=name)


@pytest.mark.parametrize("to", ["hf", "vllm", "megatron", "torchtitan"])
@pytest.mark.parametrize("place", [".", "lora_adapter"])
def test_a_base_beside_its_adapter_is_not_taken_for_the_result(bench, place, to):
    source = bench.source(*llama())
    save_file(source / place / "adapter_model.safetensors", ADAPTER)
    (source / place / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(UnsupportedError, match=r"untrained base.*--merge-lora"):
        bench.convert(source, to=to)


def test_a_folder_of_adapters_alone(tmp_path):
    save_file(tmp_path / "in/adapter_model.safetensors", ADAPTER)
    (tmp_path / "in/adapter_config.json").write_text('{"peft_type": "LORA"}')
    result = run("convert", tmp_path / "in", tmp_path / "out", "--to", "hf", status=1)
    assert "--adapter" in result.stderr
    assert not (tmp_path / "out").exists()


def test_other_targets_keep_adapters(bench):
    assert_same_bits(bench.whole(bench.convert(bench.source(ADAPTER), fsdp=3)), ADAPTER)


def test_low_rank_parts_of_an_architecture_are_no_adapters(bench):
    tensors = {"attn.w_lora.lora.0.weight": random_bits((2,)), "flora_A.bias": random_bits((2,))}
    assert_same_bits(bench.whole(bench.source(tensors), to="hf"), tensors)


def assert_close(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("form", [{}, {"tp": 2, "fuse": True}, {"to": "megatron", "tp": 2}])
def test_the_base_may_have_any_layout_and_names(bench, tmp_path, form):
    tensors, config = floats(dtype=np.float32)
    adapter, source = adapter_for(tensors, tmp_path / "adapter"), bench.source(tensors, config)
    target = bench.convert(bench.convert(source, **form), adapter=adapter, to="hf", config=source)
    assert_close(load_whole(target), with_adapter(tensors, adapter))
    assert ray_reshard.diff(source, target, adapter=adapter).equal


@pytest.mark.parametrize("name", ["awq", "nvfp4", "fp8 by block"])
def test_a_quantised_base(bench, tmp_path, caplog, name):
    tensors, config = quantised(FORMS[name], layers=1)
    plain, source = meaning(FORMS[name], tensors), bench.source(tensors, config)
    adapter = adapter_for(plain, tmp_path / "adapter")
    result = bench.whole(source, adapter=adapter, to="hf", dtype="fp32")
    assert_close(result, with_adapter(plain, adapter))
    assert "the result is not" in caplog.text
    assert bench.whole(source, adapter=adapter, quantize=source).keys() == tensors.keys()


@pytest.mark.parametrize("place", [".", "lora_adapter"])
def test_a_base_takes_the_adapter_beside_it(bench, place):
    tensors, config = floats(dtype=np.float32)
    source = bench.source(tensors, config)
    adapter = adapter_for(tensors, source / place)
    target = bench.convert(source, merge_lora=True, to="hf")
    assert_close(load_whole(target), with_adapter(tensors, adapter))
    assert not [*target.rglob("adapter_*")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"new_trick": True}, "new_trick"),
        ({"alora_invocation_tokens": [1]}, "alora"),
        ({"peft_type": "LOHA"}, "LOHA"),
        ({"init_lora_weights": "pissa"}, "changes the base"),
        ({"r": 3}, "says rank 3"),
        ({"r": None}, "would be a guess"),
        ({"lora_alpha": None}, "would be a guess"),
        ({"rank_pattern": {"(": 2}}, "no regex"),
        ({"alpha_pattern": {r"((.*)*)*(.*)*(.*)*\3\4\5\6[#%]": 2}}, "too long"),
        ({"rank_pattern": {"((x{9999}){9999}){9999}": 2}}, "too long"),
        ({"use_dora": True}, "use_dora"),
    ],
)
def test_settings_that_we_cannot_follow_are_refused(bench, tmp_path, settings, message):
    tensors, config = floats(layers=1)
    adapter = adapter_for(tensors, tmp_path / "adapter", **settings)
    with pytest.raises(UnsupportedError, match=message):
        bench.convert(bench.source(tensors, config), adapter=adapter)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (
            {name.replace(".0.", ".7."): a for name, a in ADAPTER.items()},
            "layers.7.*matches nothing",
        ),
        ({"base_model.model.score.weight": random_bits((2, 16))}, "score.*matches nothing"),
        ({f"{Q.replace('q_', 'k_')}.lora_A.weight": random_bits((2, 16))}, "lacks a factor"),
        ({f"{Q}.lora_B.weight": random_bits((31, 2))}, r"makes \[31, 16\]"),
        ({"base_model.model.lm_head.weight": random_bits((101, 16))}, "embed_tokens"),
        (
            {
                f"{Q}.lora_A.other.weight": random_bits((2, 16)),
                f"{Q}.lora_B.ref.weight": random_bits((32, 2)),
            },
            "'other'.*'ref'",
        ),
    ],
)
def test_weights_that_do_not_fit_the_base_are_refused(bench, tmp_path, more, message):
    save_file(tmp_path / "adapter/adapter_model.safetensors", ADAPTER | more)
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 4}))
    with pytest.raises(UnsupportedError, match=message):
        bench.convert(bench.source(*llama()), adapter=tmp_path / "adapter")


def test_there_must_be_an_adapter_and_a_base(bench, tmp_path):
    tensors, config = floats(layers=1)
    for options in ({"merge_lora": True}, {"to": "peft"}):
        with pytest.raises(UnsupportedError, match="lora_A or lora_B"):
            bench.convert(bench.source(tensors, config), **options)
    with pytest.raises(UnsupportedError, match=r"without its base.*--adapter"):
        bench.convert(adapter_for(tensors, tmp_path / "adapter"), merge_lora=True)


def with_head_adapter(bench, tmp_path, config, embedding_name, head):
    embedding, down, up = (np.ones(shape, np.float32) for shape in ((8, 4), (1, 4), (8, 1)))
    factors = {"lora_A": down, "lora_B": up}
    tensors = {f"base_model.model.{head}.{kind}.weight": a for kind, a in factors.items()}
    save_file(tmp_path / "adapter/adapter_model.safetensors", tensors)
    (tmp_path / "adapter/adapter_config.json").write_text('{"r": 1, "lora_alpha": 2}')
    source = bench.source({embedding_name: embedding}, config | {"vocab_size": 8, "d_model": 4})
    return bench.convert(source, adapter=tmp_path / "adapter")


def test_an_adapter_on_a_tied_head_of_another_name_is_not_lost(bench, tmp_path):
    config = {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]}
    embedding = "model.decoder.embed_tokens.weight"
    target = with_head_adapter(bench, tmp_path, config, embedding, "proj_out")
    assert_close(load_whole(target), {embedding: 1, "proj_out.weight": 3})
    assert json.loads((target / "config.json").read_text())["tie_word_embeddings"] is False


def test_an_adapter_on_a_head_that_cannot_be_untied_is_refused(bench, tmp_path):
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
    with pytest.raises(ReshardError, match="cannot untie"):
        with_head_adapter(bench, tmp_path, config, "shared.weight", "lm_head")


def test_no_trained_tensor_is_left_out_of_an_adapter(bench):
    tokens = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta.default"
    others = {name: random_bits((32, 16)) for name in (f"{Q}.base_layer.weight", tokens)}
    source = bench.source(ADAPTER | others)
    (source / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 4}')
    with pytest.raises(UnsupportedError, match="trainable_tokens_delta"):
        bench.convert(source, to="peft")


def test_a_pattern_that_makes_pythons_re_hang_is_matched(bench, tmp_path):
    tensors, config = floats(dtype=np.float32)
    adapter = adapter_for(tensors, tmp_path / "adapter", alpha_pattern={"(.*)*(.*)*x": 1})
    target = bench.convert(bench.source(tensors, config), adapter=adapter)
    assert_close(load_whole(target), with_adapter(tensors, adapter))
