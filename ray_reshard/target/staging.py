"""What an unfinished run keeps in its target: its record, its uploads and its journal."""

import os
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from ray_reshard.core.errors import ReshardError
from ray_reshard.storage import retries
from ray_reshard.storage.claims import Claim
from ray_reshard.storage.state import (
    CHECKSUMS,
    FOLDER,
    RECEIPT,
    RUN,
    JournalEntry,
    RunRecord,
    TargetState,
)
from ray_reshard.storage.store import StoredFile, Upload
from ray_reshard.target.folder import CLAIM, Target

BATCH_SECONDS = 1.5
_BATCH = "batch-"


def record(target: Target, run: RunRecord) -> None:
    target.store.put(target.url_of(RUN), msgspec.json.encode(run))


def folder_of(run: RunRecord) -> str:
    """Return the path of a run's own folder.

    It holds the journal's batches, and the files of a store that stages by name.
    """
    return f"{FOLDER}/{run.id}"


def _staged(target: Target, run: RunRecord) -> Iterator[tuple[str, int, str]]:
    for number, (path, size) in enumerate(run.receipt.files.items()):
        yield target.url_of(path), size, target.url_of(f"{folder_of(run)}/{number}")


def begin(target: Target, run: RunRecord) -> RunRecord:
    """Open every file. The run that is returned has yet to be recorded."""
    record(target, run)
    retried = retries.count()
    uploads = target.store.map(lambda file: target.store.begin(*file), _staged(target, run))
    handles = [upload.handle for upload in uploads] if target.s3 else []
    if retries.count() > retried:
        _abort_unrecorded(target, run, keep=set(handles))
    return replace(run, stage="writing", uploads=handles)


def begin_again(target: Target, run: RunRecord, numbers: Sequence[int]) -> None:
    """Empty some of a run's files. An upload to S3 needs no such thing: it has the parts named."""
    staged = list(_staged(target, run))
    if not target.s3:
        target.store.map(lambda number: target.store.begin(*staged[number]), numbers)


def uploads_of(target: Target, run: RunRecord) -> list[Upload]:
    """Return the upload of each file of a run.

    Staged names are never taken from the record, as the folder may have been moved.
    """
    staged = list(_staged(target, run))
    handles = run.uploads if target.s3 else [name for _, _, name in staged]
    return [target.store.resume(url, h) for (url, _, _), h in zip(staged, handles, strict=False)]


def still_open(target: Target, run: RunRecord) -> list[int] | None:
    """Return the numbers of the files that have yet to appear, or None if any is lost."""
    sizes = run.receipt.files
    if run.stage == "starting" or (target.s3 and len(run.uploads) != len(sizes)):
        return None
    is_open = _are_open(target, run)
    gone = {path: sizes[path] for path, opened in zip(sizes, is_open, strict=True) if not opened}
    if gone and (run.stage != "placing" or target.missing(gone)):
        return None
    return [number for number, opened in enumerate(is_open) if opened]


def _are_open(target: Target, run: RunRecord) -> list[bool]:
    staged = list(_staged(target, run))
    if s3 := target.s3:
        from ray_reshard.storage.s3 import is_open

        return s3.map(lambda n: is_open(s3, staged[n][0], run.uploads[n]), range(len(staged)))
    files = target.store.listing(target.url_of(folder_of(run))).files
    urls, in_place = {name: url for url, _, name in staged}, target.store.is_in_place
    sizes = {f.url: f.size for f in files.values() if in_place(f, urls.get(f.url, ""), 1)}
    # Only a local file has its size from the start.
    is_unsized = target.store.remote or (run.grows and not run.is_committing)
    return [n in sizes and (is_unsized or sizes[n] == size) for _, size, n in staged]


def discard(target: Target, run: RunRecord) -> None:
    """Remove a run. Of a broken commit, a checkpoint stays only if it is whole."""
    if run.stage == "placing" and still_open(target, run) != []:
        if run.kept:
            _take_back(target, run)
        else:
            _remove_checkpoint(target, [*reversed(run.receipt.files)], run.markers)
    elif run.stage == "clearing" and len(target.files(run.old)) < len(run.old):
        _remove_checkpoint(target, run.old, 0)
    if run.stage == "starting":
        _abort_unrecorded(target, run)
    elif target.s3:
        target.store.map(lambda upload: upload.abort(), uploads_of(target, run))
    target.delete([RUN])
    sweep(target)


def _remove_checkpoint(target: Target, paths: list[str], markers: int) -> None:
    target.delete(paths[:markers])
    target.delete([RECEIPT, CHECKSUMS, *paths[markers:]])


def _take_back(target: Target, run: RunRecord) -> None:
    """Make the receipt that of the earlier runs again, whose files this one has not touched."""
    receipt = TargetState.read(target.store, target.url).receipt
    if receipt and receipt.files != run.kept:
        earlier = replace(receipt, plan="", files=run.kept, content=run.follows, job=None)
        target.store.put(target.url_of(RECEIPT), msgspec.json.encode(earlier) + b"\n")


def _abort_unrecorded(target: Target, run: RunRecord, keep: Collection[str] = ()) -> None:
    if s3 := target.s3:
        from ray_reshard.storage.s3 import abort_unrecorded

        abort_unrecorded(s3, list(map(target.url_of, run.receipt.files)), target.url_of(RUN), keep)


def is_litter(name: str) -> bool:
    """Whether a name in the folder of the state has no use once there is no run."""
    return f"{FOLDER}/{name}" not in (RECEIPT, CHECKSUMS, CLAIM)


def sweep(target: Target) -> None:
    """Remove what dead runs have left in the folder of the state."""
    listing = target.store.listing(target.url_of(FOLDER))
    target.delete(f"{FOLDER}/{name}" for name in listing.files if is_litter(name))
    for name in listing.folders:
        target.store.delete_folder(target.url_of(f"{FOLDER}/{name}"))


def read_entries(target: Target, run: RunRecord) -> tuple[list[JournalEntry], list[str]]:
    """Return a run's entries, and the paths of its batches."""
    folder = folder_of(run)
    files = target.store.listing(target.url_of(folder)).files
    names = [name for name in files if name.startswith(_BATCH)]
    batches = target.store.map(_read_batch, [files[name] for name in names])
    entries = [entry for batch in (*batches, run.entries) for entry in batch]
    return entries, [f"{folder}/{name}" for name in names]


def _read_batch(file: StoredFile) -> list[JournalEntry]:
    """Return a batch's entries, or none if it is damaged, so that its tasks run again."""
    try:
        return msgspec.json.decode(file.read(0, file.size), type=list[JournalEntry])
    except (msgspec.DecodeError, UnicodeError):
        return []


class Journal:
    """Writes from a thread of its own, so that no task waits for it."""

    def __init__(self, target: Target, run: RunRecord, claim: Claim, *, is_recorded: bool) -> None:
        self._target, self._run, self._claim = target, run, claim
        self._uploads = uploads_of(target, run)
        self._is_recorded = is_recorded
        self._waiting: deque[JournalEntry] = deque()
        self._failure: ReshardError | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="journal", daemon=True)
        self.batches: list[str] = []
        self._thread.start()

    def add(self, entry: JournalEntry) -> None:
        self._waiting.append(entry)
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        self._ended.set()
        self._thread.join()

    def finish(self) -> list[JournalEntry]:
        """Make everything durable, and return the entries that are in no batch."""
        self.stop()
        if self._failure:
            raise self._failure
        self._sync(self._waiting)
        return list(self._waiting)

    def flush(self) -> None:
        """Write the waiting entries as a batch.

        After a failed sync nothing more is written: the next would succeed with data lost.
        """
        if self._failure or self._claim.lost:
            return
        if not self._is_recorded:
            record(self._target, self._run)
            self._is_recorded = True
        if entries := [self._waiting.popleft() for _ in range(len(self._waiting))]:
            self._sync(entries)
            path = f"{folder_of(self._run)}/{_BATCH}{os.urandom(8).hex()}"
            self._target.store.put(self._target.url_of(path), msgspec.json.encode(entries))
            self.batches.append(path)

    def _sync(self, entries: Iterable[JournalEntry]) -> None:
        try:
            for file in {file for entry in entries for file, _, _ in entry.parts}:
                self._uploads[file].sync()
        except ReshardError as error:
            self._failure = error
            raise

    def _keep(self) -> None:
        try:
            self.flush()
            while not self._ended.wait(BATCH_SECONDS):
                self.flush()
        except ReshardError as error:
            self._failure = error
