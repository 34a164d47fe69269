import threading

import pytest

from ray_reshard.storage import local


@pytest.fixture
def reads(monkeypatch):
    """The length of each read that a task really makes of a local file of weights."""
    lengths, read_into = [], local._Reader.read_into

    def counting(reader, offset, buffer):
        if threading.current_thread() is not threading.main_thread():
            lengths.append(len(buffer))
        read_into(reader, offset, buffer)

    monkeypatch.setattr(local._Reader, "read_into", counting)
    return lengths
