"""What ray-reshard keeps beside a target: the record of a run, and the receipt of a finished one.

docs/stored-formats.md describes both. They are as untrusted as the checkpoint.
"""

import re
from dataclasses import dataclass
from typing import Literal, TypeVar

import msgspec

from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
)
from ray_reshard.storage.folder import is_inside
from ray_reshard.storage.store import Store, StoredFile

FOLDER = ".ray-reshard"
RUN = f"{FOLDER}/run.json"
RECEIPT = f"{FOLDER}/receipt.json"
CHECKSUMS = f"{FOLDER}/checksums.parquet"
VERSION = 1

_MOST_BYTES = 1 << 30


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class JobRecord(msgspec.Struct, frozen=True):
    """What a job made a target from."""

    source: str
    """A hash of the job's `source`. Only the steps of one source can be compared."""
    step: int | None
    listing: bytes
    """A hash of 8 bytes for each file of the step, from its name, size and version."""

    def is_later_than(self, other: "JobRecord") -> bool:
        if self.step is None or other.step is None:
            return False
        return self.source == other.source and self.step > other.step

    def has_seen(self, other: "JobRecord") -> bool:
        """Whether the other lists no new or changed file. Trainers remove those of old steps."""
        ours, theirs = ({*re.findall(b"(?s).{8}", each.listing)} for each in (self, other))
        return theirs <= ours


class Receipt(_Versioned, frozen=True, omit_defaults=True):
    """The record of a finished conversion."""

    format: str
    plan: str
    files: dict[str, int]
    """Sizes by path, in the order in which the files appear."""
    checked: list[str]
    """Of `finite` and `replicas`, the checks that were asked for and passed."""
    job_options: str = ""
    """A hash by which a job knows its own result without opening the source."""
    source_stamp: str = ""
    """A hash of the inodes and change times of a local source's files."""
    copies: dict[str, int] = {}
    """On how many nodes' own disks each file lies, if on more than one."""
    job: JobRecord | None = None
    content: str = ""
    """For a target that is encoded against a base, a hash of all that it says."""

    def is_of_job(self, options: str, job: JobRecord | None) -> bool:
        """Whether a job with these options made it, from files that are not known to differ."""
        if job is None or options != self.job_options:
            return False
        return self.job is None or self.job.has_seen(job)


class EncodedRecord(msgspec.Struct, frozen=True):
    """What a task has found out in encoding one object."""

    number: int
    rows: bytes
    """Little-endian 64-bit numbers for each block: the length of its record, and its notes."""
    staged: list[str]
    """The files of the run's folder that hold the records, if the object is none of the target."""


class JournalEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A finished task."""

    parts: list[tuple[int, int, str]]
    """The file's number, the part's, and the store's receipt for it."""
    checksums: bytes
    """Little-endian 64-bit triples: start address, stop address and xxh3."""
    finite: bool
    encoded: EncodedRecord | None = None


class RunRecord(_Versioned, frozen=True):
    """The record of an unfinished conversion.

    `clearing` removes the `old` files, and `placing` gives the new ones their names.
    """

    id: str
    source: str
    source_hash: str
    receipt: Receipt
    markers: int
    """So many of the last files appear one by one, after all others."""
    stage: Literal["starting", "writing", "clearing", "placing"] = "starting"
    uploads: list[str] = []
    old: list[str] = []
    entries: list[JournalEntry] = []
    """Those that no batch of the journal holds."""
    grows: bool = False
    """Whether the sizes of some files are known only once they are written."""
    kept: dict[str, int] = {}
    """The sizes of the files of earlier runs that this one adds to."""
    follows: str = ""
    """The `content` of the last of those runs."""

    @property
    def is_committing(self) -> bool:
        return self.stage in ("clearing", "placing")


V = TypeVar("V", bound=_Versioned)


@dataclass(frozen=True, slots=True)
class TargetState:
    """What the folder of the state holds.

    While there is a `run`, a `receipt` is that of the checkpoint which it will replace.
    """

    run: RunRecord | None
    receipt: Receipt | None
    names: list[str]
    """All that lies in the folder of the state, which is more than the receipt after a crash."""

    @staticmethod
    def read(store: Store, url: str) -> "TargetState":
        listing = store.listing(f"{url}/{FOLDER}")
        run = _decode(listing.files.get("run.json"), RunRecord)
        receipt = _decode(listing.files.get("receipt.json"), Receipt)
        _require_inside([*(receipt.files if receipt else ())], f"{url}/{RECEIPT}")
        if run:
            _require_inside([run.id, *run.receipt.files, *run.old, *run.kept], f"{url}/{RUN}")
        return TargetState(run, receipt, [*listing.files, *listing.folders])


def unfinished_run(store: Store, url: str) -> RunRecord | None:
    return _decode(store.stat(f"{url}/{RUN}"), RunRecord)


def unfinished(url: str, run: RunRecord) -> IncompleteCheckpointError:
    return IncompleteCheckpointError(
        f"{url} is unfinished: its conversion from {run.source} is still running, or was stopped. "
        "Run the same 'ray-reshard convert' command again to resume it, or remove it with "
        f"'ray-reshard clean {url}'."
    )


def _decode(file: StoredFile | None, kind: type[V]) -> V | None:
    if file is None or (data := file.store.get(file, _MOST_BYTES)) is None:
        return None
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        if version > VERSION:
            raise UnsupportedError(
                f"{file.url} has format version {version}, and this ray-reshard reads up to "
                f"version {VERSION}. Upgrade ray-reshard."
            )
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DamagedCheckpointError(
            f"{file.url} is damaged: {error}. Remove it, and convert again with --overwrite."
        ) from None


def _require_inside(names: list[str], url: str) -> None:
    for name in names:
        if not is_inside(name):
            raise DamagedCheckpointError(
                f"{url} names the file {name!r}, which is not inside the checkpoint. "
                "Do not trust this checkpoint; get it again from its owner."
            )
