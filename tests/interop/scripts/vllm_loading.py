"""vLLM's models filled by ray-reshard, on a CPU: `python vllm_loading.py JOBS.json`.

The jobs are those of vllm_peer.py. Every rank leaves `rank-N.json` in `saved`, with the seconds of
its load, the bytes that it holds and that it read from disks, and a digest of each parameter.

- With `reload`, the model is then loaded again from that path, as vLLM's `reload_weights` does.
- With `trainer`, it is filled from that model's live state, which is then changed, and sent again.
"""

import json
import sys
import time
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import torch
import vllm_peer
import xxhash
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype


def without_fp8_kernels():
    fp8 = import_module("vllm.model_executor.layers.quantization.fp8")
    fp8.init_fp8_linear_kernel = MagicMock(return_value=MagicMock(__name__="Kernel"))
    type(vllm_peer.current_platform).supported_quantization = []


def counted_reads():
    from ray_reshard.storage.local import _Reader

    lengths, read_into = [], _Reader.read_into

    def counting(reader, offset, buffer):
        lengths.append(len(buffer))
        read_into(reader, offset, buffer)

    _Reader.read_into = counting
    return lengths


def from_trainer(model, job):
    from transformers import AutoModelForCausalLM

    import ray_reshard

    trained = AutoModelForCausalLM.from_pretrained(job["trainer"], dtype="auto")
    options = {"to": "hf", "config": job["trainer"], "quantize": job.get("quantize")}
    with ray_reshard.open(trained.state_dict(), "pt", **options) as state:
        model.load_weights(state.stream())
        with torch.no_grad():
            for parameter in trained.parameters():
                parameter.mul_(3)
        model.load_weights(state.stream())


def digest(tensor):
    return xxhash.xxh3_64_hexdigest(
        tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
    )


def perform(job, config):
    vllm_peer.model_utils._model_to_pp_missing_layer_names.clear()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        model, loader = initialize_model(vllm_config=config), get_model_loader(config.load_config)
        for parameter in model.parameters():  # Padding is not filled.
            parameter.data.zero_()
        if job.get("timed"):
            torch.ones(1 << 28)  # On a virtual machine, the first use of idle memory is slow.
            torch.distributed.barrier()
        reads.clear()
        started = time.perf_counter()
        if "trainer" in job:
            from_trainer(model, job)
        else:
            loader.load_weights(model, config.model_config)
        if "reload" in job:
            config.model_config.model = job["reload"]
            loader = get_model_loader(config.load_config)
            model.load_weights(loader.get_all_weights(config.model_config, model))
        seconds = time.perf_counter() - started
    parameters = dict(model.named_parameters())
    result = {
        "seconds": seconds,
        "read": sum(reads),
        "held": sum(parameter.nbytes for parameter in parameters.values()),
        "digests": {name: digest(parameter) for name, parameter in parameters.items()},
    }
    Path(job["saved"], f"rank-{torch.distributed.get_rank()}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    # All that the plug-in has cost so far, in a process that has loaded no model.
    load_general_plugins()
    imported = sorted(name for name in sys.modules if name.startswith("ray_reshard"))
    Path(sys.argv[1]).with_name("imported.json").write_text(json.dumps(imported))
    reads, jobs = counted_reads(), json.loads(Path(sys.argv[1]).read_text())
    without_fp8_kernels()
    vllm_peer.main(jobs, perform)
