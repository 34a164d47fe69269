"""Keeping config.json true to the tensors."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from ray_reshard.core.checkpoint import CONFIG, Checkpoint
from ray_reshard.sharding.scales import quantization_settings

log = logging.getLogger(__name__)

MODELOPT, MODELOPT_FILE = "modelopt", "hf_quant_config.json"

_IDLE = {"transformers_version", "_name_or_path"}
_QUANTISATION = ("quantization_config", "compression_config")
_MOST_NAMED = 20
# These keys concern training, storage or decoding, and leave a forward pass as it is.
_NOT_COMPUTED = re.compile(
    r"_.*|.*_version|(torch_)?dtype|architectures|auto_map|use_cache|cache_implementation"
    r"|(quantization|compression)_config|expert_dtype|tie_word_embeddings|pretraining_tp"
    r"|(bos|eos|pad|sep|unk|forced_\w+)_token_id|max_(position_embeddings|length|window_layers)"
    r"|.*(dropout|pdrop|layerdrop|drop_path_rate|jitter_noise|loss_coef|loss_alpha)(_prob|_rate)?"
    r"|init\w*_(range|std|factor)|output_\w+s|return_dict|gradient_checkpointing|unsloth_\w+"
    r"|label2id|problem_type|task_specific_params|finetuning_task|do_sample|temperature|top_[kp]"
)
_ROPE = ("rope_scaling", "rope_parameters")
_USUAL_THETA = 10000
_LAYER_KINDS = ("full_attention", "sliding_attention")


def with_config(checkpoint: Checkpoint, config: dict[str, Any]) -> Checkpoint:
    """Return the checkpoint with this config. A file that says the same is kept byte for byte."""
    if config == checkpoint.config and CONFIG in checkpoint.side_files:
        return checkpoint
    return checkpoint.with_json_file(CONFIG, config)


def warn_of_differences(own: dict[str, Any], given: dict[str, Any], url: str) -> None:
    if differences := list(_differences(own, given, "")):
        more = len(differences) - _MOST_NAMED
        log.warning(
            "The config of %s is used, and not that of --config, which differs in %s%s.",
            *(url, ", ".join(differences[:_MOST_NAMED]), f" and {more} more" * (more > 0)),
        )


def _differences(own: dict[str, Any], given: dict[str, Any], path: str) -> Iterator[str]:
    """Keys that both have come first: a key that one lacks is mostly a default spelled out."""
    for key in sorted(
        (own | given).keys() - _IDLE, key=lambda k: (k not in own or k not in given, k)
    ):
        ours, theirs = own.get(key), given.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _differences(ours, theirs, f"{path}{key}.")
        elif ours != theirs:
            is_short = len(text := f" ({theirs!r} there, {ours!r} here)") < 80
            yield path + key + text * is_short


def computing_differences(one: dict[str, Any], other: dict[str, Any], path: str = "") -> list[str]:
    """Describe each setting by which two configs compute differently with the same weights.

    A key that only one has is taken for a default that it spells out.
    """
    one, other, found = _as_computed(one), _as_computed(other), []
    for key in (key for key in one if key in other and not _NOT_COMPUTED.fullmatch(key)):
        if isinstance(one[key], dict) and isinstance(other[key], dict):
            found += computing_differences(one[key], other[key], f"{path}{key}.")
        elif one[key] != other[key]:
            found.append(f"{path}{key} ({one[key]!r:.60} and {other[key]!r:.60})")
    return found


def _as_computed(config: dict[str, Any]) -> dict[str, Any]:
    """Spell one way what releases of transformers spell in several, and what silence means."""
    plain = {key: value for key, value in config.items() if key not in _ROPE}
    if labels := plain.pop("id2label", None):
        plain |= {} if "LABEL_0" in str(labels) else {"id2label": labels}
    if "hidden_size" not in config:
        return plain
    for stated in filter(None, map(config.get, _ROPE)):
        plain |= stated if isinstance(stated, dict) else {}
    kind = plain.pop("rope_type", None) or plain.get("type") or "default"
    plain |= {"rope_type": kind, "type": None}
    if any(isinstance(plain.get(kind), dict) for kind in _LAYER_KINDS):
        del plain["rope_type"]  # Each kind of layer has its own.
    else:
        plain.setdefault("rope_theta", _USUAL_THETA)
    if kind in ("dynamic", "longrope"):
        plain["length of the rotary table"] = config.get("max_position_embeddings")
    if config.get("use_sliding_window") is False:
        plain["sliding_window"] = None
    return plain


def is_described_as_quantised(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config or {}
    return unquantised(config) != config or MODELOPT_FILE in checkpoint.side_files


def stated_quantisation(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the config's settings, or else those of ModelOpt's own file, as vLLM does.

    ModelOpt's releases nest them or not, and name the method in several ways or not at all.
    """
    settings = quantization_settings(checkpoint.config) or checkpoint.json_file(MODELOPT_FILE)
    inner = settings.get("quantization")
    flat = settings | inner if isinstance(inner, dict) else settings
    method = str(flat.get("quant_method") or MODELOPT * ("quant_algo" in flat))
    return flat | {"quant_method": MODELOPT} if method.startswith(MODELOPT) else settings


def unquantised(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: unquantised(value) if isinstance(value, dict) and key.endswith("_config") else value
        for key, value in config.items()
        if key not in _QUANTISATION or value is None
    }


def is_of_diffusers(config: dict[str, Any] | None) -> bool:
    return "_class_name" in (config or {}) and "model_type" not in (config or {})
