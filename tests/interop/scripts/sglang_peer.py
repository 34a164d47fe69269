"""Load a model with SGLang's own classes on the CPU, and save each rank's parameters.

The argument is JSON that maps each folder for results to the options of `sglang.launch_server`.
Loading stops before the weights are repacked for a kernel.
"""

import importlib.abc
import importlib.util
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors.torch import save_file
from transformers.utils import import_utils


class EmptyModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for compiled packages that SGLang imports, but does not use to load a model."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("torchvision", "sgl_kernel"):
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock()

        module.__getattr__ = attribute


def load(rank, arguments, results):
    from sglang.srt import distributed
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.model_loader import get_model
    from sglang.srt.runtime_context import SpawnRanks, publish

    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=rank))
    distributed.init_distributed_environment(
        arguments.tp_size, rank, f"file://{results}/rendezvous", rank, backend="gloo"
    )
    distributed.initialize_model_parallel()
    initialize_dp_attention(server_args=arguments)
    model = get_model(
        model_config=ModelConfig.from_server_args(arguments),
        load_config=LoadConfig(arguments.load_format),
        device_config=DeviceConfig("cpu"),
    )
    assert type(model).__module__ == f"sglang.srt.models.{model.config.model_type}"
    held = {name: value.detach().clone() for name, value in model.named_parameters()}
    save_file(held, results / f"rank-{rank}.safetensors")


def main(jobs):
    import_utils.is_torchvision_available()  # transformers remembers that it is missing.
    sys.meta_path.append(EmptyModules())
    from sglang.srt.model_loader.loader import DefaultModelLoader
    from sglang.srt.server_args import prepare_server_args

    DefaultModelLoader.postprocess_weights = staticmethod(lambda model, device: None)
    importlib.import_module("sglang.srt.models.registry")  # Once, for all ranks of all jobs.
    for results, words in jobs.items():
        arguments = prepare_server_args([*words, "--device", "cpu"])
        torch.multiprocessing.start_processes(
            load, (arguments, Path(results)), arguments.tp_size, start_method="fork"
        )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
