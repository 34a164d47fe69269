"""LoRA adapters."""

from ray_reshard.core.checkpoint import Checkpoint


def refuse_unmerged(checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint whose trained weights are in adapters."""
