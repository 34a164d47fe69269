import json
import math
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ray_reshard
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import IncompleteCheckpointError
from ray_reshard.core.shard import Shard
from ray_reshard.core.sources import MemorySource
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.mindspore import records
from ray_reshard.runtime.arrays import read_arrays
from tests.support import mindspore_files as ms
from tests.support.outcomes import layout_file, merged, refusal
from tests.support.shared import shared_path
from tests.support.tensors import (
    DTYPES,
    assert_same_bits,
    load_file,
    load_ranks,
    random_bits,
    save_file,
)

CASES = [
    "dp_mp_both_dims",
    "optimizer_shard_adam",
    "pipeline_2stages",
    "bf16_safetensors_no_redundancy",
]
W = random_bits((8, 6))
ROWS = {"w": ms.entry([2], [0, -1])}


def fixture(case):
    folder = shared_path(f"fixtures/mindspore/{case}")
    return folder / "src", load_file(folder / "full.safetensors")


def two_ranks(tmp_path, first, second, entries=ROWS):
    ms.save_strategy(tmp_path / "src/strategy.json", entries)
    return ms.save_ranks(tmp_path / "src", [first, second])


@pytest.mark.parametrize("case", CASES)
def test_a_reference_checkpoint_merges_to_its_tensors(case, tmp_path):
    source, expected = fixture(case)
    assert_same_bits(merged(source, tmp_path), expected)


@pytest.mark.parametrize("case", CASES[1:3])
def test_a_strategy_as_the_layout_gives_the_rank_files_that_mindspore_wrote(case, tmp_path):
    source, expected = fixture(case)
    strategy = next(path for path in sorted(source.rglob("*strategy*")) if path.is_file())
    whole = save_file(tmp_path / "whole.safetensors", expected)
    ray_reshard.convert(whole, tmp_path / "out", to="mindspore", layout=strategy)
    ray_reshard.convert(whole, tmp_path / "ranks", layout=strategy)
    for written in (ms.load_ranks(tmp_path / "out"), load_ranks(tmp_path / "ranks")):
        for ours, theirs in zip(written, ms.load_ranks(source), strict=True):
            assert_same_bits(ours, theirs)
    assert_same_bits(merged(tmp_path / "out", tmp_path), expected)
    assert_same_bits(merged(tmp_path / "ranks", tmp_path), expected)


def test_a_string_is_kept_as_a_plain_value(tmp_path):
    source, _ = fixture("dp_mp_both_dims")
    ray_reshard.convert(source, tmp_path / "out", to="ranks")
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["values"] == json.loads((source.parent / "values.json").read_text())


@st.composite
def layouts(draw):
    devices = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    ndim = draw(st.integers(1, 3))
    order = draw(st.permutations(range(len(devices))))
    homes = [draw(st.integers(-1, ndim - 1)) for _ in order]
    axes = [[a for a, home in zip(order, homes, strict=True) if home == d] for d in range(ndim)]
    parts = [math.prod(devices[-1 - axis] for axis in entry) for entry in axes]
    replicas = math.prod(devices) // math.prod(parts)
    size = draw(st.sampled_from([0, -1, *(n for n in range(2, 10) if replicas % n == 0)]))
    shape = (parts[0] * replicas, *(2 * count for count in parts[1:]))
    return ms.entry(devices, [entry or -1 for entry in axes], size), shape


@settings(max_examples=60, derandomize=True, deadline=None)
@given(layouts())
def test_any_layout_is_read_and_written_as_mindspore_defines_it(tmp_path_factory, drawn):
    (layout, shape), folder = drawn, tmp_path_factory.mktemp("layout")
    whole = random_bits(shape)
    ranks = [{"w": ms.shard_of(whole, layout, r)} for r in range(math.prod(layout["dev_matrix"]))]
    strategy = ms.save_strategy(folder / "elsewhere.json", {"w": layout})
    source = ms.save_ranks(folder / "src", ranks)
    assert_same_bits(merged(source, folder, source_layout=strategy), {"w": whole})
    ray_reshard.convert(folder / "whole", folder / "out", to="mindspore", layout=strategy)
    written = ms.load_strategy(folder / "out/strategy.ckpt")["w"]
    for rank, stored in enumerate(ms.load_ranks(folder / "out")):
        assert_same_bits(stored, ranks[rank])
        assert_same_bits(stored, {"w": ms.shard_of(whole, written, rank)})


@pytest.mark.parametrize(
    ("mesh", "rule"),
    [
        ({"dp": 2, "tp": 2}, {"shard": ["tp", None], "storage": "dp"}),
        ({"tp": 2, "dp": 2}, {"shard": [None, "tp"], "storage": "dp"}),
        ({"a": 2, "b": 2}, {"shard": [["b", "a"], None]}),
        ({"tp": 4}, {"shard": ["tp", None], "heads": 2, "repeat": True}),
        ({"pp": 2, "tp": 2}, {"shard": [None, "tp"], "only": {"pp": 1}}),
        ({"tp": 2, "ep": 2}, {"only": {"ep": 0}}),
    ],
)
def test_a_layout_file_becomes_a_strategy_with_the_same_shards(mesh, rule, tmp_path):
    tensors = {"w": W, "b": random_bits((3,), np.float16), "step": np.array(7)}
    source = save_file(tmp_path / "model.safetensors", tensors)
    layout = layout_file(tmp_path, mesh, {"match": "w"} | rule, {"match": "*"})
    ray_reshard.convert(source, tmp_path / "out", to="mindspore", layout=layout)
    ray_reshard.convert(source, tmp_path / "ranks", layout=layout)
    entries = ms.load_strategy(tmp_path / "out/strategy.ckpt")
    pairs = zip(ms.load_ranks(tmp_path / "out"), load_ranks(tmp_path / "ranks"), strict=True)
    for rank, (ours, native) in enumerate(pairs):
        assert_same_bits(ours, native)
        stage, place = divmod(rank, math.prod(next(iter(entries.values()))["dev_matrix"]))
        described = entries.get(f"{stage}-w") or entries.get("w")
        assert (described is not None) == ("w" in ours)
        assert not described or ms.shard_of(W, described, place).tobytes() == ours["w"].tobytes()
    assert_same_bits(merged(tmp_path / "out", tmp_path), tensors)


@pytest.mark.parametrize(
    ("name", "array", "rule", "cause"),
    [
        ("w", random_bits((7, 2)), {"shard": ["tp", None], "uneven": "chunk"}, "equal parts"),
        ("w", W, {"shard": ["tp", None], "sections": [1, 1]}, "sections"),
        ("w", random_bits((2,), DTYPES["F8_E4M3"]), {}, "float8"),
        ("w", random_bits((0, 3)), {}, "empty"),
        ("layer-0", W, {}, "'-'"),
    ],
)
def test_what_mindspore_cannot_hold_is_refused_by_name(name, array, rule, cause, tmp_path):
    source = save_file(tmp_path / "model.safetensors", {name: array})
    layout = layout_file(tmp_path, {"tp": 2}, {"match": "*"} | rule)
    message = refusal(source, tmp_path, to="mindspore", layout=layout)
    assert repr(name) in message
    assert cause in message


@pytest.mark.parametrize("record_bytes", [4, 20, 48, 100])
def test_a_large_shard_is_written_as_records_that_follow_each_other(record_bytes):
    whole = random_bits((2, 4, 6))
    shard = Shard.whole("w", Tensor.stored(0, 0, whole.shape, BY_NAME["float32"]))
    sources = [MemorySource("w", whole.tobytes())]
    data = b"".join(
        part if isinstance(part, bytes) else read_arrays([part], sources)[0].tobytes()
        for part in records.segments(shard, record_bytes)
    )
    tensors = [ms.fields(ms.fields(item)[2][0]) for item in ms.fields(data)[1]]
    assert all(t[1] == [2, 4, 6] and len(t[3][0]) <= record_bytes for t in tensors)
    assert b"".join(tensor[3][0] for tensor in tensors) == whole.tobytes()


@pytest.mark.parametrize("cuts", [[24], [5, 6, 7, 50], [0, 191]])
def test_records_may_be_cut_inside_a_row_or_an_element(cuts, tmp_path):
    parts = np.split(np.frombuffer(W.tobytes(), np.uint8), cuts)
    path = tmp_path / "net.ckpt"
    path.write_bytes(b"".join(ms.record("w", W.shape, "Float32", p.tobytes()) for p in parts))
    assert_same_bits(merged(path, tmp_path), {"w": W})


def test_gathered_tensors_are_not_joined_and_the_advice_works(tmp_path):
    source = two_ranks(tmp_path, {"w": W}, {"w": W})
    message = refusal(source, tmp_path)
    assert all(word in message for word in ("'w'", "integrated_save", "rank_0/net.ckpt"))
    assert_same_bits(merged(source / "rank_0/net.ckpt", tmp_path), {"w": W})
    layout = layout_file(tmp_path, {"tp": 2}, {"match": "w", "shard": ["tp", None]})
    assert_same_bits(merged(source, tmp_path, source_layout=layout), {"w": np.vstack([W, W])})


def test_a_recorded_shape_settles_whether_tensors_are_gathered(tmp_path):
    entries = {"w": ms.entry([2], [0, -1], tensor_shape=[8, 6])}
    assert "integrated_save" in refusal(two_ranks(tmp_path, {"w": W}, {"w": W}, entries), tmp_path)
    source = two_ranks(tmp_path, {"w": W[:4]}, {"w": W[:4]}, entries)
    assert_same_bits(merged(source, tmp_path), {"w": np.vstack([W[:4], W[:4]])})


def test_equal_shards_are_joined_if_any_byte_of_another_tensor_differs(tmp_path):
    zeros, late = np.zeros((2, 3), np.float16), np.zeros((3000, 1), np.float32)
    other = late.copy()
    other[-1] = 1
    entries = dict.fromkeys(["zeros", "late"], ROWS["w"])
    source = two_ranks(
        tmp_path, {"zeros": zeros, "late": late}, {"zeros": zeros, "late": other}, entries
    )
    expected = {"zeros": np.vstack([zeros, zeros]), "late": np.vstack([late, other])}
    assert_same_bits(merged(source, tmp_path), expected)


def test_our_own_checkpoint_of_zeros_reads_back(tmp_path):
    tensors = {"w": np.zeros((4, 2), np.float32)}
    source = save_file(tmp_path / "model.safetensors", tensors)
    ray_reshard.convert(source, tmp_path / "out", to="mindspore", fsdp=2)
    assert_same_bits(merged(tmp_path / "out", tmp_path), tensors)


def test_a_tensor_that_the_strategy_omits_must_be_equal_on_all_ranks(tmp_path):
    source = two_ranks(tmp_path, {"w": W[:4], "v": W[:4]}, {"w": W[4:], "v": W[4:]})
    assert "'v' differs" in refusal(source, tmp_path)
    assert_same_bits(merged(source, tmp_path, exclude=["v"]), {"w": W})


def test_copies_in_two_stages_must_be_equal(tmp_path):
    entries = {f"{stage}-w": ms.entry([1], [-1, -1]) for stage in (0, 1)}
    assert "'w' differs" in refusal(two_ranks(tmp_path, {"w": W}, {"w": -W}, entries), tmp_path)


@pytest.mark.parametrize(
    ("second", "entries", "words"),
    [
        ({"w": W[5:]}, ROWS, ["'w'", "rank_1/net.ckpt", "[3, 6]"]),
        ({"v": W[4:]}, ROWS, ["'w'", "rank_1/net.ckpt", "missing"]),
        ({"w": W[4:]}, {"w": ms.entry([2], [0])}, ["'w'", "dimensions"]),
        ({"w": W[4:]}, {"w": ms.entry([2], [0, 0])}, ["'w'", "distinct"]),
        ({"w": W[4:]}, {"w": ms.entry([2], [0, -1], 2)}, ["'w'", "optimizer shard"]),
        ({"w": W[4:]}, {"w": ms.entry([2], [0, -1], tensor_shape=[9, 6])}, ["'w'", "[9, 6]"]),
        ({"w": W[4:]}, {"w": ms.entry([2], [0, -1], param_split_shape=[4, 4])}, ["embedding"]),
        ({"w": W[4:]}, {"w": ms.entry([4], [0, -1])}, ["rank_2", "rank_3"]),
        ({"w": W[4:]}, {"w": ms.entry([1], [0, -1])}, ["rank_1", "only 1"]),
        ({"w": W[4:]}, {"other": ROWS["w"]}, ["'other'", "'w'"]),
    ],
)
def test_a_strategy_that_disagrees_with_the_files_is_refused(second, entries, words, tmp_path):
    message = refusal(two_ranks(tmp_path, {"w": W[:4]}, second, entries), tmp_path)
    assert all(word in message for word in words), message


@pytest.mark.parametrize("case", CASES)
def test_a_truncated_file_and_a_missing_rank_are_refused_by_name(case, tmp_path):
    source = shutil.copytree(fixture(case)[0], tmp_path / "src", copy_function=shutil.copyfile)
    (path,) = (source / "rank_2").iterdir()
    data = path.read_bytes()
    for lost in (5, 100, len(data)):
        path.write_bytes(data[:-lost])
        message = refusal(source, tmp_path, IncompleteCheckpointError)
        assert f"rank_2/{path.name}" in message
        assert "truncated" in message
    for folder in (source, path.parent):
        folder.chmod(0o755)
    shutil.rmtree(path.parent)
    assert "rank_2" in refusal(source, tmp_path, IncompleteCheckpointError)


def test_ranks_without_a_strategy_or_with_two_are_refused(tmp_path):
    source = ms.save_ranks(tmp_path / "src", [{"w": W[:4]}, {"w": W[4:]}])
    assert "--source-layout" in refusal(source, tmp_path)
    chosen = ms.save_strategy(source / "src_strategy.json", ROWS)
    ms.save_strategy(source / "dst_strategy.json", {"w": ms.entry([2], [-1, 0])})
    assert "different strategies" in refusal(source, tmp_path)
    chosen.write_bytes(b"\xef\xbb\xbf" + chosen.read_bytes() + b"\r\n")
    assert_same_bits(merged(source, tmp_path, source_layout=chosen), {"w": W})


def test_the_newest_save_is_read_only_if_every_rank_has_it(tmp_path, caplog):
    source = ms.save_strategy(tmp_path / "src/strategy.json", ROWS).parent
    ms.save_ranks(source, [{"w": W[4:]}, {"w": W[:4]}], "net-1_9.ckpt")
    ms.save_ranks(source, [{"w": W[:4]}, {"w": W[4:]}], "net-1_10.ckpt")
    assert_same_bits(merged(source, tmp_path), {"w": W})
    assert "net-1_10.ckpt" in caplog.text
    ms.save_ranks(source, [{"w": W[:4]}], "net-2_1.ckpt")
    assert "not of one save" in refusal(source, tmp_path)


def test_twelve_ranks_are_joined_in_the_order_of_their_numbers(tmp_path):
    whole = random_bits((12,))
    source = ms.save_ranks(tmp_path / "src", [{"w": part} for part in np.split(whole, 12)])
    ms.save_strategy(source / "strategy.json", {"w": ms.entry([12], [0])})
    assert_same_bits(merged(source, tmp_path), {"w": whole})


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (bytes.fromhex("d83e5d7f") + bytes(40), "encrypted"),
        (ms.record("w", [2], "Int4", b"ab"), "Int4"),
        (ms.field(1, ms.field(1, b"w") + ms.field(3, b"")), "hash table"),
        (ms.ckpt({"w": W, "v": W}) + ms.ckpt({"w": W}), "twice"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(data, cause, tmp_path):
    (tmp_path / "net.ckpt").write_bytes(data)
    assert cause in refusal(tmp_path / "net.ckpt", tmp_path)


def test_a_folder_of_strategies_serves_as_either_layout(tmp_path):
    reference, expected = fixture("pipeline_2stages")
    source = shutil.copytree(reference, tmp_path / "src", ignore=shutil.ignore_patterns("strategy"))
    both = dict.fromkeys(["source_layout", "layout"], reference / "strategy")
    ray_reshard.convert(source, tmp_path / "out", to="mindspore", **both)
    assert len(ms.load_ranks(tmp_path / "out")) == 8
    assert_same_bits(merged(tmp_path / "out", tmp_path), expected)


def test_one_rank_without_a_strategy_is_not_taken_for_the_model(tmp_path):
    source = ms.save_ranks(tmp_path / "src", [{"w": W}])
    assert "name one rank's file" in refusal(source, tmp_path)
    assert_same_bits(merged(source / "rank_0/net.ckpt", tmp_path), {"w": W})


@pytest.mark.parametrize(("name", "shape"), [("adam_m.a.weight", (8, 6)), ("a.bias", (8,))])
def test_a_gathered_tensor_of_zeros_is_known_by_its_weight(tmp_path, name, shape):
    entries = {"a.weight": ROWS["w"], name: ms.entry([2], [0, -1][: len(shape)])}
    ranks = [{"a.weight": half, name: np.zeros(shape, np.float32)} for half in np.split(W, 2)]
    assert "seems to have gathered" in refusal(two_ranks(tmp_path, *ranks, entries), tmp_path)


def test_a_target_that_lacks_a_weight_of_its_strategy_is_refused(tmp_path):
    ms.save_strategy(tmp_path / "to.json", dict.fromkeys(["w", "adam_m.w", "head"], ROWS["w"]))
    source, options = (
        save_file(tmp_path / "w.safetensors", {"w": W}),
        {"layout": tmp_path / "to.json"},
    )
    assert "lists 'head', which" in refusal(source, tmp_path, **options)
    ray_reshard.convert(source, tmp_path / "out", exclude=["head"], **options)
