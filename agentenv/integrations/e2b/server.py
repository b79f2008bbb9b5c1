"""Runs the application on uvicorn, from the store's opening to the last machine's end."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import uvicorn
import uvloop

from agentenv.aio.waiting import first_of
from agentenv.engine.local import allow_envs
from agentenv.errors import AgentEnvError, ArgumentError
from agentenv.integrations.e2b.app import App
from agentenv.integrations.e2b.hosts import Hosts
from agentenv.integrations.e2b.routes.ports import MAX_MESSAGE_BYTES
from agentenv.integrations.e2b.settings import Settings
from agentenv.integrations.e2b.store import Store

MAX_HEAD_BYTES = 64 << 10

# Longer than clients keep an idle connection, so that none sends on one that we are closing.
_IDLE_SECONDS = 620

_EXPECTED = ("ASGI callable returned without completing", "Cancel ")

logger = logging.getLogger("agentenv.e2b")


def _is_unexpected(record: logging.LogRecord) -> bool:
    """Answers are cut short on purpose: when their sandbox ends, and when the server does."""
    is_cancelled = bool(record.exc_info and record.exc_info[0] is asyncio.CancelledError)
    return not (is_cancelled or record.getMessage().startswith(_EXPECTED))


def serve(
    settings: Settings,
    folder: Path,
    listener: socket.socket,
    tls: tuple[Path, Path | None] | None,
    announce: Callable[[], None],
    make_hosts: Callable[[Settings], Hosts[Any]],
) -> None:
    """Until SIGINT or SIGTERM. `tls` is a certificate's file, and its key's if that is another."""
    allow_envs(settings.max_sandboxes)
    logging.getLogger("uvicorn.error").addFilter(_is_unexpected)

    async def run(store: Store) -> None:
        app, stop = App(settings, store, make_hosts(settings)), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        try:
            server = uvicorn.Server(_configure(app, tls))
            await first_of(_prepare(app), stop.wait())
            if not stop.is_set():
                announce()
                await server.serve([listener])
        finally:
            await app.close()

    with closing(Store(folder)) as store:
        uvloop.run(run(store))


def _configure(app: App, tls: tuple[Path, Path | None] | None) -> uvicorn.Config:
    certificate, key = tls or (None, None)
    config = uvicorn.Config(
        app,
        http="h11",  # Unlike the other parser, it limits a request's head.
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE_BYTES,
        lifespan="off",
        log_level="warning",
        access_log=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=1,
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    try:
        config.load()
    except OSError as error:
        raise ArgumentError(f"Could not load the certificate {certificate}: {error}") from None
    return config


async def _prepare(app: App) -> None:
    """Building it takes longer than a client waits."""
    try:
        await app.prepare("base")
    except AgentEnvError as error:
        logger.warning("The template 'base' is not ready, but others can be used: %s", error)
