"""A checkpoint's folder, as readers see it. No name leads out of it."""

import re
from dataclasses import dataclass

from ray_reshard.core import limits
from ray_reshard.core.errors import DamagedCheckpointError, IncompleteCheckpointError
from ray_reshard.storage.store import Store, StoredFile


def is_inside(name: str) -> bool:
    """Whether a relative name stays below its folder. Symbolic links are the owner's business."""
    return not {"", ".", ".."} & set(re.split(r"[/\\]", name)) and "\0" not in name


@dataclass(frozen=True, slots=True)
class Folder:
    """The direct contents of a folder, from one listing."""

    store: Store
    url: str
    files: dict[str, StoredFile]
    folders: list[str]

    @staticmethod
    def open(store: Store, url: str) -> "Folder":
        listing = store.listing(url)
        limits.require_at_most(len(listing.files), limits.MAX_FILES, "files", url)
        return Folder(store, url, listing.files, listing.folders)

    def subfolder(self, name: str, named_by: str | None = None) -> "Folder":
        """List a folder inside this one. One that is not there is empty."""
        return Folder.open(self.store, self._url_of(name, named_by or self.url))

    def file(self, name: str, named_by: str) -> StoredFile:
        """Return a file that the checkpoint needs, as `named_by` (a URL or a phrase) says."""
        url = self._url_of(name, named_by)
        file = self.store.stat(url) if "/" in name else self.files.get(name)
        if file is None:
            raise IncompleteCheckpointError(
                f"{url} is missing, though {named_by} calls for it. The save or copy is "
                "incomplete: fetch that file, or use an earlier checkpoint."
            )
        return file

    def matching(self, pattern: str) -> list[tuple[re.Match[str], StoredFile]]:
        """Return the files whose whole name matches a regular expression."""
        regex = re.compile(pattern)
        return [(m, file) for name, file in self.files.items() if (m := regex.fullmatch(name))]

    def _url_of(self, name: str, named_by: str) -> str:
        if not is_inside(name):
            raise DamagedCheckpointError(
                f"{named_by} names the file {name!r}, which is not inside {self.url}. "
                "Do not trust this checkpoint; get it again from its owner."
            )
        return f"{self.url}/{name}"
