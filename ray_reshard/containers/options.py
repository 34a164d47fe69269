"""What readers and writers are given beside their files."""

from dataclasses import dataclass
from typing import Any

from ray_reshard.storage.store import StoredFile


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """What a reader is given beside its folder."""

    source_layout: StoredFile | None = None
    config: dict[str, Any] | None = None
    """The config.json given with --config."""
    predict: bool = True
    """Whether a reader may leave `Checkpoint.predictions` in place of reading every header."""
    family: Any = None
    """The `Family` given with --model, for files whose cuts only the model tells."""
    release: str | None = None
    """As --source-release gives it."""
    optimizer: bool = False
    """Whether to take what a trainer saves apart from the weights, such as optimizer state."""
    whole_model: bool = False
    """Whether the tensors are taken for a model, so that one rank's file will not do."""
    carry: tuple[str, ...] = ()
    """The globs of --carry."""


@dataclass(frozen=True, slots=True)
class WriteOptions:
    """What a writer is given beside its tensors."""

    max_shard_size: int
    apart: bool = False
    """Whether each rank will see only its own files, and those that are no rank's."""
