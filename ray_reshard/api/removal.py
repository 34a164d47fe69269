"""What a conversion removes from its target, and saying so."""

import logging
import os
from collections.abc import Collection
from typing import NamedTuple

from ray_reshard.api.overlap import source_among
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import TargetError, some_names
from ray_reshard.frameworks.framework import Writer
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.state import Receipt

log = logging.getLogger(__name__)

_MOST_NAMED = 20


class Replacement(NamedTuple):
    removed: list[str]
    kept: list[str]
    """What stays though it looks like part of a model: weights, a config or a tokenizer."""


class Newcomer(NamedTuple):
    """The checkpoint that a target is to hold: what it is read from, its format and its paths."""

    source: Checkpoint
    writer: Writer
    paths: Collection[str]

    def replaces(self, folder: Folder, receipt: Receipt | None) -> Replacement:
        """Find out now what would lose data, stop the commit, or lead it out of the target."""
        from ray_reshard.frameworks.old_files import replacement

        found = Replacement(*replacement(folder, receipt, self.paths, self.writer, self.source))
        urls = [f"{folder.url}/{path}" for path in found.removed]
        if urls and (url := source_among(urls, self.source)):
            raise TargetError(
                f"The source is read through {url}, which --overwrite would remove. "
                "Choose another target."
            )
        if os.path.isabs(folder.url):
            _require_room_for_names(folder.url, {*self.paths, *found.removed})
        return found


def announce(url: str, found: Replacement) -> None:
    if found.removed:
        names = some_names(found.removed, _MOST_NAMED)
        log.warning("--overwrite removes from %s, once the new files are whole: %s.", url, names)
    if found.kept:
        names = some_names(found.kept, _MOST_NAMED)
        log.warning("%s keeps %s, which the new checkpoint does not come with.", url, names)


def _require_room_for_names(url: str, paths: Collection[str]) -> None:
    checked = {url}
    for path in sorted(paths):
        parent = f"{url}/{path}"
        in_the_way = os.path.isdir(parent)
        while not in_the_way and (parent := os.path.dirname(parent)) not in checked:
            checked.add(parent)
            in_the_way = os.path.lexists(parent) and not os.path.isdir(parent)
            if os.path.islink(parent):
                raise TargetError(
                    f"{parent} is a link, and no file is written or removed where it leads out of "
                    "the target or into another of its folders. Remove the link."
                )
        if in_the_way:
            raise TargetError(f"A folder or file is in the way of {url}/{path}. Move it away.")
