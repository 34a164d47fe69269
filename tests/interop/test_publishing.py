"""Publishing as users do it, judged by what transformers loads and computes."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file

import ray_reshard
from ray_reshard import ReshardError
from tests.support.routes import try_route
from tests.support.tiny_models import TOKENS, logits, tiny_model
from tests.support.type_sweep import as_published, assert_same, save_state, saved_tensors

ROPE = {"rope_type": "default", "rope_theta": 100.0}
GLM_ROPE = {
    "glm4v": ROPE | {"mrope_section": [2, 1, 1]},
    "glm4v_moe": ROPE | {"mrope_section": [1, 1, 0]},
}


@pytest.fixture
def saved(tmp_path):
    def save(model, name="base"):
        model.save_pretrained(tmp_path / name)
        return tmp_path / name

    return save


def publish(source, **options):
    target = source.with_name(f"{source.name}-out")
    shutil.rmtree(target, ignore_errors=True)
    ray_reshard.convert(source, target, **{"to": "hf"} | options)
    return target


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def load(folder, **options):
    """As the class that the config names, with nothing missing or unexpected."""
    kind = getattr(transformers, config_of(folder)["architectures"][0])
    model, info = kind.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager", **options
    )
    assert not any(info.values()), info
    return model


def assert_computes(folder, model):
    torch.testing.assert_close(logits(load(folder)), logits(model), rtol=1e-5, atol=1e-5)


def test_a_text_model_with_its_multimodal_base_as_config(saved, tmp_path):
    composite = tiny_model("qwen3_5")
    base, text = saved(composite), tiny_model("qwen3_5_text", seed=1)
    trained = save_state(text.state_dict(), tmp_path / "dcp", "policy.")
    with pytest.raises(ReshardError, match=r"--part text.*--into"):
        publish(trained, config=base)
    assert_computes(publish(trained, config=base, part="text"), text)
    whole = publish(trained, into=base)
    assert_computes(whole, text)
    assert_same(load(whole).model.visual.state_dict(), composite.model.visual.state_dict())


@pytest.mark.parametrize(
    "model_type",
    [
        "gemma3",
        "qwen2_vl",
        "qwen2_5_vl",
        "qwen3_vl",
        "qwen3_vl_moe",
        "llama4",
        "mistral3",
        "qwen3_5_moe",
        "glm4v",
        "glm4v_moe",
        "emu3",
    ],
)
def test_the_text_part_computes_the_same_and_goes_back(model_type, saved):
    changes = {"text_config.rope_parameters": GLM_ROPE[model_type]} if "glm" in model_type else {}
    model = tiny_model(model_type, **changes)
    base = saved(model)
    text = publish(base, part="text")
    assert config_of(text)["architectures"][0].endswith("ForCausalLM")
    assert_computes(text, model)
    whole = publish(text, into=base)
    assert_same(saved_tensors(whole), saved_tensors(base))
    assert_computes(whole, model)


def test_float32_state_with_the_config_of_its_bfloat16_base(saved, tmp_path, caplog):
    base, model = saved(tiny_model("llava").to(torch.bfloat16)), tiny_model("llava", seed=1)
    state = save_state(model.state_dict(), tmp_path / "dcp")
    assert_same(load(publish(state, config=base, dtype="float32")).state_dict(), model.state_dict())
    assert "will cast" not in caplog.text
    assert load(publish(state, config=base)).dtype == torch.bfloat16
    assert "--dtype fp32 to correct the config" in caplog.text


def test_a_composite_model_with_other_parts_than_the_usual(saved, tmp_path):
    parts = {
        "text_config": tiny_model("qwen3_moe").config.to_dict(),
        "vision_config": tiny_model("siglip_vision_model").config.to_dict(),
    }
    model = tiny_model("llava", **parts)
    base, state = saved(model), model.state_dict()
    result = publish(save_state(state, tmp_path / "dcp", "m."), config=base / "config.json")
    assert_same(saved_tensors(result), saved_tensors(base))
    del state["model.language_model.layers.1.self_attn.q_norm.weight"]
    with pytest.raises(ReshardError, match=r"q_norm.weight' is missing"):
        publish(save_state(state, tmp_path / "lacking"), config=base / "config.json")


@pytest.mark.parametrize(
    ("model_type", "lost"),
    [("qwen3_vl", ".visual."), ("gemma3", "vision_tower"), ("qwen3_moe", "layers.2.mlp.experts")],
)
def test_a_missing_tower_or_experts_are_refused(model_type, lost, saved, tmp_path):
    model = tiny_model(model_type)
    state = {name: tensor for name, tensor in model.state_dict().items() if lost not in name}
    with pytest.raises(ReshardError, match=f"{lost}.* is missing"):
        publish(save_state(state, tmp_path / "dcp"), config=saved(model) / "config.json")


@pytest.mark.parametrize(
    ("trained", "sibling", "changes", "cause"),
    [
        ("qwen3", "qwen2", {"head_dim": 16}, "q_norm|k_norm"),
        ("olmoe", "olmoe", {"num_experts": 8}, "call for"),
        ("gpt_neox", "gpt_neox", {"num_hidden_layers": 3}, "counts 3 layers"),
        ("gpt_neox", "gpt_neox", {"attention_bias": False}, "only if `attention_bias`"),
        ("qwen3_5_moe", "qwen3_5", {}, "unknown to"),
        ("bert", "t5", {}, "No tensor"),
    ],
)
def test_a_siblings_config_is_refused(trained, sibling, changes, cause, saved, tmp_path):
    source = save_state(tiny_model(trained).state_dict(), tmp_path / "dcp")
    with pytest.raises(ReshardError, match=cause):
        publish(source, config=saved(tiny_model(sibling, **changes)) / "config.json")
    assert not (tmp_path / "dcp-out").exists()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("head", ["score", "value_head"])
def test_a_reward_models_head_is_kept_and_named_in_the_config(tied, head, saved, tmp_path):
    base = saved(tiny_model("qwen3", tie_word_embeddings=tied))
    reward = tiny_model("qwen3", "Qwen3ForSequenceClassification", num_labels=1, pad_token_id=0)
    state = {name.replace("score", head): t for name, t in reward.state_dict().items()}
    source = save_state(state, tmp_path / "dcp", "critic.")
    assert_same(saved_tensors(publish(source, config=base)), state)
    model = load(publish(source, config=base, rename=[f"critic.{head}=critic.score"]))
    assert type(model) is type(reward)
    assert torch.equal(model(TOKENS).logits, reward(TOKENS).logits)


def test_a_token_classifier_stays_one_though_it_has_a_pooler(saved):
    base = saved(tiny_model("bert", "BertForTokenClassification"))
    pooler = {
        "bert.pooler.dense.weight": torch.rand(64, 64),
        "bert.pooler.dense.bias": torch.rand(64),
    }
    save_file(saved_tensors(base) | pooler, base / "model.safetensors")
    assert config_of(publish(base)) == config_of(base)


def test_a_class_that_the_table_lacks_keeps_its_name(saved, caplog):
    base = saved(tiny_model("distilbert", "DistilBertForQuestionAnswering"))
    assert config_of(publish(base)) == config_of(base)
    assert "Unchecked: 'qa_outputs" in caplog.text


def test_a_value_head_beside_the_wrapped_model_is_kept(saved, tmp_path, caplog):
    model = tiny_model("gpt_neox")
    head = {"v_head.summary.weight": torch.rand(1, 64), "v_head.summary.bias": torch.rand(1)}
    state = {f"pretrained_model.{name}": t for name, t in model.state_dict().items()} | head
    result = publish(save_state(state, tmp_path / "dcp"), config=saved(model))
    assert_same(saved_tensors(result), saved_tensors(tmp_path / "base") | head)
    assert "Kept 'v_head.summary" in caplog.text


def test_added_tokens_are_refused_or_kept(saved, tmp_path):
    model = tiny_model("olmo2")
    base = saved(model)
    model.resize_token_embeddings(328, mean_resizing=False)
    source = save_state(model.state_dict(), tmp_path / "dcp")
    with pytest.raises(ReshardError, match=r"328 entries.*--keep-vocab"):
        publish(source, config=base)
    assert_computes(publish(source, config=base, keep_vocab=True), model)


def test_pruned_layers_change_the_config_or_are_refused(saved):
    model = tiny_model("qwen3_next")
    base = saved(model)
    with pytest.raises(ReshardError, match="Layers 1 of"):
        publish(base, exclude=["model.layers.1.*"])
    moves = ["model.layers.2=model.layers.1", "model.layers.3=model.layers.2"]
    pruned = load(publish(base, exclude=["model.layers.1.*"], rename=moves))
    assert pruned.config.layer_types == ["linear_attention", "linear_attention", "full_attention"]
    assert_same(pruned.model.layers[2].state_dict(), model.model.layers[3].state_dict())


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [("t5", "float16"), ("t5", "bfloat16"), ("deepseek_v4", "bfloat16"), ("gpt_oss", "float16")],
)
def test_a_cast_spares_what_transformers_keeps_in_float32(model_type, dtype, saved):
    model = tiny_model(model_type)
    base = saved(model)
    expected = saved_tensors(saved(load(base, dtype=getattr(torch, dtype)), "cast"))
    expected = as_published(model_type, expected)
    actual = saved_tensors(publish(base, dtype=dtype))
    # Routers' biases are spared in every model.
    names = [name for name in expected if "router.bias" not in name]
    assert_same({n: actual[n] for n in names}, {n: expected[n] for n in names})


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_5_moe", "gemma3"])
def test_a_published_model_starts_a_training_run(model_type, saved):
    model, fresh = tiny_model(model_type), tiny_model(model_type, seed=1)
    start = publish(saved(model), to="dcp", fsdp=3, names="state_dict")
    state = fresh.state_dict()
    dcp.load(state, checkpoint_id=start, no_dist=True)
    assert_same(fresh.state_dict(), model.state_dict())


def test_optimizer_state_follows_experts_out_of_memory_and_back(saved, tmp_path):
    model = tiny_model("mixtral")
    moments = {name: torch.rand_like(p) for name, p in model.named_parameters()}
    state = {f"policy.{name}": tensor for name, tensor in model.state_dict().items()}
    state |= {f"optimizer.state.{name}.exp_avg": moment for name, moment in moments.items()}
    cut = publish(save_state(state, tmp_path / "dcp"), to="ranks", ep=2, config=saved(model))
    whole = saved_tensors(publish(cut, to="safetensors"))
    up = whole["optimizer.state.model.layers.1.block_sparse_moe.experts.3.w3.weight.exp_avg"]
    assert torch.equal(up, moments["model.layers.1.mlp.experts.gate_up_proj"][3, 96:])
    live = saved_tensors(publish(cut, to="safetensors", names="state_dict"))
    assert_same(live, {name.removeprefix("policy."): tensor for name, tensor in state.items()})


def test_experts_that_are_published_transposed_are_accepted(saved):
    model = tiny_model("qwen3_vl_moe", **{"text_config.moe_intermediate_size": 24})
    base = saved(model)
    tensors = {
        n: t.mT.contiguous() if ".experts." in n else t for n, t in saved_tensors(base).items()
    }
    save_file(tensors, base / "model.safetensors")
    assert_same(saved_tensors(publish(base)), tensors)
    assert_same(saved_tensors(publish(base, names="state_dict")), model.state_dict())


def test_diff_compares_a_trainers_checkpoint_with_its_export(saved, tmp_path):
    model = tiny_model("qwen3_5_moe")
    base, state = saved(model), model.state_dict()
    assert ray_reshard.diff(save_state(state, tmp_path / "same", "policy."), base).equal
    state["model.language_model.layers.2.mlp.experts.gate_up_proj"][3, -1, 5] += 1
    result = ray_reshard.diff(base, save_state(state, tmp_path / "other", "policy."))
    (difference,) = result.differences
    assert difference.tensor == "model.language_model.layers.2.mlp.experts.3.up_proj.weight"
    assert difference.first_index == (31, 5)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("esm", {"num_attention_heads": 2}),
        ("bigbird_pegasus", {"encoder_attention_heads": 2, "use_bias": True}),
        ("xlstm", {"num_heads": 2, "use_bias": True}),
    ],
)
def test_heads_of_another_size_than_the_table_saw(model_type, changes, saved):
    base = saved(tiny_model(model_type, **changes))
    assert_same(saved_tensors(publish(base)), saved_tensors(base))


def test_esm_as_published_has_a_rotary_table_in_each_layer(saved):
    model = tiny_model("esm", position_embedding_type="rotary")
    base = saved(model)
    tensors = saved_tensors(base)
    name = next(name for name in tensors if "*" in name)
    table = tensors.pop(name)
    tensors |= {name.replace("*", str(layer)): table.clone() for layer in range(4)}
    save_file(tensors, base / "model.safetensors")
    assert_same(load(publish(base)).state_dict(), model.state_dict())


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_a_head_is_tied_to_the_embedding_that_the_config_chooses(shared, tied, saved, tmp_path):
    model = tiny_model("marian", share_encoder_decoder_embeddings=shared, tie_word_embeddings=tied)
    base = saved(model)
    source, config = save_state(model.state_dict(), tmp_path / "dcp"), base / "config.json"
    assert_same(saved_tensors(publish(source, config=config)), saved_tensors(base))
    if not tied:
        state = {n: t for n, t in model.state_dict().items() if n != "lm_head.weight"}
        with pytest.raises(ReshardError, match=r"lm_head\.weight' is missing"):
            publish(save_state(state, tmp_path / "headless"), config=config)


def with_older_config(folder, lacking, **stated):
    config = {key: value for key, value in config_of(folder).items() if key not in lacking}
    (folder / "config.json").write_text(json.dumps(config | stated))
    return folder


NEMOTRON = {"layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention"]}
OLDER_NEMOTRON = {"hybrid_override_pattern": "ME*M", "num_hidden_layers": 4}


@pytest.mark.parametrize(
    ("model_type", "changes", "lacking", "stated", "lost"),
    [
        ("qwen3_next", {}, "layer_types", {}, "layers.3.self_attn."),
        ("qwen3_next", {}, "layer_types", {}, "layers.1.linear_attn."),
        ("llama4_text", {"moe_layers": [0, 1, 2, 3]}, "moe_layers", {}, "layers.1.feed_forward."),
        ("qwen3_moe", {}, "decoder_sparse_step", {}, "layers.2.mlp."),
        ("nemotron_h", NEMOTRON, "layers_block_type", OLDER_NEMOTRON, "layers.2.mixer."),
        ("nemotron_h", NEMOTRON, "layers_block_type", OLDER_NEMOTRON, "layers.3."),
    ],
)
def test_a_layer_needs_one_kind_though_the_config_lists_none(
    model_type, changes, lacking, stated, lost, saved, caplog
):
    model = tiny_model(model_type, **changes)
    base = with_older_config(saved(model), [lacking], **stated)
    assert_same(load(publish(base)).state_dict(), model.state_dict())
    if lost.count(".") > 2:
        publish(base, exclude=[f"*.{lost}*"])
        assert "part of a model" in caplog.text
    tensors = {name: tensor for name, tensor in saved_tensors(base).items() if lost not in name}
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(ReshardError, match="is missing"):
        publish(base)


def test_a_count_of_layers_that_the_config_lacks_is_said_to_be_unchecked(saved, caplog):
    publish(with_older_config(saved(tiny_model("llama")), ["num_hidden_layers"]))
    assert "Unchecked: the length of 'model.layers'" in caplog.text


def without_second_layer(base, layers="model.layers"):
    moves = [f"{layers}.2={layers}.1", f"{layers}.3={layers}.2"]
    return publish(base, exclude=[f"{layers}.1.*"], rename=moves)


def test_pruning_changes_the_lists_of_layers_and_no_other(saved):
    model = tiny_model("llama4_text", moe_layers=[0, 1, 2, 3], eos_token_id=[5, 6, 7, 8])
    config = load(without_second_layer(saved(model))).config
    assert (config.moe_layers, config.eos_token_id) == ([0, 1, 2], [5, 6, 7, 8])

    base = saved(tiny_model("nemotron_h", **NEMOTRON), "hybrid")
    kinds = NEMOTRON["layers_block_type"]
    pruned = load(without_second_layer(base, "backbone.layers"))
    assert pruned.config.layers_block_type == [kinds[0], *kinds[2:]]
    with_older_config(base, NEMOTRON, **OLDER_NEMOTRON)
    assert load(publish(base, exclude=["*.layers.3.*"])).config.layers_block_type == kinds[:3]


def test_layers_whose_kind_follows_from_their_number_do_not_move_silently(saved, caplog):
    with pytest.raises(ReshardError, match="does not list"):
        without_second_layer(with_older_config(saved(tiny_model("qwen3_next")), ["layer_types"]))
    without_second_layer(with_older_config(saved(tiny_model("gemma2"), "gemma"), ["layer_types"]))
    assert "no layer_types" in caplog.text


def test_a_model_inside_the_trainers_state(saved, tmp_path):
    model = tiny_model("olmoe")
    state = {"model": model.state_dict(), "step": torch.tensor(7)}
    torch.save({"train_state": state}, tmp_path / "last.pt")
    export = publish(tmp_path / "last.pt", config=saved(model) / "config.json")
    assert_computes(export, model)
    assert ray_reshard.diff(tmp_path / "last.pt", export).equal


def test_a_text_model_trained_without_its_tied_head_goes_back(saved):
    model = tiny_model("gemma3")
    text = saved(model.model.language_model, "text")
    assert_computes(publish(text, into=saved(model)), model)


def test_a_vocabulary_that_looks_like_weights_is_not_said_to_be_left_out(saved, caplog):
    base = saved(tiny_model("llama"))
    (base / "vocab.bin").write_bytes(b"tokens")
    assert (publish(base) / "vocab.bin").read_bytes() == b"tokens"
    assert "vocab.bin" not in caplog.text


@pytest.mark.parametrize(
    ("model_type", "changes"), [("zamba", {}), ("zamba2", {}), ("zamba2", {"num_mem_blocks": 2})]
)
def test_a_module_that_layers_share_is_whole_where_it_is_stored(model_type, changes, saved):
    kinds = ["linear_attention", "hybrid", "hybrid", "hybrid"]
    model = tiny_model(model_type, layers_block_type=kinds, **changes)
    base = saved(model)
    assert_same(load(publish(base)).state_dict(), model.state_dict())
    tensors = {name: tensor for name, tensor in saved_tensors(base).items() if "q_proj" not in name}
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(ReshardError, match=r"q_proj\.weight'.* is missing"):
        publish(base)


@pytest.mark.parametrize("model_type", ["deepseek_v4", "kimi_linear"])
def test_what_save_pretrained_misnames_gets_its_published_names(model_type, saved):
    model = tiny_model(model_type)
    result = publish(base := saved(model))
    assert_same(saved_tensors(result), as_published(model_type, saved_tensors(base)))
    assert_same(load(result).state_dict(), model.state_dict())


def test_transformers_loads_the_results_of_random_routes(tmp_path):
    """Quantised results have tests of their own, since each scheme needs other sizes."""
    results = filter(None, (try_route(seed, tmp_path / str(seed)) for seed in range(120, 150)))
    plain = [folder for folder in results if "quantization_config" not in config_of(folder)]
    assert len([load(folder) for folder in plain]) >= 8
