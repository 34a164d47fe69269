"""What a target holds already, whether that is this run's result, and whether the run may go on."""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from msgspec import structs

from ray_reshard.core.checkpoint import CARD
from ray_reshard.core.dtypes import BYTE
from ray_reshard.core.errors import ReshardError, TargetError, some_names
from ray_reshard.core.units import MIB
from ray_reshard.frameworks.framework import Writer
from ray_reshard.options import Options
from ray_reshard.pipeline import Conversion
from ray_reshard.planner.segments import file_of
from ray_reshard.running import resources_for
from ray_reshard.runtime.compare import check_comparisons
from ray_reshard.runtime.progress import Progress, Timings
from ray_reshard.runtime.resources import Resources
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.state import FOLDER, RECEIPT, JobRecord, Receipt, RunRecord, TargetState
from ray_reshard.storage.store import Store
from ray_reshard.target import staging
from ray_reshard.target.commit import OldFiles, PlannedRun, Resumable, check_only
from ray_reshard.target.folder import Target, claiming
from ray_reshard.target.old_files import (
    NewCheckpoint,
    Replacement,
    announce,
    is_loaded,
    markers_first,
    refuse_training_run,
)
from ray_reshard.target.overlap import files_read, refuse_overlap
from ray_reshard.target.staging import read_entries
from ray_reshard.target.verify import gives_files, is_intact

log = logging.getLogger(__name__)

_CONFIRMED: set[tuple[str, ...]] = set()
"""Targets, plans and stamps whose source has been read again, so that a watching job reads once."""
# A smaller source is read again in a moment, so its target is left untouched.
_WORTH_RENEWING = 64 * MIB


KnownDeltas = Callable[[], Mapping[str, Store]]
"""Lists folders that may be deltas on a target, apart from those near it: a job's other targets."""


class OtherRunError(TargetError):
    """The target holds an unfinished run that is not this one."""


class LaterStepError(TargetError):
    """The target holds a later step of the same run."""


@dataclass(frozen=True, slots=True)
class TargetContents:
    """What a target holds before a run."""

    target: Target
    folder: Folder
    state: TargetState

    @staticmethod
    def of(target: Target) -> "TargetContents":
        store, url = target.store, target.url
        file, folder, state = store.together(
            lambda: store.stat(url),
            lambda: Folder.open(store, url),
            lambda: TargetState.read(store, url),
        )
        if file:
            raise TargetError(f"The target {url} exists and is a file. Name a folder.")
        return TargetContents(target, folder, state)

    @property
    def is_empty(self) -> bool:
        return set(self.folder.names) <= {f"{FOLDER}/"} and not self.folder.dangling()

    @property
    def plan(self) -> str | None:
        """The plan hash of the unfinished run, or else of the finished one."""
        receipt = self.state.run.receipt if self.state.run else self.state.receipt
        return receipt.plan if receipt else None

    def _missing(self, work: PlannedRun) -> list[str]:
        return self.target.missing(work.files_like(self.state.receipt or work.run.receipt))

    def added_to(self, writer: Writer, *, overwrite: bool) -> tuple[dict[str, int], str]:
        """Return the files that a run of this writer would keep, and the last run's `content`."""
        run, receipt = self.state.run, self.state.receipt
        if overwrite or not writer.adds_files:
            return {}, ""
        if run and run.receipt.format == writer.name:
            return run.kept, run.follows
        if receipt and receipt.format == writer.name:
            return receipt.files, receipt.content
        return {}, ""

    def refuse_earlier_step(self, job: JobRecord | None) -> None:
        receipt = self.state.receipt
        if job and receipt and receipt.job and receipt.job.is_later_than(job):
            is_whole = not self.target.missing(receipt.files, receipt.copies)
            raise (LaterStepError if is_whole else TargetError)(
                f"{self.target.url} holds {'' if is_whole else 'a part of '}step "
                f"{receipt.job.step}, which is not replaced by the earlier step {job.step}. If "
                "training has gone back, remove the folder or choose another."
            )

    def refuse_training_run(self) -> None:
        run, receipt = self.state.run, self.state.receipt
        ours = [*(receipt.files if receipt else ())]
        if run and run.is_committing:
            ours += [*run.old, *run.receipt.files]
        refuse_training_run(self.folder, ours)

    def not_empty(self, work: PlannedRun | None = None) -> TargetError:
        """Return the error for an occupied target, with advice that would help."""
        self.refuse_training_run()
        why = ""
        if work and self.plan == work.plan and not self.state.run and self._missing(work):
            why = (
                f": it held this result, but {some_names(self._missing(work))} changed or vanished"
            )
        elif self.state.receipt:
            why = ": it holds a conversion with other options, or of another or an earlier source"
            theirs = self.state.receipt.files
            ours = work.files_like(self.state.receipt) if work else {}
            odd = sorted({path for path, _ in ours.items() ^ theirs.items()})
            if work and odd and len(odd) < len(ours):
                why += f", and differs in {some_names(odd)}"
        return TargetError(
            f"The target {self.target.url} exists and is not empty{why}. "
            "Choose another, or give --overwrite."
        )


class Preparation:
    """Makes way for a run. The caller holds the claim."""

    def __init__(
        self, work: PlannedRun, writer: Writer, deltas: KnownDeltas, *, overwrite: bool
    ) -> None:
        self._work, self._overwrite, self._deltas = work, overwrite, deltas
        self._new = NewCheckpoint(work.checkpoint, writer, work.run.receipt.files)
        self._broken: RunRecord | None = None
        self.replacement = Replacement([], [])

    def make(self, contents: TargetContents, *, is_same: bool) -> Resumable | None:
        """Return the run to take up. `is_same` says whether the unfinished one is this one."""
        target, run, work = contents.target, contents.state.run, self._work
        files = None
        if run is not None:
            contents.refuse_training_run()
            if not (is_same or self._overwrite or run.stage == "starting"):
                raise _other_run(target, run, work)
            files = staging.still_open(target, run) if is_same else None
            if not files:
                if is_same and run.stage != "starting":
                    log.info("What an earlier run wrote to %s is gone. Starting over.", target.url)
                staging.discard(target, run)
                contents = TargetContents.of(target)
        elif not (self._overwrite or contents.is_empty or work.run.kept):
            raise contents.not_empty(work)
        elif any(map(staging.is_litter, contents.state.names)):
            staging.sweep(target)
        if run and files and run.is_committing:
            self._broken, self.replacement = run, Replacement(run.old, [])
        else:
            self._look(contents)
        return Resumable(run, files) if run and files else None

    def old_files(self, target: Target) -> OldFiles:
        """Look once more, since training may have begun in the target meanwhile."""
        if self._broken is None:
            folder = Folder.open(target.store, target.url)
            self._look(replace(self._contents, folder=folder))
        if not self.replacement.removed:
            return OldFiles()
        return OldFiles(*markers_first(self.replacement.removed))

    def _look(self, contents: TargetContents) -> None:
        self._contents = contents
        if contents.is_empty:
            return
        if kept := self._work.run.kept:
            self._require_only(contents, kept)
            return
        found = self._new.replaces(contents.folder, receipt := contents.state.receipt)
        # What has turned up beside a run of ours, such as a log, is no reason to stop it.
        if found.removed and not self._overwrite:
            raise contents.not_empty(self._work)
        # To write the same bytes again, over a damaged copy, only mends what builds on them.
        if not (receipt and _origin(receipt) == _origin(self._work.run.receipt)):
            _refuse_to_strand(contents.folder, found, self._deltas)
        if found != self.replacement:
            announce(contents.target.url, found)
        self.replacement = found

    def _require_only(self, contents: TargetContents, kept: Collection[str]) -> None:
        """A run that adds files replaces none, and follows none but those that it knows."""
        is_like = re.compile(self._new.writer.files).fullmatch
        if others := [name for name in contents.folder.files if is_like(name) and name not in kept]:
            raise TargetError(
                f"The target {contents.target.url} holds {some_names(others)}, which no conversion "
                "wrote, so nothing shows what may follow it. Choose another target."
            )


def _refuse_to_strand(folder: Folder, found: Replacement, deltas: KnownDeltas) -> None:
    if found.removed:
        from ray_reshard.target.dependents import refuse_to_strand

        refuse_to_strand(folder, found.removed, deltas())


def _other_run(target: Target, run: RunRecord, work: PlannedRun) -> TargetError:
    if run.source != work.run.source:
        why = f"of another source, {run.source}"
    elif run.source_hash != work.run.source_hash or run.receipt.plan == work.plan:
        why = f"of {run.source}, which has changed since, or was read with other options"
    else:
        why = "with other options"
    return OtherRunError(
        f"The target {target.url} holds an unfinished conversion {why}. The two cannot be mixed. "
        f"Give --overwrite to start over, or run 'ray-reshard clean {target.url}'."
    )


def without_spent_run(contents: TargetContents) -> TargetContents:
    """Discard a run whose files have all appeared."""
    target, run = contents.target, contents.state.run
    if run is None or run.stage != "placing" or staging.still_open(target, run) != []:
        return contents
    staging.discard(target, run)
    return TargetContents.of(target)


def renew_receipt(contents: TargetContents, work: PlannedRun, *, overwrite: bool) -> None:
    """Record that a job's target is up to date, so that its next pass need not find that out."""
    target, receipt, ours = contents.target, contents.state.receipt, work.run.receipt
    if receipt is None or ours.job is None or sum(ours.files.values()) < _WORTH_RENEWING:
        return
    renewed = structs.replace(receipt, job_options=ours.job_options, job=ours.job)
    if overwrite or not receipt.is_of_job(ours.job_options, ours.job):  # All files were compared.
        renewed = structs.replace(renewed, plan=ours.plan, source_stamp=ours.source_stamp)
    if renewed != receipt:
        with suppress(ReshardError), claiming(target):  # It may be busy, or read-only.
            state = TargetState.read(target.store, target.url)
            if state.receipt == receipt and state.run is None:
                target.store.put(target.url_of(RECEIPT), msgspec.json.encode(renewed) + b"\n")


class EarlierRun:
    """Decides whether what a target holds came from the same source and options."""

    def __init__(
        self, options: Options, progress: Progress, stages: Timings, *, distrust: bool
    ) -> None:
        self._options, self._progress, self._stages = options, progress, stages
        self._distrust, self._is_stale = distrust, False

    @contextmanager
    def _comparing(self) -> Iterator[Resources]:
        with self._stages("compare"), resources_for(self._options, self._progress) as resources:
            yield resources

    def is_same(self, contents: TargetContents, work: PlannedRun) -> bool:
        """Whether the unfinished run has so far written what this one would."""
        run, ours = contents.state.run, work.run
        if run is None or [*run.receipt.files.items()] != [*work.files_like(run.receipt).items()]:
            return False
        if run.receipt.plan != work.plan and run.source_hash != ours.source_hash:
            return False
        if _origin(run.receipt) == _origin(ours.receipt):
            return True
        entries, _ = read_entries(contents.target, run)
        with self._comparing() as resources:
            return work.gives_entries(entries, resources)

    def is_done(self, contents: TargetContents, work: PlannedRun) -> bool:
        """Whether the target is finished, and this run would give it the same bytes."""
        target, receipt = contents.target, contents.state.receipt
        if receipt is None or contents.state.run or self._is_stale:
            return False
        if work.encoded and not work.encoded.object_names:
            # Whether such a run has anything to add shows only once it has encoded the step.
            is_same = _origin(receipt) == _origin(work.run.receipt)
            return (
                is_same
                and not target.missing(receipt.files)
                and self._holds_result(target, receipt, work, set())
            )
        ours, paths = work.files_like(receipt), self._deciding_files(receipt, work)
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

    def _deciding_files(self, receipt: Receipt, work: PlannedRun) -> set[str]:
        """Return the files in which the target must equal the plan, if it is to stay."""
        ours = work.run.receipt
        if self._options.overwrite:
            return {*ours.files, *receipt.files}
        # A job keeps its own export, though another release may describe it in other words.
        is_own = receipt.is_of_job(ours.job_options, ours.job)
        if is_own and receipt.plan != ours.plan and (weights := _weights(work)):
            return weights
        # Like any file that a user puts there, one that no loader reads does no harm.
        paths = {*ours.files, *filter(is_loaded, receipt.files)}
        is_ours = any(source.url == CARD for source in work.checkpoint.sources)
        return paths - {CARD} if is_ours else paths  # Our wording of a card is no other result.

    def _holds_result(
        self, target: Target, receipt: Receipt, work: PlannedRun, paths: set[str]
    ) -> bool:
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
                if work.encoded:
                    if not work.encoded.gives_target(target, receipt, paths, resources):
                        return False
                elif not gives_files(work.planner, target, paths, resources):
                    return False
                check_comparisons(work.checkpoint, resources)
                _CONFIRMED.add(pair)
            if self._distrust and not is_intact(target, receipt, resources):
                return False
            check_only(work, checks, resources)
        return True


def _origin(receipt: Receipt) -> tuple[str, str]:
    """Return what identifies a run's result.

    Two runs that agree in this give the same bytes. Others may, and checksums tell.
    """
    return receipt.plan, receipt.source_stamp


def _weights(work: PlannedRun) -> set[str]:
    """Return the files of the plan that hold tensors, and not only text or settings."""
    segments = work.planner.segments
    # A copied file is a vector of bytes. A literal's tensor is -1, the last place.
    is_tensor = np.array([*((t.dtype, t.ndim) != (BYTE, 1) for t in segments.tensors), False])
    files = np.unique(file_of(segments.start[is_tensor[segments.tensor]]))
    return {segments.names[number] for number in files.tolist()}


def planned_removal(
    target: Target, conversion: Conversion, paths: Collection[str], options: Options
) -> Replacement:
    """Return what a conversion would remove from its target, for `plan`.

    Without `overwrite` a refusal is a warning, and no bucket is asked but the source's.
    """
    checkpoint = conversion.arrangement.checkpoint
    is_in_reach = checkpoint.url.split("/")[:3] == target.url.split("/")[:3]
    if target.store.remote and not (options.overwrite or is_in_reach):
        return Replacement([], [])
    try:
        refuse_overlap(files_read(checkpoint), target.url)
        contents = TargetContents.of(target)
        if not (
            contents.is_empty
            or contents.added_to(conversion.writer, overwrite=options.overwrite)[0]
        ):
            new = NewCheckpoint(checkpoint, conversion.writer, paths)
            found = new.replaces(contents.folder, contents.state.receipt)
            _refuse_to_strand(contents.folder, found, dict)
            return found
    except ReshardError as error:
        if options.overwrite:
            raise
        log.warning("'convert' would refuse this target. %s", error)
    return Replacement([], [])
