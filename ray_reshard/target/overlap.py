"""Keeping a conversion from harming its source: by writing over it, or by publishing it.

The source is never changed, whatever the spelling of the target and whatever links it holds.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import TargetError
from ray_reshard.core.sources import MemorySource
from ray_reshard.discovery.file_kinds import DESCRIPTION
from ray_reshard.pipeline import Conversion
from ray_reshard.storage import node_disk
from ray_reshard.storage.node_disk import ask, path_of
from ray_reshard.storage.store import Privacy, Store, StoredFile, stored_files
from ray_reshard.storage.urls import first_inside, first_on_path

_METADATA = re.compile(rf"{DESCRIPTION}|metadata\.json|.*strateg.*")


def files_read(checkpoint: Checkpoint) -> list[str]:
    return [source.url for source in checkpoint.sources if isinstance(source, StoredFile)]


def refuse_overlap(source_urls: Iterable[str], target_url: str) -> None:
    if url := first_inside(target_url, source_urls):
        raise TargetError(
            f"The target {target_url} is or contains the source {url}, which is never "
            "changed. Choose another target."
        )


def refuse_inside_base(bases: Iterable[str], target_url: str) -> None:
    """New files in a base's folder could change how it reads, and break what builds on it."""
    for base in bases:
        if first_inside(base, [target_url]):
            raise TargetError(
                f"The target {target_url} is or lies in {base}, which is the base of a delta and "
                "is never changed. Choose a target beside it."
            )


def without_side_files_in(folder: str, conversion: Conversion) -> Conversion:
    """Leave out the side files that lie in the target, as they can if it is inside the source."""
    checkpoint, strays = conversion.arrangement.checkpoint, set()
    for name, content in checkpoint.side_files.items():
        numbers = content.pieces.source.tolist() if "/" in name else []
        if first_inside(folder, (checkpoint.sources[number].url for number in numbers)):
            strays.add(name)
            for number in numbers:
                checkpoint.sources[number] = MemorySource(name, b"")
    return replace(conversion, images=[i for i in conversion.images if i.name not in strays])


def source_among(urls: Iterable[str], checkpoint: Checkpoint) -> str | None:
    """Return the first URL that is a file of the source, or a link that it is read through."""
    files = files_read(checkpoint)
    return first_on_path(urls, [*files, *_metadata_beside(files)])


def _metadata_beside(files: list[str]) -> Iterator[str]:
    from_root = filter(os.path.isabs, files)
    for folder in {os.path.dirname(file) for file in from_root}:
        yield from (f"{folder}/{name}" for name in filter(_METADATA.fullmatch, os.listdir(folder)))


def privacy_of(checkpoint: Checkpoint, roots: Sequence[str]) -> Privacy:
    """Return who may not read all of a source: its files, and its folders from `roots` down."""
    urls: defaultdict[Store, set[str]] = defaultdict(set)
    inside = tuple(f"{root}/" for root in roots)
    for file in stored_files(checkpoint.sources):
        seen, url = urls[file.store], file.url
        seen.add(url)
        while url.startswith(inside) and (url := url.rpartition("/")[0]) not in seen:
            seen.add(url)
    return reduce(or_, (store.privacy([*some]) for store, some in urls.items()), Privacy())


def refuse_overlap_on_nodes(source_urls: Iterable[str], target_url: str) -> None:
    """Refuse a target that holds the source on some node.

    On any node, a link may make the two one place. So may the driver's own disk.
    """
    if (link := node_disk.current.get()) is None or "://" in path_of(target_url):
        return
    paths = (path_of(url) for url in source_urls)
    for path in {path for path in paths if os.path.isabs(path)}:
        ends = (ask(link, link.nodes, "real_path", at) for at in (path, path_of(target_url)))
        for node, source, target in zip(link.nodes, *ends, strict=True):
            if f"{source}/".startswith(f"{target.rstrip('/')}/"):
                raise TargetError(
                    f"On the node {node}, the target {target_url} is or contains the source "
                    f"{path}, which is never changed. Choose another target."
                )
