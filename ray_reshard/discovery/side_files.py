"""The files that travel with a model's weights: those that a loader reads, and no others.

People upload a target as it is, so a file is carried only if it is known to be the model's, or if
--carry asks for it. Everything else is named as left out.
"""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

from ray_reshard.containers.options import ReadOptions
from ray_reshard.core import limits
from ray_reshard.core.checkpoint import CONFIG, Checkpoint
from ray_reshard.core.documents import parse_json
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
)
from ray_reshard.core.sources import MemorySource, Source
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.tokenizer import (
    MORE_TEMPLATES,
    SETTINGS,
    TOKENIZER_FILES,
    announce_tokenizer,
    is_tokenizer_file,
    needs_own_tokenizer,
    superseded,
)
from ray_reshard.discovery.file_kinds import INDEX, SAVED_STATE, TRACKER, is_weights, likely_step
from ray_reshard.storage.folder import Folder, is_inside
from ray_reshard.storage.state import FOLDER
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)

T = TypeVar("T")

PIPELINE = "model_index.json"
"""It lists the parts of a diffusers pipeline."""
# sentence-transformers lists its modules in the first, and a router its own in one of the others.
MODULES, _ROUTERS = "modules.json", ("router_config.json", CONFIG)

LOADED_FILES = (
    rf"{TOKENIZER_FILES}|config(\.[\d.]+)?\.json|params\.json|modules\.json|model_index\.json"
    r"|(generation|(video_)?preprocessor|(image_)?processor|audio_tokenizer|adapter|scheduler"
    r"|quantize|quantization|(hf_)?quant|sentence_\w+|router|open_clip)_config\.json"
    r"|config_sentence_transformers\.json"
)
"""The files that decide how a model loads, apart from its own code."""

_NOTICES = (
    r"(?i:(readme|([a-z]+[-_])?licen[cs]e|(third[-_]party[-_])?notices?|copying|copyright"
    r"|(acceptable_)?use_policy)(?!.*(key|secret|token|passw|credential))"
    r"([-_][\w-]+)?(\.(md|txt|rst|pdf))?)|\.gitattributes"
)
_MODEL_FILES = re.compile(rf"{LOADED_FILES}|{_NOTICES}")
# What Trainer and Accelerate read beside the weights and the optimizer when they resume.
_TRAINER_FILES = re.compile(
    r"trainer_state\.json|(scheduler|scaler|sampler)(_\d+)?\.(pt|bin)"
    r"|rng_state(_\d+)?\.pth|random_states_\d+\.pkl"
)
# A processor keeps its further tokenizers in such folders.
_LOADED_FOLDERS = re.compile(rf"{MORE_TEMPLATES}|\w+_(tokenizer|processor)|custom_generate")
_IS_ROUTER = re.compile(r"(?i)router|asym|\.models$")
_UNNAMED = re.compile(
    rf"{TRACKER}|{INDEX}|ray-reshard\.json|(__\d+)?\.metadata|\.git|\.cache|{FOLDER}|__pycache__"
)
_RUN_FOLDERS = re.compile(
    r"runs|logs?|wandb|tb(_logs)?|tensorboard|mlruns|swanlog|(mp_)?rank_[\d_]+"
    r"|(optim|optimizer|lr_scheduler|dataloader)(_\w+)?"
)
# The Hub's cache, git-annex and DVC link a file's name to a file that is named by its hash.
_CONTENT_HASH = re.compile(r"[0-9a-f]{30}")
_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|(?:.*\\\r?\n)*.*)", re.MULTILINE
)
_DECLARES_CODE = re.compile(rb"auto_map|custom_pipelines")
_VOCABULARY_NAMES = re.compile(r"(?i)vocab_files_names\b[^={]*=\s*\{([^}]*)\}")
_LFS_POINTER = b"version https://git-lfs"
_LFS_POINTER_SIZES = range(len(_LFS_POINTER), 200)
_MOST_NAMED = 4

NOT_THE_MODELS = "no loader of the model reads such files. --carry NAME copies one"
AN_ADAPTER = "it is an adapter, which --adapter would merge"
_OTHER_WEIGHTS = "weights beside the checkpoint"
MAY_BE_TRAINED = (AN_ADAPTER, _OTHER_WEIGHTS)
"""How the reasons begin for leaving out what the user may have meant to be in the model."""


def read_config(file: StoredFile) -> dict[str, Any]:
    return parse_json(file.read_all(), dict[str, Any], file.url)


def with_side_files(
    checkpoint: Checkpoint, folder: Folder, options: ReadOptions, *, prefix: str = ""
) -> Checkpoint:
    """Add a folder's side files where the checkpoint has none of that name yet.

    Call it from the nearest folder to the farthest. `prefix` is for the names in messages.
    """
    files = _Tree(folder)
    wanted = [path for path in files.loaded() if _MODEL_FILES.fullmatch(_leaf(path))]
    wanted = [path for path in wanted if not needs_own_tokenizer(path) or files.has_code_for(path)]
    wanted += [path for path in files.loaded() if path.startswith(f"{MORE_TEMPLATES}/")]
    wanted += filter(_TRAINER_FILES.fullmatch, folder.files if options.optimizer else ())
    asked = _asked_for(files, checkpoint, options.carry)
    checkpoint = _with_files(checkpoint, files, [*wanted, *asked], asked, prefix)
    code = _declared_code(checkpoint, files, options.config)
    return _with_files(checkpoint, files, code, asked, prefix)


def naming_the_rest(
    checkpoint: Checkpoint, folder: Folder, options: ReadOptions, *, prefix: str = ""
) -> Checkpoint:
    """Note each file of a folder that is neither read nor carried, so that it is named."""
    read = {source.url for source in checkpoint.sources}
    read |= {options.source_layout.url} if options.source_layout else set()
    entered = (url.removeprefix(f"{folder.url}/") for url in weight_files(checkpoint))
    files, folders = _Tree(folder.without(path.partition("/")[0] for path in entered)).walk()
    left = [p for p in files if p not in checkpoint.side_files and f"{folder.url}/{p}" not in read]
    # A tokenizer that is left has given way to another folder's, which was announced.
    left = [path for path in left if not is_tokenizer_file(path) or needs_own_tokenizer(path)]
    weights = {p for p in left if is_weights(p) and not re.fullmatch(SAVED_STATE, _leaf(p))}
    first = _leaf(checkpoint.sources[0].url) if checkpoint.sources else checkpoint.url
    reasons = dict.fromkeys(_folded([path for path in left if path not in weights]), NOT_THE_MODELS)
    reasons |= dict.fromkeys(
        _folded(sorted(weights)), f"{_OTHER_WEIGHTS} of {first} are not read with it"
    )
    skipped = {prefix + path: why for path, why in (reasons | folders).items()}
    return replace(checkpoint, skipped=skipped | checkpoint.skipped)


def declared_folders(folder: Folder) -> dict[str, Folder | None]:
    """Return the subfolders that a model's files say it loads, with None for one that is absent."""
    if folder.files.keys().isdisjoint((MODULES, PIPELINE)):
        return {}
    tree = _Tree(folder)
    return {path: tree.folder(path) for path in tree.declared if path}


def weight_files(checkpoint: Checkpoint) -> list[str]:
    """Return the URLs of the sources that are no side files."""
    beside = {int(n) for content in checkpoint.side_files.values() for n in content.pieces.source}
    return [source.url for n, source in enumerate(checkpoint.sources) if n not in beside]


def warn_of_idle_globs(checkpoint: Checkpoint, globs: Sequence[str]) -> None:
    for glob in globs:
        if not any(_matches(glob, path) for path in checkpoint.side_files):
            log.warning("--carry %r matches no file beside %s.", glob, checkpoint.url)


class _Tree:
    """A folder's files by path. A subfolder is listed when it is first needed, and only once."""

    def __init__(self, folder: Folder) -> None:
        self.url, self._folders = folder.url, {"": folder}

    def folder(self, path: str) -> Folder | None:
        if path not in self._folders:
            above, _, name = path.rpartition("/")
            if (outer := self.folder(above)) is None or name not in outer.folders:
                return None
            self._folders[path] = outer.look_into(name)
        return self._folders[path]

    def file(self, path: str) -> StoredFile | None:
        above, _, name = path.rpartition("/")
        folder = self.folder(above)
        return folder.files.get(name) if folder else None

    def files_in(self, path: str) -> list[str]:
        """Links that lead nowhere are among them."""
        folder = self.folder(path)
        names = [*folder.files, *folder.dangling()] if folder else []
        return [f"{path}/{name}".removeprefix("/") for name in names if _is_storable(name)]

    def loaded(self) -> list[str]:
        """Return the files at the top, and those of the subfolders that a loader looks into."""
        paths = ["", *filter(_LOADED_FOLDERS.fullmatch, self._folders[""].folders)]
        paths += self.declared
        return [path for folder in dict.fromkeys(paths) for path in self.files_in(folder)]

    @cached_property
    def declared(self) -> dict[str, list[str]]:
        """The subfolders that the model says it loads, each with the modules of its classes."""
        found: dict[str, list[str]] = {}
        for module in self._json(MODULES, list[dict[str, Any]]):
            found[str(module.get("path"))] = [str(module.get("type")).rpartition(".")[0]]
        for path in [path for path, (module,) in found.items() if _IS_ROUTER.search(module)]:
            for name in _ROUTERS:
                kinds = self._json(f"{path}/{name}".removeprefix("/"), dict[str, Any]).get("types")
                for inner, kind in kinds.items() if isinstance(kinds, dict) else ():
                    found[f"{path}/{inner}".removeprefix("/")] = [str(kind).rpartition(".")[0]]
        for name, entry in self._json(PIPELINE, dict[str, Any]).items():
            match entry:
                case [str(library), str()] if name == "_class_name":
                    found[""] = [library]
                case [str(library), str()]:
                    found[name] = [f"{name}.{library}"]
        return {path: modules for path, modules in found.items() if not path or _is_storable(path)}

    def has_code_for(self, vocabulary: str) -> bool:
        """Whether the tokenizer beside a file has a class of its own, which may load any file."""
        file = self.file(vocabulary.removesuffix(_leaf(vocabulary)) + SETTINGS)
        return file is not None and _DECLARES_CODE.search(file.read_all()) is not None

    def _json(self, path: str, kind: type[T]) -> T:
        file = self.file(path)
        return (
            parse_json(file.read_all(), kind, file.url) if file and not _fault_of(file) else kind()
        )

    def walk(
        self, is_asked: Callable[[str], bool] | None = None
    ) -> tuple[list[str], dict[str, str]]:
        """Return every file, and the folders that were not entered, each with the reason."""
        files, folders = self._named_files(""), dict[str, str]()
        for top in self._folders[""].folders:
            pending, found, unentered = [top], [], {}
            for path in pending:
                if _UNNAMED.fullmatch(_leaf(path)):
                    continue
                if why := self._why_not_entered(path, is_asked is not None and is_asked(path)):
                    unentered[f"{path}/"] = why
                elif folder := self.folder(path):
                    found += self._named_files(path)
                    pending += (f"{path}/{name}" for name in folder.folders)
                is_large = len(found) + len(pending) > limits.MAX_SIDE_ENTRIES
                if is_large or path.count("/") > limits.MAX_NESTING:
                    why = f"it holds over {limits.MAX_SIDE_ENTRIES:,} files and folders"
                    found, unentered = [], {f"{top}/": why}
                    break
            files, folders = files + found, folders | unentered
        return files, folders

    def _named_files(self, path: str) -> list[str]:
        folder = self.folder(path)
        names = [*folder.files, *folder.dangling()] if folder else []
        return [f"{path}/{n}".removeprefix("/") for n in names if not _UNNAMED.fullmatch(n)]

    def _why_not_entered(self, path: str, is_asked: bool) -> str | None:
        name = _leaf(path)
        if not is_asked:
            if likely_step(path) is not None and path == name:
                return "other steps are not read"
            is_link = os.path.islink(f"{self.url}/{path}")
            if is_link or name.startswith(".") or _RUN_FOLDERS.fullmatch(name):
                return NOT_THE_MODELS
        folder = self.folder(path)
        if folder and FOLDER in folder.folders:
            return "it is the result of a conversion"
        if folder and "adapter_config.json" in folder.files and not is_asked:
            return AN_ADAPTER
        return None


def _with_files(
    checkpoint: Checkpoint, tree: _Tree, paths: Iterable[str], asked: Collection[str], prefix: str
) -> Checkpoint:
    held = checkpoint.side_files
    paths = [path for path in dict.fromkeys(paths) if path not in held or is_tokenizer_file(path)]
    files, skipped = {}, {}
    for path in paths:
        file = tree.file(path)
        fault = _fault_of(file) or (None if path in asked else _fault_of_link(f"{tree.url}/{path}"))
        if fault and path not in held and re.fullmatch(rf"{LOADED_FILES}|.*\.py", _leaf(path)):
            raise IncompleteCheckpointError(
                f"{tree.url}/{path} is {fault}. Put the file itself there, or remove this one."
            )
        if file and not fault:
            files[path] = file
        elif path not in held:
            skipped[prefix + path] = f"it is {fault}"
    if not (files or skipped):
        return checkpoint
    # This folder's files may have been taken already.
    urls = {checkpoint.sources[n].url for content in held.values() for n in content.pieces.source}
    files = {path: file for path, file in files.items() if file.url not in urls}
    unused = superseded(checkpoint, files)
    if unused:
        own = next(filter(is_tokenizer_file, held))
        nearer = checkpoint.sources[held[own].pieces.source[0]].url if held[own].size else own
        announce_tokenizer(nearer.removesuffix(f"/{own}"), tree.url)
    taken = {path: file for path, file in files.items() if path not in unused and path not in held}
    store = next(iter(taken.values())).store if taken else None
    contents = store.map(_as_utf8, list(taken.values())) if store else []
    added = dict(zip(taken, map(checkpoint.bytes_of, contents), strict=True))
    return replace(
        checkpoint,
        side_files=held | added,
        skipped=checkpoint.skipped | skipped,
        config=read_config(taken[CONFIG]) if CONFIG in taken else checkpoint.config,
    )


def as_side_file(checkpoint: Checkpoint, file: StoredFile) -> Tensor:
    return checkpoint.bytes_of(_as_utf8(file))


def _as_utf8(file: StoredFile) -> Source:
    """transformers refuses JSON with a byte order mark, and puts a template's in the prompt."""
    if not file.size or not file.name.endswith((".json", ".jinja")):
        return file
    if (encoding := json.detect_encoding(file.read(0, min(4, file.size)))) == "utf-8":
        return file
    try:
        return MemorySource(file.url, file.read_all().decode(encoding).encode())
    except UnicodeError as error:
        raise DamagedCheckpointError(f"{file.url} is no text: {error}. Copy it again.") from None


def _fault_of(file: StoredFile | None) -> str | None:
    if file is None:
        return "a link that leads nowhere"
    if file.size in _LFS_POINTER_SIZES and file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
        return "a Git LFS pointer, which 'git lfs pull' replaces"
    return None


def _fault_of_link(path: str) -> str | None:
    """A link with a model file's name could otherwise publish any file that we may read."""
    target = os.path.realpath(path) if os.path.islink(path) else path
    own, name = _leaf(path), _leaf(target)
    # Other programs keep their credentials in a config.json, so not any model file's name will do.
    is_alike = any(
        re.fullmatch(k, own) and re.fullmatch(k, name) for k in (TOKENIZER_FILES, _NOTICES)
    )
    if name == own or is_alike or _CONTENT_HASH.search(name):
        return None
    return f"a link to {target}, which is named like another kind of file (--carry takes it anyway)"


def _asked_for(tree: _Tree, checkpoint: Checkpoint, globs: Sequence[str]) -> list[str]:
    if not globs:
        return []
    named = {part for glob in globs for part in glob.split("/")}
    paths, unentered = tree.walk(lambda path: _leaf(path) in named)
    for path, why in unentered.items():
        if path.removesuffix("/") in named:
            raise UnsupportedError(f"--carry cannot take {tree.url}/{path}: {why}.")
    read = set(weight_files(checkpoint))
    paths = [p for p in paths if _is_storable(p) and f"{tree.url}/{p}" not in read]
    return [path for path in paths if any(_matches(glob, path) for glob in globs)]


def _matches(glob: str, path: str) -> bool:
    """`*` crosses slashes. Hidden files and weights are matched only by a glob that says so."""
    glob = glob.removeprefix("./").rstrip("/")
    if _leaf(path).startswith(".") and not _leaf(glob).startswith("."):
        return False
    if glob in ("*", "**") and is_weights(path):
        return False
    return path == glob or fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}/*")


def _declared_code(
    checkpoint: Checkpoint, tree: _Tree, given_config: dict[str, Any] | None
) -> list[str]:
    """Return the modules that the configs name, all that those import, and their vocabularies."""
    top = tree.folder("")
    if top is None or not any(n.endswith((".py", "/")) and n[0] != "." for n in top.names):
        return []
    configs = [name for name in checkpoint.side_files if name.endswith("config.json")]
    configs = [name for name in configs if _DECLARES_CODE.search(checkpoint.side_file(name))]
    documents = [given_config, *(checkpoint.json_file(name) for name in configs)]
    modules = [name.rpartition("--")[2].rpartition(".")[0] for name in _class_names(documents)]
    modules += chain.from_iterable(tree.declared.values())
    pending = [path for module in modules for path in _files_of_module([], module)]
    pending += ["custom_generate/generate.py", "custom_generate/requirements.txt"]
    found, seen = [], set()
    for path in pending:
        if path in seen:
            continue
        seen.add(path)
        if path in checkpoint.side_files:
            text = checkpoint.side_file(path)
        elif file := tree.file(path):
            text = file.read_all() if path.endswith(".py") else b""
            found.append(path)
        else:
            continue
        pending += _needed_by(path, text.decode(errors="replace")) if path.endswith(".py") else ()
    return found


def _class_names(value: object, is_listed: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _class_names(inner, is_listed or key in ("auto_map", "impl"))
    elif isinstance(value, list):
        for inner in value:
            yield from _class_names(inner, is_listed)
    elif isinstance(value, str) and is_listed:
        yield value


def _needed_by(path: str, code: str) -> Iterator[str]:
    """Yield the paths that a module's imports may mean. The code is only read, and never run."""
    package = path.split("/")[:-1]
    for origin, listed in _IMPORT.findall(code):
        items = (re.search(r"[\w.]+", item) for item in re.sub("#.*", "", listed).split(","))
        module = origin.lstrip(".")
        levels = len(origin) - len(module)
        start = package[: max(len(package) + 1 - levels, 0)] if levels else []
        for name in (module, *(f"{module}.{item[0]}" for item in items if item)):
            yield from _files_of_module(start, name)
    for names in _VOCABULARY_NAMES.findall(code):
        yield from re.findall(r""":\s*["']([\w.-]+)["']""", names)


def _files_of_module(package: list[str], module: str) -> Iterator[str]:
    parts = [*package, *filter(None, module.split("."))]
    yield from ("/".join([*parts[: n + 1], "__init__.py"]) for n in range(len(parts)))
    yield "/".join(parts) + ".py"


def _folded(paths: list[str]) -> list[str]:
    """A subfolder with many such files is named as a whole."""
    tops = [path.partition("/")[0] for path in paths]
    counts = Counter(tops)
    return [f"{t}/" if counts[t] > _MOST_NAMED else p for p, t in zip(paths, tops, strict=True)]


def _is_storable(path: str) -> bool:
    return is_inside(path) and path.isprintable()


def _leaf(path: str) -> str:
    return path.rpartition("/")[2]
