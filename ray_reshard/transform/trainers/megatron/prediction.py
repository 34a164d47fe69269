"""The weights that layers for multi-token prediction share with their model."""

import re
from collections.abc import Collection
from typing import Any

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_PREDICTING_LAYER = re.compile(r"(model\.layers\.\d+\.)eh_proj\.weight")


def shared_weights(names: Collection[str], config: dict[str, Any]) -> dict[str, str]:
    """Return the copies that DeepSeek stores and Megatron does not, each with its original."""
    head = _EMBEDDING if config.get("tie_word_embeddings") else _HEAD
    originals = {"embed_tokens.weight": _EMBEDDING, "shared_head.head.weight": head}
    return {
        match[1] + copy: original
        for match in filter(None, map(_PREDICTING_LAYER.fullmatch, names))
        for copy, original in originals.items()
        if original in names
    }
