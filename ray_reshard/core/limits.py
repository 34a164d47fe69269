"""Bounds on untrusted input. Each lies well above what real models need."""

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
# Offsets take 44 bits of an address, and the file's number the rest.
MAX_FILE_BYTES = 1 << 44


def require_at_most(count: int, limit: int, what: str, where: str) -> None:
    if count > limit:
        raise UnsupportedError(
            f"{where} has {count:,} {what}, and the limit is {limit:,}. "
            "If that number is unexpected, the input is probably damaged."
        )
