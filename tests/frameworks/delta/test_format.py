"""The stored format: the sample that every release must open, and files that contradict it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import ray_reshard
from ray_reshard.kernels.deltas import apply_changes
from tests.support.deltas import edit_head, index_of, put_index, save_index
from tests.support.outcomes import refusal
from tests.support.places import converted
from tests.support.tensors import assert_same_bits, load_file, load_whole

# Written by the first release that had deltas. Never make it anew.
SAMPLE = Path(__file__).parents[2] / "data" / "version-1-delta"


def test_a_chain_of_version_1_through_two_formats_opens(out):
    files = converted(SAMPLE / "last", out, to="hf")
    assert_same_bits(load_whole(out), load_file(SAMPLE / "expected/last.safetensors"))
    assert files["tokenizer.json"] == (SAMPLE / "base/tokenizer.json").read_bytes()
    assert all(ray_reshard.verify(SAMPLE / name).intact for name in ("plain", "megatron", "last"))


def test_every_kind_of_block_of_version_1_opens():
    expected = load_file(SAMPLE / "expected/kinds.safetensors")
    assert_same_bits(ray_reshard.load(SAMPLE / "kinds"), expected)
    assert ray_reshard.inspect(SAMPLE / "kinds").values == {"step": 7, "betas": (0.9, 0.95)}


def test_a_delta_of_version_1_is_a_base(out):
    step = SAMPLE / "expected/last.safetensors"
    ray_reshard.convert(step, out, to="delta", base=SAMPLE / "last")
    assert not index_of(out)[1]["f0"].any()
    assert_same_bits(ray_reshard.load(out), load_file(step))


@pytest.fixture
def delta(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "sample", ignore=lambda *_: [".ray-reshard"])
    return tmp_path / "sample/kinds"


def test_a_newer_version_is_refused_and_an_unknown_key_is_not(tmp_path, delta):
    edit_head(delta, comment="from a later release")
    assert ray_reshard.verify(delta).intact
    edit_head(delta, version=2, base=[])
    assert "Upgrade" in refusal(delta, tmp_path)


FAULTS = {
    "dtype": lambda index, rows: index["arrays"][0].__setitem__(0, "float7"),
    "huge shape": lambda index, rows: index["arrays"][0].__setitem__(1, [1 << 40] * 12),
    "no such array": lambda index, rows: index["step"]["tensors"].update(same=99),
    "no base": lambda index, rows: index["arrays"][0].pop(),
    "block": lambda index, rows: index.update(block=0),
    "objects": lambda index, rows: index["objects"].append(1),
    "kind": lambda index, rows: rows["f0"].fill(5),
    "decoded length": lambda index, rows: rows["f2"].fill(1 << 31),
    "file outside": lambda index, rows: index["step"].update(trainer_files={"../a": 0}),
    "value": lambda index, rows: index["step"].update(values={"a": {"$tuple": 1}}),
    "state": lambda index, rows: index["step"].update(common="AAAA"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_inconsistent_index_is_refused(tmp_path, delta, fault):
    contents, rows = index_of(delta)
    FAULTS[fault](contents, rows)
    save_index(delta, contents, rows)
    assert "index.delta" in refusal(delta, tmp_path)


def test_an_index_that_would_fill_the_memory_is_refused(tmp_path, delta):
    put_index(delta, zstandard.compress(bytes(80 << 20), 1))
    assert "the limit is" in refusal(delta, tmp_path)


@given(st.data(), st.tuples(*[st.integers(0, 12)] * 3))
def test_any_list_of_changes_stays_inside_its_block(data, counts):
    size = counts[0] + (counts[1] + 1) // 2 + 2 * counts[2]
    changes = np.array(counts, "<u4").tobytes() + data.draw(st.binary(min_size=size, max_size=size))
    memory = np.zeros(4000, np.uint16)
    apply_changes(memory[100:400], np.frombuffer(changes, np.uint8), 1)
    assert not memory[:100].any()
    assert not memory[400:].any()
