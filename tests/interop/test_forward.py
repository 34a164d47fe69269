"""The shards compute the model: logits from rank files against transformers on the original."""

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.families import MIXTURES, TOKENS, logits, tiny_model
from tests.support.models import Bench
from tests.support.parallel_forward import decoder_logits, gpt2_logits

# Some lie on either side of a cut through the vocabulary.
REAL_TOKENS = torch.tensor([[1, 504, 3575, 282, 16383, 16384, 12564, 12565, 32768, 49151, 314]])


def published(name):
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    return folder, model.config, logits(model, REAL_TOKENS)


def rank_files(tmp_path, source, **options):
    return sorted(Bench(tmp_path).convert(source, **options).glob("*rank-*.safetensors"))


@pytest.fixture(scope="module")
def smol():
    return published("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize("options", [{}, {"fuse": True}, {"to": "vllm"}], ids=str)
def test_smollm2_on_three_ranks(tmp_path, smol, options):
    folder, config, expected = smol
    files = rank_files(tmp_path, folder, tp=3, **options)
    if options.get("to") == "vllm":
        files = [with_tied_embedding(file) for file in files]
    actual = decoder_logits(files, config, REAL_TOKENS[0], tp=3)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


def with_tied_embedding(file):
    tensors = load_file(file)
    return {"model.embed_tokens.weight": tensors["lm_head.weight"], **tensors}


def test_gpt2_on_four_ranks(tmp_path):
    folder, config, expected = published("openai-community/gpt2")
    actual = gpt2_logits(rank_files(tmp_path, folder, tp=4), config, REAL_TOKENS[0])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    ("family", "degrees"),
    [
        *((name, {"tp": 4, "pp": 2}) for name in ("llama", "mistral", "qwen2", "qwen3", "phi3")),
        *((name, {"ep": 4}) for name in MIXTURES),
        *((name, {"ep": 2, "tp": 4, "pp": 2}) for name in MIXTURES),
    ],
    ids=str,
)
def test_tiny_models(tmp_path, family, degrees, fuse):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "source")
    files = rank_files(tmp_path, tmp_path / "source", fuse=fuse, **degrees)
    tp, ep = degrees.get("tp", 1), degrees.get("ep", 1)
    actual = decoder_logits(files, model.config, TOKENS[0], tp=tp, ep=ep)
    torch.testing.assert_close(actual, logits(model), atol=1e-5, rtol=1e-4)
