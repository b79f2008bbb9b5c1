"""Connects the host to a namespace machine, whose network it cannot enter, by passing sockets."""

import array
import asyncio
import os
import socket
from contextlib import ExitStack

from agentenv._host.network_rules import Address


class PassingDialer:
    """Sends the guest agent one end of each stream connection. It owns the descriptor for that."""

    greeting = b""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with ExitStack() as undo, theirs:
            undo.enter_context(ours)
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [theirs.fileno()]))
            with socket.socket(fileno=os.dup(self._fd)) as agent:
                agent.sendmsg([b"\0"], [rights], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            undo.pop_all()
        return ours

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)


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
