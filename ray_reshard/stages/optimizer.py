"""Deciding whether the optimizer's state goes to the target, and refusing to lose it unasked.

The pipeline calls `prepare` before the model is imported, and `finish` to shard the result.
"""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import some_names
from ray_reshard.core.omissions import leave_out_routinely
from ray_reshard.core.optimizer import average_prefix, cannot_follow, is_optimizers
from ray_reshard.core.patterns import FirstMatch
from ray_reshard.core.sources import ZEROS
from ray_reshard.core.training import NO_STATE, OptimizerState, Run, state_would_be_lost
from ray_reshard.discovery.side_files import NOT_THE_MODELS
from ray_reshard.frameworks.framework import Request, load
from ray_reshard.frameworks.registry import FRAMEWORKS
from ray_reshard.model.bind import Weights
from ray_reshard.model.family import family_of
from ray_reshard.model.naming import type_of
from ray_reshard.ops.changes import without
from ray_reshard.ops.resuming import without_values
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.stages.importing import naming_of

log = logging.getLogger(__name__)

# A file, a folder or a pickled entry that a reader passed over. Those of --config begin with a URL.
_UNREAD = re.compile(
    r"(?i)(?!/|.*://)(.*\.pdopt|(.*[/_.-])?optim(izer)?s?"
    r"(([_.-].*)?\.(pth?|bin|pkl|ckpt|safetensors)|(_\w+)?/|(_\d+|_states?|_state_dict)?))"
)
# State that is not read has no names, so --exclude is held against the usual ones.
_USUAL_NAMES = ("optimizer.state.exp_avg.", "optim.state.", ".weight.exp_avg")
_LEFT_OUT = "the options leave it out"
_NO_KNOWN_FORM = "it does not name the weights that its state belongs to"
_KEPT = OptimizerState(in_source=True, in_target=True)


def in_source(source: Checkpoint) -> OptimizerState:
    """Tell whether a source has state, and if so why it is not read."""
    reason = source.training.unread
    if reason is None and not _state_tensors(source):
        unread = (
            f"{name!r} is not read, as {_NO_KNOWN_FORM if why == NOT_THE_MODELS else why}"
            for name, why in _unread(source).items()
        )
        if (reason := next(unread, None)) is None:
            return OptimizerState(in_source=False)
    return OptimizerState(in_source=True, reason=reason)


def _unread(source: Checkpoint) -> dict[str, str]:
    return {
        name: why
        for name, why in source.skipped.items()
        if ("optim" in name.lower() or name.endswith(".pdopt")) and _UNREAD.fullmatch(name)
    }


def _state_tensors(checkpoint: Checkpoint) -> list[str]:
    """Return all of an optimizer's tensors but its counters, also those of no known weight."""
    states = checkpoint.parameters.of_optimizer
    return [
        name
        for name, tensor in checkpoint.tensors.items()
        if (
            not states[name].is_count if name in states else is_optimizers(name) and tensor.size > 1
        )
    ]


def _has_moments(checkpoint: Checkpoint) -> bool:
    """Neither master weights count, nor the zeros that a target puts in the moments' place."""
    states = checkpoint.parameters.of_optimizer
    return any(
        not (name in states and states[name].is_master)
        and (checkpoint.tensors[name].pieces.source != ZEROS).any()
        for name in _state_tensors(checkpoint)
    )


def _holds_state_of(source: Checkpoint, later: Checkpoint) -> bool:
    return _has_moments(later) if _has_moments(source) else bool(_state_tensors(later))


def prepare(
    sources: Sequence[Checkpoint],
    request: Request,
    select: Callable[[Checkpoint, Request], Checkpoint],
) -> tuple[list[Checkpoint], Request, OptimizerState]:
    """Apply the user's selection, and then take out state that the target is not to have.

    Return the sources, the request with the target's names settled, and what becomes of the state.
    """
    writer, drops = request.writer, request.options.drop_optimizer
    chosen = [select(_without_state(source) if drops else source, request) for source in sources]
    request = _with_live_names(sources[0] if drops else chosen[0], request)
    fates = [_fate(*pair, request) for pair in zip(sources, chosen, strict=True)]
    fate = next((fate for fate in fates if fate.in_source), NO_STATE)
    if _new_weights(request) or (writer.takes_model and not writer.trains):
        return list(map(_without_state, chosen)), request, fate
    checkpoint = chosen[0]
    if _state_tensors(checkpoint):
        proofs = checkpoint.training.proofs
        checkpoint = replace(checkpoint, comparisons=[*checkpoint.comparisons, *proofs])
        if _is_rewritten(checkpoint, request):
            _require_movable(checkpoint, request)
            # Read from the source, since the user's renames do not reach the groups' lists.
            checkpoint = checkpoint.with_training(run=_read_run(sources[0]))
    return [checkpoint], request, fate


def _new_weights(request: Request) -> str | None:
    """Return why the target's weights are not those that were trained, if so."""
    options = request.options
    if request.averages or options.ema:
        return "no optimizer knows the averaged weights"
    if options.adapter or options.merge_lora:
        return "no optimizer knows the merged weights"
    return "no optimizer knows the rounded weights" if options.quantize else None


def _fate(source: Checkpoint, chosen: Checkpoint, request: Request) -> OptimizerState:
    """Refuse a training target that would go without the state, unless the user asks for that."""
    found, writer = in_source(source), request.writer
    if not found.in_source:
        return NO_STATE
    if found.reason:
        is_asked = request.options.drop_optimizer or _is_unselected(source, request)
    else:
        is_asked = not _holds_state_of(source, chosen)
    if writer.takes_model and not writer.trains:
        reason = f"--to {writer.name} holds the weights alone"
    else:
        reason = _new_weights(request) or found.reason or _LEFT_OUT * is_asked
    if reason and writer.trains and not is_asked:
        raise state_would_be_lost(source.url, reason, is_incomplete=source.training.is_incomplete)
    return OptimizerState(in_source=True, in_target=False, reason=reason) if reason else _KEPT


def _is_unselected(source: Checkpoint, request: Request) -> bool:
    """Whether --include or --exclude rules out state that is not read."""
    included, excluded = (
        FirstMatch([globs] if isinstance(globs, str) else globs)
        for globs in (request.options.include or ["*"], request.options.exclude)
    )
    names = (*_USUAL_NAMES, *_unread(source))
    is_excluded = any(excluded(name) is not None for name in names)
    return is_excluded or all(included(name) is None for name in names)


def _without_state(checkpoint: Checkpoint) -> Checkpoint:
    """Leave out the optimizer's tensors and settings."""
    states = checkpoint.parameters.of_optimizer
    tensors = dict.fromkeys([*states, *_state_tensors(checkpoint)])
    if len(tensors) == len(checkpoint.tensors):  # Later stages refuse a source with no weights.
        return checkpoint
    starts = tuple({s.before for s in states.values() if s.before.endswith("state.")})

    def is_state(name: str) -> bool:
        return is_optimizers(name) or name.startswith(starts) or _is_setting(name)

    tensors |= dict.fromkeys(n for n, t in checkpoint.tensors.items() if t.size == 1 if is_state(n))
    values = set(filter(is_state, [*checkpoint.values, *checkpoint.opaque]))
    if not (tensors or values):
        return checkpoint
    what = "the optimizer's state"
    leave_out_routinely([*tensors, *sorted(values)], f"they are {what}", kind=what)
    return without_values(without(checkpoint, tensors), values)


def _is_setting(name: str) -> bool:
    return ".param_groups." in f".{name}" and average_prefix(name) is None


def _with_live_names(checkpoint: Checkpoint, request: Request) -> Request:
    """Settle whether the weights need renaming, for a trainer that loads by a live model's names.

    Those that an optimizer was attached to have such names, whether we know their model or not.
    """
    options, writer = request.options, request.writer
    if not (writer.always_live or (options.names and writer.export_live)):
        return request
    states = [state for state in checkpoint.parameters.of_optimizer.values() if not state.is_count]
    is_live = states and not any(state.is_master for state in states)
    if naming_of(checkpoint, request.family or family_of(checkpoint.config)):
        renames = True
    elif is_live and not (request.averages or options.merge_lora):
        renames = bool(options.names and type_of(checkpoint))
    else:
        renames = bool(options.names or type_of(checkpoint))
    options = msgspec.structs.replace(options, names="state_dict" if renames else None)
    return replace(request, options=options, is_live=True)


def _is_rewritten(checkpoint: Checkpoint, request: Request) -> bool:
    """Whether the target's framework writes the run in its own way, and does not just copy it."""
    return (request.writer.takes_model or request.is_live) and not request.keeps_names(checkpoint)


def _require_movable(checkpoint: Checkpoint, request: Request) -> None:
    """Refuse state that cannot follow its weight: it is factored, numbered, or of no known kind."""
    states, tensors = checkpoint.parameters.of_optimizer, checkpoint.tensors
    for name, state in states.items() if request.writer.takes_model else ():
        if state.is_summary and tensors[name].shape != tensors[state.owner].shape:
            raise cannot_follow(name, state, f"rearranged for --to {request.writer.name}")
    named = {n for n, s in states.items() if s.owner in tensors or not s.owner.isdecimal()}
    if unknown := [name for name in _state_tensors(checkpoint) if name not in named]:
        reason = f"nothing says which weight {some_names(unknown, 3)} belongs to"
        raise state_would_be_lost(checkpoint.url, reason)


def _read_run(source: Checkpoint) -> Run | None:
    readers = (load(framework.saved_run) for framework in FRAMEWORKS if framework.saved_run)
    return next((run for read in readers if (run := read(source))), None)


def finish(
    source: Checkpoint,
    fate: OptimizerState,
    weights: Weights,
    request: Request,
    shard: Callable[[Weights, Request], Arrangement],
) -> tuple[Arrangement, OptimizerState]:
    """Shard the weights, and check that state which is to be kept has arrived."""
    _refuse_new_cuts(weights, request, shard)
    arrangement, writer = shard(weights, request), request.writer
    target = arrangement.checkpoint
    if fate.in_target and not _holds_state_of(source, target):
        if writer.trains and _has_moments(source):
            raise state_would_be_lost(source.url, _LEFT_OUT)
        fate = replace(fate, in_target=False, reason=_LEFT_OUT)
    elif fate.in_target and writer.export_live and not request.is_live:
        arrangement = replace(arrangement, checkpoint=_as_copied(source, target))
    if fate.reason not in (None, _LEFT_OUT) and writer.trains:
        log.warning("The optimizer's state is lost: %s.", fate.reason)
    differences = list(arrangement.checkpoint.training.differences)
    for sentence in differences:
        log.warning("%s", sentence)
    return arrangement, replace(fate, differences=differences)


def _refuse_new_cuts(
    weights: Weights, request: Request, shard: Callable[[Weights, Request], Arrangement]
) -> None:
    """State that sums up a whole weight, or its blocks, says nothing of a part of that weight."""
    checkpoint = weights.checkpoint
    summaries = {
        n: state for n, state in checkpoint.parameters.of_optimizer.items() if state.is_summary
    }
    if not summaries:
        return
    arrangement = shard(replace(weights, checkpoint=without(checkpoint, summaries)), request)
    for name, state in summaries.items():
        weight = arrangement.checkpoint.tensors.get(state.owner)
        if weight and any(0 < s.size < weight.size for _, s in arrangement.selections(state.owner)):
            raise cannot_follow(name, state, "cut anew")


def _as_copied(source: Checkpoint, target: Checkpoint) -> Checkpoint:
    """A run that stays in the source's own terms must list its groups under any new names."""
    if any(framework.name == source.format and framework.saved_run for framework in FRAMEWORKS):
        target = target.advising("For dcp.load to resume a live model, add --names state_dict.")
    if target.parameters.of_optimizer.keys() <= source.parameters.of_optimizer.keys():
        return target
    run = _read_run(source)
    return run.relist(target, run) if run and run.relist else target
