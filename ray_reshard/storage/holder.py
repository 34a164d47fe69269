"""Who holds a target, and the contract of a claim."""

import os
import time
from pathlib import Path
from typing import Protocol

import msgspec

from ray_reshard.core.errors import TargetError


class ClaimedError(TargetError):
    """Another run holds the target."""


class Claim(Protocol):
    @property
    def lost(self) -> bool:
        """Whether it is known, with no request, that another run has taken over."""

    def renew(self) -> bool:
        """Ask the storage, and return whether the claim is still ours."""

    def release(self) -> None: ...


class Holder(msgspec.Struct, frozen=True):
    host: str
    pid: int
    since: str
    machine: str
    """Processes with the same value see each other's numbers. Empty where that is not known."""
    started: str
    """Tells the process from a later one with its number."""

    @staticmethod
    def this_process() -> "Holder":
        since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
        return Holder(os.uname().nodename, os.getpid(), since, _machine(), _started(os.getpid()))

    def is_alive(self) -> bool | None:
        """Return None for a process that cannot be seen from here."""
        if not self.machine or self.machine != _machine():
            return None
        return _started(self.pid) == self.started


def held_by(holder: Holder | None, url: str) -> ClaimedError:
    who = "" if holder is None else f": process {holder.pid} on {holder.host}, since {holder.since}"
    return ClaimedError(
        f"Another run holds {url}{who}. Wait until it ends, or choose another target."
    )


def _machine() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return ""


def _started(pid: int) -> str:
    """Return the tick at which a process began, or nothing if it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return ""
    return "" if state == b"Z" else fields[18].decode()
