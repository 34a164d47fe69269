"""Threads avoid each other's files, and still keep each file's blocks in order."""

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.planner.buffers import Buffers
from ray_reshard.planner.tasks import Planner
from ray_reshard.runtime.copying import Nowhere
from ray_reshard.runtime.kernel import CopyJob

MIB = 1 << 20


class FreedWhenLookedAt(set):
    """As if another thread ended its write just after the first look."""

    def __contains__(self, file):
        found = super().__contains__(file)
        self.discard(file)
        return found


def test_a_file_that_is_freed_meanwhile_is_written_in_order():
    offsets = []

    class Recording(Nowhere):
        def write(self, part, offset, data):
            offsets.append(offset)
            return ""

    checkpoint = Checkpoint("test", "memory")
    image = FileImage("file", [Shard.whole("w", checkpoint.literal("w", bytes(17 * MIB)))])
    planner = Planner([image], checkpoint.sources)
    buffers = Buffers(32 * MIB, MIB, lanes=1, remote_source=True, whole_parts=False)
    (task,) = planner.tasks([planner.parts], buffers)
    CopyJob(task, {0: Recording()}, busy_files=FreedWhenLookedAt({0}))()
    assert offsets == [0, 8 * MIB, 16 * MIB]
