"""Tells other hosts that this one is making a thing. It only saves work: two may still make it.

A claim is an object that its owner keeps making longer. So one listing shows who is alive, and no
host has to trust another's clock.
"""

import random
import secrets
import threading
import time
from contextlib import suppress

from agentenv._host.object_store import ObjectStore
from agentenv._host.threads import Future, in_daemon_thread

EXPIRY_SECONDS = 30.0

_BEATS_PER_EXPIRY = 6
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0


class Claim:
    def __init__(self, objects: ObjectStore, folder: str, key: str) -> None:
        self._objects, self._folder, self._key = objects, folder, key
        self._name = f"{key}.{secrets.token_hex(8)}"
        self._first_seen: dict[tuple[str, int], float] = {}  # by a rival's name and size
        self._tries = self._collisions = 0
        self._is_over = threading.Event()
        self._beating: Future[None] | None = None

    def try_to_take(self) -> bool:
        """Of several hosts that write a claim at once, at most one sees no other."""
        self._tries += 1
        if self._has_rival():
            return False
        self._write(1)
        is_ours = False
        try:
            is_ours = not self._has_rival()
        finally:
            if not is_ours:
                self._collisions += 1
                self._remove(self._name)
        if is_ours:
            self._beating = in_daemon_thread(self._beat)
        return is_ours

    @property
    def pause(self) -> float:
        """Before the next try. The more hosts collide, the further they spread."""
        patience = min(_FIRST_PAUSE * self._tries, _LONGEST_PAUSE)
        return random.SystemRandom().uniform(0, patience + _FIRST_PAUSE * 2**self._collisions)

    def _has_rival(self) -> bool:
        sizes, now, has_rival = self._objects.sizes(self._folder), time.monotonic(), False
        for name, size in sizes.items():
            if name.rpartition(".")[0] == self._key and name != self._name:
                if now - self._first_seen.setdefault((name, size), now) < EXPIRY_SECONDS:
                    has_rival = True
                else:
                    self._remove(name)
        return has_rival

    def _beat(self) -> None:
        size = 1
        while not self._is_over.wait(EXPIRY_SECONDS / _BEATS_PER_EXPIRY):
            with suppress(OSError):
                self._write(size := size + 1)
        self._remove(self._name)

    def _write(self, size: int) -> None:
        self._objects.write(f"{self._folder}/{self._name}", [bytes(size)])

    def _remove(self, name: str) -> None:
        with suppress(OSError):  # It expires.
            self._objects.remove([f"{self._folder}/{name}"])

    def release(self, timeout: float) -> None:
        self._is_over.set()
        if self._beating:
            self._beating.wait(timeout)
