"""Moments go where their parameter goes, under every trainer's spelling."""

import numpy as np
import pytest

from tests.support.models import arrays, llama
from tests.support.tensors import assert_same_bits, load_ranks

SPELLINGS = [
    ("model.{}", "optim.state.{}.exp_avg"),
    ("{}", "{}.exp_avg_sq"),
    ("{}", "adam_m.{}"),
    ("{}", "optimizer.state.exp_avg.{}"),
    ("module._orig_mod.{}", "optimizer.state.module._orig_mod.{}.exp_avg"),
]
LAYOUT = {
    "mesh": {"pp": 2, "tp": 2},
    "spread": [{"match": "*layers.{n}.*.weight", "over": "pp", "local": True}],
    "transforms": [
        {"op": "fuse", "from": ["*.gate_proj.weight", "*.up_proj.weight"], "to": "*.fc.weight"},
        {"op": "transpose", "match": "*.o_proj.weight"},
        {"op": "rename", "from": "*.down_proj.weight", "to": "*.out.weight"},
    ],
    "rules": [
        {"match": "*.fc.weight", "shard": ["tp", None]},
        {"match": "*.out.weight", "shard": [None, "tp"]},
        {"match": "*lm_head.weight", "shard": ["tp", None], "only": {"pp": -1}},
        {"match": "*"},
    ],
}


def named(spelling, tensors):
    return {spelling.format(name): array for name, array in tensors.items()}


@pytest.mark.parametrize(("weight", "moment"), SPELLINGS)
@pytest.mark.parametrize(
    "options",
    [{"tp": 4, "pp": 2, "fsdp": 2, "fuse": True}, {"layout": LAYOUT}],
    ids=["family", "file"],
)
def test_moments_are_placed_as_weights_would_be(bench, weight, moment, options):
    weights, config = llama(tied="tp" in options)
    moments = arrays({name: array.shape for name, array in weights.items()}, seed=500)
    both = bench.source(named(weight, weights) | named(moment, moments), config)
    expected = [bench.ranks(bench.source(t, config), **options) for t in (weights, moments)]
    for rank, of_weights, of_moments in zip(bench.ranks(both, **options), *expected, strict=True):
        assert_same_bits(rank, named(weight, of_weights) | named(moment, of_moments))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_step_counts_stay_as_they_are_on_their_parameters_stage(bench, shape):
    weights, config = llama()
    steps = {f"optim.state.{name}.step": np.full(shape, 1001, np.float32) for name in weights}
    steps["global_step"] = np.full(shape, 1001, np.float32)
    source = bench.source(named("model.{}", weights) | steps, config)
    folder = bench.convert(source, tp=2, pp=2, fsdp=2, dtype="fp64")
    for rank in load_ranks(folder):
        own = [f"optim.state.{name[6:]}.step" for name in rank if name.startswith("model.")]
        held = {name: array for name, array in rank.items() if name.endswith("step")}
        assert_same_bits(held, {name: steps[name] for name in [*own, "global_step"]})


def test_a_rule_for_the_moments_themselves_wins(bench):
    tensors = arrays({"a.weight": (4, 4), "a.weight.exp_avg": (4, 4)})
    rules = [
        {"match": "*.weight", "shard": ["tp", None]},
        {"match": "*.exp_avg", "shard": [None, "tp"]},
    ]
    first, _ = bench.ranks(bench.source(tensors), layout={"mesh": {"tp": 2}, "rules": rules})
    weight, moment = tensors.values()
    assert_same_bits(first, {"a.weight": weight[:2], "a.weight.exp_avg": moment[:, :2]})


def test_fused_moments_are_split_back_from_bare_files_and_from_the_manifest(bench):
    weights, config = llama()
    tensors = named("model.{}", weights) | named("optim.state.{}.exp_avg", weights)
    source = bench.source(tensors, config)
    assert_same_bits(bench.whole(bench.convert(source, tp=4, fuse=True), fuse=False), tensors)
    steps = [LAYOUT["transforms"][0] | {"sections": [1, 1]}, *LAYOUT["transforms"][1:]]
    layout = bench.file(**LAYOUT | {"transforms": steps})
    bare = bench.bare(bench.ranks(source, layout=layout))
    assert_same_bits(bench.whole(bare, source_layout=layout), tensors)
