"""The bases of deltas: reading one in any format, and seeing it under a step's names."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import (
    BaseError,
    DamagedCheckpointError,
    ReshardError,
    StorageError,
    UnsupportedError,
)
from ray_reshard.core.omissions import silenced
from ray_reshard.discovery.file_kinds import likely_step
from ray_reshard.discovery.steps import trackers_in
from ray_reshard.frameworks.registry import writer_named
from ray_reshard.options import Options
from ray_reshard.stages import moving_average, optimizer
from ray_reshard.stages.checking import checked
from ray_reshard.stages.editing import edited
from ray_reshard.stages.exporting import exported, sharded
from ray_reshard.stages.importing import imported
from ray_reshard.stages.reading import given_family, read, request_of
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.urls import locate

log = logging.getLogger(__name__)

# What a base may need in order to be read at all, as bare files of ranks do.
_DESCRIBING = ("source_layout", "source_release", "config", "model")
_DEEPEST = 8


@dataclass(frozen=True, slots=True)
class BaseReader:
    """Reaches the bases of the checkpoint at `url`, which `options` were given for."""

    url: str
    options: Options
    predict: bool
    depth: int = 0
    """How many other bases have led here. The links of a plain chain do not count."""

    @property
    def given(self) -> str | None:
        base = self.options.base
        return None if base is None else locate(base, self.options.source_storage)[1]

    @property
    def moved(self) -> str | None:
        return None if writer_named(self.options.format).encodes else self.given

    def _storage(self, url: str) -> dict[str, Any] | None:
        """Keys for one kind of store go to no other, whatever a delta says of its base."""
        own, other = (each.rpartition("://")[0] for each in (self.url, url))
        return self.options.source_storage if own in ("", other) or url == self.given else None

    def open(self, url: str) -> Folder:
        return Folder.open(*locate(url, self._storage(url)))

    def read(self, url: str, *, optimizer: bool = True) -> Checkpoint:
        with silenced():
            return self._read(url, optimizer)[0]

    def _read(self, url: str, optimizer: bool) -> tuple[Checkpoint, list[str]]:
        """Return a base, and the options of the source without which it could not be read."""
        if self.depth == _DEEPEST:
            raise BaseError(f"The bases lead in a circle, through {url}.")
        plain = Options(source_storage=self._storage(url))
        given = {n: value for n in _DESCRIBING if (value := getattr(self.options, n)) is not None}

        def read_with(options: Options) -> Checkpoint:
            family, depth = given_family(options), self.depth + 1
            return read(
                url, options, family, predict=self.predict, optimizer=optimizer, depth=depth
            )

        try:
            return read_with(plain), []
        except ReshardError as error:
            if not given or isinstance(error, StorageError):
                raise
        return read_with(structs.replace(plain, **given)), list(given)

    def to_compare_with(self, url: str) -> tuple[str, Checkpoint]:
        """Return a base that a target is written against, and the URL that stays that base's.

        A run's folder means its latest step, which is another one tomorrow.
        """
        try:
            base, needed = self._read(url, True)
        except DamagedCheckpointError as error:
            raise BaseError(f"The base cannot be read. {error}") from None
        if needed:
            flags = " and ".join(f"--{name.replace('_', '-')}" for name in needed)
            log.warning(
                "The base %s is read with %s. Give that to read the delta, too.", url, flags
            )
        inner = base.url.removeprefix(f"{url}/").split("/") if base.url != url else []
        is_run = bool(inner) and bool(trackers_in(self.open(url)))
        for count in range(len(inner), 0, -1):
            name = inner[count - 1]
            if likely_step(name) is not None or name[-1:].isdigit() or (is_run and count == 1):
                with suppress(DamagedCheckpointError, UnsupportedError):
                    step = self.read(pinned := "/".join([url, *inner[:count]]))
                    if step.tensors.keys() == base.tensors.keys():
                        return pinned, step
        return url, base

    def seen_as(
        self, base: Checkpoint, options: Mapping[str, Any], config: dict[str, Any] | None
    ) -> Checkpoint | None:
        base = replace(base, sources=[*base.sources], config=base.config or config)
        try:
            with silenced():
                request = request_of(Options(drop_optimizer=True, **options))
                (chosen,), request, _ = optimizer.prepare([base], request, moving_average.selected)
                weights = checked(edited(imported(chosen, request), request), request)
                return sharded(exported(weights, request), request).checkpoint
        except StorageError:
            raise
        except ReshardError:
            return None
