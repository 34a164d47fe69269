import pytest

from tests.support.deltas import save_chain


@pytest.fixture(autouse=True)
def _small_blocks(request, monkeypatch):
    """Small tensors then have many blocks, and small models several files of changes."""
    if "real_sizes" not in request.fixturenames:
        monkeypatch.setattr("ray_reshard.frameworks.delta.blocks.BLOCK", 4096)
        monkeypatch.setattr("ray_reshard.runtime.encoding._SHORTEST_OBJECT", 50_000)


@pytest.fixture
def real_sizes():
    """Asking for this keeps the sizes that users get."""


@pytest.fixture
def steps(tmp_path):
    """The tensors of `step_0` to `step_3`, the last three of which are also `delta_1` and so on."""
    return save_chain(tmp_path, 3)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
