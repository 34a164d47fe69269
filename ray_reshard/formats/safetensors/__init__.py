"""Whole tensors in safetensors files, as Hugging Face keeps them."""

from ray_reshard.formats.entries import Entry, FileReader, FolderReader, Writer

_WRITE = "safetensors.whole:write"
_FILES = r"model-\d+-of-\d+\.safetensors"
_MARKERS = r"model\.safetensors(\.index\.json)?"

ENTRIES: tuple[Entry, ...] = (
    FolderReader((r".*\.safetensors(\.index\.json)?",), "safetensors.whole:read_folder"),
    FileReader((".safetensors",), "safetensors.whole:read_file"),
    Writer("safetensors", _WRITE, files=_FILES, markers=_MARKERS, sharded=False),
    Writer("hf", _WRITE, files=_FILES, markers=_MARKERS, sharded=False),
)
