"""The table of transformers' model types, as `python -m scripts.type_table` recorded it.

There is one file for each type, with the names of `state_dict()`. In a name, `{i}`, `{j}`... stand
for the numbers of nested lists of modules. A condition is a formula over the config and the layer's
number `i`, or `?` where none was found.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

FOLDER = Path(__file__).with_name("types")
TRANSFORMERS = "5.27.1"
TIE = "tie_word_embeddings"
LABELS = "len(id2label)"
LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")

Tensors = dict[str, dict[str, str]]
"""By module and the rest of the name: each axis's place in `sizes` (`_` if not known, `*` for
any rank), and after `if` the place of its condition."""


class _Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class TiedPair(_Record, frozen=True):
    copy: str
    original: str
    when: str | None = None


class Architecture(_Record, frozen=True):
    """How a class differs from the type's first. None stands for the same as there."""

    strip: str = ""
    add: str = ""
    """The first class's names lose `strip` and gain `add`."""
    without: list[str] = []
    """The beginnings of names that it lacks."""
    tensors: Tensors = {}
    ties: list[TiedPair] | None = None
    renames: dict[str, str] | None = None


class Submodel(_Record, frozen=True):
    """A model inside the model. Its config may name another type than the one recorded."""

    type: str
    prefixes: dict[str, str]
    """Where it sits, with its class."""


class ModelType(_Record, frozen=True):
    classes: dict[str, Architecture]
    tensors: Tensors
    sizes: list[list[str]] = []
    """For each kind of axis, the formulas that were seen for its length."""
    conditions: list[str] = []
    lists: dict[str, tuple[str | None, str | None]] = {}
    """For each list of modules, its length and the condition for having it."""
    ties: list[TiedPair] = []
    ops: list[dict[str, Any]] = []
    """From `state_dict()` to the files. A length may be [place in `sizes`, divisor]."""
    renames: dict[str, str] = {}
    """After the ops, the longest of these beginnings that a name has is replaced."""
    missaved: dict[str, str] = {}
    """Beginnings of names that `save_pretrained` writes, with those that are published."""
    loads: list[tuple[list[str], dict[str, str]]] = []
    """How `from_pretrained` renames, in order: below which prefixes, and what by which regex."""
    base_prefix: str = ""
    """What it then adds to a name or takes from it, if that makes the name fit."""
    inexpressible: str | None = None
    """Why the ops are not known."""
    either_way: list[str] = []
    """Tensors whose last two axes may be swapped in a file."""
    not_linear: list[str] = []
    """The matrices called `weight` that are no linear layer's: embeddings, routers, Conv1D."""
    float32: list[str] = []
    float32_beside_float16: list[str] = []
    ignored: list[str] = []
    optional: list[str] = []
    """Regular expressions: names that transformers passes over, and that it does not miss."""
    unsaved: list[str] = []
    parts: dict[str, Submodel] = {}
    """By their key in the config."""
    text: str | None = None
    """Which of the parts is the language model."""
    defaults: dict[str, bool | None] = {}
    aliases: dict[str, str] = {}
    words: dict[str, list[str]] = {}
    """The values that the conditions were seen with."""


@cache
def type_names() -> frozenset[str]:
    return frozenset(file.stem for file in FOLDER.glob("*.json"))


def find_type(name: object) -> ModelType | None:
    return _load(name) if isinstance(name, str) and name in type_names() else None


@cache
def _load(name: str) -> ModelType:
    return msgspec.json.decode((FOLDER / f"{name}.json").read_bytes(), type=ModelType)


def with_longest_start(renames: dict[str, str], name: str) -> str:
    fitting = (old for old in renames if name == old or (name.startswith(old) and old[-1:] in "."))
    old = max(fitting, key=len, default=None)
    return name if old is None else renames[old] + name[len(old) :]


def loaded_names(entry: ModelType, name: str) -> list[str]:
    """Return the names in memory that transformers tries for a stored name, in its order."""
    new = name
    for scopes, texts in entry.loads:
        if (scope := next(filter(new.startswith, scopes), None)) is None:
            continue
        rest = new.removeprefix(scope)
        if match := next(filter(None, (re.search(regex, rest) for regex in texts)), None):
            text = texts[match.re.pattern]
            text = text.replace("\\1", match[1] or "") if match.re.groups else text
            new = scope + rest.replace(match[0], text, 1)
    base = entry.base_prefix
    return [form for own in (new, name) for form in (own.removeprefix(base), base + own, own)]
