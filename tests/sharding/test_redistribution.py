import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import Placement, Section
from ray_reshard.core.shard import Shard
from ray_reshard.core.sources import MemorySource
from ray_reshard.core.tensor import Tensor
from ray_reshard.sharding.collectives import redistribute, total_bytes
from ray_reshard.sharding.join import join
from ray_reshard.sharding.tiling import Distribution
from tests.support.cluster import block, simulate
from tests.support.shared import shared_path


def numbered(shape):
    return np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)


def placed(matrix, *shard, ranks=None, **options):
    """Mesh axes are named a, b, c and d, so "ba" cuts a dimension by two of them."""
    mesh = Mesh(tuple("abcd"[: len(matrix)]), tuple(matrix), ranks)
    return Placement(mesh, tuple(map(tuple, shard)), **options)


def cut_of(placement, shape):
    return Distribution.of_selections(shape, placement.selections(shape))


def between(shape, source, target):
    return redistribute(cut_of(source, shape), cut_of(target, shape), 4)


def kinds(steps):
    return [step.kind for step in steps]


def mindspore_cut(case, side):
    matrix, tensor_map = case[f"{side}_dev_matrix"], case[f"{side}_tensor_map"]
    shard = ["" if entry < 0 else "abcd"[len(matrix) - 1 - entry] for entry in tensor_map]
    return cut_of(placed(matrix, *shard), tuple(case["shape"]))


def elements_mindspore_receives(case):
    size, received = math.prod(stop - start for start, stop in case["from_box"]), 0
    for name, numbers in case["operators"]:
        if name == "AllConcat":
            received += size * (len(numbers) - 2)
            size *= len(numbers) - 1
        elif name == "StridedSlice":
            begins, ends, _ = np.split(np.array(numbers), 3)
            size = (ends - begins).prod()
    return received


def test_every_mindspore_case_ends_in_its_box_and_moves_no_more():
    cases = json.loads(shared_path("fixtures/mindspore/redistribution.json").read_text())["cases"]
    assert len(cases) == 62
    for case in cases:
        source, target = mindspore_cut(case, "from"), mindspore_cut(case, "to")
        whole, found = numbered(case["shape"]), redistribute(source, target, 4)
        start = dict(source.boxes())[case["rank"]]
        assert list(map(list, zip(start.start, start.stop, strict=True))) == case["from_box"]
        for steps in (found.steps, found.without_all_to_all, found.fallback):
            np.testing.assert_array_equal(
                simulate(steps, source, target, whole)[case["rank"]],
                whole[tuple(slice(*ends) for ends in case["to_box"])],
            )
        for steps in (found.steps, found.without_all_to_all):
            received = sum(step.bytes_per_rank for step in steps)
            assert received <= 4 * elements_mindspore_receives(case), case


def test_swapping_two_axes_breaks_the_cycle_with_one_gather():
    found = between((8, 6), placed([2, 3], "a", "b"), placed([2, 3], "a", "b"))
    assert found.steps == ()
    found = between((6, 12), placed([2, 3], "a", "b"), placed([2, 3], "b", "a"))
    assert [(s.kind, s.slice_shape, s.groups, s.bytes_per_rank) for s in found.steps] == [
        ("all_gather", (3, 4), ((0, 3), (1, 4), (2, 5)), 48),
        ("all_to_all", (6, 4), ((0, 1, 2), (3, 4, 5)), 64),
        ("split", (2, 12), ((0, 3), (1, 4), (2, 5)), 0),
    ]
    assert kinds(found.without_all_to_all) == ["all_gather", "all_gather", "split", "split"]


def test_rows_to_columns_is_one_all_to_all():
    found = between((8, 8), placed([4], "a", ""), placed([4], "", "a"))
    (step,) = found.steps
    assert (step.kind, step.split_dimension, step.join_dimension) == ("all_to_all", 1, 0)
    assert (step.bytes_per_rank, step.total_bytes) == (48, 192)
    assert total_bytes(found.fallback) == 4 * 192


def test_two_meshes_are_refined_so_that_one_axis_moves():
    found = between((16, 16), placed([2, 4], "a", "b"), placed([4, 2], "a", "b"))
    assert found.obstacle is None
    assert total_bytes(found.steps) < total_bytes(found.fallback) / 3
    assert {len(s.groups[0]) for s in found.steps if s.kind != "reshape"} == {2}


def test_a_major_axis_is_gathered_alone_through_a_reshape():
    found = between((8,), placed([2, 2, 2], "ac"), placed([2, 2, 2], "bc"))
    assert kinds(found.steps) == ["reshape", "all_gather", "split", "reshape"]


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (placed([2], "a"), placed([4], "a"), ["send", "split"]),
        (placed([4], "a"), placed([2], "a"), ["all_gather", "send"]),
        (placed([2], "a"), placed([2, 2], "b", only=(("a", (1,)),)), ["send"]),
    ],
)
def test_other_ranks_are_reached_by_a_send(source, target, expected):
    found = between((12,), source, target)
    assert (kinds(found.steps), found.obstacle) == (expected, None)


@pytest.mark.parametrize(
    ("source", "target", "obstacle"),
    [
        (placed([3], "a", ""), placed([4], "a", ""), "3 and 4 ranks have no common refinement"),
        (placed([2, 3], "a", "b"), placed([3, 2], "a", "b"), "2x3 and 3x2 ranks have no common"),
        (placed([5], "a", "", uneven="balanced"), placed([2], "a", ""), "source has parts of un"),
        (placed([2], "a", ""), placed([2], "a", "", sections=(Section(),) * 2), "target has ranks"),
    ],
)
def test_an_obstacle_is_named_and_the_fallback_is_used(source, target, obstacle):
    found = between((12, 12), source, target)
    assert obstacle in found.obstacle
    assert found.steps == found.without_all_to_all == found.fallback != ()


@st.composite
def placements(draw, ndim, *, regular):
    matrix = draw(
        st.lists(st.sampled_from([1, 2, 2, 3, 4, 6]), max_size=4).filter(
            lambda sizes: math.prod(sizes) <= 24
        )
    )
    shard, only = [""] * ndim, []
    for name, size in draw(st.permutations(list(zip("abcd", matrix, strict=False)))):
        use = draw(st.integers(-2, ndim - 1))
        if use >= 0:
            shard[use] += name
        elif use == -2 and draw(st.booleans()):
            only.append((name, (draw(st.integers(0, size - 1)),)))
    count = math.prod(matrix)
    ranks = draw(st.none() | st.none() | st.permutations(range(count)).map(tuple))
    options = {"only": tuple(only), "ranks": ranks}
    if not regular:
        options["uneven"] = draw(st.sampled_from(["chunk", "balanced"]))
        options["sections"] = draw(st.sampled_from([(), (Section(2), Section(1))]))
    return placed(matrix, *shard, **options)


@st.composite
def changes(draw):
    ndim, regular = draw(st.integers(0, 3)), draw(st.sampled_from([True, True, False]))
    pair = [draw(placements(ndim, regular=regular)) for _ in range(2)]
    shape = tuple(
        math.lcm(*(p.mesh.parts(p.shard[d]) for p in pair)) * draw(st.integers(1, 2))
        if regular
        else 3 * draw(st.integers(1, 4))
        for d in range(ndim)
    )
    return shape, *pair


def planned(whole, source, target):
    """The target's shards as a conversion makes them, from the source's local arrays."""
    from ray_reshard.runtime.arrays import read_arrays

    sources, local = [], {}
    for rank, selection in source.selections(whole.shape):
        array = np.empty(selection.shape, whole.dtype)
        for region in selection.regions:
            stop = np.add(region.local_start, region.box.shape)
            array[tuple(map(slice, region.local_start, stop))] = block(whole, region.box)
        local[rank] = Tensor.stored(len(sources), 0, array.shape, BY_NAME["int32"])
        sources.append(MemorySource(f"rank {rank}", array.tobytes()))
    tensor = join("w", source, local, str, shape=whole.shape)
    selections = dict(target.selections(whole.shape))
    arrays = read_arrays([Shard("w", tensor, s) for s in selections.values()], sources)
    return {rank: array for rank, array in zip(selections, arrays, strict=True) if array.size}


@settings(max_examples=400, derandomize=True, deadline=None)
@given(changes())
def test_the_simulator_and_the_planner_reach_the_same_shards(change):
    shape, *pair = change
    whole, (source, target) = numbered(shape), (cut_of(placement, shape) for placement in pair)
    expected, found = planned(whole, *pair), redistribute(source, target, 4)
    for steps in (found.steps, found.without_all_to_all, found.fallback):
        if not steps and source.equals(target):
            continue  # Nothing moves, and a rank with sections has no single array to compare.
        actual = simulate(steps, source, target, whole)
        assert actual.keys() == expected.keys()
        for rank, array in expected.items():
            np.testing.assert_array_equal(actual[rank], array, strict=True)
    assert "all_to_all" not in kinds(found.without_all_to_all + found.fallback)
    costs = [total_bytes(s) for s in (found.steps, found.without_all_to_all, found.fallback)]
    assert costs == sorted(costs)
