"""The edits that join checkpoints: an adapter with its base, and several into their mean."""

import logging
from dataclasses import replace

from ray_reshard.compute.adapters.files import CONFIG, SUBFOLDER, WEIGHTS, required_settings
from ray_reshard.compute.adapters.merging import Merge, UnmatchedError
from ray_reshard.compute.adapters.names import (
    Adapter,
    adapter_names,
    holds_base,
    plain,
    trained_names,
)
from ray_reshard.compute.adapters.settings import Settings, parse_settings
from ray_reshard.compute.adapters.tying import Ends, untied
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import DType
from ray_reshard.core.errors import UnsupportedError, some_names
from ray_reshard.core.tokenizer import with_trained_files
from ray_reshard.model.bind import Weights
from ray_reshard.model.naming import recognise, type_of, with_file_names, with_memory_names
from ray_reshard.model.spec import Spec, spec_of_type
from ray_reshard.model.structure import Model
from ray_reshard.ops.changes import renamed, without

log = logging.getLogger(__name__)

Trained = tuple[Adapter, Settings]


def parted(checkpoint: Checkpoint, beside: Checkpoint | None) -> tuple[Checkpoint, Trained]:
    """Return a trainer's checkpoint as a plain model, and the adapter that it held."""
    own = dict.fromkeys(adapter_names(checkpoint))
    if beside is not None:
        return checkpoint, of_saved(beside)
    if not own:
        raise UnsupportedError(
            f"--merge-lora finds no adapter in {checkpoint.url}: no tensor has peft's lora_A or "
            "lora_B in its name. For an adapter in another folder, use --adapter."
        )
    adapter = Adapter.of_saved(checkpoint.url, {name: checkpoint.tensors[name] for name in own})
    if not holds_base(checkpoint):
        base = (checkpoint.adapter_config or {}).get("base_model_name_or_path")
        raise UnsupportedError(
            f"{checkpoint.url} holds an adapter without its base{f', {base!r}' if base else ''}. "
            f"Convert the base, with --adapter {checkpoint.url}."
        )
    settings = parse_settings(required_settings(checkpoint), checkpoint.url, with_base=True)
    base = renamed(without(checkpoint, own), plain)
    if left := base.parameters.adapters:
        raise UnsupportedError(
            f"{checkpoint.url} has {some_names(left)}, which peft does not name so."
        )
    return base, (adapter, settings)


def of_saved(checkpoint: Checkpoint) -> Trained:
    settings = parse_settings(required_settings(checkpoint), checkpoint.url, with_base=False)
    tensors = {name: checkpoint.tensors[name] for name in trained_names(checkpoint, settings.bias)}
    if not (adapter := Adapter.of_saved(checkpoint.url, tensors)).factors:
        raise UnsupportedError(f"{checkpoint.url} has no tensor that peft names lora_A or lora_B.")
    return replace(adapter, saved_with=checkpoint), settings


def _without_adapter_files(checkpoint: Checkpoint) -> Checkpoint:
    names = (CONFIG, f"{SUBFOLDER}/", *WEIGHTS)
    return replace(
        checkpoint,
        side_files={
            name: file for name, file in checkpoint.side_files.items() if name not in names
        },
        skipped={name: why for name, why in checkpoint.skipped.items() if name not in names},
    )


def merged(weights: Weights, trained: Trained, dtype: DType | None) -> Weights:
    """An adapter has the names of the live model, which need not be those of its files."""
    base, model, match = _without_adapter_files(weights.checkpoint), weights.model, weights.match
    adapter, settings = trained
    match = match if match and match.spec.entries else None
    base = with_trained_files(base, adapter.saved_with) if adapter.saved_with else base

    def is_turned(name: str) -> bool | None:
        parameter = weights.parameter(name)
        # peft takes a stack for outputs by inputs, unless its module says otherwise.
        is_told = parameter.kind != "experts" or (
            model and model.scope.truth("declares_transposed")
        )
        return parameter.is_transposed if is_told else None

    ends = _ends(base, model)
    apart = ends.apart(base)
    tied = [apart.tensors[name] for name in ends.tied.values()]
    try:
        made = Merge(apart, adapter, settings, is_turned, tied).tensors(dtype)
    except UnmatchedError:
        if match is None:
            raise
        ends = _ends(base := with_file_names(base, match), model)
        live = with_memory_names(apart := ends.apart(base), match.spec)
        changes = Merge(live, adapter, settings, is_turned, tied).tensors(dtype)
        live = replace(live, tensors=live.tensors | changes)
        back = with_file_names(live, replace(match, wrapper="", in_memory=True)).tensors
        stored = {match.spec.in_files.respelled(name): name for name in apart.tensors}
        back = {stored.get(name, name): tensor for name, tensor in back.items()}
        if lost := [name for name in apart.tensors if name not in back]:
            raise UnsupportedError(
                f"{base.url} has {some_names(lost)}, which transformers would not save so. "
                "Convert it with --to hf first."
            ) from None
        for name in back.keys() - apart.tensors.keys():
            if any(map(back[name].has_same_pieces, changes.values())):
                raise UnsupportedError(
                    f"{adapter.url} changes {name!r}, which {base.url} shares with another module. "
                    "Merge it with peft's merge_and_unload(), which changes both."
                ) from None
        made = {n: back[n] for n, t in apart.tensors.items() if not back[n].has_same_pieces(t)}
    checkpoint = ends.with_changes(base, made, adapter, stays_tied=settings.ensure_weight_tying)
    return weights.bound_anew(checkpoint)


def _ends(base: Checkpoint, model: Model | None) -> Ends:
    """Without a family, the table of transformers' types knows what is tied."""
    match, entry = None if model else recognise(base), type_of(base)
    if not (match and entry):
        return Ends.of(base, model)

    def ties(of: Spec) -> dict[str, str]:
        listed = of.ties if match.in_memory else of.ties_in_files
        named = ((match.wrapper + copy, match.wrapper + first, at) for copy, first, at in listed)
        return {
            copy: first
            for copy, first, holds in named
            if holds or (holds is None and copy not in base.tensors)
        }

    tied = ties(match.spec)
    stored = {first for copy, first in tied.items() if base.tensors.keys() & {copy, first}}
    left = ties(spec_of_type(entry, match.spec.architecture, untied(base.config or {})))
    tied = {copy: first for copy, first in tied.items() if first in stored}
    return Ends(tied, can_part=not tied.keys() & left.keys())
