"""vLLM's load format `ray_reshard`.

vLLM imports this module in each of its processes, so the rest of the package is imported only
when a model is loaded.
"""

import copy
import time
from collections.abc import Generator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

_FIRST_LOADED_FROM: WeakKeyDictionary[Any, tuple[str, str | None]] = WeakKeyDictionary()
"""By model: the path and the revision with which the server was started."""


def register() -> None:
    """The entry point in the group `vllm.general_plugins`."""
    register_model_loader("ray_reshard")(ReshardLoader)


class ReshardLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's own loader, with its checks, fed from any checkpoint.

    A draft model, and the parts that a model takes from other repositories, are left to vLLM.
    """

    def __init__(self, load_config: Any) -> None:
        self._settings = dict(load_config.model_loader_extra_config or {})
        self._is_cutting = False
        plain = copy.copy(load_config)
        plain.load_format, plain.model_loader_extra_config = "auto", {}
        super().__init__(plain)

    def download_model(self, model_config: Any) -> None:
        """Nothing is downloaded: each rank reads its own ranges."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        # To quantise while it loads, vLLM starts on the meta device and keeps what it is given.
        keeps_tensors = any(parameter.is_meta for parameter in model.parameters())
        self._is_cutting = _ranks() > 1 and not keeps_tensors
        try:
            super().load_weights(model, model_config)
        finally:
            self._is_cutting = False

    def get_all_weights(
        self, model_config: Any, model: Any
    ) -> Generator[tuple[str, Any], None, None]:
        if model_config.runner_type == "draft":
            yield from super().get_all_weights(model_config, model)
            return
        from ray_reshard.serving.vllm_source import weights_for

        self.counter_before_loading_weights = time.perf_counter()
        first = _FIRST_LOADED_FROM.setdefault(model, (model_config.model, model_config.revision))
        yield from weights_for(model_config, *first, self._settings, cutting=self._is_cutting)
        for source in getattr(model, "secondary_weights", ()):
            yield from self._get_weights_iterator(source)


def _ranks() -> int:
    return int(torch.distributed.get_world_size()) if torch.distributed.is_initialized() else 1
