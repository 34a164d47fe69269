"""--to hf: finding the model, and keeping its config true. Nothing here needs a framework."""

import json
import subprocess
import sys

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import LayoutError, ReshardError, UsageError
from ray_reshard.model.table import find_type, type_names
from tests.support.models import arrays, llama, mixture
from tests.support.shared import shared_path
from tests.support.tensors import assert_same_bits, load_whole, random_bits

CASES = ["added-tokens", "forward-module", "lightning-callbacks", "lightning-prefix"]


def under(wrapper, tensors):
    return {wrapper + name: array for name, array in tensors.items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("case", [*CASES, "model-state", "ungathered"])
def test_jobs_from_bug_reports(case, bench):
    folder = shared_path(f"cases/{case}")
    job = json.loads((folder / "case.json").read_text())
    if job["expect"] == "refusal":
        with pytest.raises(ReshardError) as refusal:
            bench.convert(folder / "src", to="hf")
        assert all(word in str(refusal.value) for word in job["mentions"])
    else:
        expected = ray_reshard.load(folder / "expected.safetensors")
        assert_same_bits(bench.whole(folder / "src", to="hf"), expected)


def test_every_entry_loads_and_none_is_read_at_start_up():
    assert all(find_type(name).classes for name in type_names())
    code = "import sys, ray_reshard.cli.main, ray_reshard.pipeline; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "hugging_face.types" not in modules


@pytest.mark.parametrize("wrapper", ["policy.", "a.b.0.model.", "model.model.", "state.layers."])
def test_any_wrapper_is_found(bench, wrapper):
    tensors, config = llama()
    beside = {"callbacks.best_score": np.zeros((), np.float32)}
    source = bench.source(under(wrapper, tensors) | beside, config)
    assert_same_bits(bench.whole(source, to="hf"), tensors)


@pytest.mark.parametrize("place", ["model.language_model.", "backbone."])
def test_a_base_model_that_sits_elsewhere_joins_its_head(bench, place):
    tensors, config = llama()
    moved = {name.replace("model.", place, 1): array for name, array in tensors.items()}
    assert_same_bits(bench.whole(bench.source(under("net.", moved), config), to="hf"), tensors)


def test_two_copies_of_the_model_are_refused_until_one_is_chosen(bench):
    tensors, config = llama()
    reference = arrays({name: array.shape for name, array in tensors.items()}, seed=99)
    source = bench.source(under("net.", tensors) | under("ref.net.", reference), config)
    with pytest.raises(LayoutError, match=r"more than once, as 'net.\*', 'ref.net.\*'"):
        bench.convert(source, to="hf")
    assert_same_bits(bench.whole(source, to="hf", include=["ref.*"]), reference)


def test_each_single_missing_weight_is_refused(bench):
    tensors, config = mixture(experts=2)
    for lost in tensors:
        source = bench.source({n: array for n, array in tensors.items() if n != lost}, config)
        with pytest.raises(LayoutError, match=f"'{lost}' is missing"):
            bench.convert(source, to="hf")


def test_the_usual_head_under_another_name_is_no_new_head(bench):
    tensors, config = llama()
    misnamed = {name.replace("lm_head", "output"): array for name, array in tensors.items()}
    source = bench.source(misnamed, config)
    with pytest.raises(
        LayoutError, match=r"'output.weight'.* unknown.*'lm_head.weight' is missing"
    ):
        bench.convert(source, to="hf")
    for rename in ("output=lm_head", "output.*=lm_head.*", "output.weight=lm_head.weight"):
        assert_same_bits(bench.whole(source, to="hf", rename=[rename]), tensors)
    with pytest.raises(UsageError, match="OLD=NEW"):
        bench.convert(source, to="hf", rename=["output"])


def test_an_unknown_type_is_said_to_be_unchecked_or_is_held_against_its_base(bench, caplog):
    tensors, config = llama(tied=True)
    config |= {"model_type": "unheard_of"}
    bench.convert(bench.source(tensors, config), to="hf")
    assert "Unchecked: the table of transformers' types lacks 'unheard_of'" in caplog.text
    caplog.clear()
    base = bench.source(tensors, config)
    trained = under("policy.", tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    assert_same_bits(bench.whole(bench.source(trained), to="hf", config=base), tensors)
    assert "Unchecked" not in caplog.text
    del trained["policy.model.layers.1.mlp.up_proj.weight"]
    with pytest.raises(LayoutError, match=r"layers.1.mlp.up_proj.weight' is missing"):
        bench.convert(bench.source(trained), to="hf", config=base)


def test_the_base_settles_a_shape_that_the_config_does_not(bench):
    tensors, config = llama()
    del config["intermediate_size"]
    with pytest.raises(
        LayoutError, match=r"has shape \[32, 16\], but in --config it has \[24, 16\]"
    ):
        bench.convert(bench.source(llama(ffn=32)[0]), to="hf", config=bench.source(tensors, config))


def test_the_sources_own_config_wins_and_differences_are_named(bench, caplog):
    tensors, config = llama()
    own = config | {"rope_parameters": {"rope_theta": 1e6}}
    base = bench.source(tensors, config | {"rope_parameters": {"rope_theta": 1e4}})
    assert config_of(bench.convert(bench.source(tensors, own), to="hf", config=base)) == own
    assert "rope_parameters.rope_theta (10000.0 there, 1000000.0 here)" in caplog.text


@pytest.mark.parametrize("options", [{"to": "hf"}, {"tp": 2}])
def test_rows_past_the_vocabulary_are_padding_only_if_no_token_has_them(bench, options):
    tensors, config = llama(vocab=104, tied=True)
    config |= {"vocab_size": 96}
    source = bench.source(tensors, config)
    with pytest.raises(ReshardError, match=r"104 entries.*--keep-vocab"):
        bench.convert(source, **options)
    kept = bench.convert(source, **options, keep_vocab=True)
    assert config_of(kept)["vocab_size"] == 104
    assert_same_bits(bench.whole(kept, to="hf"), tensors)

    tensors["model.embed_tokens.weight"][96:] = 0
    padded = bench.source(tensors, config)
    trimmed = bench.whole(bench.convert(padded, **options), to="hf")
    assert len(trimmed["model.embed_tokens.weight"]) == 96
    (padded / "added_tokens.json").write_text('{"<tool>": 96}')
    with pytest.raises(LayoutError, match="the tokenizer has the id 96"):
        bench.convert(padded, **options)


@pytest.mark.parametrize(
    "leaves",
    [
        {"qweight": "int32", "qzeros": "int32", "scales": "float16", "g_idx": "int32"},
        {"weight_packed": "int32", "weight_scale": "float16", "weight_shape": "int64"},
        {"weight": "uint8", "weight.absmax": "float32", "weight.quant_map": "float32"},
    ],
)
def test_a_quantised_model_passes_and_its_scheme_stays_off_plain_weights(bench, leaves):
    plain, config = mixture(experts=2)
    described = config | {"quantization_config": {"quant_method": "any"}}
    modules = [name.removesuffix("weight") for name in plain if name.endswith("_proj.weight")]
    packed = {n: array for n, array in plain.items() if not n.endswith("_proj.weight")}
    packed |= {
        m + leaf: random_bits((3, 2), kind) for m in modules for leaf, kind in leaves.items()
    }
    base = bench.source(packed, described)
    result = bench.convert(base, to="hf")
    assert_same_bits(load_whole(result), packed)
    assert config_of(result) == described
    assert config_of(bench.convert(bench.source(plain), to="hf", config=base)) == config
    del packed[modules[-1] + next(iter(leaves))]
    with pytest.raises(LayoutError, match="missing"):
        bench.convert(bench.source(packed, described), to="hf")


def test_the_last_layers_left_out_change_the_count_and_other_parts_warn(bench, caplog):
    tensors, config = llama(layers=3)
    source = bench.source(tensors, config)
    pruned = bench.convert(source, to="hf", exclude=["model.layers.2.*"])
    assert config_of(pruned) == config | {"num_hidden_layers": 2}
    assert "a part of a model" not in caplog.text
    bench.convert(source, to="hf", exclude=["lm_head.*"])
    assert "a part of a model: transformers would start 'lm_head.weight'" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"to": "hf", "part": "text"}, "has no known parts"),
        ({"names": "state_dict", "tp": 2}, "does not go with"),
        ({"names": "files"}, "names"),
    ],
)
def test_options_that_cannot_apply(bench, options, cause):
    with pytest.raises(UsageError, match=cause):
        bench.convert(bench.source(*llama()), **options)


def test_a_config_past_the_limits_is_refused_at_once(bench):
    tensors, config = llama()
    config |= {"model_type": "olmo", "num_hidden_layers": 10**9}
    weights = {name: array for name, array in tensors.items() if "norm" not in name}
    with pytest.raises(ReshardError, match="A model with this config"):
        bench.convert(bench.source(weights, config), to="hf")
