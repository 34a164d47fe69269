"""A source that keeps its size and modification time, but not its bytes."""

import json
import os

import pytest

import ray_reshard
from ray_reshard import ReshardError
from tests.support.drivers import Driver, Trap
from tests.support.llama import files_of
from tests.support.places import converted, visible


def replace_quietly(folder, *, changed=True):
    """As `cp -p` of another step would."""
    file = folder / "model.safetensors"
    status, data = file.stat(), bytearray(file.read_bytes())
    data[-1] ^= changed
    (folder / "new").write_bytes(data)
    os.utime(folder / "new", ns=(status.st_atime_ns, status.st_mtime_ns))
    (folder / "new").replace(file)


def forget_stamp(file):
    """Make it a record of the first release."""
    record = json.loads(file.read_text())
    del record.get("receipt", record)["source_stamp"]
    file.write_text(json.dumps(record))


@pytest.mark.parametrize("first_release", [False, True])
def test_a_finished_target_notices(tmp_path, small, out, first_release):
    ray_reshard.convert(small, out, tp=2)
    if first_release:
        forget_stamp(out / ".ray-reshard/receipt.json")
    before = files_of(out)
    replace_quietly(small, changed=False)
    assert ray_reshard.convert(small, out, tp=2).already_done
    replace_quietly(small)
    with pytest.raises(ReshardError, match="an earlier source"):
        ray_reshard.convert(small, out, tp=2)
    assert files_of(out) == before
    assert converted(small, out, tp=2, overwrite=True) == converted(small, tmp_path / "new", tp=2)


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize("changed", [False, True])
def test_an_unfinished_target_notices(tmp_path, small, out, changed, first_release):
    Driver(small, out, Trap("receipt.json"), tp=2).result()
    if first_release:
        forget_stamp(out / ".ray-reshard/run.json")
    replace_quietly(small, changed=changed)
    if changed:
        with pytest.raises(ReshardError, match="has changed since"):
            ray_reshard.convert(small, out, tp=2)
    report = ray_reshard.convert(small, out, tp=2, overwrite=changed)
    assert bool(report.bytes_written) == changed
    assert visible(files_of(out)) == visible(converted(small, tmp_path / "new", tp=2))
