"""Four releases of vLLM load our files into the tensors that they make of transformers' files.

The golden files have each family as it is usually tied. Here it is tied the other way. CI takes a
sample of the families, and `make vllm-sweep` all of them.
"""

import json
import os

import pytest

import ray_reshard
from tests.golden import notation
from tests.golden.making import by_transformers
from tests.golden.making.by_vllm import as_vllm_reads
from tests.support import tiny_models, vllm
from tests.support.tensors import assert_same_bits, load_whole

# vLLM itself cannot load these with the other tying.
AS_IT_IS = {
    *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_oss", "minimax_m2", "qwen3_next", "olmoe"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
    *("ernie4_5_moe", "deepseek_v4", "kimi_k25", "kimi_linear", "nemotron_h", "glm5_next"),
}
SAMPLE = (
    *("llama", "phi3", "gemma", "granite", "qwen3_moe", "mixtral", "glm4_moe", "deepseek_v3"),
    *("gpt_oss", "qwen3_5", "nemotron_h-latent", "kimi_linear", "deepseek_v4-published"),
    *("kimi_k25", "mistral3-latent"),
)
SWEEP = bool(os.getenv("SWEEP"))
CASES = notation.cases() if SWEEP else SAMPLE
UNUSUAL = [
    ("llama", {"num_hidden_layers": 6}, {"pp": 4}),
    ("qwen2", {"num_hidden_layers": 5}, {"pp": 4}),
    ("mixtral", {}, {"tp": 4}),
    ("phi3", {}, {"tp": 4}),
]


def trials(release):
    """Yield each case with changes to its config, and degrees."""
    for case in CASES:
        runs = [run for run in notation.runs(case) if run.startswith(f"vllm-{release} tp=2")]
        is_tied = notation.golden(case)["config"].get("tie_word_embeddings", False)
        if runs:
            as_it_is = case in AS_IT_IS or "-" in case
            changes = {} if as_it_is else {"tie_word_embeddings": not is_tied}
            yield case, changes, {"tp": 2, "pp": notation.options_of(max(runs)).get("pp", 1)}
    yield from (trial for trial in UNUSUAL if release != "0.20" or "pp" not in trial[2])


def name_of(release, case, _, degrees):
    return "-".join([release, case, *(f"{axis}{n}" for axis, n in degrees.items())])


TRIALS = [(release, *trial) for release in vllm.RELEASES for trial in trials(release)]
each_trial = pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: name_of(*trial))


# What transformers' code for a family has built in, and vLLM's takes from the config.
SIGMOID = {"experts.scoring_func": {"sigmoid"}}
COMPUTES = {
    "deepseek_v3": SIGMOID,
    "deepseek_v32": SIGMOID | {"indexer_rope_emb.is_neox_style": {True}},
    "deepseek_v4-wide": {"experts.scoring_func": {"sqrtsoftplus"}},
    "glm4_moe_lite": SIGMOID,
    "glm_moe_dsa": SIGMOID | {"indexer_rope_emb.is_neox_style": {False}},
    "glm5_next": SIGMOID,
    "kimi_k25": SIGMOID,
    "kimi_linear": SIGMOID,
    "minimax_m2": SIGMOID | {"rotary_emb.rotary_dim": {4}},
    "ministral3": {"llama_4_scaling_beta": {0.1}},
    "mistral3-latent": {},
}
FOR_VLLM_ALONE = {"topk_method", "scoring_func", "rotary_dim", "use_routing_bias"}
FOR_VLLM_ALONE |= {"index_topk_pattern", "first_k_dense_replace", "num_nextn_predict_layers"}
NEED_THEIR_CONFIG = ["ministral", "phi3"]
FROM_MEGATRON = ["deepseek_v3", "deepseek_v32", "glm_moe_dsa", "minimax_m2"]


def published(release):
    """Yield each case with its route to --to hf. CI has the newest release load them."""
    families = {family.name: family for family in ray_reshard.models().families}
    for case in notation.cases() if SWEEP else COMPUTES if release == vllm.RELEASES[-1] else ():
        if f"vllm-{release} tp=2" not in notation.runs(case):
            continue
        if case != "qwen3_vl_moe":  # vLLM takes its experts only as they are published.
            yield release, case, "direct"
        is_mapped = "megatron" in families[case.partition("-")[0]].judged
        is_derivable = is_mapped and "vision_config" not in notation.golden(case)["config"]
        if case in FROM_MEGATRON or (SWEEP and is_derivable and case not in NEED_THEIR_CONFIG):
            yield release, case, "megatron"


def publish(case, route, folder):
    """Convert a model whose config has only what transformers' own class knows, or none."""
    source = folder / "source"
    config, _ = by_transformers.save_model(case, source)
    known = tiny_models.default_values(config.get("text_config", config)["model_type"])
    unknown = dict.fromkeys(FOR_VLLM_ALONE - known.keys())
    if case not in by_transformers.CONFIGS:
        changes = {"text_config": unknown} if "text_config" in config else unknown
        by_transformers.edit_config(source, changes)
    if route == "megatron":
        ray_reshard.convert(source, source := folder / "megatron", to="megatron")
        for file in source.rglob("config.json"):
            file.unlink()
    ray_reshard.convert(source, folder / "hf", to="hf")
    return folder / "hf"


PUBLISHED = [one for release in vllm.RELEASES for one in published(release)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Return a function from a trial to its folder. A release is started once, for all of them."""
    root, done = tmp_path_factory.mktemp("vllm"), set()

    def judge(release):
        jobs = []
        for case, changes, degrees in trials(release):
            at = root / name_of(release, case, changes, degrees)
            by_transformers.save_model(case, at / "model", **changes)
            ray_reshard.convert(at / "model", at / "ours", to=f"vllm-{release}", **degrees)
            jobs.append(vllm.job(as_vllm_reads(case, at / "model"), at / "theirs", **degrees))
            jobs.append(vllm.job(at / "ours", at / "loaded", "sharded_state", **degrees))
        for case, route in (key[1:] for key in PUBLISHED if key[0] == release):
            at = root / name_of(release, case, route, {route: ""})
            jobs.append(vllm.job(publish(case, route, at), at / "loaded", tp=2))
        vllm.run(release, jobs, root)

    def folder_of(trial):
        if trial[0] not in done:
            done.add(trial[0])
            judge(trial[0])
        return root / name_of(*trial)

    return folder_of


def saved(folder):
    assert not vllm.failure(folder), vllm.failure(folder)
    assert vllm.ranks_in(folder), folder
    return vllm.ranks_in(folder)


def settings(folder):
    return json.loads((folder / "settings.txt").read_text())


@each_trial
def test_vllm_loads_our_files_into_the_same_tensors(folders, trial):
    theirs, loaded = (saved(folders(trial) / name) for name in ("theirs", "loaded"))
    weights = load_whole(folders(trial) / "model")
    for expected, actual in zip(theirs, loaded, strict=True):
        assert {key: actual[key].shape for key in actual} == {
            k: expected[k].shape for k in expected
        }
        assert_same_bits(vllm.comparable(actual, weights), vllm.comparable(expected, weights))
    assert settings(folders(trial) / "loaded") == settings(folders(trial) / "theirs")


@each_trial
def test_what_vllm_saves_becomes_the_model_again(folders, trial, tmp_path):
    release, case, *_ = trial
    options = {"source_release": release} if case in vllm.ALIKE_IN_KEYS else {}
    if any(key.endswith(".A") for key in saved(folders(trial) / "theirs")[0]):
        with pytest.raises(ray_reshard.ReshardError, match="cannot be had back"):
            ray_reshard.convert(folders(trial) / "theirs", tmp_path, to="hf")
        return
    ray_reshard.convert(folders(trial) / "theirs", tmp_path, to="hf", **options)
    assert_same_bits(load_whole(tmp_path), load_whole(folders(trial) / "model"))


@pytest.mark.parametrize(("release", "case", "route"), PUBLISHED)
def test_a_published_config_has_what_vllm_needs(folders, release, case, route):
    loaded = folders((release, case, route, {route: ""})) / "loaded"
    keys = saved(loaded)[0].keys()
    if route == "direct" or case in FROM_MEGATRON:
        golden = notation.runs(case)[f"vllm-{release} tp=2"]["tensors"]
        assert keys == {key.partition("[")[0] for key in notation.unfolded(golden)}
    found = settings(loaded)
    for ending, expected in COMPUTES.get(case, {}).items():
        assert {found[key] for key in found if key.endswith(ending)} == expected, ending
