"""Writes our loggers' records as lines of JSON, in files that are rotated and expire."""

import datetime
import json
import logging
import os
import time
from contextlib import suppress
from logging.handlers import RotatingFileHandler

from agentenv.integrations.monitoring.settings import Logs

_SWEEP_SECONDS = 60
_MAX_TEXT = 8192


class JsonLog(RotatingFileHandler):
    """The handler for the settings' `logs`."""

    def __init__(self, settings: Logs) -> None:
        settings.file.parent.mkdir(parents=True, exist_ok=True)
        super().__init__(settings.file, "a", settings.max_bytes, settings.max_files - 1, "utf-8")
        self.setLevel(settings.level)
        self._retention = settings.retention
        self._sweep()

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        line = {
            "time": when.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "facts", {}),
        }
        return json.dumps({k: v[:_MAX_TEXT] if isinstance(v, str) else v for k, v in line.items()})

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        if time.monotonic() >= self._next_sweep:
            self._sweep()

    def _sweep(self) -> None:
        self._next_sweep = time.monotonic() + _SWEEP_SECONDS
        for number in range(1, self.backupCount + 1):
            with suppress(OSError):
                path = f"{self.baseFilename}.{number}"
                if os.stat(path).st_mtime < time.time() - self._retention:
                    os.unlink(path)
