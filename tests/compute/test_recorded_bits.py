"""Every scheme and mean still gives the bits of the first release, on any processor."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.recorded_bits import digests

RECORDED = json.loads(Path(__file__).with_suffix(".json").with_stem("recorded_bits").read_text())


def test_on_this_processor(tmp_path):
    assert digests(tmp_path) == RECORDED


def test_on_one_with_no_vector_extensions():
    wanted = ["bfloat16 to fp8", "weighted mean of three bfloat16", "nvfp4 to bfloat16"]
    command = [sys.executable, "-m", "tests.support.recorded_bits", *wanted]
    settings = os.environ | {"NUMBA_CPU_NAME": "generic"}
    found = subprocess.run(command, env=settings, capture_output=True, check=True).stdout
    assert json.loads(found) == {name: RECORDED[name] for name in wanted}
