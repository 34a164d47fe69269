"""From durable parts to a checkpoint. A commit that is broken off can be taken up at any point."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace

from ray_reshard.core.errors import StorageError
from ray_reshard.runtime import staging
from ray_reshard.runtime.claim import confirm, taken_over
from ray_reshard.runtime.target import Target
from ray_reshard.storage.holder import Claim
from ray_reshard.storage.state import CHECKSUMS, RECEIPT, RUN, Entry, Run, unfinished_run


@dataclass(frozen=True, slots=True)
class OldFiles:
    """The checkpoint that is replaced. Without its markers, the rest does not load."""

    markers: Sequence[str] = ()
    others: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.markers or self.others)


def clear(target: Target, run: Run, old: OldFiles, claim: Claim) -> Run:
    """Remove the old checkpoint. From then on, every file under a new name is new."""
    confirm(claim, target)
    # On storage without locks, only the record shows that a second run has taken over.
    if (recorded := unfinished_run(target.store, target.url)) is None or recorded.id != run.id:
        raise taken_over(target)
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


def place(
    target: Target, run: Run, numbers: Sequence[int], entries: Sequence[Entry], checksums: bytes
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

    first_marker = len(paths) - run.markers
    steps: list[Callable[[], None]] = [
        partial(store.put, target.url_of(CHECKSUMS), checksums),
        partial(store.put, target.url_of(RECEIPT), msgspec.json.encode(run.receipt) + b"\n"),
        *(partial(complete, number) for number in numbers if number < first_marker),
    ]
    store.together(*steps)
    store.settle(map(target.url_of, paths[:first_marker]), target.url)
    for number in numbers:
        if number >= first_marker:
            complete(number)
    store.settle(map(target.url_of, paths[first_marker:]), target.url)


def close(target: Target, run: Run, batches: Sequence[str]) -> None:
    target.delete([RUN, *batches])
    if not target.s3:
        target.store.delete_folder(target.url_of(staging.folder_of(run)))
