"""Megatron's checkpoints of a small model, made from whole arrays with plain numpy."""

import json
from itertools import product

import numpy as np

from tests.support.tensors import random_bits, save_file
from tests.support.torch_files import Named, save, save_dcp, saved

LAYERS, HIDDEN, HEADS, GROUPS, HEAD, FFN, VOCABULARY, PADDED, EXPERTS = (
    4,
    12,
    4,
    2,
    4,
    10,
    21,
    24,
    4,
)
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": GROUPS,
    "head_dim": HEAD,
    "intermediate_size": FFN,
    "vocab_size": VOCABULARY,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}
ARGUMENTS = {
    "num_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "group_query_attention": True,
    "num_query_groups": GROUPS,
    "kv_channels": HEAD,
    "vocab_size": VOCABULARY,
    "norm_epsilon": 1e-5,
    "rotary_base": 10000,
    "rotary_interleaved": False,
    "use_rope_scaling": False,
    "params_dtype": Named("torch.float32"),
}
TRACKER = "latest_checkpointed_iteration.txt"


def hugging_face_model(*, experts=False):
    """A Llama, or a Mixtral."""
    layer = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.q_proj": (HEADS * HEAD, HIDDEN),
        "self_attn.k_proj": (GROUPS * HEAD, HIDDEN),
        "self_attn.v_proj": (GROUPS * HEAD, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEADS * HEAD),
    }
    for gate, up, down in _feed_forwards(experts):
        layer |= {gate: (FFN, HIDDEN), up: (FFN, HIDDEN), down: (HIDDEN, FFN)}
    if experts:
        layer["block_sparse_moe.gate"] = (EXPERTS, HIDDEN)
    shapes = {f"model.layers.{n}.{name}": layer[name] for n in range(LAYERS) for name in layer}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, HIDDEN))
    shapes["model.norm"] = (HIDDEN,)
    return {f"{name}.weight": random_bits(shapes[name], seed=n) for n, name in enumerate(shapes)}


def _feed_forwards(experts):
    if not experts:
        return [("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")]
    return [[f"block_sparse_moe.experts.{n}.w{w}" for w in (1, 3, 2)] for n in range(EXPERTS)]


def save_hugging_face(folder, tensors, **changes):
    save_file(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def local_layer(model, number, tp=(0, 1), ep=(0, 1)):
    """One rank's part of a layer, under the names that Transformer Engine gives it."""

    def whole(name):
        return model[f"model.layers.{number}.{name}.weight"]

    def mine(array, axis=0):
        return np.split(array, tp[1], axis)[tp[0]]

    q, k, v = (np.split(whole(f"self_attn.{name}_proj"), GROUPS) for name in "qkv")
    qkv = np.concatenate([part for group in zip(q, k, v, strict=True) for part in group])
    layer = {
        "self_attention.linear_qkv.layer_norm_weight": whole("input_layernorm"),
        "self_attention.linear_qkv.weight": mine(qkv),
        "self_attention.linear_proj.weight": mine(whole("self_attn.o_proj"), 1),
    }
    experts = f"model.layers.{number}.block_sparse_moe.gate.weight" in model
    if experts:
        layer["mlp.router.weight"] = whole("block_sparse_moe.gate")
    norm = "pre_mlp_layernorm.weight" if experts else "mlp.linear_fc1.layer_norm_weight"
    layer[norm] = whole("post_attention_layernorm")
    for n, (gate, up, down) in enumerate(np.split(np.array(_feed_forwards(experts)), ep[1])[ep[0]]):
        name = f"mlp.experts.linear_fc%d.weight{n}" if experts else "mlp.linear_fc%d.weight"
        layer[name % 1] = np.concatenate([mine(whole(gate)), mine(whole(up))])
        layer[name % 2] = mine(whole(down), 1)
    return layer


def padded(array, rows=PADDED):
    return np.concatenate([array, np.zeros((rows - len(array), HIDDEN), array.dtype)])


def stacked_model(model, rows=PADDED):
    """The tensors of a dense model's `torch_dist`."""
    layers = [local_layer(model, number) for number in range(LAYERS)]
    return {
        "embedding.word_embeddings.weight": padded(model["model.embed_tokens.weight"], rows),
        **{f"decoder.layers.{key}": np.stack([one[key] for one in layers]) for key in layers[0]},
        "decoder.final_layernorm.weight": model["model.norm.weight"],
        "output_layer.weight": padded(model["lm_head.weight"], rows),
    }


def _common(arguments):
    return {"args": Named("argparse.Namespace")(state=ARGUMENTS | arguments), "iteration": 3}


def save_distributed(folder, tensors, arguments=None, *, item=False, state=None, others=None):
    """With `item`, the common state is inside the distributed checkpoint."""
    step, common = folder / "iter_0000003", _common(arguments or {}) | (state or {})
    others = (others or {}) | ({"common_state/shard_0_1": saved([common])} if item else {})
    chunks = {name: (array.shape, [((0,) * array.ndim, array)]) for name, array in tensors.items()}
    save_dcp(step, chunks, others)
    if not item:
        save(step / "common.pt", common)
    (step / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    (folder / TRACKER).write_text("3")
    return folder


def save_rank_folders(folder, model, arguments=None, *, tp=1, ep=1, stages=((LAYERS,),), edit=None):
    """`stages` has, for each virtual stage, the number of layers on each pipeline rank."""
    pp = len(stages[0])
    degrees = {"tensor": tp, "pipeline": pp, "expert": ep}
    stated = {f"{name}_model_parallel_size": degree for name, degree in degrees.items()}
    firsts = np.cumsum([0, *np.ravel(stages)]).tolist()
    for t, p, e in product(range(tp), range(pp), range(ep)):
        state = _common(stated | (arguments or {}))
        for virtual in range(len(stages)):
            at = virtual * pp + p
            chunk = state[f"model{virtual}" if len(stages) > 1 else "model"] = {}
            for local, number in enumerate(range(firsts[at], firsts[at + 1])):
                layer = local_layer(model, number, (t, tp), (e, ep))
                chunk |= {f"decoder.layers.{local}.{name}": layer[name] for name in layer}
            embedding, head = (
                np.split(padded(model[f"{name}.weight"]), tp)[t]
                for name in ("model.embed_tokens", "lm_head")
            )
            if at == 0:
                chunk["embedding.word_embeddings.weight"] = embedding
            if at == len(firsts) - 2:
                chunk["decoder.final_layernorm.weight"] = model["model.norm.weight"]
                chunk |= {"output_layer.weight": head, "output_layer._extra_state": None}
        name = f"mp_rank_{t:02}" + f"_{p:03}" * (pp > 1) + f"_{e:03}" * (ep > 1)
        if edit:
            edit(name, state)
        save(folder / "iter_0000003" / name / "model_optim_rng.pt", state)
    (folder / TRACKER).write_text("3")
    return folder
