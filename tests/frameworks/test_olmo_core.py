"""A step that OLMo-core saved, with its settings changed in the ways that no shape shows."""

import json
import shutil

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import ReshardError
from tests.support.shared import shared_path
from tests.support.tensors import assert_same_bits, load_file, load_whole

MIXER = "block.sequence_mixer."
YARN = {"_CLASS_": "olmo_core.nn.rope.YaRNRoPEScalingConfig", "factor": 4, "old_context_len": 64}
STEPWISE = {"_CLASS_": "olmo_core.nn.rope.StepwiseRoPEScalingConfig", "factor": 32}
WINDOWS = {f"force_full_attention_on_{end}_layer": False for end in ("first", "last")}


@pytest.fixture
def case():
    return shared_path("cases/olmo-core")


def step_with(case, folder, changes=()):
    step = shutil.copytree(case / "src", folder / "run/step10", copy_function=shutil.copyfile)
    settings = json.loads((step / "config.json").read_text())
    for path, value in dict(changes).items():
        *outer, key = path.split(".")
        inner = settings["model"]
        for name in outer:
            inner = inner[name]
        inner[key] = value
    (step / "config.json").write_text(json.dumps(settings))
    return step


def published(source, folder, **options):
    ray_reshard.convert(source, folder / "out", to="hf", **options)
    return load_whole(folder / "out"), json.loads((folder / "out/config.json").read_text())


def test_the_config_is_made_from_the_settings_of_the_latest_whole_step(case, tmp_path):
    step = step_with(case, tmp_path)
    shutil.copytree(step, step.with_name("step20"), ignore=shutil.ignore_patterns(".metadata"))
    tensors, config = published(step.parent, tmp_path)
    assert_same_bits(tensors, load_file(case / "expected.safetensors"))
    expected = json.loads((case / "base/config.json").read_text())
    expected |= expected["rope_parameters"] | {"head_dim": 8, "rope_scaling": None}
    assert config.items() <= expected.items()
    assert config.keys() >= {"architectures", "rms_norm_eps", "rope_theta"}


def test_windows_make_it_olmo_3(case, tmp_path):
    step = step_with(case, tmp_path, {f"{MIXER}sliding_window": WINDOWS | {"pattern": [5]}})
    _, config = published(step, tmp_path)
    assert config["architectures"] == ["Olmo3ForCausalLM"]
    assert (config["sliding_window"], config["layer_types"]) == (5, ["sliding_attention"])


def test_a_llama_with_the_complex_rotary_embedding(case, tmp_path):
    changes = {"block.name": "default", f"{MIXER}qk_norm": None, f"{MIXER}rope.name": "complex"}
    tensors, config = published(step_with(case, tmp_path, changes), tmp_path, exclude="*[qk]_norm*")
    expected, layer = load_file(case / "expected.safetensors"), "model.layers.0."
    assert config["model_type"] == "llama"
    rows = [head + row for head in (0, 8) for row in (0, 2, 4, 6, 1, 3, 5, 7)]
    query, first_norm = f"{layer}self_attn.q_proj.weight", f"{layer}input_layernorm.weight"
    np.testing.assert_array_equal(tensors[query], expected[query][rows])
    np.testing.assert_array_equal(
        tensors[first_norm], expected[f"{layer}post_attention_layernorm.weight"]
    )


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        (f"{MIXER}rope.theta", 10_000, "differ in rope_theta"),
        (f"{MIXER}rope.scaling", YARN, "differ in rope_type"),
        (f"{MIXER}rope.scaling", STEPWISE, "differ in rope_type"),
        (f"{MIXER}n_heads", 4, "differ in num_attention_heads"),
        (f"{MIXER}sliding_window", WINDOWS | {"pattern": [5]}, "differ in model_type"),
        (f"{MIXER}rope", None, "without a rotary embedding"),
        (f"{MIXER}clip_qkv", 8, "clip_qkv"),
        (f"{MIXER}n_heads", "many", "n_heads"),
        ("block.name", "default", "'default' blocks"),
        ("block.layer_norm.name", "default", "other norms"),
        ("block.feed_forward.activation", "gelu_tanh", "SwiGLU"),
        ("block.attention_residual_alpha", 0.5, "residual_alpha"),
        ("lm_head.layer_norm.eps", 0.1, "epsilon"),
        ("embed_scale", 4, "embed_scale"),
    ],
)
def test_a_model_that_would_compute_otherwise_is_refused(key, value, named, case, tmp_path):
    step = step_with(case, tmp_path, {key: value})
    with pytest.raises(ReshardError, match=named):
        published(step, tmp_path, config=case / "base")
    assert "model.embeddings.weight" in ray_reshard.load(step)


def test_a_scaling_that_is_not_translated_needs_a_config(case, tmp_path):
    with pytest.raises(ReshardError, match="--config"):
        published(step_with(case, tmp_path, {f"{MIXER}rope.scaling": STEPWISE}), tmp_path)


def test_the_weights_alone_are_published_with_a_warning(case, tmp_path, caplog):
    tensors, _ = published(case / "src/model_and_optim", tmp_path, config=case / "base")
    assert_same_bits(tensors, load_file(case / "expected.safetensors"))
    assert "Unchecked" in caplog.text
