"""A delta gives back every bit of its step, in few bytes, between any layouts."""

import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ray_reshard
from benchmarks.models import llama_config
from ray_reshard import ReshardError
from tests.support.command import run
from tests.support.deltas import (
    flip,
    index_of,
    rebuilt_by_the_manual,
    save,
    save_chain,
    save_run,
    size_of,
    stepped,
    trained,
)
from tests.support.llama import files_of
from tests.support.outcomes import layout_file
from tests.support.places import converted, put, visible
from tests.support.quantised import adapter_for
from tests.support.shared import shared_path
from tests.support.tensors import DTYPES, assert_same_bits, load_whole, random_bits

LARGE = llama_config(1, 512, 2048, 8, 4, 4096)


def delta_of(folder, new, old, **options):
    save(folder / "new", new, None), save(folder / "old", old, None)
    ray_reshard.convert(
        folder / "new", folder / "delta", to="delta", base=folder / "old", **options
    )
    return folder / "delta"


def changed_share(delta, **options):
    """Return the bytes of records for each byte of the tensors."""
    records = sum(file.stat().st_size for file in delta.glob("changes-*"))
    return records / ray_reshard.inspect(delta, **options).bytes


@settings(max_examples=20)
@given(data=st.data())
def test_any_bits_of_any_dtype_come_back(data):
    old, new = {}, {}
    for number in range(data.draw(st.integers(1, 5))):
        dtype = data.draw(st.sampled_from([d for d in DTYPES.values() if d is not np.bool_]))
        shape = data.draw(
            st.sampled_from([(), (0, 3), (1,), (7,), (4099,), (33, 130), (3, 5, 700)])
        )
        share = data.draw(st.sampled_from([0, 0.001, 0.02, 0.2, 1]))
        most = data.draw(st.sampled_from([1, 8, 9, 120, 2**62]))
        old[f"t{number}"] = random_bits(shape, dtype, number)
        new |= stepped({f"t{number}": old[f"t{number}"]}, number, share, most)
    with tempfile.TemporaryDirectory() as folder:
        delta = delta_of(Path(folder), new, old)
        assert_same_bits(ray_reshard.load(delta), new)
        assert_same_bits(rebuilt_by_the_manual(delta, old)[0], new)


def test_every_kind_of_block_is_as_the_manual_says(tmp_path):
    weight = trained()["lm_head.weight"].astype(np.float32)
    old = dict.fromkeys(["same", "few", "near", "far", "noise"], weight) | {"flags": weight > 0}
    special = weight.copy()
    special[0, :5] = [np.nan, -np.nan, -0.0, 0.0, np.inf]
    new = stepped({"near": weight}, 0, 1, 300) | {
        "same": weight,
        "few": special,
        "far": weight[::-1] * 1.1,
    }
    new |= {"noise": random_bits(weight.shape), "flags": special > 0}
    tensors, kinds = rebuilt_by_the_manual(delta := delta_of(tmp_path, new, old), old)
    assert kinds == {0, 1, 2, 3, 4}
    assert_same_bits(tensors, new)
    assert_same_bits(ray_reshard.load(delta), new)


def test_tensors_may_come_go_and_change_their_shape_or_dtype(tmp_path):
    old = trained()
    new, embedding, head = stepped(old, 0), "model.embed_tokens.weight", "lm_head.weight"
    new[embedding] = np.concatenate([new[embedding], new[embedding][:3]])
    new[head], new["added"] = new[head][:-7], random_bits((5, 5))
    new["model.norm.weight"] = new["model.norm.weight"].astype(np.float32)
    name = "model.layers.0.mlp.up_proj.weight"
    new[name] = new[name].view(np.int16)
    new[name.replace("up", "gate")] = new[name.replace("up", "gate")].T.copy()
    del new[name.replace("up", "down")]
    delta = delta_of(tmp_path, new, old)
    assert_same_bits(ray_reshard.load(delta), new)
    references = {array[2] for array in index_of(delta)[0]["arrays"] if array[2:]}
    assert {embedding, head, "model.norm.weight"} <= references
    last = stepped(new, 1) | {
        embedding: old[embedding],
        "model.norm.weight": old["model.norm.weight"],
    }
    ray_reshard.convert(
        save(tmp_path / "last", last, None), tmp_path / "next", to="delta", base=delta
    )
    assert_same_bits(ray_reshard.load(tmp_path / "next"), last)


def test_a_step_that_is_cast_is_compared_with_its_base_cast_alike(tmp_path):
    old = {name: array.astype(np.float32) * 1.001 for name, array in trained().items()}
    new = stepped(old, 0, share=1, most=200)
    delta = delta_of(tmp_path, new, old, dtype="bf16")
    assert_same_bits(
        ray_reshard.load(delta), {n: a.astype(ml_dtypes.bfloat16) for n, a in new.items()}
    )
    assert changed_share(delta) < 0.03


def test_a_base_that_does_not_fit_the_steps_dtype_is_not_used_there(tmp_path):
    old = {"w": np.ones(5000, np.float32)}
    new = {"w": old["w"].astype(np.float16)}
    old["w"][[1, 2]] = np.nan, 1e30
    assert_same_bits(ray_reshard.load(delta_of(tmp_path, new, old)), new)


@pytest.mark.usefixtures("real_sizes")
def test_one_percent_of_changes_takes_less_than_eight_thousandths(tmp_path):
    steps = save_run(tmp_path, 1, LARGE, most=3)
    for folder in ("step_0", "step_1"):
        (tmp_path / folder / "tokenizer.json").write_text(json.dumps(list(range(100_000))))
    result = run("convert", "step_1", "delta", "--to", "delta", "--base", "step_0", cwd=tmp_path)
    assert "as delta" in result.stdout
    assert size_of(tmp_path / "delta") < 0.008 * sum(array.nbytes for array in steps[1].values())
    run("convert", "delta", "out", cwd=tmp_path)
    assert visible(files_of(tmp_path / "out")) == visible(
        converted(tmp_path / "step_1", tmp_path / "direct")
    )


@pytest.mark.usefixtures("real_sizes")
def test_moments_take_less_than_they_do_as_tensors(tmp_path):
    rng = np.random.default_rng(0)
    old = {"w.exp_avg": rng.standard_normal((700, 1000), np.float32)}
    new = {"w.exp_avg": 0.9 * old["w.exp_avg"] + rng.standard_normal((700, 1000), np.float32)}
    assert size_of(delta_of(tmp_path, new, old)) < 0.9 * new["w.exp_avg"].nbytes


def test_noise_is_stored_as_it_is(tmp_path):
    assert (
        changed_share(delta_of(tmp_path, *({"w": random_bits((99, 99), seed=n)} for n in (0, 1))))
        == 1
    )


LAYOUTS = {
    "hf": {"to": "hf", "max_shard_size": 50_000},
    "tp": {"tp": 4, "pp": 2},
    "fused": {"tp": 2, "fuse": True},
    "dcp": {"to": "dcp", "fsdp": 3},
    "torch": {"to": "torch"},
    "orbax": {"to": "orbax"},
    "megatron": {"to": "megatron", "tp": 2},
    "vllm": {"to": "vllm", "tp": 2},
    "torchtitan": {"to": "torchtitan", "fsdp": 2},
}
PAIRS = [
    *((name, "hf") for name in LAYOUTS),
    *(("hf", name) for name in [*LAYOUTS][1:]),
    *(("megatron", "megatron"), ("megatron", "torchtitan"), ("dcp", "tp"), ("orbax", "orbax")),
]


@pytest.mark.parametrize(("step", "base"), PAIRS)
def test_between_any_two_layouts(tmp_path, step, base):
    steps = save_run(tmp_path, 1)
    ray_reshard.convert(tmp_path / "step_0", tmp_path / "base", **LAYOUTS[base])
    ray_reshard.convert(tmp_path / "step_1", tmp_path / "step", **LAYOUTS[step])
    ray_reshard.convert(
        tmp_path / "step", delta := tmp_path / "delta", to="delta", base=tmp_path / "base"
    )
    assert changed_share(delta) < 0.03
    ray_reshard.convert(delta, tmp_path / "hf", to="hf")
    assert_same_bits(load_whole(tmp_path / "hf"), steps[1])
    direct = converted(tmp_path / "step", tmp_path / "direct", **LAYOUTS[step])
    assert visible(converted(delta, tmp_path / "again", **LAYOUTS[step])) == visible(direct)


def test_a_base_may_be_stored_turned_and_under_a_wrapper(tmp_path):
    steps = save_run(tmp_path, 1)
    transforms = [
        {"op": "transpose", "match": "*_proj.weight"},
        {"op": "rename", "from": "*", "to": "module.*"},
    ]
    (layout := tmp_path / "layout.yaml").write_text(
        json.dumps(
            {
                "mesh": {"tp": 2},
                "transforms": transforms[:1],
                "rules": [{"match": "*_proj.weight", "shard": ["tp", None]}, {"match": "*"}],
            }
        )
    )
    ray_reshard.convert(tmp_path / "step_0", base := tmp_path / "base", layout=layout)
    (base / "manifest.json").unlink()
    ray_reshard.convert(tmp_path / "step_1", step := tmp_path / "step", layout=layout)
    (step / "manifest.json").unlink()
    ray_reshard.convert(
        step,
        delta := tmp_path / "delta",
        to="delta",
        base=base,
        source_layout=layout,
        transforms=transforms[1:],
    )
    assert changed_share(delta, source_layout=layout) < 0.03
    expected = {f"module.{name}": array for name, array in steps[1].items()}
    assert_same_bits(ray_reshard.load(delta, source_layout=layout), expected)


def test_a_layout_that_only_transforms_is_undone_on_the_step(tmp_path, steps):
    name = "lm_head.weight"
    layout = layout_file(
        tmp_path, {"tp": 1}, {"match": "*"}, transforms=[{"op": "transpose", "match": name}]
    )
    found = ray_reshard.load(tmp_path / "delta_2", source_layout=layout)
    assert_same_bits(found, steps[2] | {name: steps[2][name].T.copy()})


def outcome(source, target, options):
    """Return the files of a conversion, or else that it was refused."""
    try:
        return visible(converted(source, target, **options))
    except ReshardError as error:
        return type(error)


SAVES = {
    "torch/dcp_edge_cases": "dcp",
    "torch/dcp_fsdp2_3ranks_adamw": "dcp megatron",
    "torch/deepspeed_zero2_3ranks": "deepspeed dcp",
    "torch/megatron021_flat_pp2_ep2": "megatron dcp",
    "torch/megatron021_flat_tied_tp2_vpp2": "megatron",
    "torch/megatron_legacy_tp2_pp2": "megatron",
    "torch/torch_save_tied_views": "torch",
    "torch/verl_fsdp2_3ranks": "dcp torch",
    "paddle/dcp_mesh2x2_pp_uneven": "paddle",
    "mindspore/optimizer_shard_adam": "mindspore",
}


@pytest.mark.parametrize("case", SAVES)
def test_a_trainers_save_converts_through_a_delta_as_it_does_directly(tmp_path, case):
    source = shared_path(f"fixtures/{case}/src")
    ray_reshard.convert(source, delta := tmp_path / "delta", to="delta", base=source)
    assert changed_share(delta) == 0
    assert ray_reshard.diff(source, delta).equal
    written = 0
    for to in ["safetensors", "hf", "ranks", *SAVES[case].split()]:
        direct = outcome(source, tmp_path / f"direct-{to}", {"to": to})
        assert outcome(delta, tmp_path / to, {"to": to}) == direct, to
        written += isinstance(direct, dict)
    assert written >= 3


def test_sub_modules_stay_in_their_folders(tmp_path, out):
    source = shared_path("cases/sentence-modules/src")
    ray_reshard.convert(source, delta := tmp_path / "delta", to="delta", base=source)
    direct = converted(source, tmp_path / "direct", to="hf")
    assert visible(converted(delta, out, to="hf")) == visible(direct)


def test_an_adapter_comes_back_with_its_settings(tmp_path, steps, out):
    adapter_for(steps[0], adapter := tmp_path / "adapter")
    ray_reshard.convert(adapter, delta := tmp_path / "delta", to="delta", base=adapter)
    direct = converted(adapter, tmp_path / "direct", to="peft")
    assert visible(converted(delta, out, to="peft")) == visible(direct)
    merged = ray_reshard.load(tmp_path / "step_1", adapter=adapter)
    assert_same_bits(ray_reshard.load(tmp_path / "delta_1", adapter=delta), merged)


def test_side_files_come_back_whether_they_changed_or_not(tmp_path, out):
    save_run(tmp_path, 2)
    for number in range(3):
        step = tmp_path / f"step_{number}"
        (step / "tokenizer.json").write_text(json.dumps(list(range(9000))))
        (step / "tokenizer_config.json").write_text(json.dumps({"step": number}))
        (step / "merges.txt").write_text(str(number // 2) * 9000)
        put(step, "trainer_state.json", "additional_chat_templates/a.jinja")
    put(tmp_path / "step_0", "README.md")
    for number, base in ((1, "step_0"), (2, "delta_1")):
        ray_reshard.convert(
            tmp_path / f"step_{number}",
            tmp_path / f"delta_{number}",
            to="delta",
            base=tmp_path / base,
        )
    assert not list(tmp_path.glob("delta_*/tokenizer.json"))
    for to in ("hf", "dcp"):
        direct = converted(tmp_path / "step_2", tmp_path / f"direct-{to}", to=to)
        assert visible(converted(tmp_path / "delta_2", tmp_path / to, to=to)) == visible(direct)
    (tmp_path / "step_0/tokenizer.json").write_text("{}")
    with pytest.raises(ReshardError, match=r"'tokenizer\.json' from its base.*has changed"):
        ray_reshard.convert(tmp_path / "delta_2", out)
    (tmp_path / "delta_2/tokenizer.json").write_text("[]")
    assert converted(tmp_path / "delta_2", out)["tokenizer.json"] == b"[]"


@pytest.mark.parametrize("memory", ["64KiB", "256MiB"])
def test_a_chain_is_a_source_like_any_other(tmp_path, memory):
    steps = save_chain(tmp_path, 20)
    delta, step = tmp_path / "delta_20", tmp_path / "step_20"
    for number, options in enumerate(
        [{"tp": 4}, {"to": "vllm", "tp": 2}, {"quantize": "int8", "to": "hf"}, {"dtype": "fp32"}]
    ):
        direct = converted(step, tmp_path / f"direct-{number}", **options)
        assert visible(
            converted(delta, tmp_path / str(number), memory=memory, **options)
        ) == visible(direct)
    assert_same_bits(
        ray_reshard.load(delta, tp=2, rank=1, memory=memory), ray_reshard.load(step, tp=2, rank=1)
    )
    assert_same_bits(ray_reshard.load(tmp_path / "delta_7"), steps[7])
    mean = ray_reshard.load([tmp_path / "step_3", step])
    assert_same_bits(ray_reshard.load([tmp_path / "delta_3", delta], memory=memory), mean)
    assert ray_reshard.diff(delta, step, memory=memory).equal
    assert not ray_reshard.diff(delta, tmp_path / "delta_19").equal


def test_open_reads_tensors_and_slices_of_a_chain(tmp_path, steps):
    (tmp_path / "step_0").rename(base := tmp_path / "moved")
    with ray_reshard.open(tmp_path / "delta_3", base=base) as opened:
        assert opened.config["model_type"] == "llama"
        assert_same_bits(dict(opened.stream()), steps[3])
        for index in (np.s_[40:170, 3:9], np.s_[::-7], np.s_[255, 63]):
            found = opened.get_slice("lm_head.weight")[index]
            assert found.tobytes() == steps[3]["lm_head.weight"][index].tobytes()


def test_deltas_are_scanned_and_merged_like_their_steps(tmp_path, steps):
    deltas, wholes = ([tmp_path / f"{kind}_{n}" for n in (2, 3)] for kind in ("delta", "step"))
    found, expected = (ray_reshard.stats(each).checkpoints for each in (deltas, wholes))
    assert [each.tensors for each in found] == [each.tensors for each in expected]
    options = {"method": "task-arithmetic"}
    ray_reshard.merge(deltas, tmp_path / "a", base=tmp_path / "delta_1", **options)
    ray_reshard.merge(wholes, tmp_path / "b", base=tmp_path / "step_1", **options)
    assert_same_bits(load_whole(tmp_path / "a"), load_whole(tmp_path / "b"))


def test_a_slice_needs_and_checks_only_its_own_blocks(tmp_path, steps):
    name, file = "lm_head.weight", tmp_path / "step_0/model.safetensors"
    flip(file, file.read_bytes().index(steps[0][name][-1].tobytes()))
    with ray_reshard.open(tmp_path / "delta_3") as opened:
        assert opened.get_slice(name)[:100].tobytes() == steps[3][name][:100].tobytes()
        with pytest.raises(ReshardError, match="is not the base"):
            opened.get_slice(name)[-2]


def test_a_trainer_writes_a_delta_from_memory(tmp_path, steps, out):
    state, options = stepped(steps[3], 9), {"to": "delta", "base": tmp_path / "delta_3"}
    ray_reshard.convert(state, out, **options)
    assert changed_share(out) < 0.03
    assert_same_bits(ray_reshard.load(out), state)
    state["lm_head.weight"][0] = 1
    ray_reshard.convert(state, out, overwrite=True, **options)
    assert_same_bits(ray_reshard.load(out), state)


def test_the_commands_describe_a_delta(tmp_path, steps):
    found = json.loads(run("inspect", tmp_path / "delta_2", "--json").stdout)
    assert (found["format"], found["model_type"]) == ("delta", "llama")
    assert found["bases"] == [str(tmp_path / "delta_1"), str(tmp_path / "step_0")]
    assert found["tensors"].keys() == steps[2].keys()
    plan = ray_reshard.plan(
        tmp_path / "delta_2/delta.json", tp=2, explain=True, html=tmp_path / "plan.html"
    )
    assert plan.source_format == "delta"
    assert ray_reshard.layouts(tmp_path / "delta_2", devices=2).workable
    plan = ray_reshard.plan(
        tmp_path / "step_3", tmp_path / "new", to="delta", base=tmp_path / "step_2"
    )
    report = ray_reshard.convert(
        tmp_path / "step_3", tmp_path / "new", to="delta", base=tmp_path / "step_2"
    )
    assert (plan.files, plan.bytes_to_read) == (report.files, report.bytes_read)
    assert plan.bytes_to_write > report.bytes_written


@pytest.mark.usefixtures("real_sizes")
def test_a_chain_is_read_once_and_only_where_it_is_needed(tmp_path, out):
    steps = save_chain(tmp_path, 3, LARGE)
    stored = sum(size_of(tmp_path / name) for name in ("step_0", "delta_1", "delta_2", "delta_3"))
    report = ray_reshard.convert(tmp_path / "delta_3", out, tp=2)
    assert report.bytes_read <= 1.3 * stored
    assert ray_reshard.plan(tmp_path / "delta_3", tp=2).bytes_to_read == pytest.approx(
        report.bytes_read, rel=0.01
    )
    name = "model.layers.0.self_attn.q_proj.weight"
    report = ray_reshard.convert(tmp_path / "delta_3", tmp_path / "one", include=name)
    assert report.bytes_read < 1.05 * steps[3][name].nbytes


def test_the_bytes_depend_on_neither_memory_nor_the_layouts(tmp_path, steps):
    expected = files_of(tmp_path / "delta_1")
    options = {"to": "delta", "base": tmp_path / "step_0"}
    assert converted(tmp_path / "step_1", tmp_path / "tight", memory="64KiB", **options) == expected
    ray_reshard.convert(tmp_path / "step_1", tmp_path / "cut", tp=2)
    head = json.loads(converted(tmp_path / "cut", tmp_path / "other", **options)["delta.json"])
    assert head["id"] == json.loads(expected["delta.json"])["id"]


def test_options_shape_the_step_before_it_is_compared(tmp_path, steps):
    options = {"to": "hf", "quantize": "int8"}
    ray_reshard.convert(tmp_path / "step_0", tmp_path / "rounded", **options)
    direct = converted(tmp_path / "step_1", tmp_path / "direct", **options)
    delta = tmp_path / "of-rounded"
    ray_reshard.convert(
        tmp_path / "step_1", delta, to="delta", base=tmp_path / "rounded", quantize="int8"
    )
    assert changed_share(delta) < 0.1
    assert converted(delta, tmp_path / "again", to="hf")["config.json"] == direct["config.json"]
    assert_same_bits(load_whole(tmp_path / "again"), load_whole(tmp_path / "direct"))
