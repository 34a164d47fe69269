"""The checkpoints that a source with `{step}` in its name stands for."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

import xxhash

from ray_reshard.discovery.file_kinds import DESCRIPTION, is_weights
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.urls import StorageOptions, locate
from ray_reshard.target.folder import Target, without_comparing_nodes
from ray_reshard.target.old_files import is_loaded

STEP = "{step}"
_DEPTH = 5


@dataclass(frozen=True, slots=True)
class SavedStep:
    """One checkpoint of a training run.

    `digits` are as the source spells them, and empty for a source that is no pattern.
    """

    digits: str = ""
    before: tuple["SavedStep", ...] = ()
    """The earlier steps that are averaged with it."""

    @property
    def number(self) -> int | None:
        return int(self.digits) if self.digits else None

    def fill(self, template: str) -> str:
        return template.replace(STEP, self.digits) if self.digits else template


def find_steps(patterns: Iterable[str], storage: StorageOptions | None) -> list[SavedStep]:
    """Return the steps that any of the patterns has, in rising order."""
    found = {digits for pattern in patterns for digits in _digits_of(pattern, storage)}
    return [SavedStep(digits) for digits in sorted(found, key=lambda digits: (int(digits), digits))]


def _digits_of(pattern: str, storage: StorageOptions | None) -> set[str]:
    """Return what `{step}` can stand for, from one listing of the folder above the first."""
    before, _, after = pattern.partition(STEP)
    folder, _, prefix = before.rpartition("/")
    rest = r"\1".join(f"(?:{re.escape(text)})" for text in after.partition("/")[0].split(STEP))
    name = re.compile(f"{re.escape(prefix)}([0-9]+){rest}")
    store, url = locate(folder or "/", storage)
    listing = store.listing(url)
    return {m[1] for entry in (*listing.folders, *listing.files) if (m := name.fullmatch(entry))}


def listing_of(location: str, storage: StorageOptions | None, targets: Iterable[str]) -> bytes:
    """Return a hash for each file that a loader may read there, without opening any."""
    store, url = locate(location, storage)
    store = without_comparing_nodes(Target(store, url)).store
    folder, named = Folder.open(store, url), None
    if not folder.names and (named := store.stat(url)):
        folder, _ = folder.above(url)
    files = folder.files if named else folder.walk(_DEPTH)
    if named and not re.fullmatch(DESCRIPTION, named.name):  # The other weights are other steps.
        files = {name: file for name, file in files.items() if not is_weights(name)}
    ours = tuple(f"{target}/" for target in targets)
    files = {p: f for p, f in files.items() if not f.url.startswith(ours)}
    files = {p: f for p, f in files.items() if is_loaded(f.name) or p.endswith(".py")}
    if named:
        files[named.name] = named
    facts = (json.dumps([p, f.size, f.version, store.stamp(f)]) for p, f in files.items())
    return b"".join(xxhash.xxh3_64_digest(fact.encode()) for fact in facts)
