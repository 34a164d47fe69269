"""The layout file for MaxText, against the arithmetic of MaxText's own converter, in numpy."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import ReshardError
from tests.support.tensors import assert_same_bits, load_whole, save_file

LAYOUT = Path(__file__).parents[2] / "configs/layouts/maxtext-llama3.1.yaml"
WIDTH, HEAD, LAYERS, FFN, VOCABULARY = 4096, 128, 3, 8, 16
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    **{"hidden_size": WIDTH, "head_dim": HEAD, "num_hidden_layers": LAYERS},
    **{"num_attention_heads": 2, "num_key_value_heads": 1},
    **{"intermediate_size": FFN, "vocab_size": VOCABULARY, "tie_word_embeddings": False},
}
# Hugging Face's name, with MaxText's and its shape in one layer.
IN_A_LAYER = {
    "self_attn.q_proj": ("self_attention.query.kernel", (WIDTH, 2, HEAD)),
    "self_attn.k_proj": ("self_attention.key.kernel", (WIDTH, 1, HEAD)),
    "self_attn.v_proj": ("self_attention.value.kernel", (WIDTH, 1, HEAD)),
    "self_attn.o_proj": ("self_attention.out.kernel", (2, HEAD, WIDTH)),
    "mlp.gate_proj": ("mlp.wi_0.kernel", (WIDTH, FFN)),
    "mlp.up_proj": ("mlp.wi_1.kernel", (WIDTH, FFN)),
    "mlp.down_proj": ("mlp.wo.kernel", (FFN, WIDTH)),
    "input_layernorm": ("pre_self_attention_layer_norm.scale", (WIDTH,)),
    "post_attention_layernorm": ("post_self_attention_layer_norm.scale", (WIDTH,)),
}


def times(array, factor):
    return (array.astype(np.float32) * np.float32(factor)).astype(array.dtype)


def both_forms(dtype):
    """Return a model as Hugging Face holds it, and as MaxText does."""
    rng = np.random.default_rng(0)

    def weight(*shape):
        return rng.standard_normal(shape, np.float32).astype(dtype)

    embedding, head, norm = weight(VOCABULARY, WIDTH), weight(VOCABULARY, WIDTH), weight(WIDTH)
    model = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": norm}
    tree = {"token_embedder.embedding": embedding, "decoder.decoder_norm.scale": norm}
    tree["decoder.logits_dense.kernel"] = head.T
    for module, (leaf, shape) in IN_A_LAYER.items():
        layers = []
        for layer in range(LAYERS):
            inputs = 2 * HEAD if "o_proj" in module else shape[0]
            stored = weight(np.prod(shape) // inputs, inputs) if shape[1:] else weight(*shape)
            model[f"model.layers.{layer}.{module}"] = stored
            kernel = stored.T.reshape(shape)
            if module.endswith(("q_proj", "k_proj")):
                kernel = np.stack(np.split(kernel, 2, axis=-1), axis=-1).reshape(shape)
            layers.append(times(kernel, 1 / np.sqrt(HEAD)) if "q_proj" in module else kernel)
        tree[f"decoder.layers.{leaf}"] = np.stack(layers, axis=1)
    return (
        {f"{name}.weight": array for name, array in model.items()},
        {f"params.params.{name}": np.ascontiguousarray(array) for name, array in tree.items()},
    )


def saved(folder, tensors):
    folder.mkdir()
    save_file(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_one_file_serves_both_directions(dtype, tmp_path):
    model, tree = both_forms(dtype)
    base = saved(tmp_path / "base", model)
    ray_reshard.convert(base, tmp_path / "start", to="orbax", layout=LAYOUT)
    assert_same_bits(ray_reshard.load(tmp_path / "start"), tree)

    moments = {f"opt_state.0.mu.{name.removeprefix('params.')}": tree[name] for name in tree}
    state = save_file(tmp_path / "state.safetensors", tree | moments | {"step": np.array(5)})
    ray_reshard.convert(state, step := tmp_path / "checkpoints/5/items", to="orbax")
    ray_reshard.convert(step, tmp_path / "back", to="hf", source_layout=LAYOUT, config=base)
    for name in (name for name in model if "q_proj" in name):
        model[name] = times(times(model[name], 1 / np.sqrt(HEAD)), np.sqrt(HEAD))
    assert_same_bits(load_whole(tmp_path / "back"), model)


@pytest.mark.parametrize(
    ("name", "array", "named"),
    [
        ("self_attn.q_proj.bias", np.ones(4, np.float32), r"q_proj\.bias"),
        ("self_attn.q_proj.weight", np.ones((HEAD, 2 * WIDTH), np.float32), "cannot be reshaped"),
        ("self_attn.q_proj.weight", np.ones((HEAD, WIDTH), np.int32), "cannot be scaled"),
        ("self_attn.q_proj.weight.exp_avg", np.ones((HEAD, WIDTH), np.float32), "optimizer"),
    ],
)
def test_what_maxtext_has_no_place_for_is_refused(name, array, named, tmp_path):
    source = save_file(tmp_path / "a.safetensors", {f"model.layers.0.{name}": array})
    with pytest.raises(ReshardError, match=named):
        ray_reshard.convert(source, tmp_path / "out", to="orbax", layout=LAYOUT)


def test_a_layout_of_several_ranks_does_not_describe_orbax(tmp_path):
    source = save_file(tmp_path / "a.safetensors", {"w": np.ones(4)})
    ray_reshard.convert(source, tmp_path / "tree", to="orbax")
    (layout := tmp_path / "layout.yaml").write_text("{mesh: {tp: 2}, rules: [{match: w}]}")
    with pytest.raises(ReshardError, match="the size 1"):
        ray_reshard.inspect(tmp_path / "tree", source_layout=layout)
