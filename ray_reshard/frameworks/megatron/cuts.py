"""How tensor parallelism cuts each of Megatron's tensors, as blocks.yaml says beside its name."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache

from ray_reshard.frameworks.megatron import BLOCKS
from ray_reshard.frameworks.megatron.keys import TOWER

# Any norm is whole, also where it is a part of a linear layer.
_NORM = re.compile(r"([\w.]*(_layernorm\.|\.layer_norm_)|decoder\.final_norm\.)(weight|bias)")
# `singleton_local_shards` stores the gate as `_w` and the up projection as `_v`.
_HALF = re.compile(r"(?<=_fc1\.)(weight|bias)_[wv]$")


@lru_cache(maxsize=4096)
def tensor_parallel_axis(leaf: str) -> int | None:
    """Return the axis of one layer's tensor that is cut, if one is known to be."""
    return _axes().get(_HALF.sub(r"\1", leaf).removeprefix(TOWER))


@lru_cache(maxsize=4096)
def is_known(leaf: str) -> bool:
    return _HALF.sub(r"\1", leaf) in _axes() or _NORM.fullmatch(leaf) is not None


def is_first_linear(leaf: str) -> bool:
    """Whether it holds the gate's rows and then those of the up projection, if it is gated."""
    return leaf.endswith(("linear_fc1.weight", "linear_fc1.bias"))


@cache
def _axes() -> dict[str, int | None]:
    """A bias is cut if its weight's rows are."""
    axes: dict[str, int | None] = {}
    for name, axis in _named_cuts():
        weight = name.replace("{n}.", "").replace("*", "weight")
        axes[weight.replace(".weight", ".bias")] = None if axis else axis
        axes[weight] = axis
    return axes


def _named_cuts() -> Iterator[tuple[str, int | None]]:
    from ray_reshard.mapping.block_map import OWN, load

    block_map = load(BLOCKS)
    for rules in block_map.blocks.values():
        for rule in rules if isinstance(rules, list) else [rules]:
            for step in rule.steps:
                targets = step.get("to", [])
                for target in targets if isinstance(targets, list) else [targets]:
                    if target.startswith(OWN):
                        yield target.removeprefix(OWN), step.get("cut")
