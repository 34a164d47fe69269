"""`--load-format ray_reshard` leaves in each rank of vLLM what its default loader does.

vLLM finds the loader through the installed package's entry point. `make vllm-sweep` takes every
family and release.
"""

import json
import os
import random
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import ray_reshard
from tests.golden import notation
from tests.golden.making import by_transformers
from tests.golden.making.by_vllm import as_vllm_reads
from tests.support import vllm
from tests.support.routes import save_adapter
from tests.support.tiny_models import tiny_model

IS_SWEEP = bool(os.getenv("SWEEP"))
RELEASES = vllm.RELEASES if IS_SWEEP else ["0.35"]
# A dense model, a mixture of experts and a hybrid, each as a trainer saves it.
TRAINED = {
    "llama": {"to": "megatron", "tp": 2, "pp": 2},
    "qwen3_moe": {"to": "megatron", "tp": 2, "ep": 2},
    "nemotron_h": {"to": "dcp", "names": "state_dict", "fsdp": 3},
}
PUBLISHED = [case for case in notation.cases() if "-" not in case] if IS_SWEEP else ["gpt_oss"]
DEGREES = {"tp1": {}, "tp2": {"tp": 2}}
UNUSUAL = {"llama-pp2": {"pp": 2}, "qwen3_moe-ep2": {"tp": 2, "ep": 2}}
WIDE = {
    **{"hidden_size": 256, "intermediate_size": 1024, "head_dim": 128, "vocab_size": 2048},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 3},
}
SAME = [
    *(f"{case}-{name}" for case in TRAINED for name in DEGREES),
    *UNUSUAL,
    *("wide", "bucket", "adapter", "tied", "fp8", "reload", "trainer", "trainer-fp8"),
    "selected",
]
REFUSED = {
    "other-config": r"differ in rms_norm_eps \(0.5 and",
    "untied": "differ in tie_word_embeddings",
    "unstated-fp8": '--hf-overrides \'{"quantization_config":',
    "not-fp8": "not quantised",
    "incomplete": "down_proj.weight' is missing",
    "excluded": "must leave a whole model.*down_proj",
    "option": "has no option 'tp'",
}


class Trials:
    """Pairs of jobs: the default loader on a converted model, and ours on the source."""

    def __init__(self, root):
        self.root, self.jobs = root, []

    def convert(self, source, name, **options):
        ray_reshard.convert(source, self.root / name, **options)
        return self.root / name

    def add(self, name, model, expected, settings=None, *, engine=None, more=None, **degrees):
        saved = self.root / "saved" / name
        engine = {"model_loader_extra_config": settings or {}} | (engine or {})
        ours = vllm.job(model, saved / "ours", "ray_reshard", **degrees)
        dtype = {"dtype": "bfloat16" if "fp8" in name else "float32"}
        self.jobs.append(ours | dtype | {"engine": engine} | (more or {}))
        if expected:
            self.jobs.append(vllm.job(expected, saved / "theirs", **degrees) | dtype)

    def only_config(self, model, name, **changes):
        (folder := self.root / name).mkdir()
        config = json.loads((model / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def add_families(self):
        for case, options in TRAINED.items():
            by_transformers.save_model(case, model := self.root / case)
            source = self.convert(model, f"{case}-trained", **options)
            (source / "config.json").unlink()
            served = self.only_config(model, f"{case}-config")
            own = {name: each for name, each in UNUSUAL.items() if name.startswith(case)}
            for name, degrees in ({f"{case}-{n}": d for n, d in DEGREES.items()} | own).items():
                self.add(name, served, model, {"source": source}, **degrees)
        for case in PUBLISHED:
            by_transformers.save_model(case, model := self.root / f"{case}-published")
            model = as_vllm_reads(case, model)
            self.add(f"{case}-published", model, model, tp=2)

    def add_options(self, bucket):
        tiny_model("llama", **WIDE).save_pretrained(model := self.root / "wide")
        source = self.convert(model, "wide-trained", to="megatron", tp=2)
        served = self.only_config(model, "wide-config")
        self.add("bucket", served, model, {"source": bucket.upload(source, "run")}, tp=2)
        shutil.rmtree(source / ".ray-reshard")  # A trainer leaves no checksums to be sampled.
        self.add("wide", model, model, {"source": source, "memory": "4MiB"}, tp=2)
        adapter = save_adapter(self.root / "adapter", model, random.Random(0))
        merged = self.convert(model, "merged", to="hf", adapter=adapter)
        self.add("adapter", model, merged, {"source": source, "adapter": adapter}, tp=2)

        fp8 = self.convert(model, "fp8", to="hf", quantize="fp8")
        scheme = json.loads((fp8 / "config.json").read_text())["quantization_config"]
        engine = {"hf_overrides": {"quantization_config": scheme}}
        self.add("fp8", model, fp8, {"source": source, "quantize": "fp8"}, engine=engine, tp=2)
        self.add("unstated-fp8", model, None, {"quantize": "fp8"})
        self.add("not-fp8", fp8, None, {"source": source})

        later = self.only_config(model, "later")
        tensors = load_file(model / "model.safetensors")
        save_file({n: 3 * t for n, t in tensors.items()}, later / "model.safetensors")
        step = {"reload": self.convert(later, "later-trained", to="megatron", tp=2)}
        self.add("reload", model, later, {"source": source}, more=step, tp=2)
        self.add("trainer", model, later, more={"trainer": model}, tp=2)
        later_fp8 = self.convert(later, "later-fp8", to="hf", quantize="fp8")
        self.add("trainer-fp8", fp8, later_fp8, more={"trainer": model, "quantize": "fp8"}, tp=2)

        other = shutil.copytree(model, self.root / "other")
        by_transformers.edit_config(other, {"rms_norm_eps": 0.5})
        self.add("other-config", model, None, {"source": other})
        tied = self.only_config(model, "tied-config", tie_word_embeddings=True)
        self.add("untied", tied, None, {"source": model})
        self.add("excluded", model, None, {"exclude": "*.1.mlp.down_proj.weight"}, tp=2)
        part = self.convert(model, "part", exclude="*.1.mlp.down_proj.weight")
        self.add("incomplete", model, None, {"source": part}, tp=2)
        critic = self.only_config(model, "critic")
        save_file(tensors | {"v_head.summary.bias": torch.ones(1)}, critic / "model.safetensors")
        self.add("selected", critic, model, {"exclude": "v_head.*"})
        self.add("option", model, None, {"tp": 2})

    def add_stored_copy_of_a_tied_head(self):
        """As the smaller models of Qwen3 are published."""
        tiny_model("qwen3", tie_word_embeddings=True).save_pretrained(model := self.root / "tied")
        source = self.convert(model, "tied-trained", to="megatron", tp=2)
        tensors = load_file(model / "model.safetensors")
        tensors["lm_head.weight"] = torch.clone(tensors["model.embed_tokens.weight"])
        save_file(tensors, model / "model.safetensors", {"format": "pt"})
        self.add("tied", model, model, {"source": source}, tp=2)


@pytest.fixture(scope="module", params=RELEASES)
def saved(request, tmp_path_factory, minio):
    """Start a release once, for all trials."""
    trials = Trials(tmp_path_factory.mktemp("loader"))
    trials.add_families()
    trials.add_options(minio.new_bucket())
    trials.add_stored_copy_of_a_tied_head()
    jobs = json.loads(json.dumps(trials.jobs, default=str))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in minio.environment.items():
            patch.setenv(name, value)
        vllm.run(request.param, jobs, trials.root, "vllm_loading.py")
    return trials.root / "saved"


@pytest.mark.parametrize("name", [*SAME, *(f"{case}-published" for case in PUBLISHED)])
def test_each_rank_has_the_parameters_of_the_default_loader(saved, name):
    if IS_SWEEP and vllm.failure(saved / name / "theirs"):
        pytest.skip("This release does not load the model by itself.")
    ours, theirs = (vllm.results_in(saved / name / side) for side in ("ours", "theirs"))
    assert [rank["digests"] for rank in ours] == [rank["digests"] for rank in theirs]


def test_a_rank_reads_only_its_share(saved):
    ranks = vllm.results_in(saved / "wide/ours")
    assert len(ranks) == 2
    assert all(rank["held"] <= rank["read"] <= 1.1 * rank["held"] for rank in ranks), ranks


@pytest.mark.parametrize(("name", "message"), REFUSED.items(), ids=REFUSED)
def test_weights_that_do_not_fit_the_served_model_are_refused(saved, name, message):
    assert not [*(saved / name / "ours").glob("rank-*.json")]
    last = vllm.failure(saved / name / "ours").splitlines()[-1]
    assert last.startswith("ray_reshard.core.errors.")
    assert re.search(message, last), last


def test_registering_imports_nothing_else_of_the_package(saved):
    imported = json.loads((saved.parent / "imported.json").read_text())
    assert imported == ["ray_reshard", "ray_reshard.serving", "ray_reshard.serving.vllm_loader"]
