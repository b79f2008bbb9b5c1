"""Makes new episodes and gradings wait while the host is short of memory."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agentenv._host.lru import LruCache
from agentenv._host.scheduler import in_thread
from agentenv.errors import HostError
from agentenv.machines.base import Machine, MachineSpec
from agentenv.machines.usage import available_memory, machine_metrics, memory_bytes

MAX_WAIT_SECONDS = 600  # of an episode
HEADROOM = 256 << 20  # is left for the episodes that are running

_POLL_SECONDS = 0.05
_KEPT_SPECS = 4096


class Admission:
    """A service of the scheduler. A grading reserves what it is expected to grow to."""

    def __init__(self) -> None:
        self._available, self._read_at = 0, -math.inf
        self._episodes, self._gradings = asyncio.Lock(), asyncio.Lock()  # They keep the order.
        self._running: dict[Machine, list[int]] = {}  # each with its sizes, if it was measured
        self._peaks: LruCache[MachineSpec, int] = LruCache(_KEPT_SPECS)

    def _room(self) -> int:
        if (now := time.monotonic()) - self._read_at >= _POLL_SECONDS:
            self._available, self._read_at = available_memory(), now
        return self._available - HEADROOM

    def _expected(self, spec: MachineSpec) -> int:
        limit = spec.mem_size_mib << 20
        return min(2 * peak, limit) if (peak := self._peaks.get(spec)) else limit // 2

    def _reserved(self) -> int:
        """What they have taken already is no longer available."""
        growths = (self._expected(m.spec) - sum(sizes[-1:]) for m, sizes in self._running.items())
        return sum(max(growth, 0) for growth in growths)

    async def episode(self) -> None:
        """Returns once one may start. The only one always may."""
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        async with self._episodes:
            while self._room() < 0 and machine_metrics:
                if time.monotonic() > deadline:
                    raise HostError(
                        f"The host has had under {HEADROOM >> 20} MiB of memory to spare for "
                        f"{MAX_WAIT_SECONDS} s, so no episode can start. Use fewer envs."
                    )
                await asyncio.sleep(_POLL_SECONDS)

    @asynccontextmanager
    async def grading(self, machine: Machine) -> AsyncIterator[None]:
        """For as long as a verifier runs on it. The only one always may."""
        async with self._gradings:
            while self._running and self._room() < self._reserved() + self._expected(machine.spec):
                await asyncio.sleep(_POLL_SECONDS)
                await in_thread(_measure, dict(self._running))
            self._running[machine] = sizes = list[int]()
        try:
            yield
        finally:
            del self._running[machine]
            if sizes:
                self._peaks.put(machine.spec, max(*sizes, self._peaks.get(machine.spec) or 0))

    async def close(self) -> None:
        self._peaks.clear()


def _measure(running: dict[Machine, list[int]]) -> None:
    """It is slow, so it is done only while another waits."""
    for machine, sizes in running.items():
        sizes.append(memory_bytes(machine))
