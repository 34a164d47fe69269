"""The manifests' entry command, submitted to a real Ray cluster with token authentication."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.command import COMMAND
from tests.support.infra import entry_commands
from tests.support.jobs import ROOT, log_lines, save_steps, save_trained_llama, write_job
from tests.support.minio import KEY, SECRET, Bucket, free_port
from tests.support.tensors import assert_same_bits, load_whole

TOKEN = "cluster-token-do-not-print"


@dataclass
class Cluster:
    client: dict
    """The environment of a machine that only submits: it has no S3 keys and no settings."""
    metrics_url: str
    bucket: Bucket

    def scrape(self):
        request = urllib.request.Request(
            self.metrics_url, None, {"Authorization": f"Bearer {TOKEN}"}
        )
        with urllib.request.urlopen(request) as answer:
            return answer.read().decode()

    def submit(self, *flags):
        command = entry_commands()[0]
        command[3:3] = flags
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        result = subprocess.run(command, env=self.client, text=True, **pipes)
        lines = [line for line in result.stdout.splitlines() if line.startswith('{"time"')]
        return result.returncode, result.stdout, log_lines("\n".join(lines))


def wait_for(condition):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        if condition():
            return
        time.sleep(0.5)
    raise TimeoutError


@pytest.fixture(scope="module")
def cluster(minio):
    bucket = minio.new_bucket()
    names = ("port", "dashboard-port", "dashboard-agent-listen-port", "metrics-export-port")
    ports = {name: free_port() for name in names}
    command = ["ray", "start", "--head", "--block", "--node-ip-address=127.0.0.1", "--num-cpus=2"]
    command += ["--object-store-memory=268435456", *(f"--{n}={p}" for n, p in ports.items())]
    settings = {"RUN": bucket.url("run"), "MODELS": bucket.url("models"), **minio.environment}
    # A short folder, as the paths of Ray's sockets have a limit.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        client = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_TOKEN": TOKEN,
            "RAY_TMPDIR": scratch,
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{ports['dashboard-port']}",
        }
        log = Path(scratch, "start.log")
        with log.open("w") as output:
            head = psutil.Popen(
                command, env=client | settings, cwd=ROOT, stdout=output, stderr=output
            )
        try:
            wait_for(lambda: "Ray runtime started" in log.read_text() or head.poll() is not None)
            assert head.poll() is None, log.read_text()
            yield Cluster(
                client, f"http://127.0.0.1:{ports['metrics-export-port']}/metrics", bucket
            )
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [head, *head.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            head.wait()


def total(text, name, **labels):
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def test_the_entry_command_converts_and_prometheus_sees_it(cluster, tmp_path):
    bucket, weights = cluster.bucket, {}
    for step in (500, 1000, 2000):
        weights[step] = save_trained_llama(tmp_path / f"run/step_{step}", seed=step)
    bucket.upload(tmp_path / "run", "run")
    status, output, lines = cluster.submit()
    assert status == 0, output
    report = lines[-1]
    assert (report["event"], report["converted"]) == ("report", 4)
    models = bucket.download("models", tmp_path / "models")
    assert sorted(folder.name for folder in (models / "serving").iterdir()) == ["1000", "2000"]
    for step in (1000, 2000):
        assert_same_bits(load_whole(models / f"evaluation/{step}"), weights[step])

    # The driver has ended, and its last counts must still arrive.
    converted = {"job_file": "nightly", "status": "converted"}
    wait_for(lambda: total(cluster.scrape(), "ray_reshard_conversions_total", **converted) == 4)
    text = cluster.scrape()
    for key in ("bytes_read", "bytes_written", "read_requests", "write_requests"):
        assert total(text, f"ray_reshard_{key}_total") == report[key] > 0
    seconds = total(text, "ray_reshard_stage_seconds_total")
    assert seconds == pytest.approx(sum(report["stages"].values()), abs=0.01)
    for secret in (KEY, SECRET, TOKEN):
        assert secret not in text + output


def test_a_failed_conversion_fails_the_submission(cluster, tmp_path):
    save_steps(tmp_path, 3000)
    cluster.bucket.upload(tmp_path / "runs", "run")
    # Ray refuses a driver that sets a field of the runtime environment which its job has set.
    status, output, lines = cluster.submit("--runtime-env-json", '{"excludes": ["*.log"]}')
    assert status == 1, output
    failures = [line for line in lines if line["event"] == "failed"]
    assert {line["step"] for line in failures} == {3000}
    assert all("config" in line["message"] for line in failures), output


def test_a_watcher_on_ray_has_gauges_and_stops_cleanly(cluster, tmp_path):
    save_steps(tmp_path, 7)
    command = [*COMMAND, "run", write_job(tmp_path, ray="auto"), "--watch", "1h", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=cluster.client, text=True, **pipes) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["converted"] == 1
            wait_for(lambda: total(cluster.scrape(), "ray_reshard_last_step", job_file="job") == 7)
        finally:
            watcher.send_signal(signal.SIGTERM)
        log = watcher.communicate()[1]
    assert (watcher.returncode, log_lines(log)[-1]["event"]) == (0, "stopped")
