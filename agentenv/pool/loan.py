"""One env while it is lent out."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, SupportsFloat

import gymnasium

from agentenv import _telemetry
from agentenv.errors import AgentEnvError, UsageError
from agentenv.vector.single import MachineEnv


class Loan:
    """Whoever holds `lock` has the env: its borrower during a call, or else the pool."""

    def __init__(self, env: MachineEnv) -> None:
        self.env = env
        self.lock = threading.Lock()
        self.last_used = time.monotonic()
        self.is_paused = False
        self.ended = ""  # why

    def check_running(self) -> None:
        if self.ended:
            raise UsageError(self.ended)

    def enter(self) -> None:
        self.lock.acquire()
        try:
            self.check_running()
            self._resume()
        except BaseException:
            self.lock.release()
            raise

    def enter_if_ready(self) -> bool:
        """Like `enter`, unless that would have to wait."""
        if not self.lock.acquire(blocking=False):
            return False
        if self.is_paused or self.ended:
            self.lock.release()
            return False
        return True

    def leave(self) -> None:
        self.last_used = time.monotonic()
        self.lock.release()
        self.check_running()  # Another thread may have closed the pool meanwhile.

    def pause(self) -> None:
        episodes = self.env._episodes
        if self.is_paused or not episodes.playing or not episodes.lanes[0].machine:
            return
        episodes.lanes[0].cool_down()
        try:
            with episodes.machine_of(0) as machine:
                machine.pause()
            self.is_paused = True
        except AgentEnvError as error:
            self.last_used = time.monotonic()  # Try again later.
            _telemetry.log(logging.WARNING, "pause_failed", error=str(error))

    def _resume(self) -> None:
        if self.is_paused:
            self.is_paused = False
            # If it stays away, the next step tells of the fault.
            with suppress(AgentEnvError), self.env._episodes.machine_of(0) as machine:
                machine.resume()
            self.env._episodes.lanes[0].prepare_next()


class Lease(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The borrower's hold on a loan. Once that ends, it cannot disturb the next borrower."""

    _fixes_options = "Other borrowers get this env too: give the pool `variation` or `surprises`"

    def __init__(self, loan: Loan, give_back: Callable[[Loan], object]) -> None:
        super().__init__(loan.env)
        self._loan = loan
        self._give_back = give_back

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._loan.enter()
        try:
            yield
        finally:
            self._loan.leave()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        with self._in_use():
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        with self._in_use():
            return self.env.step(action)

    def render(self) -> Any:
        with self._in_use():
            return self.env.render()

    def close(self) -> None:
        self._give_back(self._loan)
