"""Each key of a layout file, for the target and for bare files of ranks, against numpy."""

import numpy as np
import pytest

from ray_reshard.core.errors import LayoutError, ReshardError
from tests.support.models import arrays
from tests.support.tensors import assert_same_bits, save_file

(W,) = arrays({"w": (12, 4)}).values()


def rows(*per_rank):
    return [W[list(numbers)] for numbers in per_rank]


CASES = {
    "replicated": ({"tp": 2}, {}, [W, W]),
    "last axis fastest": ({"a": 2, "b": 2}, {"shard": ["a", None]}, [W[:6], W[:6], W[6:], W[6:]]),
    "two dimensions": (
        {"a": 2, "b": 2},
        {"shard": ["b", "a"]},
        [W[:6, :2], W[6:, :2], W[:6, 2:], W[6:, 2:]],
    ),
    "first axis major": (
        {"a": 2, "b": 2},
        {"shard": [["b", "a"], None]},
        [W[:3], W[6:9], W[3:6], W[9:]],
    ),
    "only": ({"pp": 3}, {"only": {"pp": [0, -1]}}, [W, None, W]),
    "chunk": (
        {"tp": 5},
        {"shard": ["tp", None], "uneven": "chunk"},
        [W[:3], W[3:6], W[6:9], W[9:], W[:0]],
    ),
    "balanced": ({"tp": 5}, {"shard": ["tp", None], "uneven": "balanced"}, np.array_split(W, 5)),
    "sections": (
        {"tp": 2},
        {"shard": ["tp", None], "sections": [4, 1, 1]},
        rows([0, 1, 2, 3, 8, 10], [4, 5, 6, 7, 9, 11]),
    ),
    "heads": ({"tp": 2}, {"shard": ["tp", None], "heads": 3, "uneven": "chunk"}, [W[:8], W[8:]]),
    "repeat": (
        {"tp": 2},
        {"shard": ["tp", None], "heads": [4, 1, 1], "repeat": [False, True, True]},
        rows([0, 1, 2, 3, 8, 9, 10, 11], range(4, 12)),
    ),
    "storage": (
        {"fsdp": 2, "tp": 2},
        {"shard": ["tp", None], "storage": "fsdp"},
        [W[:3], W[6:9], W[3:6], W[9:]],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_rule_in_both_directions(bench, case):
    mesh, rule, shards = CASES[case]
    layout = bench.file(mesh=mesh, rules=[{"match": "w", **rule}])
    expected = [{} if shard is None else {"w": shard} for shard in shards]
    for rank, tensors in zip(
        bench.ranks(bench.source({"w": W}), layout=layout), expected, strict=True
    ):
        assert_same_bits(rank, tensors)
    assert_same_bits(bench.whole(bench.bare(expected), source_layout=layout), {"w": W})


def test_padding_is_known_to_the_manifest_and_not_to_bare_files(bench):
    layout = bench.file(mesh={"tp": 2}, rules=[{"match": "w", "shard": ["tp", None], "pad_to": 8}])
    padded, folder = (
        np.pad(W, [(0, 4), (0, 0)]),
        bench.convert(bench.source({"w": W}), layout=layout),
    )
    assert_same_bits(bench.whole(folder), {"w": W})
    assert_same_bits(bench.whole(folder, source_layout=layout), {"w": padded})


def test_the_first_rule_wins_and_an_idle_one_is_a_warning(bench, caplog):
    rules = [{"match": "a.*.w", "shard": ["tp", None]}, {"match": "typo"}, {"match": "*"}]
    source = bench.source({"a.b.c.w": W, "a.b.w2": W})
    _, second = bench.ranks(source, layout={"mesh": {"tp": 2}, "rules": rules})
    assert_same_bits(second, {"a.b.c.w": W[6:], "a.b.w2": W})
    assert caplog.messages == ["Rule 'typo' of the layout matches no tensor."]


def test_spread_with_a_count_and_extra_layers(bench):
    spread = [{"match": "h.{n}.*", "over": "pp", "count": 3, "extra": 1, "local": True}]
    layout = bench.file(mesh={"pp": 2}, rules=[{"match": "*"}], spread=spread)
    tensors = {f"h.{n}.w": W[n] for n in range(4)}
    stages = bench.ranks(bench.source(tensors), layout=layout)
    assert_same_bits(stages[1], {"h.0.w": W[2], "h.1.w": W[3]})
    assert_same_bits(bench.whole(bench.bare(stages), source_layout=layout), tensors)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, bench, encoding):
    text = "mesh:\r\n  tp: 2\r\nrules:\r\n  - match: w\r\n    shard: [tp, ~]"
    (tmp_path / "LAYOUT.YML").write_bytes(text.encode(encoding))
    _, second = bench.ranks(bench.source({"w": W}), layout=tmp_path / "LAYOUT.YML")
    assert_same_bits(second, {"w": W[6:]})


def by_rows(bench, ranks, **keys):
    return bench.file(mesh={"tp": ranks}, rules=[{"match": "*", "shard": ["tp", None]}], **keys)


@pytest.mark.parametrize("name", ["rank_{}", "llama2_step900_tp{}", "consolidated.{:02}"])
def test_twelve_files_are_joined_in_number_order(tmp_path, bench, name):
    for rank in range(12):
        save_file(tmp_path / "in" / f"{name.format(rank)}.safetensors", {"w": W[rank : rank + 1]})
    assert_same_bits(bench.whole(tmp_path / "in", source_layout=by_rows(bench, 12)), {"w": W})


def test_two_rows_over_four_ranks(bench):
    layout = by_rows(bench, 4, uneven="chunk")
    folder = bench.convert(bench.source({"w": W[:2]}), layout=layout)
    ranks = bench.ranks(folder, layout=layout)
    assert [rank["w"].shape for rank in ranks] == [(1, 4), (1, 4), (0, 4), (0, 4)]
    assert_same_bits(bench.whole(bench.bare(ranks), source_layout=layout), {"w": W[:2]})


def test_equal_shards_are_no_replicas(bench):
    source = bench.bare([{"w": np.zeros((3, 4))}] * 2)
    assert_same_bits(bench.whole(source, source_layout=by_rows(bench, 2)), {"w": np.zeros((6, 4))})


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([{"w": W}], "no file for rank 1"),
        ([{"w": W}] * 3, "also holds 'rank_2.safetensors'"),
        ([{"w": W}, {"v": W}], "'w' is missing from .*rank_1"),
        ([{"w": W}, {"w": W[:, :3]}], r"'w' is float32 \[12, 3\] in .*rank_1"),
        ([{"w": W}, {"w": W.view(np.int32)}], "'w' is int32 .*rank_1"),
        ([{"w": W[:4]}, {"w": W[4:]}], r"'w' is float32 \[4, 4\] in .*rank_0"),
    ],
)
def test_bare_files_that_contradict_the_layout(bench, ranks, message):
    with pytest.raises(ReshardError, match=message):
        bench.convert(bench.bare(ranks), source_layout=by_rows(bench, 2))


def test_bare_files_are_never_guessed_at(bench):
    with pytest.raises(ReshardError, match="--source-layout"):
        bench.convert(bench.bare([{"w": W}] * 2))


@pytest.mark.parametrize(
    "rules",
    [
        [{"match": "*.q_prj.weight", "shard": ["tp", None]}, {"match": "*"}],
        [{"match": "q_proj.weight", "shard": ["tp", None]}, {"match": "*"}],
        [{"match": "*"}, {"match": "*.q_proj.weight", "shard": ["tp", None]}],
    ],
)
def test_a_cut_that_misses_its_tensor_is_refused(bench, rules):
    source = bench.source({"h.0.q_proj.weight": W, "h.0.gate.weight": W})
    with pytest.raises(LayoutError, match=r"'h\.0\.q_proj\.weight' falls to"):
        bench.convert(source, layout={"mesh": {"tp": 2}, "rules": rules})
    other_model = [{"match": "*.gate_proj.weight", "shard": ["tp", None]}, {"match": "*"}]
    bench.convert(source, layout={"mesh": {"tp": 2}, "rules": other_model})
