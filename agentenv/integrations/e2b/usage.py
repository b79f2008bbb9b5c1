"""Samples of what one guest uses."""

import time
from typing import Any

from agentenv.aio.waiting import off_loop
from agentenv.integrations.e2b.filesystem import Filesystem, timestamp
from agentenv.machines.base import Machine
from agentenv.machines.usage import cpu_seconds, memory_bytes


class Usage:
    """A sample's CPU share is the mean since the one before, or since the machine started."""

    def __init__(self) -> None:
        self._reading = time.monotonic(), 0.0

    async def sample(self, machine: Machine, filesystem: Filesystem) -> dict[str, Any]:
        taken_at = time.time()
        disk_used, disk_total = await filesystem.disk_usage()
        seconds, memory = await off_loop(lambda: (cpu_seconds(machine), memory_bytes(machine)))
        since, before = self._reading
        self._reading = (now := time.monotonic()), seconds
        share = (seconds - before) / (now - since) / machine.spec.vcpus
        return {
            "timestamp": timestamp(taken_at),
            "timestampUnix": int(taken_at),
            "cpuCount": machine.spec.vcpus,
            "cpuUsedPct": round(100 * min(max(share, 0), 1), 2),
            "memUsed": memory,
            "memTotal": machine.spec.mem_size_mib << 20,
            "memCache": 0,  # Clients need the field, and the host cannot tell it apart.
            "diskUsed": disk_used,
            "diskTotal": disk_total,
        }
