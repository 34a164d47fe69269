"""Table entries."""

from ray_reshard.formats.entries import Entry

ENTRIES: tuple[Entry, ...] = ()
