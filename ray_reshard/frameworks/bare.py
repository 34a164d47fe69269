"""Files of ranks that carry no placement, described by --source-layout."""

import re
from collections import defaultdict
from dataclasses import replace

from ray_reshard.containers.merge import adopt
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.documents import MAX_YAML_BYTES, parse_yaml
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    LayoutError,
    UnsupportedError,
    some_names,
)
from ray_reshard.frameworks.registry import file_reader
from ray_reshard.sharding.rules import RuleLayout
from ray_reshard.sharding.spec import LayoutSpec
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile


def read_bare(folder: Folder, layout: RuleLayout) -> Checkpoint:
    files = _files_by_rank(folder, layout)
    parts = folder.store.map(_read, files)
    checkpoint = Checkpoint(parts[0].format, folder.url, mesh=layout.mesh)
    ranks = [adopt(checkpoint, part) for part in parts]
    tensors, placements = layout.join_ranks(ranks, lambda r: files[r].url)
    return replace(checkpoint, tensors=tensors, placements=placements)


def _read(file: StoredFile) -> Checkpoint:
    reader = file_reader(file.name)
    assert reader is not None
    return reader.read(file)


def _files_by_rank(folder: Folder, layout: RuleLayout) -> list[StoredFile]:
    by_rank: defaultdict[int, list[StoredFile]] = defaultdict(list)
    for name, file in folder.files.items():
        numbers = re.findall(r"\d+", name.rpartition(".")[0])
        if numbers and file_reader(name) and not name.startswith("."):
            by_rank[int(numbers[-1])].append(file)
    for rank, files in sorted(by_rank.items()):
        if len(files) > 1:
            raise UnsupportedError(
                f"{some_names([file.name for file in files])} in {folder.url} are all rank {rank}: "
                "a file's rank is the last number in its name. Keep one file per rank there."
            )
    count = layout.mesh.size
    missing = [rank for rank in range(count) if rank not in by_rank]
    extra = [files[0].name for rank, files in sorted(by_rank.items()) if rank >= count]
    if missing or extra:
        faults = [f"has no file for rank {some_names(missing)}"] if missing else []
        faults += [f"also holds {some_names(extra)}"] if extra else []
        raise (DamagedCheckpointError if extra else IncompleteCheckpointError)(
            f"{layout.origin} describes ranks 0 to {count - 1}, but {folder.url} "
            f"{' and '.join(faults)}. A file's rank is the last number in its name. "
            "Fetch what is missing, or correct the mesh."
        )
    return [by_rank[rank][0] for rank in range(count)]


def read_rule_layout(file: StoredFile) -> RuleLayout:
    spec = parse_yaml(file.read_all(MAX_YAML_BYTES), LayoutSpec, file.url, LayoutError)
    return RuleLayout(spec, file.url)
