"""The read stage: a source's metadata, and the files that options name."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from ray_reshard.containers.options import ReadOptions
from ray_reshard.core.checkpoint import CONFIG, Checkpoint
from ray_reshard.core.coverage import prove_complete
from ray_reshard.core.documents import MAX_YAML_BYTES, check_document, load_yaml
from ray_reshard.core.errors import (
    IncompleteCheckpointError,
    LayoutError,
    ReshardError,
    UsageError,
)
from ray_reshard.core.sources import State
from ray_reshard.core.tensor import Fusion
from ray_reshard.discovery.file_kinds import WHOLE_FILES, is_weights
from ray_reshard.discovery.side_files import as_side_file, read_config, warn_of_idle_globs
from ray_reshard.frameworks.framework import Request
from ray_reshard.frameworks.registry import LAYOUT_READERS, NAMINGS, writer_named
from ray_reshard.model.building import model_of
from ray_reshard.model.check import require_counted_experts
from ray_reshard.model.family import Family, ModelFile, family_of, named_family
from ray_reshard.model.placing import Places
from ray_reshard.ops.apply import undo
from ray_reshard.ops.config import warn_of_differences
from ray_reshard.ops.spec import parse_transforms
from ray_reshard.options import Options
from ray_reshard.sharding.arrangement import Layout
from ray_reshard.sharding.rules import RuleLayout
from ray_reshard.sharding.spec import LayoutSpec
from ray_reshard.stages.finding import read_checkpoint, read_layout, with_files_of_base
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import Store, StoredFile
from ray_reshard.storage.urls import PathOrUrl, find_file, locate

if TYPE_CHECKING:
    from ray_reshard.stages.bases import BaseReader

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?/?")
_EXPERT = re.compile(r"experts\.\d+\.")


def read(
    src: PathOrUrl | State,
    options: Options,
    family: Family | None,
    *,
    predict: bool,
    optimizer: bool = False,
    whole_model: bool = False,
    depth: int = 0,
) -> Checkpoint:
    """`depth` counts the deltas whose bases have led to this checkpoint."""
    layout_file = None
    if options.source_layout is not None:
        layout_file = _layout_file(options.source_layout, "--source-layout", options)
    config_file, base = _given_config(options)
    config = None if config_file is None else read_config(config_file)
    read_options = ReadOptions(
        *(layout_file, config, predict, family, options.source_release, optimizer),
        whole_model=whole_model,
        carry=(options.carry,) if isinstance(options.carry, str) else (*options.carry,),
    )
    if isinstance(src, Mapping):
        checkpoint, layout = _read_dict(src, read_options), None
    else:
        store, url = locate_source(src, options)
        bases = partial(base_reader, url, options, predict=predict, depth=depth)
        checkpoint, layout = read_checkpoint(store, url, replace(read_options, bases=bases))
    own, had_config = _own_config(checkpoint), CONFIG in checkpoint.side_files
    if base is not None:
        checkpoint = with_files_of_base(checkpoint, base, read_options)
        checkpoint = replace(checkpoint, base=cache(partial(_read_base, base, options)))
    if own and config and own != config:
        if options.into is None:
            warn_of_differences(own, config, checkpoint.url)
    elif config_file is not None and (had_config or not base):
        side_files = checkpoint.side_files | {CONFIG: as_side_file(checkpoint, config_file)}
        checkpoint = replace(checkpoint, config=config, side_files=side_files)
    warn_of_idle_globs(checkpoint, read_options.carry)
    prove_complete(checkpoint)
    return checkpoint if layout is None else undo_source_layout(checkpoint, layout)


def _read_dict(state: State, options: ReadOptions) -> Checkpoint:
    from ray_reshard.containers.in_memory import read_state

    if options.source_layout is not None:
        raise UsageError("source_layout describes files of ranks, but the source is a dict.")
    return read_state(state)


def base_reader(url: str, options: Options, *, predict: bool, depth: int = 0) -> "BaseReader":
    """A base may go through later stages, which are imported only for a delta."""
    from ray_reshard.stages.bases import BaseReader

    return BaseReader(url, options, predict, depth)


def refuse_idle_base(options: Options, sources: Iterable[Checkpoint]) -> None:
    is_read = any(source.bases for source in sources)
    if options.base is not None and not (is_read or writer_named(options.format).encodes):
        raise UsageError(
            f"--base {options.base} has no use: the source is no delta that needs a base, and the "
            "target is none. Drop it, or add --to delta."
        )


def locate_source(src: PathOrUrl, options: Options) -> tuple[Store, str]:
    store, url = locate(src, options.source_storage)
    if hint := _hub_hint(src, url):
        raise IncompleteCheckpointError(f"{url} does not exist. Check the path.{hint}")
    return store, url


def _hub_hint(location: PathOrUrl, url: str) -> str:
    """Other tools take a bare `org/name` for a repository of the Hub. Here it is a local path."""
    name = os.fspath(location)
    if not _HUB_ID.fullmatch(name) or is_weights(name) or os.path.lexists(url):
        return ""
    return f" If you mean the model on the Hugging Face Hub, write hf://{name.rstrip('/')}."


def _own_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Not one that a reader derived, and not a trainer's settings under the same name."""
    file, config = checkpoint.side_files.get(CONFIG), checkpoint.config or {}
    is_stored = file and checkpoint.sources[file.pieces.source[0]].url != CONFIG
    return config if is_stored and "model_type" in config else None


def _read_base(folder: Folder, options: Options) -> Checkpoint | None:
    """For a check, a base whose weights were not all fetched is no reason to stop."""
    if options.into is None and not any(map(re.compile(WHOLE_FILES).fullmatch, folder.files)):
        return None
    try:
        plain = Options(source_storage=options.source_storage)
        bases = partial(base_reader, folder.url, plain, predict=False)
        base, _ = read_checkpoint(folder.store, folder.url, ReadOptions(predict=False, bases=bases))
        prove_complete(base)
    except ReshardError as error:
        if options.into is not None:
            raise
        log.warning("The weights of --config are not compared with. %s", error)
        return None
    return base


def request_of(options: Options, *, averages: bool = False) -> Request:
    writer = writer_named(options.format)
    layout = _target_layout(options)
    request = Request(
        options,
        writer,
        options.degrees,
        layout,
        given_family(options),
        _transforms(options),
        averages=averages,
    )
    if options.names and (request.cuts_model or writer.export or writer.shard or options.fuse):
        raise UsageError(
            "--names state_dict is for whole tensors, --fsdp and --layout. It does not go with "
            "--tp, --pp, --ep, --fuse or a framework that has names of its own."
        )
    if options.into and (options.config or options.part):
        raise UsageError("--into gives the config and names the part. Drop --config and --part.")
    if options.skip_quantize and (options.quantize is None or "quantize" in options.files):
        raise UsageError("--skip-quantize needs --quantize with the name of a scheme.")
    if options.group_size and (options.quantize or "").lower() != "int4":
        raise UsageError("--group-size needs --quantize int4. Other schemes have fixed blocks.")
    if options.quantize is not None and writer.needs_plain_weights:
        raise UsageError(f"--to {writer.name} holds no quantised weights. Use --to hf or ranks.")
    if writer.takes_adapter and request.edits_model:
        raise UsageError(f"--to {writer.name} writes an adapter, and neither merges nor quantises.")
    return request


def given_family(options: Options) -> Family | None:
    if (model := options.model) is None:
        return None
    if "model" in options.files:
        file = find_file(model, "--model", options.source_storage)
        return named_family(ModelFile(file.url, file.read_all(MAX_YAML_BYTES)))
    for trainer in filter(model.lower().startswith, NAMINGS):
        raise UsageError(
            f"--model names a family of models, and {model!r} is a trainer. Drop it. To write a "
            f"checkpoint for it, use --to {trainer}. One that it wrote is recognised by itself."
        )
    return named_family(model)


def _layout_file(location: str, option: str, options: Options) -> StoredFile:
    """Other frameworks keep a layout as a folder of files, and any of them leads to the rest."""
    suffixes = tuple(suffix for reader in LAYOUT_READERS for suffix in reader.suffixes)
    return find_file(location, option, options.source_storage, suffixes)


def _given_config(options: Options) -> tuple[StoredFile | None, Folder | None]:
    if (location := options.into or options.config) is None:
        return None, None
    store, url = locate(location, options.source_storage)
    if options.into is None and (file := store.stat(url)):
        return file, None
    folder = Folder.open(store, url)
    if CONFIG not in folder.files:
        option = "--into" if options.into else "--config"
        raise ReshardError(
            f"{option} names {url}, which is no file and holds no {CONFIG}."
            f"{'' if url.endswith('.json') else _hub_hint(location, url)}"
        )
    return folder.files[CONFIG], folder


def _target_layout(options: Options) -> Layout | None:
    if isinstance(options.layout, dict):
        origin = "the layout"
        return RuleLayout(check_document(options.layout, LayoutSpec, origin, LayoutError), origin)
    if options.layout is None:
        return None
    return read_layout(_layout_file(options.layout, "--layout", options))


def _transforms(options: Options) -> tuple[list[dict[str, Any]], str]:
    """A file has the list alone, or under the key that it has in a layout file."""
    if not isinstance(options.transforms, str):
        return options.transforms, "the options"
    file = find_file(options.transforms, "--transforms", options.source_storage)
    document = load_yaml(file.read_all(MAX_YAML_BYTES), file.url, LayoutError)
    if isinstance(document, dict) and document.keys() == {"transforms"}:
        document = document["transforms"]
    return check_document(document, list[dict[str, Any]], file.url, LayoutError), file.url


def undo_source_layout(checkpoint: Checkpoint, layout: RuleLayout) -> Checkpoint:
    """Apply the inverses of the transforms of the layout that describes the source."""
    comparisons = [*checkpoint.comparisons, *layout.replica_checks(checkpoint)]
    checkpoint = replace(checkpoint, comparisons=comparisons)
    if steps := parse_transforms(layout.spec.transforms, layout.origin):
        checkpoint = undo(_with_rank_order(checkpoint), steps, layout.origin)
        tensors = {
            name: replace(tensor, fusion=None)
            if tensor.fusion and not tensor.fusion.sizes
            else tensor
            for name, tensor in checkpoint.tensors.items()
        }
        checkpoint = replace(checkpoint, tensors=tensors)
    has_experts = any(map(_EXPERT.search, checkpoint.tensors))
    if has_experts and (family := family_of(checkpoint.config)):
        model = model_of(family, checkpoint.config, checkpoint)
        require_counted_experts(Places.of(model, checkpoint))
    return checkpoint


def _with_rank_order(checkpoint: Checkpoint) -> Checkpoint:
    """Note on each tensor that was joined without sections how many shards lie end to end.

    If it turns out to be fused, each of them has its share of every branch.
    """
    tensors = dict(checkpoint.tensors)
    for name, placement in checkpoint.placements.items():
        if (axis := placement.main_cut) is not None and not placement.sections:
            parts = placement.mesh.parts(placement.shard[axis])
            tensors[name] = replace(tensors[name], fusion=Fusion(axis, (), (), parts))
    return replace(checkpoint, tensors=tensors)
