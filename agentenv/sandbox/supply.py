"""Starts, sets up and tears down machines off the caller's thread."""

import _thread
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from agentenv._core import lib
from agentenv._core.channel import Reply
from agentenv.backends.base import Launcher, Machine, Spec
from agentenv.backends.registry import acquire_launcher, release_launcher
from agentenv.errors import TaskError, UsageError
from agentenv.sandbox.origin import Origin

_Result = TypeVar("_Result")

_SETUP_OUTPUT_BYTES = 4096


class Recipe(NamedTuple):
    """How to prepare a machine. Equal recipes give machines that can stand in for each other."""

    origin: Origin
    setup: str = ""
    seed: int = 0
    setup_timeout: float = 0
    read_only: tuple[str, ...] = ()


class Order(NamedTuple):
    recipe: Recipe
    machine: Future[Machine]


def _new_workers() -> None:
    """One set for the whole process. They mostly sleep in C, so there are more than cores."""
    global _workers
    _workers = ThreadPoolExecutor(min(4 * len(os.sched_getaffinity(0)), 64), "agentenv")


_workers: ThreadPoolExecutor
_new_workers()
os.register_at_fork(after_in_child=_new_workers)


def describe_ending(reply: Reply, timeout: float) -> str:
    """How a set-up or verifier script ended."""
    if reply.flags & lib.WIRE_FAILED:
        return "could not be started"
    if reply.flags & lib.WIRE_TIMED_OUT:
        return f"timed out after {timeout:g} s"
    if reply.flags & lib.WIRE_SIGNALLED:
        return f"died of signal {reply.status}"
    return f"exited with status {reply.status}"


class Supply:
    """Owns every machine that it makes, until `discard` or `close`.

    It closes itself if `owner` is collected, or the interpreter exits, before that.
    """

    def __init__(self, owner: object) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._closed = False
        self._launchers: dict[Spec, Launcher] = {}
        self._launchers_lock = threading.Lock()
        self._machines: set[Machine] = set()
        self._jobs: set[Future[Any]] = set()
        self._finalizer = weakref.finalize(owner, self._close_unattended)

    def check_usable(self, what: str) -> None:
        if self._closed:
            raise UsageError(f"The {what} is closed")
        if self._pid != os.getpid():
            raise UsageError(f"The {what} belongs to the parent process; make one in this process")

    def launcher(self, spec: Spec) -> Launcher:
        with self._launchers_lock:
            if spec not in self._launchers:
                self._launchers[spec] = acquire_launcher(spec)
            return self._launchers[spec]

    def order(self, recipe: Recipe, spare: Order | None = None) -> Order:
        """Get a machine for the recipe, by way of `spare` if that can serve. It is used up."""
        if spare and not self._has_failed(spare):
            if spare.recipe == recipe:
                return spare
            if spare.recipe == Recipe(recipe.origin):
                return Order(recipe, self._submit(self._prepare, recipe, spare.machine))
        order = Order(recipe, self._submit(self._prepare, recipe, None))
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
        if not future.exception():
            self.discard(future.result())

    def discard(self, machine: Machine) -> None:
        with suppress(RuntimeError):  # At exit there are no workers, and `close` will do it.
            self._submit(self._retire, machine)

    def _submit(self, job: Callable[..., _Result], *arguments: object) -> Future[_Result]:
        future = _workers.submit(job, *arguments)
        self._jobs.add(future)
        future.add_done_callback(self._jobs.discard)
        return future

    def _prepare(self, recipe: Recipe, clean: Future[Machine] | None) -> Machine:
        self.check_usable("env")
        # `clean` was submitted before this job, so waiting for it cannot deadlock.
        origin = recipe.origin
        machine = clean.result() if clean else self.launcher(origin.spec).launch(origin.state)
        with self._lock:
            self._machines.add(machine)
        try:
            self.check_usable("env")
            if recipe.setup:
                _run_setup(machine, recipe)
            if recipe.setup or recipe.read_only or not machine.has_shell:
                machine.start_shell(recipe.read_only)
        except BaseException:
            self._destroy(machine)
            raise
        return machine

    def _retire(self, machine: Machine) -> None:
        self._destroy(machine)
        for launcher in list(self._launchers.values()):
            launcher.anticipate()

    def _destroy(self, machine: Machine) -> None:
        with self._lock:
            if machine not in self._machines:
                return
            self._machines.remove(machine)
        machine.close()

    def close(self) -> None:
        """Returns once every machine is gone. In a forked child, it leaves them alone."""
        if self._pid != os.getpid():
            return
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
        while self._launchers:
            release_launcher(self._launchers.popitem()[0])
        self._finalizer.detach()

    def _close_unattended(self) -> None:
        # The collector may run on a worker, or under one of our locks.
        if threading.main_thread().is_alive():
            _thread.start_new_thread(self.close, ())
        else:
            self.close()


def _run_setup(machine: Machine, recipe: Recipe) -> None:
    reply = machine.channel.request(
        lib.WIRE_SCRIPT,
        recipe.setup.encode(),
        arg=recipe.seed,
        limit=_SETUP_OUTPUT_BYTES,
        timeout=recipe.setup_timeout,
    )
    if reply.flags or reply.status:
        ending = describe_ending(reply, recipe.setup_timeout)
        raise TaskError(f"The set-up {ending} with seed {recipe.seed}:\n{reply.text}".rstrip())
