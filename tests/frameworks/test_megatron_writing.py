"""--to megatron. tests/interop has Megatron-Core load the result."""

import os

import ml_dtypes
import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import ReshardError
from tests.support import megatron_files as files
from tests.support.megatron_files import HIDDEN, LAYERS, TRACKER, save_hugging_face
from tests.support.tensors import assert_same_bits, load_whole, random_bits
from tests.support.torch_files import saved

MODEL, MIXTURE = files.hugging_face_model(), files.hugging_face_model(experts=True)
MIXTRAL = {"model_type": "mixtral", "num_local_experts": files.EXPERTS}
STACKED = files.stacked_model(MODEL)
DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 2), (4, 3)])
def test_a_release_holds_stacked_layers_and_a_vocabulary_padded_for_the_degree(tmp_path, tp, pp):
    source, out = save_hugging_face(tmp_path / "hf", MODEL), tmp_path / "out"
    ray_reshard.convert(source, out, to="megatron", tp=tp, pp=pp)
    assert (out / TRACKER).read_text() == "release"
    assert len(list(out.glob("release/*.distcp"))) == tp * pp
    assert_same_bits(ray_reshard.load(out), files.stacked_model(MODEL, rows=128 * tp))
    ray_reshard.convert(out / "release", tmp_path / "back", to="hf")
    assert_same_bits(load_whole(tmp_path / "back"), MODEL)


def test_the_tracker_is_the_last_file_to_appear(tmp_path, monkeypatch):
    appeared = []
    for name in ("replace", "rename"):
        move = getattr(os, name)
        monkeypatch.setattr(os, name, lambda a, b, move=move: (appeared.append(str(b)), move(a, b)))
    ray_reshard.convert(save_hugging_face(tmp_path / "hf", MODEL), tmp_path / "out", to="megatron")
    last = [name.removeprefix(f"{tmp_path}/out/") for name in appeared[-3:]]
    assert last == ["release/.metadata", "release/metadata.json", TRACKER]


@pytest.mark.parametrize("from_ranks", [False, True])
def test_experts_are_stacked_and_norms_have_the_names_of_both_kinds_of_layer(tmp_path, from_ranks):
    if from_ranks:
        files.save_rank_folders(tmp_path / "source", MIXTURE, tp=2, ep=2, stages=[[2, 2]])
    else:
        save_hugging_face(tmp_path / "source", MIXTURE, **MIXTRAL)
    ray_reshard.convert(tmp_path / "source", tmp_path / "out", to="megatron", pp=2, ep=4)
    tensors = ray_reshard.load(tmp_path / "out")
    experts = tensors["decoder.layers.mlp.experts.experts.linear_fc1.weight"]
    expected = files.local_layer(MIXTURE, 3)
    assert experts[3, 2].tobytes() == expected["mlp.experts.linear_fc1.weight2"].tobytes()
    for norm in ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"):
        stored = tensors[f"decoder.layers.{norm}"][3]
        assert stored.tobytes() == expected["pre_mlp_layernorm.weight"].tobytes()
    ray_reshard.convert(tmp_path / "out", tmp_path / "back", to="hf")
    assert_same_bits(load_whole(tmp_path / "back"), MIXTURE)


@pytest.mark.parametrize("item", [False, True])
def test_a_reshardable_optimizer_keeps_its_run_and_iteration(tmp_path, caplog, item):
    moments = files.stacked_model({name: array[::-1] for name, array in MODEL.items()})
    tensors = STACKED | {f"optimizer.state.exp_avg.{name}": a for name, a in moments.items()}
    random_state = saved([np.arange(5)])
    source = files.save_distributed(
        tmp_path / "source",
        tensors,
        item=item,
        state={"common_step": np.array(3)},
        others={"rng_state/shard_0_1": random_state},
    )
    ray_reshard.convert(source, tmp_path / "out", to="megatron", tp=2, pp=2)
    assert (tmp_path / "out" / TRACKER).read_text() == "3"
    assert "Left out" not in caplog.text
    assert_same_bits(ray_reshard.load(tmp_path / "out"), tensors)
    step = tmp_path / "out/iter_0000003"
    assert random_state in (step / "__0_0.distcp").read_bytes()
    if not item:
        assert (step / "common.pt").read_bytes() == (source / step.name / "common.pt").read_bytes()
    ray_reshard.convert(step, tmp_path / "weights", to="megatron", exclude=["optimizer.*"])
    assert (tmp_path / "weights" / TRACKER).read_text() == "release"
    ray_reshard.convert(step, tmp_path / "hf", to="hf")
    assert_same_bits(load_whole(tmp_path / "hf"), MODEL)


def test_overwriting_with_fewer_ranks(tmp_path):
    source = save_hugging_face(tmp_path / "hf", MODEL)
    ray_reshard.convert(source, tmp_path / "out", to="megatron", tp=2, pp=2)
    ray_reshard.convert(source, tmp_path / "out", to="megatron", overwrite=True)
    assert_same_bits(ray_reshard.load(tmp_path / "out"), files.stacked_model(MODEL, rows=128))
    assert [file.name for file in tmp_path.glob("out/release/*.distcp")] == ["__0_0.distcp"]


def test_a_model_without_a_head_must_tie_one(tmp_path):
    body = {name: array for name, array in MODEL.items() if name != "lm_head.weight"}
    bare = {"architectures": ["LlamaModel"]}
    untied = save_hugging_face(tmp_path / "untied", body, **bare, tie_word_embeddings=False)
    with pytest.raises(ReshardError, match="set tie_word_embeddings to true"):
        ray_reshard.convert(untied, tmp_path / "out", to="megatron")
    tied = save_hugging_face(tmp_path / "tied", body, **bare, tie_word_embeddings=True)
    assert "--untie" not in ray_reshard.convert(tied, tmp_path / "out", to="megatron").advice


def test_fp8_is_refused_unless_it_is_dequantised(tmp_path):
    weight = np.full(MODEL[DOWN].shape, 1.5, ml_dtypes.float8_e4m3fn)
    scaled = {DOWN: weight, f"{DOWN}_scale_inv": np.full((1, 1), 2, np.float32)}
    quantised = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    source = save_hugging_face(tmp_path / "hf", MODEL | scaled, quantization_config=quantised)
    with pytest.raises(ReshardError, match=rf"{DOWN}.* fp8.*--dequantize"):
        ray_reshard.convert(source, tmp_path / "out", to="megatron")
    ray_reshard.convert(source, tmp_path / "out", to="megatron", dequantize=True, dtype="fp32")
    assert (
        ray_reshard.load(tmp_path / "out")["decoder.layers.mlp.linear_fc2.weight"][0] == 3
    ).all()


ATTENTION_BIASES = {
    f"model.layers.{n}.self_attn.{name}_proj.bias": (rows,)
    for n in range(LAYERS)
    for name, rows in zip("qkvo", (16, 8, 8, HIDDEN), strict=True)
}


@pytest.mark.parametrize(
    ("more", "config", "options", "message"),
    [
        ({}, {}, {"tp": 3}, "does not divide the 4 attention heads"),
        ({}, {}, {"ep": 2}, "has no experts"),
        ({}, {}, {"fsdp": 2}, "not --layout, --fsdp"),
        ({}, {"model_type": "gemma"}, {}, "scales its embeddings"),
        ({}, {}, {"exclude": ["*.layers.1.*"]}, "Layers 1 of .* are left out"),
        ({}, {}, {"exclude": ["*.layers.3.mlp.down_proj.*"]}, "without a gap"),
        ({}, {}, {"exclude": ["*.k_proj.*"]}, "one is absent"),
        ({"score.weight": (2, HIDDEN)}, {}, {}, "score.weight.* no known place"),
        (ATTENTION_BIASES, {"attention_bias": True}, {}, "would ignore these"),
    ],
)
def test_what_megatron_would_not_load(tmp_path, more, config, options, message):
    tensors = MODEL | {name: random_bits(shape) for name, shape in more.items()}
    source = save_hugging_face(tmp_path / "hf", tensors, **config)
    with pytest.raises(ReshardError, match=message):
        ray_reshard.convert(source, tmp_path / "out", to="megatron", **options)
    assert not (tmp_path / "out").exists()


def test_there_and_back_on_s3(s3, tmp_path):
    files.save_rank_folders(tmp_path / "source", MIXTURE, tp=2, ep=2)
    s3.upload(tmp_path / "source", "source")
    ray_reshard.convert(s3.url("source"), s3.url("release"), to="megatron", pp=2, ep=2)
    ray_reshard.convert(s3.url("release"), tmp_path / "back", to="hf")
    assert_same_bits(load_whole(tmp_path / "back"), MIXTURE)
