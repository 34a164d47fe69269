"""Real ranks of torch.distributed on the CPU, and the tiny model that they train."""

import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

TOKENS = torch.randint(0, 101, (8, 2, 9), generator=torch.Generator().manual_seed(1))


def run_ranks(count, function, *args):
    """Ranks are forked from one server, so that torch is imported once for all of them."""
    multiprocessing.set_forkserver_preload([__name__])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank,
            (count, f"file://{folder}/store", function, args),
            count,
            start_method="forkserver",
        )


def _rank(rank, count, store, function, args):
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=count)
    function(*args)
    dist.barrier()
    dist.destroy_process_group()


def llama(seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 50, "vocab_size": 101}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes, **heads, **changes))


def sharded(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model, optimizer, steps):
    """Every rank takes the same batch, so the losses do not depend on the number of ranks."""
    losses = []
    for step in steps:
        loss = model(TOKENS[step], labels=TOKENS[step]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def save_on_rank_0(value, path):
    if dist.get_rank() == 0:
        torch.save(value, path)


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS[0]).logits


def assert_same_tensors(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(_bits(actual[name]), _bits(tensor)), name


def _bits(tensor):
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
