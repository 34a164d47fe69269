"""What peft saves is refused for --to hf, and the way that the refusal gives works."""

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ray_reshard
from ray_reshard.core.errors import UnsupportedError
from tests.support.families import logits, tiny_model


def adapted(seed, **options):
    base = tiny_model("llama")
    torch.manual_seed(seed)
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    return peft.get_peft_model(base, peft.LoraConfig(r=2, **options)).eval()


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"target_modules": ["embed_tokens"]}])
@pytest.mark.parametrize("safe", [True, False])
def test_an_adapter_folder_is_refused(tmp_path, options, safe):
    adapted(0, **options).save_pretrained(
        tmp_path / "in", safe_serialization=safe, save_embedding_layers=False
    )
    with pytest.raises(UnsupportedError, match=r"LoRA.*PeftModel\.from_pretrained"):
        ray_reshard.convert(tmp_path / "in", tmp_path / "out", to="hf")


def test_a_training_checkpoint_is_merged_as_the_refusal_says(tmp_path):
    trained = adapted(0)
    dcp.save({"model": trained.state_dict()}, checkpoint_id=tmp_path / "in")
    with pytest.raises(UnsupportedError, match=r"--to safetensors.*get_peft_model"):
        ray_reshard.convert(tmp_path / "in", tmp_path / "out", to="hf")
    steps = [{"op": "rename", "from": "model.*", "to": "*"}]
    ray_reshard.convert(tmp_path / "in", tmp_path / "whole", to="safetensors", transforms=steps)
    fresh = adapted(1)
    fresh.load_state_dict(load_file(tmp_path / "whole/model.safetensors"))
    fresh.merge_and_unload().save_pretrained(tmp_path / "merged")
    ray_reshard.convert(tmp_path / "merged", tmp_path / "out", to="hf")
    merged = logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out"))
    torch.testing.assert_close(merged, logits(trained), rtol=0, atol=1e-4)
    assert not torch.allclose(merged, logits(tiny_model("llama")), atol=1e-2)
