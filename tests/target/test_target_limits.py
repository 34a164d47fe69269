"""Limits hold on the target's side too."""

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core import limits
from ray_reshard.core.units import GIB
from tests.support.outcomes import refusal
from tests.support.places import WHOLE_WRITERS
from tests.support.tensors import save_file

ONES = np.ones((2, 2), np.float32)
ODD_NAMES = ["x" * 3000, "\ud800", "__metadata__", "StructuredToParameterName@@", "../x", "a b"]


@pytest.fixture
def thousand(tmp_path):
    return save_file(tmp_path / "w.safetensors", {f"t{n}": ONES for n in range(1000)})


def test_more_pieces_than_the_limit(tmp_path, thousand):
    message = refusal(thousand, tmp_path, fsdp=131_072)
    assert "131,072,000 pieces of tensors, but the limit is 50,000,000" in message


def test_more_pieces_than_fit_in_memory(tmp_path, thousand, monkeypatch):
    monkeypatch.setattr("ray_reshard.stages.writing.usable_memory", lambda: GIB)
    assert "there is 1.0 GiB" in refusal(thousand, tmp_path, fsdp=2000)
    assert ray_reshard.plan(thousand, to="dcp", fsdp=2000).files == 3  # It stores no empty shard.


def test_an_index_that_could_not_be_read(tmp_path, thousand, monkeypatch):
    ray_reshard.convert(thousand, tmp_path / "dcp", to="dcp")
    monkeypatch.setattr(limits, "MAX_HEADER_BYTES", 20_000)
    assert "index.json has" in refusal(tmp_path / "dcp", tmp_path, max_shard_size=1600)


@pytest.mark.parametrize(
    "to", [name for name, w in WHOLE_WRITERS.items() if not w.takes_model and name != "peft"]
)
def test_a_name_is_refused_or_read_back(tmp_path, to):
    source, written = save_file(tmp_path / "w.safetensors", {"a": ONES}), []
    for number, name in enumerate(ODD_NAMES):
        rename = {"op": "rename", "from": "a", "to": name}
        try:
            ray_reshard.convert(source, tmp_path / f"out{number}", to=to, transforms=[rename])
        except ray_reshard.ReshardError:
            continue
        assert list(ray_reshard.inspect(tmp_path / f"out{number}").tensors) == [name]
        written.append(name)
    assert "a b" in written
