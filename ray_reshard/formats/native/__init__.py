"""The native format: a safetensors file per rank, and a manifest."""

from ray_reshard.formats.entries import Entry, FolderReader, Writer

RANK_FILES = r"rank-\d+\.safetensors"

ENTRIES: tuple[Entry, ...] = (
    FolderReader((r"manifest\.json", RANK_FILES), "native.ranks:read"),
    Writer(
        "ranks",
        "native.ranks:write",
        files=RANK_FILES,
        markers=r"manifest\.json",
        sharded=True,
        holds=("values",),
    ),
)
