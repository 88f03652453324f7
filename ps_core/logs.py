"""Logging: lines for people or one JSON object a line, and a limit on repeated messages."""

import json
import logging
import math
import time
from collections.abc import Hashable
from datetime import UTC, datetime

_REMEMBERED_KINDS = 256


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logging(*, as_json: bool = False) -> None:
    """Send INFO and above to stderr."""
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
    handler.setFormatter(_JsonFormatter() if as_json else plain)
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)


class Throttle:
    """Lets one message of each kind through every `seconds`, so that retries do not flood a log."""

    def __init__(self, seconds: float = 30.0) -> None:
        self._seconds = seconds
        self._passed_at: dict[Hashable, float] = {}

    def allows(self, kind: Hashable = None) -> bool:
        """True if a message of this kind is due. Any thread may ask; a race costs one more line."""
        now = time.monotonic()
        if now - self._passed_at.get(kind, -math.inf) < self._seconds:
            return False
        if len(self._passed_at) >= _REMEMBERED_KINDS:
            self._passed_at.clear()
        self._passed_at[kind] = now
        return True
