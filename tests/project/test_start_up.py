"""What the command imports. Each module costs every run a little, and a library much more."""

import subprocess
import sys

import pytest

import ray_reshard
from benchmarks.models import llama_config, write_model

# Raise it only for a module that every conversion needs. Import any other where it is used.
MOST_OWN_MODULES = 225
FOR_HELP = {"click", "msgspec", "typing_extensions"}
FOR_COPYING = {*FOR_HELP, "numpy", "xxhash"}

_SCRIPT = """
import sys
before = set(sys.modules)
from ray_reshard.cli.main import program
try:
    program(sys.argv[1:])
except SystemExit as end:
    assert not end.code
print(*(name for name in sys.modules.keys() - before if hasattr(sys.modules[name], "__file__")))
"""


def imported(*arguments):
    command = [sys.executable, "-c", _SCRIPT, *map(str, arguments)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return set(output.splitlines()[-1].split())


def libraries(modules):
    return {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - {"ray_reshard"}


def test_help_needs_no_numpy():
    """It imports the module of every command."""
    assert libraries(imported("--help")) <= FOR_HELP


@pytest.mark.parametrize(
    ("options", "more"),
    [(["--tp", 2], {"yaml"}), (["--fsdp", 2, "--dtype", "fp16"], {"yaml", "llvmlite"})],
)
def test_a_small_conversion_imports_little(tmp_path, options, more):
    write_model(tmp_path / "model", llama_config(2, 64, 128, 4, 4, 256))
    # A first run may have to compile a loop.
    ray_reshard.convert(tmp_path / "model", tmp_path / "first", dtype="fp16")
    modules = imported("convert", tmp_path / "model", tmp_path / "out", *options)
    assert libraries(modules) <= FOR_COPYING | more
    assert not modules & {"importlib.metadata", "numpy.ma", "asyncio", "ssl"}
    own = sorted(name for name in modules if name.startswith("ray_reshard"))
    assert len(own) <= MOST_OWN_MODULES, own
