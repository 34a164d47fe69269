"""Megatron 0.21's trainer saves and goes on with Megatron-FSDP and the precision-aware Adam."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

import ray_reshard
from tests.support.megatron_runs import (
    ADAM,
    DENSE,
    EXPERTS,
    SAVED_AT,
    STEPS,
    TOKENS,
    degrees,
    job,
    train,
)
from tests.support.tensors import assert_same_bits

OFFLOADED = """
    --use-precision-aware-optimizer --optimizer-cpu-offload --use-torch-optimizer-for-cpu-offload
"""
FSDP = "--use-megatron-fsdp --ckpt-format fsdp_dtensor --megatron-fsdp-main-grads-dtype fp32"
SAVING = {"until": STEPS, "save_at": SAVED_AT}
# Each has its ranks, the flags of its model, and those of how it is trained.
TRAINED = {
    "precision_aware": (2, DENSE, OFFLOADED),
    "fsdp_tp": (4, DENSE, f"{FSDP} {degrees(tp=2)}"),
    "fsdp_ep": (4, EXPERTS, f"{FSDP} {degrees(ep=2)}"),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Return the folder and the losses of real runs, and of what goes on from their saves."""
    folder, jobs = tmp_path_factory.mktemp("trained"), {}
    for name, (ranks, model, how) in TRAINED.items():
        twin = {} if "fsdp" in name else {"twin": folder / f"{name}-twin"}
        jobs[name] = job(ranks, model, how, ADAM, "--bf16 --save", folder / name, **SAVING, **twin)
    losses = train(jobs)
    for name, (_, model, how) in TRAINED.items():
        target, cut = folder / f"{name}-on", {"tp": 2} if name == "fsdp_tp" else {"pp": 2, "ep": 1}
        advice = ray_reshard.convert(folder / name, target, to="megatron", **cut).advice
        added = "".join(re.findall(r"add (--ckpt.*?)\. ", advice)) or how
        printed = advice.partition("flags, and ")[2]
        jobs[name] = job(2, model, ADAM, added, printed, "--bf16 --load", target, until=STEPS)
    return folder, losses, train(jobs)


def test_the_precision_aware_optimizers_buckets_are_read(trained):
    flat, twin = (ray_reshard.load(trained[0] / f"precision_aware{end}") for end in ("", "-twin"))
    assert twin["optimizer.state.exp_avg.embedding.word_embeddings.weight"].any()
    assert_same_bits(flat, twin)


@pytest.mark.parametrize("name", TRAINED)
def test_a_run_goes_on_at_other_degrees(trained, name):
    _, whole, resumed = trained
    assert list(resumed[name]) == list(range(SAVED_AT, STEPS))
    # At other degrees, bfloat16 gradients are summed in another order.
    assert max(abs(loss - whole[name][step]) for step, loss in resumed[name].items()) < 1e-3


@pytest.mark.parametrize("name", ["fsdp_tp", "fsdp_ep"])
@pytest.mark.parametrize("inside", ["", f"iter_{SAVED_AT:07}"])
def test_megatron_fsdps_weights_compute_its_loss_in_transformers(trained, name, inside, tmp_path):
    folder, losses, _ = trained
    ray_reshard.convert(folder / name / inside, tmp_path, to="hf")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    tokens = torch.tensor(TOKENS[SAVED_AT])
    with torch.no_grad():
        logits = model(tokens[:, :-1]).logits.flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
    assert abs(loss.item() - losses[name][SAVED_AT]) < 1e-2  # Megatron ran in bfloat16.
