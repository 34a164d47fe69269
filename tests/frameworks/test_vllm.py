"""vLLM's releases, stages and refusals. tests/golden has the keys and cuts of each family."""

import json
import logging
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open

import ray_reshard
from ray_reshard.core.errors import ReshardError
from tests.golden import notation
from tests.support import command, vllm
from tests.support.models import arrays, llama, mixture
from tests.support.tensors import assert_same_bits, load_file, save_file


def vllm_rank(tensors, rank, *, tied):
    """One of 4 ranks of a model with 2 KV heads and a vocabulary of 100."""
    state = {name: array for name, array in tensors.items() if "norm" in name}
    for name in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        padded = np.pad(tensors[name], [(0, 28), (0, 0)])
        state["lm_head.weight" if tied else name] = np.split(padded, 4)[rank]
    for layer in ("model.layers.0", "model.layers.1"):
        q, k, v, o = (tensors[f"{layer}.self_attn.{name}_proj.weight"] for name in "qkvo")
        gate, up, down = (tensors[f"{layer}.mlp.{n}_proj.weight"] for n in ("gate", "up", "down"))
        heads = [np.split(q, 4)[rank], np.split(k, 2)[rank // 2], np.split(v, 2)[rank // 2]]
        state[f"{layer}.self_attn.qkv_proj.weight"] = np.concatenate(heads)
        state[f"{layer}.self_attn.o_proj.weight"] = np.split(o, 4, 1)[rank]
        rows = [np.split(gate, 4)[rank], np.split(up, 4)[rank]]
        state[f"{layer}.mlp.gate_up_proj.weight"] = np.concatenate(rows)
        state[f"{layer}.mlp.down_proj.weight"] = np.split(down, 4, 1)[rank]
        for kind in ("q", "k", "v", "prob"):
            state[f"{layer}.self_attn.attn._{kind}_scale"] = np.array(1, np.float32)
    return state


def saved_by_vllm(folder, tensors, config, change=None):
    """Each rank's state in two parts."""
    for rank in range(4):
        items = list((vllm_rank(tensors, rank, tied=False) | (change or {})).items())
        for part in range(2):
            save_file(folder / f"model-rank-{rank}-part-{part}.safetensors", dict(items[part::2]))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("tied", [False, True])
def test_written_and_read_back(bench, tied):
    tensors, config = llama(tied=tied)
    folder = bench.convert(bench.source(tensors, config), to="vllm", tp=4)
    for rank in range(4):
        held = load_file(folder / f"model-rank-{rank}-part-0.safetensors")
        assert_same_bits(held, vllm_rank(tensors, rank, tied=tied))
    assert_same_bits(bench.whole(folder, to="hf"), tensors)
    assert_same_bits(bench.whole(bench.convert(folder, to="vllm", tp=2), to="hf"), tensors)


def test_gemma_has_no_head_module(bench):
    tensors, config = llama(tied=True)
    folder = bench.convert(bench.source(tensors, config | {"model_type": "gemma"}), to="vllm")
    held = load_file(folder / "model-rank-0-part-0.safetensors")
    assert "lm_head.weight" not in held
    assert held["model.embed_tokens.weight"].shape == (128, 16)


def test_ranks_in_several_parts(bench, tmp_path):
    tensors, config = llama()
    assert_same_bits(bench.whole(saved_by_vllm(tmp_path / "v", tensors, config), to="hf"), tensors)


@pytest.mark.parametrize("lost", ["rank-1-*", "rank-[23]-*", "rank-3-*", "rank-2-part-1*"])
def test_a_lost_file_is_noticed(bench, tmp_path, lost):
    folder = saved_by_vllm(tmp_path / "v", *llama())
    for file in folder.glob(f"model-{lost}"):
        file.unlink()
    with pytest.raises(ReshardError, match="model-rank-"):
        bench.convert(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.layers.0.self_attn.attn._k_scale": np.array(2, np.float32)}, "calibrated"),
        (arrays({"model.layers.0.mlp.experts.w13_weight": (2, 4, 4)}), "w13_weight"),
    ],
)
def test_what_cannot_be_read_back(bench, tmp_path, change, message):
    with pytest.raises(ReshardError, match=message):
        bench.convert(saved_by_vllm(tmp_path / "v", *llama(), change))


FP8 = arrays({"model.layers.0.mlp.up_proj.weight": (24, 16)}, ml_dtypes.float8_e4m3fn)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (llama(), {"to": "vllm-0.20", "pp": 2}),
        (mixture(), {"ep": 2}),
        (llama(), {"fsdp": 2}),
        ((llama()[0] | FP8, llama()[1]), {}),
    ],
    ids=["stages in 0.20", "expert ranks", "storage ranks", "quantised"],
)
def test_what_is_not_confirmed_points_to_hf(bench, model, options):
    with pytest.raises(ReshardError, match="Use --to hf"):
        bench.convert(bench.source(*model), **{"to": "vllm"} | options)


def test_a_tied_model_gets_its_embedding_back_under_a_family(bench):
    tensors, config = llama(tied=True)
    folder = bench.convert(bench.source(tensors, config), to="vllm", tp=4)
    assert_same_bits(bench.whole(bench.convert(folder, tp=2, fuse=False)), tensors)


def as_if_from_vllm(folder):
    """Remove all that tells who wrote the files."""
    shutil.rmtree(folder / ".ray-reshard")
    for file in folder.glob("*.safetensors"):
        save_file(file, load_file(file))
    return folder


def recorded_release(folder):
    with safe_open(next(folder.glob("*.safetensors")), "numpy") as file:
        return file.metadata().get("release")


@pytest.mark.parametrize(
    ("flags", "said", "recorded"),
    [
        (["--to", "vllm"], "vLLM 0.20", None),
        (["--to", "vllm", "--pp", "2"], "vLLM 0.32", "vllm-0.32"),
        (["--to", "vllm-0.35"], "vllm-0.35", "vllm-0.35"),
    ],
)
def test_the_release_is_said_and_recorded(bench, tmp_path, flags, said, recorded):
    done = command.run("convert", bench.source(*llama()), tmp_path / "out", "--tp", 2, *flags)
    assert said in done.stdout + done.stderr
    assert recorded_release(tmp_path / "out") == recorded


@pytest.mark.parametrize("to", ["vllm", "vllm-0.32", "vllm-0.35"])
def test_phi_3_is_read_only_if_its_release_is_known(bench, tmp_path, to):
    tensors = notation.weights("phi3")
    folder = bench.convert(notation.save_model(tmp_path / "phi3", "phi3"), to=to, tp=2)
    assert_same_bits(bench.whole(folder, to="hf"), tensors)
    with pytest.raises(ReshardError, match="Drop --source-release"):
        bench.convert(folder, source_release="0.20" if to != "vllm" else "0.35")
    with pytest.raises(ReshardError, match=r"gate_up_proj.*--source-release"):
        bench.convert(as_if_from_vllm(folder))
    release = {"vllm": "0.20.2", "vllm-0.32": "v0.32.0", "vllm-0.35": "vLLM 0.35"}[to]
    assert_same_bits(bench.whole(folder, to="hf", source_release=release), tensors)
    with pytest.raises(ReshardError, match=r"takes 0\.20, 0\.32, 0\.35, 0\.36 or a later"):
        bench.convert(folder, source_release="0.34")


def test_on_one_rank_the_release_of_phi_3_does_not_matter(bench, tmp_path):
    folder = bench.convert(notation.save_model(tmp_path / "phi3", "phi3"), to="vllm-0.35")
    assert_same_bits(bench.whole(as_if_from_vllm(folder), to="hf"), notation.weights("phi3"))


def test_files_for_two_releases_are_refused(bench):
    source = bench.source(*llama())
    old, new = (bench.convert(source, to=to, tp=2) for to in ("vllm-0.32", "vllm-0.35"))
    shutil.copy(old / vllm.file_name(1), new)
    with pytest.raises(ReshardError, match="one release"):
        bench.convert(new)


@pytest.mark.parametrize("lost", ["pp-2-*", "pp-[12]-*", "pp-1-*", "pp-*-tp-1-*", "pp-2-tp-1-*"])
def test_a_lost_stage_or_rank_of_a_pipeline_is_noticed(bench, lost):
    folder = as_if_from_vllm(bench.convert(bench.source(*llama(layers=4)), to="vllm", tp=2, pp=3))
    for file in folder.glob(f"model-{lost}"):
        file.unlink()
    with pytest.raises(ReshardError, match=r"model-pp-\d-tp-\d-part-0.safetensors.* missing"):
        bench.convert(folder)


def test_the_stages_of_a_tied_model_must_agree(bench):
    folder = as_if_from_vllm(bench.convert(bench.source(*llama(tied=True)), to="vllm", pp=2))
    last = folder / vllm.file_name(0, stage=1)
    save_file(last, load_file(last) | arrays({"lm_head.weight": (128, 16)}, seed=77))
    with pytest.raises(ReshardError, match="lm_head"):
        bench.convert(folder, to="hf")


def test_overwriting_leaves_no_file_of_the_other_kind(bench, tmp_path):
    source = bench.source(*llama())
    ray_reshard.convert(source, tmp_path / "out", to="vllm", pp=2)
    ray_reshard.convert(source, tmp_path / "out", to="vllm", overwrite=True)
    assert [file.name for file in (tmp_path / "out").glob("model-*")] == [vllm.file_name(0)]


def test_experts_that_vllm_saved_come_with_a_warning_about_its_kernels(bench, caplog):
    tensors, config = mixture()
    tensors |= arrays({f"model.layers.0.self_attn.{x}_norm.weight": (4,) for x in "qk"})
    folder = bench.convert(bench.source(tensors, config), to="vllm-0.35", tp=2)
    with caplog.at_level(logging.WARNING):
        assert_same_bits(bench.whole(folder, to="hf"), tensors)
        assert "FlashInfer" not in caplog.text
        assert_same_bits(bench.whole(as_if_from_vllm(folder), to="hf"), tensors)
    assert "FlashInfer" in caplog.text


def test_a_save_with_expert_parallelism_is_refused(bench, tmp_path):
    source = notation.save_model(tmp_path / "mixtral", "mixtral")
    folder = as_if_from_vllm(bench.convert(source, to="vllm", tp=2))
    whole = load_file(bench.convert(source, to="vllm") / vllm.file_name(0))
    for rank in range(2):
        own = {key: np.split(whole[key], 2)[rank] for key in whole if ".experts." in key}
        save_file(folder / vllm.file_name(rank), load_file(folder / vllm.file_name(rank)) | own)
    with pytest.raises(ReshardError, match="expert parallelism"):
        bench.convert(folder)


def test_layers_that_predict_further_tokens_are_named_and_left_out(bench, caplog):
    tensors = notation.weights("deepseek_v3")
    extra = {n.replace("layers.1.", "layers.2."): t for n, t in tensors.items() if "layers.1." in n}
    own = {"enorm": (16,), "hnorm": (16,), "eh_proj": (16, 32), "shared_head.norm": (16,)}
    extra |= arrays({f"model.layers.2.{name}.weight": shape for name, shape in own.items()})
    config = notation.golden("deepseek_v3")["config"] | {"num_nextn_predict_layers": 1}
    folder = bench.convert(bench.source(tensors | extra, config), to="vllm", tp=2)
    assert "model.layers.2.*" in caplog.text
    assert_same_bits(bench.whole(folder, to="hf"), tensors)


def test_a_tied_head_gets_a_copy_where_vllm_never_ties_it(bench):
    tensors = {n: t for n, t in notation.weights("deepseek_v3").items() if n != "lm_head.weight"}
    config = notation.golden("deepseek_v3")["config"] | {"tie_word_embeddings": True}
    folder = bench.convert(bench.source(tensors, config), to="vllm", tp=2)
    for rank in vllm.ranks_in(folder):
        assert (rank["lm_head.weight"] == rank["model.embed_tokens.weight"]).all()
    assert_same_bits(bench.whole(folder, to="hf"), tensors)


def test_a_family_that_vllm_never_ran_comes_with_a_warning(bench, caplog):
    tensors, config = llama()
    source = bench.source(tensors, config | {"model_type": "alpaca"})
    folder = bench.convert(source, to="vllm", tp=4, model=bench.file(extends="llama"))
    assert "never run on" in caplog.text
    assert_same_bits(vllm.ranks_in(folder)[3], vllm_rank(tensors, 3, tied=False))


def test_the_configs_type_decides_the_cuts_and_not_a_borrowed_model(bench, tmp_path):
    folder = bench.convert(notation.save_model(tmp_path / "phi3", "phi3"), to="vllm-0.35", tp=2)
    assert_same_bits(bench.whole(folder, model="llama"), notation.weights("phi3"))
    with pytest.raises(ReshardError, match="--source-release"):
        bench.convert(as_if_from_vllm(folder), model="llama")


@pytest.mark.parametrize("stated", [{}, {"vision_use_head": True}])
def test_gemma_3_comes_back_without_the_head_that_vllm_does_not_build(bench, caplog, stated):
    tensors, headless = notation.weights("gemma3"), notation.golden("gemma3")["config"]
    tower = {
        key: value for key, value in headless["vision_config"].items() if "use_head" not in key
    }
    hidden, ffn = tower["hidden_size"], tower["intermediate_size"]
    shapes = {"probe": (1, 1, hidden)}
    for module, shape in {
        "attention.in_proj_": (3 * hidden, hidden),
        "attention.out_proj.": (hidden, hidden),
        "layernorm.": (hidden,),
        "mlp.fc1.": (ffn, hidden),
        "mlp.fc2.": (hidden, ffn),
    }.items():
        shapes |= {f"{module}weight": shape, f"{module}bias": shape[:1]}
    head = arrays({f"vision_tower.vision_model.head.{name}": at for name, at in shapes.items()})
    source = bench.source(tensors | head, headless | {"vision_config": tower | stated})
    back = bench.convert(bench.convert(source, to="vllm", tp=2), to="hf")
    assert_same_bits(load_file(back / "model.safetensors"), tensors)
    assert json.loads((back / "config.json").read_text()) == headless
    assert "vision_use_head is now false" in caplog.text


def test_a_newer_release_gets_the_files_of_the_newest_with_a_note(bench, tmp_path, caplog):
    source = notation.save_model(tmp_path / "phi3", "phi3")
    tested, newer = (bench.convert(source, to=to, tp=2) for to in ("vllm-0.36", "vLLM-1.2.3"))
    assert "vLLM 1.2 is untested" in caplog.text
    assert recorded_release(newer) == "vllm-1.2"
    for ours, expected in zip(vllm.ranks_in(newer), vllm.ranks_in(tested), strict=True):
        assert_same_bits(ours, expected)
    assert_same_bits(bench.whole(newer, to="hf"), notation.weights("phi3"))
    back = bench.whole(as_if_from_vllm(newer), to="hf", source_release="0.37")
    assert_same_bits(back, notation.weights("phi3"))
    assert "vLLM 0.37 is untested" in caplog.text
    with pytest.raises(ReshardError, match="between these releases, use --to hf"):
        bench.convert(source, to="vllm-0.33")


def test_the_default_release_names_those_that_would_misread_it(bench, tmp_path, caplog):
    bench.convert(notation.save_model(tmp_path / "llama", "llama"), to="vllm", tp=2)
    assert "wrongly" not in caplog.text
    bench.convert(notation.save_model(tmp_path / "phi3", "phi3"), to="vllm", tp=2)
    assert "vLLM 0.35 and vLLM 0.36 would load them and compute wrongly" in caplog.text


@pytest.mark.parametrize(
    ("case", "options", "working"),
    [
        ("gemma4", {"to": "vllm-0.20"}, "vllm-0.32"),
        ("deepseek_v4-wide", {"to": "vllm-0.32"}, "vllm-0.35"),
        ("granitemoehybrid", {"to": "vllm-0.32", "pp": 2}, "vllm-0.35"),
    ],
)
def test_a_refusal_for_one_release_names_those_that_work(bench, tmp_path, case, options, working):
    source = notation.save_model(tmp_path / case, case)
    with pytest.raises(ReshardError, match=f"It works with --to {working} or"):
        bench.convert(source, **options)
    assert recorded_release(bench.convert(source, **options | {"to": working})) == working


def test_a_stage_of_nemotron_needs_experts(bench, tmp_path):
    with pytest.raises(ReshardError, match="no layer of experts"):
        bench.convert(notation.save_model(tmp_path / "n", "nemotron_h"), to="vllm", pp=2)


def test_mambas_decay_is_made_of_the_weight_as_it_is_cast(bench, tmp_path):
    source = notation.save_model(tmp_path / "granite", "granitemoehybrid")
    direct = bench.whole(source, to="hf", dtype="bf16")
    folder = bench.convert(source, to="vllm", dtype="bf16")
    held = vllm.ranks_in(folder)[0]["model.layers.0.mamba.A"]
    assert_same_bits({"A": held}, {"A": vllm.decay(direct["model.layers.0.mamba.A_log"])})
    assert_same_bits(bench.whole(bench.convert(folder, to="vllm", tp=2), to="hf"), direct)
    assert ray_reshard.verify(folder).intact


def test_originals_of_another_model_are_refused(bench, tmp_path):
    source = notation.save_model(tmp_path / "nemotron", "nemotron_h")
    originals = as_if_from_vllm(bench.convert(source, to="vllm", tp=2)) / "model-originals.data"
    save_file(originals, {name: array + 1 for name, array in load_file(originals).items()})
    with pytest.raises(ReshardError, match="not from one conversion"):
        bench.convert(originals.parent, to="hf")


def test_a_decay_that_overflows_is_refused(bench):
    tensors, config = notation.weights("nemotron_h"), notation.golden("nemotron_h")["config"]
    large = {"backbone.layers.0.mixer.A_log": np.full(4, 100, np.float32)}
    with pytest.raises(ReshardError, match=r"A_log.*not finite"):
        bench.convert(bench.source(tensors | large, config), to="vllm")
