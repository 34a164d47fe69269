"""vLLM's sharded_state: safetensors files for each rank of each stage, and no index."""

import re
from dataclasses import replace
from pathlib import Path

from ray_reshard.frameworks.framework import FolderReader, Framework, Writer

BLOCKS = Path(__file__).with_name("blocks.yaml")
RANK_FILES = r"model-(?:rank|pp-(\d{1,9})-tp)-(\d{1,9})-part-(\d{1,9})\.safetensors"
ORIGINALS = "model-originals.data"
"""A safetensors file of the weights of which vLLM holds only a function. vLLM does not open it."""
RELEASES = {"vllm-0.20": 20, "vllm-0.32": 32, "vllm-0.35": 35, "vllm-0.36": 36}
OLDEST, *_, NEWEST = RELEASES
"""The oldest names the files of all stages alike. Plain `--to vllm` means it wherever it can."""

_WRITER = Writer(
    "vllm",
    "vllm.files:write",
    files=f"{RANK_FILES}|{re.escape(ORIGINALS)}",
    rank_files=RANK_FILES,
    markers=r"model-(rank|pp-0-tp)-0-part-0\.safetensors",
    sharded=True,
    listed=True,
    takes_model=True,
    accept="vllm.writing:accept",
    export="vllm.writing:exported",
    shard="vllm.writing:sharded",
    next_step="Serve the folder with vLLM's --load-format sharded_state, at the same degrees.",
)

FRAMEWORK = Framework(
    "vllm",
    (
        FolderReader((RANK_FILES,), "vllm.reading:read", owns=re.escape(ORIGINALS)),
        _WRITER,
        *(replace(_WRITER, name=name) for name in RELEASES),
    ),
    blocks=BLOCKS,
)


def release_named(text: str) -> str | None:
    """Return our name for a release that was tested, or that is newer than all of those."""
    match = re.fullmatch(
        r"(?:vllm)?[-= v]*(\d{1,4})\.(\d{1,4})(\.\d[\w.+]*)?", text.strip().lower()
    )
    if match is None:
        return None
    major, minor = int(match[1]), int(match[2])
    name = f"vllm-{major}.{minor}"
    return name if name in RELEASES or (major, minor) > (0, RELEASES[NEWEST]) else None


def writer_for(text: str) -> Writer | None:
    """Return the writer for a --to such as `vllm-0.37` or `vllm-0.35.1`."""
    name = release_named(text) if text.startswith("vllm") else None
    return replace(_WRITER, name=name) if name else None
