"""A Llama of the width that MaxText's layout file states, and the arithmetic of its converter."""

import json
from pathlib import Path

import numpy as np

from tests.support.tensors import save_file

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
