"""Sizes, rates, counts and lengths of time, as people type and read them."""

import re
from decimal import Decimal

from ray_reshard.core.errors import UsageError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
Duration = int | float | str
_SECONDS = {
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}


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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def parse_rate(rate: int | str, option: str) -> int:
    """Return the bytes a second in `1.2GB/s`, `500MiB`, `10Gbit/s` or `10 Gbps`."""
    text = str(rate).strip()
    if in_bits := re.fullmatch(r"(.*?)((?i:bits?(/s)?)|bps|(?<=[KMGT])b/s)", text):
        count = parse_size(in_bits[1], option) // 8
    else:
        count = parse_size(re.sub(r"(?i)/s$|ps$", "", text), option)
    if count < 1:
        raise UsageError(f"{option} is {rate!r}, but must be above zero.")
    return count


def parse_duration(duration: Duration, option: str) -> float:
    """Return the seconds in `90s`, `5 min`, `1.5h` or a plain number."""
    match = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([a-z]*)", str(duration).strip().lower())
    if match is None or match[2] not in _SECONDS:
        raise UsageError(
            f"{option} is {duration!r}, which is no interval. Write it like 30s, 5m or 1h."
        )
    return float(match[1]) * _SECONDS[match[2]]


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s".removeprefix("0 min ").replace(" 0 s", "")
