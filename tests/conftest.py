import os

import pytest
from hypothesis import settings

from tests.support.loopback import keep_on_loopback
from tests.support.models import Bench

pytest_plugins = ["tests.support.minio", "tests.support.emulators"]

STARTING_RAY = {
    "compute/test_composition",
    "infra/test_cluster",
    "jobs/test_command",
    "project/test_demo",
    "runtime/test_nodes",
    "runtime/test_ray",
    "target/test_faults",
    "target/test_resume",
    "target/test_stopping",
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _on_loopback(tmp_path_factory):
    keep_on_loopback(tmp_path_factory.mktemp("home"))


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs a whole file, and all that start Ray: `--ray auto` finds any cluster."""
    for item in items:
        name = item.path.relative_to(item.config.rootpath / "tests").with_suffix("").as_posix()
        item.add_marker(pytest.mark.xdist_group("ray" if name in STARTING_RAY else name))


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nIn CI a skipped test is a failure.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
