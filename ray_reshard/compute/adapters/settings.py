"""adapter_config.json: what bears on a merge, and what would make ours a wrong one."""

import math
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from ray_reshard.core.documents import check_document
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.patterns import matches_untrusted

# These choose modules, which the saved tensors show, or concern only training.
_HARMLESS = frozenset(
    {
        *("base_model_name_or_path", "revision", "inference_mode", "runtime_config"),
        *("exclude_modules", "layers_to_transform", "layers_pattern"),
        *("lora_dropout", "megatron_core", "qalora_group_size", "lora_bias"),
        *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
        *("velora_config", "monteclora_config"),
    }
)
# With these, no merged model computes what the adapter does, and peft cannot make one either.
_NEVER_MERGED = {
    "alora_invocation_tokens": "which applies it to some tokens only",
    "arrow_config": "which chooses among adapters for each token",
}
# The largest float32.
_LARGEST_ALPHA = 3.4e38
_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# The others subtract their first factors from the base. These do it alike whenever peft loads them.
_REPEATABLE = ("pissa", "olora", "loftq")
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_USE_PEFT = "Merge this adapter with peft's merge_and_unload() instead."


class Settings(msgspec.Struct, frozen=True):
    """The settings that are followed here. The defaults are peft's."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    bias: str = "none"
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True
    task_type: str | None = None
    auto_mapping: dict[str, Any] | None = None
    peft_type: str = "LORA"
    peft_version: str | None = None

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scaling(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def trains_a_copy(self, name: str) -> bool:
        """Whether a tensor lies in a module that `modules_to_save` made peft copy."""
        return any(f"{module}." in name for module in self.modules_to_save or ())

    def targets_module(self, module: str) -> bool:
        if isinstance(self.target_modules, str):
            return matches_untrusted(f"({self.target_modules})$", module)
        return any(_has_ending(module, ending) for ending in self.target_modules or ())

    def targeted_parameters(self, module: str) -> list[str]:
        """Return what `target_parameters` could mean in a module, in the order that peft wraps."""
        targets = self.target_parameters or ()
        names = {f"{module}.{target.rpartition('.')[2]}" for target in targets}
        found = (name for name in names if any(_has_ending(name, target) for target in targets))
        return in_defined_order(found)

    def token_indices(self, module: str) -> list[int] | None:
        """Return the rows that were trained in a module, if the settings name that module."""
        if not isinstance(stated := self.trainable_token_indices, dict):
            return stated
        return next((rows for key, rows in stated.items() if _has_ending(module, key)), None)

    @property
    def trained_class(self) -> str:
        """The class of the model that was trained. peft records it if there is no task."""
        return str((self.auto_mapping or {}).get("base_model_class") or "")

    @property
    def head(self) -> str | None:
        """How the name of the trained class ends, if its head is one for labels."""
        endings = (*_HEADS.values(), "ForMultipleChoice")
        recorded = next(filter(self.trained_class.endswith, endings), None)
        return recorded or _HEADS.get(self.task_type or "")

    @property
    def release(self) -> tuple[int, ...]:
        """That of the peft that saved it. Those before 0.18 do not say, and count as none."""
        return tuple(map(int, re.findall(r"\d{1,9}", self.peft_version or "")[:3]))

    @property
    def keeps_base(self) -> bool:
        """Whether training began from the base's own weights."""
        return str(self.init_lora_weights).lower() in _KEEP_THE_BASE

    @property
    def loads_onto_base(self) -> bool:
        """Whether peft, given the original base, can restore the weights that were trained on."""
        return self.keeps_base or str(self.init_lora_weights).lower() in _REPEATABLE


def parse_settings(document: dict[str, Any], origin: str) -> Settings:
    if (kind := document.get("peft_type") or "LORA") != "LORA":
        raise UnsupportedError(
            f"{origin} has peft_type {kind!r}, and only LORA is known. {_USE_PEFT}"
        )
    stated = {k: document[k] for k in Settings.__struct_fields__ if document.get(k) is not None}
    settings = check_document(stated, Settings, origin, UnsupportedError)
    for alpha in (settings.lora_alpha, *(settings.alpha_pattern or {}).values()):
        if not abs(alpha) <= _LARGEST_ALPHA:
            raise UnsupportedError(
                f"{origin} has a lora_alpha of {alpha}, with which the merged weights would be "
                "infinite. Set it to the value that the adapter was trained with."
            )
    regex = [settings.target_modules] if isinstance(settings.target_modules, str) else []
    used = regex if settings.target_parameters else []
    for pattern in (*(settings.rank_pattern or ()), *(settings.alpha_pattern or ()), *used):
        try:
            _ends(pattern, "")
        except ValueError:
            raise UnsupportedError(
                f"{origin} has the pattern {pattern!r}, which is no regex. Correct it."
            ) from None
    return settings


def require_plain_update(document: dict[str, Any], origin: str) -> None:
    """Refuse each setting with which an adapter does something else than add its product."""
    for key, value in document.items():
        if value and key in _NEVER_MERGED:
            raise UnsupportedError(
                f"{origin} has the setting {key!r}, {_NEVER_MERGED[key]}. No plain weights "
                "compute that, so load it with peft, on top of its base."
            )
        # Each release of peft adds keys, which are off unless they were asked for.
        if value and key not in Settings.__struct_fields__ and key not in _HARMLESS:
            raise UnsupportedError(
                f"{origin} has the setting {key!r}, whose effect on a merge is not known. "
                f"{_USE_PEFT}"
            )


def changed_base(settings: Settings, origin: str) -> UnsupportedError:
    """Return the refusal of an adapter that was trained on other weights than its base's own."""
    return UnsupportedError(
        f"{origin} has init_lora_weights {settings.init_lora_weights!r}, which changes the base "
        "weights. Merge a checkpoint that holds those too with --merge-lora, or save the adapter "
        "with peft's path_initial_model_for_weight_conversion. If your base is the changed one "
        "already, set init_lora_weights to true."
    )


def in_defined_order(parameters: Iterable[str]) -> list[str]:
    """Sort the parameters of one module as it defines them. Experts define `down_proj` last."""
    return sorted(parameters, key=lambda name: ("down_proj" in name.rpartition(".")[2], name))


def _has_ending(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _by_pattern(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    """The first pattern that matches the end of the name counts."""
    matching = (v for key, v in (patterns or {}).items() if _ends(key, module))
    return float(next(matching, (patterns or {}).get(module, default)))


def _ends(pattern: str, module: str) -> bool:
    return matches_untrusted(rf"(.*\.)?({pattern})$", module)
