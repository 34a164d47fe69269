"""Sources and layouts that would give a plausible but wrong model, and their harmless likes."""

import ml_dtypes
import numpy as np
import pytest

from ray_reshard.core.errors import LayoutError, ReshardError
from tests.support.models import arrays, llama, mixture
from tests.support.tensors import assert_same_bits, load_whole


def lacking(tensors, *endings):
    return {name: array for name, array in tensors.items() if not name.endswith(endings)}


@pytest.mark.parametrize("to", ["hf", "vllm"])
@pytest.mark.parametrize(
    "names", [["1.mlp.down_proj"], ["0.input_layernorm", "1.self_attn.o_proj"]], ids=str
)
def test_a_layer_that_lacks_a_weight(bench, to, names):
    tensors, config = llama()
    source = bench.source(lacking(tensors, *(f"{name}.weight" for name in names)), config)
    with pytest.raises(LayoutError, match=rf"'model\.layers\.{names[0]}\.weight' is missing"):
        bench.convert(source, to=to)


def test_an_expert_that_lacks_a_weight(bench):
    tensors, config = mixture()
    with pytest.raises(LayoutError, match=r"experts\.5\.up_proj\.weight' is missing"):
        bench.convert(bench.source(lacking(tensors, "5.up_proj.weight"), config), to="hf")


def test_what_the_user_leaves_out_is_not_missing(bench):
    tensors, config = llama()
    written = bench.whole(bench.source(tensors, config), to="hf", exclude="*1.mlp.up_proj.weight")
    assert_same_bits(written, lacking(tensors, "1.mlp.up_proj.weight"))


def test_dense_layers_and_mixtures_differ_rightly(bench):
    tensors, config = mixture()
    tensors |= {name: a for name, a in llama(layers=2)[0].items() if ".layers.1." in name}
    tensors |= arrays({f"model.layers.1.self_attn.{kind}_norm.weight": (4,) for kind in "qk"})
    source = bench.source(tensors, config | {"num_hidden_layers": 2})
    assert_same_bits(bench.whole(source, to="hf"), tensors)


@pytest.mark.parametrize("name", ["model.norm.weight", "lm_head.weight"])
def test_a_missing_end_is_a_warning_in_stages_and_no_whole_model(bench, caplog, name):
    tensors, config = llama()
    source = bench.source(lacking(tensors, name), config)
    bench.convert(source, pp=2)
    (message,) = caplog.messages
    assert f"has no {name!r}" in message
    with pytest.raises(LayoutError, match=f"{name!r} is missing"):
        bench.convert(source, to="hf")


@pytest.mark.parametrize("keys", [["hidden_size"], []])
@pytest.mark.parametrize("fuse", [None, True])
def test_a_minimal_config(bench, keys, fuse):
    tensors, config = llama(heads=4, kv_heads=4)
    config = {key: config[key] for key in ("model_type", "num_attention_heads", *keys)}
    _, second = bench.ranks(bench.source(tensors, config), tp=2, fuse=fuse)
    halves = [tensors[f"model.layers.0.self_attn.{b}_proj.weight"][8:] for b in "qkv"]
    held = [
        second[f"model.layers.0.self_attn.{b}_proj.weight"] for b in (["qkv"] if fuse else "qkv")
    ]
    assert np.concatenate(held).tobytes() == np.concatenate(halves).tobytes()


def test_a_minimal_config_that_hides_grouped_heads(bench):
    tensors, _ = llama(heads=4, kv_heads=2)
    source = bench.source(tensors, {"model_type": "llama", "num_attention_heads": 4})
    with pytest.raises(LayoutError, match=r"k_proj.*not 4 heads of 4.*num_key_value_heads"):
        bench.convert(source, tp=4)


@pytest.mark.parametrize("axis", ["tp", "pp", "ep"])
@pytest.mark.parametrize("model_type", ["llama", "other", None])
def test_a_degree_of_one_merges_any_model(bench, caplog, axis, model_type):
    tensors, config = llama()
    tensors |= arrays({"probe.weight": (3, 16)})
    source = bench.source(tensors, model_type and config | {"model_type": model_type})
    (rank,) = bench.ranks(bench.convert(source, fsdp=3), **{axis: 1})
    assert_same_bits(rank, tensors)
    assert ("'probe.weight' is unknown" in caplog.text) == (model_type == "llama")


@pytest.mark.parametrize("model", [None, "qwen3_moe"])
@pytest.mark.parametrize("name", ["experts.0.side_proj.weight", "experts.side_proj"])
def test_an_expert_tensor_that_falls_to_the_last_rule(bench, model, name):
    known = "mlp.experts.0.up_proj.weight"
    ranks = [arrays({known: (8, 4), f"mlp.{name}": (2, 4)}, seed=seed) for seed in (0, 10)]
    rules = [{"match": known, "shard": ["tp", None]}, {"match": "*"}]
    with pytest.raises(ReshardError, match=f"{name}.* a replica"):
        bench.convert(
            bench.bare(ranks), source_layout=bench.file(mesh={"tp": 2}, rules=rules), model=model
        )


def test_an_expert_tensor_unknown_to_a_named_family(bench):
    tensors, _ = mixture()
    source = bench.source(tensors | arrays({"model.layers.0.mlp.experts.3.side.weight": (6, 16)}))
    with pytest.raises(LayoutError, match=r"experts\.3\.side\.weight.* is unknown"):
        bench.convert(source, model="qwen3_moe", ep=4)


def test_layers_numbered_by_each_stage_are_no_replicas(bench):
    stages = [arrays({"model.layers.0.w": (4, 4)}, seed=seed) for seed in range(2)]
    layout = bench.file(mesh={"pp": 2}, rules=[{"match": "*"}])
    with pytest.raises(ReshardError, match="numbers its own layers"):
        bench.convert(bench.bare(stages), source_layout=layout)
    assert_same_bits(bench.whole(bench.bare(stages[:1] * 2), source_layout=layout), stages[0])


def test_a_rule_may_not_contradict_how_a_tensor_was_fused(bench):
    tensors = arrays({"q": (8, 2), "k": (4, 2)})
    source, fuse = bench.source(tensors), [{"op": "fuse", "from": ["q", "k"], "to": "qk"}]

    def first_rank(**keys):
        layout = {"mesh": {"tp": 2}, "rules": [{"match": "qk", "shard": ["tp", None], **keys}]}
        return bench.ranks(source, transforms=fuse, layout=layout)[0]

    for keys in ({"sections": [1, 2]}, {"heads": 6}):
        with pytest.raises(LayoutError, match=r"'qk' was fused from branches of lengths \[8, 4\]"):
            first_rank(**keys)
    shares = np.concatenate([tensors["q"][:4], tensors["k"][:2]])
    assert_same_bits(first_rank(sections=[2, 1]), {"qk": shares})
    assert_same_bits(first_rank(sections=[1]), {"qk": tensors["q"][:6]})


def test_whole_files_cannot_record_groups(bench, caplog):
    fuse = [{"op": "fuse", "from": ["q", "k"], "to": "qk", "groups": 2}]
    ranks = bench.convert(bench.source(arrays({"q": (8,), "k": (4,)})), transforms=fuse, to="ranks")
    assert caplog.messages == []
    bench.convert(ranks)
    assert "cannot record that 'qk' is interleaved" in caplog.text


def test_block_scales_of_a_tensor_that_is_not_called_weight(bench):
    tensors = arrays({"w": (384, 256)}, ml_dtypes.float8_e4m3fn) | arrays({"w_scale_inv": (3, 2)})
    source, rules = bench.source(tensors), [{"match": "w", "shard": ["tp", None]}, {"match": "*"}]
    with pytest.raises(LayoutError, match="inside a block"):
        bench.convert(source, layout={"mesh": {"tp": 2}, "rules": rules})
    last = bench.ranks(source, layout={"mesh": {"tp": 3}, "rules": rules})[2]
    assert_same_bits(last, {"w": tensors["w"][256:], "w_scale_inv": tensors["w_scale_inv"][2:]})


@pytest.mark.parametrize("spelling", ["optimizer.{}.exp_avg", "optim.exp_avg_sq.{}", "exp_avg.{}"])
def test_moments_as_scripts_name_them(bench, spelling):
    tensors, config = llama(layers=1)
    moment = spelling.format("lm_head.weight")
    tensors |= arrays({moment: (100, 16)}, seed=99)
    _, second = bench.ranks(bench.source(tensors, config), tp=2)
    assert second[moment].tobytes() == tensors[moment][50:].tobytes()


def test_a_cast_knows_router_biases_and_takes_no_mask_for_quantisation(bench):
    ones = np.ones(4, np.float32)
    kept = {"mlp.gate.bias": ones, "moe.router_bias": ones, "mask": ones > 0}
    written = bench.whole(bench.source(kept | {"logit_scale": ones}), dtype="fp16")
    assert_same_bits(written, kept | {"logit_scale": ones.astype(np.float16)})


def test_every_chat_template_travels(bench):
    tensors, config = llama(layers=1)
    source, name = bench.source(tensors, config), "additional_chat_templates/tool_use.jinja"
    (source / name).parent.mkdir()
    (source / name).write_text("{{ tools }}")
    target = bench.convert(bench.convert(source, tp=2), to="hf")
    assert (target / name).read_text() == "{{ tools }}"
    assert_same_bits(load_whole(target), tensors)
