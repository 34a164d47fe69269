"""DeepSpeed and FSDP2 runs of the batches that Megatron's runs take. Each is run on every rank."""

import os
import re

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM

import ray_reshard
from tests.support.megatron_runs import SAVED_AT, STEPS, TOKENS
from tests.support.torch_ranks import save_on_rank_0, sharded


def run_all(jobs, results):
    """`jobs` has a function of this module and its options, by name."""
    save_on_rank_0({name: run(**options) for name, (run, options) in jobs.items()}, results)


def _fresh(config, resumes):
    """A run that resumes starts from other weights and another rate, which loading must replace."""
    torch.manual_seed(resumes)
    settings = AutoConfig.from_pretrained(config, initializer_range=0.2)
    return AutoModelForCausalLM.from_config(settings, dtype=torch.float32)


def _adam(model, rate, groups, decay=0.1):
    if isinstance(groups, list):
        return torch.optim.AdamW(_param_groups(model, groups), rate)
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == m] for m in (1, 0))
    two = [{"params": matrices, "weight_decay": decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(two if groups == 2 else model.parameters(), rate, weight_decay=0.0)


def _param_groups(model, groups):
    """Each group is a regular expression for its parameters' names, and its settings."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return [
        {"params": [p for name, p in trained.items() if re.search(pattern, name)], **settings}
        for pattern, settings in groups
    ]


def _freeze(model, pattern):
    for name, parameter in model.named_parameters() if pattern else ():
        parameter.requires_grad_(not re.search(pattern, name))


def _loss(model, step):
    tokens = torch.tensor(TOKENS[step])
    logits = model(tokens[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def deepspeed_run(
    config, stage, load=None, save=None, save_at=None, groups=2, rate=None, decay=0.1, frozen=None
):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # Its all-reduce through shared memory is compiled on first use, for minutes. gloo will do.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = _fresh(config, bool(load))
    _freeze(model, frozen)
    if frozen and load:
        file = load / f"global_step{SAVED_AT}/mp_rank_00_model_states.pt"
        model.load_state_dict(torch.load(file)["module"], strict=False)
    buckets = {"reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
    settings = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, **buckets},
        "checkpoint": {"load_universal": bool(load)},
    }
    optimizer = _adam(model, rate or (0.5 if load else 0.01), groups, decay)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    if load:
        engine.load_checkpoint(str(load))
    return _deepspeed_losses(engine, model, save, save_at)


def _deepspeed_losses(engine, model, save, save_at):
    losses = {}
    for step in range(engine.global_steps, STEPS):
        if step == save_at:
            engine.save_checkpoint(str(save))
            _save_config(model, save)
        loss = _loss(engine, step)
        engine.backward(loss)
        engine.step()
        losses[step] = loss.item()
    return losses


def deepspeed_client_state(load, save, key):
    """Load a universal checkpoint, and save it as ZeRO does, with one entry of the client's."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = _fresh(load, resumes=True)
    settings = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 50_000},
        "checkpoint": {"load_universal": True},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=_adam(model, 0.1, 1), config=settings)
    _, client = engine.load_checkpoint(str(load))
    engine.save_checkpoint(str(save), client_state={key: client[key]})


def deepspeed_muon_run(config, stage, load=None, save=None, after_loading="", zero=None):
    """DeepSpeed builds its own Muon and Adam. `after_loading` is the code that we print for it."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    torch.compiler.set_stance("force_eager")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model, rate = _fresh(config, bool(load)), 50 if load else 1
    rates = {"muon_lr": 0.02 * rate, "adam_lr": 0.01 * rate, "weight_decay": 0.1}
    buckets = {"reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
    settings = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_scatter": False, **buckets, **(zero or {})},
        "optimizer": {"type": "Muon", "params": rates | {"torch_adam": True, "eps": 1e-8}},
        "checkpoint": {"load_universal": bool(load)},
    }
    engine, *_ = deepspeed.initialize(model=model, config=settings)
    if load:
        engine.load_checkpoint(str(load))
        exec(after_loading, {"torch": torch, "engine": engine, "folder": load})
    return _deepspeed_losses(engine, model, save, SAVED_AT if save else None)


def fsdp_run(config, load=None, save=None, save_at=None, groups=2, straight=False):
    """With `straight`, it loads another framework's save as that lies."""
    model = sharded(_fresh(config, bool(load)))
    optimizer, first = _adam(model, 0.5 if load else 0.01, groups), 0
    if load:
        weights, moments = get_state_dict(model, optimizer)
        state = {**weights, "optimizer": moments}
        reader = ray_reshard.dcp_reader(load) if straight else dcp.FileSystemReader(load)
        dcp.load(state, storage_reader=reader)
        moments = state.pop("optimizer")
        set_state_dict(model, optimizer, model_state_dict=state, optim_state_dict=moments)
        (first,) = {int(state["step"]) for state in optimizer.state.values()}
    losses = {}
    for step in range(first, STEPS):
        if step == save_at:
            weights, moments = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optim": moments}, checkpoint_id=save / "dcp")
            _save_config(model, save / "dcp")
            _save_like_verl(model, optimizer, save / "verl")
        loss = _loss(model, step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
    return losses


def several_optimizers_run(
    config, optimizers, load=None, save=None, tp=1, flattened=False, frozen=None, slowed=None
):
    """FSDP2 with `optimizers`: by the key to save it under, a class of torch.optim and its groups.

    From the step of the save on, the rates are `slowed` by a factor.
    """
    model = _fresh(config, bool(load))
    _freeze(model, frozen)
    mesh = init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    cuts = {"gate_proj": ColwiseParallel, "up_proj": ColwiseParallel, "down_proj": RowwiseParallel}
    for layer in model.model.layers if tp > 1 else ():
        parallelize_module(layer.mlp, mesh["tp"], {name: cut() for name, cut in cuts.items()})
    sharded(model, mesh["dp"])
    built = {
        key: getattr(torch.optim, kind)(_param_groups(model, groups))
        for key, (kind, groups) in optimizers.items()
    }
    every = list(built.values())
    groups = [group for optimizer in every for group in optimizer.param_groups]
    if load:
        for group in groups:
            group.update(lr=0.5, weight_decay=0.5)
        weights, moments = get_state_dict(model, every)
        state = {**weights, "optimizer": moments}
        dcp.load(state, checkpoint_id=load)
        moments = state.pop("optimizer")
        set_state_dict(model, every, model_state_dict=state, optim_state_dict=moments)
    losses = {}
    for step in range(SAVED_AT if load else 0, STEPS):
        if step == SAVED_AT and not load:
            for group in groups if slowed else ():
                group.update(initial_lr=group["lr"], lr=group["lr"] * slowed)
            options, state = StateDictOptions(flatten_optimizer_state_dict=flattened), {}
            for key, optimizer in built.items():
                weights, state[key] = get_state_dict(model, optimizer, options=options)
            dcp.save({"model": weights, **state}, checkpoint_id=save)
            _save_config(model, save)
        loss = _loss(model, step)
        loss.backward()
        for optimizer in every:
            optimizer.step()
            optimizer.zero_grad()
        losses[step] = loss.item()
    return losses


def _save_like_verl(model, optimizer, folder):
    """verl's FSDPCheckpointManager gives each rank's two state_dict()s to torch.save."""
    os.makedirs(folder, exist_ok=True)
    suffix = f"world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    torch.save(model.state_dict(), folder / f"model_{suffix}")
    torch.save(optimizer.state_dict(), folder / f"optim_{suffix}")
    _save_config(model, folder / "huggingface")


def _save_config(model, folder):
    if dist.get_rank() == 0:
        model.config.save_pretrained(folder)
