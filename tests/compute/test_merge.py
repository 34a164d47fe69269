"""`merge` against mergekit's recorded results and the papers' formulas in numpy."""

import json

import numpy as np
import pytest
import yaml

import ray_reshard
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    LayoutError,
    StorageError,
    TargetError,
    UsageError,
)
from ray_reshard.planner import parts, reductions, tiles
from ray_reshard.runtime import copying
from tests.support.command import run
from tests.support.merges import CASES, RECORDED, has_base, peer_models, tuned
from tests.support.quantised import (
    BF16,
    FORMS,
    adapter_for,
    meaning,
    quantised,
    with_adapter,
)
from tests.support.tensors import assert_same_bits, load_file, load_whole, save_file

BASE, MODELS, CONFIG = tuned(2, BF16, layers=2)
METHODS = ["task-arithmetic", "ties", "dare", "dare-ties", "slerp"]


def merged(sources, base, method, **options):
    return ray_reshard.load(
        sources, method=method, base=base if has_base(method) else None, **options
    )


def ties(base, models, weights, density):
    """All magnitudes that equal the threshold are kept."""
    base, terms = base.astype("f4"), []
    for model, weight in zip(models, weights, strict=True):
        delta = model.astype("f4") - base
        least = np.sort(abs(delta).ravel())[-max(1, int(density * delta.size))]
        terms.append(np.where(abs(delta) >= least, delta, 0) * np.float32(weight))
    agrees = np.sign(terms) == np.where(sum(terms) >= 0, 1, -1)
    share = sum(mask * np.float32(weight) for mask, weight in zip(agrees, weights, strict=True))
    return base + sum(terms * agrees) / np.where(share == 0, 1, share)


@pytest.mark.parametrize("number", range(len(CASES)))
def test_results_are_mergekits(bench, number):
    (base, models, config), case, recorded = peer_models(), CASES[number], load_file(RECORDED)
    sources = [bench.source(model, config) for model in models[: len(case["weights"])]]
    found = merged(sources, bench.source(base, config), **case)
    assert found.keys() == base.keys()
    for name, array in found.items():
        np.testing.assert_allclose(array, recorded[f"{number}/{name}"], 1e-6, 3e-8, err_msg=name)


def test_ties_on_bf16_is_the_sorting_one_rounded_once(bench, tmp_path):
    base, *sources = (bench.source(each, CONFIG) for each in (BASE, *MODELS))
    options = ["--method", "ties", "--base", base, "--weights", "1,0.4", "--density", 0.3]
    run("merge", *sources, tmp_path / "out", *options)
    expected = {n: ties(BASE[n], [m[n] for m in MODELS], [1, 0.4], 0.3).astype(BF16) for n in BASE}
    assert_same_bits(load_whole(tmp_path / "out"), expected)
    plan = json.loads(run("merge", *sources, tmp_path / "x", *options, "--plan", "--json").stdout)
    assert plan["first_pass_bytes"] // sum(array.nbytes for array in BASE.values()) == 2 * 3


def test_the_linear_merge_is_the_average(bench, tmp_path):
    sources, out = [bench.source(model, CONFIG) for model in MODELS], tmp_path / "out"
    ray_reshard.average(sources, out, weights=[1, 3])
    assert ray_reshard.merge(sources, out, weights=[1, 3]).already_done


def test_dare_drops_at_random_and_keeps_the_l1_norm(bench):
    rng = np.random.default_rng(0)
    delta = rng.normal(0, 1, (300, 1500)).astype("f4")
    base, model = (bench.source({"a": each, "b": each.copy()}) for each in (0 * delta, delta))
    first = merged([model], base, "dare", density=0.3)
    kept = first["a"] != 0
    scale = abs(delta).sum(dtype="f8") / abs(delta[kept]).sum(dtype="f8")
    np.testing.assert_allclose(first["a"], delta * kept * scale, 1e-6)
    others = [
        first["b"],
        merged([model], base, "dare", density=0.3, seed=1)["a"],
        merged([model] * 2, base, "dare", density=0.3, weights=[0, 1])["a"],
        *(np.roll(kept, shift, axis) for shift in (1, 2, 1024) for axis in (0, 1)),
    ]
    assert kept.mean() == pytest.approx(0.3, abs=0.003)
    assert [(kept & (other != 0)).mean() for other in others] == pytest.approx([0.09] * 9, abs=2e-3)
    for axis, length in enumerate(kept.shape):
        assert kept.mean(axis).std() == pytest.approx((0.21 / length) ** 0.5, rel=0.15)


def test_dare_ties_adds_what_agrees_of_dares_terms(bench):
    rng = np.random.default_rng(0)
    base = bench.source({"w": np.zeros((50, 70), "f4")})
    sources = [bench.source({"w": rng.normal(0, 1, (50, 70)).astype("f4")}) for _ in range(2)]
    terms = np.array([merged(sources, base, "dare", weights=w)["w"] for w in ([2, 0], [0, 1])])
    expected = (terms * (np.sign(terms) == np.sign(terms.sum(0)))).sum(0)
    np.testing.assert_array_equal(merged(sources, base, "dare-ties", weights=[2, 1])["w"], expected)


@pytest.mark.parametrize("method", METHODS)
def test_bits_depend_on_neither_forms_nor_cuts_nor_memory_nor_a_resume(
    bench, tmp_path, monkeypatch, method
):
    plain = [bench.source(each, CONFIG) for each in (BASE, *MODELS)]
    expected = merged(plain[1:], plain[0], method)
    for forms in (
        [{"to": "dcp", "fsdp": 3}, {"tp": 2, "pp": 2, "fuse": True}, {"to": "megatron"}],
        [{"to": "megatron", "tp": 2}] * 3,
        [{"fuse": True}] * 3,
    ):
        base, *sources = (bench.convert(p, **form) for p, form in zip(plain, forms, strict=True))
        assert_same_bits(merged(sources, base, method), expected)
    monkeypatch.setattr(reductions, "_ELEMENTS_PER_TASK", 10_000)
    monkeypatch.setattr(tiles, "_TILE_ELEMENTS", 3000)
    monkeypatch.setattr(parts, "part_size", lambda size: 32 << 10)
    options = {"method": method, "base": base if has_base(method) else None, "tp": 2}
    run_job, left = copying._Job.__call__, iter([True])

    def stopping(job):
        if not next(left, False):
            raise StorageError("The disk is gone.")
        return run_job(job)

    with monkeypatch.context() as patch:
        patch.setattr(copying._Job, "__call__", stopping)
        with pytest.raises(StorageError):
            ray_reshard.merge(sources, tmp_path / "out", memory="1MiB", **options)
    ray_reshard.merge(sources, tmp_path / "out", **options)
    assert_same_bits(ray_reshard.load(tmp_path / "out"), expected)


@pytest.mark.parametrize("method", METHODS)
def test_rows_that_are_longer_than_a_tile_may_be_cut(bench, monkeypatch, method):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(0, 1, (2, 70_002)).astype(BF16) for _ in range(3)]
    base, *sources = (bench.source({"w": array}) for array in arrays)
    expected = merged(sources, base, method)["w"]
    monkeypatch.setattr(tiles, "_TILE_ELEMENTS", 200)
    layout = {"mesh": {"x": 2}, "rules": [{"match": "w", "shard": [None, "x"]}]}
    halves = [merged(sources, base, method, layout=layout, rank=n)["w"] for n in (0, 1)]
    assert_same_bits({"w": np.concatenate(halves, 1)}, {"w": expected})


def test_sources_may_be_adapters_or_quantised_and_so_may_the_result(bench, tmp_path):
    form = next(iter(FORMS.values()))
    stored, config = quantised(form, layers=2)
    base, lora = bench.source(BASE, CONFIG), adapter_for(BASE, tmp_path / "lora")
    sources, options = [bench.source(stored, config), lora], {"weights": [0.5, 2]}
    found = merged(sources, base, "task-arithmetic", dtype="fp32", **options)
    values, adapted = meaning(form, stored), with_adapter(BASE, lora)
    for name, array in found.items():
        start = BASE[name].astype("f4")
        expected = start + 0.5 * (values[name] - start) + 2 * (adapted[name] - start)
        np.testing.assert_allclose(array, expected, 1e-5, 1e-6)
    ray_reshard.merge(
        [lora, lora], tmp_path / "twice", method="ties", base=base, density=1, to="hf"
    )
    ray_reshard.merge([lora, lora], tmp_path / "arc", method="slerp", base=base, to="hf")
    for folder in ("twice", "arc"):
        assert ray_reshard.diff(base, tmp_path / folder, adapter=lora, rtol=2**-7, atol=1e-7).equal
        assert not (tmp_path / folder / "adapter_config.json").exists()
    ray_reshard.merge(sources, tmp_path / "small", method="dare", base=base, quantize="int8", tp=2)
    exact = merged(sources, base, "dare", dtype="fp32")
    for name, array in ray_reshard.load(tmp_path / "small", dequantize=True, dtype="fp32").items():
        assert np.linalg.norm(array - exact[name]) < 0.02 * np.linalg.norm(array)


def test_the_copies_of_a_tied_weight_stay_equal_and_a_wrapper_changes_nothing(bench):
    config, embedding = CONFIG | {"tie_word_embeddings": True}, "model.embed_tokens.weight"
    models = [m | {"lm_head.weight": m[embedding].copy()} for m in (BASE, *MODELS)]
    base, *sources = (bench.source(model, config) for model in models)
    found = merged(sources, base, "dare")
    assert found["lm_head.weight"].tobytes() == found[embedding].tobytes()
    base, *sources = (bench.source({f"module.{n}": m[n] for n in m}, config) for m in models)
    wrapped = merged(sources, base, "dare")
    assert_same_bits({n.removeprefix("module."): array for n, array in wrapped.items()}, found)


@pytest.mark.parametrize("method", METHODS)
def test_odd_tensors_stay_and_what_is_not_finite_is_refused(bench, method):
    same = {
        "mask": np.array([[0, -np.inf], [0, 0]], "f4"),
        "ids": np.arange(3),
        "scalar": np.array(2.5, "f2"),
        "empty": np.zeros((0, 4), "f4"),
        "double": np.array([1 / 3, 1e-60]),
    }
    base = bench.source(same | {"w": np.zeros(500, "f4")})
    good = bench.source(same | {"w": np.ones(500, BF16)})
    found = merged([good, good], base, method)
    assert_same_bits({name: found[name] for name in same}, same)
    for place, value in enumerate((np.nan, np.inf, np.nan)):
        bad = bench.source(same | {"w": np.where(np.arange(500) == place, value, 1).astype("f4")})
        with pytest.raises(DamagedCheckpointError, match=rf"'w' of {bad}/.*NaN or infinity"):
            merged([good, bad], base, method, **{"density": 0.01} if "dare" in method else {})


def test_what_cannot_be_meant_is_refused_by_name(bench, tmp_path):
    base, one, two = (bench.source(each, CONFIG) for each in (BASE, *MODELS))
    out, with_base = tmp_path / "out", {"method": "ties", "base": base}
    for sources, options, message in (
        ([one, two], {"method": "ties"}, "ties.*--base"),
        ([one, two], {"method": "slerp", "base": base}, "slerp has no use for --base"),
        ([one, two], {"base": base}, "linear has no use for --base"),
        ([one, adapter_for(BASE, tmp_path / "lora")], {}, "is an adapter.*--base"),
        ([one], {}, "two sources or more"),
        ([one, two, one], {"method": "slerp"}, "two sources, and was given 3"),
        ([one, two], {"method": "della"}, "method"),
        ([one, two], {"density": 0.5}, "drop --density"),
        ([one], with_base | {"seed": 1}, "drop --seed"),
        ([one], with_base | {"density": 0}, "--density"),
        ([one], with_base | {"density": float("nan")}, "--density"),
        ([one], with_base | {"weights": [1, 1]}, "--weights has 2"),
        ([one, two], with_base | {"weights": [2, -1]}, "negative"),
        ([one], with_base | {"method": "dare", "weights": [float("inf")]}, "finite"),
        ([one], with_base | {"to": "delta"}, "--to delta: --base would name both"),
        ([one], with_base | {"to": "peft"}, "--to peft"),
    ):
        with pytest.raises(UsageError, match=message):
            ray_reshard.merge(sources, out, **options)
    for other in (
        bench.source(*tuned(0, BF16, layers=3)[::2]),
        bench.source(BASE, CONFIG | {"rope_theta": 5e5}),
    ):
        with pytest.raises(LayoutError, match=str(other)):
            ray_reshard.merge([one], out, method="ties", base=other)
    with pytest.raises(TargetError, match="never changed"):
        ray_reshard.merge([one], base, overwrite=True, **with_base)
    assert not out.exists()


def test_a_delta_may_be_a_source_of_a_merge_and_of_stats(bench):
    base, one, two = (bench.source(each, CONFIG) for each in (BASE, *MODELS))
    delta = bench.convert(one, to="delta", base=two)
    assert_same_bits(merged([delta, two], base, "ties"), merged([one, two], base, "ties"))
    found, expected = ray_reshard.stats([delta, one]).checkpoints
    assert found.tensors == expected.tensors


def test_a_job_merges_each_step_with_other_models(bench, tmp_path):
    for name, model in (("base", BASE), ("step_7", MODELS[0]), ("other", MODELS[1])):
        save_file(tmp_path / name / "model.safetensors", model)
    job = {"source": "step_{step}", "merge_with": ["other"], "method": "ties", "base": "base"}
    job["targets"] = [{"path": "out_{step}", "density": 0.2, "weights": [2, 1]}]
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    assert [ray_reshard.run(file).converted for _ in range(2)] == [1, 0]
    expected = {n: ties(BASE[n], [m[n] for m in MODELS], [2, 1], 0.2).astype(BF16) for n in BASE}
    assert_same_bits(load_whole(tmp_path / "out_7"), expected)
    file.write_text(yaml.safe_dump(job | {"base": None}))
    with pytest.raises(UsageError, match=r"job\.yaml.*--base"):
        ray_reshard.run(file)
