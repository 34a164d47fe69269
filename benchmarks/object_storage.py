"""Requests and bytes at a proxy in front of MinIO, and speed beside s5cmd."""

import os
import sys
from collections import Counter

import yaml

from benchmarks.harness import (
    MEMORY_BACKED,
    MIB,
    RESHARD,
    measure,
    print_table,
    race,
    remove,
    scratch,
)
from benchmarks.models import write_llama
from tests.support.minio import find_tool, running_minio
from tests.support.proxy import running_proxy

_LAYOUTS = {
    "transposed": {
        "mesh": {"tp": 8},
        "transforms": [{"op": "transpose", "match": "*_proj.weight"}],
        "rules": [{"match": "*norm.weight"}, {"match": "*", "shard": ["tp", None]}],
    },
    "replicated": {"mesh": {"dp": 4}, "rules": [{"match": "*"}]},
}


class Bench:
    def __init__(self, folder, bucket, proxy):
        self.folder, self.bucket, self.proxy = folder, bucket, proxy
        self.s5cmd = [
            find_tool("s5cmd"),
            "--log",
            "error",
            "--endpoint-url",
            bucket.server.endpoint,
        ]

    def convert(self, source, target, *options):
        urls = self.bucket.url(source), self.bucket.url(target)
        return [*RESHARD, "convert", *urls, *options, "--memory", "512MiB"]

    def through_proxy(self, command):
        return ["env", f"AWS_ENDPOINT_URL={self.proxy.endpoint}", *command]

    def start_clean(self):
        remove(self.folder / "download")
        if self.bucket.fs.exists(self.bucket.url("out")):
            self.bucket.fs.rm(self.bucket.url("out"), recursive=True)
        # MinIO keeps deleted objects for minutes, which would fill the memory.
        for deleted in (self.folder / "minio/.minio.sys/tmp/.trash").glob("*"):
            remove(deleted)
        self.proxy.requests.clear()

    def reads_of(self, source, *options):
        self.start_clean()
        run = measure(self.through_proxy(self.convert(source, "out", *options)))
        return run, [request for request in self.proxy.requests if request.is_read]

    def count_requests(self, needed):
        cases = {
            "TP 8 to 2": ("tp8", "--tp", 2),
            "TP 2 to 8": ("tp2", "--tp", 8),
            "FSDP 64 to TP 8": ("fsdp64", "--tp", 8),
            "whole to TP 8": ("whole", "--tp", 8),
            "whole to TP 8, transposed": ("whole", "--layout", self.folder / "transposed.yaml"),
        }
        rows = []
        for case, arguments in cases.items():
            run, reads = self.reads_of(*arguments)
            fetched = sum(request.received for request in reads)
            average, peak = f"{fetched / len(reads) / MIB:.1f} MiB", f"{run.peak / MIB:.0f} MiB"
            rows.append([case, f"{fetched / needed:.3f}x", len(reads), average, peak])
        header = ["case", "fetched / needed", "reads, headers included", "average read", "peak"]
        print_table(f"{needed / (1 << 30):.1f} GiB from S3 to S3 at --memory 512MiB", header, rows)

    def count_replicas(self):
        by_file = Counter()
        for request in self.reads_of("replicated")[1]:
            by_file[request.path] += request.received
        shares = [f"{size / by_file.total():.0%}" for _, size in by_file.most_common(4)]
        print_table("Four replicas merged", ["share of the bytes from each"], [[", ".join(shares)]])

    def time_it(self):
        download, url = self.folder / "download", self.bucket.url
        s5cmd = " ".join(self.s5cmd)
        both = f"{s5cmd} cp '{url('tp2')}/*' {download}/ && {s5cmd} cp {download}/ {url('out')}/"
        ours = self.convert("tp2", "out", "--tp", 8)
        runs = race({"s5cmd": ["sh", "-c", both], "ours": ours}, before=self.start_clean, rounds=3)
        for self.proxy.delay in (0, 0.03):
            proxied = {self.proxy.delay: self.through_proxy(ours)}
            runs |= race(proxied, before=self.start_clean, rounds=3)
        seconds = {name: run.seconds for name, run in runs.items()}
        rows = [
            ["s5cmd down, then up", seconds["ours"], seconds["s5cmd"]],
            ["the same without the 30 ms", seconds[0.03], seconds[0]],
        ]
        cells = [[f"{a:.1f} s", name, f"{b:.1f} s", f"{a / b:.2f}x"] for name, a, b in rows]
        header = ["ray-reshard", "baseline", "its time", "ratio"]
        print_table("TP 2 to 8 from S3 to S3, and with 30 ms added to each request", header, cells)


def main(gib=1.5):
    with (
        scratch(MEMORY_BACKED) as folder,
        running_minio(folder / "minio") as server,
        running_proxy(server.port) as proxy,
    ):
        os.environ.update(server.environment)
        bench = Bench(folder, server.new_bucket(), proxy)
        whole = write_llama(folder / "whole", gib)
        needed = (whole / "model.safetensors").stat().st_size
        for name, layout in _LAYOUTS.items():
            (folder / f"{name}.yaml").write_text(yaml.safe_dump(layout))
        sources = {"whole": (), "tp2": ("--tp", 2), "tp8": ("--tp", 8), "fsdp64": ("--fsdp", 64)}
        for name, options in sources.items():
            measure([*RESHARD, "convert", whole, bench.bucket.url(name), *options])
        bench.count_requests(needed)
        for name in ("tp8", "fsdp64"):
            bench.bucket.fs.rm(bench.bucket.url(name), recursive=True)
        bench.time_it()
        proxy.delay = 0
        options = ("--layout", folder / "replicated.yaml", "--include", "*.self_attn.*")
        measure([*RESHARD, "convert", whole, bench.bucket.url("replicated"), *options])
        bench.count_replicas()


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
