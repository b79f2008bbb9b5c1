"""Runs the guest agent's binary as a helper on the host, in a user namespace of its own."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from agentenv._core import GUEST_AGENT, ffi, lib
from agentenv._core.channel import Channel
from agentenv._core.process import Process

# Guests inherit this limit.
_MAX_DESCRIPTORS = 4096
_FILES_SECONDS = 600


class Helper:
    """A helper process, and the channel to it. Its first call must be `map_ids`."""

    def __init__(self, arguments: Sequence[str], directory: Path) -> None:
        with ExitStack() as undo:
            ours, theirs = socket.socketpair()
            self.channel = Channel(ours.detach())
            undo.callback(self.channel.close)
            with theirs, open(os.devnull, "wb") as log:
                self.process = Process.start(
                    [GUEST_AGENT, *arguments],
                    directory,
                    log=log.fileno(),
                    control=theirs.fileno(),
                    max_descriptors=_MAX_DESCRIPTORS,
                )
            undo.callback(self.process.close)
            self.close = undo.pop_all().close

    def map_ids(self, apply: Callable[[int], int]) -> None:
        """`apply` takes its pid, and returns how many ids it has mapped."""
        self.channel.require(lib.WIRE_HELLO)
        self.channel.require(lib.WIRE_MAPPED, arg=apply(self.process.pid))

    def unpack(self, records: bytes) -> None:
        reply = self.channel.request(lib.WIRE_UNPACK, records, timeout=_FILES_SECONDS)
        if reply.failed:
            raise OSError(reply.status, f"could not {reply.text}")

    def remove(self, path: bytes) -> None:
        fields = {"kind": lib.WIRE_RECORD_REMOVE, "path_length": len(path)}
        self.unpack(ffi.buffer(ffi.new("struct wire_record *", fields))[:] + path)
