"""Plain values, odd shapes and large files, in the formats that have little room for them."""

import json

import numpy as np
import pytest

import ray_reshard
from tests.support import mindspore_files as ms
from tests.support.outcomes import merged
from tests.support.shared import shared_path
from tests.support.tensors import assert_same_bits, random_bits, save_file
from tests.support.torch_files import save

W = random_bits((8, 6))
NUMBERS = {"epoch": 3, "lr": 0.1, "warm": True}
OTHER_VALUES = {"run": "first", "sizes": [1, 2], "ragged": [1, [2]]}


def values_of(source, tmp_path):
    ray_reshard.convert(source, tmp_path / "ranks", to="ranks")
    return json.loads((tmp_path / "ranks/manifest.json").read_text()).get("values", {})


@pytest.mark.parametrize(
    ("to", "kept"),
    [("mindspore", [*NUMBERS]), ("paddle-static", [*NUMBERS, "run", "sizes"]), ("paddle", [])],
)
def test_each_plain_value_is_either_kept_or_named(to, kept, tmp_path, caplog):
    values = NUMBERS | OTHER_VALUES
    source = save(tmp_path / "state.pt", {"w": W} | values)
    (named,) = ray_reshard.convert(source, tmp_path / "out", to=to, fsdp=2).left_out.values()
    assert [name for name in values if name not in named] == kept
    assert repr(named[0]) in caplog.text
    found = values_of(tmp_path / "out", tmp_path)
    assert {n: repr(value) for n, value in found.items()} == {n: repr(values[n]) for n in kept}


def test_mindspores_own_string_survives_a_reshard(tmp_path):
    case = shared_path("fixtures/mindspore/dp_mp_both_dims")
    ray_reshard.convert(case / "src", tmp_path / "out", to="mindspore", fsdp=2)
    assert values_of(tmp_path / "out", tmp_path) == json.loads((case / "values.json").read_text())


def test_mindspore_gets_whole_what_fsdp_does_not_divide(tmp_path, caplog):
    odd = random_bits((7, 2))
    source = save_file(tmp_path / "model.safetensors", {"w": W, "odd": odd})
    ray_reshard.convert(source, tmp_path / "out", to="mindspore", fsdp=2)
    for stored, half in zip(ms.load_ranks(tmp_path / "out"), np.split(W, 2), strict=True):
        assert_same_bits(stored, {"w": half, "odd": odd})
    assert "'odd'" in caplog.text


def test_a_lightning_ckpt_is_read_as_a_torch_file(tmp_path):
    source = save(tmp_path / "last.ckpt", {"epoch": 3, "state_dict": {"net.w": W}})
    assert ray_reshard.inspect(source).format == "torch"
    assert_same_bits(merged(source, tmp_path), {"state_dict.net.w": W})


def test_torch_is_one_file_of_any_size_unless_a_size_is_given(tmp_path):
    size = 4 << 30
    entries = {
        name: {"dtype": "U8", "shape": [size], "data_offsets": [place * size, (place + 1) * size]}
        for place, name in enumerate("ab")
    }
    header, source = json.dumps(entries).encode(), tmp_path / "sparse.safetensors"
    with source.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + 2 * size)
    assert ray_reshard.plan(source, to="torch").files == 1
    assert ray_reshard.plan(source, to="torch", max_shard_size="5GB").files == 3
