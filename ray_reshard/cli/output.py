"""What the commands share: importing the library late, and printing text and JSON."""

import atexit
import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click
import msgspec

from ray_reshard.core.collector import without_collection


def printable(text: str) -> str:
    """Escape the control characters in a text.

    Names come from untrusted files, and must not steer the terminal.
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def echo(text: str) -> None:
    click.echo(printable(text))


def echo_json(result: object) -> None:
    click.echo(msgspec.json.encode(result))


def echo_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


class MessageHandler(logging.Handler):
    """Shows each note and warning once, even if the run had to plan twice."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage() + getattr(record, "hint", "")
        if message not in self._shown:
            self._shown.add(message)
            label = "Note" if record.levelno < logging.WARNING else record.levelname.capitalize()
            click.echo(f"{label}: {printable(message)}", err=True)


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector away from what the block imports.

    Modules live until the end, so the collector need not scan them, now or at exit.
    """
    atexit.register(gc.freeze)
    with without_collection():
        yield
