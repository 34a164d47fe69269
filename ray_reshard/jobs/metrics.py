"""A job's counters, which the Ray node of the driver serves to Prometheus.

Ray puts `ray_` before each name. No label holds a path.
"""

from ray.util.metrics import Counter, Gauge

from ray_reshard.jobs.job import JobTarget
from ray_reshard.jobs.report import COUNTS, StepOutcome

_LABELS = ("job_file", "target", "format")


class Metrics:
    """The counters and gauges of one job."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._conversions = Counter(
            "reshard_conversions", "Conversions tried, by outcome.", (*_LABELS, "status")
        )
        self._counts = {
            key: Counter(f"reshard_{key}", f"Sum of {key} over conversions.", _LABELS)
            for key in COUNTS
        }
        self._stages = Counter(
            "reshard_stage_seconds", "Time in each stage of conversions.", (*_LABELS, "stage")
        )
        self._last_step = Gauge("reshard_last_step", "The step converted last.", _LABELS)
        self._bytes_left = Gauge("reshard_bytes_left", "Of the running conversion.", _LABELS)

    def set_bytes_left(self, target: JobTarget, count: int) -> None:
        self._bytes_left.set(count, self._labels(target))

    def record(self, target: JobTarget, outcome: StepOutcome) -> None:
        labels = self._labels(target)
        self._conversions.inc(1, {**labels, "status": outcome.status})
        self.set_bytes_left(target, 0)
        if outcome.conversion is None:
            return
        # Ray refuses to add zero.
        for key, counter in self._counts.items():
            if count := getattr(outcome.conversion, key):
                counter.inc(count, labels)
        for stage, seconds in outcome.conversion.stages.items():
            if seconds:
                self._stages.inc(seconds, {**labels, "stage": stage})
        if outcome.step is not None:
            self._last_step.set(outcome.step, labels)

    def _labels(self, target: JobTarget) -> dict[str, str]:
        values = (self._job, str(target.place), target.options.format.lower())
        return dict(zip(_LABELS, values, strict=True))
