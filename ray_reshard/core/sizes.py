"""Byte counts as people type and read them."""

import re
from decimal import Decimal

from ray_reshard.core.errors import UsageError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str, option: str) -> int:
    """Return the bytes in `2GB` (powers of 1000), `2 GiB` (of 1024) or a plain count."""
    match = _SIZE.fullmatch(str(size))
    if match is None:
        raise UsageError(f"{option} is {size!r}, which is not a size. Write it like 512MiB or 2GB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
