"""The union of nodes' folders, with each node's agent in this process."""

import os
from dataclasses import dataclass

import numpy as np
import pytest

import ray_reshard
from ray_reshard import ReshardError
from ray_reshard.storage import node_disk
from ray_reshard.storage.node_disk import Disk
from tests.support.tensors import assert_same_bits, save_file

WEIGHTS = {"w": np.ones((2, 2), np.float32)}


@dataclass
class Agents:
    """`/run` is another folder for each node."""

    folders: dict
    roots = ("/run",)

    @property
    def nodes(self):
        return list(self.folders)

    def here(self):
        return None

    def ask(self, calls):
        return [self._call(str(self.folders[node]), *call) for node, *call in calls]

    def _call(self, folder, method, arguments):
        path, *others = arguments
        own = [each.replace("/run", folder, 1) for each in ([path] if type(path) is str else path)]
        return getattr(Disk([folder]), method)(own[0] if type(path) is str else own, *others)


@pytest.fixture
def disks(tmp_path):
    folders = {node_disk.Node(name, (name,), 1): tmp_path / name for name in ("n0", "n1")}
    for folder in folders.values():
        folder.mkdir()
    save_file(tmp_path / "n0/model.safetensors", WEIGHTS)
    token = node_disk.current.set(Agents(folders))
    yield list(folders.values())
    node_disk.current.reset(token)


def test_logs_may_differ_between_nodes_but_a_tokenizer_may_not(disks):
    for disk in disks:
        for name in ("train.log", "nohup.out", "log.txt", "training_args.bin"):
            (disk / name).write_text(disk.name)
    assert_same_bits(ray_reshard.load("nodes:///run"), WEIGHTS)
    for disk in disks:
        (disk / "tokenizer.json").write_text(disk.name)
    with pytest.raises(ReshardError, match="differs between the nodes n0 and n1"):
        ray_reshard.load("nodes:///run")


def test_a_file_replaced_by_one_of_its_size_and_time_is_noticed(disks, tmp_path):
    file = disks[0] / "model.safetensors"
    ray_reshard.convert("nodes:///run", tmp_path / "out")
    assert ray_reshard.convert("nodes:///run", tmp_path / "out").already_done
    other = save_file(tmp_path / "other.safetensors", {"w": 2 * WEIGHTS["w"]})
    os.utime(other, ns=(0, file.stat().st_mtime_ns))
    other.replace(file)
    with pytest.raises(ReshardError, match="an earlier source"):
        ray_reshard.convert("nodes:///run", tmp_path / "out")


def test_a_tokenizer_that_leads_nowhere_is_an_error(disks, tmp_path):
    (disks[1] / "tokenizer.json").symlink_to("gone")
    with pytest.raises(ReshardError, match=r"tokenizer\.json.*nowhere"):
        ray_reshard.convert("nodes:///run", tmp_path / "out")


def test_a_private_file_on_a_node_gives_a_private_target(disks, tmp_path):
    (disks[0] / "model.safetensors").chmod(0o600)
    ray_reshard.convert("nodes:///run", tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").stat().st_mode & 0o777 == 0o600
