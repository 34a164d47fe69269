"""One run at a time on a target."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ray_reshard.runtime.target import Target
from ray_reshard.storage.holder import Claim, ClaimedError
from ray_reshard.storage.local import LocalStore
from ray_reshard.storage.lock import FileLock
from ray_reshard.storage.patience import hurry_if_interrupted
from ray_reshard.storage.state import FOLDER

__all__ = ["CLAIM", "ClaimedError", "claiming", "confirm"]

log = logging.getLogger(__name__)

CLAIM = f"{FOLDER}/claim"


class _Unguarded:
    """For a store that has neither locks nor conditional writes."""

    lost = False

    def renew(self) -> bool:
        return True

    def release(self) -> None:
        pass


@contextmanager
def claiming(target: Target) -> Iterator[Claim]:
    claim = _acquire(target)
    try:
        yield claim
    except BaseException as error:
        hurry_if_interrupted(error)
        raise
    finally:
        claim.release()


def _acquire(target: Target) -> Claim:
    if isinstance(target.store, LocalStore):
        return FileLock(target.store, target.url, target.url_of(CLAIM))
    if on_nodes := getattr(target.store, "claim", None):
        claim: Claim = on_nodes(target.url, target.url_of(CLAIM))
        return claim
    from ray_reshard.storage.lease import Lease
    from ray_reshard.storage.objects import ObjectStore, RefusedError

    if isinstance(target.store, ObjectStore):
        try:
            return Lease(target.store, target.url, target.url_of(CLAIM))
        except RefusedError as error:
            if error.status != 501:
                raise
        log.warning("%s has no conditional writes. Start no second run on it.", target.url)
    return _Unguarded()


def confirm(claim: Claim, target: Target) -> None:
    if not claim.renew():
        raise taken_over(target)


def taken_over(target: Target) -> ClaimedError:
    return ClaimedError(
        f"This run has lost its claim on {target.url}, and stops without committing. "
        "Another run has taken over: let it finish, or run again."
    )
