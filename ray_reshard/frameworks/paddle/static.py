"""The static auto-parallel checkpoint of Engine.save and Engine.load, and its legacy form."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from ray_reshard.containers.layout_files import add_copies, check_named_strategy, note_absent
from ray_reshard.containers.merge import adopt
from ray_reshard.containers.options import ReadOptions, WriteOptions
from ray_reshard.containers.pickles import emitter
from ray_reshard.core import limits
from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    LayoutError,
    UnsupportedError,
    UsageError,
    some_names,
)
from ray_reshard.core.placement import CutError, Placement
from ray_reshard.core.shard import FileImage
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.paddle import dist_attr, static_values
from ray_reshard.frameworks.paddle.dist_attr import DistAttr
from ray_reshard.frameworks.paddle.layout import AttrLayout, read_layout
from ray_reshard.frameworks.paddle.state_file import (
    OPTIMIZER_STATE,
    checkpoint_of,
    file_image,
    load_dict,
    read_state,
    require_storable,
)
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.grid import grids
from ray_reshard.sharding.join import join
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

_ENGINE = r"([^.].*_dist|_dist)(\d{1,6})(\.pdparams|\.pdopt|\.pdattr)"
_LEGACY = r"(dist_attr_rank|model_state_rank)(\d{1,6})(\.pdattr|\.pdmodel)"
_LEGACY_STEMS = {".pdattr": "dist_attr_rank", ".pdmodel": "model_state_rank"}


@dataclass(frozen=True, slots=True)
class _Save:
    """The files of one save by suffix and rank. The legacy form has no `stem` of its own."""

    folder: Folder
    stem: str | None
    files: dict[str, dict[int, StoredFile]]

    def of_all_ranks(self, suffix: str, count: int) -> list[StoredFile]:
        found = self.files.get(suffix, {})
        if missing := [rank for rank in range(count) if rank not in found]:
            names = [f"{self.stem or _LEGACY_STEMS[suffix]}{rank}{suffix}" for rank in missing]
            raise IncompleteCheckpointError(
                f"{self.folder.url} lacks {some_names(names)}, of rank {some_names(missing)}. "
                "The save or copy is incomplete: fetch that, or use an earlier checkpoint."
            )
        return [found[rank] for rank in range(count)]


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    save = _find_save(folder, options.source_layout)
    count = 1 + max(rank for by_rank in save.files.values() for rank in by_rank)
    limits.require_at_most(count, limits.MAX_RANKS, "ranks", folder.url)
    layout = _layout(save, count, options.source_layout)
    count = max(count, layout.world_size)
    suffixes = [".pdparams", *save.files.keys() & {".pdopt"}] if save.stem else [".pdmodel"]
    files = [file for suffix in suffixes for file in save.of_all_ranks(suffix, count)]
    checkpoint = Checkpoint("paddle-static", folder.url)
    local: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
    urls: dict[str, list[str]] = {}
    parts = folder.store.map(read_state if save.stem else _read_legacy, files)
    urls_by_kind = [
        [file.url for file in files[at : at + count]] for at in range(0, len(files), count)
    ]
    for number, part in enumerate(parts):
        kind, rank = divmod(number, count)
        for name, tensor in adopt(checkpoint, part).items():
            if urls.setdefault(name, urls_by_kind[kind]) is not urls_by_kind[kind]:
                raise DamagedCheckpointError(
                    f"Tensor {name!r} is in both {urls[name][rank]} and {part.url}. "
                    "Check that the files are from one save."
                )
            local[name][rank] = tensor
    for name, by_rank in local.items():
        _add(checkpoint, name, by_rank, layout, urls[name])
    absent = [name for name in layout.attrs if name not in local]
    # Weights are often shared without their optimizer's files.
    weights_only = save.stem is not None and not any(part.tensors for part in parts[count:])
    optional = set(filter(OPTIMIZER_STATE.fullmatch, absent)) if weights_only else ()
    note_absent(checkpoint, absent, optional, layout.origin)
    if options.source_layout:
        check_named_strategy(checkpoint, layout.origin)
    layout.world_size = count
    return replace(checkpoint, mesh=layout.mesh_of(checkpoint.placements.values()))


def _find_save(folder: Folder, named: StoredFile | None) -> _Save:
    saves: dict[str | None, _Save] = {}
    for match, file in [*folder.matching(_ENGINE), *folder.matching(_LEGACY)]:
        stem = match[1] if match[1].endswith("_dist") else None
        by_rank = saves.setdefault(stem, _Save(folder, stem, {})).files.setdefault(match[3], {})
        if (other := by_rank.setdefault(int(match[2]), file)) is not file:
            raise UnsupportedError(f"{other.url} and {file.name} are one rank's file. Keep one.")
    chosen = re.fullmatch(_ENGINE, named.name) if named else None
    if chosen and chosen[1] in saves:
        return saves[chosen[1]]
    if len(saves) != 1:
        raise UnsupportedError(
            f"{folder.url} holds {some_names(folder.files)}, which are not the files of exactly "
            "one save. Choose one by naming its PREFIX_dist0.pdattr with --source-layout."
        )
    return next(iter(saves.values()))


def _layout(save: _Save, count: int, named: StoredFile | None) -> AttrLayout:
    if named is None:
        return AttrLayout(save.of_all_ranks(".pdattr", count))
    layout = read_layout(named) if named.name.lower().endswith((".pdattr", ".json")) else None
    if layout is None:
        raise UsageError(
            f"{save.folder.url} is described by its .pdattr files, and {named.url} is none. "
            "Drop --source-layout."
        )
    return layout


def _read_legacy(file: StoredFile) -> Checkpoint:
    match load_dict(file):
        case {"model": dict(model), "world_size": int(), **others}:
            return checkpoint_of(others | model, file)
    raise DamagedCheckpointError(f"{file.url} lacks 'model' or 'world_size'. Copy the file again.")


def _add(
    checkpoint: Checkpoint, name: str, local: dict[int, Tensor], layout: AttrLayout, urls: list[str]
) -> None:
    attrs = layout.attrs.get(name, {})
    holders = {rank for attr in attrs for rank in attr.process_group}
    if strays := sorted(local.keys() - holders):
        raise DamagedCheckpointError(
            f"Tensor {name!r} is in {urls[strays[0]]}, but no dist_attr of {layout.origin} or the "
            f"other ranks puts it on rank {strays[0]}. Check that the files are from one save."
        )
    joined = [(url, *_join(name, attr, url, local, urls)) for attr, url in attrs.items()]
    checkpoint.placements[name] = joined[0][2]
    copies = [(url, tensor) for url, tensor, _ in joined]
    add_copies(checkpoint, name, copies, "both describe all of it")


def _join(
    name: str, attr: DistAttr, attr_url: str, local: dict[int, Tensor], urls: list[str]
) -> tuple[Tensor, Placement]:
    try:
        placement = attr.placement(local[min(local)].shape)
    except ValueError as error:
        raise DamagedCheckpointError(
            f"Tensor {name!r} in {urls[min(local)]}, by {attr_url}: {error}. "
            "Check that the files are from one save."
        ) from None
    try:
        return join(name, placement, local, urls.__getitem__), placement
    except DamagedCheckpointError:
        placement = replace(placement, uneven="balanced")  # A dist_attr does not say which.
        return join(name, placement, local, urls.__getitem__), placement


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    tensors = arrangement.checkpoint.tensors
    require_storable(arrangement.checkpoint, float8=False)
    ranks = replace(arrangement, stored_names={}).shards_by_rank()
    attrs = {name: _attr(name, arrangement) for name in tensors}
    state = set(filter(OPTIMIZER_STATE.fullmatch, tensors))
    values = static_values(arrangement.checkpoint)
    attr_file = lru_cache(maxsize=8)(lambda names: emitter.dumps({n: attrs[n] for n in names}))
    images = []
    for rank, shards in enumerate(ranks):
        # Paddle orders the files by name, as text.
        stem = f"model_dist{rank:0{len(str(len(ranks) - 1))}}"
        images += [
            file_image(f"{stem}.pdparams", [s for s in shards if s.name not in state]),
            file_image(f"{stem}.pdopt", [s for s in shards if s.name in state], values),
            FileImage(f"{stem}.pdattr", [attr_file(tuple(s.name for s in shards))], marker=True),
        ]
    return images


def _attr(name: str, arrangement: Arrangement) -> dict[str, list[Any]]:
    shape = arrangement.checkpoint.tensors[name].shape
    try:
        return _describe(arrangement.placements[name], shape, arrangement.mesh.size)
    except CutError as error:
        raise LayoutError(
            f"Tensor {name!r} of shape {list(shape)} has no dist_attr: {error}. "
            "--to paddle can hold any cut."
        ) from None


@lru_cache(maxsize=4096)
def _describe(placement: Placement, shape: Shape, rank_count: int) -> dict[str, list[Any]]:
    for grid in grids(placement, shape, range(rank_count)):
        if all(len(axes) <= 1 for axes in grid.shard):
            return dist_attr.to_dict(grid)
    raise CutError(
        "Paddle's loader needs each dimension cut by one mesh axis, over ranks in ascending order"
    )
