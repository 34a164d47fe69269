"""Megatron-Bridge and slime read what is written, and every setting of Megatron 0.21 is known."""

import json
import pickle

import pytest
import torch

import ray_reshard
from ray_reshard.frameworks.megatron import arguments, run_config
from tests.support.megatron_runs import run_script
from tests.support.tiny_models import tiny_model

TOKENS = [[3, 14, 15, 9, 26, 5, 35, 8]]
LLAMA_3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
MODELS = {
    "llama": {
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, **LLAMA_3}
    },
    "mistral": {"sliding_window": 3},
    "qwen2": {"tie_word_embeddings": True},
    "mixtral": {},
    "qwen2_moe": {"norm_topk_prob": False},
    "qwen3_moe": {"norm_topk_prob": True},
}


def last_line(text):
    return json.loads(text.splitlines()[-1])


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("releases"), {}
    for name, changes in MODELS.items():
        models[name] = tiny_model(name, **changes)
        models[name].save_pretrained(folder / f"{name}-hf")
        ray_reshard.convert(folder / f"{name}-hf", folder / name, to="megatron")
    return {name: (model, folder / name / "release") for name, model in models.items()}


@pytest.fixture(scope="module")
def bridge_logits(releases):
    folders = [folder for _, folder in releases.values()]
    logits = last_line(run_script("megatron_bridge.py", json.dumps(TOKENS), *folders))
    return dict(zip(releases, map(torch.tensor, logits), strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_bridge_builds_the_model_from_run_config_alone(releases, bridge_logits, name):
    with torch.no_grad():
        expected = releases[name][0].eval()(torch.tensor(TOKENS)).logits
    actual = bridge_logits[name][..., : expected.shape[-1]]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_what_slime_reads_is_there(releases):
    model, folder = releases["qwen3_moe"]
    args = torch.load(folder / "common.pt", weights_only=False)["args"]
    config = model.config
    assert (args.num_layers, args.num_experts) == (config.num_hidden_layers, config.num_experts)
    assert (args.num_query_groups, args.kv_channels) == (
        config.num_key_value_heads,
        model.model.layers[0].self_attn.head_dim,
    )
    assert (args.vocab_size, args.q_lora_rank) == (config.vocab_size, None)
    assert pickle.loads((folder / ".metadata").read_bytes()).storage_meta.load_id is None


def test_every_setting_of_the_release_is_read_refused_or_harmless():
    """A new one belongs in harmless.yaml, in `requires` of settings.yaml, or in `Arguments`."""
    translated = {"transformer", "activation_func", "share_embeddings_and_output_weights"}
    names = set(last_line(run_script("megatron_settings.py"))) - translated
    names = {run_config.ARGUMENT_OF_FIELD.get(name, name) for name in names}
    assert len(names) > 900
    assert sorted(n for n in names - arguments.understood() if not arguments.is_listed(n)) == []
