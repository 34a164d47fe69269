"""Applying the scales of fp8 weights."""

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import DType


def dequantize(checkpoint: Checkpoint, dtype: DType) -> Checkpoint:
    return checkpoint
