"""`stats` against numpy, in any layout and across the steps of a run."""

import json
import math

import ml_dtypes
import numpy as np
import pytest
import yaml

import ray_reshard
from ray_reshard.core.errors import DamagedCheckpointError, UsageError
from ray_reshard.planner import reductions, tiles
from tests.support.command import run
from tests.support.quantised import BF16, FORMS, floats, meaning, quantised
from tests.support.runs import SPIKE, diverging_run
from tests.support.shared import shared_path
from tests.support.tensors import load_file, save_file


def assert_figures(found, arrays):
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        values = (abs(array) if array.dtype.kind == "c" else array).astype("f8").ravel()
        finite, own = values[np.isfinite(values)], found[name]
        counts = [test(values).sum() for test in (np.isnan, np.isinf, np.logical_not)]
        assert [own.nan, own.inf, own.zeros, own.elements] == [*counts, array.size], name
        assert own.max_abs == abs(finite).max(initial=0), name
        assert own.norm == pytest.approx(math.sqrt(math.fsum(finite**2)), 1e-14, 0), name
        mean = math.fsum(finite) / max(1, finite.size)
        assert own.mean == pytest.approx(mean, abs=1e-15 * own.max_abs), name


def tensors_of(source, **options):
    (checkpoint,) = ray_reshard.stats(source, **options).checkpoints
    return checkpoint.tensors


def test_every_kind_of_tensor(bench):
    rng, arrays = np.random.default_rng(0), {}
    for dtype in (BF16, "f2", "f4", "f8", ml_dtypes.float8_e5m2):
        for shape in ((3, 2100), (5, 1025), (9, 128), (4, 6, 3, 3), (129,)):
            array = rng.normal(0, 1, shape) * (rng.random(shape) < 0.9)
            array.flat[rng.choice(array.size, 5)] = np.nan, np.nan, np.inf, -np.inf, -0.0
            arrays[f"{np.dtype(dtype)}{shape}"] = array.astype(dtype)
    arrays |= {
        "scalar": np.array(-2.5, "f4"),
        "empty": np.zeros((0, 3), "f4"),
        "all NaN": np.full(7, np.nan, "f4"),
        "tiny": np.full(2000, 1e-44, "f4"),
        "huge": np.full(2000, -3e38, "f4"),
        "past float32": np.array([1e100, -1e-200, 5e-324]),
        "steps": np.array([0, 1 << 40, -3]),
        "mask": np.array([True, False, True]),
        "phases": np.array([3 + 4j, 0], "c8"),
    }
    assert_figures(tensors_of(bench.source(arrays)), arrays)
    assert tensors_of(bench.source({"w": np.full(9, 1.7e308)}))["w"].max_abs == 1.7e308


def test_figures_depend_on_neither_cuts_nor_memory(bench, monkeypatch):
    arrays, config = floats(dtype="f4", layers=1, ffn=2500)
    source = bench.source(arrays, config)
    assert_figures(expected := tensors_of(source), arrays)
    others = [bench.convert(source, **form) for form in ({"tp": 2}, {"to": "dcp", "fsdp": 3})]
    monkeypatch.setattr(reductions, "_ELEMENTS_PER_TASK", 50_000)
    monkeypatch.setattr(tiles, "_TILE_ELEMENTS", 100)
    assert [tensors_of(other, memory="64KiB") for other in others] == [expected] * 2
    assert [*tensors_of(source, include=["*q_proj*"])] == ["model.layers.0.self_attn.q_proj.weight"]


def test_the_optimizers_state_has_figures(tmp_path):
    folder = shared_path("fixtures/torch/dcp_fsdp2_3ranks_adamw")
    found, expected = tensors_of(folder / "src"), load_file(folder / "full.safetensors")
    assert_figures(found, expected)
    assert {own.optimizer for name, own in found.items() if "exp_avg" in name} == {True}
    moment = "optimizer.state.w.exp_avg"
    for part, name, value in (
        ("pytorch_model_fsdp_0", "model.w", 1),
        ("optimizer_0", moment, np.inf),
    ):
        save_file(file := tmp_path / f"{part}.safetensors", {name: np.full(3, value, "f4")})
        ray_reshard.convert(file, tmp_path / "trainer/checkpoint-5" / part, to="dcp")
    save_file(tmp_path / "trainer/model.safetensors", {"w": np.ones(3, "f4")})
    result = ray_reshard.stats(tmp_path / "trainer")
    assert [each.step for each in result.checkpoints] == [5, None]
    assert result.first_not_finite.tensors == [moment]


def test_quantised_weights_count_for_what_they_mean(bench, caplog):
    stored, config = quantised(form := FORMS["int4"], layers=1)
    assert_figures(tensors_of(bench.source(stored, config)), meaning(form, stored))
    stored[scale := "model.layers.0.mlp.up_proj.weight_scale"][0, 0] = np.nan
    assert ray_reshard.stats(bench.source(stored, config)).first_not_finite.tensors == [scale]
    assert "stored codes and scales" in caplog.text


@pytest.mark.parametrize(
    "pattern", ["checkpoint-{}/model.safetensors", "checkpoints/model_step_{}.safetensors"]
)
def test_a_run_gives_its_first_bad_step_and_its_jumps(tmp_path, pattern):
    diverging_run(tmp_path, pattern)
    (last := tmp_path / pattern.format(2000)).parent.mkdir(exist_ok=True)
    last.write_bytes((tmp_path / pattern.format(50)).read_bytes()[:-9])
    result = json.loads(run("stats", tmp_path, "--json", status=1).stdout)
    assert [(each["step"], each["finite"]) for each in result["checkpoints"]] == [
        *((50, True), (100, True), (200, True), (1000, False), (1500, False))
    ]
    first, jump = result["first_not_finite"], result["jumps"][0]
    assert (first["step"], len(first["tensors"]), len(result["skipped"])) == (1000, 2, 1)
    assert (jump["tensor"], jump["step"]) == (SPIKE, 200)
    assert jump["after"] / jump["before"] == pytest.approx(30, 0.02)
    with pytest.raises(DamagedCheckpointError):
        ray_reshard.stats(last)


def test_the_text_is_short_and_a_shells_order_is_put_right(tmp_path):
    diverging_run(tmp_path, "step_{}/model.safetensors")
    lines = run("stats", *sorted(tmp_path.iterdir()), status=1).stdout.splitlines()
    assert [line.split()[1] for line in lines[1:6]] == ["50", "100", "200", "1000", "1500"]
    assert lines[-2:] == [
        "The first checkpoint that is not finite is "
        f"step 1000, {tmp_path}/step_1000, in 2 tensors:",
        "  model.layers.{10-11}.mlp.up_proj.weight",
    ]
    lines = run("stats", tmp_path / "step_50").stdout.splitlines()
    assert len(lines) < 20
    assert any(line.startswith("model.layers.{0-11}.mlp.up_proj.weight ") for line in lines)
    assert len(run("stats", tmp_path / "step_50", "--all").stdout.splitlines()) > 100
    with pytest.raises(UsageError, match="file of the source"):
        ray_reshard.stats(tmp_path, html=tmp_path / "step_200/model.safetensors")


def test_a_job_writes_each_steps_figures_once_and_fails_on_a_nan(tmp_path):
    diverging_run(tmp_path, "step_{}/model.safetensors")
    target = {"path": "stats/{step}.json", "stats": True, "exclude": "lm_head*"}
    job = {"source": "step_{step}", "select": "all", "dtype": "fp16", "targets": [target]}
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))

    def statuses():
        return " ".join(outcome.status for outcome in ray_reshard.run(file).outcomes)

    assert statuses() == "converted converted converted failed failed"
    written = json.loads((tmp_path / "stats/200.json").read_text())
    shown = run("stats", tmp_path / "step_200", "--exclude", "lm_head*", "--json").stdout
    assert written["checkpoints"] == json.loads(shown)["checkpoints"]
    save_file(tmp_path / "step_1000/model.safetensors", floats(layers=1)[0])
    (tmp_path / "stats/50.json").write_text("{}")
    assert statuses() == "failed skipped skipped converted failed"
    assert (tmp_path / "stats/50.json").read_text() == "{}"
    file.write_text(yaml.safe_dump(job | {"targets": [target | {"path": "step_{step}/s.json"}]}))
    assert set(statuses().split()) == {"failed"}
    assert not [*tmp_path.glob("*/s.json")]
    file.write_text(yaml.safe_dump(job | {"targets": [target | {"tp": 2}]}))
    with pytest.raises(UsageError, match="'tp'"):
        ray_reshard.run(file)


def test_diff_says_which_side_has_a_nan_and_folds_a_prefix(bench):
    a, b = (bench.source({"w": np.array(w, "f4")}) for w in ([1, np.nan, 3], [np.nan] * 3))
    assert (
        run("diff", a, b, status=1)
        .stdout.splitlines()[0]
        .endswith(f"2 are NaN only in {b}/model.safetensors")
    )
    (found,) = ray_reshard.diff(b, a, atol=1).differences
    assert (found.nan_only_in_a, found.nan_only_in_b) == (2, 0)
    arrays = {f"blocks.{n}.{leaf}": np.ones(2) for n in range(9) for leaf in ("weight", "bias")}
    a = bench.source({f"net.{name}": array for name, array in arrays.items()} | {"x": np.ones(1)})
    first, *rest = run("diff", a, b := bench.source(arrays), status=1).stdout.splitlines()
    assert first.startswith("18 names differ only by a prefix")
    a, b = a / "model.safetensors", b / "model.safetensors"
    assert f"'net.*' is only in {a}, and '*' only in {b}" in first
    assert rest == [f"x: only in {a}", "Different: 37 of 37 tensors."]
