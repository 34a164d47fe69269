"""A job's target that keeps each step as a delta on the one before, and every so often whole."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

from ray_reshard.api.verify import clean
from ray_reshard.core.errors import DamagedCheckpointError
from ray_reshard.frameworks.delta import HEAD
from ray_reshard.jobs.job import JobTarget
from ray_reshard.jobs.logs import log_event
from ray_reshard.jobs.steps import STEP, SavedStep, find_steps
from ray_reshard.pipeline import Base
from ray_reshard.storage.state import TargetState
from ray_reshard.storage.store import Store
from ray_reshard.storage.urls import locate
from ray_reshard.target.conversion import Report
from ray_reshard.target.earlier_runs import OtherRunError
from ray_reshard.target.folder import finished_receipt


def convert_link(chain: JobTarget, step: SavedStep, convert: Callable[[Base], Report]) -> Report:
    """Write one step of a chain. If the step before is of no use as a base, it is written whole."""
    path, storage = step.fill(chain.path), chain.options.target_storage

    def against(location: str | None) -> Report:
        try:
            return convert(Base(location, storage))
        except OtherRunError:
            # A stopped run may have had another base, since an earlier step has come in between.
            state = TargetState.read(*locate(path, storage))
            if state.receipt or not (state.run and state.run.grows and state.run.receipt.job):
                raise
        clean(path, retry_for=chain.options.retry_for, target_storage=storage)
        return convert(Base(location, storage))

    if (base := _base_for(chain, step)) is None:
        return against(None)
    try:
        return against(base)
    except DamagedCheckpointError as error:
        fault = str(error)
    report = against(None)  # If the fault is the step's own, this meets it again.
    log_event("message", f"Wrote {path} whole. {fault}", logging.WARNING)
    return report


def _base_for(chain: JobTarget, step: SavedStep) -> str | None:
    """Return the last finished step before this one, or None if this one is to be whole.

    A step that has been written keeps its base, so that it is found to be up to date.
    """
    from ray_reshard.frameworks.delta.index import base_url_of, read_head

    assert chain.whole_every is not None
    storage = chain.options.target_storage
    store, url = locate(step.fill(chain.path), storage)
    if file := store.stat(f"{url}/{HEAD}"):
        with suppress(DamagedCheckpointError):
            return base_url_of(url, base.path) if (base := read_head(file).base) else None
    before = [
        each for each in find_steps([chain.path], storage) if int(each.digits) < int(step.digits)
    ]
    for earlier in reversed(before):
        store, url = locate(earlier.fill(chain.path), storage)
        with suppress(DamagedCheckpointError):
            if finished_receipt(store, url) and (file := store.stat(f"{url}/{HEAD}")):
                return url if read_head(file).depth + 1 < chain.whole_every else None
    return None


def deltas_of(targets: Iterable[JobTarget]) -> dict[str, Store]:
    """Return every folder in which a job has written a delta, so that its base is not replaced."""
    found = {}
    for target in targets:
        if target.options.format.lower() == "delta":
            storage = target.options.target_storage
            for step in (
                find_steps([target.path], storage) if STEP in target.path else [SavedStep()]
            ):
                store, url = locate(step.fill(target.path), storage)
                found[url] = store
    return found
