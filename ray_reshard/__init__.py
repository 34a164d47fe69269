"""Convert model checkpoints between parallel layouts and formats, bit for bit."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray_reshard.api.convert import average, convert, merge
    from ray_reshard.api.converter import Converter
    from ray_reshard.api.dcp_reader import dcp_reader
    from ray_reshard.api.diff import Diff, diff
    from ray_reshard.api.inspect import Inspection, inspect
    from ray_reshard.api.layouts import Layouts, layouts
    from ray_reshard.api.load import load
    from ray_reshard.api.models import Models, models
    from ray_reshard.api.open import OpenCheckpoint, open
    from ray_reshard.api.plan import Plan, plan
    from ray_reshard.api.stats import stats
    from ray_reshard.api.verify import Verification, clean, verify
    from ray_reshard.core.errors import ReshardError
    from ray_reshard.jobs.report import RunReport
    from ray_reshard.jobs.run import run
    from ray_reshard.report.statistics import Stats
    from ray_reshard.target.conversion import Report

__version__ = "0.1.0"
__all__ = [
    "Converter",
    "Diff",
    "Inspection",
    "Layouts",
    "Models",
    "OpenCheckpoint",
    "Plan",
    "Report",
    "ReshardError",
    "RunReport",
    "Stats",
    "Verification",
    "average",
    "clean",
    "convert",
    "dcp_reader",
    "diff",
    "inspect",
    "layouts",
    "load",
    "merge",
    "models",
    "open",
    "plan",
    "run",
    "stats",
    "verify",
]

_MODULES = {
    "Converter": "api.converter",
    "Diff": "api.diff",
    "Inspection": "api.inspect",
    "Layouts": "api.layouts",
    "Models": "api.models",
    "OpenCheckpoint": "api.open",
    "Plan": "api.plan",
    "Report": "target.conversion",
    "ReshardError": "core.errors",
    "RunReport": "jobs.report",
    "Stats": "report.statistics",
    "Verification": "api.verify",
    "average": "api.convert",
    "clean": "api.verify",
    "merge": "api.convert",
    "run": "jobs.run",
}


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that a command or a worker loads only what it runs."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, f'api.{name}')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
