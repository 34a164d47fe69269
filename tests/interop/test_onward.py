"""The commands of the guide to llama.cpp, the Hub and SGLang, run with those programs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, snapshot_download
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.command import run
from tests.support.hub_uploads import receiving_hub
from tests.support.manual import ROOT, commands, examples
from tests.support.tiny_models import tiny_model

MERGE, LLAMA_CPP, HUB, PUBLISH, SGLANG = map(commands, examples("docs/guides/onward.md", "sh"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def output_of(program, *arguments, cwd, **settings):
    assert Path(program).exists(), f"{program} is missing. Run make test-interop."
    done = subprocess.run(
        [program, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | settings,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def value_of(option, words):
    return words[words.index(option) + 1]


def with_random_adapter(model, folder):
    torch.manual_seed(0)
    tuned = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


def greedy_text(model, tokenizer, words):
    prompt = tokenizer(value_of("-p", words), return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=int(value_of("-n", words)), do_sample=False)
    return tokenizer.decode(tokens[0], skip_special_tokens=True).strip()


def test_llama_cpp_continues_a_prompt_as_transformers_does(tmp_path):
    to_gguf, complete, quantise = LLAMA_CPP
    environment = ROOT / ".venv-llama-cpp"
    (tmp_path / "llama.cpp").symlink_to(environment / "llama.cpp")
    source = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    before = greedy_text(model, tokenizer, complete)
    tuned = with_random_adapter(model, tmp_path / "my-adapter")
    expected = greedy_text(tuned, tokenizer, complete)
    assert expected != before

    run("convert", source, "base-model", "--to", "megatron", "--tp", 3, cwd=tmp_path)
    run(*MERGE[0], cwd=tmp_path)
    output_of(environment / "converter/bin/python", *to_gguf, cwd=tmp_path, HF_HUB_OFFLINE="1")
    text = output_of(environment / "bin/llama-completion", *complete, "-t", "1", cwd=tmp_path)
    assert text.strip() == expected

    output_of(environment / "bin/llama-quantize", *quantise, "1", cwd=tmp_path)
    whole, small = ((tmp_path / name).stat().st_size for name in quantise[:2])
    assert small < whole / 2


@pytest.mark.parametrize(
    ("job", "relation", "base"),
    [
        ("convert {0} model --quantize int8", "quantized", "lab/first"),
        ("convert {0} model --adapter my-adapter", "finetune", "lab/first"),
        ("average {0} {1} model", "merge", ["lab/first", "lab/second"]),
    ],
    ids=["quantized", "finetune", "merge"],
)
def test_the_hub_receives_the_model_and_its_card_and_nothing_else(tmp_path, job, relation, base):
    sources = [tmp_path / f"models--lab--{name}/snapshots/1" for name in ("first", "second")]
    for seed, source in enumerate(sources):
        tiny_model("llama", seed=seed).save_pretrained(source)
        (source / "README.md").write_text("---\nlicense: mit\n---\n\n# A tiny model\n")
    with_random_adapter(tiny_model("llama"), tmp_path / "my-adapter")
    run(*(word.format(*sources) for word in job.split()), "--to", "hf", cwd=tmp_path)
    assert any((tmp_path / "model/.ray-reshard").iterdir())

    with receiving_hub() as hub:
        output_of(
            Path(sys.executable).with_name("hf"),
            *HUB[0],
            cwd=tmp_path,
            HF_ENDPOINT=hub.endpoint,
            HF_HOME=str(tmp_path / "home"),
            HF_TOKEN="hf_test",
            HF_HUB_OFFLINE="0",
            HF_HUB_DISABLE_XET="1",
            HF_HUB_DISABLE_TELEMETRY="1",
            HF_HUB_DISABLE_UPDATE_CHECK="1",
        )

    names = ("README.md", "config.json", "generation_config.json", "model.safetensors")
    assert hub.files == {name: (tmp_path / "model" / name).read_bytes() for name in names}
    card = ModelCard(hub.files["README.md"].decode()).data.to_dict()
    assert card == {"license": "mit", "base_model": base, "base_model_relation": relation}


def share_of_rank(weights, rank, ranks):
    """Return the parameters that SGLang should hold, from those of transformers' live model."""

    def cut(tensor, axis):
        return tensor.chunk(ranks, axis)[rank]

    def fused(name, *parts):
        return torch.cat([cut(weights[name.replace(parts[0], part)], 0) for part in parts])

    held = {}
    for name, tensor in weights.items():
        module = name.removesuffix(".weight").rpartition(".")[2]
        if module == "q_proj":
            held[name.replace(module, "qkv_proj")] = fused(name, module, "k_proj", "v_proj")
        elif module == "gate_proj":
            held[name.replace(module, "gate_up_proj")] = fused(name, module, "up_proj")
        elif name.endswith("experts.gate_up_proj"):
            halves = [cut(half, 1) for half in tensor.chunk(2, 1)]
            held[name.replace(module, "w13_weight")] = torch.cat(halves, 1)
        elif name.endswith("experts.down_proj"):
            held[name.replace(module, "w2_weight")] = cut(tensor, 2)
        elif module in ("o_proj", "down_proj"):
            held[name] = cut(tensor, 1)
        elif module in ("embed_tokens", "lm_head"):
            held[name] = cut(tensor, 0)
        elif module not in ("k_proj", "v_proj", "up_proj"):
            held[name] = tensor
    return held


def test_each_rank_of_sglang_loads_its_share_of_the_source(tmp_path):
    _, module, *options = SGLANG[0]
    assert module == "sglang.launch_server"
    sizes = {"vocab_size": 256, "num_key_value_heads": 2, "tie_word_embeddings": False}
    models = {tmp_path / kind: tiny_model(kind, **sizes) for kind in ("llama", "qwen3_moe")}
    jobs = {}
    for folder, model in models.items():
        model.bfloat16().save_pretrained(folder / "source")
        run("convert", "source", "megatron-run", "--to", "megatron", "--tp", 2, cwd=folder)
        run(*PUBLISH[0], cwd=folder)
        jobs[str(folder)] = [str(folder / word) if word == "model" else word for word in options]

    output_of(
        ROOT / ".venv-sglang/bin/python",
        ROOT / "tests/interop/scripts/sglang_peer.py",
        json.dumps(jobs),
        cwd=tmp_path,
        SGLANG_USE_CPU_ENGINE="1",
        SGLANG_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
        TORCHDYNAMO_DISABLE="1",
    )

    ranks = int(value_of("--tp", options))
    for folder, model in models.items():
        for rank in range(ranks):
            held = load_file(folder / f"rank-{rank}.safetensors")
            expected = share_of_rank(model.state_dict(), rank, ranks)
            torch.testing.assert_close(held, expected, rtol=0, atol=0)
