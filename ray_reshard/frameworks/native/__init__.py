"""The native format: a safetensors file per rank, and a manifest."""

from ray_reshard.frameworks.framework import FolderReader, Framework, Writer

RANK_FILES = r"rank-\d+\.safetensors"

FRAMEWORK = Framework(
    "native",
    (
        FolderReader((r"manifest\.json", RANK_FILES), "native.ranks:read"),
        Writer(
            "ranks",
            "native.ranks:write",
            files=RANK_FILES,
            rank_files=r"rank-(\d+)\.safetensors",
            markers=r"manifest\.json",
            sharded=True,
            holds=("values",),
            next_step="Each rank loads its own file with safetensors' load_file.",
        ),
    ),
)
