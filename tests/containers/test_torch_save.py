import json
import shutil
import zipfile

import numpy as np
import pytest

import ray_reshard
from ray_reshard.containers.torch.archive import Archive, zip_segments
from ray_reshard.containers.torch.saved import Saved
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    ReshardError,
    UnsupportedError,
)
from ray_reshard.storage.local import LocalStore
from tests.support.shared import shared_path
from tests.support.tensors import assert_same_bits, load_file, load_whole, random_bits, save_file
from tests.support.torch_files import Named, save, saved, tensor

WEIGHT = random_bits((24, 6))
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def merged(source, tmp_path, **options):
    ray_reshard.convert(str(source), str(tmp_path / "merged"), **options)
    return load_whole(tmp_path / "merged")


@pytest.mark.parametrize(
    "case",
    [
        "torch_save_tied_views",
        "dcp_fsdp2_3ranks_adamw",
        "dcp_fsdp2_tp_2x2",
        "dcp_safetensors_2x2",
        "dcp_edge_cases",
        "verl_fsdp2_3ranks",
        "deepspeed_zero2_3ranks",
        "deepspeed_zero3_3ranks",
    ],
)
@pytest.mark.parametrize(
    "via",
    [
        None,
        {"to": "torch"},
        {"to": "torch", "max_shard_size": 20_000},
        {"to": "torch", "fsdp": 3},
        {"to": "dcp", "fsdp": 5},
    ],
    ids=str,
)
def test_reference_checkpoints_convert_bit_for_bit(case, via, tmp_path):
    folder = shared_path(f"fixtures/torch/{case}")
    expected = {
        n: a for file in folder.glob("full*.safetensors") for n, a in load_file(file).items()
    }
    source = folder / "src"
    if via:
        ray_reshard.convert(str(source), str(source := tmp_path / "via"), **via)
    assert_same_bits(merged(source, tmp_path), expected)


def test_nested_state_comes_back_nested(tmp_path):
    groups = [{"lr": 0.1, "betas": (0.9, 0.99), "params": [0]}]
    optimizer = {"state": {0: {"exp_avg": WEIGHT}}, "param_groups": groups}
    source = save(tmp_path / "a.pt", {"model": {"a.w": WEIGHT}, "optim": optimizer, "step": 7})
    ray_reshard.convert(str(source), str(tmp_path / "dcp"), to="dcp", fsdp=2)
    ray_reshard.convert(str(tmp_path / "dcp"), str(tmp_path / "out"), to="torch", max_shard_size=1)
    root = Saved.open(LocalStore().stat(str(tmp_path / "out/pytorch_model.bin"))).root
    assert (root["step"], list(root["model"])) == (7, ["a.w"])
    assert root["optim"]["param_groups"] == groups
    assert list(root["optim"]["state"]) == [0]


def test_twelve_bare_files_are_joined_in_number_order(tmp_path):
    zeros = np.zeros((12, 2), np.float32)
    for rank in range(12):
        local = {"w": WEIGHT[2 * rank : 2 * rank + 2], "zeros": zeros[rank : rank + 1]}
        save(tmp_path / f"src/rank_{rank}.pt", local)
    layout = tmp_path / "layout.yaml"
    layout.write_text('mesh: {tp: 12}\nrules: [{match: "*", shard: [tp, null]}]')
    actual = merged(tmp_path / "src", tmp_path, source_layout=str(layout), to="safetensors")
    assert_same_bits(actual, {"w": WEIGHT, "zeros": zeros})


def test_files_of_ranks_are_not_joined_by_a_guess(tmp_path):
    for rank in range(2):
        save(tmp_path / f"src/rank_{rank}.pt", {"w": WEIGHT})
    with pytest.raises(UnsupportedError, match="--source-layout"):
        merged(tmp_path / "src", tmp_path)


@pytest.mark.parametrize("other", ["pytorch_model.bin", "training_args.bin", "latest"])
def test_safetensors_files_come_first(tmp_path, other):
    save_file(tmp_path / "src/model.safetensors", {"w": WEIGHT})
    (tmp_path / "src" / other).write_text("global_step5")
    assert_same_bits(merged(tmp_path / "src", tmp_path), {"w": WEIGHT})


def test_a_trainers_other_files_are_named_and_left_out(tmp_path, caplog):
    for name in ("model.PT", "optimizer.pt", "rng_state_0.pth"):
        save(tmp_path / "src" / name, {name: WEIGHT})
    assert list(merged(tmp_path / "src", tmp_path)) == ["model.PT"]
    assert "optimizer.pt" in caplog.text
    assert "model.PT" not in caplog.text


def test_a_file_that_the_index_names_must_be_there(tmp_path):
    save(tmp_path / "src/a.bin", {"a": WEIGHT})
    index = json.dumps({"weight_map": {"a": "a.bin", "b": "b.bin"}})
    (tmp_path / "src/pytorch_model.bin.index.json").write_text(index)
    with pytest.raises(DamagedCheckpointError, match=r"b\.bin is missing"):
        merged(tmp_path / "src", tmp_path)


SOUND = saved({"w": WEIGHT})
REFUSED = {
    "truncated": SOUND[:-100],
    "bytes are lost": SOUND[:300] + SOUND[301:],
    "Git LFS pointer": LFS_POINTER,
    "it is empty": b"",
    "does not start like one": b"\x80\x02}." * 100,
    "compressed": saved({"w": WEIGHT}, zipfile.ZIP_DEFLATED),
    "little-endian": saved({"w": WEIGHT}, byteorder=b"big"),
    "TorchScript": saved({}, **{"constants.pkl": b""}),
    "'w' needs 600 bytes of a record of 576": saved({"w": tensor(WEIGHT, shape=(25, 6))}),
    "'w'.*negated": saved({"w": tensor(WEIGHT, flags={"neg": True})}),
    "'w'.*_rebuild_sparse_tensor": saved({"w": Named("torch._utils._rebuild_sparse_tensor")()}),
    r"my\.Net.*state_dict": saved(Named("my.Net")(state={"w": WEIGHT})),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, cause):
    (tmp_path / "model.pt").write_bytes(REFUSED[cause])
    with pytest.raises(ReshardError, match=cause) as refusal:
        merged(tmp_path / "model.pt", tmp_path)
    assert "model.pt" in str(refusal.value)
    assert not list(tmp_path.glob("merged/*.safetensors"))


def test_records_past_4_gib_are_where_zipfile_finds_them(tmp_path):
    path, huge = tmp_path / "sparse.pt", 5 << 30
    with path.open("wb") as file:
        for segment in zip_segments([("a/huge", None, huge), ("a/after", b"after", 5)]):
            file.write(segment) if segment else file.seek(huge, 1)
    with zipfile.ZipFile(path) as archive:
        assert (archive.getinfo("a/huge").file_size, archive.read("a/after")) == (huge, b"after")
    ours = Archive(LocalStore().stat(str(path)))
    assert (ours.records["huge"].size, ours.content("after")) == (huge, b"after")


@pytest.mark.parametrize(
    "case",
    ["torch_save_tied_views", "dcp_fsdp2_tp_2x2", "verl_fsdp2_3ranks", "deepspeed_zero2_3ranks"],
)
def test_a_save_in_progress_is_told_from_a_damaged_one(case, tmp_path):
    source = tmp_path / "src"
    shutil.copytree(
        shared_path(f"fixtures/torch/{case}/src"), source, copy_function=shutil.copyfile
    )
    for path in [path for path in source.rglob("*") if path.is_file() and path.suffix != ".json"]:
        whole = path.read_bytes()
        for length in (0, 3, len(whole) // 2, len(whole) - 1):
            path.write_bytes(whole[:length])
            with pytest.raises(IncompleteCheckpointError):
                ray_reshard.inspect(source)
        path.write_bytes(whole)
