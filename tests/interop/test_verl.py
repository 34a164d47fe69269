"""FSDP2 on real ranks, saved in verl's way and by accelerate, becomes the same model again."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import ray_reshard
from tests.support import torch_jobs
from tests.support.torch_ranks import assert_same_tensors, llama, logits, run_ranks


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    run_ranks(4, torch_jobs.save_like_verl, folder / "verl")
    run_ranks(3, torch_jobs.save_with_accelerate, folder / "accelerate")
    return folder


@pytest.mark.parametrize(
    "case", ["verl/fsdp", "verl/hsdp", "verl/fsdp_tp", "accelerate/dcp", "accelerate/per_rank"]
)
def test_transformers_loads_the_same_model(saves, case, tmp_path):
    ray_reshard.convert(str(saves / case), str(tmp_path), to="hf")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_tensors(loaded.state_dict(), llama().state_dict())
    assert torch.equal(logits(loaded), logits(llama()))
