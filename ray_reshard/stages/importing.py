"""The import stage: from stored tensors to the parameters of a model, where a model is needed."""

import re
from dataclasses import replace

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import LayoutError, UnsupportedError, some_names
from ray_reshard.core.wrappers import PREFIXES
from ray_reshard.frameworks.framework import MODEL_AXES, Naming, Request, load
from ray_reshard.frameworks.registry import NAMINGS, added
from ray_reshard.model.bind import Weights, bind
from ray_reshard.model.building import model_of
from ray_reshard.model.check import require_numbers
from ray_reshard.model.composite import part_alone, put_into, refuse_text_alone
from ray_reshard.model.family import Family, family_of
from ray_reshard.model.forms import (
    with_experts_apart,
    with_experts_stacked,
    with_records_split,
    with_stored_branches,
)
from ray_reshard.model.naming import (
    Match,
    beside_its_head,
    out_of_training_state,
    recognise,
    with_file_names,
    with_published_names,
)
from ray_reshard.model.placing import Places
from ray_reshard.model.reconcile import with_true_config
from ray_reshard.model.saving import as_whole_model, with_added_tokens
from ray_reshard.model.structure import Model
from ray_reshard.ops.apply import apply
from ray_reshard.stages.checking import require_model
from ray_reshard.stages.quantising import with_packed_as_floats


def imported(checkpoint: Checkpoint, request: Request) -> Weights:
    writer = request.writer
    is_bound = request.edits_model or (
        _needs_model(request) and not request.keeps_names(checkpoint)
    )
    is_whole = is_bound and request.takes_model
    if (plain := with_packed_as_floats(checkpoint, request, for_model=is_bound)) is None:
        weights = replace(bind(checkpoint, request.family, by_base=is_whole), model=None)
    else:
        weights = _bound(plain, request) if is_bound else Weights(plain)
    _require_own_names(weights)
    if writer.accept:
        load(writer.accept)(weights, request)
    if not is_whole:
        return weights
    refuse_text_alone(weights.checkpoint, weights.match)
    weights = as_whole_model(weights, with_state=writer.trains or not writer.takes_model)
    weights = with_true_config(weights)
    # A fault of the source is to be named as such, and not as one of what is made from it.
    if not request.writes_model or request.changes_model:
        require_model(weights, request, warn=not request.writes_model)
    return weights


def _needs_model(request: Request) -> bool:
    options = request.options
    asked = options.fuse is not None or options.keep_vocab or request.degrees.keys() & MODEL_AXES
    return bool(request.takes_model or request.family or asked)


def _bound(checkpoint: Checkpoint, request: Request) -> Weights:
    """Give tensors the names and forms of their model's files, wrappers aside, and bind them."""
    options, given = request.options, request.family
    require_numbers(checkpoint)
    checkpoint = from_framework_names(replace(checkpoint, keeps_padding=options.keep_vocab), given)
    if request.takes_model:
        checkpoint = with_published_names(out_of_training_state(checkpoint))
    if options.part is not None or options.into is not None:
        base = checkpoint.base() if checkpoint.base and options.into else None
        checkpoint = _with_usual_branches(checkpoint, None, request)
        checkpoint = part_alone(checkpoint, options.part) if options.part else checkpoint
        checkpoint = replace(put_into(checkpoint, base) if base else checkpoint, base=None)
    weights = _under_file_names(bind(checkpoint, given, by_base=request.takes_model), request)
    checkpoint, model = weights.checkpoint, weights.model
    if model is not None:
        checkpoint = with_experts_apart(
            model.family, apply(checkpoint, model.family.transforms, model.name)
        )
        if not any(map(model.find, checkpoint.tensors)):
            for naming in (each for each in added(Naming) if _marked(each, checkpoint)):
                checkpoint = load(naming.function)(checkpoint, given)
        checkpoint = with_experts_stacked(model, checkpoint)
    if request.takes_model or request.edits_model:
        is_same = checkpoint.tensors is weights.checkpoint.tensors
        checkpoint = _with_usual_branches(checkpoint, given, request, model if is_same else None)
    if checkpoint.tensors is weights.checkpoint.tensors:
        return weights.holding(checkpoint)
    if request.takes_model:  # Branches that were fused have only now got their own names.
        checkpoint = with_published_names(checkpoint)
    return bind(checkpoint, given, by_base=request.takes_model)


def _under_file_names(weights: Weights, request: Request) -> Weights:
    """Rename a live model's tensors, and take off any wrapper that a family would not know."""
    checkpoint, match = weights.checkpoint, weights.match
    if match is None or match.rivals:
        return weights
    if (moved := beside_its_head(checkpoint, match)) is not checkpoint:
        weights = weights.bound_anew(moved)
        checkpoint, match = moved, weights.match or match
    if request.options.keep_vocab:
        weights = weights.holding(with_added_tokens(checkpoint, match))
        checkpoint, match = weights.checkpoint, weights.match or match
    wrapper = match.wrapper if request.takes_model or match.wrapper in PREFIXES else ""
    if not match.in_memory and wrapper == match.wrapper:
        return weights
    checkpoint = with_file_names(checkpoint, match, wrapper)
    model = weights.model and model_of(weights.model.family, checkpoint.config, checkpoint)
    known = frozenset(
        wrapper + match.spec.to_files(name.removeprefix(match.wrapper)) for name in match.known
    )
    return Weights(checkpoint, model, Match(match.spec, wrapper, False, known))


def _with_usual_branches(
    checkpoint: Checkpoint, given: Family | None, request: Request, model: Model | None = None
) -> Checkpoint:
    """Fuse and part branches as the model's files do, whatever the source did."""
    family = given or family_of(checkpoint.config)
    # What the user's own transforms fused, in a model that we do not know, is meant to stay so.
    if family or not request.options.transforms or request.edits_model:
        apart = with_records_split(checkpoint)
        checkpoint, model = apart, model if apart is checkpoint else None
    if family is None:
        return checkpoint
    return with_stored_branches(
        model or model_of(family, checkpoint.config, checkpoint), checkpoint
    )


def _require_own_names(weights: Weights) -> None:
    """Refuse what a borrowed family has made of a model whose own family lacks such tensors."""
    checkpoint, model = weights.checkpoint, weights.model
    own = family_of(checkpoint.config)
    if model and own and model.family is not own and model.family.is_listed:
        found = Places.of(model_of(own, checkpoint.config, checkpoint), checkpoint)
        apart = [name for name, place in found.places.items() if place.block.is_unstacked]
        strays = found.unknown + ([] if checkpoint.parameters.quantised else apart)
        if names := [name for name in strays if model.find(name)]:
            raise LayoutError(
                f"With {model.name}, {checkpoint.url} would have {some_names(names, 2)}, "
                f"which a {own.lineage[0]} model cannot load. Drop --model."
            )


def from_framework_names(checkpoint: Checkpoint, given: Family | None) -> Checkpoint:
    """Undo a trainer's own names and forms, if the checkpoint has any."""
    naming, mesh = naming_of(checkpoint, given or family_of(checkpoint.config)), checkpoint.mesh
    # Tensor parallelism pads the vocabulary. FSDP and ZeRO never do.
    may_be_padded = bool(naming and naming.pads) or bool(mesh and mesh.axes.get("tp", 1) > 1)
    if naming:
        checkpoint = load(naming.function)(checkpoint, given)
    return replace(checkpoint, may_be_padded=may_be_padded)


def _marked(naming: Naming, checkpoint: Checkpoint) -> str | None:
    if naming.side_file and naming.side_file not in checkpoint.side_files:
        return None
    return next(filter(re.compile(naming.marks).match, checkpoint.tensors), None)


def naming_of(checkpoint: Checkpoint, family: Family | None) -> Naming | None:
    """Names that look like a framework's are the family's own, if it lists or renames them."""
    if (stated := checkpoint.naming) is not None:
        if naming := NAMINGS.get(stated) or next(
            (n for n in added(Naming) if n.name == stated), None
        ):
            return naming
        raise UnsupportedError(
            f"{checkpoint.url} names its tensors as {stated[:40]!r} does, which is no framework "
            "that is installed. Use --to safetensors."
        )
    if family and family.transforms:
        return None
    for naming in NAMINGS.values():
        name = _marked(naming, checkpoint)
        if name and not _is_own(name, checkpoint, family):
            return naming
    return None


def _is_own(name: str, checkpoint: Checkpoint, family: Family | None) -> bool:
    if family and model_of(family, checkpoint.config, checkpoint).find(name):
        return True
    match = recognise(checkpoint)
    return match is not None and name in match.known
