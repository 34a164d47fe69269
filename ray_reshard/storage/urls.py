"""From what a user typed to a store and a URL in it, and whether two URLs lead to one place."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ray_reshard.core.errors import ReshardError, UsageError
from ray_reshard.storage.local import LocalStore
from ray_reshard.storage.store import Store, StoredFile

PathOrUrl = str | os.PathLike[str]
StorageOptions = Mapping[str, Any]

HUB_IS_NO_TARGET = "hf:// is a source only. Convert to a folder, then 'hf upload' it."
_LOST_SLASH = re.compile(r"(?i)(s3a?|gc?s|az|abfss?|hf|nodes):/(?!/)")

_SAME_STORE = {"gcs": "gs", "abfs": "az", "abfss": "az", "s3a": "s3"}
_MOST_LINKS = 40

_DirectoryEntry = tuple[int, int, str]
"""A name in a local folder: that folder's device and inode, and the name."""


def locate(location: PathOrUrl, options: StorageOptions | None = None) -> tuple[Store, str]:
    """Return the store and the URL that a user means. `options` go to the fsspec file system."""
    url = os.fspath(location)
    if not url:
        raise UsageError("A path is empty. Name a file, a folder or a URL.")
    if lost := _LOST_SLASH.match(url):
        raise UsageError(
            f"{url} looks like a URL that has lost a slash, as in Python's Path. Write "
            f"{lost[1]}://, or put ./ before a local folder of this name."
        )
    protocol, is_url, rest = re.sub(r"(?i)^file:/(?!/)", "file:///", url).partition("://")
    protocol = protocol.lower()
    store: Store
    if not is_url:
        store, url = LocalStore(), _as_the_system_resolves(url)
    elif protocol in ("file", "local"):
        path = unquote(re.sub(r"(?i)^localhost(?=/)", "", rest), errors="surrogateescape")
        store, url = LocalStore(), _as_the_system_resolves(path)
    elif protocol == "nodes":
        from ray_reshard.storage.nodes import NodesStore

        store, url = NodesStore.of_this_command(url), f"nodes://{node_path(url)}"
    elif {"", ".", ".."} & set(re.split(r"[/\\]", rest.rstrip("/"))) and rest.strip("/"):
        raise UsageError(
            f"{url} has an empty, '.' or '..' segment, which stores resolve in different ways. "
            "Write the URL without it."
        )
    elif protocol in ("s3", "s3a"):
        from ray_reshard.storage.s3 import S3Store

        store, url = S3Store(options or {}), f"s3://{rest}"
    elif protocol in ("gs", "gcs"):
        from ray_reshard.storage.gcs import GcsStore

        store, url = GcsStore(options or {}), f"{protocol}://{rest}"
    elif protocol in ("az", "abfs", "abfss"):
        from ray_reshard.storage.azure import AzureStore

        store, url = AzureStore(options or {}), f"{protocol}://{rest}"
    elif protocol == "hf":
        from ray_reshard.storage.hub import HubStore

        store, url = HubStore(protocol, options or {}), f"hf://{rest}"
    else:
        from ray_reshard.storage.generic import GenericStore

        store, url = GenericStore(protocol, options or {}), f"{protocol}://{rest}"
    return store, store.resolve(url)


def locate_target(location: PathOrUrl, options: StorageOptions | None = None) -> tuple[Store, str]:
    """Return the store and the URL of a target.

    The Hub is refused unasked: it would say only that a new repository is not there.
    """
    if os.fspath(location).lower().startswith("hf://"):
        raise UsageError(HUB_IS_NO_TARGET)
    return locate(location, options)


def node_path(url: str) -> str:
    path = url.partition("://")[2].rstrip("/")
    if not path.startswith("/") or {"", ".", ".."} & set(path[1:].split("/")) or "\0" in path:
        raise UsageError(
            f"{url} must give a folder's whole path with no host, and no empty, '.' or '..' "
            "segment, as in nodes:///scratch/step_900."
        )
    return path


def _as_the_system_resolves(path: str) -> str:
    """Return a path as an absolute one.

    `link/..` is the folder above the link's end. Other links keep the user's spelling.
    """
    if not path or "\0" in path:
        raise UsageError(f"{path!r} is no path. Name a file, a folder or a URL.")
    resolved = "/"
    for name in Path(os.path.expanduser(path)).absolute().parts[1:]:
        if name == ".." and os.path.islink(resolved):
            resolved = os.path.realpath(resolved)
        resolved = os.path.normpath(os.path.join(resolved, name))
    return resolved


def find_file(
    location: PathOrUrl,
    option: str,
    options: StorageOptions | None = None,
    folder_suffixes: tuple[str, ...] = (),
) -> StoredFile:
    """Return the file that an option names, or a folder's first with one of the suffixes."""
    store, url = locate(location, options)
    file = store.stat(url)
    if file is None and folder_suffixes:
        files = store.listing(url).files
        file = next((files[name] for name in sorted(files) if name.endswith(folder_suffixes)), None)
    if file is None:
        raise ReshardError(f"{option} names {url}, which is not a file. Check the path.")
    return file


def first_inside(folder: str, urls: Iterable[str]) -> str | None:
    """Return the first of the URLs that is that folder or lies in it."""
    if not os.path.isabs(folder):
        prefix = f"{_canonical(folder)}/"
        return next((url for url in urls if f"{_canonical(url)}/".startswith(prefix)), None)
    real, node = os.path.realpath(folder), _node(folder)
    outside = {"/"} - {real}
    for url in filter(os.path.isabs, urls):
        path = os.path.realpath(url)
        # Inodes see through bind mounts, and through file systems that ignore case.
        while path not in outside:
            if path == real or (node and _node(path) == node):
                return url
            outside.add(path)
            path = os.path.dirname(path)
    return None


def first_on_path(candidates: Iterable[str], urls: Iterable[str]) -> str | None:
    """Return the first candidate that is one of the files, or a link that leads to one."""
    urls = list(urls)
    objects = {_canonical(url) for url in urls if not os.path.isabs(url)}
    seen: set[str] = set()
    entries = {_entry(path) for url in urls if os.path.isabs(url) for path in _passed(url, seen)}
    entries.discard(None)
    for url in candidates:
        if _entry(url) in entries if os.path.isabs(url) else _canonical(url) in objects:
            return url
    return None


def _canonical(url: str) -> str:
    protocol, _, rest = url.partition("://")
    protocol = _SAME_STORE.get(protocol, protocol)
    rest = rest.replace("\\", "/")  # Some stores take one for the other.
    if protocol == "az":  # It drops trailing dots, and has a long form with the account.
        rest = re.sub(r"\.+(?=/|$)", "", re.sub(r"^([^/@]*)@[^/]*", r"\1", rest))
    return f"{protocol}://{rest}"


def _node(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return (status.st_dev, status.st_ino) if status.st_ino else None
    return None


def _entry(path: str) -> _DirectoryEntry | None:
    folder, name = os.path.split(path)
    node = _node(folder)
    return node and (*node, name)


def _passed(path: str, seen: set[str], links: int = 0) -> Iterator[str]:
    """Yield each name that the system looks up on its way to a path."""
    while path not in seen and path.strip("/"):
        seen.add(path)
        yield path
        folder = os.path.dirname(path)
        if links < _MOST_LINKS and os.path.islink(path):
            end = os.path.join(os.path.realpath(folder), os.readlink(path))
            yield from _passed(end.rstrip("/"), seen, links + 1)
        path = folder
