import json

import numpy as np
import pytest
import yaml

import ray_reshard
from ray_reshard.core.errors import DamagedCheckpointError, LayoutError, UsageError
from tests.support.command import run
from tests.support.quantised import BF16, floats
from tests.support.tensors import assert_same_bits, load_whole, save_file


def mean(models, weights):
    return {
        name: (
            sum(
                model[name].astype("f4") * np.float32(w)
                for model, w in zip(models, weights, strict=True)
            )
            / np.float32(sum(weights))
        ).astype(BF16)
        for name in models[0]
    }


MODELS, CONFIG = [floats(seed)[0] for seed in range(4)], floats()[1]


def test_sources_in_any_layouts_and_namings(bench, tmp_path):
    forms = [{"to": "dcp", "fsdp": 3}, {"tp": 2, "pp": 2, "fuse": True}, {"to": "megatron"}, {}]
    sources = [
        bench.convert(bench.source(m, CONFIG), **f) for m, f in zip(MODELS, forms, strict=True)
    ]
    run("average", *sources, tmp_path / "out", "--weights", "1,2,0.5,4")
    assert_same_bits(load_whole(tmp_path / "out"), mean(MODELS, [1, 2, 0.5, 4]))
    ray_reshard.average(sources, tmp_path / "cut", tp=2)
    assert_same_bits(bench.whole(tmp_path / "cut"), mean(MODELS, [1] * 4))


def test_plan_and_load_take_several_sources(bench, tmp_path):
    sources = [bench.source(model) for model in MODELS[:2]]
    assert_same_bits(ray_reshard.load(sources, weights=[3, 1]), mean(MODELS[:2], [3, 1]))
    plan = json.loads(run("average", *sources, tmp_path / "out", "--plan", "--json").stdout)
    assert plan["bytes_to_read"] == 2 * sum(array.nbytes for array in MODELS[0].values())
    assert not (tmp_path / "out").exists()


def test_integers_must_agree_and_the_state_of_training_is_left_out(bench, tmp_path, caplog):
    caplog.set_level("DEBUG", "ray_reshard")

    def source(step, last):
        state = {
            "w.exp_avg": np.full(3, step, "f4"),
            "w.step": np.array(step),
            "step": np.array(step),
        }
        return bench.source({"w": np.full(3, step, "f4"), "ids": np.array([1, last])} | state)

    ray_reshard.average([source(1, 2), source(2, 2)], tmp_path / "out")
    expected = {"w": np.full(3, 1.5, "f4"), "ids": np.array([1, 2])}
    assert_same_bits(load_whole(tmp_path / "out"), expected)
    assert "w.exp_avg" in caplog.text
    with pytest.raises(DamagedCheckpointError, match=r"'ids'.*differs"):
        ray_reshard.average([source(1, 2), source(2, 3)], tmp_path / "other")


def test_what_has_no_mean_is_refused(bench, tmp_path):
    one, out = bench.source({"w": np.ones(3, "f4")}), tmp_path / "out"
    for other, message in (
        ({"w": np.ones(4, "f4")}, r"\[3\].*\[4\]"),
        ({"v": np.ones(3)}, "not in"),
    ):
        with pytest.raises(LayoutError, match=message):
            ray_reshard.average([one, bench.source(other)], out)
    for sources, weights in (
        ([one], None),
        ([one] * 2, [1]),
        ([one] * 2, [1, -1]),
        ([one] * 2, [1, np.nan]),
    ):
        with pytest.raises(UsageError):
            ray_reshard.average(sources, out, weights=weights)
    with pytest.raises(ray_reshard.ReshardError):
        ray_reshard.average(
            [one, two := bench.source({"w": np.ones(3, "f4")})], two, overwrite=True
        )
    run("average", one, one, out, "--weights", "a,b", status=2)


def test_a_job_averages_its_last_steps(tmp_path):
    targets = [
        {"path": "mean_{step}", "weights": [1, 1, 2]},
        {"path": "small_{step}", "quantize": "int8"},
    ]
    job = tmp_path / "job.yaml"
    job.write_text(yaml.safe_dump({"source": "step_{step}", "average": 3, "targets": targets}))
    for step, model in zip((90, 100, 110, 120), MODELS, strict=True):
        save_file(tmp_path / f"step_{step}/model.safetensors", model)
        assert ray_reshard.run(job).converted == (2 if step > 100 else 0)
    assert_same_bits(load_whole(tmp_path / "mean_110"), mean(MODELS[:3], [1, 1, 2]))
    assert_same_bits(load_whole(tmp_path / "mean_120"), mean(MODELS[1:], [1, 1, 2]))


@pytest.mark.parametrize(
    "change",
    [
        {
            "num_attention_heads": CONFIG["num_attention_heads"] // 2,
            "head_dim": CONFIG["head_dim"] * 2,
        },
        {"rope_theta": 5e5},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_scaling": {"type": "yarn", "factor": 4}},
        {"model_type": "mistral"},
    ],
)
def test_models_that_compute_differently_have_no_mean(bench, tmp_path, change):
    sources = [bench.source(MODELS[0], CONFIG), bench.source(MODELS[1], CONFIG | change)]
    with pytest.raises(LayoutError, match=r"differ in (num_attention_heads|rope_|model_type)"):
        ray_reshard.average(sources, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_configs_may_differ_in_spelling_and_in_what_concerns_training(bench):
    old = {"rope_theta": 5e5, "rope_scaling": None, "use_cache": True, "eos_token_id": 2}
    new = {"rope_parameters": {"rope_type": "default", "rope_theta": 500000}, "mlp_bias": False}
    new |= {"use_cache": False, "eos_token_id": [2, 7], "transformers_version": "5.1.0"}
    sources = [bench.source(MODELS[0], CONFIG | old), bench.source(MODELS[1], CONFIG | new)]
    assert_same_bits(ray_reshard.load(sources), mean(MODELS[:2], [1, 1]))


@pytest.mark.parametrize("to", ["hf", "safetensors"])
@pytest.mark.parametrize("stores_head", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_the_mean_of_a_tied_and_an_untied_model_is_untied(bench, tmp_path, order, stores_head, to):
    tied = MODELS[0] | {"lm_head.weight": MODELS[0]["model.embed_tokens.weight"]}
    stored = {name: array for name, array in tied.items() if stores_head or "lm_head" not in name}
    sources = [
        bench.source(stored, CONFIG | {"tie_word_embeddings": True}),
        bench.source(MODELS[1], CONFIG),
    ]
    ray_reshard.average(sources[::order], tmp_path / "out", to=to)
    assert_same_bits(load_whole(tmp_path / "out"), mean([tied, MODELS[1]], [1, 1]))
    assert not json.loads((tmp_path / "out/config.json").read_text()).get("tie_word_embeddings")


def test_a_counter_is_the_first_sources(bench, caplog):
    def norm(count):
        return {
            "bn.running_mean": np.full(3, count, "f4"),
            "bn.num_batches_tracked": np.array(count),
        }

    result = ray_reshard.load([bench.source(norm(10)), bench.source(norm(20))])
    assert_same_bits(result, norm(15) | {"bn.num_batches_tracked": np.array(10)})
    assert "bn.num_batches_tracked" in caplog.text
