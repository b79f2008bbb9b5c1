"""How a guest's connections reach the host: each with a line, as `wire_origin` describes it."""

import asyncio
import enum
import re
import socket
from typing import NamedTuple

PHASES_BY_ORIGIN = ("agent", "build", "verifier")

_MAX_LINE_BYTES = 320
_LINE = re.compile(r"([012]) (?:(proxy)|(resolve) (\S+)|(connect) (\S+) (\d{1,5}))\n")


class Kind(enum.Enum):
    """What a connection is for."""

    PROXY = "proxy"
    CONNECT = "connect"
    RESOLVE = "resolve"


class Target(NamedTuple):
    """What that line says."""

    origin: int = 0
    kind: Kind = Kind.PROXY
    host: str = ""
    port: int = 0


class _Passed(socket.socket):
    line: bytes


def next_connection(listener: socket.socket) -> socket.socket:
    """A `namespace` machine passes the very socket that it has accepted."""
    if listener.type != socket.SOCK_SEQPACKET:
        return listener.accept()[0]
    line, descriptors, _, _ = socket.recv_fds(listener, _MAX_LINE_BYTES, 1, socket.MSG_CMSG_CLOEXEC)
    if not descriptors:
        raise ConnectionResetError("no socket was passed")
    (connection := _Passed(fileno=descriptors[0])).line = line
    return connection


def parse_line(line: bytes) -> Target:
    match = _LINE.fullmatch(line.decode("ascii", errors="replace"))
    if not match or not 0 < int(match[7] or 1) < 1 << 16:
        raise ConnectionResetError("the guest named no target")
    origin, kind, *rest = filter(None, match.groups())
    return Target(int(origin), Kind(kind), *rest[:1], *map(int, rest[1:]))  # type: ignore[arg-type]


async def read_target(connection: socket.socket) -> Target:
    """It takes no byte beyond that line."""
    if isinstance(connection, _Passed):
        return parse_line(connection.line)
    line, loop = b"", asyncio.get_running_loop()
    while not line.endswith(b"\n") and len(line) < _MAX_LINE_BYTES:
        if not (byte := await loop.sock_recv(connection, 1)):
            break
        line += byte
    return parse_line(line)
