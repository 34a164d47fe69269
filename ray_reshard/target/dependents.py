"""Keeping --overwrite from removing the base of a delta that lies nearby.

A base knows nothing of the deltas that build on it, so they are looked for around the target.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from ray_reshard.containers.index import DeltaIndexError, weight_map
from ray_reshard.core.errors import DamagedCheckpointError, ReshardError, StorageError, TargetError
from ray_reshard.discovery.file_kinds import is_weights, series_of
from ray_reshard.frameworks.delta import HEAD, INDEX, SLIME_INDEX, SLIME_VERSION
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.state import Receipt
from ray_reshard.storage.store import Store, StoredFile
from ray_reshard.storage.urls import first_inside

_DEPTH = 5


def refuse_to_strand(
    folder: Folder, removed: Collection[str], elsewhere: Mapping[str, Store]
) -> None:
    """Refuse to remove files that a delta needs. `elsewhere` are more folders that may be one."""
    urls = [f"{folder.url}/{path}" for path in removed]
    candidates = {**dict.fromkeys(_nearby(folder), folder.store), **elsewhere}
    candidates.pop(folder.url, None)
    bases = folder.store.map(lambda pair: _base_of(*pair), candidates.items())
    for url, base in [*zip(candidates, bases, strict=True), *_next_of_slime(folder)]:
        if base and first_inside(base, urls) and not _is_apart(base, folder):
            raise TargetError(
                f"The delta {url} builds on {base}, which --overwrite would replace. Choose "
                "another target. To replace this one, first convert that delta and those that "
                "build on it to whole checkpoints, and then remove them."
            )


def _is_apart(base: str, folder: Folder) -> bool:
    """Whether a base lies above the target, and has weights of its own."""
    if first_inside(folder.url, [base]):
        return False
    return any(map(is_weights, Folder.open(folder.store, base).files))


def _base_of(url: str, store: Store) -> str | None:
    with suppress(ReshardError):  # What cannot be read needs no base.
        if file := store.stat(f"{url}/{HEAD}"):
            from ray_reshard.frameworks.delta.index import base_url_of, read_head

            base = read_head(file).base
            return base_url_of(url, base.path) if base else None
    return None


def _nearby(folder: Folder) -> Iterator[str]:
    """Yield the folders inside the target, beside it, and in its place among other steps."""
    inside = (path for path in folder.walk(_DEPTH) if path.endswith(f"/{HEAD}"))
    yield from (f"{folder.url}/{path}".removesuffix(f"/{HEAD}") for path in inside)
    for url in {
        folder.url,
        os.path.realpath(folder.url) if os.path.isabs(folder.url) else folder.url,
    }:
        above, _ = folder.above(url)
        yield from (f"{above.url}/{name}" for name in above.folders)
        # Deltas often have a folder of their own, beside the base or beside the folder of bases.
        for outer in (above, folder.above(above.url)[0]):
            for name in (name for name in outer.folders if "delta" in name.lower()):
                yield f"{outer.url}/{name}"
                with suppress(StorageError):
                    yield from (f"{outer.url}/{name}/{n}" for n in outer.look_into(name).folders)
        # Steps may lie as step_10/actor and step_20/actor do.
        for step in (url.rsplit("/", level)[0] for level in (1, 2)):
            if re.search(r"\d[^/]*$", step):
                run, name = folder.above(step)
                others = (other for other in run.folders if series_of(other) == series_of(name))
                yield from (f"{run.url}/{other}{url.removeprefix(step)}" for other in others)


def _next_of_slime(folder: Folder) -> Iterator[tuple[str, str]]:
    """Yield the version after the target, if that is one of slime's deltas."""
    above, _, name = folder.url.rpartition("/")
    if re.fullmatch(SLIME_VERSION, name):
        url = f"{above}/weight_v{int(name.removeprefix('weight_v')) + 1:06}"
        if _lists_changes(folder.store.stat(f"{url}/{SLIME_INDEX}")):
            yield url, folder.url


def holds_delta(folder: Folder, receipt: Receipt | None) -> bool:
    """Whether a folder is a delta that can be rebuilt: one of ours, or of slime's."""
    if receipt is not None:
        return HEAD in receipt.files and INDEX in receipt.files
    return folder.files.keys() >= {HEAD, INDEX} or _lists_changes(folder.files.get(SLIME_INDEX))


def _lists_changes(index: StoredFile | None) -> bool:
    try:
        with suppress(DamagedCheckpointError):
            _ = index and weight_map(index)
    except DeltaIndexError:
        return True
    return False
