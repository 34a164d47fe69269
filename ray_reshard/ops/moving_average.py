"""Moving averages of a model's weights, in the forms that trainers save them.

`core/optimizer.py` knows those whose tensors are named after their weights. This file gives the
other forms such names, and puts an average in the place of its weights.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.dtypes import DTYPES
from ray_reshard.core.errors import LayoutError, UnsupportedError, some_names
from ray_reshard.core.optimizer import (
    ONLINE,
    State,
    average_prefix,
    moving_averages,
    without_outer_keys,
)
from ray_reshard.core.sources import ZEROS
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.training import role_of
from ray_reshard.core.wrappers import is_training_state, unwrapped
from ray_reshard.ops.changes import as_weight, renamed, without
from ray_reshard.ops.resuming import without_values

log = logging.getLogger(__name__)

Average = dict[str, State]
"""The tensors of one average, by name."""

# Lightning's WeightAveraging and mmengine's EMAHook save the average as the model's `state_dict`.
# These are where each keeps the live weights, and the counter by which it is known.
_SWAPPED = {
    "current_model_state.": "averaging_state.n_averaged",
    "ema_state_dict.module.": "ema_state_dict.steps",
}
_MODEL = "state_dict."
# torch-ema and diffusers list `model.parameters()`. NeMo lists the parameters of its optimizer.
_OF_NEMO = re.compile(r"(optimizer(?:_states\.\d+)?\.)ema\.")
_SPARE = "collected_params."
"""Where torch-ema parks the live weights while it lends the model the average."""
_BUFFER = re.compile(r"(running_(mean|var)|inv_freq|freqs_cis|expert_bias\w*|correction_bias)$")
_NUMBERS = re.compile(r"(?<=\.)\d+(?=\.)")
_SAMPLE, _MAX_SAMPLE_BYTES = 256, 1 << 16


def averages_in(checkpoint: Checkpoint) -> dict[str, Average]:
    """Return those that are named after their weights, each by the glob that selects it."""
    found: defaultdict[str, Average] = defaultdict(dict)
    for name, state in checkpoint.parameters.averages.items():
        if not (state.is_count or state.before.endswith(ONLINE)):
            found[f"{state.before}*{state.after}"][name] = state
    return dict(found)


def live_weights(checkpoint: Checkpoint) -> list[str]:
    """Return the weights and buffers that are no average, and no part of one's bookkeeping."""
    others = {*checkpoint.parameters.states, *_unnamed(checkpoint)}
    return [
        name
        for name in checkpoint.tensors
        if name not in others and not is_training_state(name) and not name.startswith("callbacks.")
    ]


def decay_of(checkpoint: Checkpoint, before: str) -> float | None:
    """Return the decay that is saved with the average whose names begin so, if one is."""
    outer = [before[: dot.end()] for dot in re.finditer(r"\.", before)]
    found = (checkpoint.values.get(f"{start}decay") for start in (*outer[::-1], ""))
    return next((decay for decay in found if type(decay) is float and 0 < decay < 1), None)


def tensors_of(checkpoint: Checkpoint) -> list[str]:
    """Return the tensors of all averages in any form, with their counters."""
    return list(dict.fromkeys([*checkpoint.parameters.averages, *_unnamed(checkpoint)]))


def swapped_prefix(checkpoint: Checkpoint) -> str | None:
    """Return where the live weights are, if the trainer has saved the average in their place."""
    tensors = checkpoint.tensors
    for live in (live for live, counter in _SWAPPED.items() if counter in tensors):
        if any(n.startswith(live) and _MODEL + n.removeprefix(live) in tensors for n in tensors):
            return live
    return None


def unswapped(checkpoint: Checkpoint) -> Checkpoint:
    """Put such live weights back in the model's place, and the average under `ema`."""
    if (live := swapped_prefix(checkpoint)) is None:
        return checkpoint

    def new_name(name: str) -> str:
        if name == _SWAPPED[live]:
            return "ema." + name.rpartition(".")[2]
        if name.startswith(live):
            return _MODEL + name.removeprefix(live)
        return "ema." + name.removeprefix(_MODEL) if name.startswith(_MODEL) else name

    return renamed(checkpoint, new_name)


def _lists(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """Return the averages that are lists of tensors, by what their names begin with."""
    found: defaultdict[str, list[str]] = defaultdict(list)
    for name in (name for name in checkpoint.tensors if name[-1:].isdecimal()):
        outer, dot, number = name.rpartition(".")
        prefix = outer + dot
        is_marked = prefix.endswith("shadow_params.") or prefix == average_prefix(name)
        if number.isdecimal() and (is_marked or _OF_NEMO.fullmatch(prefix)):
            found[prefix].append(name)
    named = checkpoint.parameters.averages if found else {}
    return {prefix: names for prefix, names in found.items() if names[0] not in named}


def _undotted(checkpoint: Checkpoint) -> dict[str, dict[str, str]]:
    """Return by prefix each tensor's weight, for the LitEma of latent diffusion.

    It names a tensor after its weight in `model`, with the dots left out.
    """
    tensors, found = checkpoint.tensors, {}
    for counter in (name for name in tensors if name.endswith("ema.num_updates")):
        prefix = counter.removesuffix("num_updates")
        model = prefix[: prefix.rfind(".", 0, -1) + 1] + "model."
        weights: defaultdict[str, list[str]] = defaultdict(list)
        for name in (name for name in tensors if name.startswith(model)):
            weights[prefix + name.removeprefix(model).replace(".", "")].append(name)
        owners = {n: own[0] for n, own in weights.items() if n in tensors and len(own) == 1}
        if owners.keys() - checkpoint.parameters.averages.keys():
            found[prefix] = owners
    return found


def _unnamed(checkpoint: Checkpoint) -> list[str]:
    """Return all tensors of the averages that are not named after their weights."""
    lists = _lists(checkpoint)
    spare = (prefix.removesuffix("shadow_params.") + _SPARE for prefix in lists)
    prefixes = (*lists, *spare, *_undotted(checkpoint))
    return [name for name in checkpoint.tensors if name.startswith(prefixes)] if prefixes else []


def named_after_weights(checkpoint: Checkpoint, *, in_optimizer: bool = False) -> Checkpoint:
    """Rename the tensors of lists and of LitEma, or with `in_optimizer` only NeMo's lists."""
    names: dict[str, str] = {}
    for prefix, listed in _lists(checkpoint).items():
        nemo = _OF_NEMO.fullmatch(prefix)
        if nemo or not in_optimizer:
            start = prefix if average_prefix(prefix) == prefix else "ema."
            owners = _owners_by_position(checkpoint, prefix, len(listed))
            names |= {f"{prefix}{n}": start + owner for n, owner in enumerate(owners)}
    for prefix, undotted in () if in_optimizer else _undotted(checkpoint).items():
        names |= {name: prefix + owner for name, owner in undotted.items()}
    spare = [name for name in _unnamed(checkpoint) if _SPARE in name and not in_optimizer]
    skipped = dict.fromkeys(spare, "they are a passing copy of the live weights")
    checkpoint = replace(without(checkpoint, spare), skipped=checkpoint.skipped | skipped)
    return renamed(checkpoint, lambda name: names.get(name, name))


def _owners_by_position(checkpoint: Checkpoint, prefix: str, count: int) -> list[str]:
    """Return the weight of each entry of a list, if only one assignment is possible."""
    tensors = checkpoint.tensors

    def refusal(cause: str) -> UnsupportedError:
        return UnsupportedError(
            f"The moving average '{prefix}*' of {checkpoint.url} is a list without names, and "
            f"{cause}. Have its library copy it into the model and save that state_dict(), or "
            f"leave it out with --exclude '{prefix}*'."
        )

    if missing := [name for n in range(count) if (name := f"{prefix}{n}") not in tensors]:
        raise refusal(f"it lacks {missing[0]!r}")
    entries = [tensors[f"{prefix}{n}"] for n in range(count)]
    weights = {_identity(tensors[name]): name for name in reversed(live_weights(checkpoint))}
    if all(_identity(entry) in weights for entry in entries):  # They are the weights themselves.
        return [weights[_identity(entry)] for entry in entries]
    if not (order := _saved_order(checkpoint, weights.values())):
        raise refusal("the source does not keep weights in the order of the model's parameters")
    owners: list[str] = []
    for start, stop in _groups(checkpoint, prefix, count):
        shapes = [entry.shape for entry in entries[start:stop]]
        first = _in_order(shapes, order, checkpoint)
        if len(first) < len(shapes):
            raise refusal(f"no weight in its place has the shape of '{prefix}{start + len(first)}'")
        last = _in_order(shapes[::-1], order[::-1], checkpoint)[::-1]
        for n, (one, other) in enumerate(zip(first, last, strict=True), start):
            if one != other or one in owners:
                raise refusal(f"'{prefix}{n}' could be of {one!r} or of another weight")
        owners += first
    if mistaken := _likelier_owner(checkpoint, entries, owners):
        n, other = mistaken
        raise refusal(f"'{prefix}{n}' has the place of {owners[n]!r} but resembles {other!r}")
    return owners


def _identity(tensor: Tensor) -> tuple[Shape, bytes]:
    return tensor.shape, tensor.pieces.table.tobytes()


def _saved_order(checkpoint: Checkpoint, weights: Iterable[str]) -> list[str]:
    """Return the parameters as the model listed them, if the format has kept that order.

    A `state_dict()` has the order of `parameters()`, with buffers and tied copies in between.
    """
    values, names = checkpoint.values, []
    if checkpoint.format in ("torch", "dcp", "dict"):
        names = [*checkpoint.paths, *(checkpoint.tensors if checkpoint.format != "dcp" else ())]
    elif "optimizer.parameters.1" not in values:  # DeepSpeed lists the members of each group.
        listed = values.get("optimizer.parameters.0")
        names = list(map(str, listed)) if type(listed) is list else []
    floats = {name for name in weights if checkpoint.tensors[name].dtype.is_float}
    return [name for name in dict.fromkeys(names) if name in floats and not _BUFFER.search(name)]


def _groups(checkpoint: Checkpoint, prefix: str, count: int) -> Iterable[tuple[int, int]]:
    """NeMo lists one of the optimizer's groups after the other, each in the model's order."""
    sizes: list[int] = []
    if nemo := _OF_NEMO.fullmatch(prefix):
        key = f"{nemo[1]}opt.param_groups.{{}}.params"
        while type(members := checkpoint.values.get(key.format(len(sizes)))) is list:
            sizes.append(len(members))
    return pairwise(accumulate(sizes if sum(sizes) == count else [count], initial=0))


def _in_order(shapes: list[Shape], order: list[str], checkpoint: Checkpoint) -> list[str]:
    """Give each shape the next weight that has it, for as long as there is one."""
    found: list[str] = []
    for name in order:
        if len(found) < len(shapes) and checkpoint.tensors[name].shape == shapes[len(found)]:
            found.append(name)
    return found


def _likelier_owner(
    checkpoint: Checkpoint, entries: Sequence[Tensor], owners: Sequence[str]
) -> tuple[int, str] | None:
    """Return an entry whose first values follow another matrix of its shape, and not its own.

    Shapes cannot show that a list was made in another order, as of the layers.
    """
    alike: defaultdict[Shape, list[int]] = defaultdict(list)
    for n, entry in enumerate(entries):
        if entry.ndim > 1 and entry.size >= 16:
            alike[entry.shape].append(n)
    for places in (places for places in alike.values() if len(places) > 1):
        tensors = [*(entries[n] for n in places), *(checkpoint.tensors[owners[n]] for n in places)]
        samples = list(_first_values(checkpoint, tensors))
        if (length := min(map(len, samples))) < 16:
            continue
        with np.errstate(all="ignore"):
            table = np.atleast_2d(np.corrcoef([sample[:length] for sample in samples]))
        table = np.nan_to_num(table[: len(places), len(places) :])
        for row, n in enumerate(places):
            if table[row].max() > max(0.9, table[row, row] + 0.4):
                return n, owners[places[table[row].argmax()]]
    return None


def _first_values(checkpoint: Checkpoint, tensors: list[Tensor]) -> Iterator[NDArray[np.float32]]:
    """Yield the start of each tensor, as far as its first piece has it in row-major order."""
    for tensor in tensors:
        pieces = tensor.pieces.take(np.flatnonzero(~tensor.pieces.start.any(axis=1))[:1])
        index = np.column_stack(np.unravel_index(range(min(_SAMPLE, tensor.size)), tensor.shape))
        offsets = index[np.logical_and.accumulate((index < pieces.stop[0]).all(axis=1))]
        offsets = offsets @ pieces.strides[0]
        offsets = offsets[np.logical_and.accumulate(offsets < _MAX_SAMPLE_BYTES)]
        dtype = DTYPES[int(pieces.stored[0])]
        data = bytearray(int(offsets.max()) + dtype.size)
        if pieces.source[0] != ZEROS:
            with closing(checkpoint.sources[int(pieces.source[0])].open()) as reader:
                reader.read_into(int(pieces.offset[0]), memoryview(data))
        yield np.frombuffer(data, dtype.to_numpy())[offsets // dtype.size].real.astype(np.float32)


def with_whole_names(checkpoint: Checkpoint) -> Checkpoint:
    """Name each average after its weight's whole name, so that both lose their wrapper alike."""
    checkpoint, names = _without_online_wrapper(checkpoint, checkpoint), {}
    for name, state in checkpoint.parameters.averages.items():
        if state.is_count:
            names[name] = without_outer_keys(name)
        elif not state.after:
            names[name] = without_outer_keys(state.before) + state.owner
    return renamed(checkpoint, lambda name: names.get(name, name))


def without_averages(checkpoint: Checkpoint, names: set[str]) -> Checkpoint:
    """Leave out the tensors of averages that are in `names`, and their values."""
    values = [name for name in (*checkpoint.values, *checkpoint.opaque) if average_prefix(name)]
    live = without_values(without(checkpoint, names & checkpoint.tensors.keys()), values)
    return _without_online_wrapper(live, checkpoint)


def _without_online_wrapper(checkpoint: Checkpoint, with_averages: Checkpoint) -> Checkpoint:
    """Take off the wrapper that ema-pytorch gives the live weights."""
    wrappers = (state.wrapper for state in with_averages.parameters.averages.values())
    wrapper = next((wrapper for wrapper in wrappers if wrapper.endswith(ONLINE)), "")
    return renamed(checkpoint, lambda name: name.removeprefix(wrapper))


def alone_as_weights(checkpoint: Checkpoint) -> Checkpoint | None:
    """Return an average that has no live weights beside it under their names, if it is one."""
    tensors, averages = checkpoint.tensors, averages_in(checkpoint)
    weights = [name for name in live_weights(checkpoint) if tensors[name].size != 1]
    if not weights and len(averages) == 1:
        (average,) = averages.values()
        return renamed(checkpoint, lambda name: average[name].owner if name in average else name)
    prefixes = {average_prefix(name) or "" for name in weights}
    if len(prefixes) != 1 or averages:
        return None
    (prefix,) = prefixes
    prefix += "module." * (f"{prefix}n_averaged" in tensors)
    if not prefix or not all(name.startswith(prefix) for name in weights):
        return None
    outer = prefix[: prefix.rfind(".", 0, -1) + 1]
    counters = [n for leaf in ("n_averaged", "initted", "step") if (n := outer + leaf) in tensors]
    checks = [*checkpoint.comparisons, *_proofs_of_updates(checkpoint, counters)]
    checkpoint = replace(without(checkpoint, counters), comparisons=checks)
    return renamed(checkpoint, lambda name: name.removeprefix(prefix))


def _proofs_of_updates(checkpoint: Checkpoint, counters: Iterable[str]) -> Iterator[Comparison]:
    for name in counters:
        if name.endswith(("n_averaged", "initted")):
            counter = checkpoint.tensors[name]
            problem = (
                f"{name!r} of {checkpoint.url} is zero: the moving average was never updated, and "
                "holds the weights that the run began with. Drop --ema, or take a later step."
            )
            # The counter comes second, so that the comparison stays when it is left out.
            yield Comparison(Tensor.zeros(counter.shape, counter.dtype), counter, problem, False)


def in_place_of_weights(
    checkpoint: Checkpoint,
    seen: Checkpoint,
    glob: str,
    *,
    is_whole: bool,
    is_excluded: Callable[[str], bool],
) -> Checkpoint:
    """Return the checkpoint with one average's values under the names of the live weights.

    `seen` has the tensors that the user selects, with averages named after their weights.
    `is_whole` says that the average should have every parameter, trained or not.
    """
    average, live = averages_in(seen)[glob], live_weights(seen)
    _require_one_model(seen, average, glob)
    plain = {next(unwrapped(name)): name for name in live}
    taken: dict[str, Tensor] = {}
    for name, state in average.items():
        owner, tensor = plain.get(next(unwrapped(state.owner)), state.owner), seen.tensors[name]
        if (weight := checkpoint.tensors.get(owner, tensor)).shape != tensor.shape:
            raise LayoutError(
                f"The moving average {name!r} of {seen.url} has the shape {list(tensor.shape)}, "
                f"but its weight has {list(weight.shape)}. Check that they are from one run."
            )
        taken[owner] = as_weight(tensor, state)
    first = next(iter(average.values()))
    wrapper = max((state.wrapper for state in average.values()), key=len)
    others = [name for name in live if name not in taken and name.startswith(wrapper)]
    tied, checks = _tied_copies(seen, taken, others, is_excluded, first.name_for)
    others = [name for name in others if name not in tied]
    lacking = _lacking(seen, taken, others, is_whole=is_whole)
    why = "the moving average should have it, and with --exclude the live weight is taken"
    absent = dict.fromkeys(map(first.name_for, lacking), why)
    if unaveraged := [name for name in others if seen.tensors[name].dtype.is_float]:
        log.info("Taken from the live model, as they have no average: %s.", some_names(unaveraged))
    outer = first.before[: first.before.rfind(".", 0, -1) + 1]
    states = seen.parameters.averages.items()
    counters = (n for n, s in states if s.is_count and n.startswith((outer, first.before)))
    checks += _proofs_of_updates(seen, counters)
    taken |= tied
    return replace(
        checkpoint,
        tensors=checkpoint.tensors | taken,
        comparisons=without(checkpoint, taken.keys() & checkpoint.tensors).comparisons + checks,
        placements={name: at for name, at in checkpoint.placements.items() if name not in taken},
        absent=checkpoint.absent | absent,
    )


def _require_one_model(checkpoint: Checkpoint, average: Average, glob: str) -> None:
    """Refuse an average that fits a second copy of the model as well as the first."""
    owners = {state.owner for state in average.values()}
    others = {n: checkpoint.tensors[n] for n in (*live_weights(checkpoint), *average)}
    rivals = moving_averages({name: t for name, t in others.items() if name not in owners})
    if len(rivals) == len(average) and not next(iter(rivals.values())).after:
        first, second = sorted(
            f"{next(iter(each.values())).wrapper}*" for each in (average, rivals)
        )
        if first != second:
            raise UnsupportedError(
                f"The moving average '{glob}' of {checkpoint.url} could be that of '{first}' or "
                f"of '{second}'. Leave out the one that it is not of, with --exclude."
            )


def _tied_copies(
    checkpoint: Checkpoint,
    taken: dict[str, Tensor],
    others: list[str],
    is_excluded: Callable[[str], bool],
    name_for: Callable[[str], str],
) -> tuple[dict[str, Tensor], list[Comparison]]:
    """An average of `parameters()` has a tied weight once, and its other names must get it too."""
    tensors = checkpoint.tensors
    shared = {_identity(tensors[name]): name for name in taken if name in tensors}
    embeddings = [n for n in shared.values() if role_of(n, tensors[n].ndim) == "embedding"]
    may_be_tied = (checkpoint.config or {}).get("tie_word_embeddings") is not False
    tied, checks = {}, []
    for name in (name for name in others if not is_excluded(name_for(name))):
        copy, original = tensors[name], shared.get(_identity(tensors[name]))
        # A distributed checkpoint stores a tied head apart, so only the values can tell.
        if original is None and may_be_tied and role_of(name, copy.ndim) == "embedding":
            alike = (n for n in embeddings if tensors[n].shape == copy.shape)
            if original := next((n for n in alike if tensors[n].dtype is copy.dtype), None):
                problem = (
                    f"{name!r} of {checkpoint.url} has no moving average, and is not tied to "
                    f"{original!r}. To take the live weight, add --exclude '{name_for(name)}'."
                )
                checks.append(Comparison(copy, tensors[original], problem))
        if original is not None:
            tied[name] = taken[original]
    return tied, checks


def _lacking(
    checkpoint: Checkpoint, taken: dict[str, Tensor], others: list[str], *, is_whole: bool
) -> list[str]:
    """Return those of the weights without an average that are neither buffers nor frozen."""
    states = checkpoint.parameters.of_optimizer.values()
    if trained := {state.owner for state in states if state.owner in checkpoint.tensors}:
        return [name for name in others if name in trained]
    if not is_whole or any(name in checkpoint.parameters.adapters for name in taken):
        return []
    kinds = {_NUMBERS.sub("", name) for name in taken}
    return [
        name
        for name in others
        if _NUMBERS.sub("", name) in kinds
        or name.endswith(".weight")
        or (name.endswith(".bias") and checkpoint.tensors[name].ndim == 1)
    ]
