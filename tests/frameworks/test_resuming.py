"""Optimizer state between frameworks, with none of them installed."""

import json

import numpy as np
import pytest

import ray_reshard
from ray_reshard import ReshardError
from tests.support import megatron_files as files
from tests.support.command import run
from tests.support.models import Bench
from tests.support.quantised import adapter_for, floats, with_adapter
from tests.support.shared import shared_path
from tests.support.tensors import assert_same_bits, random_bits
from tests.support.torch_files import save, save_dcp, saved

# Casts and means refuse what is not finite, so only the moments have every pattern of bits.
MODEL = {
    name: np.random.default_rng(seed).standard_normal(array.shape, np.float32)
    for seed, (name, array) in enumerate(files.hugging_face_model().items())
}
ADAM = {
    kind: {
        name: random_bits(array.shape, seed=100 * n + m)
        for m, (name, array) in enumerate(MODEL.items())
    }
    for n, kind in enumerate(("exp_avg", "exp_avg_sq"), 1)
}
SETTINGS = {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-7, "weight_decay": 0.0}
QUERY = "model.layers.0.self_attn.q_proj.weight"


def fsdp_run(folder, states=ADAM, step=5, others=None, key="optim", more=None):
    tensors = {f"model.{name}": array for name, array in MODEL.items()}
    for kind, by_name in states.items():
        tensors |= {f"{key}.state.{name}.{kind}": array for name, array in by_name.items()}
    for name in MODEL if step else ():
        tensors[f"{key}.state.{name}.step"] = np.array(step, np.float32)
    settings = SETTINGS | {"params": list(MODEL)}
    values = {f"{key}.param_groups.0.{name}": value for name, value in settings.items()}
    tensors |= more or {}
    values = {name: value for name, value in values.items() if name not in tensors}
    chunks = {name: (array.shape, [((0,) * array.ndim, array)]) for name, array in tensors.items()}
    save_dcp(folder, chunks, {name: saved(v) for name, v in (values | (others or {})).items()})
    (folder / "config.json").write_text(json.dumps(files.CONFIG))
    return folder


def test_moments_reach_megatron_as_their_weights_do_and_stay_float32(tmp_path):
    ray_reshard.convert(fsdp_run(tmp_path / "run"), tmp_path / "out", to="megatron", dtype="fp16")
    tensors = ray_reshard.load(tmp_path / "out", include=["optimizer.*"])
    expected = {
        f"optimizer.state.{kind}.{name}": array
        for kind, model in (ADAM | {"param": MODEL}).items()
        for name, array in files.stacked_model(model, rows=128).items()
    }
    assert_same_bits(tensors, expected)
    values = ray_reshard.inspect(tmp_path / "out").values
    group = "optimizer.optimizer.param_groups.0"
    assert (values["iteration"], values[f"{group}.step"], values[f"{group}.max_lr"]) == (5, 5, 0.02)


@pytest.mark.parametrize("way", [("megatron", "torchtitan"), ("torchtitan-0.2", "megatron"), ()])
def test_state_and_settings_reach_deepspeed_by_any_way(tmp_path, way):
    source = fsdp_run(tmp_path / "run")
    for to in (*way, "deepspeed"):
        assert ray_reshard.convert(source, tmp_path / to, to=to).optimizer.in_target
        source = tmp_path / to
    moments = {f"{name}.{kind}": ADAM[kind][name] for kind in ADAM for name in MODEL}
    assert_same_bits(ray_reshard.load(source), MODEL | moments)
    values = ray_reshard.inspect(source).values
    assert (values["global_steps"], values["optimizer.state.0.step"]) == (5, 5)
    assert SETTINGS.items() <= values["optimizer.param_groups"][0].items()


@pytest.mark.parametrize("name", ["deepspeed_zero2_3ranks", "deepspeed_zero3_3ranks"])
def test_a_zero_save_becomes_a_universal_one(tmp_path, name):
    source = shared_path(f"fixtures/torch/{name}/src")
    ray_reshard.convert(source, tmp_path, to="deepspeed")
    assert_same_bits(ray_reshard.load(tmp_path), ray_reshard.load(source))
    before, after = (ray_reshard.inspect(folder).values for folder in (source, tmp_path))
    for value in ("global_steps", "optimizer.state.0.step", "optimizer.parameters.0"):
        assert after[value] == before[value]


def test_a_universal_checkpoint_that_lacks_a_moment_is_incomplete(tmp_path):
    ray_reshard.convert(fsdp_run(tmp_path / "run"), tmp_path / "out", to="deepspeed")
    (tmp_path / "out/global_step5/zero" / QUERY / "exp_avg.pt").unlink()
    with pytest.raises(ReshardError, match=r"q_proj.weight lacks exp_avg.pt"):
        ray_reshard.inspect(tmp_path / "out")


def test_weights_alone_start_a_universal_checkpoint_and_replace_an_old_one(tmp_path):
    ray_reshard.convert(fsdp_run(tmp_path / "run"), tmp_path / "out", to="deepspeed")
    source = files.save_hugging_face(tmp_path / "hf", MODEL)
    ray_reshard.convert(source, tmp_path / "out", to="deepspeed", overwrite=True)
    assert_same_bits(ray_reshard.load(tmp_path / "out"), MODEL)
    assert not list(tmp_path.glob("out/global_step5/**/*.pt"))


def test_a_name_cannot_lead_out_of_the_universal_folder(tmp_path):
    source = save(tmp_path / "model.pt", {"../../weight": random_bits((2, 2))})
    with pytest.raises(ReshardError, match="cannot be one"):
        ray_reshard.plan(source, to="deepspeed")


def test_what_cannot_follow_is_named(tmp_path, caplog):
    others = {"rng": b"x", "dataloader.position": 3, "scheduler.last_epoch": 5}
    left_out = ray_reshard.plan(fsdp_run(tmp_path, others=others), to="deepspeed").left_out
    reasons = {name: reason for reason, names in left_out.items() for name in names}
    assert "other state (3 items)" in caplog.text
    for name, reason in zip(
        others, ("random state", "the data loader's", "the target's sch"), strict=True
    ):
        assert reasons[name].startswith(reason)


def test_a_step_count_follows_a_fusion(tmp_path):
    ray_reshard.convert(fsdp_run(tmp_path / "run"), tmp_path / "out", to="dcp", fuse=True)
    tensors = ray_reshard.load(tmp_path / "out")
    assert tensors[f"optim.state.{QUERY.replace('q_', 'qkv_')}.step"] == 5
    assert f"optim.state.{QUERY}.step" not in tensors


MATRICES = {name: array for name, array in MODEL.items() if array.ndim == 2}
SUMMARIES = {
    "adafactor": {"row_var": {name: array[:, :1] for name, array in MATRICES.items()}},
    "8-bit": {"state1": {name: np.ones(a.shape, np.uint8) for name, a in MATRICES.items()}},
}


@pytest.mark.parametrize("optimizer", SUMMARIES)
def test_factored_or_quantised_state_follows_only_a_weight_that_stays_whole(tmp_path, optimizer):
    source = fsdp_run(tmp_path / "run", SUMMARIES[optimizer])
    for options, what in (
        ({"fsdp": 2}, "cut anew"),
        ({"tp": 2}, "cut anew"),
        ({"fuse": True}, "fused"),
    ):
        with pytest.raises(ReshardError, match=f"factored or quantised.*{what}"):
            ray_reshard.plan(source, to="dcp", **options)
    assert not ray_reshard.plan(source, to="dcp", fsdp=2, exclude=["optim.*"]).optimizer.in_target
    assert ray_reshard.plan(source, to="hf").tensors == len(MODEL)
    renaming = [{"op": "rename", "from": "*.q_proj.*", "to": "*.query.*"}]
    ray_reshard.convert(source, tmp_path / "out", to="dcp", transforms=renaming)
    ((kind, by_name),) = SUMMARIES[optimizer].items()
    state = ray_reshard.load(tmp_path / "out")[
        f"optim.state.{QUERY.replace('q_proj', 'query')}.{kind}"
    ]
    assert state.tobytes() == by_name[QUERY].tobytes()


def rank_folders(folder):
    return files.save_rank_folders(folder, MODEL, edit=lambda _, state: state.update(optimizer={}))


def trainer_folder(folder):
    save(folder / "optimizer.pt", {"state": {0: {"exp_avg": random_bits((3,))}}})
    return files.save_hugging_face(folder, MODEL)


LOSSES = {
    "how many steps": lambda folder: fsdp_run(folder, step=None),
    "takes only Adam's": lambda folder: fsdp_run(folder, {"momentum_buffer": MODEL}),
    "numbers the optimizer's state": rank_folders,
    "'optimizer.pt'": trainer_folder,
}


@pytest.mark.parametrize("reason", LOSSES)
@pytest.mark.parametrize("to", ["megatron", "deepspeed", "torchtitan"])
def test_a_training_target_loses_the_state_only_when_asked(tmp_path, reason, to):
    source, target = LOSSES[reason](tmp_path / "run"), tmp_path / "out"
    assert ray_reshard.inspect(source).optimizer.in_source
    for call in (ray_reshard.plan, ray_reshard.convert):
        with pytest.raises(ReshardError, match=f"would lose.*{reason}.*--drop-optimizer"):
            call(source, target, to=to)
    assert not target.exists()
    assert not ray_reshard.plan(source, to=to, exclude="optim*").optimizer.in_target
    assert ray_reshard.plan(source, to="hf").tensors == len(MODEL)
    last = run("convert", source, target, "--to", to, "--drop-optimizer").stdout.splitlines()[-1]
    assert "The optimizer's state is lost" in last
    ray_reshard.convert(target, tmp_path / "back", to="hf")
    assert_same_bits(ray_reshard.load(tmp_path / "back"), MODEL)


def test_a_job_refuses_to_lose_the_state_and_waits_for_state_that_is_being_saved(tmp_path):
    trainer_folder(tmp_path / "numbered")
    fsdp_run(tmp_path / "saving/pytorch_model_fsdp_0", {}, step=None)
    (tmp_path / "saving/optimizer_0").mkdir()
    (tmp_path / "saving/optimizer_0/__0_0.distcp").write_bytes(b"begun")
    for source, status in (("numbered", "failed"), ("saving", "unfinished")):
        targets = [{"path": f"{tmp_path}/{source}-{n}", "to": "dcp"} for n in range(2)]
        targets[1]["drop_optimizer"] = True
        job = tmp_path / f"{source}.yaml"
        job.write_text(json.dumps({"source": f"{tmp_path}/{source}", "targets": targets}))
        outcomes = ray_reshard.run(job).outcomes
        assert [outcome.status for outcome in outcomes] == [status, "converted"]


@pytest.mark.parametrize("to", ["dcp", "torch", "safetensors"])
def test_state_that_could_be_kept_is_dropped_when_asked_in_one_line(tmp_path, caplog, to):
    source = fsdp_run(tmp_path / "run", key="adamw")
    report = ray_reshard.convert(source, tmp_path / "out", to=to, drop_optimizer=True)
    assert (report.optimizer.in_source, report.optimizer.in_target) == (True, False)
    assert_same_bits(ray_reshard.load(tmp_path / "out"), named_model())
    assert not ray_reshard.inspect(tmp_path / "out").values
    (line,) = caplog.messages
    assert f"the optimizer's state ({3 * len(MODEL) + 5} items)" in line


def named_model():
    return {f"model.{name}": array for name, array in MODEL.items()}


@pytest.mark.parametrize("name", ["model_optimized.onnx", "optimum.bin", "optimizer_run.log"])
def test_other_files_are_not_taken_for_an_optimizers(tmp_path, name):
    source = files.save_hugging_face(tmp_path / "optim", MODEL)
    (source / name).write_bytes(b"0")
    base = trainer_folder(tmp_path / "base")
    assert not ray_reshard.plan(source, to="megatron", config=base).optimizer.in_source


def test_state_of_no_known_weight_is_copied_or_refused(tmp_path):
    source = fsdp_run(tmp_path, {}, step=None, more={"optimizer.flat.0": random_bits((7,))})
    assert ray_reshard.plan(source, to="dcp").optimizer.in_target
    with pytest.raises(ReshardError, match=r"which weight 'optimizer\.flat\.0'.*--drop-optimizer"):
        ray_reshard.plan(source, to="deepspeed")


def grouped_run(folder, group_of, *, flattened=False, keys=("optim", "optim"), steps=None, seed=0):
    """Two groups, with the rates 0.01 and 0.02, whose values are listed in a random order."""
    tensors, values = named_model(), {}
    for name in MODEL:
        number, key = group_of(name), keys[group_of(name)]
        states = {kind: ADAM[kind][name] for kind in ADAM}
        states["step"] = np.array((steps or {}).get(name, 5), np.float32)
        tensors |= {f"{key}.state.{name}.{kind}": array for kind, array in states.items()}
        settings = SETTINGS | {"lr": 0.01 * (1 + number)}
        if not flattened:
            settings["params"] = [other for other in MODEL if group_of(other) == number]
        place = name if flattened else number * (keys[0] == keys[1])
        values |= {f"{key}.param_groups.{place}.{k}": saved(v) for k, v in settings.items()}
    order = np.random.default_rng(seed).permutation(list(values)).tolist()
    chunks = {name: (array.shape, [((0,) * array.ndim, array)]) for name, array in tensors.items()}
    save_dcp(folder, chunks, {name: values[name] for name in order})
    (folder / "config.json").write_text(json.dumps(files.CONFIG))
    return folder


def is_vector(name):
    return int(MODEL[name].ndim == 1)


def groups_in(folder, key="optimizer"):
    values, found = ray_reshard.inspect(folder).values, []
    while (group := f"{key}.param_groups.{len(found)}") + ".lr" in values:
        found.append((values[f"{group}.lr"], set(values[f"{group}.params"])))
    return found


TO_FSDP = {"to": "dcp", "names": "state_dict"}
BY_SHAPE = [(0.01, set(MATRICES)), (0.02, MODEL.keys() - MATRICES.keys())]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "form",
    [
        {"flattened": True},
        {"keys": ("optimizers.0", "optimizers.1")},
        {"keys": ("optimizer_2", "optimizer_10")},
        {"keys": ("app.opts.0", "app.opts.1"), "flattened": True},
    ],
    ids=str,
)
def test_groups_do_not_depend_on_the_order_of_the_metadata(tmp_path, form, seed):
    source = grouped_run(tmp_path / "run", is_vector, seed=seed, **form)
    ray_reshard.convert(source, tmp_path / "out", **TO_FSDP)
    assert groups_in(tmp_path / "out") == BY_SHAPE


@pytest.mark.parametrize("flattened", [False, True])
def test_groups_list_the_new_names_of_their_members(tmp_path, flattened):
    source = grouped_run(tmp_path / "run", lambda name: int(".0." in name), flattened=flattened)
    ray_reshard.convert(source, tmp_path / "fused", to="dcp", fuse=True)
    values = ray_reshard.inspect(tmp_path / "fused").values
    fused = QUERY.replace("q_", "qkv_")
    assert QUERY not in repr(values)
    if flattened:
        assert values[f"optim.param_groups.{fused}.lr"] == 0.02
    else:
        assert fused in values["optim.param_groups.1.params"]


@pytest.mark.parametrize("options", [{"to": "torchtitan"}, {"to": "dcp", "fuse": True}], ids=str)
def test_weights_of_different_groups_are_not_fused(tmp_path, options):
    source = grouped_run(tmp_path, lambda name: int("q_proj" in name))
    with pytest.raises(ReshardError, match=r"groups with different settings.*--drop-optimizer"):
        ray_reshard.plan(source, **options)


def test_every_optimizer_folder_of_accelerate_is_read(tmp_path):
    def chunks(tensors):
        return {name: (a.shape, [((0,) * a.ndim, a)]) for name, a in tensors.items()}

    save_dcp(tmp_path / "run/pytorch_model_fsdp_0", chunks(named_model()))
    (tmp_path / "run/config.json").write_text(json.dumps(files.CONFIG))
    for number, (rate, names) in enumerate(BY_SHAPE):
        states = {f"optimizer.state.{n}.{kind}": ADAM[kind][n] for kind in ADAM for n in names}
        settings = SETTINGS | {"lr": rate, "params": sorted(names), "step": 5}
        values = {f"optimizer.param_groups.0.{key}": saved(v) for key, v in settings.items()}
        save_dcp(tmp_path / f"run/optimizer_{number}", chunks(states), values)
    ray_reshard.convert(tmp_path / "run", tmp_path / "out", **TO_FSDP)
    assert groups_in(tmp_path / "out") == BY_SHAPE


def test_deepspeeds_groups_outlast_a_fusion(tmp_path):
    ray_reshard.convert(grouped_run(tmp_path / "run", is_vector), tmp_path / "zero", to="deepspeed")
    ray_reshard.convert(tmp_path / "zero", tmp_path / "fused", to="dcp", fuse=True)
    ray_reshard.convert(tmp_path / "fused", tmp_path / "out", **TO_FSDP)
    assert groups_in(tmp_path / "out") == BY_SHAPE


@pytest.mark.parametrize("key", ["optimizer", "optimizer_state_dict", "optimizer_states"])
@pytest.mark.parametrize("options", [{"to": "megatron"}, {"to": "deepspeed"}, TO_FSDP], ids=str)
def test_numbered_state_beside_the_weights_is_not_lost_unasked(tmp_path, key, options):
    state = {n: {kind: ADAM[kind][name] for kind in ADAM} for n, name in enumerate(MODEL)}
    optimizer = {"state": state, "param_groups": [SETTINGS | {"params": list(state)}]}
    source = save(tmp_path / "last.pt", {"state_dict": MODEL, key: optimizer})
    (tmp_path / "config.json").write_text(json.dumps(files.CONFIG))
    with pytest.raises(ReshardError, match=r"would lose.*--drop-optimizer"):
        ray_reshard.plan(source, **options)
    assert ray_reshard.plan(source, drop_optimizer=True, **options).optimizer.in_source


def test_two_optimizers_of_one_weight_are_not_merged(tmp_path):
    more = {f"second.state.{QUERY}.{kind}": ADAM[kind][QUERY] for kind in ADAM}
    source = fsdp_run(tmp_path, more=more)
    with pytest.raises(ReshardError, match=r"several optimizers have state for .*q_proj"):
        ray_reshard.plan(source, **TO_FSDP)
    assert ray_reshard.plan(source, exclude="second.*", **TO_FSDP).optimizer.in_target


def test_each_parameter_keeps_its_count_of_steps_where_the_trainer_can(tmp_path):
    head = "lm_head.weight"
    source = grouped_run(tmp_path / "run", is_vector, steps={head: 2})
    assert not ray_reshard.convert(source, tmp_path / "out", **TO_FSDP).optimizer.differences
    tensors = ray_reshard.load(tmp_path / "out")
    assert [tensors[f"optimizer.state.{name}.step"] for name in (head, QUERY)] == [2, 5]
    last = run("convert", source, tmp_path / "zero", "--to", "deepspeed").stdout.splitlines()[-1]
    assert f"{head!r} will go on from step 5, and not from 2" in last


def test_settings_that_no_flag_gives_are_in_the_last_line(tmp_path):
    source = grouped_run(tmp_path / "run", is_vector)
    last = run("convert", source, tmp_path / "out", "--to", "megatron").stdout.splitlines()[-1]
    assert "No flag of Megatron gives" in last
    assert "gets 0.01 for 0.02" in last


@pytest.mark.parametrize("options", [{"to": "megatron"}, {"to": "torchtitan"}, TO_FSDP], ids=str)
def test_settings_are_not_made_up(tmp_path, options):
    ray_reshard.convert(fsdp_run(tmp_path / "run"), tmp_path / "bare", to="safetensors")
    with pytest.raises(ReshardError, match=r"lacks the optimizer's settings.*--drop-optimizer"):
        ray_reshard.plan(tmp_path / "bare", **options)
    assert ray_reshard.plan(tmp_path / "bare", to="deepspeed").optimizer.in_target


def test_inspect_and_plan_say_whether_there_is_state(tmp_path):
    source = fsdp_run(tmp_path / "run")
    assert "the source has its state\n" in run("inspect", source).stdout
    assert "and the target keeps it" in run("plan", source, "--to", "torchtitan").stdout
    found = json.loads(run("plan", source, "--to", "hf", "--json").stdout)["optimizer"]
    assert (found["in_source"], found["in_target"]) == (True, False)
    assert not ray_reshard.inspect(
        files.save_hugging_face(tmp_path / "hf", MODEL)
    ).optimizer.in_source


def assert_reaches_deepspeed(source, target, settings):
    assert ray_reshard.convert(source, target, to="deepspeed").optimizer.in_target
    moments = {f"{name}.{kind}": ADAM[kind][name] for kind in ADAM for name in MODEL}
    assert_same_bits(ray_reshard.load(target), MODEL | moments)
    values = ray_reshard.inspect(target).values
    assert values["optimizer.state.0.step"] == 5
    assert settings.items() <= values["optimizer.param_groups"][0].items()


@pytest.mark.parametrize("key", ["opt", "adamw", "optimizers.0"])
def test_the_optimizer_may_be_saved_under_any_key(tmp_path, key):
    ray_reshard.convert(fsdp_run(tmp_path / "run", key=key), tmp_path / "between", to="megatron")
    for source in ("run", "between"):
        assert_reaches_deepspeed(tmp_path / source, tmp_path / f"from-{source}", SETTINGS)


@pytest.mark.parametrize("way", ["megatron", "torchtitan"])
def test_a_rate_that_is_a_tensor_follows(tmp_path, way):
    source = fsdp_run(tmp_path / "run", more={"optim.param_groups.0.lr": np.array(0.25, "f4")})
    ray_reshard.convert(source, tmp_path / way, to=way)
    assert_reaches_deepspeed(tmp_path / way, tmp_path / "out", SETTINGS | {"lr": 0.25})


def test_adams_kind_of_weight_decay_follows_or_is_named(tmp_path, caplog):
    settings = {"weight_decay": 0.1, "decoupled_weight_decay": False}
    others = {f"optim.param_groups.0.{name}": value for name, value in settings.items()}
    source = fsdp_run(tmp_path / "run", others=others)
    assert_reaches_deepspeed(source, tmp_path / "out", settings)
    ray_reshard.plan(source, to="megatron")
    assert "Megatron will decouple it" in caplog.text


@pytest.mark.parametrize("to", ["megatron", "torchtitan"])
def test_factored_state_is_not_taken_for_a_misshapen_weight(tmp_path, to):
    with pytest.raises(ReshardError, match=r"factored or quantised.*--exclude 'optim.state.\*'"):
        ray_reshard.plan(fsdp_run(tmp_path, SUMMARIES["adafactor"]), to=to)


def test_a_float32_megatron_run_without_the_distributed_optimizer(tmp_path):
    """It saves torch's own state_dict, where the other optimizers wrap it."""
    tensors = files.stacked_model(MODEL)
    for kind, by_name in ADAM.items():
        stacked = files.stacked_model(by_name)
        tensors |= {f"optimizer.state.{kind}.{name}": array for name, array in stacked.items()}

    def optimizer(for_experts):
        group = SETTINGS | {"wd_mult": 1.0, "is_expert_parallel": for_experts}
        return {"state": {"common_step": np.array(5, np.float32)}, "param_groups": [group]}

    state = {"optimizer": {0: optimizer(False), 1: optimizer(True)}}
    source = files.save_distributed(tmp_path / "run", tensors, state=state)
    assert_reaches_deepspeed(source, tmp_path / "universal", SETTINGS)
    ray_reshard.convert(source, tmp_path / "one", to="megatron", ep=1)
    values = ray_reshard.inspect(tmp_path / "one").values
    assert values["optimizer.param_groups.0.is_expert_parallel"] is False


def test_master_weights_do_not_undo_an_adapter_or_a_rounding(tmp_path):
    bench = Bench(tmp_path)
    tensors, config = floats(dtype=np.float32, layers=1)
    states = {f"optimizer.state.{k}.{n}": a for k in ("param", *ADAM) for n, a in tensors.items()}
    source, adapter = (
        bench.source(tensors | states, config),
        adapter_for(tensors, tmp_path / "lora"),
    )
    for options in ({"adapter": adapter}, {"quantize": "fp8-channel"}):
        with pytest.raises(ReshardError, match=r"no optimizer knows.*--drop-optimizer"):
            ray_reshard.plan(source, to="dcp", **options)
    options = {"adapter": adapter, "drop_optimizer": True}
    report = ray_reshard.convert(source, tmp_path / "out", to="deepspeed", **options)
    assert report.optimizer.reason == "no optimizer knows the merged weights"
    merged = ray_reshard.load(tmp_path / "out")[QUERY]
    np.testing.assert_allclose(merged, with_adapter(tensors, adapter)[QUERY], atol=1e-6)
    rounded = bench.convert(
        source, to="dcp", names="state_dict", quantize="fp8-channel", exclude="optimizer.*"
    )
    assert ray_reshard.load(rounded)[QUERY].itemsize == 1


@pytest.mark.parametrize("to", ["deepspeed", "megatron", "dcp"])
def test_neither_zeros_nor_master_weights_pass_for_the_moments(tmp_path, to):
    source = tmp_path / "megatron"
    ray_reshard.convert(fsdp_run(tmp_path / "run"), source, to="megatron")
    with pytest.raises(ReshardError, match=r"averaged weights.*--drop-optimizer"):
        ray_reshard.average([source, source], tmp_path / "average", to=to)
    for command in (
        ("convert", source, "--exclude", "*exp_avg*"),
        ("average", source, source, "--drop-optimizer"),
    ):
        last = run(*command, tmp_path / command[0], "--to", to).stdout.splitlines()[-1]
        assert "The optimizer's state is lost" in last


@pytest.mark.parametrize("is_equal", [True, False])
def test_a_tied_head_that_a_dcp_stores_twice_is_not_taken_for_frozen(tmp_path, is_equal):
    head, embedding = "lm_head.weight", "model.embed_tokens.weight"
    states = {kind: {n: a for n, a in own.items() if n != head} for kind, own in ADAM.items()}
    more = {f"model.{head}": MODEL[embedding if is_equal else head]}
    source = fsdp_run(tmp_path / "run", states, more=more)
    (source / "config.json").write_text(json.dumps(files.CONFIG | {"tie_word_embeddings": True}))
    options = {"to": "deepspeed", "exclude": [f"optim.state.{head}.step"]}
    if is_equal:
        assert not ray_reshard.convert(source, tmp_path / "out", **options).optimizer.differences
        assert_same_bits({head: ray_reshard.load(tmp_path / "out")[head]}, {head: MODEL[embedding]})
    else:
        with pytest.raises(ReshardError, match="should be tied"):
            ray_reshard.convert(source, tmp_path / "out", **options)
