"""The names and conventions of trainers."""

from ray_reshard.core.checkpoint import Checkpoint


def to_hugging_face(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint under Hugging Face's names, if it follows a trainer's."""
    return checkpoint
