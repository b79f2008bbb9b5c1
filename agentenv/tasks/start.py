"""Turns a task into the recipe for the machines that its episodes start on."""

import dataclasses
import os
import posixpath
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agentenv._core import lib
from agentenv.backends.base import Machine, Service
from agentenv.backends.profile import Profile
from agentenv.errors import GuestFileError, TaskError
from agentenv.network.proxy import proxy_variables
from agentenv.network.rules import Rules
from agentenv.sandbox.files import read_file
from agentenv.sandbox.origin import Origin
from agentenv.sandbox.recipe import Preparation, Recipe, Stage, run_script, start_service
from agentenv.tasks import scripts
from agentenv.tasks.fields import MAX_TEXT_BYTES
from agentenv.tasks.placing import directories, entries_of, place
from agentenv.tasks.task import Files, Task

TESTS, LOGS = "/tests", "/logs/verifier"

# Every program and library that a verifier runs, and /etc, where ld.so.preload would go.
SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64")

_ACCOUNTS_TIMEOUT = 60
_BRIEFING = "/dev/shm/instruction"


class Interface(NamedTuple):
    """What an env family needs of each machine."""

    driver: str = ""
    first_action: str = ""
    output_limit: int = 0
    variation: Callable[[int], tuple[Files, str]] | None = None  # more files, another first action

    @property
    def looks_first(self) -> bool:
        return bool(self.first_action or self.variation)


@dataclasses.dataclass(frozen=True)
class _Furnish:
    """The part of a start that no seed changes."""

    profile: Profile
    accounts: Sequence[str]
    owner: str | None
    files: Files
    prepare: str
    prepare_timeout: float
    services: tuple[Service, ...]

    def __call__(self, machine: Machine, seed: int) -> None:
        machine.set_profile(self.profile)
        folder = self.profile.directory
        if self.accounts:
            script = scripts.add_accounts(self.accounts)
            run_script(machine, "Adding the accounts", script, _ACCOUNTS_TIMEOUT)
        place(machine, entries_of(self.files, folder))
        if self.owner:
            paths = (posixpath.relpath(posixpath.join(folder, path), folder) for path in self.files)
            script = scripts.give_to(
                self.owner, folder, sorted({p.split("/")[0] for p in paths} - {".."})
            )
            run_script(machine, "Handing over the files", script, _ACCOUNTS_TIMEOUT)
        if self.prepare:
            run_script(machine, "The preparation", self.prepare, self.prepare_timeout)
        for service in self.services:
            start_service(machine, service)


@dataclasses.dataclass(frozen=True)
class _SetUp:
    script: str
    timeout: float

    def __call__(self, machine: Machine, seed: int) -> None:
        script = self.script
        if briefs := "INSTRUCTION_FILE" in script:
            script = f"export INSTRUCTION_FILE={_BRIEFING}; : >{_BRIEFING}; {script}"
        run_script(machine, f"The set-up, with seed {seed},", script, self.timeout, seed)
        if briefs:
            try:
                machine.briefing = read_file(machine, _BRIEFING, MAX_TEXT_BYTES).decode(
                    errors="replace"
                )
            except GuestFileError as error:
                raise TaskError(f"Could not read $INSTRUCTION_FILE: {error}") from error


@dataclasses.dataclass(frozen=True)
class _RaiseWall:
    profile: Profile
    read_only: tuple[str, ...]
    driver: str = ""
    timeout: float = 0

    def __call__(self, machine: Machine, seed: int) -> None:
        # An image may lack these, and then the policy must not be the one to make them.
        place(machine, directories(p for p in self.read_only if p in (TESTS, LOGS, *SYSTEM)))
        machine.set_profile(self.profile)  # Only now is its user sure to exist.
        machine.start_shell(self.read_only)
        if self.driver:
            machine.start_driver(self.driver, self.timeout)


@dataclasses.dataclass(frozen=True)
class _Look:
    """Gets the first observation ready, so that a reset need not wait for it."""

    interface: Interface
    timeout: float

    def __call__(self, machine: Machine, seed: int) -> None:
        driver, action, limit, variation = self.interface
        if variation:
            files, action = variation(seed)
            place(machine, entries_of(files, machine.profile.directory))
        op = lib.WIRE_DRIVE if driver else lib.WIRE_RUN
        reply = machine.channel.require(op, action.encode(), limit=limit, timeout=self.timeout)
        if reply.flags & lib.WIRE_SHELL_LOST:
            raise TaskError(f"The env's first action failed:\n{reply.text}".rstrip())
        machine.channel.require(lib.WIRE_CLOCK)  # That time is not the policy's.
        machine.first_output = reply.data


def _forget_preparations() -> None:
    global _preparations, _lock
    _preparations, _lock = weakref.WeakValueDictionary(), threading.Lock()


# Envs of one process share a task's preparation.
_preparations: weakref.WeakValueDictionary[object, Preparation]
_lock: threading.Lock
_forget_preparations()
os.register_at_fork(after_in_child=_forget_preparations)


def _plain_profile(origin: Origin, network: Rules) -> Profile:
    return Profile.of(origin.spec.image.settings).with_variables(proxy_variables(network, "agent"))


def _task_profile(task: Task, origin: Origin, network: Rules) -> Profile:
    profile = _plain_profile(origin, network).with_variables(task.env)
    if not task.workdir:
        return profile
    folder = posixpath.join(origin.spec.image.settings.workdir or "/", task.workdir)
    return profile._replace(directory=posixpath.normpath(folder))


def follows_harbor(task: Task) -> bool:
    """Its verifier then gets a private /logs/verifier."""
    return LOGS in task.read_only


def _hidden(task: Task) -> tuple[str, ...]:
    """The mount point of the tests, which the policy must not move."""
    return (TESTS,) if task.tests else ()


def _furnishing(task: Task, origin: Origin, network: Rules) -> list[Stage]:
    profile = _task_profile(task, origin, network)
    has_content = task.accounts or task.files or task.prepare or task.services
    if not has_content and profile == _plain_profile(origin, network):
        return []
    image = origin.spec.image.settings
    return [
        _Furnish(
            profile,
            task.accounts,
            task.user if task.user in task.accounts else None,
            task.files,
            task.prepare and scripts.network_prelude(network, "build") + task.prepare,
            task.prepare_timeout,
            tuple(scripts.service(name, each, image) for name, each in task.services.items()),
        )
    ]


def recipe_for(
    task: Task, origin: Origin, network: Rules, read_only: Sequence[str], interface: Interface
) -> Recipe:
    """The stages that no seed changes come first, so that they can go in a snapshot."""
    profile = _task_profile(task, origin, network)
    profile = profile._replace(user=task.user or profile.user)
    read_only = tuple(dict.fromkeys([*task.read_only, *read_only, *_hidden(task)]))
    wall = _RaiseWall(profile, read_only, interface.driver, task.prepare_timeout)
    set_up = [
        _SetUp(scripts.network_prelude(network, "build") + task.setup, task.setup_timeout)
    ] * bool(task.setup)
    shared: list[Stage] = _furnishing(task, origin, network)
    own: list[Stage] = [*set_up, wall]

    keeps_processes = origin.spec.backend == "firecracker"
    if interface.driver and keeps_processes:
        shared, own = [*shared, wall], [*set_up]
    elif interface.driver:
        own = [wall, *set_up]
    elif not (shared or set_up or read_only or interface.looks_first) and profile == _plain_profile(
        origin, network
    ):
        own = []  # The shell of a clean machine will do.
    if interface.looks_first:
        own.append(_Look(interface, task.setup_timeout))

    starts_slowly = interface.driver or any("health" in each for each in task.services.values())
    if not (task.prepare or (keeps_processes and starts_slowly)):
        return Recipe(origin, network, stages=(*shared, *own))
    with _lock:
        key = (origin, network, *shared)
        preparation = _preparations.setdefault(key, Preparation(tuple(shared)))
    return Recipe(origin, network, preparation, tuple(own))


def verifier_recipe_for(task: Task, origin: Origin, network: Rules) -> Recipe:
    """For a verifier's own machine. Its wall is there for `untrusted`."""
    read_only = [path for path in task.read_only if path in (LOGS, *SYSTEM)]
    wall = _RaiseWall(_task_profile(task, origin, network), (*read_only, *_hidden(task)))
    return Recipe(origin, network, stages=(wall,))
