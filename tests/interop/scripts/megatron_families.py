"""Megatron-Core 0.21's models on four CPU processes: python megatron_families.py JOBS.json.

Each job builds a model from the trainer's `flags`, with the layers that Megatron-Bridge has for
its `model_type`. It loads `load`, saves the model to `distributed`, and saves to `logits` what it
computes from `tokens` and `image`. With `trained`, it saves an optimizer's state there too.
"""

import contextlib
import functools
import json
import logging
import os
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import megatron_trainer  # It sets the environment that the rest reads.
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from megatron.training import argument_utils, arguments
from megatron_stand_ins import (
    TEColumnParallelLinear,
    TENorm,
    TERowParallelLinear,
    from_bridge,
    install,
)

megatron_trainer.without_a_gpu()
megatron_trainer.without_transformer_engine()
megatron_trainer.with_the_adam_of_torch()
install()

from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants  # noqa: E402
from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec  # noqa: E402
from megatron.core.models.hybrid.hybrid_model import HybridModel  # noqa: E402
from megatron.core.models.vision import vit_layer_specs  # noqa: E402

RANKS = 4
TOWER = "qwen_vl.modelling_qwen3_vl"
ON_A_CPU = """
    --micro-batch-size 1 --global-batch-size 4 --seq-length 16 --tokenizer-type NullTokenizer
    --use-cpu-initialization --no-gradient-accumulation-fusion --no-persist-layer-norm
    --no-rope-fusion --no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-gelu-fusion
    --no-bias-dropout-fusion --gdn-kernel-backend torch --moe-token-dispatcher-type allgather
""".split()  # noqa: SIM905


def parsed(flags):
    sys.argv[1:] = [*ON_A_CPU, *flags]
    with contextlib.redirect_stdout(None):
        args = arguments.validate_args(arguments.parse_args())
    multiple = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size
    args.padded_vocab_size = -(-args.vocab_size // multiple) * multiple
    return args


def layers_of(config, model_type):
    if config.experimental_attention_variant:
        return variants.get_transformer_block_with_experimental_attention_variant_spec(config)
    if model_type == "minimax_m2":
        return from_bridge("minimax_m2.minimax_m2_provider").minimax_m2_layer_spec(config)
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    for layer in spec.layer_specs if model_type == "olmoe" else ():
        attention = from_bridge("olmoe.olmoe_provider").OLMoESelfAttention
        layer.submodules.self_attention.module = attention
    return spec


def language_model(args, model_type):
    config = argument_utils.core_transformer_config_from_args(args)
    config.deterministic_mode = True  # The delta net's convolution is then torch's.
    common = {
        "vocab_size": args.padded_vocab_size,
        "max_sequence_length": args.max_position_embeddings,
        "parallel_output": False,
        "share_embeddings_and_output_weights": not args.untie_embeddings_and_output_weights,
        "position_embedding_type": args.position_embedding_type,
        "rotary_base": args.rotary_base,
        "rotary_percent": args.rotary_percent,
        "pg_collection": ProcessGroupCollection.use_mpu_process_groups(),
    }
    if pattern := args.hybrid_layer_pattern:
        spec = hybrid_stack_spec
        if model_type.startswith("qwen3_5"):
            spec = from_bridge("qwen.modeling_qwen35.hybrid").qwen35_hybrid_stack_spec()
        if model_type == "glm_moe_dsa":
            spec = from_bridge("glm_moe_dsa.glm5_hybrid").glm_hybrid_stack_spec(config)
        return HybridModel(config, spec, hybrid_layer_pattern=pattern, **common)
    spec = layers_of(config, model_type)
    mtp = config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, True)
    return GPTModel(config, spec, mtp_block_spec=mtp, **common)


def vision_model(sizes, config):
    parts = ("vision_model", "transformer_config", "attention", "utils")
    model, configs, attention, utils = (from_bridge(f"{TOWER}.{part}") for part in parts)
    layer = vit_layer_specs.get_vit_layer_with_transformer_engine_spec()
    layer.submodules.self_attention.module = attention.Qwen3VLSelfAttention
    linears = (TEColumnParallelLinear, TERowParallelLinear)
    merger = utils.PatchMergerSubmodules(TENorm, *linears)
    own = configs.get_vision_model_config(SimpleNamespace(**sizes), config)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    return model.Qwen3VLVisionModel(own, layer, merger, pg_collection=groups)


def plain_modules(shapes):
    """Bridge takes the tower of Qwen2.5-VL from transformers, which this environment lacks."""
    root = torch.nn.Module()
    for name, shape in shapes.items():
        *path, leaf = name.split(".")
        module = root
        for part in path:
            module = module._modules.setdefault(part, torch.nn.Module())
        module.register_parameter(leaf, torch.nn.Parameter(torch.zeros(shape)))
    return root


def build(job, args):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
    )
    text = language_model(args, job["model_type"])
    if not job.keys() & {"visual", "vision_config"}:
        return text.eval()
    model = MegatronModule(text.config)
    if "visual" in job:
        model.visual = plain_modules(job["visual"])
    else:
        model.vision_model = vision_model(job["vision_config"], text.config)
    model.language_model = text
    return model.eval()


def sharded_state(model, metadata):
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return {"model": model.sharded_state_dict(metadata=metadata | {"dp_cp_group": group})}


@torch.no_grad()
def computed(model, job):
    text, tokens = getattr(model, "language_model", model), torch.tensor(job["tokens"])
    # Predicting further tokens only adds a loss, and needs labels.
    text.mtp_process, text.config.mtp_num_layers = False, None
    results = {"text": text(tokens, torch.arange(tokens.shape[1]).expand_as(tokens), None)}
    if hasattr(model, "vision_model"):
        merged, earlier = model.vision_model(*torch.load(job["image"]))
        results["image"] = torch.stack([merged, *earlier])
    return results


def save_with_optimizer(model, args, folder):
    """Save one state of the distributed optimizer twice, in each of the trainer's formats."""
    groups = ProcessGroupCollection.use_mpu_process_groups()
    sharing = DistributedDataParallelConfig(use_distributed_optimizer=True)
    wrapped = DistributedDataParallel(model.config, sharing, model)
    settings = OptimizerConfig(lr=0.0, min_lr=0.0, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(settings, [wrapped], pg_collection=groups)
    megatron_trainer.invent_gradients(optimizer)
    args.moe_grouped_gemm = False  # Without Transformer Engine, each expert is a module.
    for form in ("dp_reshardable", "fully_reshardable"):
        content = {"distrib_optim_sharding_type": form, "chained_optim_avoid_prefix": True}
        state = sharded_state(model, content)
        metadata = content | {"dp_cp_group": groups.dp_cp}
        state["optimizer"] = optimizer.sharded_state_dict(state, metadata=metadata)
        (step := Path(folder, form)).mkdir(parents=True, exist_ok=True)
        dist.barrier()
        state |= {"args": args, "checkpoint_version": 3.1, "iteration": 1}
        dist_checkpointing.save(state, str(step), content_metadata=content)


def run(job):
    args = parsed(job["flags"])
    model, source = build(job, args), f"{job['load']}/release"
    metadata = dist_checkpointing.load_content_metadata(source) or {}
    state = sharded_state(model, metadata)
    model.load_state_dict(
        dist_checkpointing.load(state, source, strict="raise_unexpected")["model"]
    )
    (step := Path(job["distributed"], "iter_0000007")).mkdir(parents=True, exist_ok=True)
    (step.parent / "latest_checkpointed_iteration.txt").write_text("7")
    common = {"args": args, "checkpoint_version": 3.0, "iteration": 7}
    dist.barrier()
    dist_checkpointing.save(common | sharded_state(model, {}), str(step))
    if "trained" in job:
        save_with_optimizer(model, args, job["trained"])
    results = computed(model, job)
    if dist.get_rank() == 0:
        torch.save(results, job["logits"])


def main(rank, store, jobs):
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_RANK="0")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    # Megatron makes dozens of groups for each set of degrees, and gloo gives each its own threads.
    group_of = functools.cache(dist.new_group)
    dist.new_group = lambda ranks, **_: group_of(tuple(ranks))
    dist.destroy_process_group = lambda _: None
    for job in jobs:
        try:
            run(job)
        except Exception:
            Path(f"{job['logits']}.error").write_text(traceback.format_exc())
        dist.barrier()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        given = (f"{scratch}/store", json.loads(Path(sys.argv[1]).read_text()))
        torch.multiprocessing.start_processes(main, given, RANKS, start_method="fork")
