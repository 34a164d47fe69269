"""What the ranks of the interop tests do. Each function runs on every rank."""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.torch_ranks import TOKENS, llama, save_on_rank_0, sharded, train


def _training(seed, lr):
    model = sharded(llama(seed))
    return model, torch.optim.AdamW(model.parameters(), lr=lr)


def _state(model, optimizer, step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optim": moments, "step": step}


def train_and_save_midway(folder):
    model, optimizer = _training(seed=0, lr=0.01)
    losses = train(model, optimizer, range(3))
    dcp.save(_state(model, optimizer, 3), checkpoint_id=folder / "saved")
    save_on_rank_0(losses + train(model, optimizer, range(3, 8)), folder / "losses.pt")


def resume(checkpoint, losses):
    """Starts from other weights and another learning rate, which the checkpoint must replace."""
    model, optimizer = _training(seed=5, lr=0.5)
    state = _state(model, optimizer, 0)
    dcp.load(state, checkpoint_id=checkpoint)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )
    save_on_rank_0(train(model, optimizer, range(state["step"], 8)), losses)


def train_from_weights(checkpoint, losses):
    model, optimizer = _training(seed=5, lr=0.01)
    dcp.load(model.state_dict(), checkpoint_id=checkpoint)
    save_on_rank_0(train(model, optimizer, range(4)), losses)


def _on_four_ranks():
    """Return the model under FSDP, under HSDP, and under FSDP over tensor parallelism."""
    hybrid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))
    both = init_device_mesh("cpu", (2, 2), mesh_dim_names=("fsdp", "tp"))
    plan = {
        "gate_proj": ColwiseParallel(),
        "up_proj": ColwiseParallel(),
        "down_proj": RowwiseParallel(),
    }
    with_tp = llama()
    for layer in with_tp.model.layers:
        parallelize_module(layer.mlp, both["tp"], plan)
    models = {"fsdp": sharded(llama()), "hsdp": sharded(llama(), hybrid)}
    return models | {"fsdp_tp": sharded(with_tp, both["fsdp"])}


def save_without_collectives(folder):
    """Saves each run both ways, and then states in which the ranks do not agree."""
    rank = dist.get_rank()

    def save(state, name, **writer):
        writer = dcp.FileSystemWriter(folder / name, **writer)
        dcp.save(state, storage_writer=writer, use_collectives=False)

    for name, model in (_on_four_ranks() | {"ddp": llama()}).items():
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        losses = train(model, optimizer, range(3))
        state = _state(model, optimizer, 3) | {"tags": {"a", "b", "c"}, "empty": torch.ones(0, 2)}
        save(state, name, thread_count=3 if name == "hsdp" else 1)
        dcp.save(state, checkpoint_id=folder / f"{name}-together")
        save_on_rank_0(losses + train(model, optimizer, range(3, 8)), folder / f"{name}.pt")

    large = torch.zeros(600, 1000)
    save({"w": large}, "threads", thread_count=4)
    save({"w": large, "e": torch.ones(0)}, "files", single_file_per_rank=False)
    save({"w": large, "rng": torch.tensor([rank]), "loader": {"seen": rank}}, "own-state")
    save({"w": large, "queue": torch.ones(rank + 1)}, "own-shape")
    save({"w": large, "trainer": {"step": 5 + (rank == 3)}}, "two-steps")
    large[217, 413] = rank == 2
    save({"w": large}, "drifted")

    stage = torch.nn.ModuleDict({str(rank // 2): torch.nn.Linear(2, 2)})
    for parameter in stage.parameters():
        torch.nn.init.constant_(parameter, rank // 2)
    save(_state(stage, torch.optim.AdamW(stage.parameters()), 0), "stages")


def save_like_verl(folder):
    """verl's FSDPCheckpointManager gives each rank's state_dict() to torch.save."""
    for name, model in _on_four_ranks().items():
        os.makedirs(folder / name, exist_ok=True)
        suffix = f"world_size_4_rank_{dist.get_rank()}.pt"
        torch.save(model.state_dict(), folder / name / f"model_{suffix}")
        torch.save(
            torch.optim.AdamW(model.parameters()).state_dict(), folder / name / f"optim_{suffix}"
        )
        if dist.get_rank() == 0:
            model.config.save_pretrained(folder / name / "huggingface")


def save_with_accelerate(folder):
    from types import SimpleNamespace

    from accelerate import FullyShardedDataParallelPlugin, PartialState
    from accelerate.utils import save_fsdp_model

    PartialState(cpu=True)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    # An Accelerator will not run FSDP on a CPU, and saving asks it only for this.
    accelerator = SimpleNamespace(process_index=dist.get_rank())
    for name in ("dcp", "per_rank"):
        model = sharded(llama())
        save_fsdp_model(plugin, accelerator, model, folder / name, use_dcp=name == "dcp")
        if dist.get_rank() == 0:
            model.config.save_pretrained(folder / name)


def train_with_deepspeed(folder, cases):
    """Saves each case, and beside it what the live engine says that it holds."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    # Its all-reduce through shared memory is compiled on first use, for minutes. gloo will do.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    for case, (zero, tied_and_frozen) in cases.items():
        model = llama(tie_word_embeddings=tied_and_frozen).bfloat16()
        expected = {}
        if tied_and_frozen:
            name = "model.layers.0.mlp.up_proj.weight"
            expected[name] = model.get_parameter(name).requires_grad_(False).clone()
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        groups = [{"params": [p for p in trained.values() if p.ndim == n]} for n in (2, 1)]
        buckets = {"reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "bf16": {"enabled": True},
            "zero_optimization": zero | buckets,
        }
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(TOKENS[0], labels=TOKENS[0]).loss)
        engine.step()
        engine.save_checkpoint(str(folder / case))
        if zero["stage"] < 3:  # It links moments to parameters when only the first group has any.
            engine.optimizer._hp_optimizer_states_linked = False
            engine.optimizer._lazy_init_hp_params_optimizer_state()
        for name, parameter in trained.items():
            expected[name] = safe_get_full_fp32_param(parameter)
            for moment in ("exp_avg", "exp_avg_sq"):
                expected[f"{name}.{moment}"] = safe_get_full_optimizer_state(parameter, moment)
        expected.setdefault("lm_head.weight", expected["model.embed_tokens.weight"])
        save_on_rank_0(expected, folder / f"{case}.pt")
        if dist.get_rank() == 0:
            model.config.save_pretrained(folder / case)
