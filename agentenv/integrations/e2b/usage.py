"""Samples of what one sandbox uses."""

import collections
import time
import weakref
from typing import Any

from agentenv.aio.waiting import off_loop
from agentenv.integrations.e2b.filesystem import timestamp
from agentenv.integrations.e2b.guest import Guest
from agentenv.machines.usage import cpu_seconds, memory_bytes

_KEPT_SAMPLES = 360


class Usage:
    """A sample's CPU share is the mean since the one before, or since the machine started."""

    def __init__(self) -> None:
        self.samples: collections.deque[dict[str, Any]] = collections.deque(maxlen=_KEPT_SAMPLES)
        self._readings: weakref.WeakKeyDictionary[Guest, tuple[float, float]]
        self._readings = weakref.WeakKeyDictionary()

    async def sample(self, guest: Guest) -> None:
        machine, taken_at = guest.access.machine(), time.time()
        disk_used, disk_total = await guest.filesystem.disk_usage()
        seconds, memory = await off_loop(lambda: (cpu_seconds(machine), memory_bytes(machine)))
        since, before = self._readings.get(guest, (guest.launched_at, 0.0))
        self._readings[guest] = (now := time.monotonic()), seconds
        share = (seconds - before) / (now - since) / machine.spec.vcpus
        self.samples.append(
            {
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
        )
