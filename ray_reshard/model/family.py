"""Families of models: the schema of their files, and finding and loading those.

docs/reference/families.md describes each key.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import structs

from ray_reshard.core.documents import check_document, load_own_yaml, load_yaml
from ray_reshard.core.errors import LayoutError, ReshardError, UsageError
from ray_reshard.core.plugins import plugins
from ray_reshard.model.formulas import Choices, Formula, check
from ray_reshard.model.table import TIE, ModelType, find_type
from ray_reshard.ops.spec import Transform
from ray_reshard.sharding.norms import Norm
from ray_reshard.sharding.spec import Strict

_Axis = Annotated[int, msgspec.Meta(ge=0)]
Sizes = dict[str, Choices]
Steps = list[dict[str, Any]]
"""Transforms whose numbers may be formulas, and which may each have a `when`."""


class Stretch(Strict, frozen=True):
    """A part of the cut dimension, of which every rank has its share."""

    size: Formula
    heads: Formula | None = None
    repeat: Formula = False

    def __post_init__(self) -> None:
        check(self.size, self.heads, self.repeat)


class Entry(Strict, frozen=True):
    """One tensor. Without `shape` any shape will do, and without `cut` it is replicated."""

    shape: list[Formula | None] | None = None
    cut: _Axis | None = None
    heads: Formula | None = None
    repeat: Formula = False
    sections: list[Stretch] = []
    vocabulary: bool = False
    stacked: bool = False
    when: Formula = True
    optional: Formula = False
    bias: Formula | None = None
    schemes: list[str] | None = None

    def __post_init__(self) -> None:
        check(*self.shape or (), self.heads, self.repeat, self.when, self.optional, self.bias)
        if self.cut is not None and self.cut >= len(self.shape or ()):
            raise ValueError("'cut' must be an axis of 'shape'")
        if self.cut is None and (self.heads is not None or self.vocabulary or self.sections):
            raise ValueError("'heads', 'sections' and 'vocabulary' need 'cut'")


class BlockSpec(Strict, frozen=True):
    """A kind of module. `plain` turns its tensors into those of the block that it extends."""

    extends: str | None = None
    sizes: Sizes = {}
    tensors: dict[str, Entry | None] = {}
    plain: Steps = []

    def __post_init__(self) -> None:
        check(*self.sizes.values())


class Use(Strict, frozen=True, rename={"block": "is"}):
    """A block in its place, which by default is its key."""

    block: str
    at: str | list[str] | None = None
    when: Formula = True
    sizes: Sizes = {}
    names: dict[str, str | list[str]] = {}

    def __post_init__(self) -> None:
        check(self.when, *self.sizes.values())


class LayerStack(Strict, frozen=True):
    """Blocks that repeat `count` times, or stand once if `at` has no `{layer}`."""

    at: str | list[str] = ""
    config: str | None = None
    count: Choices | None = None
    extra: Choices | None = None
    stage: Literal["first", "last"] | None = None
    when: Formula = True
    optional: bool = False
    like: str | None = None
    either: Annotated[list[str], msgspec.Meta(max_length=4)] = []
    sizes: Sizes = {}
    blocks: dict[str, Use | None] = {}
    tensors: dict[str, Entry | None] = {}

    def __post_init__(self) -> None:
        check(self.count, self.extra, self.when, *self.either, *self.sizes.values())


class Tied(Strict, frozen=True):
    """The names are by default those of the blocks `head` and `embedding`."""

    head: str | None = None
    embedding: str | None = None
    default: bool | None = None
    """Without one, the table has that of the nearest family."""


class ServingKey(Strict, frozen=True, rename={"form": "as"}):
    """A key of the config that vLLM reads, and that transformers neither needs nor saves.

    `each_layer` gives a list of its values for the layers, less those that are false. `as` makes
    that list a text or a count. With `appended`, the value is one more entry of the config's list.
    """

    value: Choices | None = None
    each_layer: Choices | None = None
    form: Literal["list", "text", "count"] = "list"
    appended: bool = False
    when: Formula = True
    unless: Formula = False

    def __post_init__(self) -> None:
        check(self.value, self.each_layer, self.when, self.unless)
        if (self.value is None) == (self.each_layer is None):
            raise ValueError("give either 'value' or 'each_layer'")


class SchemeRule(Strict, frozen=True):
    """What servers ask of a family in one scheme of --quantize, if `when` holds."""

    when: Formula = True
    refused: str | None = None
    """Why none would serve it correctly."""
    config: dict[str, Any] = {}
    """The keys to set in its config."""
    compressed_tensors: bool = False
    """Whether `fp8` is stored in that library's form, and not in DeepSeek's."""

    def __post_init__(self) -> None:
        check(self.when)


class Family(Strict, frozen=True):
    """Which blocks a kind of model has, and where.

    The loader sets `name`, and `lineage` to the family's own name and those that it extends.
    """

    name: str
    lineage: list[str]
    stacks: dict[str, LayerStack | None]
    config: str | None = None
    defaults: dict[str, Any] = {}
    prefix: str | list[str] = ""
    base: str | None = None
    sizes: Sizes = {}
    blocks: dict[str, BlockSpec] = {}
    branches: dict[str, Annotated[list[str], msgspec.Meta(min_length=2)] | None] = {}
    stored_fused: bool | list[str] = False
    tied: Tied | None = None
    keep_fp32: list[str] = []
    serving: dict[str, ServingKey | None] = {}
    schemes: dict[str, SchemeRule | None] = {}
    norms: list[Norm] = []
    packed: list[Transform] = []
    transforms: list[Transform] = []
    output_axis: Annotated[int, msgspec.Meta(ge=0, le=1)] = 0
    loose: bool = False
    """Whether it lists what some of its models have, and not what a config calls for."""

    def __post_init__(self) -> None:
        check(*self.sizes.values())

    @property
    def is_listed(self) -> bool:
        """Whether it has a name, and is no user's file."""
        return self.lineage[0].isidentifier()

    @property
    def nearest_type(self) -> ModelType | None:
        """The table's entry for this family, or else for the nearest that it extends."""
        return next(filter(None, map(find_type, self.lineage)), None)


class FlatKeys(Strict, frozen=True):
    """The short form of a family with one stack of layers, which lists tensors and no blocks."""

    layers: str | None = None
    first: dict[str, Entry | None] | None = None
    layer: dict[str, Entry | None] | None = None
    last: dict[str, Entry | None] | None = None


_HERE = Path(__file__).parent
_MAX_LINEAGE = 16

Document = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ModelFile:
    url: str
    data: bytes


def named_family(model: str | ModelFile) -> Family:
    """Return the family that --model names."""
    if isinstance(model, ModelFile):
        return _family(load_yaml(model.data, model.url, LayoutError), model.url, model.url)
    return _listed(_file_of(model, "--model"))


def family_of(config: Mapping[str, Any] | None) -> Family | None:
    match config:
        case {"model_type": str(name)}:
            file = _find("families", name)
        case {"architectures": [str(architecture), *_]}:
            file = _find("families", re.sub(r"For[A-Z].*|LMHeadModel", "", architecture))
        case _:
            file = None
    if file is None:
        return None
    text = (config or {}).get(_listed(file).config or "")
    inner = _find("families", text.get("model_type")) if isinstance(text, dict) else None
    is_other = inner and inner.stem not in _listed(file).lineage and not _listed(inner).config
    return _around(file, inner.stem) if inner and is_other else _listed(file)


def required_family(
    config: Mapping[str, Any] | None,
    url: str,
    needed_by: str,
    error: type[ReshardError] = LayoutError,
    alike: Callable[[], list[str]] = list,
    otherwise: str = "",
) -> Family:
    """`otherwise` says what works without one, for those that know."""
    if family := family_of(config):
        return family
    if config is None:
        raise error(
            f"{needed_by} needs the model's family, but {url} has no config.json. Give --config "
            f"with the base model's folder. {otherwise}".rstrip()
        )
    kind = config.get("model_type")
    cause = "no model_type in its config.json" if kind is None else f"model_type {kind!r}"
    way = "Give the model's own --config, or a --model that 'ray-reshard models' lists."
    if names := alike():
        way = (
            f"Its tensors are those of {' and of '.join(names)}: if it also computes the same, "
            f"give --model {names[0]}."
        )
    example = f"extends: {names[0]}" if names else "extends: llama"
    raise error(
        f"{needed_by} needs the model's family, but {url} has {cause}. {way} A family of your "
        f"own is a YAML file for --model, such as '{example}' and the blocks "
        f"that differ: see docs/reference/families.md. {otherwise}".rstrip()
    )


def family_names() -> list[str]:
    return [file.stem for file in (_files("families", True) | _files("families", False)).values()]


def block_lineage(family: Family, name: str) -> tuple[tuple[str, BlockSpec], ...]:
    """Return a block, and then each that it extends."""
    found: list[tuple[str, BlockSpec]] = []
    parent: str | None = name
    while parent is not None:
        file = None if parent in family.blocks else _find("blocks", parent)
        if len(found) > _MAX_LINEAGE or not (file or parent in family.blocks):
            known = ", ".join(file.stem for file in _files("blocks", False).values())
            raise LayoutError(
                f"{family.name} uses the block {parent!r}, which does not exist or extends itself. "
                f"Describe it under 'blocks', or use one of {known}."
            )
        found.append((parent, _block(file) if file else family.blocks[parent]))
        parent = found[-1][1].extends
    return tuple(found)


@cache
def _files(kind: str, of_plugins: bool) -> dict[str, Path]:
    """A plugin is a package with any of the folders `families`, `parts` and `blocks`."""
    packages = plugins("models").values() if of_plugins else ()
    folders = [Path(path) for package in packages for path in package.__path__]
    files = (f for at in (folders if of_plugins else [_HERE]) for f in (at / kind).glob("*.yaml"))
    return {_plain(file.stem): file for file in sorted(files)}


def _find(kind: str, name: object) -> Path | None:
    key = _plain(str(name))
    return _files(kind, False).get(key) or _files(kind, True).get(key)


def _plain(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower())


def _file_of(name: object, named_by: str) -> Path:
    if (file := _find("families", name)) is None:
        names = ", ".join(family_names())
        raise UsageError(f"{named_by} names {name!r}, which is no family. There are {names}.")
    return file


@cache
def _block(file: Path) -> BlockSpec:
    return check_document(load_own_yaml(file), BlockSpec, file.name, LayoutError)


@cache
def _listed(file: Path) -> Family:
    return _family(load_own_yaml(file), file.name, f"the {file.stem} family")


@cache
def _around(file: Path, text_family: str) -> Family:
    """Return a composite family with another text model than its usual one."""
    document = load_own_yaml(file) | {"extends": text_family}
    return _family(document, file.name, f"the {file.stem} family")


def _family(document: object, url: str, name: str) -> Family:
    """What transformers assumes where a config is silent is stated once, in the table."""
    family = check_document(_extended(document, url) | {"name": name}, Family, url, LayoutError)
    if (entry := find_type(family.lineage[0])) is None:
        return family
    defaults: dict[str, Any] = {}
    for path, value in entry.defaults.items():
        outer, _, key = path.rpartition(".")
        if value is not None and key != TIE:
            (defaults.setdefault(outer, {}) if outer not in ("", family.config) else defaults)[
                key
            ] = value
    return structs.replace(family, defaults=defaults | family.defaults)


def _extended(content: object, url: str, depth: int = 0) -> Document:
    """Defaults are transformers' for one model_type, so they are not inherited."""
    document = _with_stacks(dict(check_document(content, Document, url, LayoutError)), url)
    parts = check_document(document.pop("with", []), list[str], f"'with' in {url}", LayoutError)
    parent = _parent(document.pop("extends"), url, depth) if "extends" in document else {}
    for part in parts:
        if (file := _find("parts", part)) is None:
            known = ", ".join(file.stem for file in _files("parts", False).values())
            raise LayoutError(f"'with' in {url} names {part!r}, which is none of {known}.")
        parent = _merged(parent, load_own_yaml(file))
    lineage = [url.removesuffix(".yaml"), *parent.get("lineage", [])]
    return _merged(parent | {"defaults": {}}, document | {"lineage": lineage})


def _parent(name: object, url: str, depth: int) -> Document:
    if depth > _MAX_LINEAGE:
        raise LayoutError(f"{url} extends itself. Correct 'extends'.")
    file = _file_of(name, f"'extends' in {url}")
    return _extended(load_own_yaml(file), file.name, depth + 1)


def _merged(parent: Document, child: Document, *, deep: bool = True) -> Document:
    """Mappings are merged, but a tensor's entry is replaced, like all the rest."""
    merged = dict(parent)
    for key, value in child.items():
        both = deep and isinstance(value, dict) and isinstance(parent.get(key), dict)
        merged[key] = _merged(parent[key], value, deep=key != "tensors") if both else value
    return merged


def _with_stacks(document: Document, url: str) -> Document:
    """Restate the flat form's keys as stacks."""
    flat = {key: document.pop(key) for key in FlatKeys.__struct_fields__ if key in document}
    if not flat:
        return document
    keys = check_document(flat, FlatKeys, url, LayoutError)
    if keys.layers is None and not document.keys() & {"extends", "stacks"}:
        raise LayoutError(f"{url}: Object missing required field `layers`. Correct that key.")
    stacks: Document = {
        "first": {"stage": "first"},
        "layer": {"count": "layers", "extra": "extra_layers"},
        "last": {"stage": "last"},
    }
    if keys.layers is not None:
        stacks["layer"]["at"] = f"{keys.layers}.{{layer}}"
    for name, stack in stacks.items():
        stack["tensors"] = msgspec.to_builtins(getattr(keys, name) or {})
    return _merged({"stacks": stacks, "loose": True}, document)
