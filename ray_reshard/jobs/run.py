"""`run`: bringing the targets of a job up to date."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import xxhash

from ray_reshard.core.errors import (
    BaseError,
    DamagedCheckpointError,
    IncompleteCheckpointError,
    LayoutError,
    ReshardError,
    UnsupportedError,
)
from ray_reshard.core.folding import folded
from ray_reshard.jobs.chains import convert_link, deltas_of
from ray_reshard.jobs.job import Every, JobFile, JobTarget, read_job
from ray_reshard.jobs.logs import Secrets, log_event, public_url
from ray_reshard.jobs.report import RunReport, Status, StepOutcome, summarize
from ray_reshard.jobs.steps import STEP, SavedStep, find_steps, listing_of
from ray_reshard.pipeline import Base
from ray_reshard.running import is_on_nodes, reaching
from ray_reshard.runtime.executor import open_executor
from ray_reshard.runtime.progress import Advance
from ray_reshard.storage import retries
from ray_reshard.storage.claims import ClaimedError
from ray_reshard.storage.state import JobRecord
from ray_reshard.storage.urls import PathOrUrl, locate
from ray_reshard.target.conversion import Report, run_conversion
from ray_reshard.target.earlier_runs import LaterStepError
from ray_reshard.target.folder import finished_receipt

if TYPE_CHECKING:
    from ray_reshard.jobs.metrics import Metrics


_PROGRESS_SECONDS = 10.0
_LEVELS: dict[Status, int] = {"failed": logging.ERROR, "unfinished": logging.WARNING}


def run(job: PathOrUrl) -> RunReport:
    """Convert what the job file selects and has not been converted yet.

    A mistake in the file raises a ReshardError. A conversion that fails does not: the others
    go on, and the report counts it in `failed`.
    """
    with ExitStack() as stack:
        runner = Runner(read_job(job), stack)
        runner.make_pass()
        return runner.report()


class Runner:
    """Makes passes over a job. `stack` holds the connection to Ray between them."""

    def __init__(self, job: JobFile, stack: ExitStack) -> None:
        self._job, self._cluster = job, _RayConnection(job.name, stack)
        self.secrets = Secrets(target.options for target in job.targets)
        self._outcomes: list[StepOutcome] = []
        self._listings: dict[tuple[str, str], bytes] = {}
        self._refused: dict[tuple[str, str], tuple[bytes, StepOutcome]] = {}
        """By step and target: the listing of the files that were refused, and the outcome."""
        self._started = time.monotonic()

    def make_pass(self) -> None:
        self._outcomes, self._started, self._cluster.refusal = [], time.monotonic(), None
        self._listings.clear()
        with ExitStack() as stack:
            self._pass_over_steps(stack)

    def _pass_over_steps(self, stack: ExitStack) -> None:
        try:
            self._reach_nodes(stack)
            with retries.retrying_for(self._job.targets[0].options.retry_for):
                steps = self._steps()
        except Exception as error:
            self._note(self._outcome_of(error, SavedStep(), None))
            return
        if not steps:
            message = f"Nothing is selected: no checkpoint matches {self._job.followed[0]}."
            if (count := self._job.average) > 1:
                message = f"Nothing is selected: {self._job.source} has fewer than {count} steps."
            log_event("nothing_selected", message, logging.WARNING)
        for step in steps:
            statuses = {self._bring_up_to_date(step, t.at(step)) for t in self._job.targets}
            if self._job.select == "latest" and "unfinished" not in statuses:
                return

    def _reach_nodes(self, stack: ExitStack) -> None:
        """Serve the folders that hold the steps. Each pass asks the nodes that there are then."""
        targets = self._job.targets
        paths = filter(
            is_on_nodes,
            [self._job.source, *self._job.followed, *(target.path for target in targets)],
        )
        if folders := [p.partition(STEP)[0].rpartition("/")[0] if STEP in p else p for p in paths]:
            ray = next((target.options.ray for target in targets if target.options.ray), None)
            self._cluster.join(ray)
            stack.enter_context(reaching(folders, ray))

    def report(self) -> RunReport:
        """Return what the last pass did, as far as it came."""
        return summarize(self._job.name, self._outcomes, time.monotonic() - self._started)

    def _steps(self) -> list[SavedStep]:
        source, select = self._job.source, self._job.select
        storage = self._job.targets[0].options.source_storage
        if STEP not in source:
            store, url = locate(source, storage)
            listing = store.listing(url)
            if not (listing.files or listing.folders or store.stat(url)):
                raise ReshardError(f"The source {url} does not exist, or is empty. Check the path.")
        if not self._job.followed:
            return [SavedStep()]
        steps = find_steps(self._job.followed, storage)
        if isinstance(select, Every):
            steps = [step for step in steps if int(step.digits) % select.every == 0]
        more = self._job.average - 1
        steps = [
            SavedStep(s.digits, (*steps[n - more : n],)) for n, s in enumerate(steps) if n >= more
        ]
        return steps[::-1] if select == "latest" else steps

    def _bring_up_to_date(self, step: SavedStep, target: JobTarget) -> Status:
        is_scanned, key, record = False, (step.digits, target.path), None
        try:
            with retries.retrying_for(target.options.retry_for):
                record = self._record(step, target)
                if key in self._refused and self._refused[key][0] == record.listing:
                    self._outcomes.append(self._refused[key][1])
                    return "failed"
                is_scanned = target.stats and self._scan(step, target, record)
                stays = target.stats or self._stays(target, record)
            done = None if stays else self._convert(step, target, record)
        except LaterStepError as error:
            log_event("message", str(error), logging.WARNING)
            outcome = self._outcome("skipped", step, target)
        except Exception as error:
            outcome = self._outcome_of(error, step, target)
            if record is not None and _is_final(error):
                self._refused[key] = record.listing, outcome
        else:
            outcome = self._outcome("converted" if is_scanned else "skipped", step, target)
            if done is not None and not done.already_done:
                done = replace(done, source=public_url(done.source), target=public_url(done.target))
                outcome = replace(outcome, status="converted", conversion=done)
        self._note(outcome)
        if self._cluster.metrics is not None and outcome.status != "skipped":
            self._cluster.metrics.record(target, outcome)
        return outcome.status

    def _sources(self, step: SavedStep) -> list[str]:
        steps = [each.fill(self._job.source) for each in (*step.before, step)]
        return [*steps, *map(step.fill, self._job.merge_with)]

    def _record(self, step: SavedStep, target: JobTarget) -> JobRecord:
        """List the step, and the files that options name. Each is listed once in a pass."""
        storage, listings = target.options.source_storage, []
        for location in (*self._sources(step), *target.options.paths):
            if (key := (location, repr(storage))) not in self._listings:
                targets = [step.fill(each.path) for each in self._job.targets]
                self._listings[key] = listing_of(location, storage, targets)
            listings.append(self._listings[key])
        run = " ".join(dict.fromkeys([self._job.source, *self._job.followed]))
        source = xxhash.xxh3_64_hexdigest(ascii(run).encode())
        return JobRecord(source, step.number, b"".join(listings))

    def _stays(self, target: JobTarget, record: JobRecord) -> bool:
        """Whether the receipt alone shows that the target is to be left as it is."""
        is_per_step = STEP in self._job.targets[target.place].path
        if is_per_step and target.options.overwrite:
            return False
        receipt = finished_receipt(*locate(target.path, target.options.target_storage))
        if receipt is None:
            return False
        if not target.options.overwrite:
            is_this_step = is_per_step or (receipt.job and record.step in (None, receipt.job.step))
            return bool(is_this_step) and receipt.is_of_job(self._stamp(target), record)
        # An export that does not state its step may be of the later one, which is now unfinished.
        return receipt.job is None and any(
            outcome.status == "unfinished" and outcome.step != record.step
            for outcome in self._outcomes
        )

    def _convert(self, step: SavedStep, target: JobTarget, record: JobRecord) -> Report:
        self._cluster.join(target.options.ray)

        def convert(base: Base | None) -> Report:
            return run_conversion(
                self._sources(step),
                target.path,
                target.options,
                partial(self._progress, step, target),
                job_options=self._stamp(target),
                job=record,
                base=base,
                deltas=partial(deltas_of, self._job.targets),
            )

        if target.whole_every is None:
            return convert(None)
        return convert_link(self._job.targets[target.place], step, convert)

    def _scan(self, step: SavedStep, target: JobTarget, record: JobRecord) -> bool:
        from ray_reshard.jobs.statistics import write_stats

        self._cluster.join(target.options.ray)
        progress = partial(self._progress, step, target)
        return write_stats(step.fill(self._job.source), record, target, progress)

    def _stamp(self, target: JobTarget) -> str:
        stamp = target.options_hash + f"/{self._job.average}" * (self._job.average > 1)
        if others := self._job.merge_with:
            stamp += "/" + xxhash.xxh3_64_hexdigest(ascii(others).encode())
        return stamp

    @contextmanager
    def _progress(
        self, step: SavedStep, target: JobTarget, activity: str, total: int
    ) -> Iterator[Advance]:
        done, next_line = 0, 0.0

        def advance(nbytes: int) -> None:
            nonlocal done, next_line
            done += nbytes
            if self._cluster.metrics is not None:
                self._cluster.metrics.set_bytes_left(target, total - done)
            if time.monotonic() >= next_line:
                next_line = time.monotonic() + _PROGRESS_SECONDS
                where = {"step": step.number, "target": public_url(target.path)}
                counts = {"bytes_done": done, "bytes_total": total}
                log_event("progress", activity, logging.INFO, **where, **counts)

        advance(0)
        yield advance

    def _outcome(self, status: Status, step: SavedStep, target: JobTarget | None) -> StepOutcome:
        source = public_url(step.fill(self._job.source))
        path = None if target is None else public_url(target.path)
        return StepOutcome(status=status, step=step.number, source=source, target=path)

    def _outcome_of(
        self, error: Exception, step: SavedStep, target: JobTarget | None
    ) -> StepOutcome:
        status: Status = "failed"
        reason = str(error)
        if isinstance(error, IncompleteCheckpointError):
            status = "unfinished"
        elif isinstance(error, ClaimedError):
            status = "busy"
        elif not isinstance(error, ReshardError):
            reason = f"Unexpected {type(error).__name__}: {error}"
            logging.getLogger(__name__).error("%s", reason, exc_info=error)
        return replace(self._outcome(status, step, target), reason=self.secrets.hide(reason))

    def _note(self, outcome: StepOutcome) -> None:
        """Keep an outcome for the report, and log it.

        A watcher skips every old step in every pass, so the report alone lists those.
        """
        self._outcomes.append(outcome)
        if outcome.status != "skipped":
            log_event(
                outcome.status,
                outcome.reason or f"Wrote {outcome.target}.",
                _LEVELS.get(outcome.status, logging.INFO),
                step=outcome.step,
                source=outcome.source,
                target=outcome.target,
                conversion=outcome.conversion and _shortened(outcome.conversion),
            )


def _is_final(error: Exception) -> bool:
    """Whether a refusal follows from the step's files alone, so that only new ones can end it."""
    if isinstance(error, IncompleteCheckpointError | BaseError):
        return False
    return isinstance(error, DamagedCheckpointError | LayoutError | UnsupportedError)


def _shortened(report: Report) -> Report:
    """A large model's optimizer has too many names for one line of a log."""
    names = {why: [*dict(folded(dict.fromkeys(each)))] for why, each in report.left_out.items()}
    return replace(report, left_out=names)


class _RayConnection:
    def __init__(self, job: str, stack: ExitStack) -> None:
        self._job, self._stack = job, stack
        self.metrics: Metrics | None = None
        self.refusal: ReshardError | None = None
        """Why joining failed. Until it is cleared, no conversion waits for the same timeout."""

    def join(self, address: str | None) -> None:
        if address is None or self.metrics is not None:
            return
        if self.refusal is not None:
            raise self.refusal
        try:
            self._stack.enter_context(open_executor(address))
        except ReshardError as error:
            self.refusal = error
            raise
        from ray_reshard.jobs.metrics import Metrics

        self.metrics = Metrics(self._job)
