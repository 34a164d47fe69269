"""adapter_config.json: what bears on a merge, and what would make ours a wrong one."""

import math
from typing import Any

import msgspec

from ray_reshard.core.documents import check_document
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.patterns import matches_untrusted

# These choose modules, which the saved tensors show, or concern only training.
_HARMLESS = frozenset(
    {
        *("task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("lora_dropout", "megatron_core", "qalora_group_size", "lora_bias"),
        *("runtime_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
        *("loftq_config", "velora_config"),
    }
)
# The largest float32.
_LARGEST_ALPHA = 3.4e38
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica")


class Settings(msgspec.Struct, frozen=True):
    """The defaults are peft's."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    bias: str = "none"
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True
    peft_type: str = "LORA"
    peft_version: str | None = None

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def trains_a_copy(self, name: str) -> bool:
        """peft copies each module whose name ends with one of `modules_to_save`."""
        return any(f"{module}." in name for module in self.modules_to_save or ())

    def scaling(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def parse_settings(document: dict[str, Any], origin: str, *, with_base: bool) -> Settings:
    """`with_base` says that the base weights were saved with the adapter."""
    if (kind := document.get("peft_type") or "LORA") != "LORA":
        raise _refusal(origin, f"peft_type {kind!r}, and only LORA can be merged")
    fields = Settings.__struct_fields__
    for key, value in document.items():
        # Each release of peft adds keys, which are off unless they were asked for.
        if value and key not in fields and key not in _HARMLESS:
            raise _refusal(origin, f"the setting {key!r}, whose effect on a merge is not known")
    stated = {key: document[key] for key in fields if document.get(key) is not None}
    settings = check_document(stated, Settings, origin, UnsupportedError)
    if not with_base and settings.init_lora_weights not in _KEEP_THE_BASE:
        cause = f"init_lora_weights {settings.init_lora_weights!r}, which changes the base weights"
        raise _refusal(origin, cause)
    for alpha in (settings.lora_alpha, *(settings.alpha_pattern or {}).values()):
        if not abs(alpha) <= _LARGEST_ALPHA:
            raise UnsupportedError(
                f"{origin} has a lora_alpha of {alpha}, with which the merged weights would be "
                "infinite. Set it to the value that the adapter was trained with."
            )
    for pattern in (*(settings.rank_pattern or ()), *(settings.alpha_pattern or ())):
        try:
            _ends(pattern, "")
        except ValueError:
            raise _refusal(origin, f"the pattern {pattern!r}, which is no regex") from None
    return settings


def _by_pattern(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    """The first pattern that matches the end of the name counts."""
    matching = (v for key, v in (patterns or {}).items() if _ends(key, module))
    return float(next(matching, (patterns or {}).get(module, default)))


def _ends(pattern: str, module: str) -> bool:
    return matches_untrusted(rf"(.*\.)?({pattern})$", module)


def _refusal(origin: str, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{origin} has {cause}. Merge this adapter with peft's merge_and_unload() instead."
    )
