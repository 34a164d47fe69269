"""The command, run as a user runs it."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "ray_reshard"]


def run(*arguments, status=0, env=None, cwd=None):
    """Return the finished process, having checked its status and that it shows no traceback."""
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        cwd=cwd,
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stdout + result.stderr
    return result
