"""A Firecracker client in plain Python. It restores the same snapshot of the same guest agent."""

import http.client
import json
import os
import socket
import struct
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

_REQUEST, _REPLY = struct.Struct("=4I2Q"), struct.Struct("=3IiQ")
_HELLO, _RUN = 1, 3
_POSTPONED = 16384  # a notice, which comes before the reply
_PORT = 52


def _connect(path: Path) -> socket.socket:
    while True:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(str(path))
            return connection
        except (FileNotFoundError, ConnectionRefusedError):
            connection.close()
            time.sleep(0.0005)


class PlainMachine:
    def __init__(
        self, firecracker: Path, vmstate: Path, memory: Path, disks: Mapping[str, Path]
    ) -> None:
        self._directory = tempfile.TemporaryDirectory()
        home = Path(self._directory.name)
        for name, disk in disks.items():
            (home / name).symlink_to(disk)
        self.process = subprocess.Popen(
            [firecracker, "--api-sock", "api", "--level", "Error"],
            cwd=home,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        api = http.client.HTTPConnection("localhost")
        api.sock = _connect(home / "api")
        load = {
            "snapshot_path": str(vmstate),
            "mem_backend": {"backend_type": "File", "backend_path": str(memory)},
            "resume_vm": True,
        }
        api.request("PUT", "/snapshot/load", json.dumps(load))
        response = api.getresponse()
        if response.status != http.client.NO_CONTENT:
            raise RuntimeError(response.read())
        api.close()
        while not self._greet(home / "vsock"):  # The first connection may be dropped.
            self._channel.close()

    def _greet(self, path: Path) -> bool:
        self._channel = _connect(path)
        try:
            self._channel.sendall(f"CONNECT {_PORT}\n".encode())
            self._channel.recv(32)
            self._call(_HELLO, struct.pack("=q", time.time_ns()) + os.urandom(40))
        except (ConnectionError, struct.error):
            return False
        return True

    def _call(self, op: int, payload: bytes) -> bytes:
        self._channel.sendall(_REQUEST.pack(1, len(payload), op, 60_000, 16384, 0) + payload)
        flags = _POSTPONED
        while flags & _POSTPONED:
            _, length, flags, *_ = _REPLY.unpack(
                self._channel.recv(_REPLY.size, socket.MSG_WAITALL)
            )
        return self._channel.recv(length, socket.MSG_WAITALL) if length else b""

    def run(self, command: str) -> str:
        return self._call(_RUN, command.encode()).decode()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._channel.close()
        self._directory.cleanup()
