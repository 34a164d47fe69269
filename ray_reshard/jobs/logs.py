"""One JSON object a line, for a log collector."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

import msgspec

from ray_reshard.jobs.secrets import Secrets

_log = logging.getLogger(__package__)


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
