"""peft's names: those of a model that is being trained, and those of a saved adapter."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import sources_of
from ray_reshard.core.errors import UnsupportedError, some_names
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.wrappers import is_training_state, unwrapped

PREFIX = "base_model.model."

_FACTOR = re.compile(
    r"(?P<module>.+)\.(?P<factor>lora_(embedding_)?[AB]|lora_magnitude_vector)"
    r"(\.(?!weight$|bias$)(?P<adapter>[^.]+))?(\.weight|(?P<bias>\.bias))?"
)
_COPY = re.compile(r"\.modules_to_save\.(?P<adapter>[^.]+)(?=\.)")
_VARIANT = re.compile(r"\.(lora_\w+|trainable_tokens_delta)(\.|$)")
_INNER = re.compile(r"\.(base_layer|original_module)(?=\.|$)")
_PREFIX = re.compile(r"(?<![^.])base_model\.model\.")


@dataclass(frozen=True, slots=True)
class Adapter:
    """Names are those of the plain model, but for `base_layer`, by which peft nests adapters."""

    url: str
    factors: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """By module, then by such a name as `lora_A` or `lora_B.bias`."""
    whole: dict[str, Tensor] = field(default_factory=dict)
    """What was trained or saved in full, and takes the place of the base's."""
    copies: frozenset[str] = frozenset()
    """Those of them whose names showed that they were trained as `modules_to_save`."""
    saved_with: Checkpoint | None = None
    """The checkpoint of a saved adapter, whose side files are later than the base's."""

    @staticmethod
    def of_saved(url: str, tensors: Mapping[str, Tensor]) -> "Adapter":
        factors: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        whole, adapters, copies = {}, set(), set()
        for name, tensor in tensors.items():
            if match := _FACTOR.fullmatch(own := _own(name)):
                factors[match["module"]][match["factor"] + (match["bias"] or "")] = tensor
            else:
                match = _COPY.search(own)
                whole[_COPY.sub("", own)] = tensor
                copies |= {_COPY.sub("", own)} if match else set()
            adapters |= {match["adapter"]} if match and match["adapter"] else set()
        if len(adapters) > 1:
            raise UnsupportedError(
                f"{url} holds the adapters {some_names(sorted(adapters))}, and which of them count "
                "would be a guess. Leave all but one out with --exclude."
            )
        return Adapter(url, dict(factors), whole, frozenset(copies))

    def saved(self) -> dict[str, Tensor]:
        """Return the tensors under the names of adapter_model.safetensors."""
        return {
            f"{PREFIX}{module}.{factor}{'.weight' * (factor in ('lora_A', 'lora_B'))}": tensor
            for module, factors in self.factors.items()
            for factor, tensor in factors.items()
        } | {PREFIX + name: tensor for name, tensor in self.whole.items()}


def adapter_names(checkpoint: Checkpoint) -> list[str]:
    """Return those of a model's tensors that its adapter adds to the base."""
    states = checkpoint.parameters.states
    names = (name for name in checkpoint.tensors if name not in states)
    return [name for name in names if _FACTOR.fullmatch(name) or _COPY.search(name)]


def holds_base(checkpoint: Checkpoint) -> bool:
    """Whether it is a model in training, and not an adapter that was saved alone."""
    for number in sources_of([*checkpoint.tensors.values()][:1]):
        if checkpoint.sources[number].url.rpartition("/")[2].startswith("adapter_model."):
            return False
    inner = (n for n in checkpoint.tensors if not (n.endswith("bias") or _FACTOR.fullmatch(n)))
    wrapped = {name.partition(".base_layer.")[0] for name in inner}
    matches = filter(None, map(_FACTOR.fullmatch, adapter_names(checkpoint)))
    return all(match["module"].partition(".base_layer")[0] in wrapped for match in matches)


def trained_names(checkpoint: Checkpoint, bias: object) -> list[str]:
    """Return those that peft would save. `bias` is its setting of that name."""
    states = checkpoint.parameters.states
    names = [n for n in checkpoint.tensors if n not in states and not is_training_state(n)]
    if not holds_base(checkpoint):
        return names
    if more := [n for n in names if _VARIANT.search(n) and not _FACTOR.fullmatch(n)]:
        raise UnsupportedError(
            f"{checkpoint.url} has {some_names(more)}, of a kind of adapter that is not known. "
            "Load the checkpoint with its trainer, and save the adapter with peft."
        )
    ending = {"all": "bias", "lora_only": ".base_layer.bias"}.get(str(bias))
    biases = [n for n in names if ending and n.endswith(ending) and ".original_module." not in n]
    return list(dict.fromkeys([*adapter_names(checkpoint), *biases]))


def plain(name: str) -> str:
    """Return a name as it would be without peft. Other wrappers stay."""
    return _PREFIX.sub("", _INNER.sub("", name), count=1)


def _own(name: str) -> str:
    name = next(unwrapped(name))
    return name[match.end() :] if (match := _PREFIX.search(name)) else name
