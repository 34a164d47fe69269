"""What every rank saves alike: the arguments, the iteration and other plain values."""

from dataclasses import replace
from typing import Any

from ray_reshard.containers.pickles.objects import Global, Instance
from ray_reshard.containers.pickles.state import flatten, plain_value
from ray_reshard.containers.torch.saved import is_tensor
from ray_reshard.containers.torch.saving import resaved
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import DamagedCheckpointError
from ray_reshard.frameworks.megatron.keys import ARGUMENTS, COMMON_FILE, COMMON_ITEM, ONLY_IN_COMMON

KEPT_ARGUMENTS = "source_args"
"""Where arguments are kept that are too few for the trainer to hold against its own."""
# The trainer and slime take these arguments for granted.
_ALWAYS = {
    **dict.fromkeys(("num_experts", "q_lora_rank", "kv_channels", "num_query_groups")),
    **dict.fromkeys(("tokenizer_type", "mtp_num_layers")),
    "make_vocab_size_divisible_by": 128,
}


def saved_arguments(state: dict[Any, Any], url: str) -> dict[str, Any]:
    """Return them as plain values. A dtype, an enum or another object becomes a mere name."""
    saved = state.get(ARGUMENTS) or state.get(KEPT_ARGUMENTS) or {}
    fields = saved.fields if type(saved) is Instance else saved
    if type(fields) is not dict:
        raise DamagedCheckpointError(
            f"{url} holds 'args' that are no namespace. Check that Megatron saved this file."
        )
    return _plain(fields, url)


def _plain(fields: dict[Any, Any], url: str) -> dict[str, Any]:
    plain_value(fields, url)  # Bounds the work of all the calls below together.
    arguments = {}
    for name, value in fields.items():
        is_plain, plain = plain_value(value, url)
        if type(name) is str:
            named = type(value) in (Global, Instance)
            arguments[name] = plain if is_plain else str(value) if named else "<object>"
    return arguments


def namespace(arguments: dict[str, Any]) -> Instance:
    """Return the arguments as the trainer saves them."""
    fields: dict[str, Any] = _ALWAYS | arguments
    if "norm_epsilon" in fields:  # As 0.21 calls it.
        fields.setdefault("layernorm_epsilon", fields["norm_epsilon"])
    if type(fields.get("window_size")) is list:
        fields["window_size"] = tuple(fields["window_size"])
    return Instance(Global("argparse", "Namespace"), state=fields, new=True)


def add_values(checkpoint: Checkpoint, state: dict[Any, Any], url: str) -> None:
    others = {key: value for key, value in state.items() if key not in (ARGUMENTS, KEPT_ARGUMENTS)}
    flat = flatten(others, url, is_tensor)
    checkpoint.values.update(flat.values)
    checkpoint.paths.update(flat.paths)
    checkpoint.skipped.update(dict.fromkeys([*flat.skipped, *flat.tensors], ONLY_IN_COMMON))


def with_common(checkpoint: Checkpoint, state: dict[Any, Any]) -> Checkpoint:
    """Return the checkpoint with another common state, which is saved anew."""
    opaque = {name: item for name, item in checkpoint.opaque.items() if name != COMMON_ITEM}
    opaque[COMMON_FILE] = checkpoint.literal(COMMON_FILE, resaved(state))
    return replace(checkpoint, opaque=opaque, training=replace(checkpoint.training, common=state))
