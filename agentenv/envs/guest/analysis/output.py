"""Catches all that is printed, by this process or its children."""

import os
import select
import sys
import threading
from contextlib import suppress


class Output:
    """Keeps the head and the tail, so that a flood costs no memory."""

    def __init__(self, limit: int) -> None:
        self._half = limit // 2
        self._bytes, self._cut = bytearray(), 0
        self._lock = threading.Lock()
        self._pipe, writer = os.pipe()
        os.set_blocking(self._pipe, False)
        for stream in (1, 2):
            os.dup2(writer, stream)
        threading.Thread(target=self._keep_draining, daemon=True).start()

    def _keep_draining(self) -> None:
        while select.select([self._pipe], [], []):
            self._drain()

    def _drain(self) -> None:
        with self._lock, suppress(BlockingIOError):
            self._bytes += os.read(self._pipe, 1 << 20)
            if (excess := len(self._bytes) - 2 * self._half) > 0:
                del self._bytes[self._half : self._half + excess]
                self._cut += excess

    def take(self) -> str:
        with suppress(Exception):  # A cell may have closed or replaced them.
            sys.stdout.flush()
            sys.stderr.flush()
        self._drain()
        with self._lock:
            data, cut, self._bytes, self._cut = self._bytes, self._cut, bytearray(), 0
        if cut:
            data[self._half : self._half] = f"\n[... {cut} bytes cut ...]\n".encode()
        return data.decode(errors="replace")
