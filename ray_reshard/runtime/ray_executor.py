"""Jobs as Ray tasks. This is the only module that imports Ray."""

import logging
import os
import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import ray_reshard
from ray_reshard.core.errors import ReshardError
from ray_reshard.runtime.executor import Job

# Under `uv run`, Ray would upload the working folder. It reads this when it is imported.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")

import ray
from ray.exceptions import RayError, RayTaskError

log = logging.getLogger(__name__)

R = TypeVar("R")

_ATTEMPTS = 4
# Jobs beyond the cluster's cores wait in Ray's queue, where the autoscaler sees them.
_QUEUED = 16
_POLL_SECONDS = 1.0


def _perform(job: Job[R]) -> R | ReshardError:
    try:
        return job()
    except ReshardError as error:
        return error


class RayExecutor:
    cores = 1
    resubmitted = 0

    def __init__(self) -> None:
        # Ray's own retries never end for a worker that is killed for memory.
        self._perform: Any = ray.remote(max_retries=0)(_perform)
        self._slots, self._counted_at = 0, -_POLL_SECONDS

    def run(self, jobs: Iterable[Job[R]], concurrency: int) -> Iterator[R]:
        waiting = iter(jobs)
        pending: dict[ray.ObjectRef[Any], tuple[Job[R], int]] = {}
        try:
            while True:
                for job in islice(waiting, max(0, self._room() - len(pending))):
                    pending[self._submit(job)] = (job, 1)
                if not pending:
                    return
                for ready in ray.wait(list(pending), timeout=_POLL_SECONDS)[0]:
                    job, attempt = pending.pop(ready)
                    try:
                        result = ray.get(ready)
                    except RayTaskError:
                        raise
                    except RayError as error:
                        _give_up_after(attempt, error)
                        self.resubmitted += 1
                        pending[self._submit(job)] = (job, attempt + 1)
                        continue
                    if isinstance(result, ReshardError):
                        raise result
                    yield result
        finally:
            for unfinished in pending:
                ray.cancel(unfinished, force=True)

    def _submit(self, job: Job[R]) -> "ray.ObjectRef[Any]":
        reference: ray.ObjectRef[Any] = self._perform.options(memory=job.memory).remote(job)
        return reference

    def _room(self) -> int:
        if time.monotonic() >= self._counted_at + _POLL_SECONDS:
            self._slots = int(ray.cluster_resources().get("CPU", 0))
            self._counted_at = time.monotonic()
        return 2 * self._slots + _QUEUED


def _give_up_after(attempt: int, error: RayError) -> None:
    if attempt >= _ATTEMPTS:
        raise ReshardError(
            f"A task was lost {attempt} times, the last with {type(error).__name__}. If workers "
            "run out of memory, lower --memory or use larger nodes. Run again to resume."
        ) from None
    log.info("Running a task again after %s.", type(error).__name__)


@contextmanager
def connect(address: str) -> Iterator[RayExecutor]:
    """Join a cluster, or start one for `local`. A connection that the caller made is kept."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-reshard-"))
            stack.callback(ray.shutdown)
            if address == "local":
                _start_on_loopback(Path(home))
            else:
                _join(address)
        yield RayExecutor()


def _join(address: str) -> None:
    # The package is uploaded, so that workers need only its dependencies.
    shipped = {"py_modules": [ray_reshard], "excludes": ["__pycache__"]}
    try:
        ray.init(address, runtime_env=shipped, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        cause = str(error).partition("\n")[0]
        raise ReshardError(
            f"Cannot join a Ray cluster at {address!r}: {cause} "
            "Start one with 'ray start --head', or use --ray local."
        ) from None


def _start_on_loopback(home: Path) -> None:
    """Ray's dashboard process probes for a cloud's metadata service unless HOME has a bootstrap
    file. So the cluster gets a HOME with one, and with links to everything in the real one.
    """
    with suppress(OSError):
        for entry in Path.home().iterdir():
            if entry.name != ".ray":
                (home / entry.name).symlink_to(entry)
    if not os.path.lexists(bootstrap := home / "ray_bootstrap_config.yaml"):
        bootstrap.write_text("{}")
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with _environment({**quiet, **_token_setting(), "HOME": str(home)}):
        ray.init(
            "local",
            _node_ip_address="127.0.0.1",
            include_dashboard=False,
            object_store_memory=256 << 20,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )


def _token_setting() -> dict[str, str]:
    """Name the token file that Ray would use, or make, under the real HOME."""
    if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ:
        return {}
    token = Path.home() / ".ray" / "auth_token"
    with suppress(OSError):
        token.parent.mkdir(mode=0o700, exist_ok=True)
        token.touch(mode=0o600, exist_ok=False)
        token.write_text(secrets.token_hex(32))
    return {"RAY_AUTH_TOKEN_PATH": str(token)} if token.exists() else {}


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
