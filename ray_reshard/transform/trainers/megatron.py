"""Megatron-Core's conventions."""

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.layout.arrangement import Arrangement
from ray_reshard.transform.request import Request


def arrange(checkpoint: Checkpoint, request: Request) -> Arrangement:
    return Arrangement.on_one_rank(checkpoint)
