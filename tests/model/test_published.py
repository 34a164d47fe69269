"""The names, shapes and configs of published models, as sparse files."""

import json
import subprocess
import sys

import pytest

from ray_reshard.options import Options
from ray_reshard.pipeline import lay_out
from tests.support.shared import SHARED, shared_path

LISTINGS = sorted(file.name.removesuffix(".json.xz") for file in SHARED.glob("published/*.xz"))


def written(source, **options):
    tensors = lay_out(source, Options(**options), write=False).arrangement.checkpoint.tensors
    return {name: (tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", LISTINGS or ["any"])
def test_every_ordinary_job_takes_it(tmp_path, name):
    listing, source = shared_path(f"published/{name}.json.xz"), tmp_path / "model"
    subprocess.run([sys.executable, SHARED / "bin/sparse-checkpoint", listing, source], check=True)
    stored = written(source)
    if name != "qwen35-35b":  # Its experts are published stacked, and saved one by one.
        assert written(source, to="hf") == stored
    ep = 2 if "experts" in json.dumps([*stored]) else None
    assert written(source, tp=2, pp=2, ep=ep).keys() >= written(source, to="hf").keys()
    plain = written(source, to="hf", dequantize=True)
    assert not any("float8" in dtype or "int8" in dtype for dtype, _ in plain.values())
    assert "float8_e4m3fn" in {
        dtype for dtype, _ in written(source, to="hf", quantize="fp8").values()
    }
