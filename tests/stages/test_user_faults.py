"""Small inputs on which other converters went wrong."""

import json

import ml_dtypes
import numpy as np
import pytest

from ray_reshard.core.errors import LayoutError, ReshardError
from tests.support.models import arrays, llama, mixture
from tests.support.tensors import assert_same_bits, load_ranks, load_whole

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FP8 = ml_dtypes.float8_e4m3fn


def layout(tp, shard=("tp", None), **keys):
    rules = [{"match": "*.weight", "shard": list(shard), **keys}, {"match": "*"}]
    return {"mesh": {"tp": tp}, "rules": rules}


def test_gate_and_up_are_each_cut(bench):
    tensors, config = llama(layers=1, hidden=4, ffn=6)
    source = bench.convert(bench.source(tensors, config), fuse=True)
    name = "model.layers.0.mlp.gate_up_proj.weight"
    fused = load_whole(source)[name]
    for rank, rows in zip(
        bench.ranks(source, tp=2), ([0, 1, 2, 6, 7, 8], [3, 4, 5, 9, 10, 11]), strict=True
    ):
        assert rank[name].tobytes() == fused[rows].tobytes()


@pytest.mark.parametrize("fuse", [None, True])
def test_kv_heads_are_repeated_and_merged_again(bench, fuse):
    tensors, config = llama(heads=8, kv_heads=2)
    folder = bench.convert(bench.source(tensors, config), tp=4, fuse=fuse)
    q, k, v = (tensors[f"model.layers.1.self_attn.{b}_proj.weight"] for b in "qkv")
    for number, rank in enumerate(load_ranks(folder)):
        expected = [np.split(q, 4)[number], *(np.split(a, 2)[number // 2] for a in (k, v))]
        names = ["qkv"] if fuse else "qkv"
        held = [rank[f"model.layers.1.self_attn.{name}_proj.weight"] for name in names]
        assert np.concatenate(held).tobytes() == np.concatenate(expected).tobytes()
    assert_same_bits(bench.ranks(folder, tp=1, fuse=False if fuse else None)[0], tensors)


def test_repeated_kv_heads_in_bare_files(bench):
    (k,) = arrays({"k": (8, 3)}).values()
    source = bench.bare([{"k.weight": np.split(k, 2)[rank // 2]} for rank in range(4)])
    described = bench.file(**layout(4, heads=2, repeat=True))
    assert_same_bits(bench.whole(source, source_layout=described), {"k.weight": k})


def test_padding_is_removed_and_made_anew(bench):
    tensors, config = llama(heads=6, kv_heads=6, vocab=128)
    config["vocab_size"] = 100
    halves = [
        {
            name: np.split(a, 2)[rank] if name in (EMBEDDING, HEAD) else a
            for name, a in tensors.items()
        }
        for rank in range(2)
    ]
    rules = [{"match": name, "shard": ["tp", None]} for name in (EMBEDDING, HEAD)]
    described = bench.file(mesh={"tp": 2}, rules=[*rules, {"match": "*"}])
    source = bench.bare(halves, config)
    thirds = bench.convert(source, source_layout=described, tp=3)
    for name in (EMBEDDING, HEAD):
        joined = np.concatenate([rank[name] for rank in load_ranks(thirds)])
        assert joined.tobytes() == np.pad(tensors[name][:100], [(0, 2), (0, 0)]).tobytes()
    expected = tensors | {name: tensors[name][:100] for name in (EMBEDDING, HEAD)}
    assert_same_bits(bench.whole(thirds, to="hf"), expected)
    assert_same_bits(bench.whole(source, source_layout=described, to="hf"), expected)


def test_a_tied_head_is_on_the_last_stage_and_stored_once_when_merged(bench):
    tensors, config = llama(tied=True)
    folder = bench.convert(bench.source(tensors, config), pp=2)
    first, last = load_ranks(folder)
    assert HEAD not in first
    assert EMBEDDING not in last
    assert last[HEAD].tobytes() == first[EMBEDDING].tobytes() == tensors[EMBEDDING].tobytes()
    assert_same_bits(bench.whole(folder), tensors)
    assert_same_bits(bench.whole(folder, to="hf"), tensors)


def test_tied_copies_are_compared_before_one_is_dropped(bench):
    tensors, config = llama(tied=True)
    equal = bench.source(tensors | {HEAD: tensors[EMBEDDING]}, config)
    assert_same_bits(bench.whole(equal, to="hf"), tensors)
    other = tensors[EMBEDDING].copy()
    other[-1, -1] = 1
    for to in ("hf", "vllm"):
        with pytest.raises(ReshardError, match=r"lm_head\.weight.*differ"):
            bench.convert(bench.source(tensors | {HEAD: other}, config), to=to)


def test_seven_layers_on_two_stages(bench):
    tensors, config = llama(layers=7)
    stages = bench.ranks(bench.source(tensors, config), pp=2)
    layers = [{name.split(".")[2] for name in stage if ".layers." in name} for stage in stages]
    assert layers == [set("0123"), set("456")]
    assert_same_bits(stages[0] | stages[1], tensors)


def local_experts(tensors):
    """Four ranks, each of which calls its two experts 0 and 1."""
    ranks = [{name: a for name, a in tensors.items() if ".experts." not in name} for _ in range(4)]
    for name, array in tensors.items():
        if ".experts." in name:
            rank, local = divmod(int(name.split(".")[5]), 2)
            ranks[rank][name.replace(f".experts.{2 * rank + local}.", f".experts.{local}.")] = array
    return ranks


def test_experts_numbered_by_each_rank(bench):
    tensors, config = mixture(experts=8)
    spread = [{"match": "*.experts.{n}.*", "over": "ep", "local": True}]
    described = bench.file(mesh={"ep": 4}, rules=[{"match": "*"}], spread=spread)
    source = bench.bare(local_experts(tensors), config)
    assert_same_bits(bench.whole(source, source_layout=described, to="hf"), tensors)
    written = bench.ranks(bench.source(tensors), layout=described)
    for rank, expected in zip(written, local_experts(tensors), strict=True):
        assert_same_bits(rank, expected)


@pytest.mark.parametrize("with_config", [True, False])
def test_local_experts_are_not_taken_for_replicas(bench, with_config):
    tensors, config = mixture(experts=8)
    source = bench.bare(local_experts(tensors), config if with_config else None)
    with pytest.raises(ReshardError, match="numbers its own"):
        bench.convert(source, source_layout=bench.file(mesh={"ep": 4}, rules=[{"match": "*"}]))


@pytest.mark.parametrize("options", [{"ep": 4}, {"tp": 2}, {"to": "hf"}])
def test_an_expert_tensor_that_the_family_does_not_know(bench, options):
    tensors, config = mixture()
    tensors |= arrays({"model.layers.0.mlp.experts.3.side_proj.weight": (6, 16)})
    with pytest.raises(LayoutError, match=r"experts\.3\.side_proj\.weight.* is unknown"):
        bench.convert(bench.source(tensors, config), **options)


def quantised(shape, scales):
    return arrays({"a.weight": shape}, FP8) | arrays({"a.weight_scale_inv": scales})


def test_scales_are_cut_with_their_blocks_and_never_through_one(bench):
    tensors = quantised((384, 256), (3, 2))
    source = bench.source(tensors)
    with pytest.raises(LayoutError, match=r"'a\.weight'.*index 192.*inside a block of 128"):
        bench.convert(source, layout=layout(2))
    for tp, axis, shard in ((3, 0, ("tp", None)), (2, 1, (None, "tp"))):
        ranks = bench.ranks(source, layout=layout(tp, shard))
        for number, rank in enumerate(ranks):
            assert_same_bits(rank, {n: np.split(a, tp, axis)[number] for n, a in tensors.items()})
        described = bench.file(**layout(tp, shard))
        assert_same_bits(bench.whole(bench.bare(ranks), source_layout=described), tensors)


def test_a_short_last_block(bench):
    tensors = quantised((300, 128), (3, 1))
    assert_same_bits(bench.ranks(bench.source(tensors), layout=layout(1))[0], tensors)
    tensors = quantised((300, 256), (3, 2))
    for number, rank in enumerate(
        bench.ranks(bench.source(tensors), layout=layout(2, (None, "tp")))
    ):
        assert_same_bits(rank, {name: np.split(a, 2, 1)[number] for name, a in tensors.items()})


def test_a_cast_leaves_the_router_bias_and_integers(bench):
    weight = np.linspace(-3, 3, 12, dtype=np.float32)
    kept = {
        "mlp.gate.e_score_correction_bias": weight,
        "positions": np.arange(5),
        "w.weight.step": np.array(1001, np.float32),
        **quantised((128, 128), (1, 1)),
    }
    config = {"torch_dtype": "float32", "text_config": {"dtype": "float32"}}
    target = bench.convert(bench.source({"w.weight": weight, **kept}, config), dtype="bf16")
    assert_same_bits(load_whole(target), {"w.weight": weight.astype(ml_dtypes.bfloat16), **kept})
    expected = {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}
    assert json.loads((target / "config.json").read_text()) == expected
