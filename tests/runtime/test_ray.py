"""The Ray executor, on real clusters."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import ray

import ray_reshard
from ray_reshard.runtime.executor import open_executor
from tests.support.command import run
from tests.support.deltas import save, save_slime_version, stepped
from tests.support.llama import files_of, save_llama
from tests.support.manual import commands, example_on_a_cluster
from tests.support.models import Bench, llama
from tests.support.places import converted
from tests.support.tensors import assert_same_bits, load_whole


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_llama(folder, width=512, ffn=2048, vocabulary=8000)


def test_threads_do_not_import_ray(tmp_path, model):
    script = (
        "import sys, ray_reshard; ray_reshard.convert(*sys.argv[1:], tp=2);"
        "print(*{'ray', 's3fs', 'fsspec', 'ml_dtypes', 'torch'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, model[0], tmp_path / "out"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "\n"


def test_auto_without_a_cluster_is_an_error(tmp_path, model):
    env = {"RAY_TMPDIR": str(tmp_path)}
    result = run("convert", model[0], tmp_path / "out", "--ray", "Auto", status=1, env=env)
    assert "Could not find any running Ray instance" in result.stderr
    assert "--ray local" in result.stderr
    assert not (tmp_path / "out").exists()


def test_workers_check_a_source_and_keep_it_private(tmp_path, model):
    source, options = tmp_path / "ranks", {"tp": 4, "ray": "local"}
    ray_reshard.convert(model[0], source, tp=2)
    (source / "rank-00000.safetensors").chmod(0o600)
    with open_executor("local"):
        ray_reshard.convert(source, tmp_path / "out", **options)
        assert {path.stat().st_mode & 0o077 for path in (tmp_path / "out").rglob("*")} == {0}
        shutil.copyfile(source / "rank-00000.safetensors", source / "rank-00001.safetensors")
        with pytest.raises(ray_reshard.ReshardError, match="is not as it was written"):
            ray_reshard.convert(source, tmp_path / "mixed", **options)


def test_local_ray_writes_the_same_bytes_as_threads(tmp_path, model):
    run("convert", model[0], tmp_path / "threads", "--tp", 2, "--pp", 2)
    run(
        "convert",
        model[0],
        tmp_path / "ray",
        "--tp",
        2,
        "--pp",
        2,
        "--ray",
        "local",
        "--memory",
        "9MB",
    )
    assert files_of(tmp_path / "ray") == files_of(tmp_path / "threads")


@pytest.fixture(scope="module")
def cluster():
    """Its nodes start with no AWS variables."""
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    cluster.add_node(**node)
    yield cluster
    cluster.shutdown()


def test_a_cluster_converts_between_buckets_with_the_drivers_settings(cluster, tmp_path, model, s3):
    source = s3.upload(model[0], "model")
    run("convert", source, s3.url("tp4"), "--tp", 4, "--ray", cluster.address)
    assert "Equal" in run("diff", source, s3.url("tp4"), "--ray", cluster.address).stdout
    ray_reshard.convert(s3.url("tp4"), tmp_path / "whole")
    assert_same_bits(load_whole(tmp_path / "whole"), model[1])


def test_a_cluster_writes_and_rebuilds_deltas_as_threads_do(cluster, tmp_path, model, s3):
    new, on_ray = stepped(model[1], 0), {"ray": cluster.address}
    step, base = save(tmp_path / "step", new, None), s3.upload(model[0], "base")
    shutil.copy(model[0] / "config.json", step)
    version = save_slime_version(tmp_path, 1, new, model[1])
    with open_executor(cluster.address):
        for to in ("delta", "vllm-patch"):
            ray_reshard.convert(step, tmp_path / to, to=to, base=base, **on_ray)
            threads = converted(step, tmp_path / f"threads-{to}", to=to, base=base)
            assert files_of(tmp_path / to) == threads
        ray_reshard.convert(step, s3.url("delta"), to="delta", base=base, **on_ray)
        assert ray_reshard.verify(s3.url("delta"), **on_ray).intact
        ray_reshard.convert(s3.url("delta"), tmp_path / "rebuilt", **on_ray)
        assert ray_reshard.diff(version, step, base=base, **on_ray).equal
    assert_same_bits(load_whole(tmp_path / "rebuilt"), new)


def test_the_manuals_recipe_for_a_cluster(cluster, tmp_path, s3):
    tensors, config = llama()
    s3.upload(Bench(tmp_path).source(tensors, config), "runs/llama/step_9000")
    (command,) = commands(
        example_on_a_cluster("docs/guides/clusters.md").replace("s3://", s3.url(""))
    )
    run(*command, env={"RAY_ADDRESS": cluster.address})
    ray_reshard.convert(s3.url("serve/llama"), tmp_path / "back", to="hf")
    assert_same_bits(load_whole(tmp_path / "back"), tensors)


def job_of(function):
    function.memory = 1 << 20
    return function


def test_workers_are_sent_the_package(cluster):
    with open_executor(cluster.address) as executor:
        (path,) = executor.run([job_of(lambda: sys.path)], 1)
    (sent,) = {folder for folder in path if "py_modules_files" in folder}
    assert Path(sent, "ray_reshard/runtime/task.py").exists()


def test_a_stalled_task_is_repeated_on_another_node_and_counts_once(cluster, tmp_path):
    def stalling_once():
        try:
            (tmp_path / "begun").touch(exist_ok=False)
        except FileExistsError:
            return "repeated"
        return time.sleep(3600)

    with open_executor(cluster.address) as executor:
        results = list(executor.run([job_of(stalling_once), job_of(lambda: "quick")], 1))
    assert sorted(results) == ["quick", "repeated"]


def test_short_jobs_travel_in_batches_and_each_counts_once(cluster):
    def numbered(number):
        return job_of(lambda: (number, ray.get_runtime_context().get_task_id()))

    with open_executor(cluster.address) as executor:
        numbers, tasks = zip(*executor.run(map(numbered, range(400)), 1), strict=True)
    assert sorted(numbers) == list(range(400))
    assert len(set(tasks)) < len(numbers)
