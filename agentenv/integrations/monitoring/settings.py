"""Reads the `monitoring` section. docs/monitoring.md describes it."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from agentenv._host import config
from agentenv._host.text_files import read_table
from agentenv.errors import AgentEnvError, ArgumentError, ArgumentTypeError
from agentenv.integrations.monitoring.alerts import METRICS, Alert

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_DURATION = 3650 * _UNITS["d"]
_MAX_ALERTS = 1000
_THRESHOLD = re.compile(r"(-?\d+(?:\.\d+)?) *(%?)")


class Logs(NamedTuple):
    """Where the log goes, and how much of it is kept."""

    file: Path
    level: int
    max_bytes: int
    max_files: int
    retention: int  # seconds


class Settings(NamedTuple):
    """A monitor's configuration, checked."""

    address: tuple[str, int] | None
    logs: Logs | None
    alerts: list[Alert]
    rules_file: Path | None


def read_settings(source: config.PathOrMapping) -> Settings:
    if isinstance(source, Mapping):
        return _settings(source.get("monitoring", source), Path.cwd())
    table = read_table(path := config.as_path("config", source))
    try:
        if "monitoring" not in table:
            raise ArgumentError("It has no section called monitoring")
        return _settings(table["monitoring"], path.parent)
    except AgentEnvError as error:
        raise ArgumentError(f"{path}: {error}") from None


def _settings(section: Any, folder: Path) -> Settings:
    table = config.table("monitoring", section, ["metrics", "logs", "alerts", "rules_file"])
    alerts = table.get("alerts") or []
    if not isinstance(alerts, list | tuple) or len(alerts) > _MAX_ALERTS:
        raise ArgumentTypeError(f"alerts must be a list of at most {_MAX_ALERTS} tables")
    metrics, logs = _part(table, "metrics"), _part(table, "logs")
    has_rules = alerts or "rules_file" in table
    rules_file = table.get("rules_file", "agentenv-rules.yml")
    return Settings(
        None if metrics is None else _address(metrics),
        None if logs is None else _logs(logs, folder),
        [_alert(alert) for alert in alerts],
        _path("rules_file", rules_file, folder) if has_rules else None,
    )


def _part(table: Mapping[str, Any], name: str) -> Any:
    """None if it is off. One that is empty, or true, has its defaults."""
    value = table.get(name, False)
    return None if value is False else {} if value is None or value is True else value


def _path(name: str, value: Any, folder: Path) -> Path:
    config.as_path(name, value)
    return folder / Path(os.path.expanduser(value))


def _duration(name: str, value: Any) -> int:
    """Seconds, or a number with a unit."""
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) *([smhd]?)", str(value).strip())):
        raise ArgumentError(f'{name} must be a time such as "30s", "5m" or "7d", not {value!r:.80}')
    seconds = round(float(match[1]) * _UNITS[match[2] or "s"])
    return config.whole_number(f"{name} in seconds", seconds, 0, _MAX_DURATION)


def _address(section: Any) -> tuple[str, int]:
    table = config.table("metrics", section, ["host", "port"])
    port = config.whole_number("port", config.as_typed(table.get("port", 9464)), 0, 65535)
    return config.text("host", table.get("host", "127.0.0.1")), port


def _logs(section: Any, folder: Path) -> Logs:
    table = config.table("logs", section, ["file", "level", "max_size", "max_files", "retention"])
    given = config.text("level", table.get("level", "INFO"))
    level = config.one_of("level", given.upper(), _LEVELS)
    return Logs(
        _path("file", table.get("file", "agentenv.log"), folder),
        logging.getLevelNamesMapping()[level],
        config.mebibytes("max_size", table.get("max_size", 64), least=1) << 20,
        config.whole_number("max_files", config.as_typed(table.get("max_files", 10)), 2, 1000),
        _duration("retention", table.get("retention", "7d")),
    )


def _alert(section: Any) -> Alert:
    table = config.table("an alert", section, Alert._fields)
    if missing := {"metric", "threshold"} - table.keys():
        raise ArgumentError(f"An alert lacks its {min(missing)}")
    metric, threshold = config.one_of("metric", table["metric"], METRICS), table["threshold"]
    if metric == "memory" and isinstance(threshold, str):
        threshold = config.mebibytes("threshold", threshold, least=1)
    elif isinstance(threshold, str) and (match := _THRESHOLD.fullmatch(threshold)):
        threshold = float(match[1]) / (100 if match[2] else 1)
    severity = config.text("severity", table.get("severity", "warning"))
    if not re.fullmatch(r"[\w-]{1,64}", severity):  # Prometheus expands templates in labels.
        raise ArgumentError(f"severity must be one word, such as warning, not {severity!r:.80}")
    duration = _duration("duration", table.get("duration", "5m"))
    return Alert(metric, config.finite("threshold", threshold), duration, severity)
