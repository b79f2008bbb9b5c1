"""Makes calls to a guest agent, each at once."""

import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from agentenv._core import MAX_REWARD, lib
from agentenv._core.channel import Channel, Reply, Request
from agentenv._host.config import StrPath, whole_number
from agentenv._host.filetree import FileTree
from agentenv.errors import (
    ArgumentError,
    GuestFileError,
    MachineError,
)
from agentenv.machines.guest import records
from agentenv.machines.guest.api import FILES_SECONDS, OUTPUT_BYTES, Entries, GuestApi, ServiceError
from agentenv.machines.guest.sidecars import nul_ended
from agentenv.machines.guest.state import GuestState, Service
from agentenv.machines.guest.streams import Streams

_MAX_NAMES_BYTES = 64 << 20  # of one folder
_LEAST_CHUNK_BYTES = 16 << 10  # Each counts as so many, to bound a guest that never ends.


def _check_file(reply: Reply) -> Reply:
    if reply.failed:
        raise GuestFileError(reply.status, reply.text)
    return reply


class GuestClient(GuestApi):
    """Blocking calls to one guest, from one thread at a time. Any thread may use its `streams`."""

    def __init__(self, channel: Channel, state: GuestState) -> None:
        self.channel = channel
        self.streams = Streams()
        self.state = state

    def add(self, request: Request) -> None:
        op, payload, arg, limit, timeout, *_ = request
        try:
            request.on_reply(
                self.channel.request(op, payload, arg=arg, limit=limit, timeout=timeout)
            )
        except ServiceError as error:
            raise error.with_log(
                self.run(error.log_script, 30, OUTPUT_BYTES, trusted=True)
            ) from None

    def begin(self, command: str, timeout: float, limit: int, *, trusted: bool = False) -> None:
        """Send a command. `channel.finish` gives the reply."""
        payload = command.encode(errors="surrogatepass")
        if trusted and len(payload) > lib.WIRE_MAX_ACTION:
            raise ArgumentError("The command is longer than 2 MiB")
        op = lib.WIRE_SCRIPT if trusted else lib.WIRE_RUN
        self.channel.begin(op, payload[: lib.WIRE_MAX_ACTION + 1], limit=limit, timeout=timeout)

    def run(self, command: str, timeout: float, limit: int, *, trusted: bool = False) -> Reply:
        self.begin(command, timeout, limit, trusted=trusted)
        return self.channel.finish(timeout).checked()

    def unpack(self, entries: Entries) -> None:
        """Unlike `upload`, this needs the parents first, and gives directories their modes."""
        for payload in records.encode(entries):
            self.channel.require(lib.WIRE_UNPACK, payload)

    def write_file(self, path: StrPath, content: bytes | memoryview) -> None:
        name = self._absolute(path)
        for offset in range(0, len(content) or 1, lib.WIRE_CHUNK):
            piece = content[offset : offset + lib.WIRE_CHUNK]
            _check_file(self.channel.request(lib.WIRE_WRITE, name + b"\0" + piece, arg=offset))

    def read_file(self, path: StrPath, max_bytes: int, follow_symlinks: bool = True) -> bytes:
        whole_number("max_bytes", max_bytes, 0, 1 << 62)
        op = lib.WIRE_READ if follow_symlinks else lib.WIRE_READ_DIRECT
        return self._read(op, path, max_bytes)

    def _read(self, op: int, path: StrPath, max_bytes: int) -> bytes:
        name, content = self._absolute(path), bytearray()
        while True:
            reply = self.channel.request(op, name, arg=len(content), limit=lib.WIRE_CHUNK)
            content += _check_file(reply).data
            if len(content) > max_bytes:
                raise GuestFileError(errno.EFBIG, f"{path} is larger than max_bytes={max_bytes}")
            if len(reply.data) < lib.WIRE_CHUNK:
                return bytes(content)

    def finish_reward(self, verdict: Reply) -> Reply:
        """A verifier's reply, with all of its reward file. Raises ValueError past the limit."""
        parts, length, reply = [verdict.data], verdict.arg, verdict
        while reply.has_more:
            reply = self.channel.require(lib.WIRE_REWARD, arg=length, limit=lib.WIRE_CHUNK)
            if max(reply.arg, length) >= MAX_REWARD:
                raise ValueError(f"it is {MAX_REWARD >> 20} MiB or more")
            parts.append(reply.data)
            length += lib.WIRE_CHUNK
        data = b"".join(parts)
        return verdict._replace(data=data, arg=verdict.arg + len(data) - len(verdict.data))

    def _absolute(self, path: StrPath) -> bytes:
        return os.fsencode(self.state.profile.resolve(path))

    def names_in(self, folder: str, *, only_changed: bool = False) -> Iterator[tuple[str, bool]]:
        """Each with whether it is a folder. A changed one counts so unless it was replaced."""
        op = lib.WIRE_CHANGED_NAMES if only_changed else lib.WIRE_NAMES
        for name in os.fsdecode(self._read(op, folder, _MAX_NAMES_BYTES)).split("\0")[:-1]:
            if "/" in (bare := name.removesuffix("/")) or bare in ("", ".", ".."):
                raise MachineError(f"the guest listed the name {name!r:.80}")
            yield bare, bare != name

    def pack(self, max_bytes: int, *paths: str, is_split: bool = False) -> Iterator[bytes]:
        """The records of paths, or of all the machine's changes, or of those left by `split`."""
        number, size = int(is_split), 0
        while size <= max_bytes:
            reply = self.channel.require(
                lib.WIRE_PACK,
                os.fsencode("\0".join(paths)),
                arg=number,
                limit=lib.WIRE_CHUNK,
                timeout=FILES_SECONDS,
            )
            yield reply.data
            if not reply.has_more:
                return
            number, size = number + 1, size + max(len(reply.data), _LEAST_CHUNK_BYTES)
        raise MachineError(f"the guest has more than {max_bytes >> 20} MiB of files to send")

    def split(self, *, unnoticed: bool) -> int | None:
        """Choose the changes that a layer is to hold. Returns their size, or None if none can."""
        arg = lib.WIRE_SPLIT_UNNOTICED if unnoticed else lib.WIRE_SPLIT_ALL
        reply = self.channel.request(lib.WIRE_SPLIT, arg=arg, timeout=FILES_SECONDS)
        return None if reply.failed else reply.arg

    def seal(self, sidecars: Iterable[int]) -> int:
        """After `split` and `pack`: a mount of the changes that were not packed, and of all those
        of these sidecars."""
        mask = sum(1 << number for number in sidecars)
        return self.channel.receive_descriptor(lib.WIRE_SEAL, "hand over its files", mask)

    def download(self, tree: FileTree, spool: Path, max_bytes: int, path: str = "") -> FileTree:
        """Add a path to `tree`, or all the machine's changes. The data goes to `spool`."""
        records.apply(tree, self.pack(max_bytes, path), spool)
        return tree

    def open_egress(self, ways_out: Sequence[str]) -> str:
        """Returns why only clients of the proxy can get out, if that is so."""
        return self.channel.require(lib.WIRE_EGRESS, nul_ended(ways_out)).text

    def running_services(self) -> tuple[Service, ...]:
        """Without the sidecars that have ended."""
        layout, services = self.state.layout, self.state.services
        running = self.channel.require(lib.WIRE_RUNNING).arg if layout.sidecars else 0
        return tuple(s for s in services if s.script or running >> layout.find(s.name).number & 1)

    def stop(self, name: str = "") -> None:
        """A sidecar, as Docker would. With no name, the policy's and the services' containers."""
        self.add(self.state.layout.find(name).stop() if name else Request(lib.WIRE_STOP))

    def is_busy(self) -> bool:
        """Whether anything runs besides the shell. An earlier release's saved VM cannot tell."""
        reply = self.channel.request(lib.WIRE_BUSY)
        return reply.failed or bool(reply.arg)

    def freeze(self) -> tuple[list[str], bool]:
        """Stop every process. Returns the names of those that are neither ours nor services, and
        whether all are ours."""
        self.streams.suspend()
        try:
            reply = self.channel.require(lib.WIRE_FREEZE)
        except BaseException:
            self.streams.resume()
            raise
        return reply.text.splitlines(), not reply.arg

    def thaw(self) -> None:
        try:
            self.channel.require(lib.WIRE_THAW)
        finally:
            self.streams.resume()
