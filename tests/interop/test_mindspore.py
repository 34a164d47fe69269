"""The real MindSpore loads and converts what we write, and we read what it writes."""

import json
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ray_reshard
from tests.support import mindspore_files as ms
from tests.support.shared import shared_path
from tests.support.tensors import assert_same_bits, load_file, load_whole, save_file
from tests.support.torch_files import save

PYTHON = Path(__file__).parents[2] / ".venv-mindspore/bin/python"
SCRIPT = Path(__file__).parent / "scripts/mindspore_peer.py"


def values(shape, dtype=np.float32):
    return np.asarray(np.random.default_rng(0).uniform(0, 100, shape)).astype(dtype)


TENSORS = {
    "w": values((16, 8)),
    "bias": values((16,), np.float16),
    "half": values((8, 4), ml_dtypes.bfloat16),
    "step": np.array(7),
}
CUBE = {"a": 2, "b": 2, "c": 2}
LAYOUTS = {
    "both dimensions": (
        {"dp": 2, "tp": 2},
        {"w": {"shard": ["tp", "dp"]}, "half": {"shard": [None, "tp"]}},
    ),
    "optimizer shard": ({"dp": 2, "tp": 2}, {"w": {"shard": ["tp", None], "storage": "dp"}}),
    "storage only": ({"dp": 4}, {"w": {"storage": "dp"}, "bias": {"storage": "dp"}}),
    "ascending map": (CUBE, {"w": {"shard": ["c", "b"], "storage": "a"}}),
    "storage on the right": (CUBE, {"w": {"shard": [None, "a"], "storage": "c"}}),
    "two axes on a dimension": (CUBE, {"w": {"shard": [None, ["c", "a"]]}}),
    "two axes on a vector": (CUBE, {"bias": {"shard": [["c", "a"]]}}),
    "repeated heads": ({"tp": 4}, {"w": {"shard": ["tp", None], "heads": 2, "repeat": True}}),
    "pipeline": (
        {"pp": 2, "tp": 2},
        {
            "w": {"shard": [None, "tp"], "only": {"pp": 0}},
            "bias": {"shard": ["tp"], "only": {"pp": 1}},
        },
    ),
}
EVERY_DTYPE = {
    name: values((2, 3), name)
    for name in [
        *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
        "bool",
        "float64",
    ]
}


def write_layout(source, folder, mesh, rules):
    listed = [*({"match": name} | rule for name, rule in rules.items()), {"match": "*"}]
    ray_reshard.convert(source, folder, to="mindspore", layout={"mesh": mesh, "rules": listed})


def job(source, out, strategy=None, target=None):
    paths = {"src": source, "out": out, "strategy": strategy, "target": target}
    return {key: path and str(path) for key, path in paths.items()}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """MindSpore takes seconds to start, so one process does every test's conversion."""
    root = tmp_path_factory.mktemp("mindspore")
    source, jobs = save_file(root / "model.safetensors", TENSORS), []
    for name, (mesh, rules) in LAYOUTS.items():
        write_layout(source, root / name, mesh, rules)
        jobs.append(job(root / name, root / f"{name} merged", root / name / "strategy.ckpt"))
    first, second = root / "both dimensions", root / "optimizer shard"
    jobs.append(job(first, root / "recut", first / "strategy.ckpt", second / "strategy.ckpt"))
    every = save_file(root / "every.safetensors", EVERY_DTYPE)
    ray_reshard.convert(every, root / "every", to="mindspore")
    jobs.append(job(root / "every", root / "every loaded"))
    adam = shared_path("fixtures/mindspore/optimizer_shard_adam/src")
    ray_reshard.convert(adam, root / "adam", to="mindspore", layout=adam / "strategy.json")
    jobs.append(job(root / "adam", root / "adam merged", root / "adam/strategy.ckpt"))
    numbers = save(root / "numbers.pt", {"w": TENSORS["w"], "epoch": 3, "lr": 0.1, "warm": True})
    ray_reshard.convert(numbers, root / "numbers", to="mindspore", fsdp=2)
    jobs.append(job(root / "numbers", root / "numbers merged", root / "numbers/strategy.ckpt"))
    (root / "jobs.json").write_text(json.dumps(jobs))
    subprocess.run([PYTHON, SCRIPT, root / "jobs.json"], cwd=root, check=True)
    return root


def loaded(folder, rank=0):
    with np.load(folder / f"rank_{rank}.npz") as arrays:
        return {
            name.removeprefix("bf16:"): array.view(ml_dtypes.bfloat16) if "bf16:" in name else array
            for name, array in arrays.items()
        }


@pytest.mark.parametrize("name", LAYOUTS)
def test_mindspore_merges_our_ranks_by_our_strategy(name, work):
    assert_same_bits(loaded(work / f"{name} merged"), TENSORS)


def test_mindspore_merges_optimizer_shards_written_under_its_own_strategy(work):
    expected = load_file(shared_path("fixtures/mindspore/optimizer_shard_adam/full.safetensors"))
    assert_same_bits(loaded(work / "adam merged"), expected)


def test_mindspore_carries_our_plain_numbers_through_a_merge(work):
    merged = loaded(work / "numbers merged")
    assert [merged[name].item() for name in ("epoch", "lr", "warm")] == [3, 0.1, True]
    assert merged["w"].tobytes() == TENSORS["w"].tobytes()


def test_mindspore_loads_every_dtype(work):
    assert_same_bits(loaded(work / "every loaded"), EVERY_DTYPE)


def test_mindspore_cuts_to_our_strategy_as_we_do_and_we_read_its_files(work, tmp_path):
    for rank, ours in enumerate(ms.load_ranks(work / "optimizer shard")):
        assert_same_bits(loaded(work / "recut", rank), ours)
    strategy = work / "optimizer shard/strategy.ckpt"
    ray_reshard.convert(work / "recut", tmp_path / "whole", source_layout=strategy)
    assert_same_bits(load_whole(tmp_path / "whole"), TENSORS)
