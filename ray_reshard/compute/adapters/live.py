"""The base as an adapter's trainer saw it: of which class, and under which names.

An adapter has the names of a live model. Those need not be the names of the base's files, and the
live model may have had another head, or have been only a part of the base.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ray_reshard.compute.adapters.adapter import Adapter, plain
from ray_reshard.core.checkpoint import Checkpoint, LeftOut
from ray_reshard.core.errors import UnsupportedError, some_names
from ray_reshard.core.omissions import leave_out
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.wrappers import unwrapped
from ray_reshard.model.bind import Weights
from ray_reshard.model.composite import as_class, part_prefixes
from ray_reshard.model.naming import (
    Match,
    declared_class,
    type_of,
    with_file_names,
    with_memory_names,
)
from ray_reshard.model.spec import LANGUAGE_HEADS, Spec, after_ops
from ray_reshard.model.table import Architecture, ModelType, loaded_names
from ray_reshard.ops.config import with_config

log = logging.getLogger(__name__)


class LiveModel:
    """The base's tensors as an adapter finds them, with each tied weight under all of its names.

    They keep their stored names, but for those that a live model has in another form, such as
    stacked experts. These are converted only if the adapter needs one of them.
    """

    def __init__(self, weights: Weights, adapter: Adapter) -> None:
        self.weights, self._spec = weights, weights.spec
        self.tensors = weights.with_tied_copies()
        self._converted: dict[str, Tensor] = {}
        self._keys = self._spellings()
        self._in_memory, self._in_files = _of_other_form(self._spec)
        self._place = self._placement(adapter)
        wanted = (*_weights_of(adapter), *adapter.whole())
        if self._in_memory and any(self._has_other_form(self._place(name)) for name in wanted):
            self._convert()

    def find(self, name: str) -> str | None:
        """Return the key in `tensors` of what the adapter calls so."""
        return self._lookup(self._place(name))

    def new_name(self, name: str) -> str | None:
        """Return what files call a head that the base lacks, or None if the tensor is no head's."""
        found = self._spec.in_memory.find(name)
        is_expected = found.rest is None and not found.numbers
        is_beside = not found.pattern and name.count(".") <= 2
        return (
            self.weights.wrapper + self._spec.to_files(name) if is_expected or is_beside else None
        )

    def as_stored(self, made: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return changed tensors in the forms and under the names of the base's files."""
        if made.keys().isdisjoint(self._converted):
            return made
        live = {name: made.get(name, tensor) for name, tensor in self._converted.items()}
        match = Match(self._spec, "", True, frozenset())
        back = with_file_names(self._holding(live), match).tensors
        old, names = self.weights.checkpoint.tensors, self._names_of_other_form()
        return {name: tensor for name, tensor in made.items() if name not in live} | {
            name: back[own]
            for own, name in names.items()
            if not back[own].has_same_pieces(old[name])
        }

    def _spellings(self) -> dict[str, str]:
        """Return the key for each name that a tensor may have had. A live model's come first."""
        forms = [(-n, form, key) for key in self.tensors for n, form in enumerate(unwrapped(key))]
        own = self.weights.file_names
        files = {own.get(key, key.removeprefix(self.weights.wrapper)): key for key in self.tensors}
        live = {self._spec.to_memory(name): key for name, key in files.items()}
        return {form: key for _, form, key in sorted(forms)} | files | live

    def _forms(self, name: str) -> Iterator[str]:
        """Yield a name, and what transformers would try for it if it were an older release's."""
        yield name
        yield self._spec.in_memory.respelled(name)
        for entry in self._spec.entries[:1]:
            yield from loaded_names(entry, name)
        yield from unwrapped(name)

    def _lookup(self, name: str) -> str | None:
        return next((self._keys[form] for form in self._forms(name) if form in self._keys), None)

    def _has_other_form(self, name: str) -> bool:
        found = map(self._spec.in_memory.find, self._forms(name))
        return any(at.rest is None and at.pattern in self._in_memory for at in found)

    def _placement(self, adapter: Adapter) -> Callable[[str], str]:
        """Find the part of a composite model that the adapter was trained on, unless it was all."""

        def fits(place: Callable[[str], str]) -> bool:
            def exists(name: str) -> bool:
                return self._lookup(place(name)) is not None or self._has_other_form(place(name))

            return all(any(map(exists, weights_in(module, adapter))) for module in adapter.factors)

        if not self._spec.entries or not self._spec.entries[0].parts or fits(adapter.place):
            return adapter.place
        places = {
            name: partial(self._inside, *prefixes)
            for name, prefixes in part_prefixes(self.weights.checkpoint).items()
        }
        fitting = [name for name, place in places.items() if fits(place)]
        if len(fitting) > 1:
            raise UnsupportedError(
                f"The names of {adapter.url} fit the parts {some_names(fitting)} of "
                f"{self.weights.checkpoint.url} alike. Merge it into its own, with --part "
                f"{fitting[-1]} or the like."
            )
        return places[fitting[0]] if fitting else adapter.place

    def _inside(self, prefix: str, start: str, name: str) -> str:
        """Move a name into a part. A head stays where it is, unless the part has it."""
        moved = prefix + name.removeprefix(start)
        return moved if self._lookup(moved) or self._has_other_form(moved) else name

    def _names_of_other_form(self) -> dict[str, str]:
        """Return the stored name of each tensor that transformers converts, by its usual name."""
        names, find = self.weights.file_names.items(), self._spec.in_files.find
        return {own: name for name, own in names if find(own).pattern in self._in_files}

    def _convert(self) -> None:
        names = self._names_of_other_form()
        stored = self._holding({own: self.tensors.pop(name) for own, name in names.items()})
        self._converted = with_memory_names(stored, replace(self._spec, ties=[])).tensors
        self._keys = self._spellings() | {name: name for name in self._converted}
        self.tensors |= self._converted

    def _holding(self, tensors: dict[str, Tensor]) -> Checkpoint:
        return replace(self.weights.checkpoint, tensors=tensors, left_out=LeftOut())


def weights_in(module: str, adapter: Adapter) -> list[str]:
    """Return what a module's factors may be for. peft's names do not say."""
    own = plain(module)
    return [f"{own}.weight", f"{own}.in_proj_weight", *adapter.settings.targeted_parameters(own)]


def _weights_of(adapter: Adapter) -> Iterator[str]:
    return (name for module in adapter.factors for name in weights_in(module, adapter))


def _of_other_form(spec: Spec) -> tuple[set[str], set[str]]:
    """Return the patterns of the tensors that `spec.ops` change: in memory, and in files."""
    after = after_ops(spec.ops, spec.memory)
    in_memory = {template.name for template in {*spec.memory} - {*after}}
    return in_memory, {spec.names[template.name] for template in {*after} - {*spec.memory}}


def for_part(adapter: Adapter, whole: Checkpoint, part: str) -> Adapter:
    """Return what --part leaves of an adapter that was trained on the whole composite model."""
    entry, prefixes = type_of(whole), part_prefixes(whole).get(part)
    if entry is None or prefixes is None:
        return adapter
    prefix, start = prefixes

    def inside(name: str) -> str | None:
        forms = (form for form in loaded_names(entry, name) if form.startswith(prefix))
        return next((start + form.removeprefix(prefix) for form in forms), None)

    def as_head(name: str) -> str | None:
        forms = (form for form in loaded_names(entry, name) if part == "text")
        return next((form for form in forms if form.removesuffix(".weight").isidentifier()), None)

    if not any(map(inside, adapter.names())):
        return adapter
    others = [name for name in adapter.names() if not (inside(name) or as_head(name))]
    leave_out(others, f"they are in {adapter.url}, and not of the part {part!r}")
    kept = adapter.keeping(lambda name: bool(inside(name) or as_head(name)))
    return replace(kept, place=lambda name: inside(name) or as_head(name) or name)


def as_trained_class(weights: Weights, adapter: Adapter) -> Weights:
    """Return the base as the class that the adapter was trained on, where that matters."""
    spec = weights.spec
    if not spec.entries:
        return weights
    entry, found = spec.entries[0], spec.architecture
    wanted = _class_of_head(weights, adapter) or found
    kind, declared = entry.classes[wanted], declared_class(weights.checkpoint)
    # The files may hold the base model alone, as GPT-2's do, though it had a head in training.
    foreign = [name for name in adapter.names() if not spec.in_memory.find(name).pattern]
    if kind.strip and foreign:
        first = next(iter(entry.classes))
        if declared in entry.classes and declared.endswith(LANGUAGE_HEADS):
            wanted = declared
        elif first.endswith(LANGUAGE_HEADS) and any(n.startswith("lm_head") for n in foreign):
            wanted = first
    if wanted != found and wanted != declared:
        log.info("%s was trained on a %s, so the config now says so.", adapter.url, wanted)
    return weights if wanted == found else as_class(weights, wanted)


def with_trained_class(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Name the class of a model in training, whose config may be that of its base."""
    entry, head = type_of(checkpoint), adapter.settings.head
    if entry is None or head is None or (declared_class(checkpoint) or "").endswith(head):
        return checkpoint
    for name, kind in entry.classes.items():
        if name.endswith(head) and _head_of(entry, kind) & adapter.copies.keys():
            log.info("%s was trained as a %s, so the config now says so.", adapter.url, name)
            return with_config(checkpoint, (checkpoint.config or {}) | {"architectures": [name]})
    return checkpoint


def _class_of_head(weights: Weights, adapter: Adapter) -> str | None:
    """Return the class whose head for labels the adapter has, if it has one."""
    spec, settings, whole = weights.spec, adapter.settings, adapter.whole().keys()
    entry, live = spec.entries[0], set(map(spec.to_memory, weights.file_names.values()))
    classes = [name for name in entry.classes if name.endswith(settings.head or "")]
    if settings.head and spec.architecture in classes:
        return None
    heads = {name: _head_of(entry, entry.classes[name]) for name in classes}
    trained = [n for n in classes if heads[n] & (whole if settings.head else whole - live)]
    complete = [name for name in trained if heads[name] <= whole | live]
    if len(complete) > 1 and not settings.head:
        raise UnsupportedError(
            f"The head of {adapter.url} fits {some_names(complete)} alike. State its task_type in "
            "adapter_config.json."
        )
    if lost := [] if complete else trained or [n for n in classes if n == settings.trained_class]:
        missing = sorted(heads[lost[0]] - whole - live)
        if missing and settings.head:
            raise UnsupportedError(
                f"{adapter.url} was trained on a {lost[0]}, whose {some_names(missing)} is neither "
                f"in it nor in {weights.checkpoint.url}. Give the base that has this head, or "
                "train with task_type or modules_to_save, so that peft saves it."
            )
    return next(iter(complete), None)


def _head_of(entry: ModelType, kind: Architecture) -> set[str]:
    """Return the tensors that a class always has outside its base model."""
    names = {
        module + leaf
        for module, leaves in kind.tensors.items()
        for leaf, axes in leaves.items()
        if " if " not in axes and "{" not in module + leaf
    }
    inner = entry.base_prefix
    return set() if kind.strip else {n for n in names if not (inner and n.startswith(inner))}
