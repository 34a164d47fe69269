import json
import logging
import random
import tracemalloc
import warnings

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_reshard import Converter
from tests.support.paddle_files import attr, shard_of, shards_of
from tests.support.shared import shared_path
from tests.support.tensors import assert_same_bits, random_bits

HALVES, WHOLE = attr([2], [0]), attr([1], [-1])
PARTS = [np.array([0, 1]), np.array([2, 3])]


@pytest.fixture(autouse=True)
def _no_rank_in_the_environment(monkeypatch):
    monkeypatch.delenv("PADDLE_TRAINER_ID", raising=False)
    monkeypatch.delenv("RANK", raising=False)


def recorded(kind):
    cases = json.loads(shared_path("fixtures/paddle/converter.json").read_text())[kind]
    assert cases
    return [
        (case, np.arange(np.prod(case["shape"], dtype=int)).reshape(case["shape"]))
        for case in cases
    ]


@pytest.mark.parametrize("kind", ["cases", "paddle_wrong"])
def test_recorded_cases_give_the_right_block(kind):
    for case, whole in recorded(kind):
        pre, cur, rank = case["pre"], case["cur"], case["rank"]
        arrays = shards_of(whole, pre)
        result = Converter({"w": arrays}, {"w": pre}, {"w": cur}, rank=rank).convert()["w"]
        merged = Converter.merge_with_dist_attr(arrays, pre)
        assert_same_bits({"w": merged}, {"w": whole})
        blocks = [result, Converter.merge_and_slice(arrays, pre, cur, rank=rank)]
        if rank in cur["process_group"] and whole.ndim:
            mesh = (whole.shape, cur["dims_mapping"], cur["process_shape"], cur["process_group"])
            pieces = Converter.split(whole, Converter._get_split_indices(*mesh), whole.ndim)
            blocks.append(pieces[Converter._get_sliced_index(rank, *mesh)])
            blocks.append(Converter.slice_with_dist_attr(whole, cur, rank=rank))
        for block in blocks:
            assert list(block.shape) == case["expected_shape"], case
            assert block.ravel().tolist() == case["expected"], case


@pytest.mark.parametrize("kind", ["prefix_cases", "prefix_wrong"])
def test_recorded_names_match_as_intended(kind):
    for case, whole in recorded(kind):
        sources = {name: whole + 100 * n for n, name in enumerate(case["pre_names"])}
        converter = Converter(
            {name: shards_of(array, case["pre"]) for name, array in sources.items()},
            dict.fromkeys(case["pre_names"], case["pre"]),
            dict.fromkeys(case["cur_names"], case["cur"]),
            rank=case["rank"],
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = converter.convert(strict=case["strict"])
        pairs = {cur: pre for cur, pre in case.get("intended", case["matched"]).items() if pre}
        expected = {c: shard_of(sources[p], case["cur"], case["rank"]) for c, p in pairs.items()}
        assert_same_bits(result, expected)
        assert list(result) == list(expected)
        if kind == "prefix_cases":
            assert [str(warning.message) for warning in caught] == case["warnings"]


@st.composite
def attrs(draw, ndim):
    sizes = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    axes = draw(st.permutations([*range(len(sizes)), *[-1] * ndim]))
    return attr(sizes, axes[:ndim], draw(st.permutations(range(int(np.prod(sizes))))))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    shape=st.lists(st.integers(0, 7), max_size=3),
    dtype=st.sampled_from(["u1", "f2", ">f4", "c16", "S3", "M8[s]", "i2,f8", ml_dtypes.bfloat16]),
    data=st.data(),
)
def test_any_arrays_give_the_block_that_numpy_slices(shape, dtype, data):
    whole, pre, cur = random_bits(shape, dtype), *(data.draw(attrs(len(shape))) for _ in range(2))
    rank = data.draw(st.sampled_from(cur["process_group"]))
    in_memory = st.sampled_from(
        [
            lambda a: a,
            lambda a: a.copy(order="F"),
            lambda a: np.flip(np.flip(a).copy()) if a.ndim else a,
            lambda a: np.stack([a, a], -1, dtype=a.dtype)[..., 1],
        ]
    )
    arrays = [data.draw(in_memory)(array) for array in shards_of(whole, pre)]
    result = Converter.merge_and_slice(arrays, pre, cur, rank=rank)
    assert_same_bits({"w": result}, {"w": shard_of(whole, cur, rank)})


def test_source_parts_may_have_any_lengths():
    arrays = [np.arange(1), np.arange(1, 7), np.arange(7, 9)]
    assert Converter.merge_with_dist_attr(arrays, attr([3], [0])).tolist() == list(range(9))


def test_only_the_block_of_the_rank_is_allocated():
    arrays = [np.full((512, 4096), rank, np.float32) for rank in range(8)]
    converter = Converter({"w": arrays}, {"w": attr([8], [0, -1])}, {"w": attr([16], [-1, 0])})
    tracemalloc.start()
    result = converter.convert()["w"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result[:, 0].tolist() == np.repeat(np.arange(8), 512).tolist()
    assert peak < sum(array.nbytes for array in arrays) / 4


def test_the_rank_comes_from_the_keyword_then_from_the_environment(monkeypatch):
    def own(**rank):
        whole = {"w": [np.arange(4)]}
        return Converter(whole, {"w": WHOLE}, {"w": attr([4], [0])}, **rank).convert()["w"].item()

    assert own() == 0
    monkeypatch.setenv("RANK", "1")
    assert own() == 1
    monkeypatch.setenv("PADDLE_TRAINER_ID", "2")
    assert (own(), own(rank=0)) == (2, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        ((None, None, None), ValueError, "tensors_dict"),
        (([1], None, None), TypeError, "tensors_dict"),
        (({"w": PARTS}, {}, None), ValueError, "pre_strategy"),
        (({"w": PARTS}, "w", None), TypeError, "pre_strategy"),
        (({"w": PARTS}, {"w": HALVES}, [1]), TypeError, "cur_strategy"),
    ],
)
def test_the_constructor_raises_what_paddle_does(arguments, error, name):
    with pytest.raises(error, match=f"'{name}'"):
        Converter(*arguments)


def test_an_empty_target_strategy_is_a_warning():
    with pytest.warns(UserWarning, match="'cur_strategy'"):
        Converter({"w": PARTS}, {"w": HALVES}, {})


@pytest.mark.parametrize(
    ("arrays", "cur", "error", "text"),
    [
        (tuple(PARTS), WHOLE, AssertionError, "list"),
        ([[0, 1], [2, 3]], WHOLE, AssertionError, "ndarray"),
        (PARTS[:1], WHOLE, IndexError, "too few"),
        (PARTS, attr([2], [0], [4, 5]), ValueError, "'w'.*Rank 0"),
        (PARTS, attr([2], [0, -1]), ValueError, "'w'.*dims_mapping"),
        ([PARTS[0], PARTS[1] / 2], WHOLE, ValueError, "'w'.*float64"),
        ([part.astype(object) for part in PARTS], WHOLE, TypeError, "objects"),
    ],
)
def test_arrays_that_do_not_fit_raise(arrays, cur, error, text):
    with pytest.raises(error, match=text):
        Converter({"w": arrays}, {"w": HALVES}, {"w": cur}).convert()


def test_unmatched_names_give_three_warnings_in_order():
    pre, cur = (
        dict.fromkeys(["w", "old", "lost"], HALVES),
        dict.fromkeys(["new", "lost", "w"], WHOLE),
    )
    with pytest.warns(UserWarning, match="tensors") as caught:
        assert list(Converter({"w": PARTS}, pre, cur).convert()) == ["w"]
    for warning, name in zip(caught, ["'new'", "'old'", "'lost'"], strict=True):
        assert name in str(warning.message)


def test_a_prefix_match_is_logged_and_needs_data(caplog):
    caplog.set_level(logging.INFO, "ray_reshard")
    converter = Converter(
        {"w_0": PARTS}, {"w_0": HALVES, "b_0": HALVES}, {"w_1": WHOLE, "b_1": WHOLE}
    )
    result, *names = converter.convert_with_prefix_match({}, ["w_1"], ["b_0", "w_0"])
    assert (result["w_1"].tolist(), names) == ([0, 1, 2, 3], [["w_1"], ["w_0"]])
    assert "[w_1] is matched with tensor [w_0]" in caplog.text
    with pytest.raises(KeyError, match="b_0"):
        converter.convert(strict=False)


def test_merge_joins_blocks_that_arrive_in_any_order_and_ignores_replicas():
    whole, rng = np.arange(64).reshape(8, 8), random.Random(0)
    boxes = [[[row, row + 2], [col, col + 2]] for row in range(0, 8, 2) for col in range(0, 8, 2)]
    for _ in range(50):
        held = []
        for box in rng.sample(boxes * 2, 32):
            Converter.merge(held, whole[slice(*box[0]), slice(*box[1])], box, [8, 8])
        assert [(array.tolist(), box) for array, box in held] == [(whole.tolist(), [[0, 8]] * 2)]
