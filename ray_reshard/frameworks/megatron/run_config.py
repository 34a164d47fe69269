"""Reading and writing `run_config.yaml`, which Megatron-Bridge saves in place of `args`."""

from typing import Any

from ray_reshard.core.documents import MAX_YAML_BYTES, parse_yaml
from ray_reshard.core.errors import IncompleteCheckpointError
from ray_reshard.storage.store import StoredFile

NAME = "run_config.yaml"

# It holds the fields of the model's config, and the trainer's arguments spell some otherwise.
ARGUMENT_OF_FIELD = {
    "layernorm_epsilon": "norm_epsilon",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "seq_length": "max_position_embeddings",
}
_SAID_IF_OFF = ("swiglu", "store_param_remainders", "muon_split_qkv")
_OF_OTHER_SECTIONS = {
    "ddp": ("fp8_param_gather", "fp4_param_gather", "use_megatron_fsdp"),
    "optimizer": (
        "optimizer",
        "use_precision_aware_optimizer",
        *("optimizer_cpu_offload", "store_param_remainders", "main_params_dtype"),
        *("muon_nesterov", "muon_num_ns_steps", "muon_coefficient_type", "muon_tp_mode"),
        *("muon_scale_mode", "muon_extra_scale_factor"),
        *("muon_split_qkv", "muon_split_qkv_per_head", "muon_split_mla_qkv"),
    ),
    "tokenizer": ("tokenizer_type", "vocab_size"),
}
_GROUPING = ("decoupled_lr", "rmsnorm_weight_decay_mult", "apply_wd_to_qk_layernorm")
_FIELD_OF_ARGUMENT = {argument: field for field, argument in ARGUMENT_OF_FIELD.items()}
_CONFIGS = "megatron.core.transformer.transformer_config"
_MODELS = "megatron.training.models.gpt"
_OF_THE_MODEL = (
    *("vocab_size", "seq_length", "position_embedding_type", "rotary_base", "rotary_percent"),
    *("rope_scaling", "rope_scaling_factor", "seq_len_interpolation_factor"),
)
_ONLY_ARGUMENTS = (
    *("swiglu", "group_query_attention", "untie_embeddings_and_output_weights"),
    *("tokenizer_type", "consumed_train_samples", "no_save_rng", "no_save_optim"),
)


def with_run_config(arguments: dict[str, Any], file: StoredFile) -> dict[str, Any]:
    """The file wins, as it does in the trainer. What either has switched on stays on."""
    data = file.read_all(MAX_YAML_BYTES)
    # Nothing states its length, so what cannot be read may be a save in progress.
    sections = parse_yaml(data, dict[str, Any], file.url, IncompleteCheckpointError)
    if not isinstance(model := sections.get("model"), dict):
        raise IncompleteCheckpointError(f"{file.url} describes no 'model'. Copy the file again.")
    found: dict[str, Any] = {}
    for section, names in _OF_OTHER_SECTIONS.items():
        if isinstance(fields := sections.get(section), dict):
            found |= {name: _plain(fields[name]) for name in names if name in fields}
    found |= _of_model(model, found)
    if "max_position_embeddings" in arguments or "max_position_embeddings" in model:
        found["max_position_embeddings"] = _plain(model.get("max_position_embeddings"))
    if arguments.get("pipeline_model_parallel_layout"):  # The file has only its class's name.
        found.pop("pipeline_model_parallel_layout", None)
    stated = {name: value for name, value in found.items() if value or name in _SAID_IF_OFF}
    if isinstance(fields := sections.get("optimizer"), dict):
        stated |= {name: _plain(fields[name]) for name in _GROUPING if fields.get(name)}
    return found | arguments | stated


def _of_model(model: dict[Any, Any], others: dict[str, Any]) -> dict[str, Any]:
    nested = model.get("transformer")
    fields = model | (nested if isinstance(nested, dict) else {})
    found = {
        ARGUMENT_OF_FIELD.get(name, name): _plain(value)
        for name, value in fields.items()
        if type(name) is str and name != "transformer" and not name.startswith("_")
    }
    if function := found.pop("activation_func", None):
        found["swiglu"] = str(function).endswith("silu") and bool(found.get("gated_linear_unit"))
        found["squared_relu"] = str(function).endswith("squared_relu")
        found["quick_geglu"] = str(function).endswith("quick_gelu")
    if "share_embeddings_and_output_weights" in found:
        tied = found.pop("share_embeddings_and_output_weights")
        found["untie_embeddings_and_output_weights"] = not tied
    if found.get("num_query_groups"):
        found["group_query_attention"] = True
    if found.get("should_pad_vocab") and found.get("vocab_size"):
        found["unpadded_vocab_size"] = found["vocab_size"]
    elif ("should_pad_vocab" in found or nested or others.get("vocab_size")) and (
        "vocab_size" in found
    ):
        found["padded_vocab_size"] = found.pop("vocab_size")
    return found


def _plain(value: Any, depth: int = 0) -> Any:
    """An object becomes its name. YAML's aliases can make a list that has no end."""
    if type(value) is dict:
        return str(value.get("_name_") or value.get("_target_") or "<object>") if value else None
    if type(value) is list and depth < 2 and len(value) <= 1024:
        return [_plain(item, depth + 1) for item in value]
    return value if value is None or type(value) in (bool, int, float, str) else "<object>"


def written(arguments: dict[str, Any], *, has_optimizer: bool) -> bytes:
    """Return the sections that loaders read. The model is whole: each sets its own degrees."""
    import yaml

    fields = {
        _FIELD_OF_ARGUMENT.get(name, name): value
        for name, value in arguments.items()
        if name not in _ONLY_ARGUMENTS and (value or name.startswith("add_"))
    }
    model = {name: fields.pop(name) for name in _OF_THE_MODEL if name in fields}
    if is_latent := fields.get("multi_latent_attention"):
        fields = {"q_lora_rank": None, "rotary_base": model.get("rotary_base", 10000)} | fields
    dtype = "bfloat16" if fields.get("bf16") else "float16" if fields.get("fp16") else "float32"
    transformer = fields | {
        "_target_": f"{_CONFIGS}.{'MLA' if is_latent else ''}TransformerConfig",
        "activation_func": _named("torch.nn.functional.silu"),
        "gated_linear_unit": True,
        "rotary_interleaved": False,
        "params_dtype": _named(f"torch.{dtype}"),
        "pipeline_dtype": _named(f"torch.{dtype}"),
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
    }
    model |= {
        "_builder_": f"{_MODELS}.GPTModelBuilder",
        "_target_": f"{_MODELS}.GPTModelConfig",
        "share_embeddings_and_output_weights": not arguments["untie_embeddings_and_output_weights"],
        "should_pad_vocab": True,
        "transformer": transformer,
    }
    saving = {"save_optim": has_optimizer, "save_rng": False, "fully_parallel_save": False}
    return yaml.safe_dump({"checkpoint": saving, "model": model}).encode()


def _named(target: str) -> dict[str, Any]:
    return {"_call_": False, "_target_": target}
