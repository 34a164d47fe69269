"""The claim on a target in S3: a lease, made and renewed with conditional writes."""

import logging
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

import msgspec

from ray_reshard.core.errors import StorageError
from ray_reshard.storage.holder import Holder, held_by
from ray_reshard.storage.s3_client import Client, RefusedError

log = logging.getLogger(__name__)

LEASE_SECONDS = 20.0
RENEW_SECONDS = 2.0
_WATCH_SECONDS = 0.25


class _Record(msgspec.Struct):
    holder: Holder
    token: str
    renewals: int
    """Makes every write differ, and with it the ETag."""
    seconds: float


@dataclass(frozen=True, slots=True)
class _Found:
    record: _Record | None
    tag: str
    age: float
    """By the store's clock, as those of two hosts may differ."""


class Lease:
    def __init__(self, client: Client, target: str, url: str) -> None:
        self._client, self._target, self._url = client, target, url
        self._record = _Record(Holder.this_process(), os.urandom(16).hex(), 0, LEASE_SECONDS)
        self._writing, self._ended = threading.Lock(), threading.Event()
        self.lost = False
        self._acquire()
        threading.Thread(target=self._keep, name="lease", daemon=True).start()

    def _acquire(self) -> None:
        """A holder on another host is watched until it renews the lease, or lets it run out."""
        expected, watched = None, None
        while not self._write(expected):
            while (found := self._read()) and (record := found.record):
                alive = record.holder.is_alive()
                if alive is False or found.age > record.seconds:
                    break
                if alive or watched not in (None, found.tag):
                    raise held_by(record.holder, self._target)
                watched = found.tag
                time.sleep(_WATCH_SECONDS)
            expected = found.tag if found else None

    def _write(self, expected: str | None) -> bool:
        """Write our record if the lease has that ETag, or with None if there is no lease."""
        self._record.renewals += 1
        body, began = msgspec.json.encode(self._record), time.monotonic()
        condition = {"IfMatch": expected} if expected else {"IfNoneMatch": "*"}
        try:
            self._tag = self._client.call("put_object", self._url, Body=body, **condition)["ETag"]
        except RefusedError as error:
            if error.status != 412 and error.code != "NoSuchKey":
                raise
            # A write whose answer was lost makes its own retry fail.
            found = self._read()
            if not (found and found.record and found.record.token == self._record.token):
                return False
            self._tag = found.tag
        self._renewed_at = began
        return True

    def _read(self) -> _Found | None:
        async def fetch() -> _Found:
            answer = await self._client.request("get_object", self._url)
            async with answer["Body"]:
                data = await answer["Body"].read()
            now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
            record = None
            with suppress(msgspec.DecodeError):
                record = msgspec.json.decode(data, type=_Record)
            return _Found(record, answer["ETag"], (now - answer["LastModified"]).total_seconds())

        try:
            return self._client.run(self._url, fetch)
        except RefusedError as error:
            if error.status == 404:
                return None
            raise

    def _keep(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            with suppress(StorageError):  # The lease holds until another run takes it.
                self.renew()

    def renew(self) -> bool:
        with self._writing:
            if not (self.lost or self._ended.is_set()):
                # MinIO lets If-Match pass where there is no object, as after a successor has ended.
                self.lost = self._read() is None or not self._write(self._tag)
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
                    self._client.call("delete_object", self._url)
