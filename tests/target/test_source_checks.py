"""A source is held against its own receipt, and its replicas against the given layout."""

import argparse
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import ray_reshard
from ray_reshard import ReshardError
from tests.support import torch_files
from tests.support.jobs import save_trained_llama, statuses, write_job
from tests.support.outcomes import layout_file, merged, refusal
from tests.support.places import in_format
from tests.support.tensors import assert_same_bits, load_whole, random_bits, save_file

SWAPPED = "is not as it was written"
RANK_1 = "rank-00001.safetensors"


def two_results(tmp_path, **options):
    for seed, name in enumerate("ab"):
        save_trained_llama(tmp_path / f"model-{name}", seed)
        ray_reshard.convert(tmp_path / f"model-{name}", tmp_path / name, **options)
    return tmp_path / "a", tmp_path / "b"


def flip(file, at):
    with file.open("r+b") as stream:
        stream.seek(at % file.stat().st_size)
        byte = stream.read(1)[0]
        stream.seek(-1, 1)
        stream.write(bytes([byte ^ 1]))


@pytest.mark.parametrize(
    ("to", "pattern", "inner"),
    [
        ("ranks", RANK_1, ""),
        ("ranks", RANK_1, "manifest.json"),
        ("hf", "model-00002-*", ""),
        ("dcp", "__1_0.distcp", ""),
        ("megatron", "release/__1_0.distcp", ""),
        ("megatron", "release/__1_0.distcp", "release"),
        ("deepspeed", "*/zero/lm_head.weight/fp32.pt", ""),
        ("mindspore", "rank_1/*", ""),
        ("paddle", "1_0.distcp", ""),
        ("vllm", "model-rank-1-*", ""),
    ],
)
def test_a_file_of_another_model_is_refused(tmp_path, to, pattern, inner):
    a, b = two_results(tmp_path, **in_format(to), max_shard_size=40_000 if to == "hf" else None)
    (theirs,) = b.glob(pattern)
    shutil.copy2(theirs, a / theirs.relative_to(b))
    message = refusal(a / inner, tmp_path)
    assert SWAPPED in message
    assert theirs.name in message
    shutil.rmtree(a / ".ray-reshard")  # As the message advises.
    ray_reshard.convert(a / inner, tmp_path / "meant")


def test_every_reader_of_weights_refuses_it(tmp_path, s3):
    a, b = two_results(tmp_path, tp=2)
    shutil.copy(b / RANK_1, a)
    for read in (
        lambda: ray_reshard.load(a),
        lambda: ray_reshard.load(a, tp=2, rank=1),
        lambda: ray_reshard.load(a, quantize="int8"),
        lambda: ray_reshard.average([b, a], tmp_path / "mean"),
        lambda: ray_reshard.convert(s3.upload(a, "a"), tmp_path / "copy"),
    ):
        with pytest.raises(ReshardError, match=SWAPPED):
            read()
    job = write_job(tmp_path, source="a", targets=[{"path": "export"}])
    assert statuses(ray_reshard.run(job)) == [(None, "failed")]
    assert not ray_reshard.diff(a, b).equal


def test_a_damaged_adapter_is_refused(tmp_path):
    save_trained_llama(tmp_path / "base")
    modules = [f"base_model.model.model.layers.{n}.mlp.up_proj" for n in range(2)]
    shapes = {"lora_A": (2, 32), "lora_B": (48, 2)}
    factors = {f"{m}.{f}.weight": np.ones(shapes[f], np.float32) for m in modules for f in shapes}
    save_file(tmp_path / "saved/adapter_model.safetensors", factors)
    settings = '{"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["up_proj"]}'
    (tmp_path / "saved/adapter_config.json").write_text(settings)
    ray_reshard.convert(tmp_path / "saved", tmp_path / "adapter", to="peft")
    flip(tmp_path / "adapter/adapter_model.safetensors", -4)
    assert SWAPPED in refusal(tmp_path / "base", tmp_path, adapter=tmp_path / "adapter")


@pytest.mark.parametrize("options", [{"tp": 2}, {"to": "hf"}])
def test_edited_side_files_and_weights_that_were_all_saved_anew_are_fine(tmp_path, options):
    a, b = two_results(tmp_path, **options)
    (a / "config.json").write_text((a / "config.json").read_text() + "\n")
    assert_same_bits(merged(a, tmp_path), load_whole(tmp_path / "model-a"))
    for file in b.glob("*.safetensors"):
        shutil.copy(file, a)
    assert_same_bits(merged(a, tmp_path), load_whole(tmp_path / "model-b"))


def test_one_changed_byte_of_a_small_source_is_damage(tmp_path):
    a, _ = two_results(tmp_path, to="hf")
    flip(a / "model.safetensors", -4)
    assert SWAPPED in refusal(a, tmp_path)


@pytest.mark.parametrize("rank", range(3))
def test_each_file_of_a_large_source_is_sampled_where_models_differ(tmp_path, s3, proxy, rank):
    for seed, name in enumerate("ab"):
        tensors = {f"norm.{n}": np.ones(96, np.float32) for n in range(40)}
        tensors |= {f"w.{n}": random_bits((96, 1024), seed=seed * 99 + n) for n in range(40)}
        model = save_file(tmp_path / f"{name}.safetensors", tensors)
        ray_reshard.convert(model, tmp_path / name, fsdp=3)
    source = s3.upload(tmp_path / "a", "a")
    proxy.requests.clear()
    report = ray_reshard.convert(source, tmp_path / "copy")
    assert sum(request.received for request in proxy.requests) < 1.1 * report.bytes_read
    shutil.copy(tmp_path / f"b/rank-0000{rank}.safetensors", tmp_path / "a")
    for source in (tmp_path / "a", s3.upload(tmp_path / "a", "a")):
        assert f"'rank-0000{rank}.safetensors' in {source} {SWAPPED}" in refusal(source, tmp_path)


def bare_ranks(folder, *ranks):
    for rank, tensors in enumerate(ranks):
        save_file(folder / f"shard_{rank}.safetensors", tensors)
    return folder


@pytest.mark.parametrize("shape", [(), (6,), (1500, 1024), (2, 3, 300_000)])
def test_a_cut_tensor_that_falls_to_the_last_rule_is_refused(tmp_path, shape):
    same = {"norm": random_bits((4,)), "large": random_bits((700, 1024))}
    halves = [{"w": random_bits(shape, ml_dtypes.bfloat16, seed), **same} for seed in (1, 2)]
    source = bare_ranks(tmp_path / "ranks", *halves)
    layout = layout_file(tmp_path, {"tp": 2}, {"match": "*"})
    assert "makes tensor 'w'" in refusal(source, tmp_path, source_layout=layout)
    with pytest.raises(ReshardError, match="makes tensor 'w'"):
        ray_reshard.load(source, source_layout=layout)
    assert_same_bits(merged(source, tmp_path, source_layout=layout, exclude=["w"]), same)
    ray_reshard.average([source, source], tmp_path / "mean", source_layout=layout, include=["norm"])
    layout = layout_file(tmp_path, {"tp": 2}, {"match": "w", "may_differ": True}, {"match": "*"})
    assert_same_bits(merged(source, tmp_path, source_layout=layout), halves[0])


def test_every_copy_of_a_small_replica_is_compared_whole(tmp_path):
    rows = random_bits((2, 100, 1024))
    ranks = [{"w": rows[rank % 2].copy()} for rank in range(6)]
    ranks[5]["w"].view(np.uint32)[31, 7] ^= 1
    layout = layout_file(tmp_path, {"dp": 3, "tp": 2}, {"match": "w", "shard": ["tp", None]})
    source = bare_ranks(tmp_path / "ranks", *ranks)
    assert "makes tensor 'w'" in refusal(source, tmp_path, source_layout=layout)


def test_ranks_of_different_steps_are_refused(tmp_path):
    (source := tmp_path / "ranks").mkdir()
    for rank in range(2):
        state = {"w": torch_files.tensor(random_bits((2, 3), seed=rank)), "step": 100 + rank}
        torch_files.save(source / f"shard_{rank}.pt", state)
    layout = layout_file(tmp_path, {"tp": 2}, {"match": "w", "shard": ["tp", None]})
    assert "different values" in refusal(source, tmp_path, source_layout=layout)
    assert merged(source, tmp_path, source_layout=layout, exclude=["step"])["w"].shape == (4, 3)


def test_the_notes_of_a_header_are_named_or_refused(tmp_path, caplog):
    file, tensors = tmp_path / "model.safetensors", {"w": np.ones(2, np.float32)}
    safetensors.numpy.save_file(tensors, file, {"format": "pt", "author": "me"})
    assert_same_bits(merged(file, tmp_path), tensors)
    assert "'__metadata__'" in caplog.text
    safetensors.numpy.save_file(tensors, file, {"tensor_names": '["w"]'})
    assert "torchao" in refusal(file, tmp_path)


def test_a_pickled_model_is_not_dropped_from_its_checkpoint(tmp_path):
    model = argparse.Namespace(_parameters={})
    torch_files.save(
        tmp_path / "all.pt", {"model": model, "lr": torch_files.tensor(np.ones(1, "f4"))}
    )
    assert "state_dict()" in refusal(tmp_path / "all.pt", tmp_path)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"tp": 2}, "rank-*"),
        ({"fsdp": 4}, "rank-*"),
        ({"to": "vllm", "tp": 2}, "model-rank-*"),
        ({"to": "dcp", "fsdp": 2}, "*.distcp"),
    ],
)
def test_files_that_changed_places_are_not_taken_as_saved_anew(tmp_path, options, pattern):
    a, _ = two_results(tmp_path, **options)
    files = sorted(a.glob(pattern))
    contents = [file.read_bytes() for file in files]
    for file, content in zip(files, contents[1:] + contents[:1], strict=True):
        file.write_bytes(content)
    assert "changed places" in refusal(a, tmp_path)
