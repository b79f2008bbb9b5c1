"""Starts, sets up and tears down machines off the caller's thread."""

import _thread
import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from agentenv.backends.base import Launcher, Machine, MachineSpec, State
from agentenv.backends.launchers import acquire_launcher, release_launcher
from agentenv.backends.usage import machine_metrics
from agentenv.errors import UsageError
from agentenv.sandbox.recipe import Preparation, Recipe

_Result = TypeVar("_Result")

# So many launchers stay while they have no machine, in case their image comes round again.
_KEPT_LAUNCHERS = 16

# Chores wait for this share of a launch's time, which is counted as no more than the slowest.
_COURTESY, _SLOWEST_LAUNCH = 0.2, 0.5

_closing: set["Supply"] = set()


class Order(NamedTuple):
    recipe: Recipe
    machine: Future[Machine]


def _new_workers() -> None:
    """One set for the whole process. They mostly sleep in C, so there are more than cores."""
    global _workers, _waiters
    # Jobs that may wait long for another have their own, so that they never hold up the rest.
    _waiters = ThreadPoolExecutor(32, "agentenv-waiter")
    _workers = ThreadPoolExecutor(min(4 * len(os.sched_getaffinity(0)), 64), "agentenv")


_workers: ThreadPoolExecutor
_waiters: ThreadPoolExecutor
_new_workers()
os.register_at_fork(after_in_child=_new_workers)


class Supply:
    """Owns every machine that it makes, until `discard` or `close`.

    It closes itself if `owner` is collected, or the interpreter exits, before that.
    """

    def __init__(self, owner: object) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._close_lock = threading.RLock()
        self._closed = False
        self._kept: dict[MachineSpec, None] = {}  # from the least recently used
        self._machines: dict[Machine, Launcher] = {}
        self._jobs: set[Future[Any]] = set()
        self._launch_seconds = 0.0  # the least that one has taken
        self._finalizer = weakref.finalize(owner, self._close_unattended)

    def check_usable(self, what: str) -> None:
        if self._closed:
            raise UsageError(f"The {what} is closed")
        if self._pid != os.getpid():
            raise UsageError(f"The {what} belongs to the parent process; make one in this process")

    def keep_launcher(self, spec: MachineSpec) -> None:
        acquire_launcher(spec)
        with self._lock:
            surplus = [spec] if self._kept.pop(spec, True) is None else []
            self._kept[spec] = None
            if len(self._kept) > _KEPT_LAUNCHERS:
                del self._kept[oldest := next(iter(self._kept))]
                surplus.append(oldest)
        for each in surplus:
            release_launcher(each)

    def order(self, recipe: Recipe, spare: Order | None = None, *, ahead: bool = False) -> Order:
        """Get a machine for the recipe, by way of `spare` if that can serve. It is used up.

        No one waits yet for one that is ordered `ahead`.
        """
        if spare and not self._has_failed(spare):
            if spare.recipe == recipe:
                return spare
            if spare.recipe == recipe.bare:
                return Order(recipe, self._submit_making(recipe, spare.machine, ahead))
        order = Order(recipe, self._submit_making(recipe, None, ahead))
        if spare:
            self.cancel(spare)
        return order

    @staticmethod
    def _has_failed(spare: Order) -> bool:
        future = spare.machine
        return future.done() and bool(future.exception() or future.result().channel.has_hung_up())

    def cancel(self, order: Order) -> None:
        if not order.machine.cancel():
            order.machine.add_done_callback(self._discard_result)

    def _discard_result(self, future: Future[Machine]) -> None:
        if not future.cancelled() and not future.exception():
            self.discard(future.result())

    def discard(self, machine: Machine, successor: Order | None = None) -> None:
        def retire() -> None:
            if successor:
                wait([successor.machine], 2 * self._launch_seconds)
            self._give_way()
            self._destroy(machine, expect_another=True)

        with suppress(RuntimeError):  # At exit there are no workers, and `close` will do it.
            self.submit(retire)

    def _give_way(self) -> None:
        """Where cores are few, an episode's first command should not share one with our chores."""
        time.sleep(self._launch_seconds * _COURTESY)

    def submit(self, job: Callable[..., _Result], *arguments: object) -> Future[_Result]:
        """Run a job that `close` waits for. It may `make` machines, but not wait for orders."""
        return self._track(_workers.submit(job, *arguments))

    def _submit_making(
        self, recipe: Recipe, bare: Future[Machine] | None, ahead: bool
    ) -> Future[Machine]:
        def job() -> Machine:
            if ahead:
                self._give_way()
            return self.make(recipe, bare)

        may_wait = recipe.preparation and not recipe.preparation.state
        return self._track((_waiters if may_wait else _workers).submit(job))

    def _track(self, future: Future[_Result]) -> Future[_Result]:
        self._jobs.add(future)
        future.add_done_callback(self._jobs.discard)
        return future

    def make(self, recipe: Recipe, bare: Future[Machine] | None = None) -> Machine:
        self.check_usable("env")
        # `bare` was submitted before this job, so waiting for it cannot deadlock.
        machine = bare.result() if bare else self._launch(recipe)
        try:
            self.check_usable("env")
            recipe.follow(machine)
        except BaseException:
            self._destroy(machine)
            raise
        return machine

    def _launch(self, recipe: Recipe) -> Machine:
        spec, state = recipe.origin.spec, recipe.origin.state
        if recipe.preparation:
            state = self._prepared_state(recipe, recipe.preparation)
        self.keep_launcher(spec)
        launcher = acquire_launcher(spec)
        start = time.monotonic()
        try:
            machine = launcher.launch(state)
        except BaseException:
            release_launcher(spec)
            raise
        with self._lock:
            self._machines[machine] = launcher
            machine_metrics.add(machine)
            seconds = time.monotonic() - start
            self._launch_seconds = min(seconds, self._launch_seconds or _SLOWEST_LAUNCH)
        return machine

    def _prepared_state(self, recipe: Recipe, preparation: Preparation) -> State:
        with preparation.lock, preparation.failure:
            if not preparation.state:
                machine = self.make(
                    Recipe(recipe.origin, recipe.network, stages=preparation.stages)
                )
                try:
                    preparation.state = machine.capture(drop_processes=True)
                finally:
                    self._destroy(machine)
            return preparation.state

    def _destroy(self, machine: Machine, expect_another: bool = False) -> None:
        with self._lock:
            if not (launcher := self._machines.pop(machine, None)):
                return
        try:
            machine_metrics.remove(machine)
            machine.close()
            if expect_another:
                launcher.prespawn()
        finally:
            release_launcher(launcher.spec)

    def close(self) -> None:
        """Returns once every machine is gone. In a forked child, it leaves them alone."""
        if self._pid != os.getpid():
            return
        with self._close_lock:
            self._close()
        _closing.discard(self)

    def _close(self) -> None:
        with self._lock:
            self._closed = True
            for machine in self._machines:
                machine.process.kill()
        while jobs := self._jobs.copy():
            for job in jobs:
                job.cancel()
            wait([job for job in jobs if not job.cancelled()])
            self._jobs -= jobs
        for machine in self._machines.copy():
            self._destroy(machine)
        while self._kept:
            release_launcher(self._kept.popitem()[0])
        self._finalizer.detach()

    def _close_unattended(self) -> None:
        # The collector may run on a worker, or under one of our locks.
        if threading.main_thread().is_alive():
            _closing.add(self)
            _thread.start_new_thread(self.close, ())
        else:
            self.close()


@atexit.register
def _finish_closing() -> None:
    """The interpreter does not wait for a bare thread."""
    for supply in _closing.copy():
        supply.close()
