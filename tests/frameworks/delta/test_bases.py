"""A delta finds its base, knows it by content, and keeps others from replacing it."""

import json
import os
import shutil

import pytest

import ray_reshard
from benchmarks.models import llama_config
from ray_reshard import ReshardError
from ray_reshard.frameworks.delta.index import base_url_of, path_to_base
from tests.support.command import run
from tests.support.deltas import edit_head, flip, save, save_chain, stepped, trained
from tests.support.llama import files_of
from tests.support.minio import KEY, SECRET
from tests.support.outcomes import refusal
from tests.support.places import keys_of
from tests.support.tensors import assert_same_bits


def write_delta(step, target, base, **options):
    return ray_reshard.convert(step, target, to="delta", base=base, **options)


def assert_unusable(delta, tmp_path, *words):
    message = refusal(delta, tmp_path)
    assert all(word in message for word in words), message
    with pytest.raises(ReshardError):
        ray_reshard.load(delta)
    assert not ray_reshard.verify(delta).intact


@pytest.mark.parametrize("base", ["step_0", "delta_1"])
def test_a_missing_base_is_named_and_may_be_given(tmp_path, steps, base):
    moved, delta = (tmp_path / base).rename(tmp_path / "moved"), tmp_path / "delta_3"
    assert_unusable(delta, tmp_path, str(tmp_path / base), "--base")
    assert_same_bits(ray_reshard.load(delta, base=moved), steps[3])
    assert ray_reshard.verify(delta, base=moved).intact
    assert ray_reshard.diff(tmp_path / "step_3", delta, base=moved).equal


@pytest.mark.parametrize("number", [0, 1, 2])
def test_any_earlier_step_in_any_layout_may_stand_in(tmp_path, steps, number):
    ray_reshard.convert(tmp_path / f"step_{number}", tmp_path / "other", to="megatron", tp=2)
    shutil.rmtree(tmp_path / "step_0")
    for gone in range(1, number + 1):
        shutil.rmtree(tmp_path / f"delta_{gone}")
    assert_same_bits(ray_reshard.load(tmp_path / "delta_3", base=tmp_path / "other"), steps[3])


def test_a_whole_step_shortens_a_chain_that_is_intact(tmp_path, steps):
    delta, base = tmp_path / "delta_3", tmp_path / "step_2"
    assert ray_reshard.inspect(delta, base=base).bases == (str(base),)
    assert_same_bits(ray_reshard.load(delta, base=base), steps[3])


def test_a_replaced_base_is_an_error(tmp_path, steps):
    save(tmp_path / "step_0", stepped(steps[0], 9))
    assert_unusable(tmp_path / "delta_3", tmp_path, "step_0 is not the base", "delta_1", "tensor")


def test_a_replaced_link_is_an_error(tmp_path, steps):
    shutil.rmtree(tmp_path / "delta_2")
    write_delta(tmp_path / "step_3", tmp_path / "delta_2", tmp_path / "delta_1")
    assert_unusable(tmp_path / "delta_3", tmp_path, "delta_2 is not the base")


def test_a_link_may_be_written_again_on_another_base(tmp_path, steps):
    shutil.rmtree(tmp_path / "delta_2")
    write_delta(tmp_path / "step_2", tmp_path / "delta_2", tmp_path / "step_0")
    shutil.rmtree(tmp_path / "delta_1")
    assert_same_bits(ray_reshard.load(tmp_path / "delta_3"), steps[3])


@pytest.mark.parametrize("wrong", ["step_1", "delta_3"])
def test_a_wrong_base_that_is_given_is_an_error(tmp_path, steps, wrong):
    assert "base" in refusal(tmp_path / "delta_1", tmp_path, base=tmp_path / wrong)


def test_no_flipped_bit_gives_a_wrong_model(tmp_path, steps):
    files = [tmp_path / "step_0/model.safetensors", *tmp_path.glob("delta_[12]/*.delta")]
    for file in files:
        size = file.stat().st_size
        for at in (size // 3, size // 2, size - 1):
            flip(file, at)
            with pytest.raises(ReshardError, match=file.parent.name):
                ray_reshard.load(tmp_path / "delta_3")
            flip(file, at)
    assert len(files) > 10


def test_a_tensor_that_never_changed_is_checked_too(tmp_path):
    old = trained()
    save(tmp_path / "old", old)
    write_delta(save(tmp_path / "new", old), delta := tmp_path / "delta", tmp_path / "old")
    flip(tmp_path / "old/model.safetensors", -1)
    assert_unusable(delta, tmp_path, "old is not the base")
    assert "cannot be rebuilt" in run("verify", delta, status=1).stdout


@pytest.mark.parametrize("file", ["changes-00001.delta", "index.delta", "delta.json"])
@pytest.mark.parametrize("link", ["delta_1", "delta_3"])
def test_a_lost_or_short_file_is_an_error(tmp_path, steps, link, file):
    os.truncate(tmp_path / link / file, 20)
    assert_unusable(tmp_path / "delta_3", tmp_path, link)
    (tmp_path / link / file).unlink()
    assert_unusable(tmp_path / "delta_3", tmp_path, link)


def test_a_damaged_base_is_not_built_on(tmp_path, steps):
    flip(tmp_path / "delta_2/changes-00000.delta", 40)
    assert "delta_2" in refusal(
        tmp_path / "step_3", tmp_path, to="delta", base=tmp_path / "delta_2"
    )


def test_a_circle_is_an_error(tmp_path, steps):
    edit_head(tmp_path / "delta_1", base={"path": "../delta_2"})
    assert "circle" in refusal(tmp_path / "delta_3", tmp_path)


def test_the_folder_may_move_to_a_bucket_and_back(tmp_path, s3):
    steps = save_chain(tmp_path / "run", 2)
    (tmp_path / "run").rename(moved := tmp_path / "else where")
    assert_same_bits(ray_reshard.load(moved / "delta_2"), steps[2])
    url = s3.upload(moved, "a/b")
    shutil.rmtree(moved)
    save(tmp_path / "step_3", last := stepped(steps[2], 7))
    write_delta(tmp_path / "step_3", f"{url}/delta_3", f"{url}/delta_2")
    assert_same_bits(ray_reshard.load(f"{url}/delta_3"), last)
    assert_same_bits(ray_reshard.load(s3.download("a/b", tmp_path / "back") / "delta_3"), last)


def test_a_name_for_the_latest_step_is_not_what_is_recorded(tmp_path, steps, out):
    (tmp_path / "latest").symlink_to("step_1")
    write_delta(tmp_path / "step_2", out, tmp_path / "latest")
    save(tmp_path / "run/checkpoint-1", steps[1])
    write_delta(tmp_path / "step_2", tmp_path / "other", tmp_path / "run")
    (tmp_path / "latest").unlink()
    save(tmp_path / "run/checkpoint-2", steps[2])
    assert_same_bits(ray_reshard.load(out), steps[2])
    assert_same_bits(ray_reshard.load(tmp_path / "other"), steps[2])


def test_no_credential_is_stored(tmp_path, steps, minio, out):
    bucket = minio.new_bucket()
    keys = {"key": KEY, "secret": SECRET, "endpoint_url": minio.endpoint}
    step, base = (bucket.upload(tmp_path / name, name) for name in ("step_1", "step_0"))
    for target in (out, bucket.url("out")):
        own = None if target is out else keys
        write_delta(step, target, base, source_storage=keys, target_storage=own)
        assert_same_bits(ray_reshard.load(target, source_storage=keys), steps[1])
    stored = b"".join([*files_of(out).values(), *keys_of(bucket, "out").values()])
    assert not [text for text in keys.values() if text.encode() in stored]
    assert json.loads((out / "delta.json").read_text())["base"] == {"path": base}


@pytest.mark.parametrize(
    ("base", "recorded"),
    [
        ("s3://bucket/run/step_0", "../step_0"),
        ("s3://key:se/cret@other/step_0", "s3://other/step_0"),
        ("https://user:word@host.invalid/step_0?token=1", "https://host.invalid/step_0"),
        ("abfs://box@account.invalid/step_0?sig=1", "abfs://box@account.invalid/step_0"),
        ("hf://owner/model@main", "hf://owner/model@main"),
    ],
)
def test_a_recorded_url_has_no_login(base, recorded):
    assert path_to_base("s3://bucket/run/delta_1", base) == recorded


def test_a_delta_cannot_choose_a_server():
    with pytest.raises(ReshardError, match="--base"):
        base_url_of("/run/delta_1", "https://host.invalid/step_0")


def test_another_model_is_refused_by_name(tmp_path, steps):
    wider = llama_config(2, 128, 96, 8, 4, 256)
    for config in (wider, None):
        other = save(tmp_path / f"other-{bool(config)}", trained(wider), config)
        message = refusal(tmp_path / "step_1", tmp_path, to="delta", base=other)
        assert str(other) in message
        assert "are not steps of one model" in message


def test_base_is_refused_where_it_has_no_use_and_asked_for_where_it_has(tmp_path, steps):
    step = tmp_path / "step_1"
    assert "has no use" in refusal(step, tmp_path, base=tmp_path / "step_0")
    for to in ("delta", "vllm-patch"):
        assert "--base" in refusal(step, tmp_path, to=to)
        assert "nowhere" in refusal(step, tmp_path, to=to, base=tmp_path / "nowhere")


@pytest.mark.parametrize("target", ["step_0", "delta_1", "delta_2", "step_0/inner"])
def test_no_base_is_ever_replaced(tmp_path, steps, target):
    before, target = files_of(tmp_path), tmp_path / target
    with pytest.raises(ReshardError, match=r"base|source"):
        write_delta(tmp_path / "step_3", target, tmp_path / "delta_2", overwrite=True)
    with pytest.raises(ReshardError, match=r"base|source"):
        ray_reshard.convert(tmp_path / "delta_3", target, overwrite=True)
    if target.exists():
        for command in (ray_reshard.convert, ray_reshard.plan):
            with pytest.raises(ReshardError, match=r"builds on|step of a training run"):
                command(tmp_path / "step_3", target, overwrite=True)
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("delta", ["delta", "deltas/1"])
def test_a_whole_checkpoint_is_kept_while_a_delta_near_it_needs_it(tmp_path, steps, out, delta):
    ray_reshard.convert(tmp_path / "step_0", out, tp=2)
    write_delta(tmp_path / "step_1", tmp_path / delta, out)
    with pytest.raises(ReshardError, match=f"{delta} builds on"):
        ray_reshard.convert(tmp_path / "step_2", out, overwrite=True)
    shutil.rmtree(tmp_path / delta)
    assert ray_reshard.convert(tmp_path / "step_2", out, overwrite=True).removed


def test_the_last_link_may_be_replaced(tmp_path, steps):
    write_delta(tmp_path / "step_1", tmp_path / "delta_3", tmp_path / "delta_2", overwrite=True)
    assert_same_bits(ray_reshard.load(tmp_path / "delta_3"), steps[1])


def test_an_archive_stands_for_its_last_step_and_a_wrong_base_is_the_one_that_is_named(tmp_path):
    steps = [trained()]
    steps += [stepped(steps[0], 1), stepped(stepped(steps[0], 1), 2)]
    base, *later = (save(tmp_path / f"saved/{n}", tensors) for n, tensors in enumerate(steps))
    write_delta(later[0], tmp_path / "archive/200", base)
    write_delta(later[1], tmp_path / "archive/1000", tmp_path / "archive/200")
    assert_same_bits(ray_reshard.load(tmp_path / "archive"), steps[2])
    other = save(tmp_path / "other", {name: array.T.copy() for name, array in steps[0].items()})
    shutil.rmtree(base)
    with pytest.raises(ReshardError, match="/other"):
        ray_reshard.load(tmp_path / "archive/1000", base=other)
