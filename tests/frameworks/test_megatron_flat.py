"""Megatron's default optimizer format, against its own fully_reshardable save of the same state."""

import json
import shutil

import numpy as np
import pytest
import yaml

import ray_reshard
from benchmarks import flat_optimizer
from ray_reshard import ReshardError
from tests.support.command import run
from tests.support.shared import shared_path
from tests.support.tensors import assert_same_bits, load_whole
from tests.support.torch_files import save

EXPERTS, TIED = "megatron021_flat_pp2_ep2", "megatron021_flat_tied_tp2_vpp2"
STEP = "iter_0000007"


def expected(name):
    return ray_reshard.load(shared_path(f"fixtures/torch/{name}/full.safetensors"))


def copy_of(name, tmp_path, **changes):
    source = tmp_path / "source"
    shutil.copytree(
        shared_path(f"fixtures/torch/{name}/src"), source, copy_function=shutil.copyfile
    )
    file = source / STEP / "run_config.yaml"
    config = yaml.safe_load(file.read_text())
    config["model"]["transformer"] |= changes
    file.write_text(yaml.dump(config))
    return source


@pytest.mark.parametrize("name", [EXPERTS, TIED])
def test_every_parameter_gets_its_own_state(name, tmp_path):
    ray_reshard.convert(shared_path(f"fixtures/torch/{name}/src"), tmp_path, to="safetensors")
    assert_same_bits(load_whole(tmp_path), expected(name))


@pytest.mark.parametrize("to", ["hf", "dcp"])
def test_keep_vocab_keeps_the_rows_that_pad_the_vocabulary(to, tmp_path):
    source, embedding = shared_path(f"fixtures/torch/{EXPERTS}/src"), "model.embed_tokens.weight"
    padded = expected(EXPERTS)["embedding.word_embeddings.weight"]
    ray_reshard.convert(source, tmp_path / "base", to="hf")
    config = json.loads((tmp_path / "base/config.json").read_text()) | {"vocab_size": 100}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for keep_vocab, rows in ((False, 100), (True, len(padded))):
        target, names = tmp_path / str(rows), "state_dict" if to == "dcp" else None
        options = {"config": tmp_path / "config.json", "names": names, "keep_vocab": keep_vocab}
        ray_reshard.convert(source, target, to=to, **options)
        tensors = ray_reshard.load(target)
        assert {len(tensors[n]) for n in tensors if embedding in n and tensors[n].ndim} == {rows}
        assert np.array_equal(tensors[embedding].astype(padded.dtype), padded[:rows])
        assert json.loads((target / "config.json").read_text())["vocab_size"] == rows


def test_the_checks_overrule_a_wrong_kind_of_layer(tmp_path):
    source = copy_of(
        EXPERTS, tmp_path, transformer_impl="transformer_engine", moe_grouped_gemm=True
    )
    assert_same_bits(ray_reshard.load(source), expected(EXPERTS))


def test_two_swapped_parameters_of_one_size_are_refused(tmp_path):
    source, tensors = copy_of(EXPERTS, tmp_path), expected(EXPERTS)
    masters = tensors["optimizer.state.param.decoder.layers.mlp.experts.experts.linear_fc2.weight"]
    first, second = masters[0, 0].tobytes(), masters[0, 1].tobytes()
    for file in source.glob("*/*.distcp"):
        parts = file.read_bytes().split(first)
        file.write_bytes(second.join(part.replace(second, first) for part in parts))
    ray_reshard.convert(source, tmp_path / "weights", to="hf")
    with pytest.raises(ReshardError, match=r"master weight of .*linear_fc2.* does not round"):
        ray_reshard.convert(source, tmp_path / "out", to="megatron")
    assert not (tmp_path / "out" / STEP).exists()


UNPROVEN = {
    "tensor_model_parallel_size=2": "no chunk has those edges",
    "virtual_pipeline_model_parallel_size=2": "saved 1 buffers",
    "num_layers_in_first_pipeline_stage=1": "no chunk has those edges",
    "mla_down_proj_fusion=true": "mla_down_proj_fusion",
    "pipeline_model_parallel_layout=Et*999|L": "do not deal 4 layers",
}


@pytest.mark.parametrize("change", UNPROVEN)
def test_state_that_cannot_be_proven_stops_only_a_target_that_would_hold_it(tmp_path, change):
    source = copy_of(EXPERTS, tmp_path, **yaml.safe_load(change.replace("=", ": ")))
    assert UNPROVEN[change] in ray_reshard.inspect(source).optimizer.reason
    with pytest.raises(ReshardError, match=r"cannot be told apart.*--drop-optimizer"):
        ray_reshard.plan(source, to="megatron")
    assert ray_reshard.plan(source, to="hf").optimizer.in_target is False
    assert not ray_reshard.plan(source, to="megatron", exclude=["optimizer.*"]).optimizer.in_target


def test_the_order_of_transformer_engine_with_ranks_that_end_inside_rows(tmp_path, monkeypatch):
    sizes = {2048: 192, 1024: 96, 1536: 144, 5632: 320, 2816: 160}
    layer = {
        leaf: (tuple(map(sizes.get, shape)), axis)
        for leaf, (shape, axis) in flat_optimizer.LAYER.items()
    }
    monkeypatch.setattr(flat_optimizer, "LAYER", layer)
    flat_optimizer.write_run(tmp_path, gib=0)
    tensors = ray_reshard.load(tmp_path)
    for name in (f"decoder.layers.{leaf}" for leaf in layer):
        moment = tensors[f"optimizer.state.exp_avg_sq.{name}"]
        assert np.array_equal(moment.astype(tensors[name].dtype), tensors[name])


def groups_in(folder):
    values = ray_reshard.inspect(folder).values
    if "optimizer" not in values:
        return [[value for name, value in values.items() if name.endswith("is_expert_parallel")]]
    chain = (one["optimizer"]["param_groups"] for one in values["optimizer"].values())
    return [[group["is_expert_parallel"] for group in groups] for groups in chain]


def test_optimizers_are_regrouped_between_one_and_several_expert_ranks(tmp_path):
    source, apart = shared_path(f"fixtures/torch/{EXPERTS}/src"), [[False, False], [True]]
    ray_reshard.convert(source, tmp_path / "same", to="megatron", pp=2)
    assert groups_in(tmp_path / "same") == apart
    ray_reshard.convert(source, tmp_path / "one", to="megatron", ep=1)
    assert groups_in(tmp_path / "one") == [[False, False]]
    ray_reshard.convert(tmp_path / "one", tmp_path / "four", to="megatron", ep=4)
    assert groups_in(tmp_path / "four") == apart
    assert_same_bits(ray_reshard.load(tmp_path / "four"), expected(EXPERTS))


def test_the_trainers_other_files_go_with_the_run_and_its_tokenizer_with_the_model(tmp_path):
    source = copy_of(TIED, tmp_path)
    (source / STEP / "tokenizer").mkdir()
    (source / STEP / "tokenizer/tokenizer.json").write_text("{}")
    result = run("convert", source, tmp_path / "run", "--to", "megatron", "--tp", 4)
    assert "--tensor-model-parallel-size 4" in result.stdout
    assert "Left out" not in result.stderr
    names = ("run_config.yaml", "train_state.pt", "tokenizer/tokenizer.json")
    for name in ("latest_train_state.pt", *(f"{STEP}/{name}" for name in names)):
        assert (tmp_path / "run" / name).read_bytes() == (source / name).read_bytes()
    values = ray_reshard.inspect(tmp_path / "run").values
    assert (values["iteration"], values["opt_param_scheduler.lr_decay_steps"]) == (7, 80)
    assert values["content_metadata.distrib_optim_sharding_type"] == "fully_reshardable"
    ray_reshard.convert(source, tmp_path / "hf", to="hf")
    assert (tmp_path / "hf/tokenizer.json").read_text() == "{}"


def test_the_train_state_overrules_the_text_tracker(tmp_path):
    source = copy_of(TIED, tmp_path)
    (source / "latest_checkpointed_iteration.txt").write_text("3")
    assert ray_reshard.inspect(source).source.endswith(STEP)


@pytest.mark.parametrize("name", ["attn_logit_softcapping", "activation_func_tanh_clamp_scale"])
def test_a_harmful_setting_under_the_transformer_is_refused(tmp_path, name):
    with pytest.raises(ReshardError, match=f"{name}=30"):
        ray_reshard.plan(copy_of(TIED, tmp_path, **{name: 30.0}), to="hf")


def test_only_an_unknown_setting_that_is_switched_on_is_named(tmp_path, caplog):
    ray_reshard.plan(copy_of(EXPERTS, tmp_path, new_trick=2, another_trick=False), to="hf")
    assert "was trained with 'new_trick=2', of which" in caplog.text


def as_bridge_saves_it(source):
    save(source / STEP / "common.pt", {"iteration": 7, "checkpoint_version": 3.0})
    return source


def test_bridge_needs_no_args_for_the_optimizer_or_the_order_of_rows(tmp_path):
    source = as_bridge_saves_it(copy_of(TIED, tmp_path, rotary_interleaved=True))
    assert_same_bits(ray_reshard.load(source), expected(TIED))
    ray_reshard.convert(source, tmp_path / "pairs", to="hf")
    ray_reshard.convert(shared_path(f"fixtures/torch/{TIED}/src"), tmp_path / "halves", to="hf")
    pairs, halves = (
        load_whole(tmp_path / name)["model.layers.1.self_attn.k_proj.weight"]
        for name in ("pairs", "halves")
    )
    assert np.array_equal(pairs[:6], halves[[0, 2, 4, 1, 3, 5]])


@pytest.mark.parametrize(("pads", "size", "rows"), [(True, 100, 100), (False, 256, 256)])
def test_the_vocabulary_of_bridge_is_padded_unless_it_says_otherwise(tmp_path, pads, size, rows):
    file = as_bridge_saves_it(copy_of(TIED, tmp_path)) / STEP / "run_config.yaml"
    config = yaml.safe_load(file.read_text())
    config["model"] |= {"should_pad_vocab": pads, "vocab_size": size}
    file.write_text(yaml.dump(config))
    ray_reshard.convert(tmp_path / "source", tmp_path / "hf", to="hf")
    assert len(load_whole(tmp_path / "hf")["model.embed_tokens.weight"]) == rows


def test_both_names_of_a_tied_weight_get_its_master(tmp_path):
    source = shared_path(f"fixtures/torch/{TIED}/src")
    ray_reshard.convert(source, tmp_path, to="dcp", names="state_dict")
    tensors = ray_reshard.load(tmp_path)
    master = expected(TIED)["optimizer.state.param.embedding.word_embeddings.weight"]
    names = ("model.embed_tokens.weight", "lm_head.weight")
    assert_same_bits({name: tensors[name] for name in names}, dict.fromkeys(names, master))
    assert tensors[f"optimizer.state.{names[0]}.step"] == 1


@pytest.mark.parametrize("remainders", [False, True])
def test_masters_that_are_only_remainders_go_to_no_other_framework(tmp_path, remainders):
    source = copy_of(TIED, tmp_path, bf16=True)
    config = yaml.safe_load((file := source / STEP / "run_config.yaml").read_text())
    settings = {"use_precision_aware_optimizer": True, "store_param_remainders": remainders}
    file.write_text(yaml.dump(config | {"optimizer": config["optimizer"] | settings}))
    assert not ray_reshard.plan(source, to="hf").optimizer.in_target
    assert not ray_reshard.plan(source, to="deepspeed", drop_optimizer=True).optimizer.in_target
    if remainders:
        with pytest.raises(ReshardError, match=r"precision-aware.*--drop-optimizer"):
            ray_reshard.plan(source, to="deepspeed")
    else:
        assert ray_reshard.plan(source, to="deepspeed").optimizer.in_target
