"""Makes new episodes and gradings wait while the host is short of memory."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from agentenv._host.lru import LruCache
from agentenv._host.scheduler import in_thread
from agentenv.errors import HostError
from agentenv.machines.base import Machine, MachineSpec
from agentenv.machines.namespace.machine import NamespaceMachine
from agentenv.machines.provisioning.pressure import CpuPriorities
from agentenv.machines.usage import available_memory, machine_metrics, memory_bytes

MAX_WAIT_SECONDS = 600  # of an episode
HEADROOM = 256 << 20  # is left for the running episodes, or a quarter of a small host's memory

_POLL_SECONDS = 0.05
_GROWTH_PER_CPU = 512 << 20  # in a second, of commands that fill their memory quickly
_LONGEST_POLL_SECONDS = _PRESSURE_SECONDS = 2
_KEPT_SPECS = 4096


class Admission:
    """A service of the scheduler. A grading reserves what it is expected to grow to."""

    def __init__(self) -> None:
        self._available, self._most, self._read_at = 0, 0, -math.inf
        self._episodes, self._gradings = asyncio.Lock(), asyncio.Lock()  # They keep the order.
        self._running: dict[Machine, list[int]] = {}  # each with its sizes, if it was measured
        self._peaks: LruCache[MachineSpec, int] = LruCache(_KEPT_SPECS)
        self._priorities = CpuPriorities()
        self._watching = asyncio.ensure_future(self._watch())

    async def _watch(self) -> None:
        """Memory is under pressure if it could be gone in a second, or on a small host half is."""
        growth, until = _GROWTH_PER_CPU * len(os.sched_getaffinity(0)), -math.inf
        while True:
            if (margin := self._room() - min(growth, self._most // 2)) < 0:
                until = time.monotonic() + _PRESSURE_SECONDS
            if time.monotonic() < until:
                local = (m for m in machine_metrics if isinstance(m, NamespaceMachine))
                self._priorities.favour_the_largest(filter(None, (m.cgroup for m in local)))
                await asyncio.sleep(_POLL_SECONDS)
            else:
                self._priorities.restore()
                await asyncio.sleep(min(margin / growth + _POLL_SECONDS, _LONGEST_POLL_SECONDS))

    def _room(self) -> int:
        if (now := time.monotonic()) - self._read_at >= _POLL_SECONDS:
            with suppress(OSError):  # With no descriptor to spare, the last reading stands.
                self._available, self._read_at = available_memory(), now
            self._most = max(self._most, self._available)
        return self._available - min(HEADROOM, self._most // 4)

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
                        f"The host has had no memory to spare for {MAX_WAIT_SECONDS} s, so no "
                        "episode can start. Use fewer envs."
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
        self._watching.cancel()
        await asyncio.wait([self._watching])
        self._priorities.restore()


def _measure(running: dict[Machine, list[int]]) -> None:
    """It is slow, so it is done only while another waits."""
    for machine, sizes in running.items():
        sizes.append(memory_bytes(machine))
