"""Muon beside AdamW goes on in torch, torchtitan, DeepSpeed and Megatron, as its losses show."""

import re

import pytest
import torch
import transformers

import ray_reshard
from tests.interop.test_resuming import with_zeroed_moments
from tests.support import megatron_runs as megatron
from tests.support import torchtitan_runs as titan
from tests.support.megatron_runs import DENSE, EXPERTS, SAVED_AT, STEPS, degrees, job
from tests.support.resumed_runs import deepspeed_muon_run, run_all, several_optimizers_run
from tests.support.tensors import assert_same_bits
from tests.support.torch_ranks import run_ranks

TO_FSDP = {"to": "dcp", "names": "state_dict"}
# Each Muon rounds to bfloat16 in its own way.
TOLERANCE = 5e-3
SAVING = {"until": STEPS, "save_at": SAVED_AT}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 256, "num_attention_heads": 8}
ENDS = ("embed|lm_head", {"lr": 0.01, "weight_decay": 0.1})
NORMS = ("norm", {"lr": 0.01, "weight_decay": 0.0})
UNFUSED = "o_proj|gate_proj|up_proj|down_proj"
MUON = "--optimizer muon --lr 0.01 --lr-decay-style constant --weight-decay 0.1"
LAYER_WISE = f"{MUON} --use-distributed-optimizer --bf16"
# Phi-3 has the fused weights that Megatron has, so both orthogonalise the same matrices.
LIKE_PHI = f"""
    {DENSE.replace("--kv-channels 6", "")} {MUON} --untie-embeddings-and-output-weights
    --muon-coefficient-type simple --muon-no-split-qkv --muon-extra-scale-factor 0.5
"""

pytestmark = pytest.mark.timeout(1200)


def optimizers(matrices, *others, **settings):
    muon = ("Muon", [(matrices, {"lr": 0.02, "weight_decay": 0.05, **settings})])
    return {"optimizers": {"muon_optimizer": muon, "adam_optimizer": ("AdamW", list(others))}}


USUAL = optimizers("_proj", ENDS, NORMS)
ONE_ADAM = optimizers("_proj", (f"{ENDS[0]}|norm", ENDS[1]))
OF_TITAN = optimizers(UNFUSED, ("embed|lm_head|norm|[qkv]_proj", {"lr": 0.001}))


class Runs:
    """A run's name is that of the uninterrupted one, and then the way that it came."""

    def __init__(self, folder):
        self.folder, self.losses, self.reports = folder, {}, {}
        self.llama, self.phi = folder / "llama.config", folder / "phi.config"
        transformers.LlamaConfig(num_hidden_layers=2, **SIZES).save_pretrained(self.llama)
        tokens = {"pad_token_id": None, "eos_token_id": 1, "num_key_value_heads": 4}
        transformers.Phi3Config(
            num_hidden_layers=4, **SIZES, **tokens, max_position_embeddings=64
        ).save_pretrained(self.phi)
        self.titan = titan.save_config(folder / "titan.config")

    def on_ranks(self, count, jobs):
        run_ranks(count, run_all, jobs, self.folder / "losses.pt")
        self.losses |= torch.load(self.folder / "losses.pt")

    def in_titan(self, jobs):
        self.losses |= {n: found["losses"] for n, found in titan.train(self.folder, jobs).items()}

    def converted(self, name, inside="", **options):
        source, target = self.folder / name.partition("-")[0], self.folder / name / inside
        self.reports[name] = ray_reshard.convert(source, target, **options)
        return target

    def first_runs(self):
        def saving(name, run, config, **settings):
            return {name: (run, {"config": config, "save": self.folder / name, **settings})}

        jobs = saving("llama", several_optimizers_run, self.llama, **ONE_ADAM)
        phi = optimizers("_proj", ENDS, NORMS, adjust_lr_fn="match_rms_adamw")
        jobs |= saving("phi", several_optimizers_run, self.phi, **phi)
        jobs |= saving("wide", several_optimizers_run, self.titan, **OF_TITAN)
        jobs |= saving("zero2", deepspeed_muon_run, self.llama, stage=2)
        jobs |= saving("zero3", deepspeed_muon_run, self.llama, stage=3)
        self.on_ranks(2, jobs)
        self.in_titan(
            {"titan": {"ranks": 2, "save_at": SAVED_AT, "backend": "torch_checkpointing"}}
        )
        twin = {"twin": self.folder / "twin"}
        runs = {
            "megatron": (1, [LIKE_PHI], {}),
            "experts": (2, [EXPERTS, MUON, degrees(ep=2)], {}),
            "layerwise": (2, [EXPERTS, LAYER_WISE], twin),
        }
        self.losses |= megatron.train(
            {
                name: job(ranks, *flags, "--save", self.folder / name, **SAVING, **more)
                for name, (ranks, flags, more) in runs.items()
            }
        )

    def to_torch_and_deepspeed(self):
        def fsdp(name, settings, **options):
            load = self.converted(name, **TO_FSDP, **options)
            return {name: (several_optimizers_run, settings | {"config": load, "load": load})}

        def zero(name, stage):
            load = self.converted(name, to="deepspeed")
            (code,) = re.findall("`(.*)`", self.reports[name].advice)
            settings = {"config": load, "load": load, "stage": stage, "after_loading": code}
            return {name: (deepspeed_muon_run, settings)}

        jobs = fsdp("zero2-fsdp", ONE_ADAM) | fsdp("zero3-fsdp", ONE_ADAM)
        jobs |= fsdp("titan-fsdp", OF_TITAN, config=self.titan)
        jobs |= fsdp("megatron-fsdp", USUAL, config=self.phi)
        jobs |= fsdp("megatron-zeroed", USUAL, config=self.phi)
        with_zeroed_moments(self.folder / "megatron-zeroed", "momentum_buffer")
        self.on_ranks(3, jobs | zero("llama-zero1", 1) | zero("zero3-zero2", 2))

    def to_titan(self):
        step = f"step-{SAVED_AT}"
        self.converted("titan-recut", step, to="dcp", fsdp=3)
        self.converted("titan-again", step, to="torchtitan", config=self.titan)
        self.converted("wide-titan", step, to="torchtitan")
        jobs = {"titan-recut": {"ranks": 4}, "titan-again": {"ranks": 1}}
        self.in_titan(jobs | {"wide-titan": {"ranks": 2, "ema": False}})

    def to_megatron(self):
        jobs = {}
        for name, dtype in {"phi-tp2": None, "phi-bf16": "bf16"}.items():
            target = self.converted(name, to="megatron", tp=2, dtype=dtype)
            printed = self.reports[name].advice.partition("flags: ")[2]
            jobs[name] = job(2, printed, "--load", target, until=STEPS)
        for name, flags, cut in (
            ("experts-pp2", MUON, {"pp": 2, "ep": 1}),
            ("layerwise-ep2", LAYER_WISE, {"ep": 2}),
        ):
            target = self.converted(name, to="megatron", **cut)
            printed = self.reports[name].advice.partition("flags, and ")[2]
            jobs[name] = job(2, EXPERTS, flags, printed, "--load", target, until=STEPS)
        self.losses |= megatron.train(jobs)

    def error_of(self, name):
        resumed, whole = self.losses[name], self.losses[name.partition("-")[0]]
        assert list(resumed) == list(range(SAVED_AT, STEPS))
        return max(abs(loss - whole[step]) for step, loss in resumed.items())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("muon"))
    runs.first_runs()
    runs.to_torch_and_deepspeed()
    runs.to_titan()
    runs.to_megatron()
    return runs


EXACT = [
    *("zero2-fsdp", "zero3-fsdp", "titan-fsdp", "megatron-fsdp", "llama-zero1", "zero3-zero2"),
    *("titan-recut", "titan-again", "wide-titan", "phi-tp2", "experts-pp2", "layerwise-ep2"),
]


@pytest.mark.parametrize("name", EXACT)
def test_a_resumed_run_has_the_losses_of_one_that_went_on(runs, name):
    assert runs.error_of(name) < TOLERANCE
    said = runs.reports[name].optimizer.differences
    assert [sentence for sentence in said if "param_groups" not in sentence] == []


def test_in_bfloat16_megatron_takes_it_with_its_layer_wise_optimizer(runs):
    assert "--use-distributed-optimizer" in runs.reports["phi-bf16"].advice
    assert runs.error_of("phi-bf16") < 4 * TOLERANCE


def test_the_losses_would_show_a_lost_momentum(runs):
    assert runs.error_of("megatron-zeroed") > 8 * TOLERANCE


def test_adams_buckets_are_read_beside_the_layer_wise_muon(runs):
    flat, twin = (ray_reshard.load(runs.folder / name) for name in ("layerwise", "twin"))
    assert_same_bits(flat, twin)


def test_what_no_other_muon_has_is_named(runs):
    said = " ".join(ray_reshard.plan(runs.folder / "experts", **TO_FSDP).optimizer.differences)
    assert "'quintic' coefficients" in said
    assert "torch.optim.Muon takes only matrices" in said
