"""Joining a Ray cluster, or starting one on this machine."""

import json
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import ray_reshard
from ray_reshard.core.errors import ReshardError

# Under `uv run`, Ray would upload the working folder. It reads this when it is imported.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")

import ray
from ray.exceptions import RayError

from ray_reshard.runtime.ray_executor import RayExecutor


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
    try:
        ray.init(address, runtime_env=_shipped(), logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        cause = str(error).partition("\n")[0]
        raise ReshardError(
            f"Cannot join a Ray cluster at {address!r}: {cause} "
            "Start one with 'ray start --head', or use --ray local."
        ) from None


def _shipped() -> dict[str, list[str]]:
    """Upload the package, so that workers need only its dependencies.

    In a submitted job, Ray refuses a module object, and any field that the job has set.
    """
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    wanted = {"py_modules": list(ray_reshard.__path__), "excludes": ["__pycache__"]}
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
