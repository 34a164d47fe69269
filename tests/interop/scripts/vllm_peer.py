"""vLLM's own models, loaders and sharded_state writer on a CPU: `python vllm_peer.py JOBS.json`.

A job loads `model` in its `format` at the degrees `tp`, `pp` and `ep`, and saves it in `saved`.
With `patches`, a folder, its `sparse_disk` receiver first applies each of `versions` in turn.
If it fails, the traceback is left there instead. No kernel runs, so the wheel's Python is enough.
"""

import json
import os
import shutil
import sys
import tempfile
import traceback
from importlib import import_module
from itertools import groupby
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
import vllm.platforms

# Before anything asks: a wheel that was built for GPUs does not offer its CPU platform.
vllm.platforms.builtin_platform_plugins = {"cpu": lambda: "vllm.platforms.cpu.CpuPlatform"}

# ruff: noqa: E402
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.model_executor.models import utils as model_utils
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

PART_BYTES = 20_000
SETTINGS = ("scoring_func", "is_neox_style", "rotary_dim", "llama_4_scaling_beta")


def without_kernels():
    communicator = "vllm.distributed.device_communicators.base_device_communicator"
    platform = type(current_platform)
    platform.get_device_communicator_cls = lambda *_: f"{communicator}.DeviceCommunicatorBase"
    platform.check_and_update_config = lambda *_: None
    # The kernels that a GPU would choose for experts and latent attention. They own no tensor.
    triton = experts.UnquantizedMoeBackend.TRITON
    experts.select_unquantized_moe_backend = lambda **_: (triton, MagicMock())
    latent = MagicMock(**{"get_name.return_value": "TRITON_MLA"})
    latent.get_impl_cls()().dcp_world_size = 1
    mla_attention.get_attn_backend = lambda *_, **__: latent
    mla_attention.get_mla_prefill_backend = MagicMock()
    torch.cuda.Stream = torch.cuda.Event = MagicMock
    # Left alone, vLLM would import itself again in a new process for every architecture.
    registry._run_in_subprocess = lambda call: call()
    for kernel in ("gelu_tanh_and_mul", "gelu_and_mul", "gelu_new", "gelu_fast", "gelu_quick"):
        if not hasattr(torch.ops._C, kernel):
            setattr(torch.ops._C, kernel, None)


def without_image_processors():
    """They own no tensor, and need torchvision, whose wheels do not match a torch for CPUs."""
    for module in ("", ".io", ".transforms", ".transforms.v2", ".transforms.functional"):
        sys.modules[f"torchvision{module}"] = MagicMock()
    import_module("vllm.config.model").processor_has_attr = lambda *_, **__: False
    # Release 0.20 imports them from a transformers that is older than ours.
    pixtral = import_module("transformers.models.pixtral.modeling_pixtral")
    pixtral.PixtralRotaryEmbedding = lambda config, _: pixtral.PixtralVisionRotaryEmbedding(config)
    pixtral.position_ids_in_meshgrid = None


def as_on_an_nvidia_gpu():
    """A few models have modules of their own there, with other keys than those for a CPU."""
    for name in ("deepseek_v32", "deepseek_v4", "qwen3_5"):
        if Path(vllm.__file__).parent.joinpath("models", name, "nvidia").is_dir():
            entry, own = (
                import_module(f"vllm.models.{name}{end}") for end in ("", ".nvidia.model")
            )
            vars(entry).update({key: vars(own)[key] for key in vars(own).keys() & entry.__all__})
            if name == "deepseek_v32":
                entry.GlmMoeDsaForCausalLM = own.DeepseekV32ForCausalLM
    platform = type(current_platform)
    platform.get_device_capability = lambda *_, **__: DeviceCapability(9, 0)
    # Experts without a gate are refused on a CPU, by the layer itself and before any kernel.
    askers = ("fused_moe/layer.py", "fused_moe/config.py")
    platform.is_cuda_alike = lambda _: sys._getframe(1).f_code.co_filename.endswith(askers)


def engine_config(job):
    return EngineArgs(
        model=job["model"],
        load_format=job["format"],
        tensor_parallel_size=job["tp"],
        pipeline_parallel_size=job["pp"],
        enable_expert_parallel=job["ep"] > 1,
        dtype=job.get("dtype", "float32"),
        enforce_eager=True,
        skip_tokenizer_init=True,
        max_model_len=32,
        **job.get("engine", {}),
    ).create_engine_config()


def load_and_save(job, config):
    # Its keys are ids, which a later model may get again.
    model_utils._model_to_pp_missing_layer_names.clear()
    with set_current_vllm_config(config):
        model = initialize_model(vllm_config=config)
        for name, parameter in model.named_parameters():
            if name.endswith(("w13_weight", "w2_weight")):  # 0.32 does not fill their padding.
                parameter.data.zero_()
            if parameter.dtype == torch.bfloat16:  # The tests' values would not survive that.
                parameter.data = parameter.data.float()
        get_model_loader(config.load_config).load_weights(model, config.model_config)
        if "patches" in job:
            receive_patches(job, config, model)
    ShardedStateLoader.save_model(model, job["saved"], max_size=PART_BYTES)
    if torch.distributed.get_rank() == 0:
        Path(job["saved"], "settings.txt").write_text(json.dumps(settings_of(model)))


def receive_patches(job, config, model):
    from vllm.config.weight_transfer import WeightTransferConfig
    from vllm.distributed.weight_transfer.sparse_disk_engine import SparseDiskWeightTransferEngine
    from vllm.model_executor.model_loader.reload import direct

    os.environ["VLLM_RELOAD_MODE"] = "direct"
    direct.record_checkpoint_layout(model)
    transfer, device = WeightTransferConfig(backend="sparse_disk"), torch.device("cpu")
    engine = SparseDiskWeightTransferEngine(transfer, config, device, model)
    engine.init_transfer_engine(engine.init_info_cls(patch_dir=job["patches"]))
    # What follows a load only lays the weights out for kernels.
    with patch("vllm.model_executor.model_loader.utils.process_weights_after_loading"):
        for version in job["versions"]:
            engine.start_weight_update()
            engine.receive_weights(engine.update_info_cls(version=version))
            engine.finish_weight_update()


def settings_of(model):
    """Return what modules took from the config, and that no tensor shows."""
    found = {}
    for name, module in model.named_modules(remove_duplicate=False):
        for owner in (module, getattr(module, "router", None)):
            values = {key: getattr(owner, key, None) for key in SETTINGS}
            found |= {
                f"{name}.{key}": value
                for key, value in values.items()
                if isinstance(value, str | int | float)
            }
    return found


def attempt(job, action, *arguments):
    try:
        with patch.dict(os.environ):  # A model may switch a kind of attention off there.
            return action(job, *arguments)
    except Exception:
        Path(job["saved"], "failure.txt").write_text(traceback.format_exc())


def run_rank(rank, store, tp, pp, jobs, action):
    # The groups for experts are made only if the first model has some.
    with set_current_vllm_config(max((config for _, config in jobs), key=has_experts)):
        init_distributed_environment(tp * pp, rank, f"file://{store}", rank, backend="gloo")
        ensure_model_parallel_initialized(tp, pp)
    for job, config in jobs:
        attempt(job, action, config)
    torch.distributed.barrier()


def has_experts(config):
    return config.model_config.is_moe


def degrees(job):
    return job["tp"], job["pp"]


def main(jobs, action=load_and_save):
    without_kernels()
    without_image_processors()
    as_on_an_nvidia_gpu()
    for job in jobs:
        Path(job["saved"]).mkdir(parents=True)
        shutil.copy(Path(job["model"], "config.json"), job["saved"])
    for (tp, pp), alike in groupby(sorted(jobs, key=degrees), degrees):
        ready = [(job, config) for job in alike if (config := attempt(job, engine_config))]
        with tempfile.TemporaryDirectory() as scratch:
            arguments = (f"{scratch}/store", tp, pp, ready, action)
            ranks = tp * pp if ready else 0
            torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method="fork")


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
