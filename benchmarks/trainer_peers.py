"""A trainer's folder to Hugging Face: against verl's merger, and slime's and miles's converters.

slime and miles are not packages. Set SLIME to a checkout of THUDM/slime and MILES to one of
radixark/miles, or their rows are left out. The arguments are `dense` or `experts`, and the rounds.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import (
    GIB,
    MEMORY_BACKED,
    MIB,
    RESHARD,
    ROOT,
    measure,
    print_table,
    race,
    remove,
    scratch,
)
from benchmarks.models import experts_config, llama_config, write_model

_PYTHON = ROOT / ".venv-verl/bin/python"
_INTEROP = ROOT / ".venv-interop/bin"
_RANKS = 4
# miles imports these for quantising and training on GPUs. Leaving them out only saves it time.
_WITHOUT_GPUS = """
import sys, types

class Absent(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

for name in (
    "miles.backends.megatron_utils.sglang",
    "miles.backends.megatron_utils.update_weight.common",
    "miles.utils.fp8_kernel",
    "miles.utils.mxfp8",
    "miles.utils.nvfp4",
    "miles_plugins.megatron_bridge",
):
    sys.modules[name] = Absent(name)
"""


def save_as_verl_does(model, verl):
    """Runs in the peers' environment, as does all that imports torch."""
    import tokenizers
    import torch
    import transformers

    config = json.loads(Path(model, "config.json").read_text())
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(
        f"{verl}/huggingface"
    )
    Path(verl, "huggingface/config.json").write_text(json.dumps(config))
    Path(verl, "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": _RANKS}))
    with scratch() as folder:
        arguments = (f"file://{folder}/store", model, verl)
        torch.multiprocessing.start_processes(_save_rank, arguments, _RANKS, start_method="fork")


def add_trainer_arguments(model, megatron):
    import torch

    config = json.loads(Path(model, "config.json").read_text())
    common = torch.load(f"{megatron}/common.pt", weights_only=False)
    common["args"] = argparse.Namespace(
        num_layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        num_attention_heads=config["num_attention_heads"],
        num_query_groups=config["num_key_value_heads"],
        vocab_size=config["vocab_size"],
        num_experts=config.get("num_experts"),
        **dict.fromkeys(["kv_channels", "q_lora_rank"]),
    )
    torch.save(common, f"{megatron}/common.pt")


def _save_rank(rank, store, model, verl):
    import torch
    from safetensors.torch import load_file
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=_RANKS)
    mesh = init_device_mesh("cpu", (_RANKS,), mesh_dim_names=("fsdp",))
    state = {
        name: DTensor.from_local(whole.chunk(_RANKS)[rank].clone(), mesh, [Shard(0)])
        for name, whole in load_file(f"{model}/model.safetensors").items()
    }
    torch.save(state, f"{verl}/model_world_size_{_RANKS}_rank_{rank}.pt")
    torch.distributed.barrier()


def _in_environment(python, function, *arguments, env=None):
    command = [python, "-m", __spec__.name, "--call", function.__name__, *map(str, arguments)]
    subprocess.run(command, check=True, env=os.environ | (env or {}))


def _megatron_of(model, python, *degrees):
    folder = model.with_name("megatron")
    measure([*RESHARD, "convert", model, folder, "--to", "megatron", *degrees])
    (step,) = {file.parent for file in folder.glob("*/common.pt")}
    _in_environment(python, add_trainer_arguments, model, step)
    return step


def _compare(title, model, out, pairs, rounds):
    """Race each pair of our command and a peer's, and check every result against the model."""

    def check_and_clear():
        if list(out.glob("*.safetensors")):
            measure([*RESHARD, "diff", model, out])
        remove(out)
        os.sync()

    rows = []
    for name, (command, peer) in pairs.items():
        commands = {"ours": command, "peer": peer, "import": [*peer, "--help"]}
        ours, theirs, importing = race(commands, before=check_and_clear, rounds=rounds).values()
        costs = [f"{run}; {run.peak / MIB:,.0f} MiB" for run in (ours, theirs, importing)]
        rows.append([name, *costs, f"{theirs.seconds / ours.seconds:.1f}x"])
    size = (model / "model.safetensors").stat().st_size / GIB
    header = ["peer", "ray-reshard: best, median", "the peer", "its start-up", "faster by"]
    print_table(f"{title} of {size:.1f} GiB to Hugging Face", header, rows)


def dense(rounds):
    config = llama_config(20, width=2048, ffn=5632, heads=16, kv_heads=4)
    with scratch() as folder:
        model, verl, out = write_model(folder / "model", config), folder / "verl", folder / "out"
        _in_environment(_PYTHON, save_as_verl_does, model, verl)
        merger = [_PYTHON, "-m", "verl.model_merger", "merge", "--backend", "fsdp"]
        peers = {"verl's merger": (verl, [*merger, "--local_dir", verl, "--target_dir", out])}
        if slime := os.environ.get("SLIME"):
            step = _megatron_of(model, _PYTHON, "--tp", 2)
            tool = [_PYTHON, f"{slime}/tools/convert_torch_dist_to_hf.py"]
            tool += ["--model-name", "llama", "--vocab-size", config["vocab_size"]]
            tool += ["--input-dir", step, "--output-dir", out]
            peers["slime's converter"] = (step, ["env", f"PYTHONPATH={slime}", *tool])
        pairs = {
            name: ([*RESHARD, "convert", source, out, "--to", "hf", "--config", model], peer)
            for name, (source, peer) in peers.items()
        }
        _compare("A dense model", model, out, pairs, rounds)


def experts(rounds):
    if not (miles := os.environ.get("MILES")):
        return
    config = experts_config(layers=12, experts=64, width=2048, expert_width=384)
    with scratch(MEMORY_BACKED) as folder:
        model = write_model(folder / "model", config)
        step = _megatron_of(model, _INTEROP / "python", "--ep", 4)
        (folder / "sitecustomize.py").write_text(_WITHOUT_GPUS)
        paths = os.pathsep.join([str(ROOT), str(folder), miles])
        arguments = (model, step, miles, rounds)
        _in_environment(_INTEROP / "python", on_one_cluster, *arguments, env={"PYTHONPATH": paths})


def on_one_cluster(model, step, miles, rounds):
    """Both programs join the same running cluster, with a worker for each core."""
    from ray.cluster_utils import Cluster

    out, cores = Path(model).with_name("out"), os.cpu_count()
    head = {"num_cpus": cores, "include_dashboard": False, "object_store_memory": 200 * MIB}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    os.environ["RAY_ADDRESS"] = cluster.address
    ours = [*RESHARD, "convert", step, out, "--to", "hf", "--config", model, "--ray", "auto"]
    peer = [sys.executable, f"{miles}/tools/convert_torch_dist_to_hf_ray.py", "--no-progress"]
    peer += ["--input-dir", step, "--output-dir", out, "--origin-hf-dir", model]
    peer += ["--model-name", "qwen3moe", "--concurrency", cores]
    # We store this norm under both of Megatron's names, and a trainer under the other alone.
    peer += ["--source-key-regex", r"^(?!.*linear_fc1\.layer_norm)"]
    try:
        pairs = {"miles's converter": (ours, peer)}
        _compare("On Ray, a mixture of experts", Path(model), out, pairs, int(rounds))
    finally:
        cluster.shutdown()


def main(kind=None, rounds=3):
    for comparison in (dense, experts):
        if kind in (None, comparison.__name__):
            comparison(int(rounds))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--call"]:
        globals()[sys.argv[2]](*sys.argv[3:])
    else:
        main(*sys.argv[1:])
