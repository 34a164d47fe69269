"""A model's names: those of a live model and of its files, their wrappers, and ties."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from ray_reshard.core.checkpoint import Checkpoint, LeftOut
from ray_reshard.core.errors import LayoutError, UnsupportedError, some_names
from ray_reshard.core.parameter import follower
from ray_reshard.core.wrappers import is_training_state, unwrapped
from ray_reshard.model.family import family_of
from ray_reshard.model.spec import Config, Op, Spec, moved, operands, spec_of_type
from ray_reshard.model.table import ModelType, find_type, loaded_names
from ray_reshard.model.templates import Index, Lookup, filled, with_variables
from ray_reshard.ops.apply import apply, untie
from ray_reshard.ops.changes import Changes, changed, renamed, with_branch_names, with_states
from ray_reshard.ops.spec import Rename, Transform, Transpose, Untie, parse_transforms

_LONG_NUMBER = re.compile(r"\.\d\d")
_DEEPEST_WRAPPER = 12
_NEW_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice")


@dataclass(frozen=True, slots=True)
class Match:
    """How stored names fit a spec: under which wrapper, and as in memory or as in its files.

    `known` are those of a sample of the names that the spec has.
    """

    spec: Spec
    wrapper: str
    in_memory: bool
    known: frozenset[str]
    rivals: tuple[str, ...] = ()
    """Other wrappers, each of which holds much of the model too."""
    removed: str = ""
    """The wrapper that the source had, and that the user's patterns therefore have."""

    def lacks(self) -> list[str]:
        """What it must have outside its layers, and does not."""
        spec = self.spec
        templates = spec.memory if self.in_memory else spec.files.values()
        ties = spec.ties if self.in_memory else spec.ties_in_files
        index = spec.in_memory if self.in_memory else spec.in_files
        held = {index.respelled(name).removeprefix(self.wrapper) for name in self.known}
        for copy, original, holds in ties:
            held |= {copy, original} if holds is not False and held & {copy, original} else set()
        wanted = (t.name for t in templates if not t.loops and t.values.holds(t.when))
        return [name for name in wanted if name not in held]


def best_match(names: Collection[str], classes: Iterable[Callable[[], Spec]]) -> Match | None:
    """The first class is the one that the config declares. It stays unless another fits better."""
    sample, matches = _sample(names), []
    for make in classes:
        matches.append(max(_forms(sample, make()), key=lambda m: len(m.known)))
        if len(matches[0].known) == len(sample):
            break
    declared = matches[0]
    best = max(matches, key=lambda m: (len(m.known), m is declared, -len(m.lacks())))
    # BERT's token classifiers are published with a pooler, which makes them no other kind.
    gained = [name for name in best.known - declared.known if "pooler." not in name]
    has_new_head = gained and best.spec.architecture.endswith(_NEW_HEADS)
    if best.wrapper == declared.wrapper and not has_new_head and not declared.lacks():
        best = declared if 2 * len(declared.known) > len(best.known) else best
    return best if best.known else None


def _sample(names: Collection[str]) -> list[str]:
    return [name for name in names if not _LONG_NUMBER.search(name)] or list(names)


def _forms(sample: list[str], spec: Spec) -> Iterator[Match]:
    forms = [(False, spec.in_files)]
    if spec.ops or not spec.to_files.is_idle:
        forms.append((True, spec.in_memory))
    for in_memory, index in forms:
        votes = _by_wrapper(sample, index)
        wrapper = max(votes, key=lambda wrapper: (len(votes[wrapper]), -len(wrapper)), default="")
        match = Match(spec, wrapper, in_memory, frozenset(votes[wrapper]))
        most = len(match.known) / 2
        rivals = (other for other, names in votes.items() if len(names - match.known) > most)
        yield replace(match, rivals=tuple(rivals))


def _by_wrapper(names: Iterable[str], index: Index) -> defaultdict[str, set[str]]:
    votes = defaultdict(set)
    for name in names:
        spelled, start = index.respelled(name), 0
        for _ in range(min(spelled.count("."), _DEEPEST_WRAPPER) + 1):
            if index.find(spelled[start:]).rest is None:
                votes[spelled[:start]].add(name)
            start = spelled.find(".", start) + 1
    return votes


_HEAD = "lm_head.weight"
_ENVELOPE = re.compile(r"^(app\.)?train\w*_state\.")


def type_of(checkpoint: Checkpoint) -> ModelType | None:
    return find_type((checkpoint.config or {}).get("model_type"))


def declared_class(checkpoint: Checkpoint) -> str | None:
    match (checkpoint.config or {}).get("architectures"):
        case [str(name), *_]:
            return name
    return None


def weight_names(checkpoint: Checkpoint) -> list[str]:
    """Without the wrappers that may sit anywhere. An optimizer alone stands for its weights."""
    states = checkpoint.parameters.states
    weights = [n for n in checkpoint.tensors if n not in states and not is_training_state(n)]
    return [
        without_inner_wrappers(name)
        for name in weights or {state.owner for state in states.values()}
    ]


def without_inner_wrappers(name: str) -> str:
    return next(unwrapped(name)) if "_mod" in name else name


def recognise(checkpoint: Checkpoint, entry: ModelType | None = None) -> Match | None:
    """Match a checkpoint with the table's entry for its config's type, or with this one.

    Return None if there is no entry, or if the type has none of these names.
    """
    if (entry := entry or type_of(checkpoint)) is None:
        return None
    declared, config = declared_class(checkpoint), checkpoint.config or {}
    classes = sorted(entry.classes, key=lambda name: name != declared)
    names = weight_names(checkpoint)
    match = best_match(names, (partial(spec_of_type, entry, name, config) for name in classes))
    if entry.missaved or family_of(config):
        return match
    # Nothing says which spelling this type's servers expect, so the source keeps its own.
    spec, spellings = _other_spellings(entry, classes[0], config, _sample(names), match)
    wrapper = min((wrapper for wrapper, _ in spellings.values()), key=len, default="")
    patterns = {
        found.pattern: with_variables(name.removeprefix(wrapper), found)
        for name, (_, found) in spellings.items()
    }
    if not (patterns := {inner: own for inner, own in patterns.items() if own}):
        return match
    return best_match(names, [lambda: replace(spec, names=spec.names | patterns)])


def with_published_names(checkpoint: Checkpoint) -> Checkpoint:
    """Rename what transformers loads under another spelling than the one that is published."""
    if (entry := type_of(checkpoint)) is None:
        return checkpoint
    config, declared = checkpoint.config or {}, declared_class(checkpoint)
    if not (entry.missaved or family_of(config)):
        return checkpoint
    name = declared if declared in entry.classes else next(iter(entry.classes))
    sample = _sample(weight_names(checkpoint))
    spec, spellings = _other_spellings(entry, name, config, sample, recognise(checkpoint))
    if not spellings:
        return checkpoint

    def published(stored: str) -> str:
        if (found := _as_loaded(entry, spec, stored)) is None:
            return stored
        wrapper, inner = found
        return wrapper + spec.to_files(filled(inner.pattern, inner.numbers) + (inner.rest or ""))

    gone = {published(name): tensor for name, tensor in checkpoint.left_out.tensors.items()}
    checkpoint = replace(checkpoint, left_out=replace(checkpoint.left_out, tensors=gone))
    return renamed_with_state(checkpoint, published)


def _other_spellings(
    entry: ModelType, architecture: str, config: Config, sample: list[str], match: Match | None
) -> tuple[Spec, dict[str, tuple[str, Lookup]]]:
    """Return the weights that transformers would load, if those are more than `match` knows."""
    spec = match.spec if match else None
    known = match.known if match else frozenset()
    others = (n for n in sample if not (n in known or n.startswith("mtp.") or follower(n, known)))
    if spec and not (entry.loads and any(others)):
        return spec, {}
    if spec is None or spec.architecture != architecture:
        spec = spec_of_type(entry, architecture, config)
    found = {name: at for name in sample if (at := _as_loaded(entry, spec, name))}
    found = {name: at for name, at in found.items() if at[1].rest is None}
    is_one_model = len({at[1][:2] for at in found.values()}) == len(found)
    return spec, found if is_one_model and len(found) > len(known) else {}


def _as_loaded(entry: ModelType, spec: Spec, name: str) -> tuple[str, Lookup] | None:
    """Return a name's wrapper, and the tensor that transformers loads the rest into."""
    for own in unwrapped(name):
        for form in (spec.to_memory(own), *loaded_names(entry, own)):
            found = spec.unconverted.find(form)
            is_beside = (
                found.rest and "." not in found.rest and f"{found.pattern}weight" in spec.names
            )
            if found.rest is None or (is_beside and found.rest != "bias"):
                return name.removesuffix(own) if name.endswith(own) else "", found
    return None


def has_own_code(checkpoint: Checkpoint) -> bool:
    classes = (checkpoint.config or {}).get("auto_map")
    return isinstance(classes, dict) and any(name.startswith("AutoModel") for name in classes)


def is_own(checkpoint: Checkpoint, match: Match) -> bool:
    """Where the model's code or its files are not known, only all of the names can show that."""
    spec = match.spec
    if not (has_own_code(checkpoint) or any(entry.inexpressible for entry in spec.entries)):
        return True
    index = spec.in_memory if match.in_memory else spec.in_files
    states = checkpoint.parameters.states
    names = (
        without_inner_wrappers(n)
        for n in checkpoint.tensors
        if n.endswith(".weight") and n not in states
    )
    inside = (name.removeprefix(match.wrapper) for name in names if name.startswith(match.wrapper))
    first = (name for name in inside if ".0." in name and "mtp" not in name)
    return all(index.find(name).rest is None for name in first)


def out_of_training_state(checkpoint: Checkpoint) -> Checkpoint:
    """A trainer may keep its model inside what it calls its state, as in `train_state.model`."""
    if not any(map(_ENVELOPE.match, checkpoint.tensors)) or recognise(checkpoint):
        return checkpoint
    opened = renamed(checkpoint, partial(_ENVELOPE.sub, ""))
    return opened if recognise(opened) else checkpoint


def beside_its_head(checkpoint: Checkpoint, match: Match) -> Checkpoint:
    """Move a base model that sits elsewhere, as at `model.language_model.`, to its usual place."""
    entry = type_of(checkpoint)
    kind = entry.classes.get(match.spec.architecture) if entry else None
    heads = [name.removesuffix(_HEAD) for name in checkpoint.tensors if name.endswith(_HEAD)]
    if not (kind and kind.strip and len(heads) == 1 and match.wrapper.startswith(heads[0])):
        return checkpoint
    if match.wrapper == heads[0] or match.wrapper == heads[0] + kind.strip:
        return checkpoint
    return apply(checkpoint, [Rename(f"{match.wrapper}*", f"{heads[0]}{kind.strip}*")])


def require_one_model(match: Match, url: str) -> None:
    if match.rivals:
        wrappers = [f"{wrapper}*" for wrapper in (match.wrapper, *match.rivals)]
        choice = f"--include '{wrappers[0]}'" if match.wrapper else f"--exclude '{wrappers[1]}'"
        raise LayoutError(
            f"{url} holds a {match.spec.architecture} more than once, as "
            f"{some_names(wrappers)}. Choose one, for example with {choice}."
        )


def with_file_names(checkpoint: Checkpoint, match: Match, wrapper: str = "") -> Checkpoint:
    """Put the model under `wrapper`, as `save_pretrained` names it. Its optimizer follows."""
    if left_out := checkpoint.left_out.tensors:
        gone = replace(checkpoint, tensors=left_out, left_out=LeftOut())
        try:
            left_out = with_file_names(gone, match, wrapper).tensors
        except LayoutError:
            left_out = {}
        checkpoint = replace(checkpoint, left_out=replace(checkpoint.left_out, tensors=left_out))
    spec, new_name = match.spec, match.spec.to_files if match.in_memory else str
    if any(without_inner_wrappers(name) != name for name in checkpoint.tensors):
        checkpoint = renamed_with_state(checkpoint, without_inner_wrappers)
    if not match.in_memory and wrapper == match.wrapper:
        return checkpoint
    has_states = match.wrapper and checkpoint.parameters.states
    for start in [match.wrapper, *([""] if has_states else [])] if match.in_memory else ():
        checkpoint = converted(checkpoint, list(moved(spec.ops, start.__add__)))

    def placed(name: str) -> str:
        """An optimizer may know the weights without their wrapper."""
        if name.startswith(match.wrapper):
            return wrapper + new_name(name.removeprefix(match.wrapper))
        return new_name(name) if name in owners else name

    owners = {state.owner for state in checkpoint.parameters.states.values()}
    return renamed_with_state(checkpoint, placed)


def with_memory_names(
    checkpoint: Checkpoint, spec: Spec, *, packs_experts: bool = True
) -> Checkpoint:
    """From the names of the files to what `state_dict()` has: experts packed, and every tie."""
    respelled = spec.in_files.respelled
    checkpoint = renamed_with_state(checkpoint, lambda name: spec.to_memory(respelled(name)))
    ops = [op for op in spec.ops if packs_experts or "{n}" not in str(op)]
    checkpoint = converted(checkpoint, ops, backwards=True)
    templates = {template.name: template for template in spec.memory}
    for name, tensor in checkpoint.tensors.items():
        template = templates.get(spec.in_memory.find(name).pattern)
        if template and template.either_way and not template.has(tensor.shape):
            checkpoint = apply(checkpoint, [Transpose(name)])
    for copy, original, holds in spec.ties:
        if holds is not False:
            checkpoint = changed(checkpoint, _copies(checkpoint, copy, original))
    return checkpoint


def with_live_names(
    checkpoint: Checkpoint, match: Match, entry: ModelType
) -> tuple[Checkpoint, Spec]:
    """Return the `state_dict()` of the config's class with its spec, also from a base model's."""
    checkpoint = with_memory_names(checkpoint, match.spec)
    found, declared = match.spec.architecture, declared_class(checkpoint)
    if declared == found or declared not in entry.classes or not entry.classes[found].strip:
        return checkpoint, match.spec
    checkpoint = renamed_with_state(checkpoint, entry.classes[found].strip.__add__)
    spec = spec_of_type(entry, declared, checkpoint.config or {})
    return with_memory_names(checkpoint, replace(spec, ops=[], names={})), spec


def _copies(checkpoint: Checkpoint, copy: str, original: str) -> Changes:
    """An optimizer knows tied weights as one, so its state gets no copy. An average does."""
    states = checkpoint.parameters.of_optimizer
    weights = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in states}
    copies = with_states(weights, partial(untie, Untie(copy, original)), counts=False)
    return {name: both for name, both in copies.items() if both.keys() - checkpoint.tensors.keys()}


_SCALES = ("_scale_inv", "_scale")
_BIAS, _HIDDEN_BIAS = ".bias", ".bias apart"


def converted(checkpoint: Checkpoint, ops: list[Op], *, backwards: bool = False) -> Checkpoint:
    """The table has ops of their own for the biases that change, so none follows its weight."""
    if not ops:
        return checkpoint
    hides = any("{n}" not in str(op) for op in ops)
    if hides:
        checkpoint, ops = renamed_with_state(checkpoint, _hidden), list(moved(ops, _hidden))
    before = {id(tensor) for tensor in checkpoint.tensors.values()}
    steps = _steps(list(_with_scales(ops)), checkpoint.url, backwards)
    result = apply(checkpoint, steps)
    # What transformers stores fused is one weight, which no later step is to take apart.
    tensors = {
        name: replace(tensor, fusion=None) if tensor.fusion and id(tensor) not in before else tensor
        for name, tensor in result.tensors.items()
    }
    result = replace(result, tensors=tensors)
    return renamed_with_state(result, lambda n: n.replace(_HIDDEN_BIAS, _BIAS)) if hides else result


def _hidden(name: str) -> str:
    return name.removesuffix(_BIAS) + _HIDDEN_BIAS if name.endswith(_BIAS) else name


def renamed_with_state(checkpoint: Checkpoint, new_name: Callable[[str], str]) -> Checkpoint:
    changes = with_states(
        checkpoint.tensors,
        lambda tensors: {
            name: {new: with_branch_names(tensor, new_name)}
            for name, tensor in tensors.items()
            if (new := new_name(name)) != name
        },
        counts=True,
    )
    return changed(checkpoint, changes)


def _with_scales(ops: list[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        if op["op"] == "unstack":
            yield from (op | {"from": op["from"] + end, "to": op["to"] + end} for end in _SCALES)


def _steps(ops: list[Op], url: str, backwards: bool) -> list[Transform]:
    known = []
    for op in ops:
        if None in op.values() or (backwards and None in op.get("sections", ())):
            raise UnsupportedError(
                f"The config of {url} does not give the sizes that it takes to {op['op']} "
                f"{operands(op)[0]!r}. Use one that transformers saved."
            )
        known.append(op | {"sections": None} if op["op"] == "fuse" and not backwards else op)
    steps = parse_transforms(known, "the table of model types")
    return [back for step in steps[::-1] if (back := step.inverse())] if backwards else steps
