"""torchtitan 0.4's optimizers, moving average and checkpointers on CPU processes.

Run it as `python torchtitan_run.py JOBS.json`. A job trains the Llama of torchtitan_peer.py on a
number of `ranks`, with Muon for the parameters that match `muon`. It resumes from `folder` if that
has a step, and else saves there at `save_at`, with the `backend` dcp or torch_checkpointing. The
losses, and the weights and their average at the save and at the end, go to the file `result`.
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torchtitan_peer as peer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

peer.allow_a_cpu()

from torch_checkpointing.metadata_manager import DefaultMetadataManager  # noqa: E402
from torchtitan.components import optim  # noqa: E402
from torchtitan.components.checkpointer import dcp, torch_checkpointing  # noqa: E402
from torchtitan.distributed import flex_shard  # noqa: E402


def gathered_without_a_gpu(_, data, process_group=None):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, data)
    return dict(enumerate(everyones))


DefaultMetadataManager._all_gather_pickled_data = gathered_without_a_gpu
# Saving in the background pins memory, which takes a GPU. The files are the same.
torch_checkpointing._async_save_config = torch_checkpointing._sync_save_config
STORAGE = {"storage_config": torch_checkpointing.LocalFileSystemStorageConfig(use_direct_io=False)}
MANAGERS = {
    "dcp": dcp.CheckpointManager,
    "torch_checkpointing": torch_checkpointing.TorchCheckpointingManager,
}


class TrainState:
    step = 0

    def state_dict(self):
        return {"step": self.step, "ntokens_seen": 0}

    def load_state_dict(self, state):
        self.step = state["step"]


def build(job):
    """A run that resumes starts from other weights and rates, which loading must replace."""
    torch.manual_seed("save_at" in job)
    model, tp = peer.build_from_config("llama", "0.4"), job.get("tp", 1)
    for parameter in model.parameters():
        parameter.data.normal_(*((1, 0.2) if parameter.ndim == 1 else (0, 0.06)))
    mesh = init_device_mesh("cpu", (job["ranks"] // tp, tp), mesh_dim_names=("dp_shard", "tp"))
    if tp > 1:
        cut = ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())
        parallelize_module(model.lm_head, mesh["tp"], cut)
    for module in (*model.layers.values(), model):
        fully_shard(module, mesh=mesh["dp_shard"])
    names = [name for name, _ in model.named_parameters() if re.search(job["muon"], name)]
    owned = flex_shard.ComputeLayout({"dp_shard": flex_shard.Owned()}, compute_dtype=torch.bfloat16)
    rate = 1 if "save_at" in job else 50
    muon = optim.DistMuon.Config(
        pattern=job["muon"],
        lr=0.02 * rate,
        compute_sharding_by_fqn=dict.fromkeys(names, owned),
        bucket_configs=[flex_shard.BucketConfig(patterns=("*",))],
    )
    adam = optim.AdamW.Config(pattern=".*", lr=0.001 * rate, fused=False)
    optimizers = optim.OptimizersContainer.Config(optimizers=[muon, adam]).build(
        model_parts=[model]
    )
    return model, optimizers, optim.EMA.Config(decays=job["decays"]).build(model_parts=[model])


class Schedule:
    """The rates stay as they were loaded."""

    def state_dict(self):
        return {"last_epoch": 0}

    def load_state_dict(self, state):
        pass


def whole(state):
    return {name: t.full_tensor() for name, t in state.items() if torch.is_tensor(t)}


def run(rank, store, job):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(job["ranks"]), GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=job["ranks"])
    (model, optimizers, ema), progress, result = build(job), TrainState(), {"losses": {}}
    manager = MANAGERS[job["backend"]].Config(folder=job["folder"], interval=1, keep_latest_k=0)
    manager = manager.build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=Schedule(),
        ema=ema if job.get("ema", True) else None,
        extra_states={"train_state": progress},
        sd_adapter=None,
        **({} if job["backend"] == "dcp" else STORAGE),
    )
    assert manager.load() == ("save_at" not in job)
    for step in range(progress.step, len(job["tokens"])):
        if step == job.get("save_at"):
            progress.step = step
            manager.save(step)
            result |= {"saved": whole(model.state_dict()), "saved_ema": whole(ema.state_dict())}
        tokens = torch.tensor(job["tokens"][step])
        logits = torch.cat([model(row[:-1]) for row in tokens])
        loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
        loss.backward()
        optimizers.step()
        optimizers.zero_grad()
        ema.step(step + 1)
        result["losses"][step] = loss.item()
    result["ema"] = whole(ema.state_dict())
    manager.close()
    if rank == 0:
        torch.save(result, job["result"])
    dist.barrier()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for job in json.loads(Path(sys.argv[1]).read_text()):
        with tempfile.TemporaryDirectory() as scratch:
            given = (f"{scratch}/store", job)
            torch.multiprocessing.start_processes(run, given, job["ranks"], start_method="fork")
