"""The names and conventions of trainers."""

import re

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.transform.wrappers import unwrapped

_TORCHTITAN = re.compile(
    r"(_orig_mod\.)?layers\.\d+\.(_\w+\.)*"
    r"(attention\.(qkv_linear|w[qkvo])|feed_forward\.w\d+|(attention|ffn)_norm)\."
)
# InternLM2's own names are those above with `model.` in front, but its attention is `wqkv`.
_QUERIES = re.compile(r"layers\.\d+\.attention\.(qkv_linear|wq)\.")


def to_hugging_face(checkpoint: Checkpoint, *, own_preset: bool = False) -> Checkpoint:
    """Return the checkpoint under Hugging Face's names, if it follows a trainer's.

    torchtitan is known by its names alone, and a user's own preset may describe just those.
    """
    if checkpoint.naming == "megatron":
        from ray_reshard.transform.trainers import megatron

        return megatron.to_hugging_face(checkpoint)
    if not own_preset and _has_torchtitans_names(checkpoint):
        from ray_reshard.transform.trainers import torchtitan

        return torchtitan.to_hugging_face(checkpoint)
    return checkpoint


def _has_torchtitans_names(checkpoint: Checkpoint) -> bool:
    """Many models have a `tok_embeddings`, so without a config that alone shows nothing."""
    if checkpoint.config is not None and "tok_embeddings.weight" in checkpoint.tensors:
        return True
    return any(map(_is_in_a_layer, checkpoint.tensors))


def _is_in_a_layer(name: str) -> bool:
    if _TORCHTITAN.match(name):
        return True
    return ".attention." in name and any(map(_QUERIES.match, unwrapped(name)))
