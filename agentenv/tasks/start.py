"""Turns a task into the recipe for the machines that its episodes start on."""

import dataclasses
import os
import posixpath
import threading
import weakref
from collections.abc import Sequence

from agentenv.backends.base import Machine, Service
from agentenv.backends.profile import Profile
from agentenv.network.proxy import proxy_variables
from agentenv.network.rules import Rules
from agentenv.sandbox.origin import Origin
from agentenv.sandbox.recipe import Preparation, Recipe, run_script, start_service
from agentenv.tasks import scripts
from agentenv.tasks.placing import directories, entries_of, place
from agentenv.tasks.task import Files, Task

TESTS, LOGS = "/tests", "/logs/verifier"

# Every program and library that a verifier runs, and /etc, where ld.so.preload would go.
SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64")

_ACCOUNTS_TIMEOUT = 60


@dataclasses.dataclass(frozen=True)
class _Furnishing:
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
            script = scripts.give_to(self.owner, folder, [p for p in self.files if p[0] != "/"])
            run_script(machine, "Handing over the files", script, _ACCOUNTS_TIMEOUT)
        if self.prepare:
            run_script(machine, "The preparation", self.prepare, self.prepare_timeout)
        for service in self.services:
            start_service(machine, service)


@dataclasses.dataclass(frozen=True)
class _Setup:
    profile: Profile
    read_only: tuple[str, ...]
    furnishing: _Furnishing | None = None
    script: str = ""
    timeout: float = 0

    def __call__(self, machine: Machine, seed: int) -> None:
        if self.furnishing:
            self.furnishing(machine, seed)
        if self.script:
            run_script(machine, f"The set-up, with seed {seed},", self.script, self.timeout, seed)
        # An image may lack these, and then the policy must not be the one to make them.
        place(machine, directories(p for p in self.read_only if p in (TESTS, LOGS, *SYSTEM)))
        machine.set_profile(self.profile)  # Only now is its user sure to exist.
        machine.start_shell(self.read_only)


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


def _hidden(task: Task) -> tuple[str, ...]:
    """The mount point of the tests, which the policy must not move."""
    return (TESTS,) if task.tests else ()


def recipe_for(task: Task, origin: Origin, network: Rules, read_only: Sequence[str]) -> Recipe:
    image, plain = origin.spec.image.settings, _plain_profile(origin, network)
    profile = _task_profile(task, origin, network)
    prelude = scripts.network_prelude(network, "build")

    furnishing: _Furnishing | None = None
    if task.accounts or task.files or task.prepare or task.services or profile != plain:
        furnishing = _Furnishing(
            profile,
            task.accounts,
            task.user if task.user in task.accounts else None,
            task.files,
            task.prepare and prelude + task.prepare,
            task.prepare_timeout,
            tuple(scripts.service(name, each, image) for name, each in task.services.items()),
        )
    preparation = None
    if furnishing and _is_worth_a_snapshot(task, origin):
        with _lock:
            key = (origin.spec, origin.state, network, furnishing)
            preparation, furnishing = _preparations.setdefault(key, Preparation(furnishing)), None

    profile = profile._replace(user=task.user or profile.user)
    read_only = tuple(dict.fromkeys([*task.read_only, *read_only, *_hidden(task)]))
    setup = _Setup(
        profile, read_only, furnishing, task.setup and prelude + task.setup, task.setup_timeout
    )
    is_needed = preparation or furnishing or task.setup or read_only or profile != plain
    return Recipe(origin, network, preparation, setup if is_needed else None)


def _is_worth_a_snapshot(task: Task, origin: Origin) -> bool:
    keeps_processes = origin.spec.backend == "firecracker"
    has_slow_service = any("health" in service for service in task.services.values())
    return bool(task.prepare) or (keeps_processes and has_slow_service)


def verifier_recipe_for(task: Task, origin: Origin, network: Rules) -> Recipe:
    """For a verifier's own machine. Its wall is there for `untrusted`."""
    profile = _task_profile(task, origin, network)
    read_only = [path for path in task.read_only if path in (LOGS, *SYSTEM)]
    return Recipe(origin, network, setup=_Setup(profile, (*read_only, *_hidden(task))))
