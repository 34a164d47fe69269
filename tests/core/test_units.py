import pytest

from ray_reshard.core.errors import UsageError
from ray_reshard.core.units import parse_size


@pytest.mark.parametrize(
    ("typed", "count"),
    [
        ("2GB", 2_000_000_000),
        ("2 GiB", 2_147_483_648),
        (" 2gib\n", 2_147_483_648),
        ("2\N{NO-BREAK SPACE}G", 2_000_000_000),
        ("512Mi", 536_870_912),
        ("1.1kB", 1100),
        (".5 KiB", 512),
        ("100 B", 100),
        (4096, 4096),
    ],
)
def test_sizes_as_typed(typed, count):
    assert parse_size(typed, "--memory") == count


@pytest.mark.parametrize("typed", ["", "GB", "-1GB", "1,5GB", "2 GB each", "1e9", "2iB"])
def test_what_is_no_size(typed):
    with pytest.raises(UsageError, match=r"--memory .* not a size"):
        parse_size(typed, "--memory")
