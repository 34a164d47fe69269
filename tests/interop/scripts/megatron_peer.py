"""Megatron-Core on four CPU processes: python megatron_peer.py JOBS.json.

Each job builds a GPTModel from a trainer's arguments, loads or randomises it, and saves its
logits. The files around Megatron-Core's own saving code are written as the trainer writes them.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import multiprocessing
import sys
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import (
    MLATransformerConfig,
    TransformerConfig,
    multi_latent_attention,
)
from megatron.core.transformer.moe import moe_utils
from torch.nn import functional

RANKS = 4
TRACKER = "latest_checkpointed_iteration.txt"


def on_the_cpu(make):
    return lambda *args, device=None, **options: make(*args, **options)


class LatentCoreAttention(torch.nn.Module):
    """Only Transformer Engine's softmax takes values of another size than the keys."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        by_head = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        mixed = functional.scaled_dot_product_attention(*by_head, is_causal=True, scale=self.scale)
        return mixed.permute(2, 0, 1, 3).flatten(2)


def without_a_gpu():
    """Megatron asks for the current GPU wherever it makes a tensor."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.Stream = torch.cuda.current_stream = mock.MagicMock()
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.Tensor.record_stream = lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.tensor, torch.ones = on_the_cpu(torch.tensor), on_the_cpu(torch.ones)
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda tensor, *kind: (
        type_of(tensor, *kind) if kind else type_of(tensor).replace("torch.", "torch.cuda.")
    )
    moe_utils.te_general_gemm, multi_latent_attention.TELinear = None, type("Absent", (), {})
    CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    # Left alone, each rank would spawn a process for this queue, and import everything again.
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()


def reuse_process_groups():
    """Megatron makes dozens for each set of degrees, and gloo gives each its own threads."""
    group_of = functools.cache(dist.new_group)
    dist.new_group = lambda ranks, **_: group_of(tuple(ranks))
    dist.destroy_process_group = lambda _: None


def transformer_config(args):
    kind = MLATransformerConfig if args.get("multi_latent_attention") else TransformerConfig
    fields = {field.name for field in dataclasses.fields(kind)}
    return kind(
        **{name: value for name, value in args.items() if name in fields},
        layernorm_epsilon=args["norm_epsilon"],
        num_moe_experts=args.get("num_experts"),
        gated_linear_unit=True,
        activation_func=functional.silu,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        init_method_std=0.2,
    )


def build(args):
    """Return this rank's virtual stages."""
    parallel_state.destroy_model_parallel()
    stages = args.get("virtual_pipeline_model_parallel_size")
    parallel_state.initialize_model_parallel(
        args["tensor_model_parallel_size"],
        args["pipeline_model_parallel_size"],
        stages,
        expert_model_parallel_size=args["expert_model_parallel_size"],
    )
    config, models = transformer_config(args), []
    for stage in range(stages) if stages else [None]:
        place = {"ignore_virtual": False, "vp_stage": stage}
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(
            config, use_transformer_engine=False, normalization="RMSNorm", vp_stage=stage
        )
        for layer in spec.layer_specs if config.multi_latent_attention else ():
            layer.submodules.self_attention.submodules.core_attention = LatentCoreAttention
        mtp = config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(
            config, spec, use_transformer_engine=False, vp_stage=stage
        )
        model = GPTModel(
            config,
            spec,
            args["padded_vocab_size"],
            args["max_position_embeddings"],
            pre_process=parallel_state.is_pipeline_first_stage(**place),
            post_process=parallel_state.is_pipeline_last_stage(**place),
            parallel_output=False,
            share_embeddings_and_output_weights=not args["untie_embeddings_and_output_weights"],
            position_embedding_type="rope",
            rotary_base=args["rotary_base"],
            rope_scaling=args["use_rope_scaling"],
            rope_scaling_factor=args.get("rope_scaling_factor", 8.0),
            seq_len_interpolation_factor=args.get("rotary_seq_len_interpolation_factor"),
            mtp_block_spec=mtp,
            vp_stage=stage,
        )
        models.append(model.eval())
    return models


def sharded_state(models, metadata):
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = {**metadata, "dp_cp_group": group}
    return {key: model.sharded_state_dict(metadata=metadata) for key, model in by_key(models)}


def by_key(models):
    return [(f"model{n}" if len(models) > 1 else "model", m) for n, m in enumerate(models)]


def randomise(models, seed):
    """Seed each shard by its place in the global tensor, so that replicas agree."""
    for state in sharded_state(models, {}).values():
        for shard in state.values():
            if isinstance(shard.data, torch.Tensor):
                parts = shard.build() if hasattr(shard, "build") else [shard]
                place = f"{seed} {shard.key} {parts[0].global_offset}"
                generator = torch.Generator().manual_seed(zlib.crc32(place.encode()))
                values = torch.randn(shard.data.shape, generator=generator) * 0.2
                shard.data.data.copy_(values + ("norm" in shard.key))


def logits(models, tokens):
    """Pass the hidden state from stage to stage by hand. Only the last stage gets a result."""
    tokens = torch.tensor(tokens)
    batch, length = tokens.shape
    positions = torch.arange(length).expand(batch, length)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    for model in models:
        if not model.pre_process:
            hidden = torch.empty(length, batch, model.config.hidden_size)
            dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            model.set_input_tensor(hidden)
        # Predicting further tokens only adds a loss, and needs labels.
        model.mtp_process, model.config.mtp_num_layers = False, None
        with torch.no_grad():
            output = model(tokens, positions, mask)
        if not model.post_process:
            dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    return output


def step_folder(folder, step=7):
    path = Path(folder, f"iter_{step:07}")
    path.mkdir(parents=True, exist_ok=True)
    Path(folder, TRACKER).write_text(str(step))
    return path


def common_state(args):
    namespace = argparse.Namespace(**args, params_dtype=torch.float32)
    return {"args": namespace, "checkpoint_version": 3.0, "iteration": 7}


def save_distributed(models, optimizer, args, folder, metadata):
    state = common_state(args) | sharded_state(models, metadata)
    if optimizer:
        state["optimizer"] = optimizer.sharded_state_dict(state, metadata=metadata)
    dist_checkpointing.save(state, str(step_folder(folder)), content_metadata=metadata)


def save_rank_folders(models, args, folder):
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
    if args["pipeline_model_parallel_size"] > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03}"
    if args["expert_model_parallel_size"] > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03}"
    if parallel_state.get_expert_data_parallel_rank() == 0:
        (step_folder(folder) / name).mkdir()
        state = {key: model.state_dict_for_save_checkpoint() for key, model in by_key(models)}
        torch.save(common_state(args) | state, step_folder(folder) / name / "model_optim_rng.pt")


def load(models, optimizer, folder):
    step = Path(folder, TRACKER).read_text()
    path = str(Path(folder, step if step == "release" else f"iter_{int(step):07}"))
    metadata = dist_checkpointing.load_content_metadata(path) or {}
    state = sharded_state(models, metadata)
    if optimizer:
        state["optimizer"] = optimizer.sharded_state_dict(state, is_loading=True, metadata=metadata)
    state = dist_checkpointing.load(state, path, strict="raise_unexpected")
    for key, model in by_key(models):
        model.load_state_dict(state[key])
    if optimizer:
        optimizer.load_state_dict(state["optimizer"])


def distributed_optimizer(models, seed):
    """Return Adam with the moments of one step on random gradients, which moves no weight."""
    (model,) = models
    settings = DistributedDataParallelConfig(use_distributed_optimizer=True)
    wrapped = DistributedDataParallel(model.config, settings, model)
    config = OptimizerConfig(lr=1e-3, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(config, [wrapped])
    torch.manual_seed(seed * RANKS + dist.get_rank())
    for part in optimizer.chained_optimizers:
        for weight in part.get_parameters():
            weight.grad = torch.randn_like(weight)
        for group in part.optimizer.param_groups:
            group["lr"] = 0.0
        part.optimizer.step()
        # Loading fails on the step count that torch's Adam, unlike the GPU's, keeps per weight.
        part._set_main_param_and_optimizer_states = functools.partial(
            lambda put, weight, state: put(weight, state | {"step": torch.ones(())}),
            part._set_main_param_and_optimizer_states,
        )
    return optimizer


def run(job):
    args, seed = job["args"], "load" in job
    models = build(args)
    randomise(models, seed)
    optimizer = distributed_optimizer(models, seed) if job.get("optimizer") else None
    if "load" in job:
        load(models, optimizer, job["load"])
    if "distributed" in job:
        save_distributed(models, optimizer, args, job["distributed"], job.get("metadata", {}))
    if "rank_folders" in job:
        save_rank_folders(models, args, job["rank_folders"])
    result = logits(models, job["tokens"])
    if dist.get_rank() == RANKS - 1:
        torch.save(result, job["logits"])
    dist.barrier()


def main(rank, store, jobs):
    torch.set_num_threads(1)
    without_a_gpu()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    reuse_process_groups()
    for job in jobs:
        run(job)
    dist.distributed_c10d.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (f"{scratch}/store", json.loads(Path(sys.argv[1]).read_text()))
        torch.multiprocessing.start_processes(main, arguments, RANKS, start_method="fork")
