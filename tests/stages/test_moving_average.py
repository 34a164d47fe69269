"""Moving averages in the forms that trainers save. tests/interop has the libraries make them."""

import json

import numpy as np
import pytest

import ray_reshard
from ray_reshard import ReshardError
from tests.support.command import run
from tests.support.models import llama
from tests.support.tensors import assert_same_bits, load_whole, save_file
from tests.support.torch_files import save

SHAPES, CONFIG = llama()
RANDOM = np.random.default_rng(0)
LIVE = {name: RANDOM.normal(size=array.shape).astype("f4") for name, array in SHAPES.items()}
AVERAGE = {name: a + RANDOM.normal(0, 0.1, a.shape).astype("f4") for name, a in LIVE.items()}
OTHER = {name: array * 2 for name, array in LIVE.items()}
UP = "model.layers.1.mlp.up_proj.weight"
ONE, COUNT = np.ones((), np.uint8), np.array(3)


def under(wrapper, tensors, ending=""):
    return {wrapper + name + ending: array for name, array in tensors.items()}


def but(tensors, *words):
    return {name: a for name, a in tensors.items() if not any(word in name for word in words)}


FORMS = {
    "plain": {"model": LIVE, "ema": AVERAGE},
    "unwrapped": LIVE | under("ema.", AVERAGE),
    "nested": {"state_dict": under("net.", LIVE) | under("ema.net.", AVERAGE)},
    "compiled": {"model": under("_orig_mod.", LIVE), "ema_state_dict": AVERAGE},
    "timm": {"state_dict": LIVE, "state_dict_ema": AVERAGE, "epoch": 3},
    "model_ema": {"model": LIVE, "model_ema": under("module.", AVERAGE) | {"n_averaged": COUNT}},
    "any_name": {"model": LIVE, "mean": under("module.", AVERAGE) | {"n_averaged": COUNT}},
    "ema_pytorch": {"initted": ONE, "step": COUNT}
    | under("online_model.", LIVE)
    | under("ema_model.", AVERAGE),
    "ema_pytorch_beside": {
        "model": LIVE,
        "ema": {"initted": ONE, "step": COUNT}
        | under("online_model.", LIVE)
        | under("ema_model.", AVERAGE),
    },
    "list": {"model": LIVE, "ema": {"decay": 0.99, "shadow_params": list(AVERAGE.values())}},
    "lightning": {
        "state_dict": under("net.", AVERAGE),
        "current_model_state": under("net.", LIVE),
        "averaging_state": {"n_averaged": COUNT},
    },
    "mmengine": {
        "state_dict": AVERAGE,
        "ema_state_dict": {"steps": COUNT} | under("module.", LIVE),
    },
    "callback": {
        "state_dict": LIVE,
        "callbacks": {"StochasticWeightAveraging": {"average_model_state": AVERAGE}},
    },
    "latent_diffusion": {
        "state_dict": under("model.", LIVE)
        | {f"model_ema.{name.replace('.', '')}": array for name, array in AVERAGE.items()}
        | {"model_ema.decay": np.array(0.5, "f4"), "model_ema.num_updates": COUNT}
    },
    "torchtitan": LIVE | {"ema": under("state.", AVERAGE, ".ema_params.decay_0p99")},
}
each_form = pytest.mark.parametrize("form", FORMS)


@pytest.fixture
def saved(tmp_path):
    def write(state, config=CONFIG, name="run/last.pt"):
        file = save(tmp_path / name, state)
        (file.parent / "config.json").write_text(json.dumps(config))
        return file

    return write


@each_form
def test_the_live_weights_are_published_unless_the_average_is_asked_for(bench, saved, form, caplog):
    source = saved(FORMS[form])
    assert_same_bits(bench.whole(source, to="hf"), LIVE)
    assert "--ema takes it" in caplog.text
    assert_same_bits(bench.whole(source, to="hf", ema=True), AVERAGE)


@each_form
@pytest.mark.parametrize(
    "options",
    [
        {"to": "dcp", "names": "state_dict"},
        {"to": "dcp", "tp": 2, "fuse": True},
        {"to": "dcp", "fsdp": 3},
        {"to": "torchtitan"},
        {"to": "deepspeed"},
    ],
    ids=["live", "fused", "fsdp", "torchtitan", "deepspeed"],
)
def test_a_training_target_carries_both(bench, saved, form, options):
    if "tp" in options and form in ("nested", "lightning", "ema_pytorch"):
        options = {"to": "dcp"}  # Only the usual wrappers may stay around a model that is cut.
    target = bench.convert(saved(FORMS[form]), **options)
    assert_same_bits(bench.whole(target, to="hf"), LIVE)
    assert_same_bits(bench.whole(target, to="hf", ema=True), AVERAGE)


@pytest.mark.parametrize("options", [{"tp": 2, "pp": 2}, {"tp": 2, "fuse": True}])
def test_each_rank_has_the_same_part_of_both(bench, options):
    both = bench.ranks(bench.source(LIVE | under("ema.", AVERAGE), CONFIG), **options)
    live, average = (bench.ranks(bench.source(t, CONFIG), **options) for t in (LIVE, AVERAGE))
    for rank, own, averaged in zip(both, live, average, strict=True):
        assert_same_bits(rank, own | under("ema.", averaged))
    cut = bench.convert(bench.source(LIVE | under("ema.", AVERAGE), CONFIG), **options)
    assert_same_bits(bench.whole(cut, to="hf", ema=True), AVERAGE)


def test_it_follows_renames_and_the_rules_of_a_layout(bench):
    source = bench.source(under("model.", LIVE) | under("ema.", AVERAGE))
    found = bench.whole(source, rename=["model.lm_head=model.output", "model.*=net.*"])
    assert_same_bits({"ema": found["ema.output.weight"]}, {"ema": AVERAGE["lm_head.weight"]})
    assert {f"net.{UP}", f"ema.{UP}"} <= found.keys()
    rules = [{"match": "model.model.*.up_proj.weight", "shard": ["tp", None]}, {"match": "*"}]
    ranks = bench.ranks(source, layout={"mesh": {"tp": 2}, "rules": rules})
    assert np.array_equal(ranks[1][f"ema.{UP}"], AVERAGE[UP][12:])


@each_form
@pytest.mark.parametrize("to", ["megatron", "torchtitan-0.3"])
def test_a_trainer_with_no_place_for_it_refuses_with_advice_that_works(saved, form, to, tmp_path):
    source = saved(FORMS[form])
    with pytest.raises(ReshardError, match="would lose the moving average") as refusal:
        ray_reshard.plan(source, to=to)
    option, *words = str(refusal.value).partition("it, add ")[2].partition(". To")[0].split("'")
    ray_reshard.convert(source, tmp_path / "on", to=to, **{option.strip("- "): words[::2]})
    ray_reshard.convert(tmp_path / "on", tmp_path / "back", to="hf", config=source.parent)
    assert_same_bits(load_whole(tmp_path / "back"), LIVE)


def test_buffers_come_from_the_live_weights(bench):
    buffers = {"bn.running_mean": np.ones(4, "f4"), "bn.num_batches_tracked": COUNT}
    source = bench.source(under("model.", LIVE | buffers) | under("ema.", AVERAGE))
    assert_same_bits(bench.whole(source, ema=True), under("model.", AVERAGE | buffers))


def test_a_weight_without_an_average_is_taken_only_if_it_was_frozen_or_is_excluded(bench):
    tensors = LIVE | under("ema.", but(AVERAGE, UP))
    expected, source = AVERAGE | {UP: LIVE[UP]}, bench.source(tensors, CONFIG)
    with pytest.raises(ReshardError, match=rf"lacks 'ema.{UP}'.*--exclude"):
        bench.convert(source, to="hf", ema=True)
    assert_same_bits(bench.whole(source, to="hf", ema=True, exclude=[f"ema.{UP}"]), expected)
    moments = under("optimizer.state.", OTHER, ".exp_avg")
    frozen = bench.source(tensors | but(moments, UP), CONFIG)
    assert_same_bits(bench.whole(frozen, to="hf", ema=True), expected)
    with pytest.raises(ReshardError, match=rf"lacks 'ema.{UP}'"):
        bench.convert(bench.source(tensors | moments, CONFIG), to="hf", ema=True)


def test_a_tied_head_gets_the_average_of_the_embedding(bench):
    embedding = "model.embed_tokens.weight"
    average = under("ema.state.", but(AVERAGE, "lm_head"), ".ema_params.decay_0p9")
    tied = bench.source(LIVE | {"lm_head.weight": LIVE[embedding]} | average)
    assert_same_bits(bench.whole(tied, ema=True), AVERAGE | {"lm_head.weight": AVERAGE[embedding]})
    with pytest.raises(ReshardError, match="is not tied"):
        bench.convert(bench.source(LIVE | average), ema=True)


def test_a_source_without_one_is_refused_and_a_reference_policy_is_none(bench, tmp_path):
    source = bench.source(under("policy.", LIVE) | under("ref_model.", OTHER), CONFIG)
    result = run("convert", source, tmp_path / "out", "--to", "hf", "--ema", status=1)
    assert "--ema finds no moving average" in result.stderr
    with pytest.raises(ReshardError, match="more than once"):
        bench.convert(source, to="hf")


def test_beside_a_reference_policy_the_user_says_whose_it_is(bench):
    copies = under("policy.", LIVE) | under("ref.", OTHER) | under("ema.", AVERAGE)
    source = bench.source(copies, CONFIG)
    with pytest.raises(ReshardError, match=r"could be that of 'policy.\*' or of 'ref.\*'"):
        bench.convert(source, to="hf", ema=True)
    for choice in ({"exclude": ["ref.*"]}, {"include": ["policy.*"]}):
        assert_same_bits(bench.whole(source, to="hf", ema=True, **choice), AVERAGE)


def test_a_module_that_is_called_ema_stays_a_part_of_its_model(bench):
    tensors = {f"blocks.0.{name}.weight": np.ones((2, 2), "f4") for name in ("ema", "conv")}
    assert_same_bits(bench.whole(bench.source(tensors), to="hf"), tensors)


@pytest.mark.parametrize("form", ["plain", "nested", "torchtitan"])
@pytest.mark.parametrize("ema", [False, True])
def test_include_still_chooses_it(bench, saved, form, ema):
    glob = "*ema.*"
    assert_same_bits(bench.whole(saved(FORMS[form]), to="hf", include=[glob], ema=ema), AVERAGE)


def test_one_of_several_must_be_chosen(bench):
    slow = under("ema.state.", AVERAGE, ".ema_params.decay_0p999")
    source = bench.source(LIVE | slow | under("ema.state.", OTHER, ".ema_params.decay_0p9"), CONFIG)
    with pytest.raises(ReshardError, match="2 moving averages"):
        bench.convert(source, to="hf", ema=True)
    for choice in ({"exclude": ["*.decay_0p9"]}, {"include": ["*.decay_0p999"]}):
        assert_same_bits(bench.whole(source, to="hf", ema=True, **choice), AVERAGE)


def test_an_average_alone_is_one_and_an_unused_one_is_refused(bench):
    alone = under("module.", AVERAGE)
    assert_same_bits(bench.whole(bench.source(alone | {"n_averaged": COUNT}), ema=True), AVERAGE)
    unused = LIVE | under("swa.", alone | {"n_averaged": np.array(0)})
    with pytest.raises(ReshardError, match="never updated"):
        bench.convert(bench.source(unused), ema=True)


def swapped(tensors, first, second):
    return list((tensors | {first: tensors[second], second: tensors[first]}).values())


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        (swapped(AVERAGE, UP, UP.replace("1", "0")), "resembles"),
        (swapped(AVERAGE, UP, "model.norm.weight"), "no weight in its place"),
        (list(but(AVERAGE, "layers.0").values()), "could be of"),
    ],
    ids=["layers", "shapes", "frozen"],
)
def test_the_order_of_a_list_is_never_guessed(bench, saved, listed, cause):
    source = saved({"model": LIVE, "ema": {"shadow_params": listed}})
    with pytest.raises(ReshardError, match=cause):
        bench.convert(source, to="hf", ema=True)
    assert_same_bits(bench.whole(source, to="hf"), LIVE)


def test_nemo_lists_its_optimizers_groups_or_saves_a_twin(bench, saved):
    groups = [[name for name in LIVE if ("norm" in name) == is_norm] for is_norm in (False, True)]
    numbers = iter(range(len(LIVE)))
    optimizer = {
        "opt": {
            "state": {},
            "param_groups": [{"params": [next(numbers) for _ in g]} for g in groups],
        },
        "ema": [AVERAGE[name] for group in groups for name in group],
    }
    listed = saved({"state_dict": under("model.", LIVE), "optimizer_states": [optimizer]})
    assert_same_bits(bench.whole(listed, to="hf"), LIVE)
    assert_same_bits(bench.whole(listed, to="hf", ema=True), AVERAGE)
    started = bench.convert(listed, to="dcp", drop_optimizer=True)
    assert_same_bits(bench.whole(started, to="hf", ema=True), AVERAGE)
    live = saved({"state_dict": under("model.", LIVE)}, name="twins/last.ckpt")
    saved({"state_dict": under("model.", AVERAGE)}, name="twins/last-EMA.ckpt")
    assert_same_bits(bench.whole(live, to="hf", ema=True), AVERAGE)


def test_safetensors_keeps_no_order(bench):
    listed = {f"ema.shadow_params.{n}": array for n, array in enumerate(AVERAGE.values())}
    with pytest.raises(ReshardError, match="does not keep weights in the order"):
        bench.convert(bench.source(LIVE | listed, CONFIG), to="hf", ema=True)


def test_a_file_of_its_own_is_read_and_never_overwritten(bench, saved, tmp_path):
    source = bench.source(LIVE, CONFIG)
    save_file(source / "ema.safetensors", AVERAGE)
    assert_same_bits(bench.whole(source, to="hf", ema=True), AVERAGE)
    live = source.rename(tmp_path / "unet")
    beside = tmp_path / "unet_ema"
    beside.mkdir()
    (live / "ema.safetensors").rename(beside / "model.safetensors")
    with pytest.raises(ReshardError, match="finds no moving average"):
        bench.convert(live, to="hf", ema=True)
    (beside / "config.json").write_text(json.dumps(CONFIG | {"optimization_step": 3}))
    with pytest.raises(ReshardError, match="source"):
        ray_reshard.convert(live, beside, to="hf", ema=True, dtype="bf16", overwrite=True)
    assert_same_bits(bench.whole(live, to="hf", ema=True), AVERAGE)


def test_no_optimizer_knows_the_average(bench):
    moments = under("optimizer.state.", OTHER, ".exp_avg")
    source = bench.source(LIVE | moments | under("ema.", AVERAGE), CONFIG)
    with pytest.raises(ReshardError, match=r"averaged weights.*--drop-optimizer"):
        bench.convert(source, to="dcp", ema=True)
    started = bench.convert(source, to="dcp", ema=True, drop_optimizer=True)
    assert_same_bits(ray_reshard.load(started), AVERAGE)
    kept = bench.convert(source, to="dcp", drop_optimizer=True)
    assert_same_bits(ray_reshard.load(kept), LIVE | under("ema.", AVERAGE))
    assert not ray_reshard.inspect(kept).optimizer.in_source
    assert ray_reshard.inspect(kept).parameters == sum(array.size for array in LIVE.values())
