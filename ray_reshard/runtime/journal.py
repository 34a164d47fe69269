"""The finished tasks of a run, written down in batches once their bytes are durable."""

import os
import threading
from collections import deque
from collections.abc import Iterable

import msgspec

from ray_reshard.core.errors import ReshardError
from ray_reshard.runtime import staging
from ray_reshard.runtime.target import Target
from ray_reshard.storage.holder import Claim
from ray_reshard.storage.state import Entry, Run
from ray_reshard.storage.store import StoredFile

BATCH_SECONDS = 1.5
_BATCH = "batch-"


def read_entries(target: Target, run: Run) -> tuple[list[Entry], list[str]]:
    """Return a run's entries, and the paths of its batches."""
    folder = staging.folder_of(run)
    files = target.store.listing(target.url_of(folder)).files
    names = [name for name in files if name.startswith(_BATCH)]
    batches = target.store.map(_read_batch, [files[name] for name in names])
    entries = [entry for batch in (*batches, run.entries) for entry in batch]
    return entries, [f"{folder}/{name}" for name in names]


def _read_batch(file: StoredFile) -> list[Entry]:
    """The tasks of a damaged batch are done again."""
    try:
        return msgspec.json.decode(file.read(0, file.size), type=list[Entry])
    except (msgspec.DecodeError, UnicodeError):
        return []


class Journal:
    """Writes from a thread of its own, so that no task waits for it."""

    def __init__(self, target: Target, run: Run, claim: Claim, *, is_recorded: bool) -> None:
        self._target, self._run, self._claim = target, run, claim
        self._uploads = staging.uploads_of(target, run)
        self._is_recorded = is_recorded
        self._waiting: deque[Entry] = deque()
        self._failure: ReshardError | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="journal", daemon=True)
        self.batches: list[str] = []
        self._thread.start()

    def add(self, entry: Entry) -> None:
        self._waiting.append(entry)
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        self._ended.set()
        self._thread.join()

    def finish(self) -> list[Entry]:
        """Make everything durable, and return the entries that are in no batch."""
        self.stop()
        if self._failure:
            raise self._failure
        self._sync(self._waiting)
        return list(self._waiting)

    def flush(self) -> None:
        """After a failed sync nothing more is written: the next would succeed with data lost."""
        if self._failure or self._claim.lost:
            return
        if not self._is_recorded:
            staging.record(self._target, self._run)
            self._is_recorded = True
        if entries := [self._waiting.popleft() for _ in range(len(self._waiting))]:
            self._sync(entries)
            path = f"{staging.folder_of(self._run)}/{_BATCH}{os.urandom(8).hex()}"
            self._target.store.put(self._target.url_of(path), msgspec.json.encode(entries))
            self.batches.append(path)

    def _sync(self, entries: Iterable[Entry]) -> None:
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
