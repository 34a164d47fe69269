"""Zero-centred norms, which multiply by one plus their weight."""

import logging
from typing import Any

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import is_computed
from ray_reshard.core.errors import some_names
from ray_reshard.mapping.block_map import Routes

log = logging.getLogger(__name__)

CENTRING = ("layernorm_zero_centered_gamma", "apply_layernorm_1p")


def saved_centring(saved: dict[str, Any]) -> bool | None:
    """Return None if the arguments do not tell."""
    stated = [saved[name] for name in CENTRING if name in saved]
    return any(stated) if stated else None


def warn_of_shifts(routes: Routes, checkpoint: Checkpoint) -> None:
    if not routes.scope().truth("centred or zero_centred"):
        return
    norms = {name: t for name, t in checkpoint.tensors.items() if t.ndim == 1 and "norm" in name}
    if shifted := [name for name, tensor in norms.items() if is_computed(tensor).any()]:
        dtype = norms[shifted[0]].dtype
        log.warning(
            "Megatron and transformers differ by 1 in the norms %s. In %s, the shift may round a "
            "value that ends further from 0 than it began.%s",
            some_names(shifted, most=2),
            dtype.name,
            " --dtype float32 avoids that." * (dtype.size < 4),
        )
