"""Megatron 0.21's trainer on CPU processes: python megatron_trainer.py JOBS.json.

A job has the trainer's own `flags`, a number of `ranks`, and the batches of `tokens`. The trainer
parses, builds, loads, takes steps `until` an iteration, and saves at `save_at`. With `twin` it
saves that state there too, as fully_reshardable. The losses go to the file `losses`.
"""

# ruff: noqa: E402
import contextlib
import json
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="1", TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo")

import emerging_optimizers.soap
import torch
import torch.distributed as dist

# Megatron knows this module by the name that it has after release 0.3. Muon does not use it.
sys.modules["emerging_optimizers.legacy_soap"] = emerging_optimizers.soap

from megatron.core.distributed import finalize_model_grads
from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer
from megatron.core.enums import ModelType
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.models.common.embeddings.yarn_rotary_pos_embedding import YarnRotaryEmbedding
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import moe_utils
from megatron.core.utils import get_model_config
from megatron.training import (
    argument_utils,
    arguments,
    checkpointing,
    global_vars,
    initialize,
    training,
)
from torch.distributed.device_mesh import DeviceMesh


def on_the_cpu(make):
    def made(*args, pin_memory=None, **options):
        if "cuda" in str(options.get("device")):
            options["device"] = "cpu"
        return make(*args, **options)

    return made


def without_a_gpu():
    cuda, no_state = torch.cuda, torch.zeros(8, dtype=torch.uint8)
    cuda.current_device = lambda: "cpu"
    for name in ("synchronize", "set_device", "empty_cache", "manual_seed", "set_rng_state"):
        setattr(cuda, name, lambda *_, **__: None)
    cuda.get_rng_state = lambda *_, **__: no_state
    cuda.Stream = cuda.current_stream = cuda.Event = mock.MagicMock()
    cuda.stream = lambda _: contextlib.nullcontext()
    cuda.get_device_properties = lambda *_: mock.MagicMock(major=8)
    cuda.get_device_capability = lambda *_: (8, 0)
    torch.Tensor.record_stream = lambda *_: None
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda value, *_, **__: value
    for name in ("tensor", "ones", "zeros", "empty", "arange", "full"):
        setattr(torch, name, on_the_cpu(getattr(torch, name)))
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda tensor, *kind: (
        type_of(tensor, *kind) if kind else type_of(tensor).replace("torch.", "torch.cuda.")
    )
    CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    CudaRNGStatesTracker.get_states = lambda _: {"unused": no_state}
    cuda.is_current_stream_capturing = lambda: False
    RotaryEmbedding._get_cached_emb = lambda self, length, offset, *_: self._get_emb_and_scale(
        length, offset
    )
    training.report_memory = lambda *_, **__: None


def without_transformer_engine():
    moe_utils.te_general_gemm = None
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    YarnRotaryEmbedding._set_cos_sin_cache = lambda *_, **__: None
    build = DotProductAttention.__init__
    DotProductAttention.__init__ = lambda *args, k_channels=0, v_channels=0, **options: build(
        *args, **options
    )


def with_the_adam_of_torch():
    """It counts steps for each weight, where Megatron expects a count for each group."""
    kind = DistributedOptimizer
    get, put = kind._get_main_param_and_optimizer_states, kind._set_main_param_and_optimizer_states
    describe = kind.state_dict

    def put_all_but_the_step(self, weight, tensors):
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()  # Loading gave all weights one tensor.
        put(self, weight, tensors | {"step": get(self, weight)["step"]})

    def describe_before_any_step(self):
        if isinstance(self.optimizer, HybridDeviceOptimizer) and not self.optimizer.state:
            self.optimizer.dummy_step()
        for weight in () if self.optimizer.state else self.get_parameters():
            zeros = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[weight] = zeros | {"step": torch.zeros(())}
        return describe(self)

    kind._get_main_param_and_optimizer_states = lambda *args: {
        name: tensor for name, tensor in get(*args).items() if name != "step"
    }
    kind._set_main_param_and_optimizer_states = put_all_but_the_step
    kind.state_dict = describe_before_any_step


def with_weights_that_are_offloaded_already():
    """The precision-aware optimizer needs Transformer Engine, unless it offloads to the CPU."""
    split = HybridDeviceOptimizer._get_sub_optimizer_param_groups

    def split_with_copies(self, fraction):
        on_cpu, on_gpu, _, _, precise = split(self, fraction)
        return on_cpu, on_gpu, dict(precise), {v: k for k, v in precise.items()}, precise

    HybridDeviceOptimizer._get_sub_optimizer_param_groups = split_with_copies


def with_megatron_fsdp():
    """It names the device in its own code, and leaves the choice of streams to CUDA."""

    class TorchOnTheCpu:
        def __getattr__(self, name):
            return (lambda *_: torch.device("cpu")) if name == "device" else getattr(torch, name)

    del os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]
    for name in ("mcore_adapter_v1", "src.megatron_fsdp.megatron_fsdp"):
        import_module(f"megatron.core.distributed.fsdp.{name}").torch = TorchOnTheCpu()
    prepare = param_and_grad_buffer.gradient_reduce_preprocessing
    # gloo cannot multiply while it reduces, and for a group of one nothing asks it to.
    param_and_grad_buffer.gradient_reduce_preprocessing = lambda *args, **_: prepare(*args, 1)
    describe = DistributedOptimizer.sharded_param_state_fsdp_dtensor

    def describe_every_weight(self, is_loading=False):
        """Unlike the trainer's usual Adam, torch's has no state where a rank's shard is empty."""
        state, step = self.optimizer.state, next(iter(self.optimizer.state.values()))["step"]
        for weight in (w for group in self.optimizer.param_groups for w in group["params"]):
            zeros = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            state[weight] = state.pop(weight, {"step": step} | zeros)
        return describe(self, is_loading)

    DistributedOptimizer.sharded_param_state_fsdp_dtensor = describe_every_weight
    from_group = DeviceMesh.from_group
    DeviceMesh.from_group = lambda group, device_type, **rest: from_group(group, "cpu", **rest)


def set_up(ranks):
    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(
        args, argument_utils.gpt_config_from_args(args)
    )
    global_vars.set_run_config(config)
    config.finalize()
    with mock.patch.object(torch.cuda, "device_count", return_value=ranks):
        groups = initialize.initialize_megatron(
            allow_no_cuda=True, training=True, skip_dependency_compilation=True
        )
    return training.setup_model_and_optimizer(
        ModelType.encoder_or_decoder,
        cfg_container=config,
        pg_collection=groups or ProcessGroupCollection.use_mpu_process_groups(),
    )


def take_step(model, optimizer, scheduler, tokens, iteration):
    """Every microbatch is the same, so the losses do not depend on the degrees."""
    inputs, labels = tokens[:, :-1], tokens[:, 1:].contiguous()
    length = inputs.shape[1]
    positions = torch.arange(length).expand_as(inputs)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)

    def mean(losses):
        count = torch.tensor(losses.numel(), dtype=torch.int)
        return losses.sum(), count, {"loss": torch.stack([losses.sum().detach(), count])}

    config = get_model_config(model[0])
    config.finalize_model_grads_func = finalize_model_grads
    config.grad_scale_func = optimizer.scale_loss
    report, *_ = training.train_step(
        lambda _, stage: (stage(inputs, positions, mask, labels=labels), mean),
        [None] * len(model) if len(model) > 1 else None,
        *(model, optimizer, scheduler, config, get_forward_backward_func(), iteration),
    )
    return float(report.get("loss", "nan"))


def invent_gradients(optimizer):
    """For models whose forward pass needs a GPU. The weights stay, so that their copies agree."""
    torch.manual_seed(dist.get_rank())
    for part in optimizer.chained_optimizers:
        for weight in part.get_parameters():
            weight.grad = torch.randn_like(weight)
        for group in part.optimizer.param_groups:
            group["lr"] = 0.0
        part.optimizer.step()


def save(job, iteration, *trained):
    checkpointing.save_checkpoint(iteration, *trained, 0)
    if "twin" in job:
        for settings in (global_vars.get_args(), global_vars.get_run_config().checkpoint):
            settings.save, settings.dist_ckpt_optim_fully_reshardable = job["twin"], True
        checkpointing.save_checkpoint(iteration, *trained, 0)


def run(rank, store, job):
    ranks, sys.argv[1:] = job["ranks"], job["flags"]
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0")
    if "--use-megatron-fsdp" in job["flags"]:
        with_megatron_fsdp()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    trained = set_up(ranks)
    state, losses = global_vars.get_train_state(), {}
    if job.get("invent_gradients"):
        invent_gradients(trained[1])
        state.iteration += 1
    while True:
        if state.iteration == job.get("save_at"):
            save(job, state.iteration, *trained)
        if state.iteration >= job.get("until", 0):
            break
        tokens = torch.tensor(job["tokens"][state.iteration])
        losses[state.iteration] = take_step(*trained, tokens, state.iteration)
        state.iteration += 1
        state.consumed_train_samples += global_vars.get_args().global_batch_size
    if rank == ranks - 1 and "losses" in job:
        Path(job["losses"]).write_text(json.dumps(losses))
    dist.barrier()


if __name__ == "__main__":
    torch.set_num_threads(1)
    without_a_gpu()
    without_transformer_engine()
    with_the_adam_of_torch()
    with_weights_that_are_offloaded_already()
    for job in json.loads(Path(sys.argv[1]).read_text()):
        with tempfile.TemporaryDirectory() as scratch:
            given = (f"{scratch}/store", job)
            torch.multiprocessing.start_processes(run, given, job["ranks"], start_method="fork")
