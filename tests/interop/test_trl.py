"""TRL's trainers run for a few steps, and what they save is published."""

import json

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

from tests.support.adapter_sweep import assert_computes_alike, loaded
from tests.support.command import run
from tests.support.tiny_models import tiny_model

WORDS = ["<unk>", "<s>", "</s>", *(f"w{number}" for number in range(125))]
TEXTS = [" ".join(WORDS[start : start + 3 + start % 5]) for start in range(3, 19)]
PAIRS = {
    "prompt": TEXTS,
    "chosen": [f" {text}" for text in TEXTS[::-1]],
    "rejected": [" w9 w8"] * 16,
}
TEMPLATE = "{% for m in messages %}<turn> {{ m.content }} </s> {% endfor %}"
TRAINERS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig, {"text": TEXTS}, "CAUSAL_LM"),
    "dpo": (trl.DPOTrainer, trl.DPOConfig, PAIRS, "CAUSAL_LM"),
    "reward": (trl.RewardTrainer, trl.RewardConfig, PAIRS, "SEQ_CLS"),
}


def save_tokenizer(folder, added=()):
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>")
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    if added:
        tokenizer.add_tokens(list(added))
        tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def trained(folder, name, lora, *, is_tied, **settings):
    """Return the model after four steps. Steps 2 and 4 are saved in `run`."""
    sizes = {"vocab_size": len(WORDS), "pad_token_id": None, "tie_word_embeddings": is_tied}
    tiny_model("llama", **sizes).save_pretrained(folder / "base")
    save_tokenizer(folder / "base")
    kind, config, data, task = TRAINERS[name]
    settings |= {"max_steps": 4, "save_steps": 2, "learning_rate": 0.02, "use_cpu": True}
    settings |= {"bf16": False, "report_to": [], "per_device_train_batch_size": 4}
    trainer = kind(
        model=str(folder / "base"),
        args=config(output_dir=str(folder / "run"), disable_tqdm=True, **settings),
        train_dataset=datasets.Dataset.from_dict(data),
        peft_config=None if lora is None else peft.LoraConfig(r=2, task_type=task, **lora),
    )
    trainer.train()
    return trainer.model.eval()


def assert_published(folder, model):
    """In a padded batch, a reward model must find the end of each text."""
    ours = loaded(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(TEXTS[:4], padding=True, return_tensors="pt", return_token_type_ids=False)
    with torch.no_grad():
        torch.testing.assert_close(
            ours(**batch).logits, model(**batch).logits, rtol=1e-3, atol=1e-3
        )
    assert_computes_alike(ours, model)
    return ours


@pytest.mark.parametrize("lora", [None, {"target_modules": "all-linear"}], ids=["full", "lora"])
@pytest.mark.parametrize("name", TRAINERS)
def test_the_last_step_of_a_run_is_published(tmp_path, name, lora):
    model = trained(tmp_path, name, lora, is_tied=True)
    source = [tmp_path / "base", "--adapter", tmp_path / "run"] if lora else [tmp_path / "run"]
    run("convert", source[0], tmp_path / "out", "--to", "hf", *source[1:])
    ours = assert_published(tmp_path / "out", model)
    assert type(ours) is type(model.get_base_model() if lora else model)


@pytest.mark.parametrize("name", ["sft", "reward"])
def test_a_chat_template_that_adds_tokens(tmp_path, name):
    save_tokenizer(tmp_path / "chat", ["<turn>", "<tool>"])
    model = trained(tmp_path, name, {}, is_tied=False, chat_template_path=str(tmp_path / "chat"))
    job = {
        "source": "base",
        "adapter": "run/checkpoint-{step}",
        "targets": [{"path": "out/{step}", "to": "hf"}],
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    run("run", tmp_path / "job.yaml")
    assert assert_published(tmp_path / "out/4", model).config.vocab_size > len(WORDS)
    assert (tmp_path / "out/4/chat_template.jinja").read_text() == TEMPLATE
