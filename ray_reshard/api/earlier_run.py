"""Whether what a target holds came from the same source and options."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
import numpy as np
from msgspec import structs

from ray_reshard.api.running import resources_for
from ray_reshard.api.target import Contents
from ray_reshard.core.dtypes import BYTE
from ray_reshard.core.errors import ReshardError, some_names
from ray_reshard.core.sizes import MIB
from ray_reshard.frameworks.old_files import is_loaded
from ray_reshard.options import Options
from ray_reshard.planner.segments import file_of
from ray_reshard.runtime import staging
from ray_reshard.runtime.claim import claiming
from ray_reshard.runtime.compare import check_comparisons
from ray_reshard.runtime.journal import read_entries
from ray_reshard.runtime.progress import Progress
from ray_reshard.runtime.resources import Resources
from ray_reshard.runtime.source_stamp import gives_entries, gives_files
from ray_reshard.runtime.stages import Stages
from ray_reshard.runtime.target import Target
from ray_reshard.runtime.transfer import Work, check_only
from ray_reshard.runtime.verify import is_intact
from ray_reshard.storage.state import RECEIPT, Receipt, State

log = logging.getLogger(__name__)

_CONFIRMED: set[tuple[str, ...]] = set()
"""Targets, plans and stamps whose source has been read again, so that a watching job reads once."""
# A smaller source is read again in a moment, so its target is left untouched.
_WORTH_RENEWING = 64 * MIB


def without_spent_run(contents: Contents) -> Contents:
    """Discard a run whose files have all appeared."""
    target, run = contents.target, contents.state.run
    if run is None or run.stage != "placing" or staging.still_open(target, run) != []:
        return contents
    staging.discard(target, run)
    return Contents.of(target)


def renew_receipt(contents: Contents, work: Work) -> None:
    """Record that a job's target is up to date, so that its next pass need not find that out."""
    target, receipt, ours = contents.target, contents.state.receipt, work.run.receipt
    if receipt is None or ours.job is None or sum(ours.files.values()) < _WORTH_RENEWING:
        return
    renewed = structs.replace(receipt, job_options=ours.job_options, job=ours.job)
    if not receipt.is_of_job(ours.job_options, ours.job) or receipt.files == ours.files:
        renewed = structs.replace(renewed, plan=ours.plan, source_stamp=ours.source_stamp)
    if renewed != receipt:
        with suppress(ReshardError), claiming(target):  # It may be busy, or read-only.
            state = State.read(target.store, target.url)
            if state.receipt == receipt and state.run is None:
                target.store.put(target.url_of(RECEIPT), msgspec.json.encode(renewed) + b"\n")


class EarlierRun:
    def __init__(
        self, options: Options, progress: Progress, stages: Stages, *, distrust: bool
    ) -> None:
        self._options, self._progress, self._stages = options, progress, stages
        self._distrust, self._is_stale = distrust, False

    @contextmanager
    def _comparing(self) -> Iterator[Resources]:
        with self._stages("compare"), resources_for(self._options, self._progress) as resources:
            yield resources

    def is_same(self, contents: Contents, work: Work) -> bool:
        """Whether the unfinished run has so far written what this one would."""
        run, ours = contents.state.run, work.run
        if run is None or [*run.receipt.files.items()] != [*ours.receipt.files.items()]:
            return False
        if run.receipt.plan != work.plan and run.source_hash != ours.source_hash:
            return False
        if _origin(run.receipt) == _origin(ours.receipt):
            return True
        entries, _ = read_entries(contents.target, run)
        with self._comparing() as resources:
            return gives_entries(work.planner, entries, resources)

    def is_done(self, contents: Contents, work: Work) -> bool:
        """Whether the target is finished, and this run would give it the same bytes."""
        target, receipt = contents.target, contents.state.receipt
        if receipt is None or contents.state.run or self._is_stale:
            return False
        ours, paths = work.run.receipt.files, self._deciding_files(receipt, work)
        if any(ours.get(path) != receipt.files.get(path) for path in paths):
            return False
        if target.missing({path: size for path, size in receipt.files.items() if path in ours}):
            return False
        self._is_stale = not self._holds_result(target, receipt, work, paths)
        if not self._is_stale and (odd := receipt.files.keys() ^ ours.keys()):
            log.warning(
                "%s was written earlier, and differs from a new conversion in having or lacking "
                "%s. --overwrite writes it anew.",
                *(target.url, some_names(sorted(odd), most=20)),
            )
        return not self._is_stale

    def _deciding_files(self, receipt: Receipt, work: Work) -> set[str]:
        """Return the files in which the target must equal the plan, if it is to stay."""
        ours = work.run.receipt
        if self._options.overwrite:
            return {*ours.files, *receipt.files}
        # A job keeps its own export, though another release may describe it in other words.
        is_own = receipt.is_of_job(ours.job_options, ours.job)
        if is_own and receipt.plan != ours.plan and (weights := _weights(work)):
            return weights
        # Like any file that a user puts there, one that no loader reads does no harm.
        return {*ours.files, *filter(is_loaded, receipt.files)}

    def _holds_result(self, target: Target, receipt: Receipt, work: Work, paths: set[str]) -> bool:
        """Make the checks that the receipt does not answer for."""
        ours = work.run.receipt
        is_other_plan = receipt.plan != ours.plan
        checks = set(ours.checked).difference(() if is_other_plan else receipt.checked)
        pair = (target.url, *_origin(receipt), *_origin(ours), str(len(paths)))
        is_in_doubt = _origin(receipt) != _origin(ours) and pair not in _CONFIRMED
        if not (checks or is_in_doubt or self._distrust):
            return True
        with self._comparing() as resources:
            if is_in_doubt:
                if not gives_files(work.planner, target, paths, resources):
                    return False
                check_comparisons(work.checkpoint, resources)
                _CONFIRMED.add(pair)
            if self._distrust and not is_intact(target, receipt, resources):
                return False
            check_only(work, checks, resources)
        return True


def _origin(receipt: Receipt) -> tuple[str, str]:
    """Two runs that agree in this give the same bytes. Others may, and checksums tell."""
    return receipt.plan, receipt.source_stamp


def _weights(work: Work) -> set[str]:
    """Return the files of the plan that hold tensors, and not only text or settings."""
    segments = work.planner.segments
    # A copied file is a vector of bytes. A literal's tensor is -1, the last place.
    is_tensor = np.array([*((t.dtype, t.ndim) != (BYTE, 1) for t in segments.tensors), False])
    files = np.unique(file_of(segments.start[is_tensor[segments.tensor]]))
    return {segments.names[number] for number in files.tolist()}
