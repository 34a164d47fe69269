"""The claim on a target in a bucket: a lease, made and renewed with conditional writes."""

import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from ray_reshard.core.errors import StorageError
from ray_reshard.storage.claims import Holder, held_by
from ray_reshard.storage.objects import ObjectStore

LEASE_SECONDS = 20.0
RENEW_SECONDS = 2.0
_WATCH_SECONDS = 0.25

# The tokens of leases that this process has given up, though their store may not have heard.
_released: set[str] = set()


class _LeaseRecord(msgspec.Struct):
    holder: Holder
    token: str
    renewals: int
    """Makes every write differ, and with it the ETag."""
    seconds: float


@dataclass(frozen=True, slots=True)
class _StoredLease:
    record: _LeaseRecord | None
    tag: str
    age: float


class Lease:
    """The claim on a target in a bucket.

    Every write follows a read, as some stores let a condition pass that they should not.
    """

    def __init__(self, store: ObjectStore, target: str, url: str) -> None:
        self._store, self._target, self._url = store, target, url
        self._record = _LeaseRecord(Holder.this_process(), os.urandom(16).hex(), 0, LEASE_SECONDS)
        self._writing, self._ended = threading.Lock(), threading.Event()
        self.lost = False
        while not self._write(self._wait_until_free()):
            pass
        threading.Thread(target=self._keep, name="lease", daemon=True).start()

    def _wait_until_free(self) -> str | None:
        """Return the tag of a lease that is over, or None if there is none, or refuse.

        A holder on another host is watched until it renews the lease, or lets it run out.
        """
        watched = None
        while (found := self._read()) and (record := found.record):
            alive = record.holder.is_alive()
            if alive is False or record.token in _released or found.age > record.seconds:
                break
            if alive or watched not in (None, found.tag):
                raise held_by(record.holder, self._target)
            watched = found.tag
            time.sleep(_WATCH_SECONDS)
        return found.tag if found else None

    def _write(self, expected: str | None) -> bool:
        """Write our record if the lease has that tag, or with None if there is no lease."""
        self._record.renewals += 1
        began = time.monotonic()
        written = self._store.put_if(self._url, msgspec.json.encode(self._record), expected)
        # A write whose answer was lost makes its own retry fail.
        if written is None and self._own_tag() is None:
            return False
        self._renewed_at = began
        return True

    def _read(self) -> _StoredLease | None:
        if (found := self._store.peek(self._url)) is None:
            return None
        record = None
        with suppress(msgspec.DecodeError):
            record = msgspec.json.decode(found.data, type=_LeaseRecord)
        return _StoredLease(record, found.tag, found.age)

    def _own_tag(self) -> str | None:
        found = self._read()
        is_ours = found and found.record and found.record.token == self._record.token
        return found.tag if found and is_ours else None

    def _keep(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            with suppress(StorageError):  # The lease holds until another run takes it.
                self.renew()

    def renew(self) -> bool:
        with self._writing:
            if not (self.lost or self._ended.is_set()):
                self.lost = (tag := self._own_tag()) is None or not self._write(tag)
            return not self.lost

    def release(self) -> None:
        with suppress(StorageError):  # Then it runs out.
            try:
                if time.monotonic() - self._renewed_at > LEASE_SECONDS / 2:
                    self.renew()
            finally:
                self._ended.set()
            with self._writing:
                if not self.lost:
                    self._store.delete(self._url)
        _released.add(self._record.token)
