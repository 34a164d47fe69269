"""An adapter's tensors, sorted by peft's names: those of a model in training, or of a saved one."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ray_reshard.compute.adapters.files import PREFIX, required_settings, saved_folder
from ray_reshard.compute.adapters.settings import (
    Settings,
    changed_base,
    parse_settings,
    require_plain_update,
)
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.errors import UnsupportedError, some_names
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.wrappers import is_training_state, unwrapped
from ray_reshard.model.findings import misfit_vocabulary
from ray_reshard.ops.changes import renamed, without

LINEAR = ("lora_A", "lora_B")
EMBEDDING = ("lora_embedding_A", "lora_embedding_B")
MAGNITUDES, BIAS = "lora_magnitude_vector", "lora_B.bias"

# In a model that is being trained, the adapter's own name follows each of these.
_FACTOR = re.compile(
    r"(?P<module>.+)\.(?P<factor>lora_(embedding_)?[AB]|lora_magnitude_vector)"
    r"(\.(?!weight$|bias$)(?P<adapter>[^.]+))?(\.weight|(?P<bias>\.bias))?"
)
_TOKENS = re.compile(
    r"(?P<module>.+)\.token_adapter\.trainable_tokens_(delta|(?P<original>original))"
    r"(\.(?P<adapter>[^.]+))?"
)
_COPY = re.compile(r"(?P<module>.+?)\.modules_to_save\.(?P<rest>.+)")
_VARIANT = re.compile(r"(?P<module>.+?)\.(?P<kind>lora_\w+)(\.(?P<rest>.+))?")

_INNER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")
_PREFIX = re.compile(rf"(?<![^.]){re.escape(PREFIX)}")
_DEFAULT_NAME = "default"
_ONLY_FOR_TRAINING = (".lora_velora_", ".lora_monteclora_")


@dataclass(frozen=True, slots=True)
class Adapter:
    """All that a run with peft has trained.

    Names are those of the live model, and keep the modules by which peft wraps it: see `plain`.
    """

    url: str
    document: dict[str, Any]
    """adapter_config.json as it was read."""
    settings: Settings
    factors: dict[str, dict[str, Tensor]]
    """By module, then by such a name as `lora_A` or `lora_B.bias`."""
    copies: dict[str, Tensor]
    """The tensors of `modules_to_save`. peft copies such a module, and so ends its ties."""
    weights: dict[str, Tensor]
    """The base's own weights that were saved too: trained biases, or resized embeddings."""
    tokens: dict[str, Tensor]
    """By module, the rows of `trainable_token_indices`."""
    others: dict[str, Tensor]
    """The further tensors of LoRA's variants."""
    saved_with: Checkpoint | None = None
    """The checkpoint of a saved adapter, whose side files are later than the base's."""
    place: Callable[[str], str] = str
    """Gives a name its place in the base, if only one of the two is a composite model."""

    @staticmethod
    def of(
        checkpoint: Checkpoint, *, run: Checkpoint | None = None, base: Checkpoint | None = None
    ) -> "Adapter":
        """Return a saved adapter, or what must be saved of a model in training.

        `run` is the checkpoint with its optimizer's state, if that has been left out since.
        `base` is the model that training began from.
        """
        if not adapter_names(checkpoint):
            raise UnsupportedError(
                f"{checkpoint.url} has no tensor that peft names lora_A or lora_B. If it was "
                "saved under ZeRO-3 or FSDP, give the trainer's own checkpoint of all ranks."
            )
        names = _weight_names(checkpoint)
        if holds_base(checkpoint):
            own = {*adapter_names(checkpoint), *_changed_in_base(run or checkpoint, base)}
            names = [name for name in names if name in own]
        return replace(_sorted(checkpoint, names), saved_with=checkpoint)

    def require_mergeable(self, *, with_base: bool) -> None:
        """`with_base` says that the weights which it was trained on were saved with it."""
        require_plain_update(self.document, self.url)
        if not (with_base or self.settings.keeps_base):
            raise changed_base(self.settings, self.url)
        if unknown := [n for n in self.others if not any(k in n for k in _ONLY_FOR_TRAINING)]:
            raise UnsupportedError(
                f"{self.url} has {some_names(unknown)}, of a kind of adapter that is not known. "
                "Merge it with peft's merge_and_unload() instead."
            )
        for module, factors in self.factors.items():
            if factors.keys() - {MAGNITUDES, BIAS} not in ({*LINEAR}, {*EMBEDDING}):
                raise self.refusal(module, f"has {sorted(factors)}, and lacks a factor")
            if (MAGNITUDES in factors) != self.settings.use_dora:
                raise self.refusal(module, f"contradicts use_dora: {self.settings.use_dora}")

    def pair(self, module: str) -> tuple[Tensor, Tensor]:
        """Return a module's A and B."""
        factors = self.factors[module]
        down, up = LINEAR if LINEAR[0] in factors else EMBEDDING
        return factors[down], factors[up]

    def whole(self) -> dict[str, Tensor]:
        """Return what takes the place of the base's tensors, under plain names."""
        return {plain(name): tensor for name, tensor in (self.weights | self.copies).items()}

    def names(self) -> list[str]:
        """Return the plain names of the modules and tensors that it changes."""
        return [*map(plain, (*self.factors, *self.tokens)), *self.whole()]

    def keeping(self, is_kept: Callable[[str], bool]) -> "Adapter":
        """Return it with only some of `names`."""
        kinds = ("factors", "copies", "weights", "tokens")
        kept: dict[str, Any] = {
            kind: {n: value for n, value in getattr(self, kind).items() if is_kept(plain(n))}
            for kind in kinds
        }
        return replace(self, **kept)

    def saved(self) -> dict[str, Tensor]:
        """Return the tensors under the names of adapter_model.safetensors."""
        factors = {
            f"{module}.{factor}{'.weight' * (factor in LINEAR)}": tensor
            for module, factors in self.factors.items()
            for factor, tensor in factors.items()
        }
        tokens = {
            f"{module}.token_adapter.trainable_tokens_delta": rows
            for module, rows in self.tokens.items()
            if not self.shares_tokens(module)
        }
        tensors = factors | self.others | tokens | self.weights | self.copies
        return {PREFIX + name: tensor for name, tensor in tensors.items()}

    def comparisons(self) -> list[Comparison]:
        """Return what its reader took on trust about these tensors, and not about a base's."""
        used = {id(tensor.pieces) for tensor in self.saved().values()}
        checks = self.saved_with.comparisons if self.saved_with else []
        return [check for check in checks if id(check.first.pieces) in used]

    def shares_tokens(self, module: str) -> bool:
        """Whether a module only shows the embedding's trained rows again, as a tied head does."""
        is_listed = isinstance(self.settings.trainable_token_indices, list)
        is_head = is_listed and plain(module).endswith("lm_head") and len(self.tokens) > 1
        return is_head or self.settings.token_indices(plain(module)) is None

    def refusal(self, module: str, cause: str) -> UnsupportedError:
        return UnsupportedError(
            f"{module!r} of {self.url} {cause}. Check that the adapter, its adapter_config.json "
            "and the base belong together."
        )


def taken_from(checkpoint: Checkpoint) -> tuple[Checkpoint, Adapter]:
    """Return a trainer's checkpoint as a plain model, and the adapter that it held."""
    if not (own := dict.fromkeys(adapter_names(checkpoint))):
        raise UnsupportedError(
            f"--merge-lora finds no adapter in {checkpoint.url}: no tensor has peft's lora_A or "
            "lora_B in its name. For an adapter in another folder, use --adapter."
        )
    if not holds_base(checkpoint):
        name = (checkpoint.adapter_config or {}).get("base_model_name_or_path")
        raise UnsupportedError(
            f"{checkpoint.url} holds an adapter without its base{f', {name!r}' if name else ''}. "
            f"Convert the base, with --adapter {checkpoint.url}."
        )
    adapter = _sorted(checkpoint, own)
    adapter.require_mergeable(with_base=True)
    base = renamed(without(checkpoint, own), plain)
    if left := base.parameters.adapters:
        raise UnsupportedError(
            f"{checkpoint.url} has {some_names(left)}, which peft does not name so."
        )
    return base, adapter


def adapter_names(checkpoint: Checkpoint) -> list[str]:
    """Return those of a model's tensors that its adapter adds to the base."""
    names = _weight_names(checkpoint)
    modules = {m["module"] for name in names if ".lora_" in name and (m := _FACTOR.fullmatch(name))}

    def is_added(name: str) -> bool:
        if ".modules_to_save." in name or ".trainable_tokens_" in name:
            return True
        variant = _VARIANT.fullmatch(name) if ".lora_" in name else None
        return variant is not None and variant["module"] in modules

    return list(filter(is_added, names)) if modules else []


def holds_base(checkpoint: Checkpoint) -> bool:
    """Whether it is a model in training, and not an adapter that was saved alone.

    An adapter may have its embeddings with it, and a model may lack its tied head.
    """
    if saved_folder(checkpoint) is not None:
        return False
    inner = (n for n in _weight_names(checkpoint) if not (n.endswith("bias") or ".lora_" in n))
    wrapped = {name.partition(".base_layer.")[0] for name in inner}
    matches = filter(None, map(_FACTOR.fullmatch, adapter_names(checkpoint)))
    modules = {match["module"].partition(".base_layer")[0] for match in matches}
    return 2 * len(modules & wrapped) > len(modules)


def plain(name: str) -> str:
    """Return a name as it would be without peft. Other wrappers stay."""
    return _PREFIX.sub("", _INNER.sub("", name), count=1)


def _weight_names(checkpoint: Checkpoint) -> list[str]:
    states = checkpoint.parameters.states
    return [n for n in checkpoint.tensors if n not in states and not is_training_state(n)]


def _changed_in_base(run: Checkpoint, base: Checkpoint | None) -> set[str]:
    """Return the base's weights that a run is known to have trained or resized."""
    ending = {"all": "bias", "lora_only": ".base_layer.bias"}.get(
        str((run.adapter_config or {}).get("bias"))
    )
    states = run.parameters.states.values()
    optimized = {_own(state.owner) for state in states if not (state.is_average or state.is_master)}
    own = set(adapter_names(run))
    names = {plain(_own(name)): name for name in _weight_names(run) if name not in own}
    trained = {
        name
        for name in names.values()
        if (ending and name.endswith(ending)) or _own(name) in optimized
        if ".original_module." not in name
    }
    base = base or (run.base and run.base()) or run
    tensors = {live: run.tensors[name] for live, name in names.items()}
    resized = misfit_vocabulary(replace(run, tensors=tensors, config=base.config))
    return trained | {names[live] for live in resized}


def _sorted(checkpoint: Checkpoint, names: Iterable[str]) -> Adapter:
    """Tell the kinds of an adapter's tensors apart."""
    document, url = required_settings(checkpoint), checkpoint.url
    settings = parse_settings(document, url)
    tensors = {_own(name): checkpoint.tensors[name] for name in names}
    _require_gathered(tensors, url)
    own_name = _only_adapter(tensors, url)
    factors: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    copies, weights, tokens, others = (dict[str, Tensor]() for _ in range(4))
    adapted = {match["module"] for name in tensors if (match := _FACTOR.fullmatch(name))}

    def without_own_name(rest: str) -> str:
        return "" if rest == own_name else rest.removeprefix(f"{own_name}.")

    for name, tensor in tensors.items():
        if match := _FACTOR.fullmatch(name):
            factors[match["module"]][match["factor"] + (match["bias"] or "")] = tensor
        elif match := _TOKENS.fullmatch(name):
            tokens |= {} if match["original"] else {match["module"]: tensor}
        elif match := _COPY.fullmatch(name):
            copies[f"{match['module']}.{without_own_name(match['rest'])}"] = tensor
        elif (match := _VARIANT.fullmatch(name)) and match["module"] in adapted:
            rest = without_own_name(match["rest"] or "")
            others[f"{match['module']}.{match['kind']}.{rest}".removesuffix(".")] = tensor
        else:
            weights[name] = tensor
    # save_pretrained stores a copy under the name of its original.
    for name in [name for name in weights if ".original_module." not in name]:
        if name in copies or settings.trains_a_copy(name):
            copies.setdefault(name, weights.pop(name))
    if tokens and not settings.trainable_token_indices:
        raise UnsupportedError(
            f"{url} has trainable_tokens_delta for {some_names(tokens)}, and no "
            "trainable_token_indices in its settings says which rows those are. Put the "
            "adapter_config.json of its training beside the weights."
        )
    return Adapter(url, document, settings, dict(factors), copies, weights, tokens, others)


def _only_adapter(names: Iterable[str], url: str) -> str:
    """Return the name that the adapter had in training."""
    matches = (_FACTOR.fullmatch(name) or _TOKENS.fullmatch(name) for name in names)
    found = {match["adapter"] for match in matches if match and match["adapter"]}
    copies = (match["rest"] for match in map(_COPY.fullmatch, names) if match)
    found |= {rest.partition(".")[0] for rest in copies if found}
    if len(found) > 1:
        raise UnsupportedError(
            f"{url} holds the adapters {some_names(sorted(found))}, and which of them count "
            f"would be a guess. Leave all but one out, as with --exclude '*.{max(found)}' "
            f"--exclude '*.{max(found)}.*'."
        )
    return found.pop() if found else _DEFAULT_NAME


def _require_gathered(tensors: Mapping[str, Tensor], url: str) -> None:
    """Refuse what one rank holds of a sharded tensor: nothing under ZeRO-3, a flat part in FSDP."""

    def is_part(name: str, tensor: Tensor) -> bool:
        match = _FACTOR.fullmatch(name) if tensor.ndim < 2 else None
        return not tensor.size or bool(
            match and match["factor"] != MAGNITUDES and not match["bias"]
        )

    if names := [name for name, tensor in tensors.items() if is_part(name, tensor)]:
        raise UnsupportedError(
            f"Tensor {some_names(names, 3)} of {url} has shape {list(tensors[names[0]].shape)}: "
            "ZeRO-3 and FSDP leave such placeholders where an adapter is saved without gathering "
            "it. Give the trainer's own checkpoint of all ranks instead, or save with "
            "stage3_gather_16bit_weights_on_model_save."
        )


def _own(name: str) -> str:
    name = next(unwrapped(name))
    return name[match.end() :] if (match := _PREFIX.search(name)) else name
