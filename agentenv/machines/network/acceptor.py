"""Accepts connections for the proxies and the forwarded ports, which all share one thread."""

import asyncio
import functools
import os
import socket
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from agentenv._host.threads import LoopThread
from agentenv.machines.network import pump
from agentenv.machines.network.arrivals import next_connection


class Acceptor:
    """Serves a listening socket, which it owns, until `close`. Clients past the limit wait."""

    def __init__(
        self,
        listener: socket.socket,
        serve: Callable[[socket.socket], Coroutine[Any, Any, None]],
        max_connections: int,
    ) -> None:
        self._listener, self._serve, self._max_connections = listener, serve, max_connections
        self._tasks: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._loop = _hosting.acquire()
        self._loop.call_soon_threadsafe(self._listen)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._shut(), self._loop).result()
        _hosting.release()

    async def _shut(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        await self._hang_up()

    def hang_up(self) -> None:
        """End the connections so far, and go on accepting."""
        asyncio.run_coroutine_threadsafe(self._hang_up(), self._loop).result()

    async def _hang_up(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _listen(self) -> None:
        if self._listener.fileno() >= 0 and len(self._tasks) < self._max_connections:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        self._loop.remove_reader(self._listener)
        try:
            client = next_connection(self._listener)
        except OSError:  # Out of descriptors, perhaps.
            self._loop.call_later(0.1, self._listen)
            return
        client.setblocking(False)
        task = self._loop.create_task(self._serve(client))
        task.add_done_callback(functools.partial(self._finish, client))
        self._tasks.add(task)
        self._listen()

    def _finish(self, client: socket.socket, task: asyncio.Task[None]) -> None:
        client.close()
        self._tasks.discard(task)
        self._listen()


class _Hosting:
    """Runs the event loop, and its pump, for as long as any acceptor is open."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def acquire(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if not self._users:
                self._thread = LoopThread("agentenv-proxy")
            self._users += 1
            return self._thread.loop

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._thread.loop.call_soon_threadsafe(pump.stop)
                self._thread.stop()


_hosting = _Hosting()
os.register_at_fork(after_in_child=lambda: _Hosting.__init__(_hosting))
