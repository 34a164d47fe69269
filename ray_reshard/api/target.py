"""What a target holds already, and whether a conversion may go on there."""

import logging
from dataclasses import dataclass, replace

from ray_reshard.api.removal import Newcomer, Replacement, announce
from ray_reshard.core.errors import TargetError, some_names
from ray_reshard.frameworks.framework import Writer
from ray_reshard.runtime import staging
from ray_reshard.runtime.commit import OldFiles
from ray_reshard.runtime.target import Target
from ray_reshard.runtime.transfer import Resumable, Work
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.state import FOLDER, JobRecord, Run, State

log = logging.getLogger(__name__)


class LaterStepError(TargetError):
    """The target holds a later step of the same run."""


@dataclass(frozen=True, slots=True)
class Contents:
    target: Target
    folder: Folder
    state: State

    @staticmethod
    def of(target: Target) -> "Contents":
        store, url = target.store, target.url
        file, folder, state = store.together(
            lambda: store.stat(url), lambda: Folder.open(store, url), lambda: State.read(store, url)
        )
        if file:
            raise TargetError(f"The target {url} exists and is a file. Name a folder.")
        return Contents(target, folder, state)

    @property
    def is_empty(self) -> bool:
        return set(self.folder.names) <= {f"{FOLDER}/"} and not self.folder.dangling()

    @property
    def plan(self) -> str | None:
        """That of the unfinished run, or else of the finished one."""
        receipt = self.state.run.receipt if self.state.run else self.state.receipt
        return receipt.plan if receipt else None

    def _missing(self, work: Work) -> list[str]:
        return self.target.missing(work.run.receipt.files)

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
        from ray_reshard.frameworks.old_files import refuse_training_run

        run, receipt = self.state.run, self.state.receipt
        ours = [*(receipt.files if receipt else ())]
        if run and run.is_committing:
            ours += [*run.old, *run.receipt.files]
        refuse_training_run(self.folder, ours)

    def not_empty(self, work: Work | None = None) -> TargetError:
        """Advise --overwrite only where it would help."""
        self.refuse_training_run()
        why = ""
        if work and self.plan == work.plan and not self.state.run and self._missing(work):
            why = (
                f": it held this result, but {some_names(self._missing(work))} changed or vanished"
            )
        elif self.state.receipt:
            why = ": it holds the result of other options, or of another or an earlier source"
            ours, theirs = work.run.receipt.files if work else {}, self.state.receipt.files
            odd = sorted({path for path, _ in ours.items() ^ theirs.items()})
            if work and odd and len(odd) < len(ours):
                why += f", and differs in {some_names(odd)}"
        return TargetError(
            f"The target {self.target.url} exists and is not empty{why}. "
            "Choose another, or give --overwrite."
        )


class Way:
    """Makes way for a run. The caller holds the claim."""

    def __init__(self, work: Work, writer: Writer, *, overwrite: bool) -> None:
        self._work, self._overwrite = work, overwrite
        self._newcomer = Newcomer(work.checkpoint, writer, work.run.receipt.files)
        self._broken: Run | None = None
        self.replacement = Replacement([], [])

    def make(self, contents: Contents, *, is_same: bool) -> Resumable | None:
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
                    log.warning(
                        "What an earlier run wrote to %s is gone. Starting over.", target.url
                    )
                staging.discard(target, run)
                contents = Contents.of(target)
        elif not (self._overwrite or contents.is_empty):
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
        from ray_reshard.frameworks.old_files import markers_first

        return OldFiles(*markers_first(self.replacement.removed))

    def _look(self, contents: Contents) -> None:
        self._contents = contents
        if contents.is_empty:
            return
        found = self._newcomer.replaces(contents.folder, contents.state.receipt)
        # What has turned up beside a run of ours, such as a log, is no reason to stop it.
        if found.removed and not self._overwrite:
            raise contents.not_empty(self._work)
        if found != self.replacement:
            announce(contents.target.url, found)
        self.replacement = found


def _other_run(target: Target, run: Run, work: Work) -> TargetError:
    if run.source != work.run.source:
        why = f"of another source, {run.source}"
    elif run.source_hash != work.run.source_hash or run.receipt.plan == work.plan:
        why = f"of {run.source}, which has changed since, or was read with other options"
    else:
        why = "with other options"
    return TargetError(
        f"The target {target.url} holds an unfinished conversion {why}. The two cannot be mixed. "
        f"Give --overwrite to start over, or run 'ray-reshard clean {target.url}'."
    )
