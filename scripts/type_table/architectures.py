"""The other classes of a type, such as its classifiers, as differences from the first."""

import inspect
import sys
from dataclasses import dataclass

from transformers import PreTrainedModel

from ray_reshard.model.table import LABELS, Architecture, TiedPair, with_longest_start
from scripts.type_table.conditions import UNKNOWN
from scripts.type_table.conversions import Conversions, InexpressibleError
from scripts.type_table.observing import observe
from scripts.type_table.patterns import Patterns
from scripts.type_table.probing import switched

_MOST_OWN_TENSORS = 40
_SEVEN_LABELS = {str(label): str(label) for label in range(7)}
_FIRST = ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification")


@dataclass
class _Moved:
    """The first class's patterns, for names that lost `strip` and gained `add`."""

    patterns: Patterns
    strip: str
    add: str

    def forward(self, name):
        return self.add + name.removeprefix(self.strip) if name.startswith(self.strip) else None

    def of(self, name):
        if not name.startswith(self.add):
            return name, ()
        pattern, numbers = self.patterns.of(self.strip + name.removeprefix(self.add))
        return self.forward(pattern), numbers


def other_classes(base, patterns, known, ties, renames, encode):
    """`known` are the first class's patterns, and `encode` writes tensors as the table does."""
    given = base.given | {"id2label": _SEVEN_LABELS, "label2id": None}
    for name in _class_names(base):
        if seen := observe(given["model_type"], given, name):
            flips = switched(seen, (seen.trace.read - base.trace.read) | {"tie_word_embeddings"})
            if described := _described(
                [seen, *flips], base, patterns, known, ties, renames, encode
            ):
                yield name, described


def _class_names(base):
    module = sys.modules[type(base.model).__module__]
    classes = (getattr(module, name, None) for name in getattr(module, "__all__", ()))
    names = [
        kind.__name__
        for kind in classes
        if inspect.isclass(kind)
        and issubclass(kind, PreTrainedModel)
        and kind.config_class is type(base.model.config)
        and kind is not type(base.model)
        and "pretrainedmodel" not in kind.__name__.lower()
    ]
    return sorted(names, key=lambda name: ([not name.endswith(end) for end in _FIRST], name))


def _described(observations, base, patterns, known, ties, renames, encode):
    seen, prefix = observations[0], f"{base.model.base_model_prefix}."
    moves = [_Moved(patterns, *move) for move in (("", ""), (prefix, ""), ("", prefix))]
    move = max(moves, key=lambda move: len(seen.shapes.keys() & map(move.forward, base.shapes)))
    held = [{move.of(name)[0]: name for name in other.shapes} for other in observations]
    inherited = {move.forward(pattern) for pattern in known} - {None}
    own = {
        pattern: _head_shape(other, name)
        for other, names in zip(observations, held, strict=True)
        for pattern, name in names.items()
        if pattern not in inherited
    }
    if len(own) > _MOST_OWN_TENSORS or any("{" in p for p in own) or own.keys() >= held[0].keys():
        return None
    always = set.intersection(*map(set, held))
    tensors = [(p, shape, None if p in always else UNKNOWN) for p, shape in own.items()]
    lacking = {move.forward(patterns.of(name)[0]) for name in base.shapes} - {None, *held[0]}
    conversions = Conversions(move)
    try:
        conversions.add(seen)
        own_renames = conversions.renames()
    except InexpressibleError:
        own_renames = renames
    inherits = not (move.strip or move.add) and all(
        with_longest_start(renames, pattern) == with_longest_start(own_renames, pattern)
        for pattern in conversions.names
    )
    own_ties = [TiedPair(copy, *tie) for copy, tie in Patterns(observations).ties() if tie]
    return Architecture(
        move.strip,
        move.add,
        sorted({_first_absent(pattern, held[0]) for pattern in lacking}),
        encode(tensors),
        None if own_ties == ties else own_ties,
        None if inherits or own_renames == renames else own_renames,
    )


def _head_shape(seen, name):
    lengths = seen.model.state_dict()[name].shape
    return [
        (formula,) if formula else (LABELS,) if length == len(_SEVEN_LABELS) else ()
        for formula, length in zip(seen.shapes[name], lengths, strict=True)
    ]


def _first_absent(pattern, held):
    parts = pattern.split(".")
    starts = (".".join(parts[:length]) + "." for length in range(1, len(parts)))
    return next((s for s in starts if not any(name.startswith(s) for name in held)), pattern)
