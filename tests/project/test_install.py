"""The package as pip installs it, away from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

from tests.support.llama import save_llama
from tests.support.tensors import save_file

ROOT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def wheel(folder):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_the_installed_command_has_its_data_files(tmp_path, requirement):
    venv.create(tmp_path / "venv")
    python, command = (tmp_path / "venv/bin" / name for name in ("python", "ray-reshard"))
    install = [*PIP, "--python", python, "install", "--no-deps", requirement(tmp_path)]
    subprocess.run(install, check=True)
    # The dependencies are borrowed. The editable install is a .pth file, which this leaves unread.
    env = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}

    def output_of(*arguments):
        return subprocess.check_output(arguments, cwd=tmp_path, env=env, text=True)

    assert str(tmp_path) in output_of(python, "-c", "import ray_reshard as r; print(r.__file__)")
    finite = {name: np.ones_like(array) for name, array in save_llama(tmp_path / "model").items()}
    save_file(tmp_path / "model/model.safetensors", finite)
    report = json.loads(output_of(command, "convert", "model", "tp2", "--tp", "2", "--json"))
    assert report["ranks"] == 2
    report = output_of(
        command, "convert", "tp2", "fp8", "--to=hf", "--quantize=fp8-channel", "--json"
    )
    assert json.loads(report)["relative_errors"]
    families = json.loads(output_of(command, "models", "--json"))["families"]
    assert "qwen3_5_moe" in [family["name"] for family in families]
    output_of(command, "plan", "tp2", "--to", "megatron", "--tp", "4", "--html", "plan.html")
    assert "<script" in (tmp_path / "plan.html").read_text()
    env["_RAY_RESHARD_COMPLETE"] = "bash_complete"
    env |= {"COMP_WORDS": "ray-reshard convert a b --to meg", "COMP_CWORD": "5"}
    assert output_of(command).split() == ["plain,megatron"]
