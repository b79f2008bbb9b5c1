"""Keeps the commands that are already running from using up the host's memory together.

Commands that share the CPUs evenly all reach their peak at once. So while memory is short, the
CPUs go to the few machines that hold the most, which finish and free it before the others grow.
A machine's clock stands still while it waits for a CPU, so no limit runs out meanwhile.
"""

import heapq
import os
import time
from collections.abc import Iterable

from agentenv.machines.namespace.cgroups import Cgroup

_FAVOURED_PER_CPU = 2
# One that is still busy by then may never finish. It keeps its priority, but gives up its place.
_TURN_SECONDS = 15


class CpuPriorities:
    """Of the cgroups of `namespace` machines."""

    def __init__(self) -> None:
        self._count = _FAVOURED_PER_CPU * len(os.sched_getaffinity(0))
        self._cpu_times: dict[Cgroup, int] = {}
        self._favoured_at: dict[Cgroup, float] = {}
        self._lowered: set[Cgroup] = set()

    def favour_the_largest(self, cgroups: Iterable[Cgroup]) -> None:
        """Among those that have run since the last call."""
        before, self._cpu_times = self._cpu_times, {each: each.cpu_time() for each in cgroups}
        busy = {each for each, used in self._cpu_times.items() if used != before.get(each)}
        now, since = time.monotonic(), self._favoured_at
        overdue = {each for each in busy if now - since.get(each, now) > _TURN_SECONDS}
        largest = heapq.nlargest(self._count, busy - overdue, key=Cgroup.anonymous_memory)
        self._favoured_at = {each: since.get(each, now) for each in (*largest, *overdue)}
        self._lower(_with_parents(self._cpu_times) - _with_parents(self._favoured_at))

    def restore(self) -> None:
        self._cpu_times, self._favoured_at = {}, {}
        self._lower(set())

    def _lower(self, cgroups: set[Cgroup]) -> None:
        for each in cgroups ^ self._lowered:
            each.set_idle(each in cgroups)
        self._lowered = cgroups


def _with_parents(cgroups: Iterable[Cgroup]) -> set[Cgroup]:
    """Each image's machines have a parent, and the kernel shares the CPUs among those first."""
    return {each for cgroup in cgroups for each in (cgroup, cgroup.parent)}
