"""All that the driver does alone for Kimi K2, at full size, from Megatron to Hugging Face.

The source is sparse files. The conversion is the real one up to its commit, and each task is
built and pickled as for Ray. Only the tasks' own work is left out, as the cluster does that.
"""

import json
import pickle
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from benchmarks.harness import GIB, MIB, measure, print_table, scratch


def write_sparse_megatron(model, folder, **degrees):
    """Write what `--to megatron` would, with holes in place of the weights."""
    from ray_reshard.core.dtypes import BYTE
    from ray_reshard.options import Options
    from ray_reshard.pipeline import lay_out
    from ray_reshard.runtime.arrays import read_arrays

    conversion = lay_out(model, Options(to="megatron", **degrees))
    for image in conversion.images:
        path = Path(folder, image.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for segment in image.segments:
                if isinstance(segment, bytes):
                    file.write(segment)
                elif segment.tensor.dtype is BYTE:  # Settings and the trainer's values.
                    file.write(*read_arrays([segment], conversion.arrangement.checkpoint.sources))
                else:
                    file.seek(segment.nbytes, 1)
            file.truncate()
    return Path(folder)


class _IdleCluster:
    """Answers each task at once, with a report of the size that a worker's has."""

    cores, resubmitted, first_task = 1, 0, None

    def run(self, jobs, concurrency):
        from ray_reshard.planner.segments import file_of
        from ray_reshard.runtime.task import Outcome

        for job in jobs:
            pickle.dumps(job, pickle.HIGHEST_PROTOCOL)
            if not hasattr(job, "uploads"):  # A comparison of a few norms, before the writing.
                yield job()
                continue
            self.first_task = self.first_task or time.time()
            task = job.job.task
            parts = zip(file_of(task.parts.start).tolist(), task.parts.number.tolist(), strict=True)
            checksums = [1 << 63] * task.stretches.shape[1]
            outcome = Outcome(
                task.stretches, checksums, dict.fromkeys(parts, ""), task.parts.nbytes
            )
            yield pickle.loads(pickle.dumps(outcome)), 0


def drive(started, source, target):
    """Runs in a process of its own, so that start-up counts."""
    import ray_reshard

    cluster = _IdleCluster()
    with (
        mock.patch("ray_reshard.running.open_executor", return_value=nullcontext(cluster)),
        mock.patch("ray_reshard.storage.local.LocalStore.require_room"),
    ):
        report = ray_reshard.convert(source, target, to="hf")
    figures = [report.tensors, report.tasks, report.bytes_written, cluster.first_task - started]
    print(json.dumps([*figures, report.stages]))


def main(rounds=5):
    from benchmarks.sparse_models import KIMI_K2, write_deepseek

    rows = []
    with scratch() as folder:
        model = write_deepseek(folder / "model", quantization_config=None, **KIMI_K2)
        for degrees in ({"ep": 64}, {"tp": 4, "pp": 1, "ep": 16}):
            source = write_sparse_megatron(model, folder / f"source-{len(rows)}", **degrees)
            runs = []
            for turn in range(rounds):
                target = folder / f"target-{len(rows)}-{turn}"
                run = measure([sys.executable, "-m", __spec__.name, time.time(), source, target])
                runs.append((run.seconds, run.peak, *json.loads(run.stdout)))
            total, peak, tensors, tasks, size, first, stages = sorted(runs)[rounds // 2]
            case = " x ".join(f"{axis.upper()} {degree}" for axis, degree in degrees.items())
            counts = [f"{tensors:,}", f"{size / GIB:,.0f} GiB", f"{tasks:,}"]
            times = [f"{seconds:.1f} s" for seconds in (first, stages["commit"], total)]
            rows.append([case, *counts, *times, f"{peak / MIB:,.0f} MiB"])
    header = ["saved at", "tensors", "size", "tasks", "first task", "commit", "in all", "peak"]
    print_table("The driver's serial work for Kimi K2, in the median run", header, rows)


if __name__ == "__main__":
    if sys.argv[2:]:
        drive(float(sys.argv[1]), *sys.argv[2:])
    else:
        main(*map(int, sys.argv[1:]))
