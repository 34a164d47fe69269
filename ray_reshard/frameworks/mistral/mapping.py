"""From Mistral's and Meta's names to a model's parameters, and from params.json to its config."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.documents import parse_json
from ray_reshard.core.errors import (
    IncompleteCheckpointError,
    LayoutError,
    UnsupportedError,
    some_names,
)
from ray_reshard.core.tensor import Tensor
from ray_reshard.discovery.file_kinds import PARAMS
from ray_reshard.frameworks.mistral.reading import Heads, Size
from ray_reshard.mapping import block_map
from ray_reshard.mapping.block_map import Routes
from ray_reshard.mapping.parameters import from_framework
from ray_reshard.model.building import model_of
from ray_reshard.model.family import Family, required_family
from ray_reshard.ops.changes import changed
from ray_reshard.ops.config import with_config
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)

_BLOCKS = Path(__file__).with_name("blocks.yaml")
_FREQUENCIES = "rope.freqs"
_IGNORED = {"vocab_size", "multiple_of", "ffn_dim_multiplier", "max_batch_size", "model_parallel"}
_LLAMA_3_VOCABULARY = 128_256
_LLAMA_3_TOKENS = {"bos_token_id": 128_000, "eos_token_id": [128_001, 128_008, 128_009]}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_ROPE_FACTORS = {(2048, 16): 32.0, (3072, 28): 32.0}


def imported(checkpoint: Checkpoint, family: Family | None) -> Checkpoint:
    """Return the model's parameters, without params.json, which would mislead vLLM."""
    side_files, url = dict(checkpoint.side_files), checkpoint.url
    params = side_files.pop(PARAMS)
    skipped = checkpoint.skipped | {PARAMS: "config.json takes its place"}
    if _FREQUENCIES in checkpoint.tensors:
        checkpoint = changed(checkpoint, {_FREQUENCIES: {}})
        skipped[_FREQUENCIES] = "the model computes them itself"
    checkpoint = replace(checkpoint, side_files=side_files, skipped=skipped)
    file = checkpoint.sources[params.pieces.source[0]] if params.size else None
    if checkpoint.config is not None and isinstance(file, StoredFile):
        require_agreement(file, checkpoint.config)
    if checkpoint.config is None:
        if not isinstance(file, StoredFile):
            raise UnsupportedError(f"The {PARAMS} of {url} is empty. Give --config.")
        tensors = checkpoint.left_out.tensors | checkpoint.tensors
        checkpoint = with_config(checkpoint, config_of(file, tensors))
    config = checkpoint.config
    family = family or required_family(config, url, "Mistral's row order", UnsupportedError)
    routes = Routes(block_map.load(_BLOCKS), model_of(family, config))
    routes.require_possible(url)
    return from_framework(routes, checkpoint)


# The shapes tell what these decide, or they change nothing that the model computes.
# Llama 3.2's 1B and 3B, by width and depth, were trained with another factor than 8.


class Experts(msgspec.Struct, forbid_unknown_fields=True):
    num_experts: Size
    num_experts_per_tok: Size


class _Params(Heads, kw_only=True):
    n_layers: Size
    hidden_dim: Size | None = None
    """Only Mistral states it."""
    norm_eps: float | None = None
    rope_theta: float | None = None
    use_scaled_rope: bool | None = None
    rope_scaling_factor: float | None = None
    sliding_window: Size | None = None
    max_seq_len: Size | None = None
    max_position_embeddings: Size | None = None
    tied_embeddings: bool | None = None
    moe: Experts | None = None


def config_of(file: StoredFile, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    params = _decode(file)
    embedding = _matrix(tensors, "tok_embeddings.weight", file)
    kind = "Mixtral" if params.moe else "Mistral" if params.hidden_dim else "Llama"
    ffn = params.hidden_dim or _matrix(tensors, "layers.0.feed_forward.w1.weight", file).shape[0]
    is_llama_3 = kind == "Llama" and embedding.shape[0] == _LLAMA_3_VOCABULARY
    config: dict[str, Any] = {
        "architectures": [f"{kind}ForCausalLM"],
        "model_type": kind.lower(),
        "hidden_act": "silu",
        "hidden_size": params.dim,
        "intermediate_size": ffn,
        "num_hidden_layers": params.n_layers,
        "num_attention_heads": params.n_heads,
        "num_key_value_heads": params.n_kv_heads or params.n_heads,
        "head_dim": params.size,
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": bool(params.tied_embeddings),
        "torch_dtype": embedding.dtype.name,
        **(_LLAMA_3_TOKENS if is_llama_3 else {}),
        **({} if kind == "Llama" else {"sliding_window": params.sliding_window}),
    }
    if params.moe:
        config["num_local_experts"] = params.moe.num_experts
        config["num_experts_per_tok"] = params.moe.num_experts_per_tok
    length = 131_072 if params.use_scaled_rope else 8192 if is_llama_3 else 4096
    stated_or_usual = {
        "rms_norm_eps": (params.norm_eps, 1e-5),
        "rope_theta": (params.rope_theta, _usual_theta(params, is_llama_3=is_llama_3)),
        "max_position_embeddings": (
            params.max_position_embeddings or params.max_seq_len,
            length if kind == "Llama" else 32_768,
        ),
    }
    config |= {key: stated or usual for key, (stated, usual) in stated_or_usual.items()}
    assumed = {key: usual for key, (stated, usual) in stated_or_usual.items() if not stated}
    if params.use_scaled_rope:
        factor = params.rope_scaling_factor or _ROPE_FACTORS.get((params.dim, params.n_layers), 8.0)
        config["rope_scaling"] = _LLAMA_3_ROPE | {"factor": factor}
        assumed |= {} if params.rope_scaling_factor else {"rope_scaling.factor": factor}
    if assumed:
        log.warning(
            "Unchecked: %s does not give all of config.json, so it has the usual values: %s. To be "
            "sure, give --config.",
            *(file.url, assumed),
        )
    return dict(sorted(config.items()))


def _usual_theta(params: _Params, *, is_llama_3: bool) -> float:
    """Return what the makers' own code takes where params.json is silent."""
    if params.hidden_dim:
        return 1e4 if params.sliding_window and not params.moe else 1e6
    return 5e5 if is_llama_3 else 1e4


def require_agreement(file: StoredFile, config: Mapping[str, Any]) -> None:
    """No shape shows these, and the heads decide the order of the rows of q and k."""
    stated = parse_json(file.read_all(), dict[str, Any], file.url)
    rope = config.get("rope_parameters")
    given = {**config, **(rope if isinstance(rope, dict) else {})}
    for theirs, ours in {"n_heads": "num_attention_heads", "rope_theta": "rope_theta"}.items():
        if stated.get(theirs) and given.get(ours) not in (None, stated[theirs]):
            raise LayoutError(
                f"The config has {ours}={given[ours]!r}, but {file.url} has {theirs}="
                f"{stated[theirs]!r}. Give the config of this model, or correct one of the two."
            )


def _decode(file: StoredFile) -> _Params:
    data = file.read_all()
    stated = parse_json(data, dict[str, Any], file.url)
    known = {*_IGNORED, *_Params.__struct_fields__}
    unknown = [key for key, value in stated.items() if value and key not in known]
    # transformers' Llama has neither.
    unknown += [
        key for key in ("sliding_window", "moe") if stated.get(key) and not stated.get("hidden_dim")
    ]
    if unknown:
        raise UnsupportedError(
            f"{file.url} has {some_names(unknown)}, from which no config.json can be made. "
            "Give the Hugging Face model's with --config."
        )
    return parse_json(data, _Params, file.url)


def _matrix(tensors: Mapping[str, Tensor], name: str, file: StoredFile) -> Tensor:
    if name not in tensors or tensors[name].ndim != 2:
        raise IncompleteCheckpointError(
            f"The weights beside {file.url} lack the matrix {name!r}. Fetch all their files."
        )
    return tensors[name]
