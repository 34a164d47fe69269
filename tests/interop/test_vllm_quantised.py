"""vLLM loads what we quantise, and what it then holds is off by just the errors that we reported.

CI takes a sample of the families, and `make quantised-sweep` all that vLLM has.
"""

import json
import os
from collections import defaultdict
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.model.serving import experts_module
from ray_reshard.options import SCHEMES
from tests.golden import notation
from tests.golden.making import by_transformers
from tests.golden.making.by_vllm import as_vllm_reads
from tests.support import tiny_models, vllm

RELEASE = os.getenv("RELEASE", vllm.RELEASES[-1])
WIDTHS = ("intermediate_size", "intermediate_size_mlp", "shared_intermediate_size")
EXPERT_WIDTHS = ("moe_intermediate_size", "shared_expert_intermediate_size")
EXPERT_WIDTHS += ("moe_shared_expert_intermediate_size",)
HEADS = ("num_attention_heads", "num_key_value_heads", "linear_num_heads")
HEADS += ("linear_num_key_heads", "linear_num_value_heads")
HEAD_SIZES = ("head_dim", "global_head_dim", "v_head_dim", "linear_head_dim")
HEAD_SIZES += ("linear_key_head_dim", "linear_value_head_dim")
COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
RANKS = ("q_lora_rank", "kv_lora_rank", "o_lora_rank", "hidden_size_per_layer_input")


def sizes(block, width):
    return {
        **dict.fromkeys(("hidden_size", "moe_latent_size", *EXPERT_WIDTHS), 2 * block),
        **dict.fromkeys(WIDTHS, width),
        **dict.fromkeys((*HEADS, *COUNTS), 2),
        **dict.fromkeys((*HEAD_SIZES, *RANKS), block),
        **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim"), block),
        **dict.fromkeys(("mamba_num_heads", "mamba_n_heads"), 4),
        **dict.fromkeys(("mamba_head_dim", "mamba_d_head"), block),
        **dict.fromkeys(("mamba_d_state", "ssm_state_size", "index_head_dim"), 128),
        "qk_head_dim": 2 * block,
    }


SIZES = {"whole": sizes(128, 256), "ragged": sizes(96, 320)}


class Trial(NamedTuple):
    case: str
    size: str
    scheme: str
    skipped: str = ""

    def __str__(self):
        return "-".join([*self[:3], *["skipping"] * bool(self.skipped)])


def every_trial(case):
    yield from (Trial(case, size, scheme) for size in SIZES for scheme in SCHEMES)
    yield from (Trial(case, "whole", scheme, "*layers.1") for scheme in ("fp8", "int4"))


# GPT-2 is refused whole, and the others differ from one that is here only in their sizes or ties.
LEFT_OUT = ("gpt2", "llama-tied", "olmoe-square", "kimi_linear-wide", "deepseek_v4-wide")
LEFT_OUT += ("mistral3-latent",)
SERVED = [c for c in notation.cases() if f"vllm-{RELEASE} tp=2" in notation.runs(c)]
WITHOUT_FAMILY = ["granitemoeshared", "cohere2_moe"]
SAMPLE = [
    Trial("mistral3", "whole", "fp8"),
    *(Trial("granitemoeshared", "whole", scheme) for scheme in ("fp8", "nvfp4")),
    *(Trial("llama", "ragged", scheme) for scheme in SCHEMES),
    *(Trial("qwen3_moe", "ragged", scheme) for scheme in ("int8", "mxfp4")),
    *(Trial("granitemoe", "whole", scheme) for scheme in SCHEMES),
    *(Trial("qwen3_5_moe", "whole", scheme) for scheme in ("fp8", "nvfp4")),
    *(Trial("deepseek_v32", "whole", scheme) for scheme in ("fp8", "int4")),
    *(Trial("deepseek_v4-published", "whole", scheme) for scheme in ("fp8",)),
    *(Trial("qwen3_vl_moe", "whole", scheme, "*layers.1") for scheme in ("fp8", "int4")),
    *(Trial("gpt_oss", "whole", scheme) for scheme in ("fp8-channel", "mxfp4")),
]
TRIALS = SAMPLE
if os.getenv("SWEEP"):
    CASES = [case for case in SERVED if case not in LEFT_OUT] + WITHOUT_FAMILY
    TRIALS = [trial for case in CASES for trial in every_trial(case)]


def uneven_weights(shapes):
    """Branches and blocks differ in magnitude, so that one with another's scale shows."""
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        if notation.INTEGERS.fullmatch(name):
            weights[name] = np.zeros(shape, np.int64)
            continue
        values = rng.standard_normal(shape, np.float32) * rng.uniform(0.01, 0.1)
        for axis, length in enumerate(shape):
            steps = rng.uniform(0.5, 2, length // 32 + 1).repeat(32)[:length].astype(np.float32)
            values *= steps.reshape(-1, *[1] * (len(shape) - axis - 1))
        weights[name] = np.asarray(values).astype(ml_dtypes.bfloat16)
    return weights


def source_of(case, size, folder):
    defaults = tiny_models.default_values(case.partition("-")[0])
    has = defaults.get("text_config", defaults) | by_transformers.CASES.get(case, {})
    changes = {key: n for key, n in SIZES[size].items() if has.get(key)}
    if has.get("kv_lora_rank") and "head_dim" in changes and "qk_rope_head_dim" in changes:
        is_rotary = has["head_dim"] == has["qk_rope_head_dim"]
        changes["head_dim"] = changes["qk_rope_head_dim" if is_rotary else "qk_head_dim"]
    if has.get("num_key_value_heads") == 1:  # DeepSeek-V4 rotates a part of its one head.
        del changes["num_key_value_heads"]
        changes.pop("qk_rope_head_dim", None)
        changes["head_dim"] = 128  # vLLM builds its cache for no ragged size.
    if "head_dim" in has and not has["head_dim"] and not has.get("kv_lora_rank"):
        changes["head_dim"] = SIZES[size]["head_dim"]
    if case == "qwen2_5_vl":
        eighth = SIZES[size]["head_dim"] // 8
        sections = {"mrope_section": [2 * eighth, eighth, eighth]}
        changes["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4} | sections
    by_transformers.save_model(case, folder / "saved", uneven_weights, **changes)
    # vLLM takes Qwen3-VL's stacks only as they are published.
    saved = as_vllm_reads(case, folder / "saved") if case == "qwen3_vl_moe" else folder / "saved"
    ray_reshard.convert(saved, folder / "source", to="hf")
    return folder / "source"


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Return each selected trial's folder, with our report or our refusal. vLLM starts once."""
    root, jobs, found = tmp_path_factory.mktemp("quantised"), [], {}
    models = defaultdict(list)
    for item in request.session.items:
        if item.module is request.module:
            models[item.callspec.params["trial"][:2]].append(item.callspec.params["trial"])

    def add(task, model, degrees):
        more = {"task": task, "dtype": "bfloat16"}
        jobs.extend(vllm.job(model, f"{model}.tp{tp}", tp=tp) | more for tp in degrees)

    for (case, size), trials in models.items():
        source = source_of(case, size, root / f"{case}-{size}")
        add("reference", source, (1, 2))
        for trial in trials:
            at, skipped = source.with_name(str(trial)), [trial.skipped] * bool(trial.skipped)
            try:
                report = ray_reshard.convert(
                    source, at, to="hf", quantize=trial.scheme, skip_quantize=skipped
                )
                add("compare", at, degrees_of(report))
            except UnsupportedError as refusal:
                report = refusal
            found[trial] = at, report
    vllm.run(RELEASE, jobs, root, "vllm_quantised.py")
    return found


def degrees_of(report):
    return {1, 2} & {*(report.quantization.tp or [1])}


def errors_in_vllm(folder, tp):
    for saved in (folder.with_name(f"source.tp{tp}"), f"{folder}.tp{tp}"):
        assert not vllm.failure(saved), vllm.failure(saved)
    squares = defaultdict(lambda: np.zeros(2))
    for rank in range(tp):
        file = folder.with_name(f"{folder.name}.tp{tp}") / f"rank-{rank}.json"
        for name, pair in json.loads(file.read_text()).items():
            squares[name] += pair
    return {name: np.sqrt(error / max(size, 1e-30)) for name, (error, size) in squares.items()}


@pytest.mark.parametrize("trial", TRIALS, ids=str)
def test_what_vllm_loads_has_the_errors_that_we_reported(results, trial):
    folder, report = results[trial]
    if isinstance(report, UnsupportedError):
        assert not folder.exists()
        assert "Use --quantize" in str(report)
        assert (trial.size, trial.scheme) == ("ragged", "fp8"), report
        return
    if trial.size == "whole" and trial.case not in WITHOUT_FAMILY:
        assert 2 in degrees_of(report) or is_whole_only_at_tp_1(trial)
    reported = report.relative_errors
    for tp in degrees_of(report):
        measured, seen = errors_in_vllm(folder, tp), set()
        for name, error in measured.items():
            own = [name] if name in reported else experts_in(name, reported)
            bounds = [reported[each] for each in own] or [0]
            assert 0.97 * min(bounds) <= error <= 1.03 * max(bounds), (tp, name, error, bounds)
            seen.update(own)
        assert seen == reported.keys()


def experts_in(name, reported):
    """Return the weights that a stack of the source became."""
    if not name.endswith(("_proj", "put_linear.weight")) or "shared" in name:
        return []
    module = experts_module(name.removesuffix(".weight"))
    is_down = name.endswith(("down_proj", "output_linear.weight"))
    return [n for n in reported if n.startswith(f"{module}.") and ("down_proj" in n) == is_down]


def is_whole_only_at_tp_1(trial):
    """A rank's rows for Mamba's time steps are no whole block, and one group cannot be cut."""
    if trial.case in ("nemotron_h-latent", "granitemoehybrid-dense"):
        return True
    return trial.scheme == "fp8" and trial.case in ("nemotron_h", "granitemoehybrid")
