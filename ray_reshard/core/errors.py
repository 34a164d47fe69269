"""Errors whose message is written for the user, who never sees their traceback."""

import logging
from collections.abc import Collection
from itertools import islice

# Notes say what a run decided, so they reach any handler that a program has set up.
if not logging.getLogger("ray_reshard").level:
    logging.getLogger("ray_reshard").setLevel(logging.INFO)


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
    """A layout, family or transform does not fit the tensors."""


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
    """Quote the first few names for a message, and count the rest.

    If there are more, those that differ only in their numbers are folded into one.
    """
    if len(names) <= most:
        return ", ".join(map(repr, names))
    kinds = [(name, 1) for name in islice(names, most)]
    if all(isinstance(name, str) for name in names):
        from ray_reshard.core.folding import first_kinds

        kinds = [*first_kinds(map(str, names), most)]
    shown, rest = ", ".join(repr(kind) for kind, _ in kinds), len(names) - sum(n for _, n in kinds)
    return f"{shown} and {rest:,} more" if rest else shown
