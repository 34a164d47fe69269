"""The names and conventions of trainers."""

import re

from ray_reshard.core.checkpoint import Checkpoint

_TORCHTITAN = re.compile(
    r"(_orig_mod\.)?(tok_embeddings\.weight|layers\.\d+\.(_\w+\.)*"
    r"(attention\.(qkv_linear|w[qkvo])|feed_forward\.w\d+|(attention|ffn)_norm)\.)"
)


def to_hugging_face(checkpoint: Checkpoint, *, own_preset: bool = False) -> Checkpoint:
    """Return the checkpoint under Hugging Face's names, if it follows a trainer's.

    torchtitan is known by its names alone, and a user's own preset may describe just those.
    """
    if checkpoint.naming == "megatron":
        from ray_reshard.transform.trainers import megatron

        return megatron.to_hugging_face(checkpoint)
    if not own_preset and any(map(_TORCHTITAN.match, checkpoint.tensors)):
        from ray_reshard.transform.trainers import torchtitan

        return torchtitan.to_hugging_face(checkpoint)
    return checkpoint
