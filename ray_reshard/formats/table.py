"""Every format. The first reader that recognises a source takes it."""

from ray_reshard.formats import (
    megatron,
    mindspore,
    native,
    paddle,
    pytorch,
    safetensors,
    torchtitan,
    vllm,
)
from ray_reshard.formats.entries import FileReader, FolderReader, LayoutReader, Writer

_ENTRIES = [
    entry
    for family in (native, megatron, vllm, paddle, mindspore, pytorch, torchtitan, safetensors)
    for entry in family.ENTRIES
]
FOLDER_READERS = [entry for entry in _ENTRIES if isinstance(entry, FolderReader)]
FILE_READERS = [entry for entry in _ENTRIES if isinstance(entry, FileReader)]
LAYOUT_READERS = [entry for entry in _ENTRIES if isinstance(entry, LayoutReader)]
WRITERS = {entry.name: entry for entry in _ENTRIES if isinstance(entry, Writer)}


def file_reader(name: str) -> FileReader | None:
    return next((entry for entry in FILE_READERS if name.lower().endswith(entry.suffixes)), None)
