"""Joining a Ray cluster, or starting one on this machine."""

import json
import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import ray_reshard
from ray_reshard.core.errors import ReshardError
from ray_reshard.runtime.outages import Outlasting
from ray_reshard.runtime.reaper import reaping

# Ray reads these when it is imported. It would upload the working folder under `uv run`, and
# answer SIGTERM with a stack trace.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")

import ray
from ray.exceptions import RayError

from ray_reshard.runtime.ray_executor import RayExecutor

_JOIN_ATTEMPTS = "RAY_gcs_server_port_wait_time_s"


@contextmanager
def connect(address: str) -> Iterator[Outlasting]:
    """Join a cluster, or start one for `local`. A connection that the caller made is kept."""
    if address.lower() in ("local", "auto"):
        address = address.lower()
    with ExitStack() as stack:
        if not ray.is_initialized():
            with _keeping_sigterm_handler():
                if address == "local":
                    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-reshard-"))
                    stack.enter_context(reaping(home))
                    stack.callback(ray.shutdown)
                    _start_on_loopback(Path(home))
                else:
                    stack.callback(ray.shutdown)
                    _join(address)
        yield Outlasting(RayExecutor())


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Ray puts in its own, which drains the node for half a minute and then exits."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _join(address: str) -> None:
    """Left alone, Ray tries an address at which nothing answers 20 times, for 40 seconds each."""
    try:
        with _environment({_JOIN_ATTEMPTS: os.environ.get(_JOIN_ATTEMPTS, "1")}):
            ray.init(
                address, runtime_env=_shipped(), logging_level=logging.ERROR, log_to_driver=False
            )
    except (OSError, ValueError, RuntimeError, RayError) as error:
        cause = str(error).partition("\n")[0].partition(" To fix this")[0].rstrip(".")
        raise ReshardError(
            f"Cannot join a Ray cluster at {address!r}: {cause}. "
            "Give its head's HOST:6379, start one with 'ray start --head', or use --ray local."
        ) from None


def _shipped() -> dict[str, object]:
    """Upload the package, so that workers need only its dependencies.

    In a submitted job, Ray refuses a module object, and any field that the job has set.
    """
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    wanted = {
        "py_modules": list(ray_reshard.__path__),
        "excludes": ["__pycache__"],
        # Images often set this, and every worker of every run would then compile the package.
        "env_vars": {"PYTHONDONTWRITEBYTECODE": ""},
    }
    return {key: value for key, value in wanted.items() if key not in job.get("runtime_env", {})}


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
    # The reaper looks for HOME, which a process that sets its title would otherwise write over.
    with _environment({**quiet, **_token_setting(), "HOME": str(home), "SPT_NOENV": "1"}):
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
