import pytest

from tests.support.llama import save_llama


@pytest.fixture
def small(tmp_path):
    save_llama(tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """Two files of it have three parts each."""
    folder = tmp_path_factory.mktemp("large")
    save_llama(folder, width=512, ffn=2048, vocabulary=10000)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("ray_reshard.storage.retries._FIRST_WAIT", 0.001)
