import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_reshard.core.errors import LayoutError
from tests.support.models import Bench
from tests.support.tensors import assert_same_bits, random_bits

FP8 = ml_dtypes.float8_e4m3fn


def step(head_size, to, match="q.weight"):
    return {"op": "rotary", "match": match, "head_size": head_size, "to": to}


def as_halves(array, head_size):
    within = [*range(0, head_size, 2), *range(1, head_size, 2)]
    return array[[head + row for head in range(0, len(array), head_size) for row in within]]


@settings(max_examples=25)
@given(
    heads=st.integers(1, 4),
    half=st.integers(1, 5),
    ranks=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    axis=st.integers(0, 1),
    forwards=st.booleans(),
)
def test_shards_may_be_cut_anywhere(tmp_path_factory, heads, half, ranks, axis, forwards):
    bench, size = Bench(tmp_path_factory.mktemp("rotary")), 2 * half
    pairs = random_bits((heads * size, 5))
    before, after = (pairs, as_halves(pairs, size))[:: 1 if forwards else -1]
    rule = {"match": "*", "shard": ["x", None] if axis == 0 else [None, "x"]}
    layout = {"mesh": {"x": ranks[0]}, "uneven": "balanced", "rules": [rule]}
    source = bench.convert(bench.source({"q.weight": before}), layout=layout)
    steps = [step(size, "halves" if forwards else "pairs")]
    shards = bench.ranks(source, transforms=steps, fsdp=ranks[1])
    assert np.concatenate([shard["q.weight"] for shard in shards]).tobytes() == after.tobytes()


def test_a_source_layout_undoes_it(bench):
    pairs = random_bits((8, 3))
    layout = bench.file(mesh={"x": 1}, rules=[{"match": "*"}], transforms=[step(4, "halves")])
    source = bench.bare([{"q.weight": as_halves(pairs, 4)}])
    assert_same_bits(bench.whole(source, source_layout=layout), {"q.weight": pairs})


@pytest.mark.parametrize("match", ["q.weight", "q.*"])
def test_bias_scales_and_moments_move_with_their_rows_once(bench, match):
    tensors = {
        "q.weight": random_bits((12, 3), FP8),
        "q.bias": random_bits((12,)),
        "q.weight_scale": random_bits((12, 1), seed=1),
        "optimizer.state.q.weight.exp_avg": random_bits((12, 3), seed=2),
    }
    others = {"v.weight": random_bits((12, 3)), "optimizer.state.q.weight.step": np.ones((), "f4")}
    result = bench.whole(bench.source(tensors | others), transforms=[step(6, "halves", match)])
    assert_same_bits(result, {name: as_halves(t, 6) for name, t in tensors.items()} | others)


def test_block_scales_stay_only_if_blocks_are_whole_heads(bench):
    scales = {"q.weight_scale_inv": random_bits((3, 1))}
    weight = random_bits((384, 4), FP8)
    source = bench.source({"q.weight": weight} | scales)
    result = bench.whole(source, transforms=[step(64, "halves")])
    assert_same_bits(result, {"q.weight": as_halves(weight, 64)} | scales)
    with pytest.raises(LayoutError, match=r"out of the blocks.*--dequantize"):
        bench.convert(source, transforms=[step(96, "halves")])


@pytest.mark.parametrize(
    ("shape", "head_size"), [((10, 2), 4), ((9, 2), 3), ((), 2), ((4, 4, 4), 4)]
)
def test_rows_that_are_not_heads_are_refused(bench, shape, head_size):
    source = bench.source({"q.weight": random_bits(shape)})
    with pytest.raises(LayoutError, match=r"'q.weight'.*whole heads"):
        bench.convert(source, transforms=[step(head_size, "pairs")])


def test_fused_values_are_not_rotated(bench):
    source = bench.source({name: random_bits((4, 2)) for name in ("q.weight", "v.weight")})
    fuse = {"op": "fuse", "from": ["q.weight", "v.weight"], "to": "qv.weight"}
    with pytest.raises(LayoutError, match="fused"):
        bench.convert(source, transforms=[fuse, step(4, "pairs", "qv.weight")])
