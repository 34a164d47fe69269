"""Finding the file of each rank and their strategy, and joining the files by it."""

import logging
import operator
import re
from collections import defaultdict
from dataclasses import replace

from ray_reshard.containers.layout_files import (
    add_copies,
    check_named_strategy,
    note_absent,
    read_rule_layout,
)
from ray_reshard.containers.merge import adopt
from ray_reshard.containers.options import ReadOptions
from ray_reshard.containers.safetensors import read_header
from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
    UsageError,
    some_names,
)
from ray_reshard.core.placement import Placement
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.mindspore import integrated_save
from ray_reshard.frameworks.mindspore.layout import (
    StrategyLayout,
    agreed_layout,
    read_layout,
    unsaved_training_state,
)
from ray_reshard.frameworks.mindspore.records import read_ckpt, unsupported_dtype
from ray_reshard.frameworks.mindspore.strategy import is_strategy, placement_of
from ray_reshard.sharding.grid import mesh_on
from ray_reshard.sharding.join import join
from ray_reshard.sharding.rules import RuleLayout
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)

_WEIGHTS = r"(?i)[^.].*\.(ckpt|safetensors)"
_STRATEGY = r"(?i)[^.].*\.(ckpt|json)|([^.].*)?strateg.*"


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    layout = _source_layout(folder, options.source_layout)
    if layout is None:
        return _read_lone_rank(folder, options)
    files = rank_files(folder, layout.mesh.size, layout.origin)
    checkpoint = Checkpoint("mindspore", folder.url, mesh=layout.mesh)
    ranks = [adopt(checkpoint, part) for part in folder.store.map(_read_rank, files)]
    if isinstance(layout, RuleLayout):
        tensors, placements = layout.join_ranks(ranks, lambda r: files[r].url)
        checkpoint = replace(checkpoint, tensors=tensors, placements=placements)
        return replace(checkpoint, comparisons=layout.replica_checks(checkpoint))
    _Joiner(checkpoint, layout, files).join_all(ranks)
    if options.source_layout:
        check_named_strategy(checkpoint, layout.origin)
    return checkpoint


def _source_layout(folder: Folder, named: StoredFile | None) -> StrategyLayout | RuleLayout | None:
    if named is None:
        found = strategy_files(folder)
        return agreed_layout(found) if found else None
    layout = read_layout(named) or read_rule_layout(named)
    if isinstance(layout, RuleLayout) and layout.spec.transforms:
        raise UsageError(
            f"{named.url} has 'transforms', which a MindSpore source's layout cannot. "
            "Move them to the target's layout."
        )
    return layout


def _read_lone_rank(folder: Folder, options: ReadOptions) -> Checkpoint:
    """Read a folder that has no strategy.

    It can be shown as it is, but it is no model: the other ranks may be missing.
    """
    if list(ranks := rank_folders(folder)) != [0] or options.whole_model:
        raise IncompleteCheckpointError(
            f"{folder.url} holds {some_names(sorted(ranks.values()))}, but no strategy file says "
            "how their tensors are cut. Name it with --source-layout. If every rank holds whole "
            "tensors, name one rank's file as the source."
        )
    (file,) = rank_files(folder, 1, folder.url)
    return _read_rank(file)


def _read_rank(file: StoredFile) -> Checkpoint:
    if file.name.lower().endswith(".ckpt"):
        return read_ckpt(file)
    header = read_header(file, source=0)
    for name, note in header.metadata.items():
        if note == "Int4":
            raise unsupported_dtype(f"Tensor {name!r} in {file.url}", note)
    return Checkpoint("mindspore", file.url, [file], header.tensors)


class _Joiner:
    def __init__(
        self, checkpoint: Checkpoint, layout: StrategyLayout, files: list[StoredFile]
    ) -> None:
        self._checkpoint, self._layout = checkpoint, layout
        self._files, self._urls = files, [file.url for file in files]
        self._doubts: list[integrated_save.Unproven] = []

    def join_all(self, ranks: list[dict[str, Tensor]]) -> None:
        layout, origin = self._layout, self._layout.origin
        local: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
        for rank, tensors in enumerate(ranks):
            for name, tensor in tensors.items():
                local[name][rank] = tensor
        absent = [name for name in layout.parameters if name not in local]
        if len(absent) == len(layout.parameters):
            raise DamagedCheckpointError(
                f"{origin} lists {some_names(absent)}, but {self._urls[0]} holds "
                f"{some_names(ranks[0])}. Name this model's strategy with --source-layout."
            )
        note_absent(self._checkpoint, absent, unsaved_training_state(absent, local), origin)
        for name, by_rank in local.items():
            (self._add_listed if name in layout.parameters else self._add_unlisted)(name, by_rank)
        integrated_save.require_shards(self._checkpoint, self._doubts, origin, self._files[0])

    def _add_unlisted(self, name: str, local: dict[int, Tensor]) -> None:
        copies = [(self._urls[rank], tensor) for rank, tensor in local.items()]
        add_copies(self._checkpoint, name, copies, f"{self._layout.origin} does not cut it")
        mesh = self._layout.mesh
        if len(local) < mesh.size:
            mesh = mesh_on(("device",), (len(local),), tuple(local))
        self._checkpoint.placements[name] = Placement.replicated(mesh, copies[0][1].ndim)

    def _add_listed(self, name: str, local: dict[int, Tensor]) -> None:
        layout = self._layout
        by_stage: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
        for rank, tensor in local.items():
            if rank // layout.stage_size not in layout.parameters[name]:
                raise DamagedCheckpointError(
                    f"Tensor {name!r} is in {self._urls[rank]}, but {layout.origin} does not put "
                    "it in that pipeline stage. Name this run's strategy with --source-layout."
                )
            by_stage[rank // layout.stage_size][rank] = tensor
        copies = [
            (self._urls[min(held)], self._join_stage(name, stage, held))
            for stage, held in by_stage.items()
        ]
        add_copies(self._checkpoint, name, copies, "their pipeline stages share it")
        shape = copies[0][1].shape
        cuts = {stage: layout.cut(name, stage, shape, copies[0][0]) for stage in by_stage}
        first = cuts[min(cuts)]
        alike = tuple(stage for stage, cut in cuts.items() if cut == first)
        self._checkpoint.placements[name] = placement_of(first, alike, layout.stage_count)

    def _join_stage(self, name: str, stage: int, local: dict[int, Tensor]) -> Tensor:
        layout, first_rank = self._layout, min(local)
        url, stored = self._urls[first_rank], local[first_rank].shape
        cut = layout.cut(name, stage, stored, url)
        shape = tuple(map(operator.mul, stored, cut.parts))
        recorded = layout.parameters[name][stage].shape
        if recorded not in (None, shape) and shape:
            raise DamagedCheckpointError(
                f"Tensor {name!r} is {list(stored)} in {url}, but {layout.origin} cuts "
                f"{list(recorded or ())} into {list(cut.parts)} parts. "
                + (
                    integrated_save.advice(url)
                    if recorded == stored
                    else "Name this run's strategy."
                )
            )
        placement = placement_of(cut, (stage,), layout.stage_count)
        parts = self._one_of_each_part(name, placement, shape, local)
        joined = join(name, placement, local, self._urls.__getitem__, shape=shape, sparse=True)
        if shape != stored and recorded is None:
            self._doubts.append(integrated_save.Unproven(name, parts, joined))
        return joined

    def _one_of_each_part(
        self, name: str, placement: Placement, shape: Shape, local: dict[int, Tensor]
    ) -> list[Tensor]:
        selections = placement.selections(shape)
        parts = {selection: local[rank] for rank, selection in selections if rank in local}
        for rank, selection in selections:
            if selection not in parts:
                raise IncompleteCheckpointError(
                    f"Tensor {name!r} is missing from {self._urls[rank]}, and no other rank holds "
                    "that shard. The file may be truncated, or from another save: copy it again."
                )
        return list(parts.values())


def rank_files(folder: Folder, count: int, origin: str) -> list[StoredFile]:
    """Return the files of one save, by rank. `origin` is what calls for `count` ranks."""
    names = rank_folders(folder)
    if missing := [f"rank_{rank}" for rank in range(count) if rank not in names]:
        raise IncompleteCheckpointError(
            f"{folder.url} has no folder {some_names(missing)}, though {origin} describes {count} "
            "ranks. Fetch what is missing, or name the right strategy with --source-layout."
        )
    beyond = [name for rank, name in sorted(names.items()) if rank >= count]
    if extra := [name for name in beyond if folder.subfolder(name).matching(_WEIGHTS)]:
        raise DamagedCheckpointError(
            f"{folder.url} holds {some_names(extra)}, but {origin} describes only {count} ranks. "
            "Put the strategy of every pipeline stage there, or name the right one with "
            "--source-layout."
        )
    folders = folder.store.map(folder.subfolder, [names[rank] for rank in range(count)])
    saves = [_saves(rank) for rank in folders]
    files = [rank[-1] for rank in saves]
    for file in files:
        if (_step(file), _suffix(file)) != (_step(files[0]), _suffix(files[0])):
            raise IncompleteCheckpointError(
                f"{files[0].url} and {file.url} are the newest files of their ranks, but not of "
                "one save. Fetch what is missing, or move the unfinished save away."
            )
    if any(len(rank) > 1 for rank in saves):
        log.info("%s holds several saves. Reading the newest, %s.", folder.url, files[0].name)
    return files


def rank_folders(folder: Folder) -> dict[int, str]:
    names: dict[int, str] = {}
    for name in folder.folders:
        match = re.fullmatch(r"rank_(\d+)", name)
        if match and (other := names.setdefault(int(match[1]), name)) != name:
            raise UnsupportedError(f"{other} and {name} in {folder.url} are one rank. Keep one.")
    return names


def _saves(rank: Folder) -> list[StoredFile]:
    """Return a rank's files, the newest last."""
    files = sorted((file for _, file in rank.matching(_WEIGHTS)), key=_step)
    if not files:
        raise IncompleteCheckpointError(
            f"{rank.url} holds no .ckpt or .safetensors file. The save or copy is incomplete: "
            "fetch that rank's file, or use an earlier checkpoint."
        )
    series = {(file.name.rpartition("-")[0], _suffix(file)) for file in files}
    if len(series) > 1 or len(set(map(_step, files))) < len(files):
        raise UnsupportedError(
            f"{rank.url} holds {some_names([file.name for file in files])}, which are not steps "
            "of one run. Keep only the file to convert in each rank's folder."
        )
    return files


def _step(file: StoredFile) -> tuple[int, ...]:
    """Return the epoch and step of a name such as net-3_100.ckpt."""
    match = re.search(r"-(\d+)_(\d+)\D*$", file.name)
    return tuple(map(int, match.groups())) if match else ()


def _suffix(file: StoredFile) -> str:
    return file.name.rpartition(".")[2].lower()


def strategy_files(folder: Folder) -> list[StoredFile]:
    found = [file for _, file in folder.matching(_STRATEGY)]
    for name in folder.folders:
        if "strateg" in name.lower():
            found += [file for _, file in folder.subfolder(name).matching(r"[^.].*")]
    wanted = folder.store.map(_is_strategy, found)
    return sorted((f for f, kept in zip(found, wanted, strict=True) if kept), key=lambda f: f.url)


def _is_strategy(file: StoredFile) -> bool:
    if _suffix(file) == "json":
        return is_strategy(file.name, file.read_all())
    head = file.read(0, 1)
    return head != b"\x0a" and is_strategy(file.name, head)
