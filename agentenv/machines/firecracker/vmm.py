"""One Firecracker process, in a directory of its own, and its API."""

import asyncio
import errno
import json
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from agentenv._core import ffi, lib
from agentenv._core.channel import Channel
from agentenv._core.jobs import FirecrackerRestore, GuestJob
from agentenv._core.results import call, error_buffer, error_of, milliseconds
from agentenv._host.network_rules import Address
from agentenv.errors import MachineError
from agentenv.machines.firecracker.directories import VmmDirectory

ApiRequest = tuple[str, str, Mapping[str, Any]]

# Names in each process's directory. A snapshot records them, so they are part of its format.
VSOCK, DISK, SCRATCH, FRAMEBUFFER = "vsock", "disk", "scratch", "window"

_API = "api"
_API_TIMEOUT = 300


def _refusal(method: str, path: str, complaint: str) -> MachineError:
    with suppress(ValueError, KeyError):  # The HTTP parser's own errors are not JSON.
        complaint = json.loads(complaint)["fault_message"]
    return MachineError(f"Firecracker refused {method} {path}: {complaint}")


class VsockDialer:
    """Makes stream connections through a Firecracker process's socket."""

    greeting = b"CONNECT %d\n" % lib.WIRE_STREAM_PORT

    def __init__(self, path: bytes) -> None:
        self._path = path

    def connect(self) -> socket.socket:
        with ExitStack() as undo:
            connection = undo.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            connection.connect(self._path)
            undo.pop_all()
        return connection

    def close(self) -> None:
        """It holds nothing."""


class Vmm:
    """A Firecracker process. It can load one snapshot, or boot one guest."""

    def __init__(self, directory: VmmDirectory, *, no_huge_pages: bool) -> None:
        self.directory = directory
        self.firecracker = directory.firecracker
        with ExitStack() as undo:
            undo.callback(directory.remove)
            # Read only after a failure. It never blocks, so a noisy guest fills it and no more.
            self._log, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
            undo.callback(os.close, self._log)
            try:
                arguments = ["--api-sock", _API, "--level", "Error"]
                self.process = directory.start(arguments, writer, no_huge_pages=no_huge_pages)
            finally:
                os.close(writer)
            undo.callback(self.process.close)
            self.close = undo.pop_all().close

    def restore_from(self, vmstate: Path, memory: Path, *, renew: bool) -> FirecrackerRestore:
        """The launch that loads this snapshot. With `renew`, the guest gets a new identity."""
        self.directory.provide("vmstate", vmstate)
        self.directory.provide("memory", memory)
        body = {
            "snapshot_path": "vmstate",
            "mem_backend": {"backend_type": "File", "backend_path": "memory"},
            "resume_vm": True,
            self.firecracker.dirty_tracking_field: True,
        }
        return FirecrackerRestore(
            pidfd=self.process.pidfd,
            api=self.directory.socket_path(_API),
            vsock=self.directory.socket_path(VSOCK),
            load_request=json.dumps(body).encode(),
            jail=self.directory.jail,
            renew=renew,
        )

    def check_restore(self, job: GuestJob) -> None:
        if job.error == errno.EBADMSG:
            raise _refusal("PUT", "/snapshot/load", job.message)
        with self._explained():
            if not job.has_launched:
                raise error_of(job.error, job.message)

    def pause_and_snapshot(self, vmstate: Path, memory: Path, *, diff: bool) -> None:
        """A diff writes into `memory` only the pages changed since the last load or snapshot."""
        with (
            self.directory.lend("new-vmstate", vmstate) as state_path,
            self.directory.lend("new-memory", memory) as memory_path,
        ):
            body = {
                "snapshot_path": state_path,
                "mem_file_path": memory_path,
                "snapshot_type": "Diff" if diff else "Full",
            }
            self.send(("PATCH", "/vm", {"state": "Paused"}), ("PUT", "/snapshot/create", body))

    def resume(self) -> None:
        self.send(("PATCH", "/vm", {"state": "Resumed"}))

    def send(self, *requests: ApiRequest) -> None:
        """Pipeline the requests. Later ones run even if an earlier one fails."""
        words = [
            [ffi.new("char[]", word.encode()) for word in (method, path, json.dumps(body))]
            for method, path, body in requests
        ]
        reply = ffi.new("struct firecracker_reply *")
        timeout = milliseconds(_API_TIMEOUT)
        with self._explained():
            api = call(
                lib.firecracker_connect,
                self.directory.socket_path(_API),
                self.process.pidfd,
                timeout,
            )
            try:
                call(lib.firecracker_call, api, words, len(words), reply, timeout)
            finally:
                os.close(api)
        if reply.status >= 300:
            method, path, _ = requests[reply.request]
            raise _refusal(method, path, ffi.string(reply.body).decode(errors="replace"))

    def connect_guest(self, *, renew: bool, timeout: float = 60) -> Channel:
        arguments = (
            self.directory.socket_path(VSOCK),
            self.directory.jail,
            self.process.pidfd,
            renew,
            milliseconds(timeout),
        )
        with self._explained():
            return Channel(
                call(lib.firecracker_connect_guest, *arguments, error_text=error_buffer())
            )

    def stream_dialer(self) -> VsockDialer:
        return VsockDialer(self.directory.socket_path(VSOCK))

    def listen(self, port: int) -> socket.socket:
        """For the guest's connections to this vsock port."""
        with ExitStack() as undo:
            listener = undo.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(self.directory.socket_path(name := f"{VSOCK}_{port}"))
            self.directory.hand_over(name)
            listener.listen(128)
            undo.pop_all()
        return listener

    async def dial(self, address: Address, port: int) -> socket.socket:
        """Connect to a port of the guest's loopback, through its relay."""
        loop = asyncio.get_running_loop()
        with ExitStack() as undo:
            connection = undo.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            await loop.sock_connect(connection, self.directory.socket_path(VSOCK))
            # Firecracker, then the relay. Each answers with one line, or hangs up.
            for line in (f"CONNECT {lib.WIRE_DIAL_PORT}\n", f"{address} {port}\n"):
                await loop.sock_sendall(connection, line.encode())
                while (byte := await loop.sock_recv(connection, 1)) != b"\n":
                    if not byte:
                        raise ConnectionRefusedError("the guest has no such port open")
                    await asyncio.sleep(0)  # An endless line must not starve the others.
            undo.pop_all()
        return connection

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Add the start of what Firecracker and the guest's console said."""
        try:
            yield
        except MachineError as error:
            log = ""
            with suppress(BlockingIOError):
                log = os.read(self._log, 1500).decode(errors="replace").strip()
            raise MachineError(
                f"{error}; its console said:\n{log}" if log else str(error)
            ) from None
