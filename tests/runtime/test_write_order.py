"""Threads avoid each other's files, and still keep each file's blocks whole and in order."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import xxhash

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.planner.buffers import Buffers
from ray_reshard.planner.tasks import Planner
from ray_reshard.runtime.copying import Nowhere
from ray_reshard.runtime.task import CopyJob, allocate

MIB = 1 << 20


class SometimesBusy(set):
    """As if other threads began and ended their writes between any two looks."""

    def __init__(self, share):
        self._share, self._random = share, random.Random(0)

    def __contains__(self, file):
        return self._random.random() < self._share


class Appending(Nowhere):
    def __init__(self):
        self.data = bytearray()

    def write(self, part, offset, data):
        assert offset == len(self.data)
        self.data += data
        return ""


@pytest.mark.parametrize("share", [0.5, 0.9, 1])
@pytest.mark.parametrize("remote_source", [False, True])
def test_blocks_that_wait_for_their_file_are_written_whole_and_in_order(share, remote_source):
    checkpoint, data = Checkpoint("test", "memory"), np.random.default_rng(0).bytes(18 * MIB)
    halves = data[: 9 * MIB], data[9 * MIB :]
    images = [
        FileImage(name, [Shard.whole(name, checkpoint.literal(name, half))])
        for name, half in zip("ab", halves, strict=True)
    ]
    planner = Planner(images, checkpoint.sources)
    buffers = Buffers(32 * MIB, MIB, lanes=1, remote_source=remote_source, whole_parts=False)
    (task,) = planner.tasks([planner.parts], buffers)
    sinks = {0: Appending(), 1: Appending()}
    workspace = SimpleNamespace(busy_files=SometimesBusy(share), buffer=allocate)
    outcome = CopyJob(task, sinks, workspace=workspace)()
    assert sinks[0].data + sinks[1].data == data
    parts = [half[at : at + 8 * MIB] for half in halves for at in (0, 8 * MIB)]
    assert outcome.checksums == list(map(xxhash.xxh3_64_intdigest, parts))
