"""Errors whose message is written for the user, who never sees their traceback."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice


class ReshardError(Exception):
    """The run cannot go on. The message gives the cause and what to do."""


class UsageError(ReshardError):
    """The options contradict each other or have no meaning."""


class DamagedCheckpointError(ReshardError):
    """A source file is missing or contradicts its own metadata. Trying again will not help."""


class IncompleteCheckpointError(DamagedCheckpointError):
    """Files are missing or short, as they are while a checkpoint is still being saved."""


class BaseError(DamagedCheckpointError):
    """The base of a delta is missing, or is not the one that the delta needs."""


class UnsupportedError(ReshardError):
    """The input may be sound, but it is past a limit or cannot be converted without a guess."""


class LayoutError(ReshardError):
    """A layout, preset or transform does not fit the tensors."""


class TargetError(ReshardError):
    """The target cannot be written without losing or mixing data."""


class SequenceError(TargetError):
    """What a run would add to a target does not follow from what is there."""


class StorageError(ReshardError):
    """A file system or object store refused a request or failed it."""


class TransientStorageError(StorageError):
    """A request failed in a way that may pass: throttling, a 5xx answer, a cut connection."""


class MispredictedError(ReshardError):
    """Bytes that a reader predicted without fetching them turned out otherwise."""


def some_names(names: Collection[object], most: int = 5) -> str:
    """Quote the first few names for a message, and count the rest."""
    shown = ", ".join(repr(name) for name in islice(names, most))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


@contextmanager
def silenced() -> Iterator[None]:
    """Hold back the warnings of a trial, which would seem to be about the real run."""
    logger = logging.getLogger("ray_reshard")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
