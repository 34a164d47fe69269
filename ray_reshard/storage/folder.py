"""A checkpoint's folder, as readers see it. No name leads out of it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from ray_reshard.core import limits
from ray_reshard.core.errors import DamagedCheckpointError, IncompleteCheckpointError, StorageError
from ray_reshard.storage.store import Store, StoredFile

# What file systems and file managers put in any folder.
_LITTER = re.compile(
    r"\.DS_Store|\._.*|lost\+found|Thumbs\.db|[Dd]esktop\.ini|\.directory|\.(git)?keep|\.nfs\w+"
    r"|\.Trash.*|\.Spotlight-V100|\.fseventsd|\.snapshots?|\.zfs|\.ipynb_checkpoints|__MACOSX"
)


def is_inside(name: str) -> bool:
    """Whether a relative name stays below its folder. Symbolic links are the owner's business."""
    return not {"", ".", ".."} & set(re.split(r"[/\\]", name)) and "\0" not in name


@dataclass(frozen=True, slots=True)
class Folder:
    """The direct contents of a folder, from one listing, but for litter such as .DS_Store."""

    store: Store
    url: str
    files: dict[str, StoredFile]
    folders: list[str]

    @staticmethod
    def open(store: Store, url: str) -> "Folder":
        listing = store.listing(url)
        limits.require_at_most(len(listing.files), limits.MAX_FILES, "files", url)
        files = {name: file for name, file in listing.files.items() if not _LITTER.fullmatch(name)}
        return Folder(store, url, files, [n for n in listing.folders if not _LITTER.fullmatch(n)])

    @property
    def names(self) -> list[str]:
        """The names of the files and subfolders. Those of subfolders end in `/`."""
        return [*self.files, *(f"{name}/" for name in self.folders)]

    def subfolder(self, name: str, named_by: str | None = None) -> "Folder":
        """List a folder inside this one. One that is not there is empty."""
        return Folder.open(self.store, self._url_of(name, named_by or self.url))

    def look_into(self, name: str) -> "Folder":
        """List one of `folders` that nothing calls for. One that we may not list is empty."""
        url = f"{self.url}/{name}"
        try:
            return Folder.open(self.store, url)
        except StorageError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
        return Folder(self.store, url, {}, [])

    def above(self, url: str) -> tuple["Folder", str]:
        """Return the folder around a URL, and the URL's name in it. Keys may not reach so far."""
        parent, _, name = url.rpartition("/")
        if parent and not parent.endswith("/"):
            with suppress(StorageError):
                return Folder.open(self.store, parent), name
        return Folder(self.store, parent, {}, []), name

    def without(self, names: Iterable[str]) -> "Folder":
        gone = set(names)
        files = {name: file for name, file in self.files.items() if name not in gone}
        return replace(self, files=files, folders=[n for n in self.folders if n not in gone])

    def walk(self, depth: int) -> dict[str, StoredFile]:
        """Return the files by path, down to so many folders. Hidden folders are not entered."""
        files, level = dict(self.files), [self]
        for _ in range(depth):
            inner = [(f, name) for f in level for name in f.folders if not name.startswith(".")]
            level = self.store.map(lambda pair: pair[0].look_into(pair[1]), inner)
            found = (file for folder in level for file in folder.files.values())
            files |= {file.url.removeprefix(f"{self.url}/"): file for file in found}
        return files

    def dangling(self) -> list[str]:
        """Return the names of links that lead nowhere, which no listing shows."""
        return [name for name in self.store.dangling(self.url) if name not in self.files]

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
