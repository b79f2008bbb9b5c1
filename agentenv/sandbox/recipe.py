"""How a new machine is made ready for its user."""

import shlex
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from agentenv._core import lib
from agentenv._core.channel import Reply
from agentenv.backends.base import Machine, Service, State
from agentenv.errors import RecentFailure, TaskError
from agentenv.network.proxy import proxy_variables
from agentenv.network.rules import Rules
from agentenv.sandbox.origin import Origin

_OUTPUT_BYTES = 4096

Stage = Callable[[Machine, int], None]  # It takes the seed.


class Preparation:
    """Work that is done once, on one machine, whose snapshot all the others start from."""

    def __init__(self, stages: tuple[Stage, ...]) -> None:
        self.stages = stages
        self.lock = threading.Lock()
        self.state: State | None = None
        self.failure = RecentFailure()


class Recipe(NamedTuple):
    """Equal recipes give machines that can stand in for each other."""

    origin: Origin
    network: Rules = Rules()
    preparation: Preparation | None = None
    stages: tuple[Stage, ...] = ()
    seed: int = 0
    needs_services: bool = True  # To grade a policy that broke one, it is enough to try.

    @property
    def bare(self) -> "Recipe":
        """For a machine that can still be set up in any way."""
        return Recipe(self.origin, self.network, self.preparation)

    def follow(self, machine: Machine) -> None:
        if self.network.needs_proxy and not machine.proxy:
            _connect(machine, self.network)
        while machine.stopped_services:
            with suppress(*() if self.needs_services else [TaskError]):
                start_service(machine, machine.stopped_services[0])
            machine.stopped_services = machine.stopped_services[1:]
        for stage in self.stages:
            stage(machine, self.seed)
        if not self.stages and not machine.has_shell:
            machine.start_shell()


def exports(variables: Mapping[str, str]) -> str:
    """The start of a script's first line, so that its errors keep their line numbers."""
    return "".join(f"export {name}={shlex.quote(value)}; " for name, value in variables.items())


def _connect(machine: Machine, network: Rules) -> None:
    machine.open_proxy(network)
    variables = proxy_variables(network, "agent")
    if variables.items() - set(machine.profile.variables):
        machine.set_profile(machine.profile.with_variables(variables))
        if machine.has_shell:
            machine.channel.require(lib.WIRE_QUERY, exports(variables).encode())


def describe_ending(reply: Reply, timeout: float) -> str:
    """How a script ended."""
    if reply.flags & lib.WIRE_FAILED:
        return "could not be started"
    if reply.flags & lib.WIRE_TIMED_OUT:
        return f"timed out after {timeout:g} s"
    if reply.flags & lib.WIRE_SIGNALLED:
        return f"died of signal {reply.status}"
    return f"exited with status {reply.status}"


def run_script(machine: Machine, what: str, script: str, timeout: float, seed: int = 0) -> None:
    reply = machine.channel.request(
        lib.WIRE_SCRIPT, script.encode(), arg=seed, limit=_OUTPUT_BYTES, timeout=timeout
    )
    if reply.flags or reply.status:
        raise TaskError(f"{what} {describe_ending(reply, timeout)}:\n{reply.text}".rstrip())


def log_of(service_name: str) -> str:
    return f"/var/log/{service_name}.log"


def start_service(machine: Machine, service: Service) -> None:
    channel = machine.channel
    reply = channel.request(lib.WIRE_SERVICE, service.script.encode(), timeout=service.timeout)
    if reply.flags or reply.status:
        tail = f"tail -c {_OUTPUT_BYTES // 2} {shlex.quote(log_of(service.name))}"
        log = channel.request(lib.WIRE_SCRIPT, tail.encode(), limit=_OUTPUT_BYTES).text
        ending = describe_ending(reply, service.timeout)
        message = f"The service {service.name!r} {ending}, and was never healthy"
        raise TaskError(f"{message}:\n{reply.text}{log}".rstrip())
    machine.services += (service,)
