"""slime's chains of deltas as a source."""

import json
import shutil

import pytest

import ray_reshard
from ray_reshard.core.errors import IncompleteCheckpointError
from tests.support.deltas import flip, save, save_slime_version, stepped, trained
from tests.support.outcomes import refusal
from tests.support.places import converted, visible
from tests.support.tensors import assert_same_bits

HEAD, NORM = "lm_head.weight", "model.norm.weight"


def save_versions(folder, encoding="xor", checksum="xxh3-128"):
    """Write `hf` and three versions. The final norm never changes."""
    steps = [trained()]
    for version in (1, 2, 3):
        steps.append(stepped(steps[-1], version) | {NORM: steps[0][NORM]})
        save_slime_version(folder / "run", version, steps[-1], steps[-2], encoding, checksum)
    save(folder / "hf", steps[0])
    return steps, folder / "run/weight_v000003"


@pytest.mark.parametrize("encoding", ["xor", "overwrite"])
@pytest.mark.parametrize("checksum", ["xxh3-128", "blake3", "adler32"])
def test_a_chain_is_rebuilt_and_its_checksums_are_checked(tmp_path, encoding, checksum):
    (steps, last), base = save_versions(tmp_path, encoding, checksum), tmp_path / "hf"
    assert_same_bits(ray_reshard.load(last, base=base), steps[3])
    assert ray_reshard.verify(last, base=base).intact
    save(base, steps[0] | stepped({HEAD: steps[0][HEAD]}, 9))
    assert f"{HEAD!r} fails its checksum" in refusal(last, tmp_path, base=base)
    assert not ray_reshard.verify(last, base=base).intact


@pytest.mark.parametrize("memory", ["64KiB", "256MiB"])
def test_it_converts_like_its_step(tmp_path, memory):
    (steps, last), base = save_versions(tmp_path), tmp_path / "cut"
    ray_reshard.convert(tmp_path / "hf", base, tp=2)
    step = save(tmp_path / "step", steps[3])
    for number, options in enumerate(
        [{"to": "megatron", "tp": 2}, {"to": "hf", "quantize": "int8"}]
    ):
        found = converted(last, tmp_path / str(number), base=base, memory=memory, **options)
        assert visible(found) == visible(converted(step, tmp_path / f"direct-{number}", **options))


def test_the_runs_folder_means_its_last_version_also_in_a_bucket(tmp_path, s3):
    steps, _ = save_versions(tmp_path)
    root = s3.upload(tmp_path, "x")
    assert_same_bits(ray_reshard.load(f"{root}/run", base=f"{root}/hf"), steps[3])
    assert ray_reshard.inspect(f"{root}/run", base=f"{root}/hf").format == "slime-delta"


def test_a_whole_version_starts_the_chain_again(tmp_path):
    steps, last = save_versions(tmp_path)
    for version in (1, 2):
        shutil.rmtree(tmp_path / f"run/weight_v00000{version}")
    save(tmp_path / "run/weight_v000002", steps[2])
    assert_same_bits(ray_reshard.load(last), steps[3])
    assert_same_bits(ray_reshard.load(last, base=tmp_path / "hf"), steps[3])


def test_a_version_may_change_nothing(tmp_path):
    steps, _ = save_versions(tmp_path)
    empty = save_slime_version(tmp_path / "run", 4, steps[3], steps[3])
    assert_same_bits(ray_reshard.load(empty, base=tmp_path / "hf"), steps[3])


def test_a_missing_base_or_version_is_named(tmp_path):
    _, last = save_versions(tmp_path)
    assert "--hf-checkpoint" in refusal(last, tmp_path)
    shutil.rmtree(tmp_path / "run/weight_v000002")
    assert "weight_v000002" in refusal(last, tmp_path, base=tmp_path / "hf")


def test_another_base_is_noticed_even_for_a_tensor_without_a_checksum(tmp_path):
    _, last = save_versions(tmp_path)
    other = save(tmp_path / "other", trained(seed=1))
    assert "checksum" in refusal(last, tmp_path, base=other, include=NORM)


def test_damage_in_an_earlier_version_is_named(tmp_path):
    _, last = save_versions(tmp_path)
    flip(tmp_path / "run/weight_v000002/model-00000-of-00002.safetensors", -20)
    assert "weight_v000002" in refusal(last, tmp_path, base=tmp_path / "hf")


@pytest.mark.parametrize(
    ("encoding", "frame"),
    [
        ("xor", bytes(5)),
        ("xor", bytes(1 << 22)),
        ("overwrite", b"\xff\xff\xff\xff"),
        ("overwrite", b"\1\0\0\0\xff\xff\xff\x7f\1"),
    ],
    ids=["short", "long", "count", "position"],
)
def test_a_frame_that_does_not_fit_its_tensor_is_refused(tmp_path, encoding, frame):
    base = save(tmp_path / "hf", old := trained())
    version = save_slime_version(tmp_path, 1, stepped(old, 0), old, encoding, frames={HEAD: frame})
    assert f"{HEAD!r} in {version}" in refusal(version, tmp_path, base=base)


def test_an_unknown_encoding_is_refused(tmp_path):
    index = save_versions(tmp_path)[1] / "model.safetensors.index.json"
    stated = json.loads(index.read_text())
    stated["metadata"]["delta_encoding"] = "arc_v2"
    index.write_text(json.dumps(stated))
    assert "arc_v2" in refusal(index, tmp_path, base=tmp_path / "hf")


@pytest.mark.parametrize("changed", [[HEAD], [HEAD, NORM]], ids=["one file", "two files"])
def test_a_version_whose_index_is_not_yet_written_is_not_taken_for_a_model(tmp_path, changed):
    old = trained()
    new = old | stepped({name: old[name] for name in changed}, 0, share=0.5)
    version = save_slime_version(tmp_path, 1, new, old)
    (version / "model.safetensors.index.json").unlink()
    assert "index" in refusal(version, tmp_path, IncompleteCheckpointError)


def test_a_version_that_the_next_builds_on_is_not_overwritten(tmp_path):
    save_versions(tmp_path)
    ray_reshard.convert(tmp_path / "hf", first := tmp_path / "run/weight_v000000")
    with pytest.raises(ray_reshard.ReshardError, match="weight_v000001 builds on"):
        ray_reshard.convert(tmp_path / "hf", first, dtype="fp32", overwrite=True)


def test_our_delta_may_build_on_a_version(tmp_path, out):
    steps, last = save_versions(tmp_path)
    (tmp_path / "hf").rename(tmp_path / "run/weight_v000000")
    step = save(tmp_path / "step", new := stepped(steps[3], 9))
    ray_reshard.convert(step, out, to="delta", base=last)
    assert_same_bits(ray_reshard.load(out), new)
