"""Recycled machines that wait for their next episode."""

import asyncio
import time
from collections.abc import Callable

from agentenv.machines.base import Machine, MachineSpec

# A reset takes one at once. Those that forks, groups or other images leave must not pile up.
IDLE_SECONDS = 5.0


class IdleMachines:
    """For the scheduler's thread. One that nobody takes in time goes to `destroy`."""

    def __init__(self, destroy: Callable[[Machine], None]) -> None:
        self._destroy = destroy
        self._expiries: dict[MachineSpec, dict[Machine, float]] = {}  # the oldest first
        self._timer: asyncio.TimerHandle | None = None

    def put(self, machine: Machine) -> None:
        self._expiries.setdefault(machine.spec, {})[machine] = time.monotonic() + IDLE_SECONDS
        self._expire_later()

    def take(self, spec: MachineSpec) -> Machine | None:
        """The one that came last, so that a surplus expires."""
        machines = self._expiries.get(spec)
        return machines.popitem()[0] if machines else None

    def expire(self, spec: MachineSpec) -> None:
        for machine in self._expiries.pop(spec, ()):
            self._destroy(machine)

    def clear(self) -> None:
        """Forget them all."""
        self._expiries.clear()
        if self._timer:
            self._timer.cancel()

    def _expire_later(self) -> None:
        if self._expiries and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(IDLE_SECONDS / 2, self._expire)

    def _expire(self) -> None:
        self._timer, now = None, time.monotonic()
        for spec, machines in list(self._expiries.items()):
            for machine in [machine for machine, expiry in machines.items() if expiry <= now]:
                del machines[machine]
                self._destroy(machine)
            if not machines:
                del self._expiries[spec]
        self._expire_later()
