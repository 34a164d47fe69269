"""Loops are compiled once on a machine, wherever the user may write, and only if needed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ray_reshard

# It prints whether it had to compile.
CAST = """
import sys
import numpy as np
from ray_reshard.core.arrays import Tile
from ray_reshard.kernels.casts import widened
assert widened(Tile.of(np.float16([[1.5, -2]]))).tolist() == [[1.5, -2]]
print("numba" in sys.modules)
"""


def start(folder, **settings):
    inherited = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    settings = inherited | {name: str(value) for name, value in settings.items()}
    command = [sys.executable, "-c", CAST]
    return subprocess.Popen(command, cwd=folder, env=settings, stdout=subprocess.PIPE, text=True)


def compiled(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output.strip() == "True"


def test_workers_that_start_together_compile_once_and_a_damaged_file_again(tmp_path):
    workers = [start(tmp_path, NUMBA_CACHE_DIR=tmp_path) for _ in range(3)]
    assert sorted(map(compiled, workers)) == [False, False, True]
    (file,) = tmp_path.glob("*/loop_*")
    file.write_bytes(file.read_bytes()[:-9])
    assert compiled(start(tmp_path, NUMBA_CACHE_DIR=tmp_path, NUMBA_DISABLE_JIT=1))
    assert not compiled(start(tmp_path, NUMBA_CACHE_DIR=tmp_path))


@pytest.fixture
def read_only(tmp_path):
    """An install in which no cache can be made, not even by root: a file is in the way."""
    for part in ("core", "kernels"):
        package, skipped = Path(ray_reshard.__file__).parent, shutil.ignore_patterns("__pycache__")
        shutil.copytree(package / part, tmp_path / "ray_reshard" / part, ignore=skipped)
    for name in ("ray_reshard/__init__.py", "ray_reshard/kernels/__pycache__", "no home"):
        (tmp_path / name).touch()
    return tmp_path


def test_a_read_only_install_caches_in_the_users_home(read_only):
    settings = {"HOME": read_only / "home", "TMPDIR": read_only}
    assert [compiled(start(read_only, **settings)) for _ in range(2)] == [True, False]
    assert [*read_only.glob("home/.cache/*/loop_*")]


def test_without_a_home_it_takes_a_temporary_folder_that_only_the_user_can_write(read_only):
    settings = {"HOME": read_only / "no home", "TMPDIR": read_only}
    assert [compiled(start(read_only, **settings)) for _ in range(2)] == [True, False]
    (folder,) = read_only.glob("ray-reshard-kernels-*")
    folder.chmod(0o777)
    assert compiled(start(read_only, **settings))
