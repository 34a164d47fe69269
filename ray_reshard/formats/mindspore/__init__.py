"""MindSpore: a folder per rank, and a strategy file that says how the tensors are cut."""

from ray_reshard.formats.entries import Entry, FileReader, FolderReader, LayoutReader, Writer

ENTRIES: tuple[Entry, ...] = (
    FolderReader((r"rank_\d+/",), "mindspore.read:read", takes_source_layout=True),
    FileReader((".ckpt",), "mindspore.records:read_any_ckpt"),
    LayoutReader(("",), "mindspore.layout:read_layout"),  # A strategy may have any name.
    Writer(
        "mindspore",
        "mindspore.write:write",
        files=r"rank_\d+/[^/]+\.(ckpt|safetensors)",
        markers=r"strategy\.(ckpt|json)",
        sharded=True,
    ),
)
