"""What one pass over a job did. docs/reference/jobs.md describes each key."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

from ray_reshard.target.conversion import Report

Status = Literal["converted", "skipped", "unfinished", "busy", "failed"]

COUNTS = ("bytes_read", "bytes_written", "read_requests", "write_requests", "retries")


@dataclass(frozen=True, slots=True, kw_only=True)
class StepOutcome:
    """What became of one target of one step. `target` is None if no steps could be listed."""

    status: Status
    step: int | None
    source: str
    target: str | None
    reason: str | None = None
    conversion: Report | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class RunReport:
    """The result of one pass: the outcomes, their number by status, and the sums."""

    job: str
    seconds: float
    converted: int
    skipped: int
    unfinished: int
    busy: int
    failed: int
    bytes_read: int
    bytes_written: int
    read_requests: int
    write_requests: int
    retries: int
    stages: dict[str, float]
    outcomes: list[StepOutcome]


def summarize(job: str, outcomes: list[StepOutcome], seconds: float) -> RunReport:
    statuses = Counter(outcome.status for outcome in outcomes)
    conversions = [outcome.conversion for outcome in outcomes if outcome.conversion]
    stages: defaultdict[str, float] = defaultdict(float)
    for conversion in conversions:
        for stage, spent in conversion.stages.items():
            stages[stage] += spent
    return RunReport(
        job=job,
        seconds=round(seconds, 3),
        converted=statuses["converted"],
        skipped=statuses["skipped"],
        unfinished=statuses["unfinished"],
        busy=statuses["busy"],
        failed=statuses["failed"],
        stages={stage: round(spent, 3) for stage, spent in stages.items()},
        outcomes=outcomes,
        **{key: sum(getattr(conversion, key) for conversion in conversions) for key in COUNTS},
    )
