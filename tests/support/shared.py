"""Reference checkpoints, which lie beside the project and not in it."""

from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"


def shared_path(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"the reference file shared/{relative} is not beside this clone")
    return path
