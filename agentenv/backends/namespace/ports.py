"""Connects the host to ports of a namespace machine's own loopback."""

import asyncio
import socket

from agentenv.network.rules import Address


class GuestPorts:
    """Asks the guest agent for sockets, since only it can make them in the machine's network."""

    def __init__(self, requests: socket.socket) -> None:
        requests.setblocking(False)
        self._requests = requests
        self._lock = asyncio.Lock()

    async def dial(self, address: Address, port: int) -> socket.socket:
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        async with self._lock:
            connection = await self._new_socket(family)
        try:
            connection.setblocking(False)
            await asyncio.get_running_loop().sock_connect(connection, (str(address), port))
        except BaseException:
            connection.close()
            raise
        return connection

    async def _new_socket(self, family: int) -> socket.socket:
        loop, answered = asyncio.get_running_loop(), asyncio.Event()
        self._requests.send(bytes([family]), socket.MSG_NOSIGNAL)
        loop.add_reader(self._requests, answered.set)
        try:
            await answered.wait()
        finally:
            loop.remove_reader(self._requests)
        _, descriptors, _, _ = socket.recv_fds(self._requests, 1, 1, socket.MSG_CMSG_CLOEXEC)
        sockets = [socket.socket(fileno=fd) for fd in descriptors]
        if sockets and sockets[0].family == family:
            return sockets[0]
        for each in sockets:  # It answers a request that was given up.
            each.close()
        raise ConnectionRefusedError("the guest has no such socket")
