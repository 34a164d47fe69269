"""Megatron-Core's conventions, in both directions."""

from ray_reshard.transform.trainers.megatron.exporting import to_hugging_face
from ray_reshard.transform.trainers.megatron.target import arrange

__all__ = ["arrange", "to_hugging_face"]
