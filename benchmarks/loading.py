"""Loading with no converted copy: `load`, `stream()` and vLLM's ranks, beside the usual ways.

Each time is taken inside a fresh process, once torch or vLLM is imported. Our own imports count.
The arguments are the size in GiB, and which of `whole`, `bucket` and `ranks` to run.
"""

import os
import statistics
import sys

from benchmarks.harness import (
    GIB,
    MEMORY_BACKED,
    RESHARD,
    ROOT,
    make_room,
    measure,
    print_table,
    remove,
    scratch,
    touch_memory,
)
from benchmarks.models import llama_config, write_model, write_safetensors
from tests.support import vllm
from tests.support.minio import running_minio
from tests.support.proxy import running_proxy

_TIMED = """
import sys, time, torch
source, started = sys.argv[1], time.perf_counter()
{}
print(time.perf_counter() - started, total)
"""
_LOAD = """
import ray_reshard
tensors = ray_reshard.load(source, framework="pt", to="hf")
total = sum(tensor.nbytes for tensor in tensors.values())
"""
_LOAD_FILE = """
from safetensors.torch import load_file
tensors = {name: each.clone() for name, each in load_file(f"{source}/model.safetensors").items()}
total = sum(tensor.nbytes for tensor in tensors.values())
"""
_STREAM = """
import ray_reshard
with ray_reshard.open(source, "pt", to="hf") as opened:
    total = sum(tensor.nbytes for _, tensor in opened.stream())
"""
_RUNAI = """
from runai_model_streamer import SafetensorsStreamer
with SafetensorsStreamer() as streamer:
    streamer.stream_file(f"{source}/model.safetensors")
    total = sum(tensor.nbytes for _, tensor in streamer.get_tensors())
"""
_RUNAI_SETTINGS = {"RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0"}
_LAYER_BYTES = 96_000_000


def compare(title, cases, rounds):
    """Run each case's code on its source in turn. The first is the baseline."""
    runs = {name: [] for name in cases}
    for _ in range(rounds):
        for name, (code, source) in cases.items():
            command = [ROOT / ".venv-quant/bin/python", "-c", _TIMED.format(code), source]
            touch_memory(6)
            runs[name].append(measure(command, _RUNAI_SETTINGS))
    found = {name: [run.stdout.split()[-2:] for run in each] for name, each in runs.items()}
    assert len({total for each in found.values() for _, total in each}) == 1, found
    seconds = {name: [float(time) for time, _ in each] for name, each in found.items()}
    peaks = [f"{max(run.peak for run in each) / GIB:.2f} GiB" for each in runs.values()]
    report(title, seconds, "peak", peaks)


def report(title, seconds, column, cells):
    figures = [(min(each), statistics.median(each)) for each in seconds.values()]
    rows = [
        [name, f"{best:.2f}, {median:.2f} s", f"{median / figures[0][1]:.2f}x", cell]
        for name, (best, median), cell in zip(seconds, figures, cells, strict=True)
    ]
    print_table(title, ["way", "best, median", "ratio of the medians", column], rows)


def whole(model, trained, rounds):
    cases = {
        "safetensors' load_file, and a copy": (_LOAD_FILE, model),
        "load": (_LOAD, model),
        "load, from Megatron at TP 2": (_LOAD, trained),
    }
    compare("A whole model from memory-backed files", cases, rounds)
    size, experts = (model / "model.safetensors").stat().st_size, model.parent / "experts"
    tensors = {f"experts.{n}.weight": ("BF16", (768, 1024)) for n in range(size // (3 << 19))}
    write_safetensors(experts / "model.safetensors", tensors)
    cases = {"safetensors' load_file, and a copy": (_LOAD_FILE, experts), "load": (_LOAD, experts)}
    compare(f"As many bytes in {len(tensors):,} small matrices", cases, rounds)
    remove(experts)


def bucket(model, trained, rounds):
    with running_minio(model.parent / "minio") as server, running_proxy(server.port) as proxy:
        os.environ.update(server.environment)
        place, proxy.delay = server.new_bucket(), 0.03
        converted, foreign = place.upload(model, "model"), place.upload(trained, "trained")
        cases = {
            "Run:ai's Model Streamer": (_RUNAI, converted),
            "stream()": (_STREAM, converted),
            "stream(), from Megatron at TP 2": (_STREAM, foreign),
        }
        compare("From MinIO", cases, rounds)
        os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
        compare("From MinIO, with 30 ms added to each request", cases, rounds)
    remove(model.parent / "minio")


def ranks(model, trained, rounds):
    folder, converting = model.parent, []
    for _ in range(rounds):
        make_room(folder / "out", 4)
        converting.append(measure([*RESHARD, "convert", trained, folder / "out", "--to", "hf"]))
    ways = {
        "default": (folder / "out", "auto", {}),
        "foreign": (model, "ray_reshard", {"source": str(trained)}),
        "published": (model, "ray_reshard", {}),
    }
    jobs = [
        vllm.job(served, folder / "saved" / f"{way}{turn}", load_format, tp=2)
        | {"dtype": "bfloat16", "timed": True, "engine": {"model_loader_extra_config": settings}}
        for turn in range(rounds)
        for way, (served, load_format, settings) in ways.items()
    ]
    for first in range(0, len(jobs), len(ways)):  # vLLM keeps every model that it has built.
        vllm.run("0.35", jobs[first : first + len(ways)], folder, "vllm_loading.py")
    found = {
        way: [vllm.results_in(folder / "saved" / f"{way}{turn}") for turn in range(rounds)]
        for way in ways
    }
    digests = [[rank["digests"] for rank in each[0]] for each in found.values()]
    assert digests[0] == digests[1] == digests[2]
    default, foreign, published = (
        [max(rank["seconds"] for rank in turn) for turn in each] for each in found.values()
    )
    seconds = {
        "convert from Megatron at TP 2, then the default loader": [
            run.seconds + load for run, load in zip(converting, default, strict=True)
        ],
        "the default loader alone": default,
        "--load-format ray_reshard, from Megatron at TP 2": foreign,
        "--load-format ray_reshard, from the converted files": published,
    }
    read = [
        f"{sum(r['read'] for r in found[way][0]) / sum(r['held'] for r in found[way][0]):.2f}x"
        for way in ("foreign", "published")
    ]
    report("Two ranks of vLLM 0.35 on the CPU", seconds, "bytes read / held", ["", "", *read])


PARTS = {part.__name__: part for part in (whole, bucket, ranks)}


def main(gib=2, *parts):
    rounds = int(os.environ.get("ROUNDS", 3))
    layers = max(2, round(float(gib) * GIB / _LAYER_BYTES))
    config = llama_config(layers, width=2048, ffn=6144, heads=16, kv_heads=4, vocabulary=8192)
    with scratch(MEMORY_BACKED) as folder:
        model = write_model(folder / "model", config | {"architectures": ["LlamaForCausalLM"]})
        measure([*RESHARD, "convert", model, folder / "trained", "--to", "megatron", "--tp", 2])
        size = (model / "model.safetensors").stat().st_size / GIB
        print(f"\n## Loading {size:.1f} GiB")
        for part in parts or PARTS:
            PARTS[part](model, folder / "trained", rounds)


if __name__ == "__main__":
    main(*sys.argv[1:])
