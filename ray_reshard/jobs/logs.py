"""A job's log: one JSON object a line, with no key in it, whichever library wrote the message."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec

from ray_reshard.options import Options

_HIDDEN = "***"
_SECRET_NAME = re.compile(r"key|secret|token|passw|credential|authorization|connection_str", re.I)
_SECRET_VARIABLE = re.compile(r".*(KEY|KEY_ID|SECRET|TOKEN|PASSWORD|CONNECTION_STRING)")
# Shorter values are words such as "anon", which would be blanked out of every sentence.
_SHORTEST_SECRET = 6
# A password may hold a slash, as AWS's secret keys do.
_LOGIN = re.compile(r"(?<=://)([^/\s:]*:\S*|[^/\s]+)(?=@)")
_QUERY = re.compile(r"(://[^?\s]+\?)[^\s'\"]+")

_log = logging.getLogger(__package__)


def public_url(text: str) -> str:
    """Hide the login and the query of each URL."""
    return _QUERY.sub(rf"\1{_HIDDEN}", _LOGIN.sub(_HIDDEN, text))


class Secrets:
    """Hides the keys that storage options and the environment hold."""

    def __init__(self, options: Iterable[Options]) -> None:
        values = {value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name)}
        for each in options:
            values.update(_secrets_in(each.source_storage), _secrets_in(each.target_storage))
        long_enough = (value for value in values if len(value) >= _SHORTEST_SECRET)
        self._values = sorted(long_enough, key=len, reverse=True)

    def hide(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, _HIDDEN).replace(repr(value)[1:-1], _HIDDEN)
        return public_url(text)


def _secrets_in(node: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(node, dict):
        for name, value in node.items():
            yield from _secrets_in(value, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(node, list):
        for value in node:
            yield from _secrets_in(value, is_secret)
    elif is_secret:
        yield str(node)


def log_event(event: str, message: str, level: int = logging.INFO, **fields: Any) -> None:
    _log.log(level, "%s", message, extra={"event": event, "fields": fields})


class JsonLines(logging.Formatter):
    """Formats our events, and the warnings of the conversions and of libraries."""

    def __init__(self, job: str, secrets: Secrets) -> None:
        super().__init__()
        self._job, self._secrets = job, secrets

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "job": self._job,
            "event": getattr(record, "event", "message"),
            "message": self._secrets.hide(record.getMessage()),
            **msgspec.to_builtins(getattr(record, "fields", {})),
        }
        if record.exc_info:
            line["traceback"] = self._secrets.hide(self.formatException(record.exc_info))
        return json.dumps(line)
