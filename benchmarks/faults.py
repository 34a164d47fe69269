"""A seeded campaign of faults, against real MinIO, real Ray and local disks.

Each run converts a checkpoint of 42 MiB, half of the time over an older one in another format.
It meets its fault up to three times, and is then run again until it ends. After every attempt,
whatever passes as a checkpoint must be the old or the new one, whole. At the end the target must
equal an undisturbed conversion in every byte, with no upload left open.

    python -m benchmarks.faults [--scale 1.0] [--seed 0] [--only TEXT]
"""

import argparse
import os
import random
import shutil
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import psutil

import ray_reshard
from benchmarks.harness import MIB, print_table, scratch
from tests.support.drivers import Driver, Trap, small_disk
from tests.support.llama import files_of, save_llama
from tests.support.loopback import keep_on_loopback
from tests.support.minio import running_minio
from tests.support.places import assert_whole_or_nothing, converted, keys_of, open_uploads
from tests.support.proxy import running_proxy
from tests.support.tensors import assert_same_bits, load_whole

TARGETS = [{"tp": 2}, {"max_shard_size": "18MB"}, {}, {"to": "dcp", "fsdp": 2}]
COLUMNS = ["runs", "attempts", "hit", "stopped", "in commit", "resumed", "retries", "bit-exact"]

_NODE = {"num_cpus": 1, "object_store_memory": 100 << 20}
_QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 200,
    "health_check_timeout_ms": 3000,
    "health_check_failure_threshold": 5,
}


class Site:
    """The source, the servers, and what each kind of target must end as."""

    def __init__(self, folder, stack, bucket, proxy):
        self.folder, self.bucket, self.proxy, self._stack = folder, bucket, proxy, stack
        self.local = folder / "source"
        self.tensors = save_llama(self.local, width=512, ffn=2048, vocabulary=14000)
        self.remote = bucket.upload(self.local, "source")
        save_llama(folder / "earlier")
        self.olds = [converted(folder / "earlier", folder / f"old-{n}", tp=n) for n in (2, 4)]
        self.olds.append(converted(folder / "earlier", folder / "old-whole"))
        self._expected, self._cluster, self._disk = {}, None, None

    def expected(self, source, options):
        """An undisturbed conversion, itself checked against the arrays that were saved."""
        key = (source, str(options))
        if key not in self._expected:
            folder, whole = self.folder / "expected", self.folder / "whole"
            self._expected[key] = converted(source, folder, **options)
            ray_reshard.convert(folder, whole)
            assert_same_bits(load_whole(whole), self.tensors)
            shutil.rmtree(folder)
            shutil.rmtree(whole)
        return self._expected[key]

    @property
    def disk(self):
        if self._disk is None:
            self._disk = self._stack.enter_context(small_disk(self.folder / "disk", 64 * MIB))
        return self._disk

    @property
    def cluster(self):
        if self._cluster is None:
            from ray.cluster_utils import Cluster

            head = {**_NODE, "include_dashboard": False, "_system_config": _QUICK_TO_NOTICE}
            self._cluster = Cluster(initialize_head=True, head_node_args=head)
            self._stack.callback(self._cluster.shutdown)
            self._cluster.add_node(**_NODE)
        return self._cluster

    def workers(self):
        """The processes that run tasks for our own nodes."""
        for node in self.cluster.list_all_nodes():
            raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
            for child in raylet.children(recursive=True):
                with suppress(psutil.Error):
                    if "".join(child.cmdline()).startswith("ray::_perform"):
                        yield child

    def kill_workers(self):
        for worker in list(self.workers()):
            with suppress(psutil.Error):
                worker.kill()

    def kill_node(self):
        (node,) = self.cluster.worker_nodes
        node.kill_all_processes(check_alive=False, allow_graceful=False)
        self.cluster.worker_nodes.remove(node)

    def restore_node(self):
        if not self.cluster.worker_nodes:
            self.cluster.add_node(**_NODE, wait=False)


class Trial:
    """One run. A fault is a method that makes one attempt, and returns its result."""

    def __init__(self, site, rng, name, *, on_s3, on_ray, on_small_disk):
        self.site, self.rng, self.name, self.on_s3 = site, rng, name, on_s3
        self.source = site.remote if rng.random() < 0.5 and (on_s3 or on_ray) else site.local
        if on_ray and not on_s3:
            self.source = site.remote  # Its requests tell when tasks are running.
        self.options = rng.choice(TARGETS)
        self.wholes = [site.expected(self.source, self.options)]
        self.folder = (site.disk if on_small_disk else site.folder) / name
        self.url = site.bucket.url(name) if on_s3 else str(self.folder)
        self.ray = site.cluster.address if on_ray else None
        self.overwrite, self.hit = rng.random() < 0.5, False
        if self.overwrite:
            self.wholes.append(rng.choice(site.olds))
            for path, data in self.wholes[-1].items():
                self._put(path, data)

    def _put(self, path, data):
        if self.on_s3:
            self.site.bucket.fs.pipe_file(f"{self.url}/{path}", data)
        else:
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).write_bytes(data)

    def files(self):
        return keys_of(self.site.bucket, self.name) if self.on_s3 else files_of(self.folder)

    def remove(self):
        if self.on_s3:
            self.site.bucket.fs.rm(self.url, recursive=True)
        else:
            shutil.rmtree(self.folder)

    def start(self, trap=None, *, threads=False):
        settings = {"overwrite": self.overwrite, "memory": self.rng.choice(["20MiB", "48MiB"])}
        ray = None if threads else self.ray
        return Driver(self.source, self.url, trap, ray=ray, **settings, **self.options)

    def _through_proxy(self, fault):
        self.site.proxy.fault = fault
        try:
            self.driver = self.start()
            return self.driver.result()
        finally:
            self.site.proxy.fault = lambda request: None

    def _at_request(self, nth, action, counts=lambda request: True):
        seen = count(1)

        def fault(request):
            if counts(request) and next(seen) == nth:
                self.hit = True
                action()
                return self.rng.choice([None, "reset"])
            return None

        return self._through_proxy(fault)

    def _among_tasks(self, action):
        def moves_weights(request):
            return request.is_part or (request.is_read and _length(request) > MIB)

        return self._at_request(self.rng.randint(1, 4), action, moves_weights)

    def killed_at_a_file_operation(self):
        result = self.start(Trap(self.name, self.rng.randint(1, 70))).result()
        self.hit = result is None
        return result

    def killed_after_a_while(self):
        driver = self.start()
        driver.process.join(self.rng.uniform(0.02, 0.25))
        driver.signal()
        self.hit = (result := driver.result()) is None
        return result

    def killed_at_a_request(self):
        def writes(request):
            return request.method not in ("GET", "HEAD")

        return self._at_request(self.rng.randint(1, 28), lambda: self.driver.signal(), writes)

    def killed_among_tasks(self):
        return self._among_tasks(lambda: self.driver.signal())

    def workers_killed(self):
        return self._among_tasks(self.site.kill_workers)

    def node_killed(self):
        result = self._among_tasks(self.site.kill_node)
        self.site.restore_node()
        return result

    def _flaky(self, faults):
        def fault(request):
            if self.rng.random() < 0.2:
                self.hit = True
                return self.rng.choice(faults)
            return None

        return self._through_proxy(fault)

    def throttled(self):
        return self._flaky([503, 503, 500])

    def connections_cut(self):
        return self._flaky(["reset", "lose", "cut"])

    def bucket_full(self):
        room = count(self.rng.randint(0, 12), -1)

        def fault(request):
            if request.method in ("PUT", "POST") and next(room) <= 0:
                self.hit = True
                return 507
            return None

        return self._through_proxy(fault)

    def disk_full(self):
        ballast = self.site.disk / "ballast"
        result = self.start(
            Trap(self.name, self.rng.randint(1, 40), "fill", ballast.parent)
        ).result()
        self.hit = ballast.exists()
        ballast.unlink(missing_ok=True)
        return result


def _length(request):
    first, _, last = request.headers["range"].removeprefix("bytes=").partition("-")
    return int(last) - int(first) + 1


# The fault, the target, the executor and the number of runs.
KINDS = [
    (Trial.killed_at_a_file_operation, "disk", "threads", 60),
    (Trial.killed_after_a_while, "disk", "threads", 20),
    (Trial.disk_full, "disk", "threads", 25),
    (Trial.killed_at_a_request, "S3", "threads", 45),
    (Trial.throttled, "S3", "threads", 14),
    (Trial.connections_cut, "S3", "threads", 20),
    (Trial.bucket_full, "S3", "threads", 8),
    (Trial.workers_killed, "disk", "Ray", 3),
    (Trial.workers_killed, "S3", "Ray", 3),
    (Trial.node_killed, "disk", "Ray", 2),
    (Trial.node_killed, "S3", "Ray", 2),
    (Trial.killed_among_tasks, "disk", "Ray", 3),
    (Trial.killed_among_tasks, "S3", "Ray", 3),
]


def title_of(kind):
    fault, place, executor, _ = kind
    return f"{fault.__name__.replace('_', ' ')}, {place}, {executor}"


def run_trial(site, kind, seed):
    """Return the counts of one run. A broken guarantee is an AssertionError."""
    fault, place, executor, _ = kind
    rng = random.Random(f"{title_of(kind)} {seed}")
    trial = Trial(
        site,
        rng,
        f"target-{rng.getrandbits(32)}",
        on_s3=place == "S3",
        on_ray=executor == "Ray",
        on_small_disk=fault is Trial.disk_full,
    )
    counts, faults = Counter(runs=1), 1 if trial.ray else rng.randint(1, 3)
    for attempt in range(faults + 1):
        trial.hit = False
        # What Ray began, threads finish: either must take up the other's run.
        result = fault(trial) if attempt < faults else trial.start(threads=True).result()
        files = trial.files()
        assert_whole_or_nothing(trial.url, files, *trial.wholes)
        counts.update(attempts=1, hit=trial.hit)
        if isinstance(result, ray_reshard.Report):
            break
        assert trial.hit, f"{title_of(kind)}, seed {seed}: {result}"
        record = files.get(".ray-reshard/run.json", b"")
        counts.update(
            {"stopped": 1, "in commit": b'"clearing"' in record or b'"placing"' in record}
        )
    assert files.keys() == trial.wholes[0].keys(), f"{title_of(kind)}, seed {seed}: {list(files)}"
    is_exact = files == trial.wholes[0]
    assert is_exact, f"{title_of(kind)}, seed {seed}"
    assert not open_uploads(site.bucket), f"{title_of(kind)}, seed {seed}"
    trial.remove()
    whole = sum(len(data) for name, data in files.items() if not name.startswith(".ray-reshard"))
    counts.update({"resumed": result.bytes_written < whole, "bit-exact": is_exact})
    return counts + Counter(retries=result.retries)


@contextmanager
def open_site(folder, minio):
    with ExitStack() as stack:
        proxy = stack.enter_context(running_proxy(minio.port))
        before = dict(os.environ)
        stack.callback(lambda: (os.environ.clear(), os.environ.update(before)))
        os.environ.update(minio.environment, AWS_ENDPOINT_URL=proxy.endpoint)
        yield Site(folder, stack, minio.new_bucket(), proxy)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scale", type=float, default=1.0, help="Times the number of runs.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="Take the faults with this text in their name.")
    arguments = parser.parse_args()
    rows, total, started = [], Counter(), time.monotonic()
    with scratch() as folder:
        keep_on_loopback(folder)
        with running_minio(folder / "minio") as minio, open_site(folder, minio) as site:
            for kind in (kind for kind in KINDS if arguments.only in title_of(kind)):
                runs = range(max(1, round(kind[-1] * arguments.scale)))
                counts = sum((run_trial(site, kind, (arguments.seed, n)) for n in runs), Counter())
                rows.append([title_of(kind), *(counts[column] for column in COLUMNS)])
                total += counts
                print(f"{title_of(kind)}: {len(runs)} runs passed", file=sys.stderr, flush=True)
    rows.append(["all", *(total[column] for column in COLUMNS)])
    title = f"Faults, seed {arguments.seed}, {time.monotonic() - started:.0f} s"
    print_table(title, ["fault, target, executor", *COLUMNS], rows)


if __name__ == "__main__":
    main()
