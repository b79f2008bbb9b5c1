"""Whether the host has room for one more guest."""

import math
import os
import time

from agentenv.errors import host_errors
from agentenv.integrations.e2b.errors import ApiError
from agentenv.machines.usage import available_descriptors, available_memory, available_processes

# Of the descriptors and processes that were free at the start, this share is kept for the
# requests and commands of sandboxes that already run. With none left, not even a kill arrives.
_RESERVE = 0.25
_MOST_PER_GUEST = 16  # of either

_READING_SECONDS = 0.25  # for which one reading of the host holds

_REMEDIES = {"descriptors": "`ulimit -Hn`", "processes": "kernel.pid_max or the cgroup's pids.max"}


def _free_counts() -> dict[str, int]:
    with host_errors("admit a sandbox"):
        return {"descriptors": available_descriptors(), "processes": available_processes()}


class Admission:
    def __init__(self, min_free_mib: int) -> None:
        self._min_free_mib = min_free_mib
        self._at_start = self._free = _free_counts()
        self._free_mib = self._starts_since_reading = 0
        self._read_at = -math.inf

    def require_fit(self, mem_size_mib: int) -> None:
        """Refuse for good what no wait would make room for."""
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if (self._min_free_mib + mem_size_mib) << 20 > host_bytes:
            raise ApiError(
                400, f"This host does not have {mem_size_mib} MiB of memory and --min-free-memory"
            )

    def shortage(self, mem_size_mib: int) -> str | None:
        """A guest takes memory as it goes, so there must be room for one more to take it all."""
        is_in_doubt = self._starts_since_reading and self._scarce()
        if is_in_doubt or time.monotonic() > self._read_at + _READING_SECONDS:
            self._free, self._free_mib = _free_counts(), available_memory() >> 20
            self._read_at, self._starts_since_reading = time.monotonic(), 0
        if self._free_mib < (needed := self._min_free_mib + mem_size_mib):
            return f"it has less than {needed} MiB of memory free"
        if scarce := self._scarce():
            return f"it is short of {scarce}; raise {_REMEDIES[scarce]}"
        return None

    def count_start(self) -> None:
        self._starts_since_reading += 1

    def _scarce(self) -> str | None:
        taken = _MOST_PER_GUEST * self._starts_since_reading
        for name, free in self._free.items():
            if free - taken < _RESERVE * self._at_start[name]:
                return name
        return None
