"""Real runs are saved midway, converted, and resumed. Their losses must be those of going on."""

import numpy as np
import pytest
import torch

import ray_reshard
from ray_reshard.options import Options
from ray_reshard.pipeline import open_source
from tests.support import megatron_runs as megatron
from tests.support.megatron_runs import ADAM, DENSE, EXPERTS, SAVED_AT, STEPS, degrees, job
from tests.support.resumed_runs import deepspeed_run, fsdp_run, run_all
from tests.support.torch_ranks import run_ranks

MODELS = {"dense": f"{DENSE} --add-qkv-bias", "experts": EXPERTS}
SAVED_DEGREES = {"dense": (4, degrees(tp=2, pp=2)), "experts": (2, degrees(ep=2))}
OTHER_DEGREES = {"dense": {"tp": 1}, "experts": {"pp": 2, "ep": 1}}
BACK_AT = SAVED_AT + 1
TO_FSDP = {"to": "dcp", "names": "state_dict"}
TOLERANCE = 2e-4

pytestmark = pytest.mark.timeout(1200)


def on_ranks(count, folder, jobs):
    run_ranks(count, run_all, jobs, folder / "losses.pt")
    return torch.load(folder / "losses.pt")


def with_zeroed_moments(folder, kind="exp_avg"):
    checkpoint = open_source(folder, Options())
    for name in filter(lambda name: kind in name, checkpoint.tensors):
        pieces = checkpoint.tensors[name].pieces
        sizes = np.prod(pieces.stop - pieces.start, axis=1) * 4
        for source, offset, size in zip(pieces.source, pieces.offset, sizes, strict=True):
            with open(checkpoint.sources[source].url, "r+b") as file:
                file.seek(offset)
                file.write(bytes(size))
    return folder


class Runs:
    """Each wave of runs is one start of its framework. A run's name is the way that it came."""

    def __init__(self, folder):
        self.folder, self.losses, self.advice = folder, {}, {}

    def converted(self, source, name, **options):
        report = ray_reshard.convert(self.folder / source, self.folder / name, **options)
        assert report.optimizer.in_target, report.optimizer
        self.advice[name] = report.advice
        return self.folder / name

    def first_megatron_runs(self):
        saving = {"until": STEPS, "save_at": SAVED_AT}
        jobs = {}
        for model, flags in MODELS.items():
            ranks, cut = SAVED_DEGREES[model]
            name = f"{model}-megatron"
            jobs[name] = job(ranks, flags, cut, ADAM, "--save", self.folder / name, **saving)
        self.losses |= megatron.train(jobs)
        for model in MODELS:
            ray_reshard.convert(self.folder / f"{model}-megatron", self.folder / model, to="hf")

    def torch_job(self, run, name, source=None, *, zeroed=False, to=None, **settings):
        if source:
            settings["load"] = self.converted(source, name, **to)
            if zeroed:
                with_zeroed_moments(settings["load"])
        config = self.folder / name.partition("-")[0]
        return {name: (run, {"config": config, "save": self.folder / f"{name}-saved", **settings})}

    def first_torch_runs(self):
        jobs = {}
        for model, stage in zip(MODELS, (2, 3), strict=True):
            jobs |= self.torch_job(deepspeed_run, f"{model}-zero", stage=stage, save_at=SAVED_AT)
        jobs |= self.torch_job(fsdp_run, "dense-fsdp", groups=1, save_at=SAVED_AT)
        self.losses |= on_ranks(2, self.folder, jobs)

    def to_fsdp(self):
        jobs = {}
        for model in MODELS:
            for way, source in (("megatron", f"{model}-megatron"), ("zero", f"{model}-zero-saved")):
                name = f"{model}-{way}-fsdp"
                jobs |= self.torch_job(fsdp_run, name, source, to=TO_FSDP, save_at=BACK_AT)
        name = "dense-megatron-fsdp-zeroed"
        jobs |= self.torch_job(fsdp_run, name, "dense-megatron", to=TO_FSDP, zeroed=True)
        name = "dense-fsdp-verl-fsdp"
        jobs |= self.torch_job(fsdp_run, name, "dense-fsdp-saved/verl", to=TO_FSDP, groups=1)
        self.losses |= on_ranks(2, self.folder, jobs)

    def straight_to_fsdp(self):
        jobs = {}
        for model in MODELS:
            for way, source in (("megatron", f"{model}-megatron"), ("zero", f"{model}-zero-saved")):
                name, load = f"{model}-{way}-straight", self.folder / source
                jobs |= self.torch_job(fsdp_run, name, load=load, straight=True)
        self.losses |= on_ranks(3, self.folder, jobs)

    def to_deepspeed(self):
        ways = {f"dense-zero-stage{n}": ("dense-zero-saved", {"stage": n}) for n in (1, 2)}
        ways |= {
            "experts-zero-stage2": ("experts-zero-saved", {"stage": 2}),
            "dense-zero-zeroed": ("dense-zero-saved", {"stage": 2, "zeroed": True}),
            "dense-zero-fsdp-back": ("dense-zero-fsdp-saved/dcp", {"stage": 2}),
            "experts-zero-fsdp-back": ("experts-zero-fsdp-saved/dcp", {"stage": 1}),
            "experts-megatron-zero": ("experts-megatron", {"stage": 2}),
            "experts-zero-stage3": ("experts-zero-saved", {"stage": 3}),
            "dense-fsdp-stage3": ("dense-fsdp-saved/dcp", {"stage": 3, "groups": 1}),
            "dense-fsdp-more-groups": (
                "dense-fsdp-saved/verl",
                {"stage": 2, "rate": 0.01, "decay": 0},
            ),
        }
        jobs = {}
        for name, (source, settings) in ways.items():
            jobs |= self.torch_job(deepspeed_run, name, source, to={"to": "deepspeed"}, **settings)
        self.losses |= on_ranks(3, self.folder, jobs)

    def to_megatron(self):
        jobs = {}
        for model, cut in OTHER_DEGREES.items():
            name = f"{model}-megatron-recut"
            target = self.converted(f"{model}-megatron", name, to="megatron", **cut)
            jobs[name] = job(2, MODELS[model], ADAM, degrees(**cut), "--load", target, until=STEPS)
        # An expert TP that differs from TP gives the experts an optimizer of their own.
        name, own = "experts-megatron-expert-tp", "--expert-tensor-parallel-size 2"
        target = self.converted("experts-megatron", name, to="megatron", ep=1)
        printed = self.advice[name].partition("flags, and ")[2]
        jobs[name] = job(2, EXPERTS, ADAM, own, printed, "--load", target, until=STEPS)
        name = "dense-megatron-zeroed"
        target = with_zeroed_moments(self.converted("dense-megatron", name, to="megatron"))
        jobs[name] = job(1, MODELS["dense"], ADAM, "--load", target, until=STEPS)
        for model, cut in (("dense", {"tp": 2}), ("experts", {"ep": 2})):
            name = f"{model}-megatron-fsdp-back"
            target = self.converted(f"{model}-megatron-fsdp-saved/dcp", name, to="megatron", **cut)
            printed = self.advice[name].partition(": ")[2]
            jobs[name] = job(2, printed, "--load", target, until=STEPS)
        self.losses |= megatron.train(jobs)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("runs"))
    runs.first_megatron_runs()
    runs.first_torch_runs()
    runs.to_fsdp()
    runs.straight_to_fsdp()
    runs.to_deepspeed()
    runs.to_megatron()
    return runs


def error_of(runs, name):
    """Return how far a run strays from the one that was never stopped."""
    resumed, whole = runs.losses[name], runs.losses["-".join(name.split("-")[:2])]
    assert list(resumed) == list(range(BACK_AT if "back" in name else SAVED_AT, STEPS))
    return max(abs(loss - whole[step]) for step, loss in resumed.items())


BOTH = [
    "megatron-recut",
    "megatron-fsdp",
    "megatron-fsdp-back",
    "megatron-straight",
    "zero-straight",
    "zero-stage2",
    "zero-fsdp",
    "zero-fsdp-back",
]
ONE = [
    *("dense-zero-stage1", "dense-fsdp-stage3", "dense-fsdp-more-groups"),
    *("dense-fsdp-verl-fsdp", "experts-megatron-zero", "experts-zero-stage3"),
    "experts-megatron-expert-tp",
]


@pytest.mark.parametrize("name", [*(f"{model}-{way}" for model in MODELS for way in BOTH), *ONE])
def test_a_resumed_run_has_the_losses_of_one_that_went_on(runs, name):
    assert error_of(runs, name) < TOLERANCE


@pytest.mark.parametrize("way", ["megatron", "megatron-fsdp", "zero"])
def test_with_zeroed_moments_it_has_not(runs, way):
    assert error_of(runs, f"dense-{way}-zeroed") > 100 * TOLERANCE
