"""One run on a claimed target: begun or taken up again, journalled, and committed.

A commit that is broken off can be taken up at any point.
"""

import dataclasses
import logging
import os
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import msgspec
import xxhash
from msgspec.structs import replace

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import Computation, Reduction
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    MispredictedError,
    ReshardError,
    SequenceError,
    StorageError,
)
from ray_reshard.core.shard import FileImage
from ray_reshard.planner.segments import Segments, file_of
from ray_reshard.planner.tasks import Planner
from ray_reshard.runtime import checksums
from ray_reshard.runtime.compare import check_comparisons
from ray_reshard.runtime.copying import Copying, Nowhere, Totals
from ray_reshard.runtime.progress import Timings
from ray_reshard.runtime.resources import Resources
from ray_reshard.runtime.source_checksums import check_receipts
from ray_reshard.sharding.replicas import replica_comparisons
from ray_reshard.storage.claims import Claim, FileLock
from ray_reshard.storage.local import LocalStore
from ray_reshard.storage.retries import give_up_soon_if_interrupted
from ray_reshard.storage.state import (
    CHECKSUMS,
    RECEIPT,
    RUN,
    VERSION,
    JobRecord,
    JournalEntry,
    Receipt,
    RunRecord,
    unfinished_run,
)
from ray_reshard.target import staging
from ray_reshard.target.folder import Target, Unguarded, confirm, taken_over
from ray_reshard.target.staging import Journal, read_entries
from ray_reshard.target.verify import gives_entries, stamp_of

if TYPE_CHECKING:
    from ray_reshard.target.encoded import EncodedRun

log = logging.getLogger(__name__)

FINITE, REPLICAS = "finite", "replicas"


@dataclass(frozen=True, slots=True)
class PlannedRun:
    """A conversion that is ready to run.

    `run` is the record with which it would start from nothing.
    """

    checkpoint: Checkpoint
    planner: Planner
    run: RunRecord
    encoded: "EncodedRun | None" = None
    """Set if the target is encoded against a base. `planner` then has only side files."""

    @staticmethod
    def of(
        checkpoint: Checkpoint,
        images: Sequence[FileImage],
        format_name: str,
        checks: list[str],
        job_options: str = "",
        job: JobRecord | None = None,
    ) -> "PlannedRun":
        planner = Planner(images, checkpoint.sources, checkpoint.predictions)
        segments, sources = planner.segments, checkpoint.sources
        files = dict(zip(segments.names, segments.file_sizes.tolist(), strict=True))
        plan = segments.fingerprint(sources)
        receipt = Receipt(
            VERSION, format_name, plan, files, checks, job_options, stamp_of(sources), job=job
        )
        read = [source for source in sources if not isinstance(source, Computation | Reduction)]
        versions = repr([(source.url, source.size, source.version) for source in read])
        run = RunRecord(
            VERSION,
            id=os.urandom(8).hex(),
            source=checkpoint.url.encode(errors="backslashreplace").decode(),
            source_hash=xxhash.xxh3_64_hexdigest(versions.encode()),
            receipt=receipt,
            markers=max(1, sum(image.marker for image in images)),
        )
        return PlannedRun(checkpoint, planner, run)

    def encoding(self, encoded: "EncodedRun", follows: str) -> "PlannedRun":
        """Return the run of an encoded target. Its hash has no name that earlier runs decide."""
        encoding, sources = encoded.encoding, self.checkpoint.sources
        hashes = (
            Segments(encoding.images).fingerprint([]),
            encoded.planner.segments.fingerprint(sources),
        )
        plan = xxhash.xxh3_128_hexdigest(
            repr((*hashes, encoding.identity, encoding.block)).encode()
        )
        receipt = replace(self.run.receipt, plan=plan)
        run = replace(self.run, receipt=receipt, grows=True, kept=encoding.kept, follows=follows)
        return PlannedRun(self.checkpoint, self.planner, run, encoded)

    def files_like(self, other: Receipt) -> dict[str, int]:
        """Return the run's files. A size that is not known beforehand is the other receipt's."""
        files = self.run.receipt.files
        if self.encoded is None:
            return files
        unsized = {*self.encoded.object_names, *self.encoded.encoding.names}
        return files | {path: size for path, size in other.files.items() if path in unsized}

    def gives_entries(self, entries: Sequence[JournalEntry], resources: Resources) -> bool:
        """Whether the source gives the bytes that these tasks wrote."""
        if self.encoded:
            return self.encoded.gives_entries(entries, resources)
        return gives_entries(self.planner, entries, resources)

    @property
    def plan(self) -> str:
        return self.run.receipt.plan


class AlreadyAddedError(Exception):
    """The run before this one has added the same content, as shows only once that is encoded."""


_NOT_TO_BE_RESUMED = (DamagedCheckpointError, MispredictedError, AlreadyAddedError, SequenceError)


@dataclass(frozen=True, slots=True)
class Resumable:
    """An earlier run of the same plan, and the numbers of its files that have yet to appear."""

    run: RunRecord
    files: list[int]


@dataclass(frozen=True, slots=True)
class OldFiles:
    """The files of the checkpoint that is replaced. Without its markers, the rest does not load."""

    markers: Sequence[str] = ()
    others: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.markers or self.others)


class Transfer:
    """Carries out one run on a claimed target."""

    def __init__(
        self,
        work: PlannedRun,
        target: Target,
        claim: Claim,
        resources: Resources,
        stages: Timings,
        roots: Sequence[str],
    ) -> None:
        self._work, self._target, self._claim = work, target, claim
        self._resources, self._stages = resources, stages
        self._checks, self._roots = work.run.receipt.checked, roots
        self._planner, self._totals = work.planner, Totals()
        self._entries: list[JournalEntry] = []
        self._batches: list[str] = []

    def __call__(self, earlier: Resumable | None, old: Callable[[], OldFiles]) -> Totals:
        """Check, write and commit.

        A fault in the data leaves nothing behind. Any other leaves a run to resume. `old` is asked
        just before the commit, as the target may have changed over hours.
        """
        target = self._target
        with self._stages("compare"):
            self._compare(earlier)
        with self._stages("write"):
            if not self._work.encoded:
                _ = self._copying  # It refuses too little memory, before anything is written.
            run = self._begin() if earlier is None else self._take_up(earlier.run)
            run = self._write(run, is_recorded=earlier is not None)
        with self._stages("commit"):
            table = checksums.encode(self._planner.segments, self._entries)
            if run.kept and (before := target.store.stat(target.url_of(CHECKSUMS))):
                table = checksums.after_earlier(table, before, run.kept)
            run = clear(target, run, old(), self._claim)
            files = range(len(run.receipt.files)) if earlier is None else earlier.files
            place(target, run, files, self._entries, table)
            close(target, run, self._batches)
        return self._totals

    def _compare(self, earlier: Resumable | None) -> None:
        """Make the checks of the source.

        A run is recorded only after its comparisons, so the same plan need not repeat them.
        """
        checkpoint = self._work.checkpoint
        passed = (
            earlier.run.receipt if earlier and earlier.run.receipt.plan == self._work.plan else None
        )
        if REPLICAS in self._checks and not (passed and REPLICAS in passed.checked):
            check_comparisons(replica_comparisons(checkpoint), self._resources)
        if passed is None:
            check_comparisons(checkpoint, self._resources)
            check_receipts(checkpoint, self._roots, self._resources)
            if encoded := self._work.encoded:
                olds = {name: old for name, _, old in encoded.encoding.pairs if old}
                check_receipts(
                    dataclasses.replace(checkpoint, tensors=olds), self._roots, self._resources
                )

    def _begin(self) -> RunRecord:
        target, run = self._target, self._work.run
        target.store.require_room(target.url, self._work.planner.parts.nbytes, None)
        try:
            return staging.begin(target, run)
        except BaseException as error:
            give_up_soon_if_interrupted(error)
            with suppress(ReshardError):
                staging.discard(target, run)
            raise

    def _take_up(self, run: RunRecord) -> RunRecord:
        target = self._target
        entries, self._batches = read_entries(target, run)
        if FINITE in self._checks and not all(entry.finite for entry in entries):
            check_only(self._work, [FINITE], self._resources)
        if self._work.encoded and not run.is_committing:
            entries = self._work.encoded.usable(target, run, entries)
        self._entries = entries
        if not run.is_committing:
            folder = target.url_of(staging.folder_of(run))
            target.store.require_room(target.url, self._work.planner.parts.nbytes, folder)
        log.info("Resuming %s after %d tasks.", target.url, len(self._entries))
        return replace(run, receipt=self._work.run.receipt)

    def _write(self, run: RunRecord, *, is_recorded: bool) -> RunRecord:
        """Return the run with the entries that are in no batch, once every part is durable."""
        target, claim = self._target, self._claim
        if encoded := self._work.encoded:
            options = {"check_finite": FINITE in self._checks}
            tasks = encoded.write(
                target, run, self._entries, self._resources, self._totals, **options
            )
        else:
            tasks = self._copy(run)
        journal = Journal(target, run, claim, is_recorded=is_recorded)
        try:
            with closing(tasks):
                for entry in tasks:
                    journal.add(entry)
                    self._entries.append(entry)
                    if claim.lost:
                        confirm(claim, target)
            last = journal.finish()
            if encoded:
                run = self._finish_encoding(encoded, run)
            self._require_one_source()
        except BaseException as error:
            give_up_soon_if_interrupted(error)
            journal.stop()
            with suppress(StorageError):  # The first failure is the one to report.
                confirm(claim, target)
                if isinstance(error, _NOT_TO_BE_RESUMED):
                    staging.discard(target, run)
                else:
                    journal.flush()
            raise
        self._batches += journal.batches
        return replace(run, entries=[*run.entries, *last])

    @cached_property
    def _copying(self) -> Copying:
        """An encoded run has its planner, and so may ask, only once its objects are written."""
        copying = Copying(self._planner, self._target.store, self._resources)
        copying.totals = self._totals
        return copying

    def _copy(self, run: RunRecord, written: int = 0) -> Generator[JournalEntry, None, None]:
        """Run the planner's tasks, but for those done and for the first files if `written`."""
        parts = self._planner.parts
        done = {(file, part) for entry in self._entries for file, part, _ in entry.parts}
        of_written = parts.take(file_of(parts.start) < written)
        done.update(
            zip(file_of(of_written.start).tolist(), of_written.number.tolist(), strict=True)
        )
        uploads, url = staging.uploads_of(self._target, run), self._work.checkpoint.url
        return self._copying.run(uploads, done, url, check_finite=FINITE in self._checks)

    def _finish_encoding(self, encoded: "EncodedRun", run: RunRecord) -> RunRecord:
        """Write the files that follow the objects, and return the run with every file's size.

        These are few bytes, so they are not journalled, and a resumed run writes them again.
        """
        target, written = self._target, len(encoded.object_names)
        staged = (
            {} if written else target.store.listing(target.url_of(staging.folder_of(run))).files
        )
        self._planner, content = encoded.finish(self._entries, staged)
        if run.kept and not run.is_committing:
            if content == run.follows:
                raise AlreadyAddedError
            encoded.encoding.require_next(run.follows, content)
        entries = list(self._copy(run, written))
        self._entries += entries
        if not run.is_committing:
            for upload in staging.uploads_of(target, run)[written:]:
                upload.sync()
        segments = self._planner.segments
        files = dict(zip(segments.names, segments.file_sizes.tolist(), strict=True))
        receipt = replace(run.receipt, files=files, content=content)
        return replace(run, receipt=receipt, entries=[*run.entries, *entries])

    def _require_one_source(self) -> None:
        work = self._work
        is_as_it_was = stamp_of(work.checkpoint.sources) == work.run.receipt.source_stamp
        if not (is_as_it_was or work.gives_entries(self._entries, self._resources)):
            raise DamagedCheckpointError(
                f"A file of {work.checkpoint.url} changed while it was being read. "
                "Wait until nothing writes to the source, then run again."
            )


def check_only(work: PlannedRun, checks: Collection[str], resources: Resources) -> None:
    """Make checks that the run which wrote the bytes was not asked for."""
    checkpoint = work.checkpoint
    if REPLICAS in checks:
        check_comparisons(replica_comparisons(checkpoint), resources)
    if FINITE in checks and work.encoded:
        work.encoded.dry_run(resources, check_finite=True)
    elif FINITE in checks:
        nowhere = [Nowhere()] * len(work.run.receipt.files)
        copying = Copying(work.planner, LocalStore(), resources)
        list(copying.run(nowhere, (), checkpoint.url, check_finite=True))


def clear(target: Target, run: RunRecord, old: OldFiles, claim: Claim) -> RunRecord:
    """Remove the old checkpoint. From then on, every file under a new name is new."""
    confirm(claim, target)
    if isinstance(claim, FileLock | Unguarded):  # A lease has just been read back.
        _require_own_record(target, run)
    if old and run.stage != "placing":
        paths = [*old.markers, *old.others]
        staging.record(target, replace(run, stage="clearing", old=paths))
        target.delete(old.markers)
        target.store.settle(map(target.url_of, old.markers), target.url)
        target.delete([RECEIPT, CHECKSUMS, *old.others])
        target.store.settle(map(target.url_of, paths), target.url)
        confirm(claim, target)
    run = replace(run, stage="placing", old=[])
    staging.record(target, run)
    return run


def _require_own_record(target: Target, run: RunRecord) -> None:
    """Stop if a second run has taken over, which on storage without locks only the record shows."""
    if (recorded := unfinished_run(target.store, target.url)) is None or recorded.id != run.id:
        raise taken_over(target)


def place(
    target: Target,
    run: RunRecord,
    numbers: Sequence[int],
    entries: Sequence[JournalEntry],
    checksums: bytes,
) -> None:
    """Give the files of these numbers their names: the markers last, and after the receipt."""
    store, paths = target.store, list(run.receipt.files)
    uploads = staging.uploads_of(target, run)
    tags: list[dict[int, str]] = [{} for _ in paths]
    for entry in entries:
        for file, part, tag in entry.parts:
            tags[file][part] = tag

    def complete(number: int) -> None:
        try:
            uploads[number].complete([tag for _, tag in sorted(tags[number].items())])
        except StorageError:
            # A completion whose answer was lost makes its own retry fail.
            if target.missing({paths[number]: run.receipt.files[paths[number]]}):
                raise

    receipt = replace(run.receipt, files=run.kept | run.receipt.files)
    first_marker = len(paths) - run.markers
    steps: list[Callable[[], None]] = [
        partial(store.put, target.url_of(CHECKSUMS), checksums),
        partial(store.put, target.url_of(RECEIPT), msgspec.json.encode(receipt) + b"\n"),
        *(partial(complete, number) for number in numbers if number < first_marker),
    ]
    store.together(*steps)
    store.settle(map(target.url_of, paths[:first_marker]), target.url)
    for number in numbers:
        if number >= first_marker:
            complete(number)
    store.settle(map(target.url_of, paths[first_marker:]), target.url)


def close(target: Target, run: RunRecord, batches: Sequence[str]) -> None:
    target.delete([RUN, *batches])
    if run.grows or not target.s3:
        target.store.delete_folder(target.url_of(staging.folder_of(run)))
