"""Finding the checkpoint that a user means by a path, and reading its metadata."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ray_reshard.containers.index import DeltaIndexError
from ray_reshard.containers.layout_files import read_rule_layout
from ray_reshard.containers.merge import adopt, joining
from ray_reshard.containers.options import ReadOptions
from ray_reshard.core.checkpoint import CONFIG, Checkpoint, Comparison
from ray_reshard.core.coverage import prove_complete
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    ReshardError,
    StorageError,
    UnsupportedError,
    UsageError,
    some_names,
)
from ray_reshard.core.tokenizer import GENERATION_CONFIG, is_tokenizer_file, with_end_token
from ray_reshard.discovery import steps
from ray_reshard.discovery.file_kinds import (
    BACKEND_FILE,
    DESCRIPTION,
    PARAMS,
    WHOLE_FILES,
    is_always_a_rank,
    is_first_rank,
    is_weights,
    maybe_a_rank,
    series_of,
)
from ray_reshard.discovery.side_files import (
    AN_ADAPTER,
    PIPELINE,
    declared_folders,
    naming_the_rest,
    with_side_files,
)
from ray_reshard.frameworks.framework import (
    FileReader,
    FolderReader,
)
from ray_reshard.frameworks.native import notes
from ray_reshard.frameworks.registry import (
    LAYOUT_READERS,
    PUBLISHED_FORMAT,
    Found,
    checkpoints_in,
    choose,
    file_reader,
    read_changes,
    read_index,
    several,
)
from ray_reshard.sharding.arrangement import Layout
from ray_reshard.sharding.rules import RuleLayout
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.state import FOLDER, TargetState, unfinished, unfinished_run
from ray_reshard.storage.store import Store, StoredFile

if TYPE_CHECKING:
    from ray_reshard.core.checkpoint import Checkpoint
    from ray_reshard.storage.store import StoredFile


log = logging.getLogger(__name__)

Read = tuple[Checkpoint, RuleLayout | None]
"""A checkpoint, and the layout file by which its ranks were joined, if one was."""

# Where trainers put the model or its steps, in the order of preference.
_INNER = (
    *("actor", "policy", "dist_ckpt", "model_and_optim", "model", "weights"),
    *("checkpoints", "checkpoint", r"last\.ckpt", "lightning_logs", r"version_\d+"),
)
# These often hold only a config, or a copy of the model beside them.
_LAST_RESORT = ("consolidated", "huggingface", r"v\d+-\d{8}-\d{6}")
_DEEPEST = 6
# Where trainers keep a model's side files, beside the folder of the weights.
_SIDE_FOLDERS = _CONFIG_FOLDER, _TOKENIZER_FOLDER = "huggingface", "tokenizer"
_BASE_WEIGHTS = re.compile(r"(original/)?((pytorch_|tf_|flax_)?model|consolidated)[-.].*")
_IN_BASE = "no weights are taken from --config"


def read_layout(file: StoredFile) -> Layout:
    for reader in LAYOUT_READERS:
        if file.name.lower().endswith(reader.suffixes) and (layout := reader.read(file)):
            return layout
    return read_rule_layout(file)


def read_checkpoint(store: Store, url: str, options: ReadOptions) -> Read:
    folder = Folder.open(store, url)
    file = None if folder.names else store.stat(url)
    if file is None:
        return _read_folder(folder, options)
    folder = Folder.open(store, url.rpartition("/")[0] or "/")
    is_index = file.name.endswith(".json") and re.fullmatch(WHOLE_FILES, file.name)
    if re.fullmatch(DESCRIPTION, file.name) and not (is_index and not options.source_layout):
        return _read_folder(folder, options, named=file.name)
    _refuse_unfinished(folder)
    try:
        checkpoint = read_index(folder, file) if is_index else _read_file(file, folder, options)
    except DeltaIndexError as stated:
        return read_changes(folder, stated, options), None
    # A folder with no config may be any that the file was put in, such as a home.
    is_its_own = not {CONFIG, PARAMS, f"{_CONFIG_FOLDER}/"}.isdisjoint(folder.names)
    found = checkpoints_in(folder) if is_its_own else None
    return _with_files_beside(checkpoint, folder, options, found), None


def _read_folder(
    folder: Folder, options: ReadOptions, named: str | None = None, depth: int = 0
) -> Read:
    _refuse_unfinished(folder)
    found, layout = checkpoints_in(folder), None
    components = _read_components(folder)
    if components and (PIPELINE in folder.files or not found):  # All its weights are its parts'.
        whole = _with_files_beside(Checkpoint(PUBLISHED_FORMAT, folder.url), folder, options, [])
        return _with_components(whole, components), None
    takes_layout = [each for each in found if each.reader.takes_source_layout and each.is_proven]
    if options.source_layout and not takes_layout:
        layout = read_rule_layout(options.source_layout)
        if layout.mesh.size == 1 and 0 not in _numbered_files(folder):  # It only transforms.
            whole, _ = _read_folder(folder, replace(options, source_layout=None), named, depth)
            return replace(whole, placements={}), layout
        if found and not _numbered_files(folder):
            raise UsageError(
                f"{layout.origin} describes the files of {layout.mesh.size} ranks, but "
                f"{folder.url} has none: its format gives whole tensors. To undo only the file's "
                "transforms, give each axis of its mesh the size 1."
            )
        checkpoint = read_bare(folder, layout)
    elif not (found and found[0].is_proven) and (inner := _read_inside(folder, options, depth)):
        checkpoint, layout = inner
    elif found:
        checkpoint = _read_chosen(
            folder, takes_layout if options.source_layout else found, options, named
        )
        if options.source_layout and checkpoint.chain:
            layout = _if_only_transforms(options.source_layout)
    else:
        raise _no_checkpoint(folder)
    name = checkpoint.url.removeprefix(f"{folder.url}/")
    if found and found[0].is_proven and name in folder.folders:  # Its reader went in there.
        step = folder.subfolder(name)
        checkpoint = _with_files_beside(checkpoint, step, options, checkpoints_in(step))
    checkpoint = _with_files_beside(checkpoint, folder, options, found)
    return _with_components(checkpoint, components), layout


def _if_only_transforms(file: StoredFile) -> RuleLayout | None:
    """A layout of one rank is meant for a delta's step, and any other for its base."""
    try:
        layout = read_rule_layout(file)
    except ReshardError:  # It is a framework's own file.
        return None
    return layout if layout.mesh.size == 1 else None


def _read_components(folder: Folder) -> dict[str, Checkpoint]:
    """Read the models in the subfolders that a pipeline or a list of modules declares."""
    components = {}
    for path, inner in declared_folders(folder).items():
        if inner and checkpoints_in(inner):
            components[path], _ = _read_folder(inner, ReadOptions(predict=False))
            prove_complete(components[path])
        elif PIPELINE in folder.files and (inner is None or CONFIG in inner.files):
            raise IncompleteCheckpointError(
                f"{folder.url}/{PIPELINE} lists the part {path!r}, whose "
                f"{'weights are' if inner else 'folder is'} missing. Fetch it, or make its entry "
                "[null, null]."
            )
    return components


def _with_components(checkpoint: Checkpoint, components: dict[str, Checkpoint]) -> Checkpoint:
    """Each brings its own side files, and names what else its folder holds."""
    if not components:
        return checkpoint
    inside = tuple(f"{path}/" for path in components)
    parts = {path: joining(checkpoint, part) for path, part in components.items()}
    held = {f"{path}/{name}" for path, part in parts.items() for name in part.side_files}
    return replace(
        checkpoint,
        components=parts,
        side_files={n: file for n, file in checkpoint.side_files.items() if n not in held},
        skipped={n: why for n, why in checkpoint.skipped.items() if not n.startswith(inside)},
    )


def with_modules_in(checkpoint: Checkpoint, folder: Folder) -> Checkpoint:
    """Add the sub-modules of the folder to a checkpoint that was read from one of its files."""
    return _with_components(checkpoint, _read_components(folder))


def with_files_of_base(checkpoint: Checkpoint, base: Folder, options: ReadOptions) -> Checkpoint:
    """Add the side files that the checkpoint lacks from the folder that --config names."""
    found, options = checkpoints_in(base), replace(options, optimizer=False)
    if not checkpoint.components and (parts := _read_components(base)):
        raise UnsupportedError(
            f"The model in {base.url} also has weights in {some_names(parts)}, which "
            f"{checkpoint.url} lacks, and no weights are taken from --config. If they were not "
            "trained, copy those folders and the file that lists them beside the source's weights. "
            f"For the main model alone, give --config {base.url}/{CONFIG}."
        )
    more = _with_files_beside(
        replace(checkpoint, skipped={}), base.without([PARAMS]), options, found
    )
    own = {name for each in found for name in each.names}
    left = [p for p in more.skipped if p not in own and not _BASE_WEIGHTS.fullmatch(p)]
    named = {
        f"{base.url}/{path}": _IN_BASE if is_weights(path) else more.skipped[path] for path in left
    }
    has_own_tokenizer = any(map(is_tokenizer_file, checkpoint.side_files))
    more = replace(more, skipped=checkpoint.skipped | named)
    if has_own_tokenizer and GENERATION_CONFIG not in checkpoint.side_files:
        blank = Checkpoint(checkpoint.format, base.url)
        return with_end_token(more, partial(with_side_files, blank, base, options))
    return more


def _with_files_beside(
    checkpoint: Checkpoint, folder: Folder, options: ReadOptions, found: list[Found] | None
) -> Checkpoint:
    """Take a folder's side files, and name the rest but for those of the checkpoints `found`."""
    inner = {name: folder.subfolder(name) for name in _SIDE_FOLDERS if name in folder.folders}
    inner = {name: each for name, each in inner.items() if FOLDER not in each.folders}
    for name in (_CONFIG_FOLDER, "", _TOKENIZER_FOLDER):
        if each := inner.get(name) if name else folder:
            checkpoint = with_side_files(checkpoint, each, options, prefix=name and f"{name}/")
    checkpoint = notes.with_notes(checkpoint, folder.files.get(notes.NAME))
    if "lora_adapter" in folder.folders:
        skipped = checkpoint.skipped | {"lora_adapter/": AN_ADAPTER}
        checkpoint = replace(checkpoint, skipped=skipped)
    if found is None:
        return checkpoint
    own = [name for each in found for name in each.names if name in folder.files]
    if BACKEND_FILE in own and b"sharded_backend" not in folder.files[BACKEND_FILE].read(0, 4096):
        own.remove(BACKEND_FILE)  # It is another program's.
    for pattern in (each.reader.owns for each in found if each.reader.owns and each.is_proven):
        folder = folder.without(n.rstrip("/") for n in folder.names if re.fullmatch(pattern, n))
    for name, each in inner.items():
        checkpoint = naming_the_rest(checkpoint, each, options, prefix=f"{name}/")
    rest = folder.without([*inner, *(name for name in own if not is_weights(name))])
    return naming_the_rest(checkpoint, rest, options)


def _read_chosen(
    folder: Folder, found: list[Found], options: ReadOptions, named: str | None
) -> Checkpoint:
    if len(found) > 1 and named is None and FOLDER in folder.folders:
        found = _without_fragments(folder, found)
    chosen = choose(folder, found, named)
    try:
        checkpoint = chosen.reader.read(folder, options)
    except DeltaIndexError as stated:  # Only its index tells such a delta from a whole model.
        return read_changes(folder, stated, options)
    inner = checkpoint.url.removeprefix(f"{folder.url}/")
    if len(found) > 1 and named not in chosen.names and chosen.reader.before_whole_model:
        other = next(each for each in found if each is not chosen)
        log.warning(
            "%s Reading the first, %s. Name %s/%s to read the other.",
            *(several(folder, found), chosen.reader.before_whole_model, folder.url, other.handle),
        )
    elif inner not in (checkpoint.url, "release") and set(steps.trackers_in(folder)) & {
        *chosen.names
    }:
        log.info("%s is a training run. Reading its latest step, %s.", folder.url, inner)
    return checkpoint


def _without_fragments(folder: Folder, found: list[Found]) -> list[Found]:
    """Stray files that --overwrite has kept are no second checkpoint beside the one it wrote."""
    receipt = TargetState.read(folder.store, folder.url).receipt
    written = {path.partition("/")[0] for path in receipt.files} if receipt else set()
    ours = [each for each in found if any(name.rstrip("/") in written for name in each.names)]
    return [each for each in found if not ours or each in ours or read_quietly(each.reader, folder)]


def _read_inside(folder: Folder, options: ReadOptions, depth: int) -> Read | None:
    """Read a run's latest step, or the subfolder in which a trainer keeps the model."""

    def read(names: list[str]) -> Read:
        if len(names) > 1:
            raise UnsupportedError(f"{folder.url} holds {some_names(names)}. Name one of them.")
        return _read_folder(folder.subfolder(names[0]), options, depth=depth + 1)

    def read_step(names: list[str]) -> Read:
        checkpoint, layout = read(names)
        prove_complete(checkpoint)
        return checkpoint, layout

    if depth == _DEEPEST:
        return None
    if saved := steps.saved_in(folder):
        return steps.latest_whole(folder.url, saved, read_step)
    return read(names) if (names := _inner_folders(folder)) else None


def steps_in(folder: Folder, depth: int = 0) -> dict[str, int | None]:
    """Return the URL of every step in a run's folder, in order, or nothing if it is no run.

    A model that was saved beside the steps comes last, and has no number.
    """
    is_model = any(each.is_proven for each in checkpoints_in(folder))
    ends_in_model = is_model and not steps.trackers_in(folder)
    saved = steps.saved_beside_model(folder) if ends_in_model else steps.saved_in(folder)
    if not saved:
        saved, ends_in_model = steps.files_of_steps(folder), False
    if saved:
        urls = {f"{folder.url}/{name}": step for step in sorted(saved) for name in saved[step]}
        return {**urls, **dict.fromkeys([folder.url] * ends_in_model)}
    names = [] if is_model or depth == _DEEPEST else _inner_folders(folder)
    return steps_in(folder.subfolder(names[0]), depth + 1) if len(names) == 1 else {}


def _inner_folders(folder: Folder) -> list[str]:
    matches = (list(filter(re.compile(name).fullmatch, folder.folders)) for name in _INNER)
    return next(filter(None, matches), None) or _last_resort(folder)


def _last_resort(folder: Folder) -> list[str]:
    names = [name for name in folder.folders if re.fullmatch("|".join(_LAST_RESORT), name)]
    if not names or checkpoints_in(folder):
        return []
    inner = {name: folder.subfolder(name) for name in names}
    return [name for name, each in inner.items() if checkpoints_in(each) or steps.saved_in(each)]


def _refuse_unfinished(folder: Folder) -> None:
    """A checkpoint that a run will replace is whole until the commit begins."""
    run = unfinished_run(folder.store, folder.url) if FOLDER in folder.folders else None
    if run and (run.is_committing or not checkpoints_in(folder)):
        raise unfinished(folder.url, run)


def _read_file(file: StoredFile, folder: Folder, options: ReadOptions) -> Checkpoint:
    if options.source_layout is not None:
        raise UsageError(f"--source-layout describes a folder of ranks, but {file.url} is a file.")
    reader = file_reader(file.name)
    if reader is None:
        raise UnsupportedError(
            f"{file.url} has no suffix of a known checkpoint format. "
            "Name the checkpoint's folder, or a file such as model.safetensors."
        )
    checkpoint = _as_whole_model(file, folder, reader) if options.whole_model else reader.read(file)
    if re.search(r"(rank[-_]?|_dist|^shard-|^consolidated\.0*(?=[1-9]))\d+", file.name):
        log.warning("Unchecked: %s is named like one rank's file, and is taken as whole.", file.url)
    return checkpoint


def _no_checkpoint(folder: Folder) -> IncompleteCheckpointError:
    names = [*folder.files, *folder.dangling(), *(n for n in folder.folders if n != FOLDER)]
    if not names:
        return IncompleteCheckpointError(
            f"{folder.url} does not exist, or is empty. Check the path."
        )
    links = f" The links {some_names(folder.dangling())} lead nowhere." * bool(folder.dangling())
    return IncompleteCheckpointError(
        f"{folder.url} is no checkpoint in a known format: it holds {some_names(names)}.{links} If "
        "its save has finished, name the folder or the file with the weights, or describe files "
        "of ranks with --source-layout."
    )


def _as_whole_model(file: StoredFile, folder: Folder, reader: FileReader) -> Checkpoint:
    """Refuse one rank's file of a known format, unless another rank proves to hold the same."""
    numbered = maybe_a_rank(file.url)
    around = folder.above(folder.url)[0] if numbered and numbered != file.name else folder
    problem = (
        f"{file.url} is one rank's share, and its tensors may be parts. Name its folder, "
        f"{around.url}. If you do want this file's tensors as they are, give it another name."
    )
    if is_always_a_rank(file.url):
        raise UnsupportedError(problem)
    checkpoint = reader.read(file)
    if numbered is None:
        return checkpoint
    alike = (name for name in (*around.files, *around.folders) if name != numbered)
    other = next((name for name in alike if series_of(name) == series_of(numbered)), None)
    if other is None and is_first_rank(numbered):
        return checkpoint
    twin = other and folder.store.stat(other.join(file.url.rsplit(numbered, 1)))
    copies = joining(checkpoint, reader.read(twin)).tensors if twin else {}
    for name, tensor in checkpoint.tensors.items():
        if (copy := copies.get(name)) is None or (copy.shape, copy.dtype) != (
            tensor.shape,
            tensor.dtype,
        ):
            raise UnsupportedError(problem)
        checkpoint.comparisons.append(Comparison(tensor, copy, problem))
    return checkpoint


def read_quietly(reader: FolderReader, folder: Folder) -> Checkpoint | None:
    """Return the checkpoint if it loads, with no warning or error of its own."""
    try:
        with _without_warnings():
            return reader.read(folder, ReadOptions())
    except StorageError:
        raise
    except ReshardError:
        return None


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Hold back warnings, which would seem to be about the source."""
    logger = logging.getLogger("ray_reshard")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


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


def _numbered_files(folder: Folder) -> dict[int, list[StoredFile]]:
    by_rank: defaultdict[int, list[StoredFile]] = defaultdict(list)
    for name, file in folder.files.items():
        numbers = re.findall(r"\d+", name.rpartition(".")[0])
        if numbers and file_reader(name) and not name.startswith("."):
            by_rank[int(numbers[-1])].append(file)
    return dict(by_rank)


def _files_by_rank(folder: Folder, layout: RuleLayout) -> list[StoredFile]:
    by_rank = _numbered_files(folder)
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
