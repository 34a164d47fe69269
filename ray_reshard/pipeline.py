"""From a source's URL to the files of a target. No stage reads a weight or calls an earlier one."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import structs

from ray_reshard.core.checkpoint import CARD, Checkpoint
from ray_reshard.core.collector import without_collection
from ray_reshard.core.errors import LayoutError, UnsupportedError, UsageError
from ray_reshard.core.omissions import recorded, silenced
from ray_reshard.core.shard import FileImage
from ray_reshard.core.sources import State
from ray_reshard.core.training import NO_STATE, OptimizerState
from ray_reshard.discovery.side_files import MODULES
from ray_reshard.frameworks.framework import EncodingRequest, Request, Writer, load
from ray_reshard.model.bind import Weights
from ray_reshard.options import Options
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.stages import moving_average, optimizer
from ray_reshard.stages.checking import checked
from ray_reshard.stages.combining import combined, taken_apart
from ray_reshard.stages.editing import edited
from ray_reshard.stages.exporting import exported, sharded
from ray_reshard.stages.importing import imported
from ray_reshard.stages.inputs import Inputs, Sources, listed, read_inputs
from ray_reshard.stages.reading import base_reader, given_family, read, refuse_idle_base, request_of
from ray_reshard.stages.writing import file_images, require_room_to_cut
from ray_reshard.storage.urls import PathOrUrl, locate

if TYPE_CHECKING:
    from ray_reshard.core.encoding import Encoding


@dataclass(frozen=True, slots=True)
class Conversion:
    source: Checkpoint
    writer: Writer
    arrangement: Arrangement
    images: list[FileImage]
    optimizer: OptimizerState
    left_out: dict[str, list[str]] = field(default_factory=dict)


class Base(NamedTuple):
    """What a target is compared with. A job writes a whole step against none."""

    location: str | None
    storage: dict[str, Any] | None = None

    @staticmethod
    def of(options: Options, dst: PathOrUrl | None) -> "Base":
        """Return that of --base. In the target's bucket, the target's keys may be the only ones."""
        if options.base is None:
            raise UsageError(
                f"--to {options.format} stores what has changed since another step. Name that step "
                "with --base."
            )
        is_beside = str(dst).split("/")[:3] == options.base.split("/")[:3]
        return Base(
            options.base, options.source_storage or (options.target_storage if is_beside else None)
        )


@without_collection()
def lay_out(
    src: Sources,
    options: Options,
    *,
    predict: bool = True,
    write: bool = True,
    apart: bool = False,
) -> Conversion:
    """With `apart`, each rank will see only the files of its own node."""
    request = request_of(options, averages=len(listed(src)) > 1 or bool(options.method))
    with recorded() as omissions:
        inputs = read_inputs(src, request, predict=predict)
        conversion = lay_out_inputs(inputs, request, write=write, apart=apart)
    return replace(conversion, left_out=omissions.names)


@without_collection()
def lay_out_inputs(
    inputs: Inputs, request: Request, *, write: bool, apart: bool = False
) -> Conversion:
    """Run the stages after reading. The same inputs may be laid out for several requests."""
    if any(MODULES in adapter.side_files for adapter in inputs.adapters):
        from ray_reshard.stages.components import with_trained_modules

        inputs = with_trained_modules(inputs, request.options.strengths)
    if any(source.components for source in inputs.sources):
        return _with_components(inputs, request, write=write, apart=apart)
    return _one_model(inputs, request, write=write, apart=apart)


def _one_model(inputs: Inputs, request: Request, *, write: bool, apart: bool = False) -> Conversion:
    source = inputs.sources[0]
    tuned = len(inputs.sources) - inputs.has_base
    sources = [moving_average.before_selection(each, request) for each in inputs.sources[:tuned]]
    sources += inputs.sources[tuned:]
    chosen, request, state = optimizer.prepare(sources, request, moving_average.selected)
    weights, request = _imported(chosen, inputs, request)
    weights = edited(weights, request, inputs.template)
    weights = exported(checked(weights, request), request)
    if write:
        weights = _with_model_card(weights, inputs, request)
        require_room_to_cut(weights.checkpoint, request.degrees.get("fsdp", 1), request.writer)
    arrangement, state = optimizer.finish(source, state, weights, request, sharded)
    images = []
    if write:
        images = file_images(request.writer, arrangement, request.options.shard_bytes, apart=apart)
    return Conversion(source, request.writer, arrangement, images, state)


def _with_model_card(weights: Weights, inputs: Inputs, request: Request) -> Weights:
    is_new = (request.edits_model or request.averages) and not request.writer.takes_adapter
    if not (is_new and CARD in weights.checkpoint.side_files):
        return weights
    from ray_reshard.stages.model_card import with_model_card

    return replace(weights, checkpoint=with_model_card(weights.checkpoint, inputs, request.options))


def _with_components(inputs: Inputs, request: Request, *, write: bool, apart: bool) -> Conversion:
    from ray_reshard.stages import components

    source, parts = inputs.sources[0], components.inputs_by_path(inputs)
    requests = components.requests_for(source, request)
    if source.tensors:
        whole = _one_model(inputs, request, write=write, apart=apart)
    else:
        files = components.files_of_pipeline(source) if write else []
        whole = Conversion(source, request.writer, Arrangement.on_one_rank(source), files, NO_STATE)
    if source.tensors and not write:  # What a rank loads is the main model.
        return whole
    arrangement, images = whole.arrangement, whole.images
    for path, own in parts.items():
        part = _one_model(own, requests[path], write=write)
        arrangement = components.with_component(arrangement, path, part.arrangement)
        images = [*components.files_of_component(path, part.images), *images]
    return replace(whole, arrangement=arrangement, images=sorted(images, key=lambda i: i.marker))


def _imported(
    chosen: list[Checkpoint], inputs: Inputs, request: Request
) -> tuple[Weights, Request]:
    """Return the one model that the inputs make, and the request with what they settled."""
    parts, request = taken_apart(chosen, inputs, request)
    models = [(imported(checkpoint, request), own) for checkpoint, own in parts]
    return combined(models, inputs, request), request


@without_collection()
def encoding_of(
    conversion: Conversion,
    src: Sources,
    options: Options,
    target_url: str,
    base: Base,
    earlier_files: dict[str, int],
    *,
    predict: bool = True,
) -> "Encoding":
    """Return how a target is written that says what has changed since a base."""
    url, stored = "", None
    of_base = structs.replace(options, base=None, source_storage=base.storage)
    if base.location is not None:
        url = locate(base.location, base.storage)[1]
    reader = base_reader(url, of_base, predict=predict)
    if url:
        url, stored = reader.to_compare_with(url)

    def without_optimizer() -> Checkpoint:
        with silenced():
            return read(listed(src)[0], options, given_family(options), predict=True)

    def converted_base() -> Checkpoint | None:
        alike = structs.replace(of_base, adapter=None, adapter_scale=None, weights=None)
        with suppress(LayoutError, UnsupportedError, UsageError), silenced():
            return lay_out(url, alike, predict=predict, write=False).arrangement.checkpoint
        return None

    request = EncodingRequest(
        source=conversion.source,
        checkpoint=conversion.arrangement.checkpoint,
        images=conversion.images,
        base=stored,
        base_url=url,
        bases=reader,
        target_url=target_url,
        earlier_files=earlier_files,
        source_without_optimizer=without_optimizer,
        converted_base=converted_base,
    )
    encoding: Encoding = load(conversion.writer.function)(request)
    return encoding


@without_collection()
def open_source(
    src: PathOrUrl | State,
    options: Options,
    *,
    predict: bool = True,
    optimizer: bool = False,
    needs_base: bool = True,
) -> Checkpoint:
    """Only read, for the commands that show a source as it is stored.

    Without `needs_base`, --base may be meant for another source of the same command.
    """
    (src,) = listed([src])
    source = read(src, options, request_of(options).family, predict=predict, optimizer=optimizer)
    if needs_base:
        refuse_idle_base(options, [source])
    if source.components and not source.tensors:
        from ray_reshard.stages.components import flattened

        source = flattened(source)
    return replace(source, comparisons=[*source.comparisons, *source.training.proofs])
