"""Checking a given config against what Megatron saved."""

from typing import Any

from ray_reshard.core.errors import LayoutError
from ray_reshard.frameworks.megatron import rope
from ray_reshard.frameworks.megatron.facts import EXPERT_COUNTS, GROUPS, Trained, is_grouped


def require_agreement(trained: Trained, config: dict[str, Any]) -> None:
    given = {"tie_word_embeddings": False} | config | rope.rope_in(config)
    experts = next((config[key] for key in EXPERT_COUNTS if key in config), None)
    given |= dict.fromkeys(EXPERT_COUNTS, experts)
    if trained.has_experts and not is_grouped(*map(config.get, GROUPS)):
        given |= dict.fromkeys(GROUPS, 1)
    if trained.latent and not config.get("rope_interleave", True):
        raise _disagreement(trained, "rope_interleave", False, True)
    if config.get("hidden_act", "silu") != "silu" and trained.args.num_layers:
        raise _disagreement(trained, "hidden_act", config["hidden_act"], "silu")
    for key, value in trained.facts.items():
        if given.get(key) not in (None, value):
            raise _disagreement(trained, key, given[key], value)
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if trained.window() not in (None, window):
        raise _disagreement(trained, "sliding_window", window, trained.window())
    trained.require_same_experts()
    trained.warn_of_latent_norms(trained.facts)


def _disagreement(trained: Trained, key: str, given: object, saved: object) -> LayoutError:
    return LayoutError(
        f"The config has {key}={given!r}, but {trained.url} was trained with {saved!r}. Give "
        "the --config of this model, or correct that key in a copy of it."
    )
