"""Bounds on untrusted input, each well above what real models need, and on memory."""

import os
import resource
from contextlib import suppress
from pathlib import Path

from ray_reshard.core.errors import UnsupportedError

MAX_HEADER_BYTES = 100_000_000
MAX_METADATA_BYTES = 2 << 30
MAX_TENSORS = 2_000_000
MAX_PIECES = 50_000_000
MAX_LAYERS = 10_000
MAX_RANKS = 131_072
MAX_FILES = 500_000
MAX_NAME_LENGTH = 2048
MAX_SIDE_ENTRIES = 1000
MAX_DIMENSIONS = 12
MAX_NESTING = 100
MAX_CHAIN = 1000
# Offsets take 44 bits of an address, and the file's number the rest.
MAX_FILE_BYTES = 1 << 44

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_at_most(count: int, limit: int, what: str, where: str) -> None:
    if count > limit:
        raise UnsupportedError(
            f"{where} has {count:,} {what}, and the limit is {limit:,}. "
            "If that number is unexpected, the input is probably damaged."
        )


def usable_memory() -> int:
    """Return the least of the machine's memory, its container's, and `ulimit`'s."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    sizes += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(size for size in sizes if size > 0)
