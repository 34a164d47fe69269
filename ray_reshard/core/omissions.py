"""What a run leaves out of its target: a short line for the user, and every name for who asks."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from ray_reshard.core.errors import some_names
from ray_reshard.core.units import counted

log = logging.getLogger(__name__)

TRAINERS_STATE = "the trainer's other state"


@dataclass(frozen=True, slots=True)
class Omissions:
    names: dict[str, list[str]] = field(default_factory=dict)
    """By the reason."""
    routine: Counter[str] = field(default_factory=Counter)
    """How many items there are of each kind that is only counted."""


_current: ContextVar[Omissions | None] = ContextVar("omissions", default=None)


_ROUTINE_REASONS: set[str] = set()


def routine(reason: str) -> str:
    """Declare a reason for leaving out a trainer's state, of which `leave_out` gives no names."""
    _ROUTINE_REASONS.add(reason)
    return reason


def leave_out(
    names: Collection[str], reason: str, *, level: int = logging.INFO, most: int = 5
) -> None:
    """Say at once that these tensors, values or files are not in the target."""
    if reason in _ROUTINE_REASONS:
        leave_out_routinely(names, reason, kind=TRAINERS_STATE)
    elif names:
        log.log(level, "Left out %s: %s.", some_names(names, most), reason)
        if omissions := _current.get():
            omissions.names.setdefault(reason, []).extend(names)


def leave_out_routinely(names: Collection[str], reason: str, *, kind: str) -> None:
    """Count what nobody expects in the target, such as the optimizer of a published model."""
    if names and (omissions := _current.get()):
        omissions.names.setdefault(reason, []).extend(names)
        omissions.routine[kind] += len(names)


@contextmanager
def recorded() -> Iterator[Omissions]:
    """Gather what the block leaves out, and sum it up if the block succeeds."""
    token = _current.set(omissions := Omissions())
    try:
        yield omissions
    finally:
        _current.reset(token)
    if omissions.routine:
        kinds = [f"{kind} ({counted(count, 'item')})" for kind, count in omissions.routine.items()]
        listed = " and ".join(filter(None, [", ".join(kinds[:-1]), kinds[-1]]))
        log.info("Left out %s.", listed, extra={"hint": " --verbose gives the names."})
    if log.isEnabledFor(logging.DEBUG):
        for reason, names in omissions.names.items():
            log.debug("Left out, as %s:\n  %s", reason, "\n  ".join(names))


@contextmanager
def silenced() -> Iterator[None]:
    """Hold back the messages of a trial, which would seem to be about the real run."""
    logger = logging.getLogger("ray_reshard")
    level, token = logger.level, _current.set(None)
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
        _current.reset(token)
