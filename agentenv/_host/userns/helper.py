"""Runs the guest agent's binary as a helper on the host, inside our id mapping."""

import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from agentenv._core import GUEST_AGENT, lib
from agentenv._core.channel import Channel
from agentenv._core.process import Process
from agentenv._host.userns.diagnosis import host_refusals
from agentenv._host.userns.ids import IdMap

# Guests inherit this limit.
_MAX_DESCRIPTORS = 4096


class Helper:
    """A helper process, and the channel to it."""

    def __init__(self, arguments: Sequence[str], directory: Path, ids: IdMap) -> None:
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
            with host_refusals():
                self.channel.require(lib.WIRE_HELLO)
                ids.apply(self.process.pid)
                self.channel.require(lib.WIRE_MAPPED, arg=ids.count)
            self.close = undo.pop_all().close
