"""peft makes the adapters, and judges what we merge and write."""

import dataclasses
import json
import random

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import ray_reshard
from ray_reshard.core.errors import LayoutError, UnsupportedError
from tests.support import adapter_sweep as sweep
from tests.support.adapter_sweep import assert_computes_alike, loaded, save_state
from tests.support.tiny_models import logits, tiny_model

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
UNTIED = {"tie_word_embeddings": False}
CASES = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "rslora and patterns": (
        "llama",
        {
            "use_rslora": True,
            "rank_pattern": {"v_proj": 6},
            "alpha_pattern": {r"1\.self_attn.q_proj": 3},
        },
    ),
    "dora": (
        "llama",
        {"use_dora": True, "target_modules": ["q_proj", "down_proj", "embed_tokens"]},
    ),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "modules to save": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "biases": ("qwen2", {"bias": "all", "lora_bias": True}),
    "fan in, fan out": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "dora on Conv1D": ("gpt2", {"target_modules": ["c_proj"], "use_dora": True}),
    "fused": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "stacked": ("qwen3_moe", EXPERTS | {"rank_pattern": {"down_proj": 3}}),
    "stacked under other names": ("mixtral", EXPERTS),
    "stacked and transposed": ("gpt_oss", EXPERTS),
}


def adapted(folder, kind, options, tokens=None, **changes):
    """Save a base, and return it with an adapter in which all that is trained has moved."""
    base = tiny_model(kind, **UNTIED | changes)
    base.save_pretrained(folder)
    if tokens:
        base.resize_token_embeddings(tokens, mean_resizing=False)
    options = {"r": 2, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"]} | options
    model = peft.get_peft_model(base, peft.LoraConfig(**options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def assert_merged(folder, model):
    torch.testing.assert_close(
        loaded(folder).state_dict(), model.state_dict(), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize(("kind", "options"), CASES.values(), ids=CASES)
def test_a_saved_adapter_and_a_training_checkpoint(tmp_path, kind, options):
    model = adapted(tmp_path / "base", kind, options)
    expected = logits(model)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "run")
    model.peft_config["default"].save_pretrained(tmp_path / "run")
    with pytest.raises(UnsupportedError, match="--merge-lora"):
        ray_reshard.convert(tmp_path / "run", tmp_path / "no", to="hf")

    ray_reshard.convert(tmp_path / "run", tmp_path / "ours", to="peft")
    assert ray_reshard.diff(tmp_path / "adapter", tmp_path / "ours").equal
    again = peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "ours")
    torch.testing.assert_close(logits(again), expected, rtol=1e-4, atol=1e-4)

    ray_reshard.convert(tmp_path / "base", tmp_path / "one", to="hf", adapter=tmp_path / "adapter")
    ray_reshard.convert(
        tmp_path / "run", tmp_path / "two", to="hf", merge_lora=True, config=tmp_path / "base"
    )
    assert_merged(tmp_path / "one", model.merge_and_unload())
    assert ray_reshard.diff(tmp_path / "one", tmp_path / "two").equal


@pytest.mark.parametrize(
    ("options", "tokens", "is_tied"),
    [
        ({}, None, True),
        ({"modules_to_save": ["lm_head"]}, None, False),
        ({"target_modules": ["embed_tokens"]}, None, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, None, True),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, None, True),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, 333, False),
    ],
)
def test_a_tied_model_computes_what_it_did_with_its_adapter(tmp_path, options, tokens, is_tied):
    model = adapted(tmp_path / "base", "llama", options, tokens, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    ray_reshard.convert(tmp_path / "base", tmp_path / "out", to="hf", adapter=tmp_path / "adapter")
    ours = loaded(tmp_path / "out")
    assert ours.config.tie_word_embeddings == is_tied
    torch.testing.assert_close(logits(ours), logits(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "is_tied"),
    [
        ("bert", {"target_modules": ["word_embeddings"]}, False),
        ("bert", {"target_modules": ["query"], "modules_to_save": ["decoder"]}, False),
        ("bert", {"target_modules": ["query"], "bias": "all"}, True),
        ("bart", {"target_modules": ["embed_tokens"]}, False),
        ("gpt_neox", {"target_modules": ["embed_in"]}, False),
        ("t5gemma", {"target_modules": ["out_proj"]}, False),
    ],
)
def test_tied_weights_of_any_name_part(tmp_path, kind, options, is_tied):
    model = adapted(tmp_path / "base", kind, options, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "adapter")
    ray_reshard.convert(tmp_path / "base", tmp_path / "out", to="hf", adapter=tmp_path / "adapter")
    ours = loaded(tmp_path / "out")
    assert ours.config.tie_word_embeddings == is_tied
    torch.testing.assert_close(logits(ours), logits(model), rtol=1e-4, atol=1e-4)


def test_an_adapter_on_only_the_square_experts_of_gpt_oss(tmp_path):
    options = {"target_parameters": ["experts.down_proj"]}
    model = adapted(tmp_path / "base", "gpt_oss", options, hidden_size=32, intermediate_size=32)
    model.save_pretrained(tmp_path / "adapter")
    ray_reshard.convert(tmp_path / "base", tmp_path / "out", to="hf", adapter=tmp_path / "adapter")
    assert_merged(tmp_path / "out", model.merge_and_unload())


def test_a_bf16_merge_is_within_a_unit_of_pefts(tmp_path):
    model = adapted(tmp_path / "float", "llama", {})
    model.save_pretrained(tmp_path / "adapter")
    ray_reshard.convert(tmp_path / "float", tmp_path / "base", to="hf", dtype="bf16")
    ray_reshard.convert(tmp_path / "base", tmp_path / "out", to="hf", adapter=tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "adapter")
    ours = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(ours, theirs.merge_and_unload().state_dict(), rtol=2**-7, atol=1e-4)


def test_the_files_that_verl_saves(tmp_path):
    model, actor = adapted(tmp_path / "base", "llama", {}), tmp_path / "actor"
    model.config.save_pretrained(actor / "huggingface")
    torch.save(model.state_dict(), actor / "model_world_size_1_rank_0.pt")
    with pytest.raises(UnsupportedError, match="would be a guess"):
        ray_reshard.convert(actor, tmp_path / "out", to="hf", merge_lora=True)
    stated = {"r": 2, "lora_alpha": 5, "task_type": "CAUSAL_LM"}
    (actor / "lora_train_meta.json").write_text(json.dumps(stated))
    ray_reshard.convert(actor, tmp_path / "adapter", to="peft")
    again = peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "adapter")
    torch.testing.assert_close(logits(again), logits(model))
    ray_reshard.convert(actor, tmp_path / "out", to="hf", merge_lora=True)
    assert_merged(tmp_path / "out", model.merge_and_unload())


def test_the_sweep_has_every_option_of_peft():
    tried = {
        key for case in sweep.options_for("mixtral", tiny_model("mixtral")).values() for key in case
    }
    recorded = {"peft_type", "peft_version", "auto_mapping", "base_model_name_or_path"}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} - tried == recorded


SAMPLE = [
    *(
        "qwen2: tokens under factors",
        "qwen2: grown",
        "qwen2: grown tied copies",
        "qwen2: new tokens",
    ),
    *("llama: init nora", "llama: init pissa_niter_2", "llama: monteclora", "bert: grown head"),
    *("gptj: other tokens", "gpt2: fan_in_fan_out", "nemotron_h: experts with patterns"),
    *("gemma3: convolutions", "bart: other tokens"),
]


@pytest.mark.parametrize("case", [*SAMPLE, *random.Random(0).sample(sorted(sweep.MODELS), 6)])
def test_a_sample_of_the_sweep(tmp_path, case):
    kind, _, name = case.partition(": ")
    options = sweep.options_for(kind, base := sweep.base_model(kind))
    trial = sweep.Trial(
        base, options[name or random.Random(kind).choice(sorted(options))], tmp_path
    )
    outcomes = {trial.outcome(route) for route in trial.ROUTES}
    assert "right" in outcomes or not name


def test_the_list_of_initialisations_that_change_the_base_is_true():
    base = tiny_model("llama")
    options = sweep.options_for("llama", base)
    for value in (*sweep.KEEP_THE_BASE, *set(sweep.CHANGE_THE_BASE) - {"loftq"}):
        after = sweep.adapted(base, options[f"init {value}"]).unload().state_dict()
        is_same = all(torch.equal(after[name], t) for name, t in base.state_dict().items())
        assert is_same == (value in sweep.KEEP_THE_BASE), value


def trained_on(model, folder, **options):
    model = sweep.adapted(model, {"r": 2, "lora_alpha": 5, "target_modules": sweep.QV} | options)
    model.save_pretrained(folder / "adapter")
    return model


def published(folder, **options):
    options = {"adapter": folder / "adapter"} | options
    ray_reshard.convert(folder / "base", folder / "out", to="hf", overwrite=True, **options)
    return loaded(folder / "out")


BERT = {"target_modules": ["query"]}


@pytest.mark.parametrize(
    ("kind", "stored", "head", "labels", "options"),
    [
        ("llama", None, "ForSequenceClassification", 1, {"task_type": "SEQ_CLS"}),
        ("qwen2", None, "ForSequenceClassification", 2, {"modules_to_save": ["score"]}),
        ("qwen2", "Qwen2Model", "ForTokenClassification", 5, {"task_type": "TOKEN_CLS"}),
        ("mixtral", None, "ForSequenceClassification", 3, {"task_type": "SEQ_CLS"} | EXPERTS),
        ("gemma3", None, "ForSequenceClassification", 1, {"task_type": "SEQ_CLS"}),
        (
            "bert",
            "BertForPreTraining",
            "ForSequenceClassification",
            3,
            {"task_type": "SEQ_CLS"} | BERT,
        ),
        ("bert", "BertModel", "ForTokenClassification", 3, {"task_type": "TOKEN_CLS"} | BERT),
        (
            "bert",
            "BertForSequenceClassification",
            "ForSequenceClassification",
            4,
            {"task_type": "SEQ_CLS"} | BERT,
        ),
        (
            "bert",
            "BertForSequenceClassification",
            "ForTokenClassification",
            2,
            {"task_type": "TOKEN_CLS"} | BERT,
        ),
        ("roberta", None, "ForSequenceClassification", 3, {"task_type": "SEQ_CLS"} | BERT),
        ("bert", None, "ForQuestionAnswering", 2, {"task_type": "QUESTION_ANS"} | BERT),
        (
            "t5",
            None,
            "ForSequenceClassification",
            3,
            {"target_modules": ["q"], "modules_to_save": ["classification_head"]},
        ),
    ],
)
def test_a_new_head_takes_the_place_of_the_bases(tmp_path, kind, stored, head, labels, options):
    tiny_model(kind, stored, tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    auto = getattr(transformers, f"AutoModel{head}")
    start = auto.from_pretrained(tmp_path / "base", num_labels=labels, ignore_mismatched_sizes=True)
    model = trained_on(start, tmp_path, **options)
    ours = published(tmp_path)
    assert (type(ours), ours.config.num_labels) == (type(start), labels)
    save_state(model, tmp_path / "run")
    ray_reshard.convert(
        tmp_path / "run", tmp_path / "two", to="hf", merge_lora=True, config=tmp_path / "base"
    )
    assert_merged(tmp_path / "out", merged := model.merge_and_unload())
    assert_merged(tmp_path / "two", merged)


def test_the_labels_beside_an_adapter_follow_and_a_head_that_was_not_saved_is_refused(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    labels = {0: "bad", 1: "fair", 2: "good"}
    start = transformers.LlamaForSequenceClassification.from_pretrained(
        tmp_path / "base", id2label=labels
    )
    trained_on(start, tmp_path)
    with pytest.raises(UnsupportedError, match=r"score\.weight.*modules_to_save"):
        published(tmp_path)
    trained_on(start, tmp_path, task_type="SEQ_CLS").config.save_pretrained(tmp_path / "adapter")
    assert published(tmp_path).config.id2label == labels


@pytest.mark.parametrize("targets", [["c_attn"], ["wte"], ["lm_head"]])
def test_a_base_whose_files_lack_the_prefix_as_those_of_gpt2_do(tmp_path, targets):
    base = tiny_model("gpt2", tie_word_embeddings=True)
    base.transformer.save_pretrained(tmp_path / "base")
    base.config.architectures = ["GPT2LMHeadModel"]
    base.config.save_pretrained(tmp_path / "base")
    model = trained_on(base, tmp_path, target_modules=targets)
    assert_computes_alike(published(tmp_path), model)


@pytest.mark.parametrize(
    "kind", ["llava", "gemma3", "qwen3_5", "qwen3_5_moe", "llama4", "mistral3"]
)
def test_an_adapter_of_the_text_part_finds_it(tmp_path, kind):
    tiny_model(kind).save_pretrained(tmp_path / "base")
    ray_reshard.convert(tmp_path / "base", tmp_path / "text", to="hf", part="text")
    text = loaded(tmp_path / "text")
    options = EXPERTS if any(sweep.is_stack(*pair) for pair in text.named_parameters()) else {}
    options = options | {
        "trainable_token_indices": [4, 100],
        "modules_to_save": ["input_layernorm"],
    }
    model = trained_on(text, tmp_path, **options | {"target_modules": ["q_proj", "lm_head"]})
    ours = published(tmp_path)
    assert_computes_alike(ours, model)
    torch.testing.assert_close(sweep.towers(ours), sweep.towers(loaded(tmp_path / "base")))


@pytest.mark.parametrize("kind", ["llava", "qwen2_5_vl"])
def test_the_text_part_takes_its_share_of_an_adapter_of_the_whole(tmp_path, kind, caplog):
    (base := tiny_model(kind)).save_pretrained(tmp_path / "base")
    model = trained_on(base, tmp_path, target_modules=["q_proj", "qkv", "lm_head"])
    assert_computes_alike(published(tmp_path, part="text"), model)
    assert "adapter_model.safetensors, and not of the part" in caplog.text
    save_state(model, tmp_path / "run")
    options = {"merge_lora": True, "config": tmp_path / "base", "part": "text"}
    ray_reshard.convert(tmp_path / "run", tmp_path / "two", to="hf", **options)
    assert ray_reshard.diff(tmp_path / "out", tmp_path / "two").equal


@pytest.mark.parametrize("file", ["non_lora_trainables.bin", "non_lora_state_dict.bin", "more.pt"])
def test_weights_that_were_trained_beside_the_adapter_arrive(tmp_path, file):
    (base := tiny_model("llava")).save_pretrained(tmp_path / "base")
    model = trained_on(base, tmp_path)
    beside = {
        name: parameter.data.add_(0.1)
        for name, parameter in model.named_parameters()
        if "projector" in name
        or name.endswith("language_model.layers.0.self_attn.q_proj.base_layer.weight")
    }
    torch.save(beside, tmp_path / "adapter" / file)
    torch.save({"last_epoch": 3}, tmp_path / "adapter/scheduler.pt")
    merged = model.merge_and_unload()
    published(tmp_path)
    assert_merged(tmp_path / "out", merged)
    ray_reshard.convert(tmp_path / "adapter", tmp_path / "one file", to="peft")
    again = peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "one file")
    assert_merged(tmp_path / "out", again.merge_and_unload())


def test_a_base_weight_that_the_optimizer_knows_goes_into_the_adapter(tmp_path):
    model = adapted(tmp_path / "base", "llama", {})
    model.get_base_model().model.norm.requires_grad_(True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1)
    model(input_ids=sweep.TOKENS, labels=sweep.TOKENS).loss.backward()
    optimizer.step()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=tmp_path / "run")
    model.peft_config["default"].save_pretrained(tmp_path / "run")
    ray_reshard.convert(tmp_path / "run", tmp_path / "adapter", to="peft")
    assert_computes_alike(published(tmp_path), model)
    assert_computes_alike(published(tmp_path, adapter=tmp_path / "run"), model)


def test_copies_that_were_tied_by_hand_stay_tied(tmp_path):
    options = {"modules_to_save": ["embed_tokens", "lm_head"]}
    model = adapted(tmp_path / "base", "llama", options, 333, tie_word_embeddings=True)
    embedding, head = (
        end.modules_to_save.default
        for end in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    head.weight = embedding.weight
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    ours = published(tmp_path)
    assert ours.config.tie_word_embeddings
    assert_computes_alike(ours, model)


def test_two_adapters_on_one_embedding_both_arrive(tmp_path):
    (base := tiny_model("llama", **UNTIED)).save_pretrained(tmp_path / "base")
    expected = {name: -tensor for name, tensor in base.state_dict().items()}
    for seed in (0, 1):
        model = sweep.adapted(base, {"r": 2, "target_modules": ["embed_tokens"]}, seed)
        model.save_pretrained(tmp_path / str(seed))
        expected = {n: t + expected[n] for n, t in model.merge_and_unload().state_dict().items()}
    ours = published(tmp_path, adapter=[tmp_path / "0", tmp_path / "1"])
    torch.testing.assert_close(ours.state_dict(), expected)


def test_the_advice_for_a_type_that_the_table_lacks_works(tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "image_size": 32}
    transformers.ViTModel(transformers.ViTConfig(**sizes)).save_pretrained(tmp_path / "base")
    start = transformers.ViTForImageClassification.from_pretrained(tmp_path / "base", num_labels=5)
    model = trained_on(start, tmp_path, modules_to_save=["classifier"])
    with pytest.raises(UnsupportedError, match=r"ViTForImageClassification.*as that class"):
        published(tmp_path)
    start.save_pretrained(tmp_path / "base")
    with pytest.raises(UnsupportedError, match="save_original_format=False"):
        published(tmp_path)
    start.save_pretrained(tmp_path / "base", save_original_format=False)
    published(tmp_path)
    assert_merged(tmp_path / "out", model.merge_and_unload())


def test_several_adapters_are_merged_as_peft_merges_one_after_the_other(tmp_path):
    cases = [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["lm_head", "q_proj"]},
    ]
    (model := tiny_model("llama", tie_word_embeddings=True)).save_pretrained(tmp_path / "base")
    for number, options in enumerate(cases):
        model = trained_on(model, tmp_path / str(number), **options).merge_and_unload()
    ours = published(tmp_path, adapter=[tmp_path / f"{n}/adapter" for n in range(3)])
    assert_computes_alike(ours, model)


@pytest.mark.parametrize(
    ("kind", "cases"),
    [
        (
            "qwen2",
            [
                {"r": 3, "use_rslora": True, "rank_pattern": {"v_proj": 5}, "bias": "all"},
                {"target_modules": ["k_proj", "v_proj"], "bias": "all"},
                {"target_modules": r".*[01]\.self_attn\.q_proj", "lora_bias": True, "bias": "all"},
            ],
        ),
        (
            "llama",
            [{"modules_to_save": ["lm_head"], "r": r, "lora_alpha": 16 - r} for r in (1, 4, 2)],
        ),
        (
            "qwen3_moe",
            [
                EXPERTS | {"alpha_pattern": {"down_proj": 1}},
                {"target_parameters": ["experts.gate_up_proj", "gate.weight"], "r": 3},
                {"target_parameters": ["experts.down_proj"], "use_rslora": True},
            ],
        ),
        (
            "llama",
            [{}, {"target_modules": ["embed_tokens", "q_proj"]}, {"target_modules": ["lm_head"]}],
        ),
        ("llava", [{"target_modules": ["patch_embedding", "q_proj"], "r": r} for r in (1, 4, 2)]),
    ],
)
def test_the_mean_of_unlike_adapters_is_the_mean_of_their_updates(tmp_path, kind, cases):
    (base := tiny_model(kind, **UNTIED)).save_pretrained(tmp_path / "base")
    sources, weights, states = [], [1, -0.5, 3], []
    for seed, options in enumerate(cases):
        options = {"r": 2, "lora_alpha": 5, "target_modules": sweep.QV} | options
        model = sweep.adapted(base, options, seed)
        sources.append(tmp_path / str(seed))
        save_state(model, sources[-1]) if seed == 2 else model.save_pretrained(sources[-1])
        states.append(model.merge_and_unload().state_dict())
    ray_reshard.average(sources, tmp_path / "adapter", to="peft", weights=weights)
    mean = {n: sum(w * s[n] for w, s in zip(weights, states, strict=True)) / 3.5 for n in states[0]}
    theirs = peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "adapter")
    for model in (theirs.merge_and_unload(), published(tmp_path)):
        torch.testing.assert_close(model.state_dict(), mean, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"use_dora": True}, "use_dora"),
    ],
)
def test_adapters_whose_mean_needs_the_base_are_refused(tmp_path, options, message):
    for name, own in (("one", {}), ("two", options)):
        trained_on(tiny_model("llama"), tmp_path / name, **own)
    with pytest.raises((LayoutError, UnsupportedError), match=message):
        ray_reshard.average(
            [tmp_path / "one/adapter", tmp_path / "two/adapter"], tmp_path / "out", to="peft"
        )
