"""Runs with several optimizers, groups or odd vocabularies go on as we tell their trainers to."""

import json
import re

import pytest
import torch
from transformers import LlamaConfig

import ray_reshard
from tests.support import megatron_runs as megatron
from tests.support.megatron_runs import ADAM, DENSE, SAVED_AT, STEPS, job
from tests.support.resumed_runs import deepspeed_run, run_all, several_optimizers_run
from tests.support.torch_ranks import run_ranks

TO_FSDP = {"to": "dcp", "names": "state_dict"}
TOLERANCE = 2e-4
ODD, EVEN = 233, 234
MATRICES, NORMS, ENDS, ALL = "_proj", "norm", "embed|lm_head", ""
DECAYED = (f"{MATRICES}|{ENDS}", {"lr": 0.01, "weight_decay": 0.1})
UNDECAYED = (NORMS, {"lr": 0.01, "weight_decay": 0.0})
FASTER = (NORMS, {"lr": 0.03, "weight_decay": 0.0})
BY_LAYER = [
    (r"layers\.0", {"lr": 0.003, "weight_decay": 0.1}),
    (r"layers\.1|model\.norm|" + ENDS, {"lr": 0.02, "weight_decay": 0.0}),
]
# What `--decoupled-lr 0.03 --rmsnorm-weight-decay-mult 4` makes.
OF_MEGATRON = [
    (MATRICES, {"lr": 0.01, "weight_decay": 0.1}),
    (NORMS, {"lr": 0.01, "weight_decay": 0.4}),
    (ENDS, {"lr": 0.03, "weight_decay": 0.1}),
]


def adam(*groups):
    return {"optimizers": {"optim": ("AdamW", list(groups))}}


RUNS = {
    "two": {
        "optimizers": {"optimizers.0": ("AdamW", [DECAYED]), "optimizers.1": ("AdamW", [FASTER])}
    },
    "muon": {
        "optimizers": {
            "optimizers.muon": ("Muon", [(MATRICES, {"lr": 0.02})]),
            "optimizers.adamw": ("AdamW", [(ENDS, {"lr": 0.01}), FASTER]),
        }
    },
    "layers": adam(*BY_LAYER),
    "frozen": adam(DECAYED, UNDECAYED) | {"frozen": "embed|o_proj"},
    "decayed": adam((ALL, {"lr": 0.01, "weight_decay": 0.5})),
    "slowed": adam(DECAYED, UNDECAYED) | {"slowed": 0.25},
    "ends": adam(*OF_MEGATRON) | {"slowed": 0.25},
    # Not in the usual order, which only the order of the saved state can tell.
    "flattened": adam(UNDECAYED, DECAYED),
}
MEGATRON = f"""
    {DENSE} {ADAM} --untie-embeddings-and-output-weights --vocab-size {ODD} --decoupled-lr 0.03
    --rmsnorm-weight-decay-mult 4
"""
# The trainer's own defaults, which the printed flags must overrule.
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"

pytestmark = pytest.mark.timeout(1200)


class Runs:
    """A run's name is that of the uninterrupted one, and then the way that it came."""

    def __init__(self, folder):
        self.folder, self.losses, self.reports = folder, {}, {}

    def on_ranks(self, count, jobs):
        run_ranks(count, run_all, jobs, self.folder / "losses.pt")
        self.losses |= torch.load(self.folder / "losses.pt")

    def converted(self, name, source=None, **options):
        source = self.folder / (source or name.partition("-")[0])
        self.reports[name] = ray_reshard.convert(source, self.folder / name, **options)
        return self.folder / name

    def first_runs(self):
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        jobs = {}
        for name, settings in RUNS.items():
            config = self.folder / f"{name}.config"
            vocabulary = EVEN if name == "ends" else ODD
            LlamaConfig(vocab_size=vocabulary, num_attention_heads=4, **sizes).save_pretrained(
                config
            )
            settings = settings | {"config": config, "save": self.folder / name}
            jobs[name] = (several_optimizers_run, settings)
        jobs["flattened"][1].update(tp=2, flattened=True)
        self.on_ranks(4, {"flattened": jobs.pop("flattened")})
        self.on_ranks(2, jobs)
        saving = {"until": STEPS, "save_at": SAVED_AT}
        first = job(1, MEGATRON, "--save", self.folder / "megatron", **saving)
        self.losses |= megatron.train({"megatron": first})

    def to_torch(self):
        def fsdp(name, source=None, settings=None, **options):
            load = self.converted(name, source, **TO_FSDP, **options)
            settings = settings or RUNS[name.partition("-")[0]]
            return {name: (several_optimizers_run, settings | {"config": load, "load": load})}

        def zero(name, stage, groups, **settings):
            load = self.converted(name, to="deepspeed")
            settings |= {"config": load, "load": load, "stage": stage, "groups": groups}
            return {name: (deepspeed_run, settings)}

        def unset(*groups):
            return [(pattern, {"weight_decay": 0.5}) for pattern, _ in groups]

        # Muon works in bfloat16, where another number of ranks rounds differently.
        self.on_ranks(2, fsdp("muon-fsdp"))
        jobs = fsdp("two-fsdp") | fsdp("flattened-fsdp") | fsdp("frozen-fsdp")
        self.converted("layers-titan", to="torchtitan")
        jobs |= fsdp("layers-titan-fsdp", "layers-titan")
        self.converted("layers-fused", to="dcp", fuse=True)
        jobs |= fsdp("layers-fused-fsdp", "layers-fused")
        config = json.loads((self.converted("megatron-hf", to="hf") / "config.json").read_text())
        (odd := self.folder / "odd.json").write_text(json.dumps(config | {"vocab_size": ODD}))
        jobs |= fsdp("megatron-fsdp", settings=adam(*OF_MEGATRON), config=odd, keep_vocab=True)
        jobs |= zero("two-zero2", 2, unset(DECAYED, FASTER))
        jobs |= zero("two-zero3", 3, [DECAYED, FASTER])
        jobs |= zero("flattened-zero1", 1, unset(UNDECAYED, DECAYED))
        jobs |= zero("frozen-zero3", 3, 2, frozen=RUNS["frozen"]["frozen"])
        self.on_ranks(3, jobs)

    def to_megatron(self):
        jobs = {}
        for name, tp in {
            "decayed-tp1": 1,
            "decayed-tp2": 2,
            "ends-tp2": 2,
            "slowed-tp1": 1,
        }.items():
            target = self.converted(name, to="megatron", tp=tp)
            report = self.reports[name]
            held = re.findall("`(.*)` to stay", " ".join(report.optimizer.differences))
            printed = report.advice.partition("flags: ")[2]
            jobs[name] = job(tp, DROPOUT, printed, *held, "--load", target, until=STEPS)
        target = self.converted("megatron-tp4", to="megatron", tp=4)
        printed = self.reports["megatron-tp4"].advice.partition("flags, and ")[2]
        jobs["megatron-tp4"] = job(4, MEGATRON, printed, "--load", target, until=STEPS)
        self.losses |= megatron.train(jobs)

    def error_of(self, name):
        resumed, whole = self.losses[name], self.losses[name.partition("-")[0]]
        assert list(resumed) == list(range(SAVED_AT, STEPS))
        return max(abs(loss - whole[step]) for step, loss in resumed.items())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("groups"))
    runs.first_runs()
    runs.to_torch()
    runs.to_megatron()
    return runs


EXACT = [
    *("two-fsdp", "two-zero2", "two-zero3", "muon-fsdp", "flattened-fsdp", "flattened-zero1"),
    *("layers-titan-fsdp", "layers-fused-fsdp", "frozen-fsdp", "frozen-zero3"),
    *("decayed-tp1", "ends-tp2", "slowed-tp1", "megatron-fsdp", "megatron-tp4"),
]


@pytest.mark.parametrize("name", EXACT)
def test_a_resumed_run_has_the_losses_of_one_that_went_on(runs, name):
    assert runs.error_of(name) < TOLERANCE


@pytest.mark.parametrize("name", ["two-fsdp", "muon-fsdp", "decayed-tp1", "megatron-tp4"])
def test_no_difference_is_claimed_where_there_is_none(runs, name):
    assert runs.reports[name].optimizer.differences == []


def test_padding_that_no_flag_avoids_is_one_row_and_is_named(runs):
    (difference,) = runs.reports["decayed-tp2"].optimizer.differences
    assert "adds 1 row of padding" in difference
    assert TOLERANCE < runs.error_of("decayed-tp2") < 0.02


def test_padding_that_another_framework_lacks_is_named(runs):
    plan = ray_reshard.plan(runs.folder / "megatron", config=runs.folder / "odd.json", **TO_FSDP)
    (difference,) = plan.optimizer.differences
    assert "--keep-vocab" in difference


def test_what_the_trainer_must_do_itself_is_named(runs):
    (difference,) = runs.reports["two-zero3"].optimizer.differences
    assert "lr [0.01, 0.03]; weight_decay [0.1, 0.0]" in difference
    frozen = runs.reports["frozen-zero3"].optimizer.differences[-1]
    assert 'torch.load("global_step3/mp_rank_00_model_states.pt")["module"]' in frozen


def test_muons_state_is_not_lost_unasked(runs):
    with pytest.raises(ray_reshard.ReshardError, match=r"only Adam's.*--drop-optimizer"):
        ray_reshard.plan(runs.folder / "muon", to="torchtitan-0.2")
