"""nodes://, on real Ray nodes that each see only their own disk."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from ray_reshard.core.errors import StorageError
from ray_reshard.core.sources import Rows
from ray_reshard.storage.node_disk import Disk
from tests.support.command import COMMAND, run
from tests.support.manual import commands, example_on_a_cluster
from tests.support.models import llama
from tests.support.own_disks import own_network, running_nodes
from tests.support.tensors import assert_same_bits, load_file, load_ranks, load_whole

MODEL = llama(hidden=64, ffn=96)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    with own_network() as network, running_nodes(folder, [network] * 3) as nodes:
        yield nodes


def spread(cluster, name, folder, disks):
    """Give rank n's file to `disks[n]`, the config to all, and the rest to the first node."""
    for file in filter(Path.is_file, folder.iterdir()):
        homes = disks[int(file.stem[-5:])] if "rank-" in file.name else [0]
        for number in range(3) if file.name == "config.json" else homes:
            (cluster.disks[number] / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, cluster.disks[number] / name)
    return cluster.url(name)


def names(cluster, name):
    return [sorted(file.name for file in (disk / name).glob("[!.]*")) for disk in cluster.disks]


def test_from_nodes_to_nodes_with_other_cuts(cluster, bench):
    whole = bench.source(*MODEL)
    source = spread(cluster, "a", bench.convert(whole, tp=2), [[1], [2]])
    (cluster.disks[2] / "a/rank-00001.safetensors").chmod(0o600)
    options = ("--tp", 4, "--fuse", "--ranks-per-node", 2, "--node-order", "n2,N0,n1")
    planned, report = (
        json.loads(cluster.run(command, source, cluster.url("b"), *options, "--json"))
        for command in ("plan", "convert")
    )
    assert planned["tasks"] == report["tasks"]
    files, shared = (
        [f"rank-0000{n}.safetensors" for n in range(4)],
        ["config.json", "manifest.json"],
    )
    assert report["nodes"] == {"n2": files[:2], "n0": files[2:], "n1": []}
    assert names(cluster, "b") == [shared + files[2:], shared, shared + files[:2]]
    for number, expected in enumerate(load_ranks(bench.convert(whole, tp=4, fuse=True))):
        assert_same_bits(
            load_file(cluster.disks[2 - number // 2 * 2] / "b" / files[number]), expected
        )
    made = [path for disk in cluster.disks for path in (disk / "b", *(disk / "b").rglob("*"))]
    assert {path.stat().st_mode & 0o077 for path in made} == {0}
    assert "Nothing to do" in cluster.run("convert", source, cluster.url("b"), *options)
    cluster.run("verify", cluster.url("b"))
    (cluster.disks[1] / "b/manifest.json").unlink()
    assert "manifest.json" in cluster.run("verify", cluster.url("b"), status=1)


def test_reading_commands_and_a_job(cluster, bench, tmp_path):
    whole = bench.source(*MODEL)
    source = spread(cluster, "run/step_5", bench.convert(whole, fsdp=3), [[0], [1], [2]])
    cluster.run("diff", source, whole)
    inspected = json.loads(cluster.run("inspect", source, "--json"))
    assert inspected["tensors"].keys() == MODEL[0].keys()
    target = {"path": str(tmp_path / "out-{step}"), "to": "hf"}
    job = bench.file(source=cluster.url("run/step_{step}"), ray=cluster.address, targets=[target])
    cluster.python("-m", "ray_reshard", "run", job)
    assert_same_bits(load_whole(tmp_path / "out-5"), MODEL[0])


def test_the_manuals_recipe(cluster, bench):
    spread(cluster, "step_900", bench.convert(bench.source(*MODEL), fsdp=4), [[0], [0], [1], [2]])
    example = example_on_a_cluster("docs/reference/clusters.md").replace(
        "nodes:///scratch/", cluster.url("")
    )
    example = example.replace("gpu1,gpu2,gpu3", "n0,n1,n2").replace("auto", cluster.address)
    for command in commands(example):
        cluster.python("-m", "ray_reshard", *command)
    for node, disk in enumerate(cluster.disks):
        own = {f"__{rank}_0.distcp" for rank in range(8 * node, 8 * node + 8)}
        assert own <= {file.name for file in (disk / "on-24").iterdir()}


def test_a_file_on_one_node_names_the_folder_on_all(cluster, bench):
    source = bench.source(*MODEL)
    folder = spread(cluster, "named", bench.convert(source, tp=2), [[1], [2]])
    cluster.run("diff", f"{folder}/manifest.json", source)


def test_a_missing_rank_and_replicas_that_differ(cluster, bench, tmp_path):
    source = spread(cluster, "c", bench.convert(bench.source(*MODEL), tp=2), [[0, 1], []])
    message = cluster.run("plan", source, status=1)
    assert "rank-00001.safetensors is missing" in message
    assert "nodes asked were 'n0', 'n1', 'n2'" in message
    with (cluster.disks[1] / "c/rank-00000.safetensors").open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))
    message = cluster.run("convert", source, tmp_path / "out", status=1)
    assert "rank-00000.safetensors differs between the nodes n0 and n1" in message


def test_a_link_on_one_node_cannot_make_the_source_the_target(cluster, bench):
    source = spread(cluster, "d", bench.convert(bench.source(*MODEL), tp=2), [[0], [1]])
    (cluster.disks[1] / "alias").symlink_to("d")
    result = cluster.run("convert", source, cluster.url("alias"), "--overwrite", status=1)
    assert "On the node n1, the target" in result


def test_a_killed_run_is_unfinished_and_resumes(cluster, bench):
    tensors, config = llama(hidden=512, ffn=4096, layers=4)
    source, target = bench.source(tensors, config), cluster.url("e")
    command = [*COMMAND, "convert", source, target, "--fsdp", "3", "--ray", cluster.address]
    driver = cluster.start(*command)
    while not all(list(disk.glob("e/.ray-reshard/*/*")) for disk in cluster.disks):
        assert driver.poll() is None
        time.sleep(0.005)
    driver.kill()
    driver.wait()
    assert names(cluster, "e") == [[], [], []]
    assert "unfinished" in cluster.run("verify", target, status=1)
    cluster.run("convert", source, target, "--fsdp", 3)
    for number, expected in enumerate(bench.ranks(source, fsdp=3)):
        assert_same_bits(
            load_file(cluster.disks[number] / f"e/rank-0000{number}.safetensors"), expected
        )
    assert not json.loads(cluster.run("clean", target, "--json"))["removed"]


def test_a_lost_node_is_named_unless_replicas_cover_it(cluster, bench):
    """It is the last test, since the cluster is then a node short."""
    ranks = bench.convert(bench.source(*MODEL), tp=2)
    covered = spread(cluster, "f", ranks, [[0], [2, 1]])
    lone = spread(cluster, "g", ranks, [[0], [2]])
    script = Path(__file__).with_name("losing_a_node.py")
    arguments = [cluster.address, covered, lone, str(cluster.processes[2].pid), ranks]
    printed = cluster.python(script, *arguments)
    assert printed.splitlines()[0] == "True"
    assert "The node n2 was lost" in printed


def test_it_needs_a_cluster_and_a_whole_path():
    assert "Add --ray" in run("inspect", "nodes:///a", status=2).stderr
    assert "no host" in run("inspect", "nodes://host/a", "--ray", "auto", status=2).stderr


def test_nothing_outside_the_folder_is_served(tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served-not").write_bytes(b"secret")
    (tmp_path / "served/link").symlink_to("../served-not")
    (tmp_path / "served/own").write_bytes(bytes(range(24)))
    disk = Disk([str(tmp_path / "served")])
    assert disk.listing(str(tmp_path)) == ({}, [])
    files, _ = disk.listing(str(tmp_path / "served"))
    for path in ("served/link", "served-not", "served/../served-not"):
        with pytest.raises(StorageError, match="outside the folder"):
            disk.read(str(tmp_path / path), files["link"], [Rows(0, 1, 6, 6)])
    with pytest.raises(StorageError, match="outside the folder"):
        disk.delete(str(tmp_path / "served-not"))
    rows = disk.read(str(tmp_path / "served/own"), files["own"], [Rows(2, 3, 8, 4)])
    assert rows == np.arange(24, dtype=np.uint8).reshape(3, 8)[:, 2:6].tobytes()
