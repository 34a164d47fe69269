"""Reading Megatron's two formats."""

import json
import shutil

import pytest

import ray_reshard
from ray_reshard.core.errors import IncompleteCheckpointError, ReshardError
from tests.support import megatron_files as files
from tests.support.command import run
from tests.support.megatron_files import TRACKER, save_distributed, save_rank_folders
from tests.support.shared import shared_path
from tests.support.tensors import assert_same_bits, load_file, load_whole, random_bits
from tests.support.torch_files import Named, saved

MODEL, MIXTURE = files.hugging_face_model(), files.hugging_face_model(experts=True)
STACKED = files.stacked_model(MODEL)


@pytest.fixture
def convert(tmp_path):
    def converted(source, to="hf", **options):
        ray_reshard.convert(source, tmp_path / "out", to=to, overwrite=True, **options)
        return load_whole(tmp_path / "out")

    return converted


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def test_the_torch_dist_fixture(convert):
    case = shared_path("fixtures/torch/megatron_dist_tp2_pp2")
    assert_same_bits(convert(case / "src", "safetensors"), load_file(case / "full.safetensors"))
    weights = convert(case / "src", config=case / "config.json")
    assert_same_bits(weights, load_file(case / "hf.safetensors"))
    with pytest.raises(ReshardError, match=r"no saved arguments.*--config"):
        convert(case / "src")


@pytest.mark.parametrize("given", [False, True])
def test_the_fixture_of_rank_folders(convert, tmp_path, given):
    case = shared_path("fixtures/torch/megatron_legacy_tp2_pp2")
    weights = convert(case / "src", config=case / "config.json" if given else None)
    assert_same_bits(weights, load_file(case / "full.safetensors"))
    ours, theirs = (json.loads((at / "config.json").read_text()) for at in (tmp_path / "out", case))
    shared = ours.keys() & theirs.keys() - {"bos_token_id", "eos_token_id"}
    assert len(shared) >= 15
    assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}


@pytest.mark.parametrize("item", [False, True])
@pytest.mark.parametrize("inner", ["", "iter_0000003"])
def test_sizes_come_from_either_home_of_the_common_state(convert, source, item, inner):
    assert_same_bits(convert(save_distributed(source, STACKED, item=item) / inner), MODEL)


@pytest.mark.parametrize(
    "cut",
    [
        {},
        {"tp": 2},
        {"stages": [[3, 1]]},
        {"stages": [[0, 2, 2, 0]]},
        {"tp": 2, "stages": [[1, 1], [1, 1]]},
        {"stages": [[0, 2], [1, 1]]},
    ],
    ids=str,
)
def test_rank_folders_are_joined(convert, source, cut):
    assert_same_bits(convert(save_rank_folders(source, MODEL, **cut)), MODEL)


@pytest.mark.parametrize(
    "cut",
    [{"ep": 2}, {"ep": 4, "tp": 2}, {"stages": [[2, 2]]}, {"ep": 2, "stages": [[1, 3]]}],
    ids=str,
)
@pytest.mark.parametrize("stated", [True, False])
def test_a_folders_suffix_is_a_stage_or_a_rank_of_experts(convert, source, cut, stated):
    unsaid = {f"{axis}_model_parallel_size": None for axis in ("tensor", "pipeline", "expert")}
    save_rank_folders(source, MIXTURE, {} if stated else unsaid, **cut)
    assert_same_bits(convert(source), MIXTURE)


def test_safetensors_keeps_stored_names_with_global_numbers(convert, source):
    tensors = convert(
        save_rank_folders(source, MIXTURE, tp=2, ep=2, stages=[[2, 2]]), "safetensors"
    )
    expected = {f"decoder.layers.3.{name}": a for name, a in files.local_layer(MIXTURE, 3).items()}
    assert_same_bits({name: a for name, a in tensors.items() if ".layers.3." in name}, expected)


def test_the_arguments_survive_the_native_format(convert, source, tmp_path):
    save_distributed(source, STACKED, {"rotary_interleaved": True})
    ray_reshard.convert(source, tmp_path / "ranks", fsdp=3)
    assert_same_bits(convert(tmp_path / "ranks"), convert(source))


def test_degrees_cut_the_model_under_hugging_face_names(source):
    shard = ray_reshard.load(save_distributed(source, STACKED), tp=2, rank=1)
    name = "model.layers.2.self_attn.k_proj.weight"
    assert shard[name].tobytes() == MODEL[name][files.HEAD :].tobytes()


@pytest.mark.parametrize("text", [b"3\n", b"\xef\xbb\xbf3\r\n", b" 0000003 "])
def test_the_tracker_as_editors_save_it(convert, source, text):
    (save_distributed(source, STACKED) / TRACKER).write_bytes(text)
    assert_same_bits(convert(source), MODEL)


@pytest.mark.parametrize("text", [b"../x", b"-1", b"latest", "3".encode("utf-16"), b"9" * 5000])
def test_a_tracker_that_names_no_iteration(source, text):
    (save_distributed(source, STACKED) / TRACKER).write_bytes(text)
    assert TRACKER in run("inspect", source, status=1).stderr


@pytest.mark.parametrize(
    "lost",
    ["iter_0000003", *(f"iter_0000003/{n}" for n in ("metadata.json", "common.pt", ".metadata"))],
)
def test_an_unfinished_distributed_save(convert, source, lost):
    (save_distributed(source, STACKED) / lost).rename(source / "elsewhere")
    with pytest.raises(IncompleteCheckpointError, match=lost):
        convert(source)


@pytest.mark.parametrize("lost", ["mp_rank_00_000", "mp_rank_01_00*", "mp_rank_0*_001"])
def test_missing_ranks_even_the_last_ones(convert, source, lost):
    for folder in save_rank_folders(source, MODEL, tp=2, stages=[[2, 2]]).glob(f"*/{lost}"):
        shutil.rmtree(folder)
    with pytest.raises(IncompleteCheckpointError, match=f"lacks '{lost.replace('*', '0')}"):
        convert(source)


def _on_last_rank(change):
    return lambda name, state: name == "mp_rank_01" and change(state)


QKV = "decoder.layers.1.self_attention.linear_qkv.weight"
DAMAGE = {
    "iteration 4": _on_last_rank(lambda state: state.update(iteration=4)),
    f"{QKV}' is missing from .*mp_rank_01": _on_last_rank(lambda state: state["model"].pop(QKV)),
    "'mixer.in_proj.weight' .* is unknown": lambda _, state: state["model"].update(
        {"mixer.in_proj.weight": random_bits((2,))}
    ),
    "no plain tensor": lambda _, state: state["model"].update({QKV: Named("te.Float8Tensor")()}),
    "before Megatron-Core": lambda _, state: state.update(model={"language_model": {}}),
    "virtual stages": lambda _, state: state.update(model1=state.pop("model")),
    "without a gap": lambda _, state: state["model"].update(
        {QKV.replace("1", "9"): random_bits((2, 2))}
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_rank_files_that_do_not_fit_together(convert, source, message):
    with pytest.raises(ReshardError, match=message):
        convert(save_rank_folders(source, MODEL, tp=2, edit=DAMAGE[message]), "safetensors")


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_layers": 8},
        {"num_experts": 8},
        {"num_experts": 4, "expert_tensor_parallel_size": 1},
        {"moe_mlp_glu_interleave_size": 2},
    ],
    ids=str,
)
def test_arguments_that_the_ranks_do_not_follow(convert, source, arguments):
    with pytest.raises(ReshardError, match=f"saved with {list(arguments)[-1]}="):
        convert(save_rank_folders(source, MIXTURE, arguments, tp=2), "safetensors")


def test_the_last_stages_copy_of_a_tied_embedding_is_compared(convert, source):
    tied = {"untie_embeddings_and_output_weights": False}
    with pytest.raises(ReshardError, match=r"output_layer\.weight.* differ"):
        convert(save_rank_folders(source, MODEL, tied, stages=[[2, 2]]))
    model = MODEL | {"lm_head.weight": MODEL["model.embed_tokens.weight"]}
    weights = convert(save_rank_folders(source, model, tied, stages=[[2, 2]]))
    assert_same_bits(weights, {name: a for name, a in model.items() if name != "lm_head.weight"})


BUCKET = "chained_0.optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_x.bucket_idx_0.exp_avg"
OPTIMIZERS = {
    "dp_reshardable": ({BUCKET: random_bits((7,))}, {}),
    "dp_zero_gather_scatter": ({}, {"optimizer.distributed.param_state/shard_0_1": saved([1])}),
    "fully_sharded_model_space": (
        {"optimizer.state.exp_avg.decoder.final_layernorm.weight": random_bits((files.HIDDEN,))},
        {},
    ),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_optimizers_that_cannot_be_converted_are_named(convert, source, caplog, kind):
    tensors, others = OPTIMIZERS[kind]
    state = {"optimizer": {0: {"param_state_sharding_type": kind}}}
    save_distributed(source, STACKED | tensors, state=state, others=others)
    assert_same_bits(convert(source, "safetensors"), STACKED)
    assert f"saved as {kind}" in caplog.text


def test_the_optimizer_of_rank_files_is_named(convert, source, caplog):
    moments = {"state": {0: {"exp_avg": random_bits((3,))}}}
    save_rank_folders(source, MODEL, edit=lambda _, state: state.update(optimizer=moments))
    assert_same_bits(convert(source), MODEL)
    assert "Left out 'optimizer': this format numbers" in caplog.text


def test_other_backends_are_refused_by_name(convert, source):
    step = save_distributed(source, STACKED) / "iter_0000003"
    (step / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    with pytest.raises(ReshardError, match="'zarr' backend"):
        convert(source)
    for name in ("metadata.json", "common.pt"):
        (step / name).unlink()
    with pytest.raises(ReshardError, match="torch_dcp"):
        convert(source)


def test_another_programs_metadata_does_not_make_it_megatron(source):
    step = save_distributed(source, STACKED) / "iter_0000003"
    (step / "metadata.json").write_text('{"run": "mine"}')
    assert ray_reshard.inspect(step).format == "dcp"


@pytest.mark.parametrize("parts", [1, 2])
def test_a_latents_projection_is_whole_with_transformer_engine_and_else_cut(convert, source, parts):
    name, whole = "decoder.layers.0.self_attention.linear_kv_down_proj.weight", random_bits((6, 12))

    def add(folder, state):
        state["model"][name] = whole.reshape(parts, -1, 12)[int(folder[-1]) % parts]

    with pytest.raises(ReshardError, match="may be whole or cut"):
        convert(save_rank_folders(source, MODEL, tp=2, edit=add), "safetensors")
    save_rank_folders(source, MODEL, {"kv_lora_rank": 4, "qk_pos_emb_head_dim": 2}, tp=2, edit=add)
    assert_same_bits({name: convert(source, "safetensors")[name]}, {name: whole})
