"""A guest's port on the host's loopback. Each connection is carried as a handle's two streams."""

import asyncio
import socket
import struct
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress

from agentenv._host import config
from agentenv.errors import AgentEnvError, GuestFileError, host_errors
from agentenv.machines.base import Machine
from agentenv.machines.guest.handles import CHUNK, Handle, Stream
from agentenv.machines.guest.waiting import on_event_loop
from agentenv.machines.network.acceptor import Acceptor
from agentenv.sandbox.commands import Access, Guest

MAX_CONNECTIONS = 128

_MOST_READ_BYTES = 1 << 20  # To a machine on another host, each write is a round trip.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


@contextmanager
def forwarded(access: Access, port: int) -> Iterator[int]:
    """Gives the host's port. Each connection goes to the machine of that moment."""
    port = config.whole_number("port", port, 1, 65535)
    access.guest().streams.check_usable()

    async def serve(client: socket.socket) -> None:
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            await _carry(client, await _connect(access.guest(), port))
        except* (AgentEnvError, OSError):  # A client must not take this for an orderly end.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    with host_errors("forward a port"):
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    with listener, closing(Acceptor(listener, serve, MAX_CONNECTIONS)):
        yield listener.getsockname()[1]


@asynccontextmanager
async def connected(machine: Machine, port: int) -> AsyncIterator[socket.socket]:
    """One connection, with no port of the host's. Raises `GuestFileError` if nothing listens."""
    with host_errors("connect to a port"):
        near, far = socket.socketpair()

    async def carry(handle: Handle) -> None:
        with far, suppress(ExceptionGroup):
            await _carry(far, handle)

    with near, far:
        far.setblocking(False)
        carrier = asyncio.create_task(carry(await _connect(Guest.of(machine), port)))
        try:
            yield near
        finally:
            carrier.cancel()
            await asyncio.wait([carrier])


async def _connect(guest: Guest, port: int) -> Handle:
    with suppress(GuestFileError):
        await (handle := guest.new_handle(on_event_loop)).connect(port, is_ipv6=False)
        return handle
    await (handle := guest.new_handle(on_event_loop)).connect(port, is_ipv6=True)
    return handle


async def _carry(client: socket.socket, handle: Handle) -> None:
    """Each direction ends by itself, since a peer may still listen after it has finished."""
    loop = asyncio.get_running_loop()

    async def inward() -> None:
        with suppress(GuestFileError):  # A server may answer without reading all.
            while data := await loop.sock_recv(client, _MOST_READ_BYTES):
                await handle.write(memoryview(data))
            await handle.close_stream(Stream.STDIN)

    async def outward() -> None:
        room = memoryview(bytearray(CHUNK))
        while length := await handle.read_into(Stream.STDOUT, room):
            await loop.sock_sendall(client, room[:length])
        client.shutdown(socket.SHUT_WR)

    try:
        async with asyncio.TaskGroup() as directions:
            directions.create_task(inward())
            await outward()
    finally:
        await handle.close()
