"""Bad input gets a message with the file, the tensor and the cause, and nothing is written."""

import json
import socket

import numpy as np
import pytest

import ray_reshard
from tests.support.command import run
from tests.support.llama import files_of
from tests.support.models import arrays
from tests.support.tensors import assert_same_bits, load_whole, save_file

TENSORS = arrays({"first": (8, 4), "second": (4, 6)})
LAYOUT = 'mesh: {tp: 2}\nrules:\n  - {match: "*", shard: [tp, null]}\n'


@pytest.fixture
def file(tmp_path):
    return save_file(tmp_path / "in/model.safetensors", TENSORS)


@pytest.fixture
def ranks(tmp_path, file):
    ray_reshard.convert(file, tmp_path / "ranks", fsdp=2)
    return tmp_path / "ranks"


@pytest.fixture
def refused(tmp_path):
    def check(source, *words, target=tmp_path / "out", **options):
        before = files_of(tmp_path), sorted(tmp_path.iterdir())
        with pytest.raises(ray_reshard.ReshardError) as caught:
            ray_reshard.convert(source, target, **options)
        assert [word for word in map(str, words) if word not in str(caught.value)] == []
        assert (files_of(tmp_path), sorted(tmp_path.iterdir())) == before

    return check


def rewrite_header(file, name, **changes):
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header[name] |= changes
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def test_a_source_that_is_not_there(tmp_path, refused):
    refused(tmp_path / "nowhere", tmp_path / "nowhere", "does not exist")


@pytest.mark.parametrize("name", ["rank-00001.safetensors", "manifest.json"])
def test_a_missing_file_of_ranks(ranks, refused, name):
    (ranks / name).unlink()
    refused(ranks, ranks, name)


def test_a_missing_index_and_a_missing_file(tmp_path, file, refused):
    folder = tmp_path / "numbered"
    ray_reshard.convert(file, folder, max_shard_size=1)
    (folder / "model.safetensors.index.json").unlink()
    (folder / "model-00002-of-00002.safetensors").unlink()
    refused(folder, "model-00001-of-00002.safetensors", "index")


@pytest.mark.parametrize(
    ("length", "cause"),
    [(0, "only 0 bytes"), (20, "inside its header"), (-1, "'second'"), (-100, "'first'")],
)
def test_a_truncated_file(file, refused, length, cause):
    file.write_bytes(file.read_bytes()[:length])
    refused(file.parent, file, "truncated", cause)


def test_a_truncated_rank(ranks, refused):
    file = ranks / "rank-00001.safetensors"
    file.write_bytes(file.read_bytes()[:-4])
    refused(ranks, file, "'second'", "truncated")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data_offsets": [124, 220]}, "overlap"),
        ({"data_offsets": [132, 224], "shape": [23]}, "gap"),
        ({"data_offsets": [128, 220]}, "offsets span 92"),
        ({"data_offsets": [224, 128]}, "offsets span -96"),
        ({"data_offsets": [1 << 30, (1 << 30) + 96]}, "ends at byte"),
        ({"data_offsets": [-96, 0]}, "malformed"),
        ({"data_offsets": [128, 220], "shape": [23]}, "stray bytes"),
        ({"shape": [1 << 32, 1 << 32, 24]}, "offsets span 96"),
        ({"dtype": "F4"}, "'F4'"),
    ],
)
def test_a_header_that_lies(file, refused, changes, cause):
    rewrite_header(file, "second", **changes)
    refused(file, file, "'second'", cause)


@pytest.mark.parametrize(
    ("second", "cause"), [({}, "missing"), (arrays({"second": (1, 6)}), "[1, 6]")]
)
def test_a_hole_in_a_tensor(ranks, refused, second, cause):
    file = save_file(ranks / "rank-00001.safetensors", {"first": TENSORS["first"][4:], **second})
    refused(ranks, file, "'second'", cause)


def test_a_manifest_that_claims_more_rows(ranks, refused):
    manifest = json.loads((ranks / "manifest.json").read_text())
    manifest["tensors"]["second"]["shape"] = [6, 6]
    (ranks / "manifest.json").write_text(json.dumps(manifest))
    refused(ranks, "rank-00000.safetensors", "'second'", "[6, 6]")


@pytest.mark.parametrize("option", ["layout", "source_layout"])
@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("shard:", "shrad:", "`shrad` - at `$.rules[0]`"),
        ("mesh:", "mseh:", "`mseh`"),
        ("rules:", "uneven: chunks\nrules:", "'chunks' - at `$.uneven`"),
        ("rules:", "mesh: {tp: 4}\nrules:", "'mesh' is given twice"),
        ("tp: 2", "tp: 0", "$.mesh"),
        ("[tp,", "[pt,", "'shard' names 'pt'"),
        ("null", "tp", "'tp' more than once"),
        ("]}", "], only: {pp: 0}}", "'only' names 'pp'"),
        ("shard: [tp, null]", "only: {tp: 2}", "'only' has tp: 2"),
        ('"*"', "*.weight", "Put quotes"),
        ('"*"', "first", "matches tensor 'second'"),
        ("]}", "]", "line"),
        (LAYOUT, "# Nothing yet.\n", "is empty"),
    ],
)
def test_a_typo_in_a_layout(tmp_path, ranks, refused, option, right, wrong, cause):
    layout = tmp_path / "layout.yaml"
    layout.write_text(LAYOUT.replace(right, wrong))
    refused(ranks, layout, cause, **{option: layout})


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"shard": ["tp"]}, "lists 1 dimensions"),
        ({"shard": ["tp", None]}, "3 parts do not divide"),
        ({"shard": ["tp", None], "sections": [2, 1]}, "no sections [2, 1]"),
    ],
)
def test_a_rule_that_does_not_fit(file, refused, rule, cause):
    rules = [{"match": "first", **rule}, {"match": "*"}]
    refused(file, "'first'", "[8, 4]", cause, layout={"mesh": {"tp": 3}, "rules": rules})


def test_a_target_that_is_not_empty(tmp_path, file, refused):
    target = tmp_path / "out"
    save_file(target / "model.safetensors", arrays({"old": (2,)}))
    (target / "notes.txt").write_text("mine")
    refused(file, target, "not empty", "--overwrite")
    ray_reshard.convert(file, target, overwrite=True)
    assert_same_bits(load_whole(target), TENSORS)
    assert (target / "notes.txt").read_text() == "mine"


def test_a_target_that_is_a_file(tmp_path, file, refused):
    (tmp_path / "out").write_text("mine")
    refused(file, tmp_path / "out", "is a file", overwrite=True)


@pytest.mark.parametrize("source", ["in", "in/model.safetensors", "link"])
@pytest.mark.parametrize("target", ["in", ".", "in/../in/", "link"])
@pytest.mark.usefixtures("file")
def test_a_target_that_is_or_contains_the_source(tmp_path, refused, source, target):
    (tmp_path / "link").symlink_to(tmp_path / "in")
    refused(tmp_path / source, "contains the source", target=tmp_path / target, overwrite=True)


def test_the_command_prints_one_line_and_fails(tmp_path, file):
    file.write_bytes(file.read_bytes()[:-1])
    for arguments in (["convert", file, tmp_path / "out"], ["inspect", file], ["diff", file, file]):
        result = run(*arguments, status=1)
        (line,) = result.stderr.splitlines()
        assert line.startswith(f"Error: {file} is truncated")
        assert result.stdout == ""
    assert not (tmp_path / "out").exists()


def test_a_cluster_that_does_not_answer_is_tried_once(tmp_path, file):
    waits = ["RAY_py_gcs_connect_timeout_s", "RAY_gcs_rpc_server_connect_timeout_s"]
    env = dict.fromkeys(waits, "1") | {"RAY_AUTH_MODE": "disabled"}
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*deaf.getsockname())
        result = run("convert", file, tmp_path / "out", "--ray", address, status=1, env=env)
    assert f"Cannot join a Ray cluster at '{address}'" in result.stderr
    assert result.stderr.count("Failed to get cluster ID") == 1
    assert not (tmp_path / "out").exists()


def test_a_bare_name_of_the_hub_gets_a_hint(tmp_path, monkeypatch, refused):
    model = save_file(tmp_path / "run/model.safetensors", {"w": np.ones(2, np.float32)})
    monkeypatch.chdir(tmp_path)
    refused("Qwen/Qwen3-0.6B", "write hf://Qwen/Qwen3-0.6B.")
    for option in ("config", "into", "adapter"):
        refused(model, "write hf://org/name.", to="hf", **{option: "org/name"})
    for path in ("./org/name", "a/b/c", "run/other.safetensors"):
        with pytest.raises(ray_reshard.ReshardError, match=r"Check the path\.$"):
            ray_reshard.inspect(path)
