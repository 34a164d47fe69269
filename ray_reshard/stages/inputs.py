"""All that a conversion reads: its sources, their adapters, and a model to imitate."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs

from ray_reshard.compute.adapters.files import (
    PREFIX,
    TRAINED_BESIDE,
    WEIGHTS,
    saved_folder,
    saved_weights,
    with_settings,
)
from ray_reshard.containers.merge import joining
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.coverage import prove_complete
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    ReshardError,
    UnsupportedError,
    UsageError,
    some_names,
)
from ray_reshard.core.omissions import leave_out
from ray_reshard.core.sources import State
from ray_reshard.discovery.file_kinds import WHOLE_FILES, likely_step
from ray_reshard.discovery.side_files import MODULES
from ray_reshard.frameworks.framework import Request
from ray_reshard.frameworks.registry import file_reader
from ray_reshard.options import SCHEMES, Options
from ray_reshard.stages.finding import with_modules_in
from ray_reshard.stages.merging import merge_of
from ray_reshard.stages.moving_average import with_average_beside
from ray_reshard.stages.reading import locate_source, read, refuse_idle_base
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile
from ray_reshard.storage.urls import PathOrUrl, locate

log = logging.getLogger(__name__)

_WHOLE_MODEL = re.compile(r"(pytorch_|hf_)?model[-._]|consolidated")
_MOST_SUBFOLDERS = 64

Sources = PathOrUrl | State | Sequence[PathOrUrl | State]
"""Several stand for their merge, which by default is their mean."""


@dataclass(frozen=True, slots=True)
class Inputs:
    """The checkpoints that one conversion reads. They share their sources and predictions."""

    sources: list[Checkpoint]
    beside: list[Checkpoint | None]
    """For each source, the saved adapter in its folder that --merge-lora means."""
    adapters: list[Checkpoint]
    """Those of --adapter, in order."""
    template: Checkpoint | None
    has_base: bool = False
    """Whether the last of `sources` is the base of a merge."""


def listed(src: Sources) -> list[PathOrUrl | State]:
    many: list[Any] = [src]
    if isinstance(src, Iterable) and not isinstance(src, str | Mapping):
        many = list(src)
    if not many:
        raise UsageError("No source is given.")
    for one in many:
        if not isinstance(one, str | os.PathLike | Mapping):
            raise UsageError(
                f"A source is a path, a URL or a dict of tensors, and not a {type(one).__name__}. "
                "Of a model, pass its state_dict()."
            )
    return many


def read_inputs(src: Sources, request: Request, *, predict: bool) -> Inputs:
    options, plain = request.options, Options(source_storage=request.options.source_storage)
    _ = options.strengths  # A mistake in them is reported before anything is read.
    how = merge_of(options, len(listed(src))) if options.merges else None
    base, is_adapted = None, False
    if (url := options.merge_base) is not None:
        options = structs.replace(options, base=None)
        base = _base_of_merge(url, options, request, predict=predict)
    sources, beside = list[Checkpoint](), list[Checkpoint | None]()
    trains = request.writer.trains and not request.averages
    for location in listed(src):
        if (request.writer.takes_adapter or base) and not isinstance(location, Mapping):
            location = _own_file_of_adapter(location, options)
        source = read(
            location, options, request.family, predict=predict, optimizer=trains, whole_model=True
        )
        may_adapt = options.method and not request.writer.takes_adapter
        if may_adapt and not isinstance(location, Mapping) and _is_adapter_alone(source):
            if base is None:
                raise UsageError(
                    f"{source.url} is an adapter. Name the model that it adapts with --base, or "
                    "use average --to peft for the mean of adapters."
                )
            sources.append(replace(base, sources=[*base.sources]))
            beside.append(_adapter(os.fspath(location), plain, [base]))
            is_adapted = True
            continue
        source, saved = with_average_beside(source, options) if options.ema else source, None
        if isinstance(location, Mapping):
            if options.merge_lora or request.writer.takes_adapter:
                source = _with_settings_of_dict(source, options)
        elif options.merge_lora or request.writer.takes_adapter:
            folder = next(_folders(location, source, options))
            source = with_settings(source, _folders(location, source, options))
            if request.writer.takes_adapter:
                source = _with_weights_beside(source, plain, [source])
            elif saved_weights(folder) and not source.parameters.adapters:
                saved = _adapter(folder.url, plain, [source])
        sources.append(source)
        beside.append(saved)
    refuse_idle_base(options, sources)
    has_base = how is not None and how.needs_base
    if base and has_base:
        sources.append(base)
        beside.append(None)
    elif base and not is_adapted:
        raise UsageError(
            f"--method {options.method} has no use for --base {base.url}: no source is an adapter. "
            "Drop it, or use a method that adds to a base, such as task-arithmetic."
        )
    adapters = [_adapter(location, plain, sources) for location in options.adapters]
    template = _template(options.files["quantize"], plain) if "quantize" in options.files else None
    count = len(sources)
    *shared, template = _sharing([*sources, *beside, *adapters, template])
    sources, adapters = [*filter(None, shared[:count])], [*filter(None, shared[2 * count :])]
    return Inputs(sources, shared[count : 2 * count], adapters, template, has_base)


def _base_of_merge(url: str, options: Options, request: Request, *, predict: bool) -> Checkpoint:
    """Sources that are bare files of ranks often have a base that is not."""

    def read_with(own: Options) -> Checkpoint:
        return read(url, own, request.family, predict=predict, whole_model=True)

    if options.source_layout is not None:
        with suppress(ReshardError):
            return read_with(structs.replace(options, source_layout=None))
    return read_with(options)


def _is_adapter_alone(source: Checkpoint) -> bool:
    from ray_reshard.compute.adapters.adapter import holds_base

    return bool(source.parameters.adapters) and not holds_base(source)


def _with_settings_of_dict(source: Checkpoint, options: Options) -> Checkpoint:
    """A dict has no folder, so its adapter's settings lie in the one that `config` names."""
    folders = (
        [Folder.open(*locate(options.config, options.source_storage))] if options.config else []
    )
    if (source := with_settings(source, folders)).adapter_config is None:
        raise UsageError(
            "A dict does not say how strong its adapter is. Give config= a folder that holds "
            "peft's adapter_config.json and the model's config.json."
        )
    return source


def _folders(location: PathOrUrl, checkpoint: Checkpoint, options: Options) -> Iterator[Folder]:
    """Yield where settings may lie: at the path, at what was read there, and a level up."""
    store, url = locate(location, options.source_storage)
    near = [url, checkpoint.url, *(at.rpartition("/")[0] for at in (checkpoint.url, url))]
    return (Folder.open(store, at) for at in dict.fromkeys(near) if at.rpartition("://")[2])


def _adapter(location: str, options: Options, bases: Sequence[Checkpoint]) -> Checkpoint:
    store, url = locate_source(location, options)
    file = saved_weights(Folder.open(store, url))
    checkpoint = read(file.url if file else url, options, None, predict=False)
    if MODULES in checkpoint.side_files and (saved := saved_folder(checkpoint)):
        checkpoint = with_modules_in(checkpoint, Folder.open(store, saved))
    checkpoint = with_settings(checkpoint, _folders(location, checkpoint, options))
    return _with_weights_beside(checkpoint, options, bases)


def _own_file_of_adapter(location: PathOrUrl, options: Options) -> PathOrUrl:
    """Name peft's file in a folder that has trained weights beside it, which are no checkpoint."""
    folder = Folder.open(*locate(location, options.source_storage))
    names = [name for name in WEIGHTS if name in folder.files]
    return folder.files[names[0]].url if names and folder.matching(TRAINED_BESIDE) else location


def _with_weights_beside(
    adapter: Checkpoint, options: Options, bases: Sequence[Checkpoint]
) -> Checkpoint:
    """Add the weights that were trained in full, which some trainers save beside peft's file."""
    if (url := saved_folder(adapter)) is None:
        return adapter
    folder = Folder.open(locate(url, options.source_storage)[0], url)
    of_bases = {source.url for base in bases for source in base.sources}
    _name_inner_weights(folder, of_bases | {source.url for source in adapter.sources})
    for _, file in folder.matching(WHOLE_FILES):
        if file.name in WEIGHTS or file.url in of_bases:
            continue
        if (beside := _trained_in(file)) is None:
            leave_out([file.url], "it is no part of the adapter beside it", level=logging.WARNING)
            continue
        beside = joining(adapter, beside)
        tensors = {n if PREFIX in n else PREFIX + n: t for n, t in beside.tensors.items()}
        if tensors:
            log.info("Took %s from %s, beside the adapter.", some_names(beside.tensors), file.url)
        # Trainers load these first, and then the adapter.
        more = {name: tensor for name, tensor in tensors.items() if name not in adapter.tensors}
        skipped = {name: why for name, why in adapter.skipped.items() if name != file.name}
        adapter = replace(adapter, tensors=adapter.tensors | more, skipped=skipped)
    return adapter


def _name_inner_weights(folder: Folder, read: set[str]) -> None:
    """Some trainers save a tower or a projector in a subfolder, under names of its own."""
    names = [name for name in folder.folders if name[0] != "." and likely_step(name) is None]
    for inner in map(folder.look_into, names[:_MOST_SUBFOLDERS]):
        urls = {file.url for _, file in inner.matching(WHOLE_FILES)}
        if urls and read.isdisjoint(urls):
            reason = "weights in an adapter's subfolders are not applied"
            leave_out(sorted(urls), reason, level=logging.WARNING)


def _trained_in(file: StoredFile) -> Checkpoint | None:
    """Read a file beside an adapter, unless it is a whole model, another adapter or no weights."""
    is_known, reader = re.fullmatch(TRAINED_BESIDE, file.name), file_reader(file.name)
    if reader is None or _WHOLE_MODEL.match(file.name):
        return None
    try:
        checkpoint = reader.read(file)
    except (UnsupportedError, DamagedCheckpointError):
        if is_known:
            raise
        return None
    prove_complete(checkpoint)
    names = checkpoint.tensors
    if is_known:
        return checkpoint
    weights = [name for name in names if f".{name}".endswith(".weight")]
    if not weights or any(".base_layer." not in name for name in checkpoint.parameters.adapters):
        return None
    if all(name.startswith(PREFIX) for name in names):
        return checkpoint
    raise UnsupportedError(
        f"{file.url} lies beside an adapter and holds weights, such as {some_names(weights, 2)}, "
        "and whether they were trained with it would be a guess. If they were, and have the "
        f"model's names, call the file non_lora_trainables{os.path.splitext(file.name)[1]}. If "
        "not, move it out of the folder."
    )


def _template(location: str, options: Options) -> Checkpoint:
    try:
        return read(location, options, None, predict=False)
    except IncompleteCheckpointError as error:
        raise UsageError(
            f"--quantize takes one of {', '.join(SCHEMES)}, or a quantised model. {error}"
        ) from None


def _sharing(checkpoints: list[Checkpoint | None]) -> list[Checkpoint | None]:
    first, *others = checkpoints
    if first is None or not any(others):
        return checkpoints
    joined = [first, *(other and joining(first, other) for other in others)]
    tables = [each.predictions for each in joined if each and each.predictions is not None]
    predictions = np.concatenate(tables) if tables else None
    return [each and replace(each, predictions=predictions) for each in joined]
