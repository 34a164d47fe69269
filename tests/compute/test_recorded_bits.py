"""Every scheme and mean still gives the bits of the first release, on any processor."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import RESHARD, measure
from tests.support.quantised import BF16
from tests.support.recorded_bits import awkward, digests
from tests.support.tensors import assert_same_bits, load_whole

GENERIC = {"NUMBA_CPU_NAME": "generic"}
RECORDED = json.loads(Path(__file__).with_name("recorded_bits.json").read_text())


def test_on_this_processor(tmp_path):
    assert digests(tmp_path) == RECORDED


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_a_search_chooses_alike_on_every_processor(bench, tmp_path, scheme):
    source = bench.source({"w.weight": awkward((64, 4096), BF16)})
    measure([*RESHARD, "convert", source, tmp_path / "out", "--quantize", scheme], GENERIC)
    assert_same_bits(load_whole(tmp_path / "out"), bench.whole(source, quantize=scheme))


def test_on_one_with_no_vector_extensions():
    wanted = ["bfloat16 to fp8", "weighted mean of three bfloat16", "nvfp4 to bfloat16"]
    command = [sys.executable, "-m", "tests.support.recorded_bits", *wanted]
    settings = os.environ | GENERIC
    found = subprocess.run(command, env=settings, capture_output=True, check=True).stdout
    assert json.loads(found) == {name: RECORDED[name] for name in wanted}
