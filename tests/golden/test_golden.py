"""The command against what the real frameworks store. A round trip would cancel a wrong axis."""

import json
import re

import pytest

import ray_reshard
from tests.golden import notation
from tests.golden.stored import load_dcp, save_as
from tests.support import vllm
from tests.support.tensors import assert_same_bits, load_whole

RUNS = [(case, run) for case in notation.cases() for run in notation.runs(case)]
# Transformer Engine's layers keep a norm inside the next linear layer, and need a GPU.
ONLY_IN_TRANSFORMER_ENGINE = re.compile(
    r".*\.(layer_norm_weight|(input|pre_mlp|q|kv)_layernorm\.weight)"
)
# Megatron's own layers cut the projections to a latent, Bridge cuts MiniMax's norms, and experts
# with biases are never cut.
CUT_OTHERWISE = re.compile(r"_down_proj|^minimax_m2 .*[qk]_layernorm|^gpt_oss .*\.experts\.")


def each_run(*frameworks):
    runs = [one for one in RUNS if one[1].startswith(frameworks)]
    return pytest.mark.parametrize(("case", "run"), runs)


def convert(source, target, **options):
    ray_reshard.convert(source, target, **options)
    return target


def written(case, run, folder):
    options = notation.options_of(run)
    return convert(notation.save_model(folder / "model", case), folder / "out", **options)


def expected(case, run):
    """Return the tensors of each rank, and the chunks of a framework that stores whole tensors."""
    saved, options = notation.runs(case)[run], notation.options_of(run)
    count = options["tp"] if run.startswith("vllm") else 1
    ranks = [notation.held_by(n, saved["tensors"], notation.weights(case)) for n in range(count)]
    if stages := notation.unfolded(saved.get("stages", {})):
        ranks = [
            {key: rank[key] for key in rank if str(stage) in str(stages[notation.module_of(key)])}
            for stage in range(options["pp"])
            for rank in ranks
        ]
    chunks = notation.unfolded(saved.get("chunks", {}))
    return ranks, {name: notation.shape_of(counts) for name, counts in chunks.items()}


@each_run("vllm")
def test_each_rank_holds_what_vllm_holds(case, run, tmp_path):
    ours = vllm.ranks_in(written(case, run, tmp_path))
    for actual, theirs in zip(ours, expected(case, run)[0], strict=True):
        assert_same_bits(actual, theirs)


@each_run("torchtitan")
def test_the_tensors_are_those_of_torchtitans_model(case, run, tmp_path):
    tensors, _ = load_dcp(written(case, run, tmp_path))
    (theirs,), _ = expected(case, run)
    # A model that does not balance its load has no such bias, and ignores it.
    spare = [name for name in tensors.keys() - theirs.keys() if "expert_bias" in name]
    assert not any(tensors.pop(name).any() for name in spare)
    assert_same_bits(tensors, theirs)


@each_run("megatron")
def test_the_tensors_and_their_chunks_are_megatrons(case, run, tmp_path):
    tensors, chunks = load_dcp(written(case, run, tmp_path) / "release")
    (theirs,), their_chunks = expected(case, run)
    assert all(map(ONLY_IN_TRANSFORMER_ENGINE.fullmatch, tensors.keys() - theirs.keys()))
    assert_same_bits({name: tensors[name] for name in theirs}, theirs)
    for name, counts in their_chunks.items():
        if not CUT_OTHERWISE.search(f"{case} {name}"):
            assert chunks[name] == without_the_gates_cut(name, counts, theirs), name


def without_the_gates_cut(name, counts, tensors):
    """Megatron cuts the gate's rows and the others apart. Chunks load wherever they begin."""
    module, _, leaf = name.rpartition("linear_fc1.")
    if leaf not in ("weight", "bias"):
        return counts
    axis = len(counts) - 1 - (leaf == "weight")
    branches = tensors[name].shape[axis] // tensors[f"{module}linear_fc2.weight"].shape[-1]
    return (*counts[:axis], counts[axis] // branches, *counts[axis + 1 :])


@each_run("vllm", "torchtitan", "megatron", "state_dict")
def test_what_the_framework_saves_becomes_what_transformers_saves(case, run, tmp_path):
    framework = re.match(r"[a-z_]+", run)[0]
    saved = save_as(framework, tmp_path / "saved", *expected(case, run), notation.options_of(run))
    (saved / "config.json").write_text(json.dumps(notation.golden(case)["config"]))
    is_ambiguous = framework == "vllm" and case in vllm.ALIKE_IN_KEYS
    release = run.split()[0] if is_ambiguous else None
    if any(key.endswith(".A") for key in notation.runs(case)[run]["tensors"]):
        with pytest.raises(ray_reshard.ReshardError, match=r"-exp\(A_log\)"):
            convert(saved, tmp_path / "hf", to="hf")
        saved = written(case, run, tmp_path)  # Ours have the original beside them.
    result = convert(saved, tmp_path / "hf", to="hf", source_release=release)
    assert_same_bits(load_whole(result), notation.weights(case))


@pytest.mark.parametrize("framework", ["vllm", "torchtitan"])
def test_a_family_is_listed_as_judged_if_the_framework_made_its_golden_file(framework):
    listed = {info.name for info in ray_reshard.models().families if framework in info.judged}
    assert listed == {case.partition("-")[0] for case, run in RUNS if run.startswith(framework)}
