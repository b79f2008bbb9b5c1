"""Moves single files in and out of a guest."""

import errno
import os

from agentenv._core import lib
from agentenv._core.channel import Reply
from agentenv.backends.base import Machine
from agentenv.config import StrPath, whole_number
from agentenv.errors import ArgumentError, ArgumentTypeError, GuestFileError

_MAX_PATH_BYTES = 4095


def write_file(machine: Machine, path: StrPath, content: bytes) -> None:
    name = _guest_path(machine, path)
    for offset in range(0, len(content) or 1, lib.WIRE_CHUNK):
        piece = content[offset : offset + lib.WIRE_CHUNK]
        _check(machine.channel.request(lib.WIRE_WRITE, name + b"\0" + piece, arg=offset))


def read_file(machine: Machine, path: StrPath, max_bytes: int, op: int = lib.WIRE_READ) -> bytes:
    name, content = _guest_path(machine, path), bytearray()
    whole_number("max_bytes", max_bytes, 0, 1 << 62)
    while True:
        reply = machine.channel.request(op, name, arg=len(content), limit=lib.WIRE_CHUNK)
        content += _check(reply).data
        if len(content) > max_bytes:
            raise GuestFileError(errno.EFBIG, f"{path} is larger than max_bytes={max_bytes}")
        if len(reply.data) < lib.WIRE_CHUNK:
            return bytes(content)


def _guest_path(machine: Machine, path: StrPath) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path must be a str, not {type(path).__name__}")
    name = os.fsencode(os.path.join(machine.profile.directory, path))
    if b"\0" in name or len(name) > _MAX_PATH_BYTES:
        raise ArgumentError(f"A path has no NUL and at most {_MAX_PATH_BYTES} bytes: {path!r:.80}")
    return name


def _check(reply: Reply) -> Reply:
    if reply.flags & lib.WIRE_FAILED:
        raise GuestFileError(reply.status, reply.text)
    return reply
