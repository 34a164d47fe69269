"""Each transform against numpy, alone, under a layout, and undone by the same file."""

import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_reshard.core.errors import LayoutError, ReshardError
from tests.support.models import Bench, arrays
from tests.support.tensors import assert_same_bits, load_ranks

ROWS = [{"match": "*", "shard": ["tp", None]}]
QKV = {"op": "fuse", "from": ["*.q.weight", "*.k.weight", "*.v.weight"], "to": "*.qkv.weight"}
T = arrays({"a.q.weight": (8, 6), "a.k.weight": (4, 6), "a.v.weight": (4, 6)})
Q, K, V = T.values()
E = arrays({f"e.{n}.w": (2, 6) for n in range(12)})
GROUPED = np.concatenate([Q[:4], K[:2], V[:2], Q[4:], K[2:], V[2:]])
INVERTIBLE = {
    "rename": (
        {"a.q.weight": Q, "b.12.c": K},
        {"op": "rename", "from": "{x}.{n}.*", "to": "*.{x}_{n}"},
        {"a.q.weight": Q, "c.b_12": K},
    ),
    "fuse": (T, QKV | {"sections": [2, 1, 1]}, {"a.qkv.weight": np.concatenate([Q, K, V])}),
    "grouped": (T, QKV | {"sections": [2, 1, 1], "groups": 2}, {"a.qkv.weight": GROUPED}),
    "split": (
        {"w": Q},
        {"op": "split", "from": "w", "to": ["a", "b"], "axis": -1, "sections": [1, 2]},
        {"a": Q[:, :2], "b": Q[:, 2:]},
    ),
    "stack": (
        E,
        {"op": "stack", "from": "e.{n}.w", "to": "e.w", "axis": 1},
        {"e.w": np.stack(list(E.values()), 1)},
    ),
    "unstack": (
        {"w": Q.reshape(2, 4, 6)},
        {"op": "unstack", "from": "w", "to": "w.{n}"},
        {"w.0": Q[:4], "w.1": Q[4:]},
    ),
    "transpose": (
        {"w": Q.reshape(2, 4, 6)},
        {"op": "transpose", "match": "w", "axes": [2, 0, 1]},
        {"w": Q.reshape(2, 4, 6).transpose(2, 0, 1)},
    ),
    "reshape": (
        {"w": Q},
        {"op": "reshape", "match": "w", "from": [8, 6], "to": [-1, 8]},
        {"w": Q.reshape(6, 8)},
    ),
    "pad": (
        {"w": Q},
        {"op": "pad", "match": "w", "from": 8, "to": 12},
        {"w": np.pad(Q, [(0, 4), (0, 0)])},
    ),
    "untie": ({"e": Q}, {"op": "untie", "original": "e", "copy": "h"}, {"e": Q, "h": Q}),
    "tie": ({"e": Q, "h": Q}, {"op": "tie", "original": "e", "copy": "h"}, {"e": Q}),
}


@pytest.mark.parametrize(("before", "step", "after"), INVERTIBLE.values(), ids=INVERTIBLE)
def test_one_file_serves_both_directions(bench, before, step, after):
    source = bench.source(before)
    assert_same_bits(bench.whole(source, transforms=[step]), after)
    shard = ["tp"] + [None] * (next(iter(after.values())).ndim - 1)
    layout = bench.file(mesh={"tp": 2}, rules=[{"match": "*", "shard": shard}], transforms=[step])
    bare = bench.bare(bench.ranks(source, layout=layout))
    assert_same_bits(bench.whole(bare, source_layout=layout), before)


def test_drop_and_trim(bench):
    steps = [{"op": "drop", "match": "*.k.*"}, {"op": "trim", "match": "*", "to": 5, "axis": 1}]
    expected = {"a.q.weight": Q[:, :5], "a.v.weight": V[:, :5]}
    assert_same_bits(bench.whole(bench.source(T), transforms=steps), expected)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    units=st.lists(st.integers(1, 3), min_size=2, max_size=4),
    groups=st.sampled_from([1, 6]),
    axis=st.integers(0, 1),
    degrees=st.tuples(*[st.sampled_from([1, 2, 3, 6])] * 2),
)
def test_a_fused_tensor_is_recut_and_split_without_being_told(
    tmp_path_factory, units, groups, axis, degrees
):
    bench = Bench(tmp_path_factory.mktemp("fused"))
    parts = arrays({f"b{n}": (6 * u, 5) if axis == 0 else (5, 6 * u) for n, u in enumerate(units)})
    steps = [{"op": "fuse", "from": list(parts), "to": "f", "axis": axis, "groups": groups}]
    folder = bench.source(parts)
    for tp in degrees:
        rules = [{"match": "f", "shard": [None, "tp"] if axis else ["tp", None]}]
        folder = bench.convert(
            folder, layout={"mesh": {"tp": tp}, "rules": rules}, transforms=steps
        )
        steps, runs = [], max(groups, tp)
        shares = [np.split(part, runs, axis) for part in parts.values()]
        in_order = np.concatenate([share[run] for run in range(runs) for share in shares], axis)
        for rank, expected in zip(load_ranks(folder), np.split(in_order, tp, axis), strict=True):
            assert_same_bits(rank, {"f": expected})
    assert_same_bits(bench.whole(folder, fuse=False), parts)


def test_branches_are_fused_only_if_enough_of_them_agree(bench, caplog):
    two = {"a.q.weight": Q, "a.v.weight": V}
    assert_same_bits(bench.whole(bench.source(two), transforms=[QKV]), two)
    fused = bench.convert(bench.source(two), to="ranks", transforms=[QKV | {"min_branches": 2}])
    assert_same_bits(load_ranks(fused)[0], {"a.qkv.weight": np.concatenate([Q, V])})
    assert_same_bits(bench.whole(fused, fuse=False), two)
    narrow = T | {"a.k.weight": K[:, :3].copy()}
    assert_same_bits(bench.whole(bench.source(narrow), transforms=[QKV]), narrow)
    assert "Did not fuse 'a.q.weight'" in caplog.text


@pytest.mark.parametrize(
    ("axis", "weight", "leaf", "follower", "follower_axis"),
    [
        (0, (4, 6), "bias", (4,), 0),
        (1, (6, 4), "bias", (4,), 0),
        (0, (4, 6), "weight_scale", (4, 1), 0),
        (2, (2, 6, 4), "weight_scale", (1, 4), 1),
        (0, (256, 130), "weight_scale_inv", (2, 2), 0),
    ],
)
def test_followers_come_along(bench, axis, weight, leaf, follower, follower_axis):
    weights = arrays({f"a.{branch}.weight": weight for branch in "qkv"})
    followers = arrays({f"a.{branch}.{leaf}": follower for branch in "qkv"}, seed=9)
    source = bench.source(weights | followers)
    fused = bench.convert(source, to="ranks", transforms=[QKV | {"axis": axis}])
    expected = {
        "a.qkv.weight": np.concatenate(list(weights.values()), axis),
        f"a.qkv.{leaf}": np.concatenate(list(followers.values()), follower_axis),
    }
    assert_same_bits(load_ranks(fused)[0], expected)
    assert_same_bits(bench.whole(fused, fuse=False), weights | followers)


@pytest.mark.parametrize(
    "followers",
    [
        {f"a.{branch}.weight_scale": () for branch in "qkv"},
        {f"a.{branch}.weight_scale": (1,) for branch in "qkv"},
        {f"a.{branch}.weight_scale_inv": (1, 1) for branch in "qkv"},
        {"a.q.bias": (8,), "a.v.bias": (4,)},
    ],
)
def test_a_follower_that_cannot_come_along_is_refused(bench, followers):
    with pytest.raises(LayoutError, match=r"a\.[qk]\.(weight_scale|bias)"):
        bench.convert(bench.source(T | arrays(followers)), transforms=[QKV])


@pytest.mark.parametrize("shape", [[-1, 2, 6], [4, 2, 6]], ids=["inferred", "of a branch"])
def test_the_fused_axis_is_carried_through_reshape_and_transpose(bench, shape):
    steps = [
        QKV,
        {"op": "reshape", "match": "*", "to": shape},
        {"op": "transpose", "match": "*", "axes": [2, 0, 1]},
    ]
    layout = {"mesh": {"tp": 2}, "rules": [{"match": "*", "shard": [None, "tp", None]}]}
    folder = bench.convert(bench.source(T), layout=layout | {"transforms": steps})
    branches = {name: array.reshape(-1, 2, 6).transpose(2, 0, 1) for name, array in T.items()}
    for rank, tensors in enumerate(load_ranks(folder)):
        halves = [np.split(branch, 2, 1)[rank] for branch in branches.values()]
        assert_same_bits(tensors, {"a.qkv.weight": np.concatenate(halves, 1)})
    assert_same_bits(bench.whole(folder, fuse=False), branches)


def test_sections_outlive_stacking_and_renaming(bench):
    tensors = arrays({f"l.{n}.{branch}.weight": (4, 6) for n in range(2) for branch in "qkv"})
    steps = [
        QKV,
        {"op": "stack", "from": "l.{n}.*", "to": "l.*"},
        {"op": "rename", "from": "l.*", "to": "layers.*"},
    ]
    folder = bench.convert(bench.source(tensors), to="ranks", transforms=steps)
    expected = {
        f"layers.{b}.weight": np.stack([tensors[f"l.{n}.{b}.weight"] for n in range(2)])
        for b in "qkv"
    }
    assert_same_bits(bench.whole(folder, fuse=False), expected)


def test_a_block_scale_is_transposed_with_its_weight(bench):
    tensors = arrays({"a.weight": (256, 384)}, ml_dtypes.float8_e4m3fn)
    tensors |= arrays({"a.weight_scale_inv": (2, 3)})
    result = bench.whole(
        bench.source(tensors), transforms=[{"op": "transpose", "match": "*.weight"}]
    )
    assert_same_bits(result, {name: array.T for name, array in tensors.items()})


def test_untying_the_head_is_stated_in_the_config(bench):
    source = bench.source({"e": Q}, {"tie_word_embeddings": True})
    step = {"op": "untie", "original": "e", "copy": "lm_head.weight"}
    target = bench.convert(source, transforms=[step])
    assert json.loads((target / "config.json").read_text()) == {"tie_word_embeddings": False}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"op": "fuze"}, r"'fuze'.*transforms\[0\]\.op"),
        ({"op": "drop", "mach": "x"}, "unknown field `mach`"),
        ({"op": "rename", "from": "a.*", "to": "{x}"}, "has a capture that"),
        ({"op": "rename", "from": "a.*", "to": "b"}, "would both be called 'b'"),
        (QKV | {"sections": [1, 1, 1]}, r"lengths \[8, 4, 4\]"),
        (QKV | {"groups": 3}, "3 equal groups"),
        (QKV | {"axis": 2}, "no axis 2"),
        ({"op": "split", "from": "a.q.weight", "to": ["x", "y"]}, "sections are not known"),
        (
            {"op": "split", "from": "a.q.weight", "to": ["x", "y"], "sections": [1, 2]},
            "no sections",
        ),
        ({"op": "stack", "from": "a.*", "to": "b"}, "needs the number"),
        ({"op": "transpose", "match": "*", "axes": [0, 0]}, "every axis once"),
        ({"op": "transpose", "match": "*", "axes": [0, 2, 1]}, "does not have 3 axes"),
        ({"op": "reshape", "match": "*", "to": [5, -1]}, "cannot be reshaped"),
        ({"op": "pad", "match": "*", "to": 6}, "cannot be padded from 8 to 6"),
        ({"op": "trim", "match": "*", "to": 6}, "cannot be trimmed from 4 to 6"),
        ({"op": "tie", "copy": "a.k.weight", "original": "a.v.weight"}, "they differ"),
        ({"op": "tie", "copy": "a.k.weight", "original": "a.q.weight"}, "they differ"),
        ({"op": "cast", "match": "*", "dtype": "int8"}, "Cannot cast to 'int8'"),
    ],
)
def test_a_mistake_is_named(bench, step, message):
    with pytest.raises(ReshardError, match=message):
        bench.convert(bench.source(T), transforms=[step])


def test_a_gap_in_the_numbers_is_not_stacked_over(bench):
    source = bench.source({name: array for name, array in E.items() if name != "e.3.w"})
    with pytest.raises(LayoutError, match="without a gap"):
        bench.convert(source, transforms=[{"op": "stack", "from": "e.{n}.w", "to": "e.w"}])


def test_a_source_layout_must_say_enough_to_be_undone(bench):
    layout = bench.file(
        mesh={"tp": 1}, rules=ROWS, transforms=[{"op": "pad", "match": "*", "to": 8}]
    )
    with pytest.raises(LayoutError, match="Give both 'from' and 'to'"):
        bench.convert(bench.bare([T]), source_layout=layout)


def test_a_transform_that_matches_nothing_is_a_warning(bench, caplog):
    bench.convert(bench.source(T), transforms=[{"op": "drop", "match": "typo"}])
    assert "typo" in caplog.text


def test_a_whole_bias_beside_a_cut_weight_in_bare_files(bench):
    tensors = T | arrays({"a.q.bias": (8,), "a.k.bias": (4,), "a.v.bias": (4,)})
    rules = [{"match": "*.weight", "shard": ["tp", None]}, {"match": "*"}]
    layout = bench.file(mesh={"tp": 2}, rules=rules, transforms=[QKV | {"sections": [2, 1, 1]}])
    bare = bench.bare(bench.ranks(bench.source(tensors), layout=layout))
    assert_same_bits(bench.whole(bare, source_layout=layout), tensors)


def test_given_sections_win_over_recorded_ones(bench):
    steps = [QKV, {"op": "split", "from": "a.qkv.weight", "to": ["q", "kv"], "sections": [1, 1]}]
    expected = {"q": Q, "kv": np.concatenate([K, V])}
    assert_same_bits(bench.whole(bench.source(T), transforms=steps), expected)


def test_branches_that_a_rename_gave_one_name_are_not_split_over_each_other(bench):
    steps = [QKV, {"op": "rename", "from": "a.*", "to": "w"}, {"op": "split", "from": "w"}]
    with pytest.raises(LayoutError, match="cannot be told apart"):
        bench.convert(bench.source(T), transforms=steps)
