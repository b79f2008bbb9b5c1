"""Copies between sockets in C, so that a stream takes the GIL only when it starts and ends."""

import asyncio
import os
import socket
from typing import Any

from agentenv._core import ffi, lib

UNTIL_EOF = (1 << 64) - 1


class _Pump:
    """The C thread of one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        ended = ffi.new("int *")
        self._loop, self._pump = loop, lib.pump_open(ended)
        if not self._pump:
            raise OSError(ffi.errno, os.strerror(ffi.errno))
        self._ended: int = ended[0]
        self._flows: dict[Any, asyncio.Event] = {}  # It keeps each alive for as long as C needs it.
        loop.add_reader(self._ended, self._collect)

    async def copy(self, source: socket.socket, target: socket.socket, count: int) -> int:
        flow = ffi.new("struct flow *", [source.fileno(), target.fileno(), count])
        if error := -lib.pump_start(self._pump, flow):
            raise OSError(error, os.strerror(error))
        self._flows[flow] = ended = asyncio.Event()
        try:
            await ended.wait()
        finally:
            if not ended.is_set():
                lib.pump_cancel(self._pump, flow)
        return count - int(flow.left)

    def _collect(self) -> None:
        following = lib.pump_ended(self._pump)
        while flow := following:
            following = flow.next
            self._flows.pop(flow).set()

    def close(self) -> None:
        self._loop.remove_reader(self._ended)
        lib.pump_close(self._pump)


_pumps: dict[asyncio.AbstractEventLoop, _Pump] = {}


async def copy(source: socket.socket, target: socket.socket, count: int = UNTIL_EOF) -> int:
    """Returns how many bytes it copied: fewer than `count`, if a socket ended or failed.

    Once it has returned or been cancelled, the sockets may be closed.
    """
    if not count:
        return 0
    if (loop := asyncio.get_running_loop()) not in _pumps:
        _pumps[loop] = _Pump(loop)
    return await _pumps[loop].copy(source, target, count)


def stop() -> None:
    """End the running loop's thread, if it has one. No copy may be under way."""
    if pump := _pumps.pop(asyncio.get_running_loop(), None):
        pump.close()
