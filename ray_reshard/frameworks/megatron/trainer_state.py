"""What a target gives the trainer beside the tensors: the common state, files and flags."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray_reshard.containers.pickles.objects import Instance
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.training import state_would_be_lost
from ray_reshard.core.units import counted
from ray_reshard.frameworks.megatron import (
    flags,
    muon,
    optimizer,
    param_groups,
    run_config,
    storing,
    tracker,
)
from ray_reshard.frameworks.megatron import keys as megatron
from ray_reshard.frameworks.megatron.common import KEPT_ARGUMENTS, namespace, with_common
from ray_reshard.frameworks.megatron.keys import ARGUMENTS, COMMON_FILE, OBJECT_MARK, Key
from ray_reshard.ops.changes import renamed, without
from ray_reshard.ops.resuming import TrainingState

KEY_OPTIONS = ("non_homogeneous_layers", "singleton_local_shards")
_DEGREES = {"tp": "tensor", "pp": "pipeline", "ep": "expert"}
_EP, _EXPERT_TP = "expert_model_parallel_size", "expert_tensor_parallel_size"
_MASTERS = ("optimizer.state.param.", "optimizer.state.fp32_param.")
# The trainer holds these against its own, and fails on `args` that lack them.
_COMPARED = ("num_layers", "hidden_size", "num_attention_heads")
Degrees = Mapping[str, int]


def for_own_run(checkpoint: Checkpoint, saved: dict[str, Any], degrees: Degrees) -> Checkpoint:
    """Megatron's own run, with the arguments that it `saved`. Without --ep, it keeps its EP."""
    skipped = {n: why for n, why in checkpoint.skipped.items() if why != megatron.ONLY_IN_COMMON}
    tensors = {name: _in_float32(name, tensor) for name, tensor in checkpoint.tensors.items()}
    checkpoint = replace(checkpoint, skipped=skipped, tensors=tensors)
    state, changed = checkpoint.training.common, _degree_flags(degrees)
    apart = was_apart = optimizer.has_expert_optimizer(state)
    advice = "Resume with the run's own flags"
    if was_apart and "ep" not in degrees and not (degrees and saved.get(_EP) == 1):
        changed.pop(_EP, None)
        advice = f"The run's optimizers fit its EP. To resume at EP 1, add --ep 1. {advice}"
    elif degrees:
        changed |= _expert_flags(checkpoint, degrees)
        apart = _has_expert_optimizer(changed)
    if apart != was_apart and optimizer.can_regroup(state):
        checkpoint = renamed(checkpoint, lambda name: name[name.find(Key.of(name).state) :])
        checkpoint = with_common(checkpoint, _regrouped(checkpoint, state, apart=apart))
    elif COMMON_FILE not in checkpoint.opaque:
        checkpoint = with_common(checkpoint, state)
    if degrees:
        checkpoint, padding = _padding(checkpoint, degrees)
        changed |= padding
    is_recut = degrees and degrees.get("tp", 1) != saved.get("tensor_model_parallel_size")
    if is_recut and saved.get("muon_tp_mode") == "blockwise" and muon.is_muon({}, saved):
        checkpoint = checkpoint.differing(
            "With --muon-tp-mode blockwise, each rank orthogonalises its own part of a matrix, so "
            "Muon's updates will differ at another TP."
        )
    return checkpoint.advising(
        f"{advice}{', and ' if degrees else '.'}{flags.command_line(changed)}"
    )


def for_restacked_run(
    checkpoint: Checkpoint, saved: dict[str, Any], degrees: Degrees
) -> Checkpoint:
    """A run of Megatron-FSDP, which goes on with the distributed optimizer instead."""
    state, values = checkpoint.training.common, checkpoint.values
    content = {key: True for key in KEY_OPTIONS if values.get(f"content_metadata.{key}")}
    state = state | {"content_metadata": state["content_metadata"] | content}
    values = values | {name: [None] for name in storing.extra_states(checkpoint.tensors)}
    checkpoint = for_own_run(with_common(replace(checkpoint, values=values), state), saved, degrees)
    return checkpoint.advising(
        "Drop the flags of Megatron-FSDP, and add --ckpt-format torch_dist --no-load-rng. "
        f"{checkpoint.training.advice}"
    )


def _expert_flags(checkpoint: Checkpoint, degrees: Degrees) -> dict[str, Any]:
    """At EP 1 the expert TP decides how many optimizers there are. Biases allow only one of 1."""
    if degrees.get("ep", 1) > 1 or not any(megatron.EXPERTS in name for name in checkpoint.tensors):
        return {}
    return {_EXPERT_TP: 1 if _has_expert_biases(checkpoint) else degrees.get("tp", 1)}


def _has_expert_optimizer(arguments: dict[str, Any]) -> bool:
    tp = arguments.get("tensor_model_parallel_size", 1)
    return bool(arguments.get(_EP, 1) > 1 or arguments.get(_EXPERT_TP, tp) != tp)


def _has_expert_biases(checkpoint: Checkpoint) -> bool:
    return any(megatron.EXPERTS in name and ".bias" in name for name in checkpoint.tensors)


def _padding(checkpoint: Checkpoint, degrees: Degrees) -> tuple[Checkpoint, dict[str, Any]]:
    """Return the flag that keeps the vocabulary's rows, since padding takes part in the softmax."""
    rows, tp = param_groups.vocabulary_of(checkpoint), degrees.get("tp", 1)
    if not rows:
        return checkpoint, {}
    if added := -rows % tp:
        checkpoint = checkpoint.differing(
            f"TP {tp} does not divide the vocabulary of {rows:,}, so Megatron adds "
            f"{counted(added, 'row')} of padding to its softmax, and the loss will be slightly "
            "higher. No flag prevents that, but a --tp that divides it does."
        )
    return checkpoint, {"padded_vocab_size": rows + added}


def _in_float32(name: str, tensor: Tensor) -> Tensor:
    """--dtype is for the weights: the trainer keeps its optimizer in float32 whatever they are."""
    is_cast = Key.of(name).state and (tensor.pieces.stored == BY_NAME["float32"].code).all()
    return replace(tensor, dtype=BY_NAME["float32"]) if is_cast else tensor


def _regrouped(checkpoint: Checkpoint, state: dict[Any, Any], *, apart: bool) -> dict[Any, Any]:
    return optimizer.regrouped(state, apart=apart, biases=_has_expert_biases(checkpoint))


def _degree_flags(degrees: Degrees) -> dict[str, Any]:
    named = {f"{name}_model_parallel_size": degrees.get(axis, 1) for axis, name in _DEGREES.items()}
    return named if degrees else {}


def for_imported_model(
    checkpoint: Checkpoint, model: flags.Description, source: TrainingState, degrees: Degrees
) -> Checkpoint:
    """A model from elsewhere. With optimizer state it resumes, and else it is a release."""
    resumes = has_state(checkpoint)
    checkpoint, padding = _padding(checkpoint.differing(*model.differences), degrees)
    printed = model.arguments | model.dropout | padding | _degree_flags(degrees)
    args = model.arguments | {"no_save_rng": True, "no_save_optim": not resumes}
    files, state = {}, {}
    if model.is_whole:
        files[run_config.NAME] = run_config.written(model.arguments, has_optimizer=resumes)
    if resumes:
        resumption, samples = param_groups.resumption(source), source.run.samples or 0
        checkpoint, state = checkpoint.differing(*resumption.differences), resumption.common_state
        if "optimizer" in resumption.grouping:
            choice = muon.choice_of_weights(checkpoint)
            args, printed = args | choice, printed | choice
        args |= {"consumed_train_samples": samples} | resumption.grouping
        files[tracker.TRAIN_STATE] = tracker.train_state(state["iteration"], samples)
        if _has_expert_optimizer(printed):
            state = _regrouped(checkpoint, state, apart=True)
    printed |= resumption.flags if resumes else {"finetune": True}
    literals = {name: checkpoint.literal(name, data) for name, data in files.items()}
    checkpoint = _with_new_common_state(checkpoint, args, state, literals)
    advice = f"The trainer's flags: {flags.command_line(printed)}"
    if printed.get("num_experts") and degrees.get("tp", 1) > 1:
        advice = f"To train experts at a TP above 1, add --sequence-parallel. {advice}"
    return checkpoint.advising(advice)


def has_state(checkpoint: Checkpoint) -> bool:
    """Whether it has moments. Master weights alone are nothing that the trainer resumes from."""
    states = (Key.of(name).state for name in checkpoint.tensors)
    return any(state and state not in _MASTERS for state in states)


def for_own_weights(checkpoint: Checkpoint, saved: dict[str, Any], degrees: Degrees) -> Checkpoint:
    """Keep Megatron's own weights, and how to read them. From a release, a new run starts."""
    if has_state(checkpoint):
        reason = "the source has lost the trainer's common state, with the step and the groups"
        raise state_would_be_lost(checkpoint.url, reason)
    masters = {name: state for name in checkpoint.tensors if (state := Key.of(name).state)}
    left = {f"{state}*": "a release starts a new run" for state in masters.values()}
    checkpoint = replace(without(checkpoint, masters), skipped=checkpoint.skipped | left)
    files = checkpoint.training.files
    kept = {name: data for name, data in files.items() if name != tracker.TRAIN_STATE}
    args = (checkpoint.training.common or {}).get(ARGUMENTS) or saved
    checkpoint, padding = _padding(_with_new_common_state(checkpoint, args, {}, kept), degrees)
    words = flags.command_line(_degree_flags(degrees) | padding | {"finetune": True})
    return checkpoint.advising(f"Start with the run's own flags, and {words}")


def _with_new_common_state(
    checkpoint: Checkpoint, args: Any, state: dict[str, Any], files: dict[str, Tensor]
) -> Checkpoint:
    """Of the source's values, only those stay that belong to a module."""
    old = checkpoint.values
    values = {name: [None] for name in storing.extra_states(checkpoint.tensors)}
    values |= {name: value for name, value in old.items() if _is_extra_state(name)}
    opaque = {name: item for name, item in checkpoint.opaque.items() if _is_extra_state(name)}
    left_out = [
        name
        for name in (*old, *checkpoint.opaque)
        if not _is_extra_state(name)
        if not name.startswith(("content_metadata", "common", "checkpoint_version", "iteration"))
    ]
    reason = "Megatron has no place for them" if state else "a release starts a new run"
    skipped = dict.fromkeys([name for name in left_out if name != ARGUMENTS], reason)
    content = {key: True for key in KEY_OPTIONS if old.get(f"content_metadata.{key}")}
    if type(args) is not Instance and all(name in args for name in _COMPARED):
        args = namespace(args)
    common = {ARGUMENTS if type(args) is Instance else KEPT_ARGUMENTS: args}
    common |= {"checkpoint_version": 3.0, "iteration": 0, **state}
    common["content_metadata"] = content | state.get("content_metadata", {})
    checkpoint = replace(
        checkpoint,
        values=values | {ARGUMENTS: old.get(ARGUMENTS, {}), "iteration": common["iteration"]},
        opaque=opaque,
        skipped=checkpoint.skipped | skipped,
        training=replace(checkpoint.training, files=files),
    )
    return with_common(checkpoint, common)


def _is_extra_state(name: str) -> bool:
    return f"_extra_state{OBJECT_MARK}" in name
