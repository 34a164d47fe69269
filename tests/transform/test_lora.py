import pytest

from ray_reshard.core.errors import UnsupportedError
from tests.support.command import run
from tests.support.models import llama
from tests.support.tensors import assert_same_bits, random_bits, save_file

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
    with pytest.raises(UnsupportedError, match=r"LoRA.*merge_and_unload"):
        bench.convert(source, to="hf", exclude=name)


@pytest.mark.parametrize("to", ["hf", "vllm", "megatron", "torchtitan"])
@pytest.mark.parametrize("place", [".", "lora_adapter"])
def test_a_base_beside_its_adapter_is_not_taken_for_the_result(bench, place, to):
    source = bench.source(*llama())
    save_file(source / place / "adapter_model.safetensors", ADAPTER)
    (source / place / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(UnsupportedError, match=r"untrained base.*merge_and_unload"):
        bench.convert(source, to=to)


def test_a_folder_of_adapters_alone(tmp_path):
    save_file(tmp_path / "in/adapter_model.safetensors", ADAPTER)
    (tmp_path / "in/adapter_config.json").write_text('{"peft_type": "LORA"}')
    result = run("convert", tmp_path / "in", tmp_path / "out", "--to", "hf", status=1)
    assert "PeftModel.from_pretrained" in result.stderr
    assert not (tmp_path / "out").exists()


def test_other_targets_keep_adapters(bench):
    assert_same_bits(bench.whole(bench.convert(bench.source(ADAPTER), fsdp=3)), ADAPTER)


def test_low_rank_parts_of_an_architecture_are_no_adapters(bench):
    tensors = {"attn.w_lora.lora.0.weight": random_bits((2,)), "flora_A.bias": random_bits((2,))}
    assert_same_bits(bench.whole(bench.source(tensors), to="hf"), tensors)


def test_a_checkpoint_of_verl_is_merged_from_the_adapter_that_it_saves_too(bench):
    source = bench.source(ADAPTER | {f"{Q}.base_layer.weight": random_bits((32, 16))})
    save_file(source / "lora_adapter/adapter_model.safetensors", ADAPTER)
    with pytest.raises(UnsupportedError, match=r"lora_A.*ADAPTER is its lora_adapter/"):
        bench.convert(source, to="hf")
