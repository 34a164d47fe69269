"""Whole tensors in safetensors files, as Hugging Face keeps them."""

from ray_reshard.discovery.file_kinds import WHOLE_FILES
from ray_reshard.frameworks.framework import FileReader, FolderReader, Framework, Writer

WHOLE_MODEL = "hugging_face.reading:read_folder"

_PART = r"-\d+-of-\d+"
_WRITE = "hugging_face.files:write"
_FILES = rf"(diffusion_pytorch_)?model{_PART}\.safetensors"
_MARKERS = r"model\.safetensors(\.index\.json)?"
_WRITTEN_MARKERS = rf"(diffusion_pytorch_)?{_MARKERS}"

FRAMEWORK = Framework(
    "hugging_face",
    (
        FolderReader(
            (_MARKERS, rf"model(\.safetensors)?{_PART}\.safetensors|model\.safetensors"),
            WHOLE_MODEL,
        ),
        FolderReader(
            (r"pytorch_model\.bin(\.index\.json)?", rf"pytorch_model({_PART})?\.bin"), WHOLE_MODEL
        ),
        FolderReader((WHOLE_FILES,), WHOLE_MODEL, last_resort=True),
        FileReader((".safetensors",), "hugging_face.files:read_file"),
        Writer(
            "safetensors",
            _WRITE,
            files=_FILES,
            markers=_WRITTEN_MARKERS,
            sharded=False,
            next_step="Open the files with safetensors. For transformers, use --to hf.",
        ),
        Writer(
            "hf",
            _WRITE,
            files=_FILES,
            markers=_WRITTEN_MARKERS,
            sharded=False,
            takes_model=True,
            takes_quantised=True,
            accept="hugging_face.files:accept",
            next_step="Load the folder with from_pretrained, or serve it with vLLM or SGLang.",
        ),
    ),
)
