"""Trying a failed request again: for how long, in step with which others, and telling the user."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import TYPE_CHECKING, ParamSpec, TypeVar, cast

from ray_reshard.core import stopping
from ray_reshard.core.errors import StorageError, TransientStorageError
from ray_reshard.core.units import Duration, format_duration, parse_duration

if TYPE_CHECKING:
    from ray_reshard.storage.attempt import Attempt


log = logging.getLogger(__name__)

P = ParamSpec("P")

DEFAULT_SECONDS = 300.0

_WORKER_SECONDS = 5.0
_LEAST_SILENCE, _MOST_SILENCE = 5.0, 30.0
_LAST_REQUESTS_SECONDS = 1.5
_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 2.0, 15.0

R = TypeVar("R")

_FIRST_WAIT = 0.1
_LONGEST_WAIT = 5.0
_POLL_SECONDS = 0.1
_NOTICED_SILENCE = 10.0

_counting = threading.Lock()
_count = 0


class OutageError(StorageError):
    """A store kept failing for `seconds`, in a way that may pass."""

    def __init__(self, failure: str, seconds: float) -> None:
        super().__init__(failure, seconds)
        self.failure, self.seconds = failure, seconds

    def __str__(self) -> str:
        return (
            f"{self.failure} Gave up after {format_duration(self.seconds)}. Check the endpoint and "
            "the network, and run the same command again to resume. --retry-for waits longer."
        )


class RetryBudget:
    """All the stores of a run share one. A request that is silent for `silence` has failed."""

    def __init__(self, seconds: float, silence: float | None = None, is_run: bool = True) -> None:
        self.seconds = seconds
        self.silence = silence or min(max(seconds, _LEAST_SILENCE), _MOST_SILENCE)
        self._is_run, self._ends_at, self._reason = is_run, math.inf, OutageError("", 0)
        self._noticed_at = -math.inf

    def __reduce__(self) -> tuple[type["RetryBudget"], tuple[float, float]]:
        """Give a worker a shorter budget.

        A worker soon hands its task back, and the driver does the waiting for all.
        """
        return RetryBudget, (min(self.seconds, _WORKER_SECONDS), self.silence)

    def check(self) -> None:
        stopping.check()
        if time.monotonic() > self._ends_at:
            raise OutageError(self._reason.failure, self._reason.seconds)

    def time_left(self, failure: str, since: float) -> float:
        """Return the seconds left of an outage that began `since`, or end the run."""
        lasted = time.monotonic() - since
        if lasted >= self.seconds:
            self.give_up_soon(error := OutageError(failure, lasted))
            raise error from None
        self.notice(failure, since)
        return self.seconds - lasted

    def notice(self, failure: str, since: float) -> None:
        now = time.monotonic()
        left = since + self.seconds - now
        is_due = now > max(since + _FIRST_NOTICE_SECONDS, self._noticed_at + _NOTICE_SECONDS)
        if is_due and left > 0:
            self._noticed_at = now
            log.warning("%s Still trying, for up to %s more.", failure, format_duration(left))

    def give_up_soon(self, reason: OutageError) -> None:
        """Leave a moment for the last requests of the run, such as that for its journal."""
        if self._is_run and self._ends_at == math.inf:
            self._reason, self._ends_at = reason, time.monotonic() + _LAST_REQUESTS_SECONDS

    def outlive_run(self) -> None:
        self._is_run, self._ends_at = False, math.inf


_current: ContextVar[RetryBudget | None] = ContextVar("budget", default=None)


def current_budget() -> RetryBudget:
    return _current.get() or RetryBudget(DEFAULT_SECONDS, is_run=False)


def seconds_of(retry_for: Duration | None) -> float:
    return DEFAULT_SECONDS if retry_for is None else parse_duration(retry_for, "--retry-for")


@contextmanager
def retrying_for(retry_for: Duration | None) -> Iterator[None]:
    """Give the stores that are opened within this block one budget of time for retries."""
    budget = RetryBudget(seconds_of(retry_for))
    token = _current.set(budget)
    try:
        yield
    finally:
        _current.reset(token)
        budget.outlive_run()


def with_retry_budget(function: Callable[P, R]) -> Callable[P, R]:
    """Make each call one run, which lasts as the function's keyword `retry_for` says."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with retrying_for(cast("Duration | None", kwargs.get("retry_for"))):
            return function(*args, **kwargs)

    return run


def give_up_soon_if_interrupted(error: BaseException) -> None:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        current_budget().give_up_soon(
            OutageError("The run was interrupted.", _LAST_REQUESTS_SECONDS)
        )


class ThrottledError(TransientStorageError):
    """The service has said for how many `seconds` it wants no request."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


def count() -> int:
    """Return how many requests this process has made again, since it started."""
    return _count


def _wait_after(failures: int) -> float:
    longest = min(_FIRST_WAIT * 2.0 ** min(failures - 1, 30), _LONGEST_WAIT)
    return longest * random.uniform(0.5, 1)


class Retrier:
    """A failure halves the requests in flight and pauses all, and a success allows one more.

    So in an outage a single request probes the store, at growing intervals.
    """

    def __init__(self, service: str, budget: RetryBudget) -> None:
        self._service, self.budget = service, budget
        self._changed = threading.Condition()
        self._in_flight, self._limit = 0, math.inf
        self._rounds, self._failed_at, self._not_before = 0, -math.inf, -math.inf
        self._failing_since = math.inf

    def run(self, url: str, start: Callable[[], Future[R]], *, slow: bool = False) -> R:
        """Make a request, and try it again while its failure may pass.

        `start` makes one attempt. A `slow` request may be silent for as long as it takes.
        """
        from ray_reshard.storage.attempt import Attempt

        global _count
        since, failures, not_before = math.inf, 0, -math.inf
        silence = math.inf if slow else self.budget.silence
        while True:
            self._enter(not_before)
            try:
                result = self._watch(attempt := Attempt(start), url, silence)
            except TransientStorageError as error:
                since, failures = min(since, attempt.heard_at), failures + 1
                left = self._note_failure(error, attempt, since)
                not_before = time.monotonic() + min(_wait_after(failures), left)
            except OutageError:
                raise
            except Exception:
                self._note_answer()
                raise
            else:
                self._note_answer()
                return result
            finally:
                with self._changed:
                    self._in_flight -= 1
                    self._changed.notify(2)
            with _counting:
                _count += 1

    def _enter(self, not_before: float) -> None:
        with self._changed:
            while True:
                self.budget.check()
                pause = max(not_before, self._not_before) - time.monotonic()
                if pause <= 0 and self._in_flight + 1 <= self._limit:
                    self._in_flight += 1
                    return
                self._changed.wait(pause if 0 < pause < _POLL_SECONDS else _POLL_SECONDS)

    def _watch(self, attempt: "Attempt[R]", url: str, silence: float) -> R:
        try:
            while not wait([attempt.future], _POLL_SECONDS).done:
                self.budget.check()
                silent = time.monotonic() - attempt.heard_at
                failure = f"{self._service} does not answer for {url}."
                if silent > silence:
                    raise TransientStorageError(failure)
                if _NOTICED_SILENCE < silent < silence < math.inf:
                    self.budget.notice(failure, min(attempt.heard_at, self._failing_since))
            return attempt.future.result()
        finally:
            attempt.give_up()

    def _note_answer(self) -> None:
        with self._changed:
            self._rounds, self._failing_since, self._limit = 0, math.inf, self._limit + 1

    def _note_failure(self, error: Exception, attempt: "Attempt[R]", since: float) -> float:
        """Return the seconds for which to go on trying."""
        with self._changed:
            now, self._limit = time.monotonic(), max(1, min(self._limit, self._in_flight) / 2)
            # Left unset if the run ends here, for a store that outlives it.
            store_since, self._failing_since = min(attempt.heard_at, self._failing_since), math.inf
            left = self.budget.time_left(str(error), min(since, store_since))
            self._failing_since = store_since
            if attempt.began > self._failed_at:  # Requests that fail together count once.
                self._rounds, self._failed_at = self._rounds + 1, now
                pause = _wait_after(self._rounds)
                if isinstance(error, ThrottledError):
                    pause = max(pause, error.seconds)
                self._not_before = now + min(pause, left)
            return left
