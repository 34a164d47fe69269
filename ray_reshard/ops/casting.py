"""Changes of dtype. The copy kernel does the rounding."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import is_computed
from ray_reshard.core.dtypes import BY_NAME, DTYPES, DType
from ray_reshard.core.errors import UnsupportedError, UsageError
from ray_reshard.core.parameter import Parameters
from ray_reshard.core.sources import ZEROS
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.wrappers import may_be_training_state
from ray_reshard.ops.changes import Changes, Tensors
from ray_reshard.ops.config import with_config

_SPELLINGS = {
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float32": ("fp32", "f32", "float"),
    "float64": ("fp64", "f64", "double"),
}
_CONFIG_KEYS = ("dtype", "torch_dtype")


def parse_dtype(text: str) -> DType:
    spelling = text.strip().lower().removeprefix("torch.")
    for name, others in _SPELLINGS.items():
        if spelling in (name, *others):
            return BY_NAME[name]
    raise UsageError(f"Cannot cast to {text!r}. Choose bf16, fp16, fp32 or fp64.")


def cast_checkpoint(
    checkpoint: Checkpoint, dtype: DType, stays_float32: Callable[[str], bool]
) -> Checkpoint:
    """What --dtype does: cast the weights and moments, and say so in the config."""
    tensors, states = checkpoint.tensors, checkpoint.parameters.states

    def stays(name: str) -> bool:
        state, tensor = states.get(name), tensors[name]
        if (
            (state.is_count or state.is_summary)
            if state
            else tensor.size == 1 and may_be_training_state(name)
        ):
            return True
        return tensor.dtype.name == "float32" and stays_float32(state.owner if state else name)

    names = [name for name in castable(tensors, tensors) if not stays(name)]
    tensors = {**tensors, **{name: cast(name, tensors[name], dtype) for name in names}}
    return with_dtype_in_config(replace(checkpoint, tensors=tensors), dtype)


def cast_named(names: Iterable[str], tensors: Tensors, dtype: DType) -> Changes:
    return {name: {name: cast(name, tensors[name], dtype)} for name in castable(names, tensors)}


def castable(names: Iterable[str], tensors: Tensors) -> list[str]:
    """Leave out integers, quantised weights and their scales."""
    is_scale = Parameters(tensors).is_scale
    return [name for name in names if tensors[name].dtype.name in _SPELLINGS and not is_scale(name)]


def cast(name: str, tensor: Tensor, dtype: DType) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    rows = tensor.pieces.table[~is_computed(tensor), :3].tolist()
    for stored in {DTYPES[code] for source, _, code in rows if source != ZEROS}:
        if stored is not tensor.dtype and stored.size >= tensor.dtype.size:
            raise UnsupportedError(
                f"Tensor {name!r} would be rounded from {stored} to {tensor.dtype} and then cast "
                f"to {dtype}, but one pass casts once. Keep one cast, or convert in two runs."
            )
    return replace(tensor, dtype=dtype)


def with_dtype_in_config(checkpoint: Checkpoint, dtype: DType) -> Checkpoint:
    if checkpoint.config is None:
        return checkpoint
    config = _restated(checkpoint.config, dtype.name)
    # The classes of other libraries take every key of their config for an argument.
    if not config.keys() & _CONFIG_KEYS and config.keys() & {"model_type", "architectures"}:
        config["dtype"] = dtype.name
    return with_config(checkpoint, config)


def misstated_dtype(checkpoint: Checkpoint) -> tuple[str, str] | None:
    """Return the config's dtype and that of most of the weights, if they differ."""
    stated = next(filter(None, map((checkpoint.config or {}).get, _CONFIG_KEYS)), None)
    sizes = Counter[str]()
    for tensor in checkpoint.tensors.values():
        sizes[tensor.dtype.name] += tensor.size
    usual = max(sizes, key=sizes.__getitem__, default="")
    is_untrue = isinstance(stated, str) and stated != usual and usual in _SPELLINGS
    return (str(stated), usual) if is_untrue else None


def _restated(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The parts of a composite model, such as `text_config`, each state a dtype too."""
    restated = config | dict.fromkeys(config.keys() & _CONFIG_KEYS, dtype)
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config") and "quant" not in key:
            restated[key] = _restated(value, dtype)
    return restated
