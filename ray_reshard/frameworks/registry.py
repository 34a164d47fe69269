"""Every framework, and which of them reads a folder or writes a format.

Of readers that know a folder by the same files, the first takes it.
"""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from ray_reshard.core.errors import UnsupportedError, UsageError, some_names
from ray_reshard.core.plugins import plugins
from ray_reshard.discovery.file_kinds import DESCRIPTION
from ray_reshard.frameworks import (
    deepspeed,
    delta,
    hugging_face,
    megatron,
    mindspore,
    mistral,
    native,
    olmo_core,
    orbax,
    paddle,
    peft,
    pytorch,
    torchtitan,
    vllm,
)
from ray_reshard.frameworks.framework import (
    FileReader,
    FolderReader,
    Framework,
    LayoutReader,
    Naming,
    Writer,
    load,
)
from ray_reshard.frameworks.hugging_face import WHOLE_MODEL
from ray_reshard.storage.folder import Folder

if TYPE_CHECKING:
    from ray_reshard.containers.index import DeltaIndexError
    from ray_reshard.containers.options import ReadOptions
    from ray_reshard.core.checkpoint import Checkpoint
    from ray_reshard.storage.store import StoredFile

FRAMEWORKS = [
    module.FRAMEWORK
    for module in (
        *(native, megatron, vllm, paddle, mindspore, orbax),
        *(pytorch, deepspeed, mistral, torchtitan, olmo_core, hugging_face, peft, delta),
    )
]
_ENTRIES = [entry for framework in FRAMEWORKS for entry in framework.entries]
FOLDER_READERS = sorted(
    (entry for entry in _ENTRIES if isinstance(entry, FolderReader)), key=lambda r: r.last_resort
)
FILE_READERS = [entry for entry in _ENTRIES if isinstance(entry, FileReader)]
LAYOUT_READERS = [entry for entry in _ENTRIES if isinstance(entry, LayoutReader)]
WRITERS = {entry.name: entry for entry in _ENTRIES if isinstance(entry, Writer)}
NAMINGS = {entry.name: entry for entry in _ENTRIES if isinstance(entry, Naming)}

PUBLISHING_WRITER, PUBLISHED_FORMAT = "hf", "safetensors"
"""The target that publishes a model, and the format that its files are read as."""
E = TypeVar("E")


def added_frameworks() -> list[Framework]:
    return list(plugins("frameworks").values())


def added(kind: type[E]) -> list[E]:
    """Return the entries of other packages, which are asked only when none of ours fits."""
    return [e for framework in added_frameworks() for e in framework.entries if isinstance(e, kind)]


def writer_named(name: str) -> Writer:
    key = name.lower()
    if key not in WRITERS and (newer := vllm.writer_for(key)):
        return newer
    writers = WRITERS if key in WRITERS else WRITERS | {w.name: w for w in added(Writer)}
    if key not in writers:
        way = " For a vLLM between these releases, use --to hf." * key.startswith("vllm")
        raise UsageError(f"--to is {name!r}, and not one of {some_names(writers, 30)}.{way}")
    return writers[key]


def file_reader(name: str) -> FileReader | None:
    return next((entry for entry in FILE_READERS if name.lower().endswith(entry.suffixes)), None)


@dataclass(frozen=True, slots=True)
class Found:
    """A reader, and the names by which it knew the folder. Subfolders end in `/`."""

    reader: FolderReader
    names: list[str]
    is_proven: bool = True
    """If not, its subfolders lack what the reader needs, and it can only say what is missing."""

    @property
    def is_whole_model(self) -> bool:
        return self.reader.function == WHOLE_MODEL

    @property
    def handle(self) -> str | None:
        """The file that a user names to mean this checkpoint and no other."""
        described = filter(re.compile(DESCRIPTION).fullmatch, self.names)
        return next(described, self.names[0] if self.is_whole_model else None)

    def __str__(self) -> str:
        return some_names(self.names, most=3)


def checkpoints_in(folder: Folder) -> list[Found]:
    """Return each checkpoint that lies in the folder itself, or failing that a trace of one."""
    found = _found_by(FOLDER_READERS, folder)
    return found or (_found_by(added(FolderReader), folder) if folder.files else [])


def _found_by(readers: list[FolderReader], folder: Folder) -> list[Found]:
    names = folder.names
    found: dict[object, Found] = {}
    for reader in readers:
        marked = [list(filter(re.compile(mark).fullmatch, names)) for mark in reader.marks]
        if not all(marked) or (reader.last_resort and any(f.is_proven for f in found.values())):
            continue
        own = dict.fromkeys(name for matches in marked for name in matches)
        names = [name for name in names if name not in own]
        if earlier := found.get(reader.function):
            found[reader.function] = replace(earlier, names=[*earlier.names, *own])
        else:
            found[reader.function] = Found(reader, list(own), _is_proven(reader, folder))
    return [each for each in found.values() if each.is_proven] or list(found.values())[:1]


def _is_proven(reader: FolderReader, folder: Folder) -> bool:
    if reader.proof is None:
        return True
    outer, inner = map(re.compile, reader.proof)
    subfolders = filter(outer.fullmatch, folder.folders)
    return any(any(map(inner.fullmatch, folder.look_into(n).names)) for n in subfolders)


def choose(folder: Folder, found: list[Found], named: str | None = None) -> Found:
    """Return the checkpoint that is meant. `named` is the file that the user gave, if any."""
    first, *others = [each for each in found if named in each.names] or found
    if not others or (first.reader.before_whole_model and all(o.is_whole_model for o in others)):
        return first
    handles = [f"{folder.url}/{each.handle}" for each in found if each.handle]
    naming = f"Name {' or '.join(handles)} to read that one, or move" if handles else "Move"
    raise UnsupportedError(f"{several(folder, found)} {naming} the files of all but one away.")


def several(folder: Folder, found: list[Found]) -> str:
    each = ", and ".join(f"one of {each}" for each in found)
    return f"{folder.url} holds {len(found)} checkpoints: {each}."


def read_index(folder: "Folder", index: "StoredFile") -> "Checkpoint":
    """Read the files of whole tensors that one index lists."""
    checkpoint: Checkpoint = load("hugging_face.reading:read_index")(folder, index)
    return checkpoint


def read_changes(folder: Folder, stated: "DeltaIndexError", options: "ReadOptions") -> "Checkpoint":
    """Read a folder whose index lists changes to tensors."""
    checkpoint: Checkpoint = load("delta.slime:read")(folder, stated, options)
    return checkpoint
