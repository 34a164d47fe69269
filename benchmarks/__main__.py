"""Run the named benchmarks, or all, one at a time. Each prints Markdown tables."""

import subprocess
import sys
import tempfile

from benchmarks.harness import ROOT
from tests.support.loopback import keep_on_loopback

BENCHMARKS = [
    "copy_speed",
    "start_up",
    "transforms",
    "rotary",
    "flat_optimizer",
    "computing",
    "experts",
    "merging",
    "stats",
    "interfaces",
    "perplexity",
    "safety_cost",
    "memory",
    "chains",
    "deltas",
    "torch_peers",
    "dcp_loading",
    "trainer_peers",
    "trainer_readers",
    "paddle_mindspore_peers",
    "orbax_peer",
    "planning",
    "serial_work",
    "dcp_metadata",
    "object_storage",
    "loading",
    "small_pieces",
    "ray_overhead",
    "driver",
    "nodes",
    "own_disks",
    "faults",
]
_ENVIRONMENTS = {
    "torch_peers": ".venv-interop",
    "dcp_loading": ".venv-interop",
    "perplexity": ".venv-quant",
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"No benchmark {', '.join(unknown)}. Choose from {', '.join(BENCHMARKS)}.")
    with tempfile.TemporaryDirectory() as home:
        keep_on_loopback(home)
        for name in sys.argv[1:] or BENCHMARKS:
            python = (
                ROOT / _ENVIRONMENTS[name] / "bin/python"
                if name in _ENVIRONMENTS
                else sys.executable
            )
            subprocess.run([python, "-m", f"benchmarks.{name}"], cwd=ROOT, check=True)
