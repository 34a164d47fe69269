"""Orbax, the checkpoints of JAX: a tree of zarr arrays, in folders or in an OCDBT database."""

from typing import TYPE_CHECKING

from ray_reshard.frameworks.framework import FolderReader, Framework, Writer

if TYPE_CHECKING:
    from ray_reshard.core.checkpoint import Checkpoint

TREE = "_METADATA"
STEP = "_CHECKPOINT_METADATA"
STRINGS = "_strings.json"
COMMITTED = "commit_success.txt"
V1_MARK = r"orbax\.checkpoint"
MANIFEST = "manifest.ocdbt"


def held_values(checkpoint: "Checkpoint") -> list[str]:
    """Return the names of the values that a tree can hold.

    Orbax has leaves for numbers of 64 bits, text, None and empty containers.
    """
    return [
        name
        for name, value in checkpoint.values.items()
        if isinstance(value, float | str | None)
        or (isinstance(value, int) and -(1 << 63) <= value < 1 << 63)
        or (isinstance(value, dict | list | tuple) and not value)
    ]


FRAMEWORK = Framework(
    "orbax",
    (
        FolderReader(
            (rf"{TREE}|{STEP}|manifest\.ocdbt",),
            "orbax.read:read",
            owns=rf".*/|_.*|{COMMITTED}|{V1_MARK}",
        ),
        # A step with no metadata of its own, as when only its tree was written.
        FolderReader(("default/",), "orbax.read:read", last_resort=True, proof=("default", TREE)),
        Writer(
            "orbax",
            "orbax.write:write",
            files=r"_sharding|_strings\.json|array_metadatas/process_\d+"
            r"|ocdbt\.process_\d+/(manifest\.ocdbt|d/[0-9a-f]{32})",
            markers=rf"{TREE}|{STEP}|commit_success\.txt|manifest\.ocdbt|{V1_MARK}",
            sharded=False,
            some_values=held_values,
        ),
    ),
)
