"""One env while it is lent out."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, SupportsFloat, TypeVar

import gymnasium

from agentenv._core import SlotState
from agentenv._host import telemetry
from agentenv._host.config import StrPath
from agentenv._host.threads import in_daemon_thread
from agentenv.engine.vector.single import MachineEnv, engine_of
from agentenv.errors import AgentEnvError, UsageError
from agentenv.machines.guest.streams import Streams
from agentenv.sandbox.base import EpisodeSandbox

_Result = TypeVar("_Result")


class EnvLease:
    """Whoever holds `lock` has the env: its borrower during a call, or else the pool."""

    def __init__(self, env: MachineEnv) -> None:
        self.env, self.engine = env, engine_of(env)
        self.lock = threading.Lock()
        self._last_used = time.monotonic()
        self.is_paused = False
        self.ended = ""  # why

    def check_running(self) -> None:
        if self.ended:
            raise UsageError(self.ended)

    def touch(self) -> None:
        self._last_used = time.monotonic()

    @property
    def _streams(self) -> Streams | None:
        if self.engine.table.state(0) is SlotState.EMPTY:
            return None
        machine = self.engine.episode(0).machine
        return machine.streams if machine else None

    @property
    def unused_seconds(self) -> float:
        """Calls on its episode's sandbox count as use."""
        idle_since = streams.idle_since if (streams := self._streams) else 0
        return time.monotonic() - max(self._last_used, idle_since)

    def _wake(self) -> None:
        with self.lock:
            self.resume()
            self.touch()

    def pause(self) -> None:
        engine = self.engine
        if self.is_paused or not engine.is_playing(0) or engine.episode(0).start_error:
            return
        engine.drop_spare(0)
        if streams := self._streams:
            streams.on_wanted = lambda: in_daemon_thread(self._wake)
        try:
            engine.run_job(0, lambda machine: machine.pause())
            self.is_paused = True
        except AgentEnvError as error:
            self.touch()  # Try again later.
            telemetry.log(logging.WARNING, "pause_failed", error=str(error))

    def resume(self) -> None:
        self.check_running()
        if self.is_paused:
            self.is_paused = False
            with suppress(AgentEnvError):  # If it stays away, the next step tells of the fault.
                self.engine.run_job(0, lambda machine: machine.resume())
            if streams := self._streams:
                streams.resume()  # So do its calls, which would otherwise wait for ever.
                streams.on_wanted = None
            self.engine.prefetch(0)


class LeasedEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The borrower's hold on a lease. Once that ends, it cannot disturb the next borrower."""

    _fixes_options = "Other borrowers get this env too: give the pool `variation` or `surprises`"

    def __init__(self, lease: EnvLease, give_back: Callable[[EnvLease], object]) -> None:
        super().__init__(lease.env)
        self._lease = lease
        self._give_back = give_back

    def _call(self, method: Callable[..., _Result], *arguments: Any, **options: Any) -> _Result:
        with self._lease.lock:
            try:
                self._lease.resume()
                return method(*arguments, **options)
            finally:
                self._lease.touch()
                self._lease.check_running()  # Another thread may have closed the pool meanwhile.

    @property
    def sandbox(self) -> EpisodeSandbox:
        """Unlike that of `unwrapped`, it is never a later borrower's."""
        self._lease.check_running()
        return self._lease.engine.sandbox(0)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        return self._call(self.env.reset, seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        return self._call(self.env.step, action)

    def save(self, url: StrPath, **options: Any) -> None:
        self._call(self._lease.env.save, url, **options)

    def load(self, url: StrPath, **options: Any) -> tuple[Any, dict[str, Any]]:
        return self._call(self._lease.env.load, url, **options)

    def render(self) -> Any:
        return self._call(self.env.render)

    def close(self) -> None:
        self._give_back(self._lease)
