"""Rows past the config's vocabulary: a trainer's padding, or tokens that training added."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray_reshard.core import remap
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.errors import LayoutError, some_names
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.tokenizer import largest_token
from ray_reshard.ops.changes import changed
from ray_reshard.ops.config import with_config

log = logging.getLogger(__name__)

# Tensor parallelism pads to a multiple of this at least, and its padding need not stay zero.
_PADDING_UNIT = 8
_REMEDY = "Keep the rows with --keep-vocab, or put the training's own config beside the weights."


def without_padding(checkpoint: Checkpoint, axes: Mapping[str, int], size: int) -> Checkpoint:
    """Trim tensors to `size` on their axes, where what goes is known to be no token's."""
    tensors, checks = checkpoint.tensors, list(checkpoint.comparisons)
    first, rows = next((name, tensors[name].shape[axis]) for name, axis in axes.items())
    if (largest := largest_token(checkpoint)) >= size:
        raise LayoutError(
            f"Tensor {first!r} of {checkpoint.url} has {rows} entries, the config has a vocab_size "
            f"of {size}, and the tokenizer has the id {largest}: training added tokens. {_REMEDY}"
        )
    for name, axis in axes.items() if rows % _PADDING_UNIT or not checkpoint.may_be_padded else ():
        rest = remap.narrow(tensors[name], axis, size, tensors[name].shape[axis])
        problem = (
            f"Tensor {name!r} of {checkpoint.url} has {tensors[name].shape[axis]} entries, and "
            f"those past the config's vocabulary of {size} are not zero, so training may have "
            f"added tokens. {_REMEDY} If they are padding, add a 'trim' transform."
        )
        checks.append(Comparison(rest, Tensor.zeros(rest.shape, rest.dtype), problem))
    log.info(
        "Trimmed %s from %d entries to the %d of the config's vocabulary.",
        *(some_names(axes), rows, size),
    )
    changes = {n: {n: remap.narrow(tensors[n], axis, 0, size)} for n, axis in axes.items()}
    return changed(replace(checkpoint, comparisons=checks), changes)


def with_vocabulary(checkpoint: Checkpoint, old: int, new: int) -> Checkpoint:
    """A composite model's config states it for the text model, and may state it at the top too."""

    def restated(config: dict[str, Any]) -> dict[str, Any]:
        return {
            key: restated(value) if isinstance(value, dict) else value
            for key, value in config.items()
        } | ({"vocab_size": new} if config.get("vocab_size") == old else {})

    log.info("The config's vocab_size is now %d, not %d, as the weights have it.", new, old)
    return with_config(checkpoint, restated(checkpoint.config or {}))
