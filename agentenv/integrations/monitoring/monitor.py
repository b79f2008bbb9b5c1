"""Turns monitoring on, for everything that this process runs."""

import logging
from contextlib import ExitStack
from typing import Self

from agentenv._host import telemetry
from agentenv._host.config import PathOrMapping
from agentenv._host.storage import write_whole
from agentenv.errors import UsageError, host_errors, needs_extra
from agentenv.integrations.monitoring.alerts import as_rules
from agentenv.integrations.monitoring.logs import JsonLog
from agentenv.integrations.monitoring.settings import Logs, Settings, read_settings


class Monitor:
    """What `monitor` started, until it is closed."""

    port: int | None = None
    """Where the metrics are served."""

    def __init__(self, settings: Settings) -> None:
        with ExitStack() as undo:
            if settings.address:
                self._serve_metrics(*settings.address, undo)
            if settings.logs:
                _write_logs(settings.logs, undo)
            if path := settings.rules_file:
                with host_errors(f"write {path}"):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_whole(path, as_rules(settings.alerts))
            self._resources = undo.pop_all()

    def _serve_metrics(self, host: str, port: int, undo: ExitStack) -> None:
        if telemetry.observer:
            raise UsageError("This process already serves its metrics")
        with needs_extra("metrics"):
            from prometheus_client import start_http_server

            from agentenv.integrations.monitoring.metrics import Metrics
        metrics = Metrics()
        with host_errors(f"serve metrics on {host} port {port}"):
            server, _ = start_http_server(port, host, metrics.registry)
        undo.callback(server.server_close)
        undo.callback(server.shutdown)
        undo.callback(setattr, telemetry, "observer", None)
        self.port, telemetry.observer = server.server_port, metrics

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _write_logs(settings: Logs, undo: ExitStack) -> None:
    with host_errors(f"log to {settings.file}"):
        handler = JsonLog(settings)
    logger = logging.getLogger("agentenv")
    undo.callback(handler.close)
    undo.callback(logger.removeHandler, handler)
    undo.callback(logger.setLevel, logger.level)
    logger.setLevel(min(settings.level, logger.getEffectiveLevel()))
    logger.addHandler(handler)


def monitor(config: PathOrMapping) -> Monitor:
    """Serve metrics, and write logs and alerting rules, as a file's `monitoring` section says."""
    return Monitor(read_settings(config))
