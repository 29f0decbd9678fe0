"""A service's log, on stderr: a line of JSON for each record, or of text on a terminal."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

from perdure.cli.terminal import safe
from perdure.core.failures import mask_secrets

_QUERY = re.compile(r"(/[^\s?]*)\?[^\s\"']+")


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        message, fields = super().format(record), getattr(record, "fields", {})
        if not (fields and record.name == "perdure.api"):  # a request's own line is a route's pattern and a status
            message = _QUERY.sub(r"\1", mask_secrets(message))
        time, level = datetime.fromtimestamp(record.created, UTC), record.levelname.lower()
        if self._as_json:
            line = {"time": time.isoformat(timespec="milliseconds"), "level": level, "logger": record.name}
            return json.dumps(line | {"message": message} | fields, default=str)
        rest = [f"{name}={value}" for name, value in fields.items() if value and str(value) not in message]
        return safe(" ".join([f"{time.astimezone():%H:%M:%S}", level, message, *rest]))


def start_logging(level: str) -> None:
    """An app that has set up logging keeps its own handlers."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(as_json=not sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("perdure").setLevel(level.upper())
