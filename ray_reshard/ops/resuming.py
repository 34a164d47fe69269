"""Taking a checkpoint apart for another trainer: weights, master weights, moments and groups."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ray_reshard.core.arrays import Ints, distinct
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import Computation, is_computed
from ray_reshard.core.errors import some_names
from ray_reshard.core.omissions import routine
from ray_reshard.core.optimizer import MASTER
from ray_reshard.core.sources import ZEROS
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.training import (
    ADAM,
    MUON,
    Member,
    Optimizer,
    ParamGroup,
    Run,
    role_of,
    state_would_be_lost,
    usual_step,
)
from ray_reshard.core.units import counted
from ray_reshard.core.wrappers import is_training_state
from ray_reshard.ops.changes import renamed, without

Moments = dict[str, dict[str, Tensor]]
"""By parameter and kind."""

_KINDS = {"Adam": ADAM, "Muon": MUON}
_NO_RUN = Run(framework="", optimizers=[])
_BOUND_TO_FRAMEWORK = {
    r"rng|random|rerun": routine("random state cannot follow to another framework"),
    r"data_?loader|sampler": routine("the data loader's position cannot follow"),
    r"scheduler": routine("the target's scheduler is of another kind"),
    r"scaler": "the loss scale starts anew",
    r"^\w*optim": routine("the target keeps the optimizer's settings in its own way"),
}
_MOST_GROUPS_SHOWN = 6


@dataclass(frozen=True, slots=True)
class TrainingState:
    """All that a trainer resumes from, under the names that the target gives the weights."""

    checkpoint: Checkpoint
    """The weights, buffers and moving averages, and the values that mean something there."""
    masters: dict[str, Tensor]
    """Every tensor of `checkpoint`, as precise as the source has it."""
    moments: Moments
    """Empty if the target starts a new run."""
    run: Run

    @staticmethod
    def of(
        checkpoint: Checkpoint,
        framework: str,
        algorithms: Collection[str] = (),
        rearranged: Callable[[Moments], Moments] = dict,
    ) -> "TrainingState":
        """Refuse state that the target cannot resume from.

        `algorithms` are the target's optimizers, if it cannot have any other. `rearranged` is for a
        trainer whose parameters are not the weights that it saves.
        """
        checkpoint = _without_wrapper(checkpoint)
        run, states = checkpoint.training.run or _NO_RUN, checkpoint.parameters.of_optimizer
        by_weight = states_by_weight(checkpoint)
        others = [name for name in checkpoint.tensors if is_training_state(name)]
        others = [name for name in others if name not in checkpoint.parameters.averages]
        left = sorted({*others} - states.keys() - run.source_names)
        checkpoint = without(checkpoint, {*states, *others})
        skipped = checkpoint.skipped | dict.fromkeys(left, "they are not model weights")
        checkpoint = replace(checkpoint, skipped=skipped)
        masters = _take_masters(checkpoint.tensors, by_weight)
        if moments := {name: own for name, own in by_weight.items() if own}:
            if reason := _misfit(moments, masters, run, algorithms):
                raise state_would_be_lost(checkpoint.url, reason)
            moments = rearranged(moments)
            run = regrouped(run, moments, checkpoint)
            checkpoint = checkpoint.differing(*run.differences, *_lost_padding(run, masters))
        else:
            run = _NO_RUN
        return TrainingState(_with_values_for(checkpoint, run, framework), masters, moments, run)

    def require_settings(self) -> None:
        """Refuse state with no learning rate, for a trainer that loads its settings."""
        if any("lr" not in group.settings for group in self.run.groups if group.members):
            reason = "the source lacks the optimizer's settings, which only --to deepspeed can do "
            raise state_would_be_lost(self.checkpoint.url, f"{reason}without")

    def left_behind(self, framework: str) -> str:
        """Return a sentence of advice for a run that comes from another framework."""
        if self.run.framework in ("", framework):
            return ""
        step = self.run.iteration or self.run.step or 0
        return (
            f" Set your scheduler and data loader to step {step}. Random state does not follow to "
            "another framework."
        )


def states_by_weight(checkpoint: Checkpoint) -> Moments:
    """Return the moments and master weights, and refuse a weight that two optimizers update."""
    found: Moments = {}
    holders: dict[str, str] = {}
    for name, state in checkpoint.parameters.of_optimizer.items():
        if state.kind == "step":
            continue
        own = found.setdefault(state.owner, {})
        holder = holders.setdefault(state.owner, state.before) if state.after else state.before
        if state.kind in own or holder != state.before:
            reason = f"several optimizers have state for {state.owner!r}, and the target has room "
            raise state_would_be_lost(
                checkpoint.url, f"{reason}for one. --exclude '{state.before}*' leaves one out"
            )
        own[state.kind] = checkpoint.tensors[name]
    return found


def is_parameter(name: str, tensor: Tensor) -> bool:
    """Tell a parameter from a buffer, where no optimizer state does."""
    return tensor.dtype.is_float and (name.endswith(("weight", ".bias")) or tensor.ndim > 1)


def _without_wrapper(checkpoint: Checkpoint) -> Checkpoint:
    """Give the weights the names by which their optimizer knows them."""
    states = checkpoint.parameters.of_optimizer
    wrapper = max((state.wrapper for state in states.values()), key=len, default="")
    return renamed(checkpoint, lambda name: name if name in states else name.removeprefix(wrapper))


def _take_masters(weights: dict[str, Tensor], states: Moments) -> dict[str, Tensor]:
    """Take the master weights out of `states`. A tied weight has none, and gets its twin's."""
    own = {name: states[name].pop(MASTER) for name in weights if MASTER in states.get(name, ())}
    shared = {weights[name].pieces.table.tobytes(): master for name, master in own.items()}
    return {
        name: own.get(name) or shared.get(weight.pieces.table.tobytes(), weight)
        for name, weight in weights.items()
    }


def _misfit(
    moments: Moments, weights: dict[str, Tensor], run: Run, algorithms: Collection[str]
) -> str | None:
    if orphans := [name for name in moments if name not in weights]:
        return f"it belongs to {some_names(orphans, 3)}, and no weight has such a name"
    # SGD's momentum has the name of Muon's, so only the settings tell them apart.
    groups = [group for group in run.groups if group.members]
    has_sgd = any(group.algorithm not in _KINDS for group in groups)
    has_muon = any(group.algorithm == "Muon" for group in groups) and not has_sgd
    taken = [{*_KINDS[name]} for name in algorithms if name == "Adam" or has_muon]
    for name, own in moments.items():
        if algorithms and own.keys() not in taken:
            whose = " and ".join(f"{algorithm}'s" for algorithm in algorithms)
            return (
                f"the target takes only {whose}, and {name!r} has {some_names(own)}. --to dcp "
                "keeps that of any optimizer"
            )
        if algorithms and any(moment.shape != weights[name].shape for moment in own.values()):
            return f"the moments of {name!r} do not have its shape"
        if run.step is None and "exp_avg_sq" in own:
            return "the source does not say how many steps it has taken, which Adam must know"
    return None if run.optimizers else "the source lacks the optimizer's settings"


def in_target_names(run: Run, target: Checkpoint, but: Collection[str] = ()) -> Run:
    """Like `regrouped`, where the state keeps its keys. The tensors in `but` are ignored."""
    moments: Moments = {}
    for name, state in target.parameters.of_optimizer.items():
        if state.kind != "step" and not state.is_master and name not in but:
            moments.setdefault(state.parameter, {})[state.kind] = target.tensors[name]
    return regrouped(run, moments, target) if moments else run


def regrouped(run: Run, moments: Moments, target: Checkpoint, split: Container[str] = ()) -> Run:
    """Return the run with the target's parameters, each in the group that its moments came from.

    `split` are the weights of q, k and v that the target's Muon takes apart.
    """
    groups, url = run.groups, target.url
    signatures = [group.signature for group in groups]
    algorithms = [group.algorithm for group in groups]
    known = [(n, *item) for n, group in enumerate(groups) for item in group.members.items()]
    members: defaultdict[int, dict[str, Member]] = defaultdict(dict)
    uneven, reshaped = [], []
    wanted = {name: Member(own, None).moment for name, own in moments.items()}
    stored = {name: _stored_pieces(tensor, target) for name, tensor in wanted.items()}
    for name, places in _origins([member.moment for *_, member in known], stored).items():
        origins = [known[place] for place in places]
        if not origins and wanted[name].size:
            raise state_would_be_lost(url, f"none of its param_groups lists {name!r}")
        number, first, _ = origins[0] if origins else (0, name, None)
        for other, second, _ in origins:
            if other != number and signatures[other] != signatures[number]:
                raise state_would_be_lost(
                    url,
                    f"{first!r} and {second!r} are in groups with different settings, and the "
                    f"target has both in the one parameter {name!r}. --to dcp with no other "
                    "option keeps them apart",
                )
        parts = [member for *_, member in origins]
        members[number][name] = Member(moments[name], usual_step(parts))
        if len({part.step for part in parts}) > 1:
            uneven.append(name)
        if parts and algorithms[number] == "Muon":
            # A stack is orthogonalised matrix by matrix, so only the last two axes count.
            is_other = parts[0].moment.shape[-2:] != wanted[name].shape[-2:]
            if is_other != (parts[0].is_split != (name in split)):
                reshaped.append(name)
    numbers = iter(range(len(groups)))
    optimizers = [
        Optimizer(one.key, [ParamGroup(g.settings, members[next(numbers)]) for g in one.groups])
        for one in run.optimizers
    ]
    differences = list(run.differences)
    if uneven:
        differences.append(
            f"The parts of {some_names(uneven, 2)} have taken different numbers of steps, and go "
            "on from the most common."
        )
    if reshaped:
        differences.append(
            f"Muon orthogonalises whole matrices, so its updates of {some_names(reshaped, 2)} will "
            "differ, since the target fuses or splits them."
        )
    return replace(run, optimizers=optimizers, differences=tuple(differences))


def _stored_pieces(tensor: Tensor, checkpoint: Checkpoint) -> Ints:
    """Return the source and offset of each piece. Rows that alternate are computed from others."""
    tables = [tensor.pieces.table[:, :2]]
    for number in distinct(tensor.pieces.source[is_computed(tensor)]).tolist():
        if isinstance(source := checkpoint.sources[number], Computation):
            tables += [_stored_pieces(own, checkpoint) for own, _ in source.inputs]
    return np.concatenate(tables)


def _origins(known: list[Tensor], wanted: Mapping[str, Ints]) -> dict[str, list[int]]:
    """Return for each wanted tensor the places of the known ones whose bytes it is made of.

    Names change on the way to a target, but a piece still points into the same bytes.
    """
    tables = [*(tensor.pieces.table[:, :2] for tensor in known), *wanted.values()]
    owners = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    sources, offsets = np.concatenate(tables).T
    # In the order of their bytes, each wanted piece comes after the known one that holds it.
    order = np.lexsort((owners, offsets, sources))
    owners, sources = owners[order], sources[order]
    is_known = owners < len(known)
    holder = np.maximum.accumulate(np.where(is_known, np.arange(len(owners)), 0))
    is_held = ~is_known & is_known[holder] & (sources == sources[holder]) & (sources != ZEROS)
    pairs = distinct((owners * len(tables) + owners[holder])[is_held])
    bounds = pairs.searchsorted(np.arange(len(known), len(tables) + 1) * len(tables)).tolist()
    places = (pairs % len(tables)).tolist()
    return {name: places[a:b] for name, (a, b) in zip(wanted, pairwise(bounds), strict=True)}


def _lost_padding(run: Run, weights: Mapping[str, Tensor]) -> list[str]:
    embeddings = (t for name, t in weights.items() if role_of(name, t.ndim) == "embedding")
    rows = max((tensor.shape[0] for tensor in embeddings), default=None)
    if rows is None or run.vocabulary is None or rows >= run.vocabulary:
        return []
    return [
        f"The run took its softmax over {run.vocabulary:,} rows, padding included, and the target "
        f"has {rows:,}, so the loss will shift. To keep all rows, add --keep-vocab."
    ]


def _with_values_for(checkpoint: Checkpoint, run: Run, framework: str) -> Checkpoint:
    skipped = {}
    for name in (*checkpoint.values, *checkpoint.opaque) if run.framework != framework else ():
        reasons = (why for mark, why in _BOUND_TO_FRAMEWORK.items() if re.search(mark, name))
        if name not in run.source_names and (reason := next(reasons, None)):
            skipped[name] = reason if run.framework else "the target starts a new run"
    checkpoint = without_values(checkpoint, run.source_names | skipped.keys())
    return replace(checkpoint, skipped=checkpoint.skipped | skipped)


def without_values(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    return replace(
        checkpoint,
        values={name: value for name, value in checkpoint.values.items() if name not in names},
        opaque={name: item for name, item in checkpoint.opaque.items() if name not in names},
    )


def groups_in_words(groups: list[ParamGroup], *, ordered: bool = True) -> str:
    """Return a sentence that tells a trainer which groups to build, if there are several."""
    if len(groups) < 2:
        return ""
    is_mixed = len({group.algorithm for group in groups}) > 1
    shown = []
    for group in groups[:_MOST_GROUPS_SHOWN]:
        example = f" such as {min(group.members)!r}" if group.members else ""
        if len(ranks := {m.moment.ndim > 1 for m in group.members.values()}) == 1:
            example = f", all {'matrices' if True in ranks else 'vectors'},{example}"
        words = [group.algorithm] if is_mixed and group.algorithm else []
        words += [f"{k}={group.settings[k]}" for k in ("lr", "weight_decay") if k in group.settings]
        settings = f" ({', '.join(words)})" if words else ""
        shown.append(f"{counted(len(group.members), 'parameter')}{example}{settings}")
    if len(groups) > len(shown):
        shown.append(f"and {len(groups) - len(shown):,} more, which `inspect --json` lists")
    return f" Build {len(groups)} param_groups{' in this order' * ordered}: {'; '.join(shown)}."


def uneven_steps(members: Mapping[str, Member], trainer: str) -> list[str]:
    """Return the difference that it makes to keep one count of steps for all these parameters."""
    step = usual_step(members.values())
    if odd := [name for name, member in members.items() if member.step not in (None, step)]:
        return [
            f"{trainer} keeps one count of steps for many parameters, so {some_names(odd, 2)} "
            f"will go on from step {step}, and not from {members[odd[0]].step}."
        ]
    return []
