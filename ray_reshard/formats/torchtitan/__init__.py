"""torchtitan's checkpoints: DCP, under names that differ from release to release."""

from ray_reshard.formats.entries import Entry, Writer
from ray_reshard.formats.pytorch import DCP_FILES

ENTRIES: tuple[Entry, ...] = tuple(
    Writer(name, "pytorch.dcp_writer:write", files=DCP_FILES, markers=r"\.metadata", sharded=True)
    for name in ("torchtitan", "torchtitan-0.3", "torchtitan-0.2")
)
