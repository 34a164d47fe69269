"""What readers and writers are given beside their files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile


class Bases(Protocol):
    """How the reader or writer of a delta reaches its base, which may have any format."""

    @property
    def given(self) -> str | None:
        """The URL of --base."""

    @property
    def moved(self) -> str | None:
        """The same, unless --base names what the target is compared with."""

    def open(self, url: str) -> Folder: ...

    def read(self, url: str, *, optimizer: bool = True) -> Checkpoint:
        """Read a base, with no warning."""

    def seen_as(
        self, base: Checkpoint, options: Mapping[str, Any], config: dict[str, Any] | None
    ) -> Checkpoint | None:
        """Return its weights as these options would write them, or None if they are refused.

        `config` serves a base that has none.
        """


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
    bases: Callable[[], Bases] | None = None
    """Absent where only the files of a checkpoint are of interest."""


@dataclass(frozen=True, slots=True)
class WriteOptions:
    """What a writer is given beside its tensors."""

    max_shard_size: int
    apart: bool = False
    """Whether each rank will see only its own files, and those that are no rank's."""
