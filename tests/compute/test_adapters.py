"""Against numpy. tests/interop/test_lora.py has peft make the adapters and judge the merges."""

import json

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import ReshardError, UnsupportedError, UsageError
from tests.support.command import run
from tests.support.jobs import statuses, write_job
from tests.support.models import llama
from tests.support.quantised import (
    BF16,
    FORMS,
    adapter_for,
    floats,
    meaning,
    quantised,
    with_adapter,
)
from tests.support.tensors import assert_same_bits, load_file, load_whole, random_bits, save_file

Q = "base_model.model.model.layers.0.self_attn.q_proj"
ADAPTER = {f"{Q}.lora_A.weight": random_bits((2, 16)), f"{Q}.lora_B.weight": random_bits((32, 2))}


@pytest.mark.parametrize(
    "name",
    [
        f"{Q}.lora_A.default.weight",
        f"{Q}.base_layer.weight",
        f"{Q}.lora_magnitude_vector",
        "model.embed_tokens.lora_embedding_B.default",
        "layers.0.attention.wo.lora_a.weight",
        "attn.to_q.lora_down.weight",
        "attn.to_q.lora.up.weight",
        "decoder.layers.mlp.linear_fc1.adapter.linear_in.weight",
    ],
)
def test_adapters_are_refused_even_if_they_are_excluded(bench, name):
    tensors, config = llama()
    source = bench.source(tensors | {name: random_bits((2, 16))}, config)
    with pytest.raises(UnsupportedError, match=r"LoRA.*--merge-lora"):
        bench.convert(source, to="hf", exclude=name)


@pytest.mark.parametrize("to", ["hf", "vllm", "megatron", "torchtitan"])
@pytest.mark.parametrize("place", [".", "lora_adapter"])
def test_a_base_beside_its_adapter_is_not_taken_for_the_result(bench, place, to):
    source = bench.source(*llama())
    save_file(source / place / "adapter_model.safetensors", ADAPTER)
    (source / place / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(UnsupportedError, match=r"untrained base.*--merge-lora"):
        bench.convert(source, to=to)


def test_a_folder_of_adapters_alone(tmp_path):
    save_file(tmp_path / "in/adapter_model.safetensors", ADAPTER)
    (tmp_path / "in/adapter_config.json").write_text('{"peft_type": "LORA"}')
    result = run("convert", tmp_path / "in", tmp_path / "out", "--to", "hf", status=1)
    assert "--adapter" in result.stderr
    assert not (tmp_path / "out").exists()


def test_other_targets_keep_adapters(bench):
    assert_same_bits(bench.whole(bench.convert(bench.source(ADAPTER), fsdp=3)), ADAPTER)


def test_low_rank_parts_of_an_architecture_are_no_adapters(bench):
    tensors = {"attn.w_lora.lora.0.weight": random_bits((2,)), "flora_A.bias": random_bits((2,))}
    assert_same_bits(bench.whole(bench.source(tensors), to="hf"), tensors)


def assert_close(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("form", [{}, {"tp": 2, "fuse": True}, {"to": "megatron", "tp": 2}])
def test_the_base_may_have_any_layout_and_names(bench, tmp_path, form):
    tensors, config = floats(dtype=np.float32)
    adapter, source = adapter_for(tensors, tmp_path / "adapter"), bench.source(tensors, config)
    target = bench.convert(bench.convert(source, **form), adapter=adapter, to="hf", config=source)
    assert_close(load_whole(target), with_adapter(tensors, adapter))
    assert ray_reshard.diff(source, target, adapter=adapter).equal


@pytest.mark.parametrize("name", ["awq", "nvfp4", "fp8 by block"])
def test_a_quantised_base(bench, tmp_path, caplog, name):
    tensors, config = quantised(FORMS[name], layers=1)
    plain, source = meaning(FORMS[name], tensors), bench.source(tensors, config)
    adapter = adapter_for(plain, tmp_path / "adapter")
    result = bench.whole(source, adapter=adapter, to="hf", dtype="fp32")
    assert_close(result, with_adapter(plain, adapter))
    assert "the result is not" in caplog.text
    assert bench.whole(source, adapter=adapter, quantize=source).keys() == tensors.keys()


@pytest.mark.parametrize("place", [".", "lora_adapter"])
def test_a_base_takes_the_adapter_beside_it(bench, place):
    tensors, config = floats(dtype=np.float32)
    source = bench.source(tensors, config)
    adapter = adapter_for(tensors, source / place)
    target = bench.convert(source, merge_lora=True, to="hf")
    assert_close(load_whole(target), with_adapter(tensors, adapter))
    assert not [*target.rglob("adapter_*")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"new_trick": True}, "new_trick"),
        ({"alora_invocation_tokens": [1]}, "alora"),
        ({"peft_type": "LOHA"}, "LOHA"),
        ({"init_lora_weights": "pissa"}, "changes the base"),
        ({"init_lora_weights": "loftq"}, "init_lora_weights 'loftq'"),
        ({"arrow_config": {"top_k": 3}}, "arrow_config"),
        ({"megatron_config": {"num_layers": 1}}, "megatron_config"),
        ({"r": 3}, "says rank 3"),
        ({"r": None}, "would be a guess"),
        ({"lora_alpha": None}, "would be a guess"),
        ({"rank_pattern": {"(": 2}}, "no regex"),
        ({"alpha_pattern": {r"((.*)*)*(.*)*(.*)*\3\4\5\6[#%]": 2}}, "too long"),
        ({"rank_pattern": {"((x{9999}){9999}){9999}": 2}}, "too long"),
        ({"use_dora": True}, "use_dora"),
    ],
)
def test_settings_that_we_cannot_follow_are_refused(bench, tmp_path, settings, message):
    tensors, config = floats(layers=1)
    adapter = adapter_for(tensors, tmp_path / "adapter", **settings)
    with pytest.raises(UnsupportedError, match=message):
        bench.convert(bench.source(tensors, config), adapter=adapter)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (
            {name.replace(".0.", ".7."): a for name, a in ADAPTER.items()},
            "layers.7.*matches nothing",
        ),
        ({"base_model.model.score.weight": random_bits((2, 15))}, "score.*does not fit"),
        ({"base_model.model.model.gate.weight": random_bits((2, 16))}, "gate.*matches nothing"),
        ({f"{Q}.lora_A.weight": random_bits((16,))}, r"lora_A.*\[16\].*FSDP"),
        ({n.replace("model.layers", "layers"): a for n, a in ADAPTER.items()}, "a second time"),
        ({f"{Q}.lora_diag": random_bits((2,))}, "lora_diag.*not known"),
        ({f"{Q.replace('q_', 'k_')}.lora_A.weight": random_bits((2, 16))}, "lacks a factor"),
        ({f"{Q}.lora_B.weight": random_bits((31, 2))}, r"makes \[31, 16\]"),
        ({"base_model.model.lm_head.weight": random_bits((101, 16))}, "embed_tokens"),
        (
            {
                f"{Q}.lora_A.other.weight": random_bits((2, 16)),
                f"{Q}.lora_B.ref.weight": random_bits((32, 2)),
            },
            "'other'.*'ref'",
        ),
    ],
)
def test_weights_that_do_not_fit_the_base_are_refused(bench, tmp_path, more, message):
    save_file(tmp_path / "adapter/adapter_model.safetensors", ADAPTER | more)
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 4}))
    with pytest.raises(UnsupportedError, match=message):
        bench.convert(bench.source(*llama()), adapter=tmp_path / "adapter")


def test_there_must_be_an_adapter_and_a_base(bench, tmp_path):
    tensors, config = floats(layers=1)
    for options in ({"merge_lora": True}, {"to": "peft"}):
        with pytest.raises(UnsupportedError, match="lora_A or lora_B"):
            bench.convert(bench.source(tensors, config), **options)
    with pytest.raises(UnsupportedError, match=r"without its base.*--adapter"):
        bench.convert(adapter_for(tensors, tmp_path / "adapter"), merge_lora=True)


def with_head_adapter(bench, tmp_path, config, embedding_name, head):
    embedding, down, up = (np.ones(shape, np.float32) for shape in ((8, 4), (1, 4), (8, 1)))
    factors = {"lora_A": down, "lora_B": up}
    tensors = {f"base_model.model.{head}.{kind}.weight": a for kind, a in factors.items()}
    save_file(tmp_path / "adapter/adapter_model.safetensors", tensors)
    (tmp_path / "adapter/adapter_config.json").write_text('{"r": 1, "lora_alpha": 2}')
    source = bench.source({embedding_name: embedding}, config | {"vocab_size": 8, "d_model": 4})
    return bench.convert(source, adapter=tmp_path / "adapter")


def test_an_adapter_on_a_tied_head_of_another_name_is_not_lost(bench, tmp_path):
    config = {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]}
    embedding = "model.decoder.embed_tokens.weight"
    target = with_head_adapter(bench, tmp_path, config, embedding, "proj_out")
    assert_close(load_whole(target), {embedding: 1, "proj_out.weight": 3})
    assert json.loads((target / "config.json").read_text())["tie_word_embeddings"] is False


def test_an_adapter_on_a_head_that_cannot_be_untied_is_refused(bench, tmp_path):
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
    with pytest.raises(ReshardError, match="cannot untie"):
        with_head_adapter(bench, tmp_path, config, "shared.weight", "lm_head")


def test_no_trained_tensor_is_left_out_of_an_adapter(bench):
    tokens = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta.default"
    others = {name: random_bits((32, 16)) for name in (f"{Q}.base_layer.weight", tokens)}
    source = bench.source(ADAPTER | others)
    (source / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 4}')
    with pytest.raises(UnsupportedError, match="trainable_tokens_delta"):
        bench.convert(source, to="peft")


def test_a_pattern_that_makes_pythons_re_hang_is_matched(bench, tmp_path):
    tensors, config = floats(dtype=np.float32)
    adapter = adapter_for(tensors, tmp_path / "adapter", alpha_pattern={"(.*)*(.*)*x": 1})
    target = bench.convert(bench.source(tensors, config), adapter=adapter)
    assert_close(load_whole(target), with_adapter(tensors, adapter))


EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
ROWS = "model.embed_tokens.token_adapter.trainable_tokens_delta"


def adapter_with(tensors, folder, more, **settings):
    file = adapter_for(tensors, folder, **settings) / "adapter_model.safetensors"
    save_file(file, load_file(file) | {f"base_model.model.{n}": a for n, a in more.items()})
    return folder


def test_several_adapters_with_strengths_are_rounded_once(bench, tmp_path):
    tensors, config = floats()
    source, out = bench.source(tensors, config), tmp_path / "out"
    one, two = (
        adapter_for(tensors, tmp_path / "one"),
        adapter_for(tensors, tmp_path / "two", lora_alpha=16),
    )
    arguments = ["--adapter", one, "--adapter", two, "--adapter-scale", "-0.5,0.75"]
    run("convert", source, out, *arguments)
    exact = ray_reshard.load(source, adapter=(one, two), adapter_scale=[-0.5, 0.75], dtype="fp32")
    assert_close(exact, with_adapter(tensors, one))  # -0.5 + 2 * 0.75 is 1.
    assert_same_bits(load_whole(out), {name: array.astype(BF16) for name, array in exact.items()})
    run("diff", source, out, *arguments)
    assert not ray_reshard.diff(source, out, adapter=[one, two]).equal


@pytest.mark.parametrize("strength", [0, 0.25, 1])
def test_a_strength_multiplies_all_that_an_adapter_changes(bench, tmp_path, strength):
    tensors, config = floats(dtype=np.float32)
    (size, width), indices = tensors[EMBEDDING].shape, [7, 2, 3]
    grown = {n: np.vstack([tensors[n], np.ones((2, width), "f4")]) for n in (EMBEDDING, HEAD)}
    more = grown | {NORM: tensors[NORM] + 1, ROWS: np.full((3, width), [[1], [2], [3]], "f4")}
    adapter = adapter_with(tensors, tmp_path / "a", more, trainable_token_indices=indices)
    trained = with_adapter(tensors, adapter) | {NORM: more[NORM]}
    trained[EMBEDDING][indices] = more[ROWS]
    expected = {name: old + strength * (trained[name] - old) for name, old in tensors.items()}
    expected |= {name: np.vstack([expected[name], grown[name][size:]]) for name in grown}
    result = bench.whole(bench.source(tensors, config), adapter=adapter, adapter_scale=strength)
    assert_close(result, expected)
    assert_same_bits({HEAD: result[HEAD]}, {HEAD: grown[HEAD]})


@pytest.mark.parametrize(("count", "scale"), [(0, 1), (1, [1, 1]), (2, 1), (1, np.nan), (1, "1")])
def test_each_adapter_needs_one_finite_strength(bench, tmp_path, count, scale):
    with pytest.raises(UsageError, match=r"adapter.scale"):
        bench.convert(bench.source(*llama()), adapter=[tmp_path / "a"] * count, adapter_scale=scale)


def test_a_later_adapter_that_replaces_an_earlier_ones_work_says_so(bench, tmp_path, caplog):
    tensors, config = floats(dtype=np.float32)
    adapters = [adapter_with(tensors, tmp_path / str(n), {NORM: tensors[NORM] + n}) for n in (1, 2)]
    result = bench.whole(bench.source(tensors, config), adapter=adapters)
    assert_same_bits({NORM: result[NORM]}, {NORM: tensors[NORM] + 2})
    assert f"has its own {NORM!r}" in caplog.text


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("row", [None, 0, 40_000])
def test_saved_ends_stay_tied_unless_one_element_differs(bench, tmp_path, row, known):
    tensors, config = floats(dtype=np.float32, layers=1)
    config |= {"tie_word_embeddings": True} | ({} if known else {"model_type": "own"})
    width = tensors.pop(HEAD).shape[1]
    more = {name: np.ones((40_001, width), "f4") for name in (EMBEDDING, HEAD)}
    if row is not None:
        more[HEAD][row, 3] = 2
    adapter = adapter_with(tensors, tmp_path / "adapter", more)
    target = bench.convert(bench.source(tensors, config), adapter=adapter, to="hf")
    stated, result = json.loads((target / "config.json").read_text()), load_whole(target)
    assert (stated["tie_word_embeddings"], stated["vocab_size"]) == (row is None, 40_001)
    expected = {EMBEDDING: more[EMBEDDING]} if row is None else more
    assert_same_bits({name: result[name] for name in more if name in result}, expected)


def test_trained_rows_may_follow_the_last_but_leave_no_gap(bench, tmp_path):
    tensors, config = floats(layers=1)
    size, width = tensors.pop(HEAD).shape
    source = bench.source(tensors, config | {"tie_word_embeddings": True})
    rows = np.full((2, width), [[1.001], [2]], "f4")
    adapter = adapter_with(
        tensors, tmp_path / "a", {ROWS: rows}, trainable_token_indices=[size + 1, size]
    )
    for dtype, kind in ((None, BF16), ("fp16", "f2"), ("fp32", "f4")):
        expected = np.vstack([tensors[EMBEDDING].astype("f4"), rows[::-1]]).astype(kind)
        result = bench.whole(source, adapter=adapter, to="hf", dtype=dtype)
        assert_same_bits({EMBEDDING: result[EMBEDDING]}, {EMBEDDING: expected})
    for indices in ([size + 1, 0], [-1, 0], [1]):
        adapter_with(tensors, adapter, {ROWS: rows}, trainable_token_indices=indices)
        with pytest.raises(UnsupportedError, match="trainable_token_indices"):
            bench.convert(source, adapter=adapter)


def test_no_file_of_weights_beside_an_adapter_goes_unnoticed(bench, tmp_path, caplog):
    tensors, config = floats(dtype=np.float32)
    source, adapter = bench.source(tensors, config), adapter_for(tensors, tmp_path / "adapter")
    save_file(adapter / "ema.safetensors", ADAPTER)
    save_file(adapter / "model.safetensors", tensors)
    (adapter / "tower").mkdir()
    save_file(adapter / "tower/model.safetensors", tensors)
    save_file(file := adapter / "norm.safetensors", {NORM: tensors[NORM] + 1})
    with pytest.raises(UnsupportedError, match=r"norm\.safetensors.*non_lora_trainables"):
        bench.convert(source, adapter=adapter)
    file.rename(adapter / "non_lora_trainables.safetensors")
    result = bench.whole(source, adapter=adapter)
    assert_close(result, with_adapter(tensors, adapter) | {NORM: tensors[NORM] + 1})
    for name in ("ema", "model", "tower/model"):
        assert f"Left out '{adapter}/{name}.safetensors'" in caplog.text


@pytest.mark.parametrize("options", [{"merge_lora": True}, {"to": "peft"}])
def test_factors_that_were_not_gathered_are_refused_in_a_trainers_state(bench, options):
    empty = {name: np.zeros(0, "f4") for name in ADAPTER}
    source = bench.source(empty | {f"{Q}.base_layer.weight": random_bits((32, 16))})
    (source / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 4}')
    with pytest.raises(UnsupportedError, match=r"lora_A.*\[0\].*ZeRO-3"):
        bench.convert(source, **options)


def test_the_mean_of_adapters_is_an_adapter(bench, tmp_path):
    tensors, config = floats(dtype=np.float32)
    sources = [adapter_for(tensors, tmp_path / str(a), lora_alpha=a) for a in (2, 10)]
    run("average", *sources, tmp_path / "mean", "--to", "peft", "--weights", "1,3")
    assert json.loads((tmp_path / "mean/adapter_config.json").read_text())["r"] == 8
    result = bench.whole(bench.source(tensors, config), adapter=tmp_path / "mean")
    assert_close(result, with_adapter(tensors, sources[0]))  # The mean of the alphas is 8.
    assert "--to peft" in run("average", *sources, tmp_path / "no", status=1).stderr


def test_a_job_follows_a_lora_run(bench, tmp_path):
    tensors, config = floats(dtype=np.float32)
    base, fixed = bench.source(tensors, config), adapter_for(tensors, tmp_path / "fixed")
    targets = [
        {"path": "out/{step}"},
        {
            "path": "last",
            "adapter": ["fixed", "run/checkpoint-{step}"],
            "adapter_scale": [-1, 2],
            "overwrite": True,
        },
    ]
    job = write_job(tmp_path, source=base.name, adapter="run/checkpoint-{step}", targets=targets)
    assert statuses(ray_reshard.run(job)) == []
    adapter_for(tensors, tmp_path / "run/checkpoint-9")
    settings = (
        adapter_for(tensors, tmp_path / "run/checkpoint-10", lora_alpha=0) / "adapter_config.json"
    )
    settings.rename(tmp_path / "late")
    assert statuses(ray_reshard.run(job)) == [(10, "unfinished")] * 2 + [(9, "converted")] * 2
    for name in ("out/9", "last"):
        assert_close(load_whole(tmp_path / name), with_adapter(tensors, fixed))
    (tmp_path / "late").rename(settings)
    assert statuses(ray_reshard.run(job)) == [(10, "converted")] * 2
    assert_close(load_whole(tmp_path / "out/10"), tensors)
    assert statuses(ray_reshard.run(job)) == [(10, "skipped")] * 2
