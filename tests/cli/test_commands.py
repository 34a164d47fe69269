"""What the commands print, and their exit statuses."""

import contextlib
import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import termios

import numpy as np
import pytest

from ray_reshard.runtime import progress
from tests.support.command import COMMAND, run
from tests.support.llama import files_of
from tests.support.models import Bench, llama
from tests.support.tensors import save_file

TENSORS, CONFIG = llama(layers=1)
BYTES = sum(array.nbytes for array in TENSORS.values())


@pytest.fixture
def source(tmp_path):
    return Bench(tmp_path).source(TENSORS, CONFIG)


def test_plan_writes_nothing_and_foretells_the_conversion(tmp_path, source):
    before = files_of(tmp_path)
    shown = run("plan", source, tmp_path / "out", "--tp", 2, cwd=tmp_path).stdout
    planned = json.loads(run("plan", source, "--tp", 2, "--json", cwd=tmp_path).stdout)
    assert files_of(tmp_path) == before
    assert list(tmp_path.iterdir()) == [source]
    assert re.search(rf"^tensors +{len(TENSORS)}$", shown, re.M)
    for row in ("read", "write"):
        assert re.search(
            rf"^{row} .*\({planned[f'bytes_to_{row}']:,} bytes\).*request", shown, re.M
        )
    assert re.search(r"^tasks +\d+\npeak memory +at most \d", shown, re.M)

    report = json.loads(run("convert", source, tmp_path / "out", "--tp", 2, "--json").stdout)
    written = sum(file.stat().st_size for file in (tmp_path / "out").iterdir() if file.is_file())
    assert planned["bytes_to_write"] == report["bytes_written"] == written
    assert planned["bytes_to_read"] == report["bytes_read"] >= BYTES
    assert (report["format"], report["ranks"], report["tensors"]) == ("ranks", 2, len(TENSORS))


def test_inspect_shows_global_shapes(tmp_path, source):
    ranks = Bench(tmp_path / "more").convert(source, tp=2)
    shown = run("inspect", ranks).stdout
    assert "ranks, tp=2" in shown
    assert re.search(r"^lm_head\.weight +float32 +\[100, 16\] +2 +1$", shown, re.M)
    assert re.search(r"^model\.norm\.weight +float32 +\[16\] +1 +2$", shown, re.M)
    found = json.loads(run("inspect", ranks, "--json").stdout)
    assert (found["mesh"], found["bytes"]) == ({"tp": 2}, BYTES)
    shapes = {name: tuple(tensor["shape"]) for name, tensor in found["tensors"].items()}
    assert shapes == {name: array.shape for name, array in TENSORS.items()}


def test_diff_of_equal_checkpoints_in_two_layouts(tmp_path, source):
    ranks = Bench(tmp_path / "more").convert(source, fsdp=3)
    assert run("diff", source, ranks).stdout.startswith("Equal bit for bit")


def test_diff_says_where(tmp_path):
    values = np.zeros((4, 6), np.float32)
    other = values.copy()
    other[2, 5], other[3, 0] = 0.5, -2
    a = {"same": values, "v": values, "s": values, "d": values, "a": values}
    b = {"same": values, "v": other, "s": values.T, "d": values.astype(np.float16), "b": values}
    files = save_file(tmp_path / "a.safetensors", a), save_file(tmp_path / "b.safetensors", b)
    assert run("diff", *files, status=1).stdout.splitlines() == [
        "v: 2 of 24 elements differ, the first at [2, 5]; the largest difference is 2",
        "s: shape [4, 6] against [6, 4]",
        "d: dtype float32 against float16",
        f"a: only in {files[0]}",
        f"b: only in {files[1]}",
        "Different: 5 of 6 tensors.",
    ]
    result = json.loads(run("diff", *files, "--json", status=1).stdout)
    assert not result["equal"]
    assert result["differences"][0]["first_index"] == [2, 5]


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["--tp", "0"], 2, "--tp"),
        (["--to", "onnx"], 2, "onnx"),
        (["--memory", "lots"], 2, "not a size"),
        (["--tp", "2", "--to", "hf"], 2, "whole tensors"),
        (["--tp", "3"], 1, "--tp can be 1, 2, 4, 8"),
    ],
)
def test_wrong_usage_is_2_and_failure_is_1(tmp_path, source, options, status, cause):
    assert cause in run("convert", source, tmp_path / "out", *options, status=status).stderr
    assert not (tmp_path / "out").exists()


def test_warnings_stay_out_of_json(tmp_path, source):
    result = run("convert", source, tmp_path / "out", "--exclude", "typo", "--json")
    assert json.loads(result.stdout)["tensors"] == len(TENSORS)
    assert "Warning: --exclude 'typo' matches no tensor." in result.stderr


def test_a_bar_on_a_terminal(tmp_path, source):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [*COMMAND, "convert", source, tmp_path / "out"]
    env = os.environ | {"TQDM_MININTERVAL": "0"}
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, env=env, check=True)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # Linux ends a closed terminal with an error.
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert re.search(r"\r.*100%\|.*\| [\d.]+k/[\d.]+k \[\d+:\d+<\d+:\d+, .*B/s\]", shown.decode())


def test_plain_lines_elsewhere(capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(progress.time, "monotonic", iter([0, 0.5, 2, 3, 8]).__next__)
        with progress.shown("Writing", 10 << 20) as advance:
            for _ in range(4):
                advance(1 << 20)
    assert capsys.readouterr().err.splitlines() == [
        "Writing: 2.0 MiB of 10.0 MiB, 1.0 MiB/s, 0:00:08 left",
        "Writing: 4.0 MiB of 10.0 MiB, 512.0 KiB/s, 0:00:12 left",
    ]
