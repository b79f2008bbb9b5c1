"""The calls that set a guest up, which a client makes at once and a pipeline collects."""

import abc
import functools
import logging
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from agentenv._core import lib
from agentenv._core.channel import Reply, Request
from agentenv._host.filetree import Node
from agentenv.errors import (
    ArgumentError,
    HostError,
    ImageError,
    TaskError,
)
from agentenv.machines.guest import records
from agentenv.machines.guest.profile import Profile
from agentenv.machines.guest.sidecars import NAME_SERVER, Layout, nul_ended
from agentenv.machines.guest.state import GuestState, Service

Entries = Iterable[tuple[str, Node]]

logger = logging.getLogger("agentenv.images")

OUTPUT_BYTES = 4096  # of a script
FILES_SECONDS = 300
_ANY_FLAG = (1 << 32) - 1


class ServiceError(TaskError):
    """A service did not start. Whoever has its machine runs `log_script`, and adds the output."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.log_script = f"tail -c {OUTPUT_BYTES // 2} {shlex.quote(log_of(name))}"

    def with_log(self, log: Reply) -> TaskError:
        return TaskError(f"{self}{log.text}".rstrip())


def exports(variables: Mapping[str, str]) -> str:
    """The start of a script's first line, so that its errors keep their line numbers."""
    return "".join(f"export {name}={shlex.quote(value)}; " for name, value in variables.items())


def log_of(service_name: str) -> str:
    return f"/var/log/{service_name}.log"


def describe_exit(reply: Reply, timeout: float) -> str:
    """How a script ended."""
    if reply.failed:
        return "could not be started"
    if reply.timed_out:
        return f"timed out after {timeout:g} s"
    if reply.signalled:
        return f"died of signal {reply.status}"
    return f"exited with status {reply.status}"


def blame_task(reply: Reply) -> None:
    if reply.failed:
        raise TaskError(f"Could not {reply.text}")


def _check_shell(reply: Reply) -> None:
    if reply.flags & lib.WIRE_BAD_PATH:
        raise TaskError(f"The task's {reply.text}")
    if reply.checked().shell_lost:
        logger.warning("The shell's start-up files end or block it, so they were skipped.")


def _check_mount(reply: Reply) -> None:
    if reply.failed:
        raise ArgumentError(f"mounts: could not {reply.text}")


def _check_layout(reply: Reply) -> None:
    if reply.failed:
        raise HostError(f"Services with images need their own networks. Could not {reply.text}")


def _blame_sidecar(service: Service, timeout: float, reply: Reply) -> None:
    outcome = describe_exit(reply, timeout) + ("" if service.is_job else ", and was never healthy")
    raise TaskError(f"The service {service.name!r} {outcome}:\n{reply.text}".rstrip())


def _needing_success(request: Request, on_failure: Callable[[Reply], None] | None) -> Request:
    """With nothing to do `on_failure`, the calls go on however this one ends."""

    def check(reply: Reply) -> None:
        if on_failure and (reply.flags or reply.status):
            on_failure(reply)

    fatal = _ANY_FLAG if on_failure else 0
    return request._replace(fatal_flags=fatal, needs_zero_status=bool(on_failure), on_reply=check)


class GuestApi(abc.ABC):
    """The calls that set a guest up. Each raises `TaskError` where the task is to blame."""

    state: GuestState

    @abc.abstractmethod
    def add(self, request: Request) -> None: ...

    def add_all(self, requests: Iterable[Request], *, may_block: bool) -> None:
        """Making them `may_block`, as reading the host's files does."""
        for request in requests:
            self.add(request)

    def attach_image(self, devices: bytes) -> None:
        """The first call to a VM that has no root yet."""
        self.add(Request(lib.WIRE_ATTACH, devices))

    def mount_images(self, mounts: Sequence[tuple[str, int]]) -> None:
        """Before `start_shell`. Each is a path, and the number of one of the machine's images."""
        for path, image in mounts:
            self.add(Request(lib.WIRE_MOUNT_IMAGE, os.fsencode(path), image, on_reply=_check_mount))
        self.state = self.state._replace(mounts=tuple(path for path, _ in mounts))

    def lay_out(self, layout: Layout) -> None:
        """Make the sidecars' roots and the networks. Nothing starts yet."""
        for request in layout.requests():
            self.add(request._replace(on_reply=_check_layout))
        self.state = self.state._replace(layout=layout)

    def fix_names(self) -> None:
        """Before `record_system`. Verifiers get /etc/hosts and /etc/resolv.conf as they are now."""
        restrictions = self.state.layout.restrictions | 1 << lib.WIRE_FIXED_NAMES_BIT
        self.add(Request(lib.WIRE_RESTRICT, arg=restrictions))
        self.state = self.state._replace(
            layout=self.state.layout._replace(restrictions=restrictions)
        )

    @contextmanager
    def inside(self, container: int) -> Iterator[None]:
        """Meanwhile, what packs or unpacks files is for the container with that number."""
        if container:
            self.add(Request(lib.WIRE_FOCUS, arg=container))
        try:
            yield
        finally:
            if container:
                self.add(Request(lib.WIRE_FOCUS))

    def use_name_server(self) -> None:
        """Once, so that what a task then writes there stays. A policy may have filled the disk."""
        if not self.state.has_name_server:
            entry = "/etc/resolv.conf", Node.file(NAME_SERVER)
            for payload in records.encode([entry], merge=True):
                self.add(Request(lib.WIRE_UNPACK, payload, fatal_flags=0, on_reply=lambda _: None))
            self.state = self.state._replace(has_name_server=True)

    def set_profile(self, profile: Profile) -> None:
        """For what starts from now on."""
        if profile != self.state.profile:
            self.add(Request(lib.WIRE_PROFILE, profile.encode(), on_reply=blame_task))
            self.state = self.state._replace(profile=profile)

    def add_variables(self, variables: Mapping[str, str]) -> None:
        """For a shell that is running too."""
        if variables.items() - set(self.state.profile.variables):
            self.set_profile(self.state.profile.with_variables(variables))
            if self.state.has_shell:
                self.add(Request(lib.WIRE_QUERY, exports(variables).encode()))

    def start_shell(self, read_only: Sequence[str] = (), *, startup_files: bool = True) -> None:
        """Replace the policy's container and all that runs in it, and start a shell there."""
        pinned = (f"={path}" for path in (*self.state.mounts, *self.state.layout.volumes))
        paths = nul_ended([*pinned, *read_only])
        arg = 0 if startup_files else lib.WIRE_START_NO_STARTUP_FILES
        self.add(Request(lib.WIRE_START, paths, arg, on_reply=_check_shell))
        self.state = self.state._replace(has_shell=True, read_only=read_only)

    def start_driver(self, command: str, timeout: float = 0) -> None:
        """After `start_shell`. With no time-out, it starts at the first action."""

        def check(reply: Reply) -> None:
            if reply.checked().flags:
                raise TaskError(f"The env's driver did not get ready:\n{reply.text}".rstrip())

        self.add(
            Request(lib.WIRE_DRIVER, command.encode(), 0, 2048, timeout, _ANY_FLAG, on_reply=check)
        )
        self.state = self.state._replace(driver=command)

    def start_services(self, services: Sequence[Service], *, are_required: bool = True) -> None:
        """In this order, each after what it needs. Afterwards all are ready."""
        for service in services:
            self._await_sidecars(service.needs, are_required)
            if service.script:
                self._start_script(service, are_required)
            else:
                self.add(self.state.layout.find(service.name).start())
            self.state = self.state._replace(services=(*self.state.services, service))
        self._await_sidecars([each.name for each in services], are_required)

    def _start_script(self, service: Service, is_required: bool) -> None:
        def check(reply: Reply) -> None:
            outcome = f"{describe_exit(reply, service.timeout)}, and was never healthy"
            raise ServiceError(
                f"The service {service.name!r} {outcome}:\n{reply.text}", service.name
            )

        request = Request(lib.WIRE_SERVICE, service.script.encode(), timeout=service.timeout)
        self.add(_needing_success(request, check if is_required else None))

    def _await_sidecars(self, names: Sequence[str], are_required: bool) -> None:
        for service in self.state.services:
            if service.name in names and not service.script:
                sidecar = self.state.layout.find(service.name)
                check = functools.partial(_blame_sidecar, service, sidecar.timeout)
                request = sidecar.wait(until_exit=service.is_job)
                self.add(_needing_success(request, check if are_required else None))

    def run_script(self, what: str, script: str, timeout: float, seed: int = 0) -> None:
        """Run a trusted script, outside the policy's container. `what` names it in the error."""

        def blame(reply: Reply) -> None:
            raise TaskError(f"{what} {describe_exit(reply, timeout)}:\n{reply.text}".rstrip())

        request = Request(lib.WIRE_SCRIPT, script.encode(), seed, OUTPUT_BYTES, timeout)
        self.add(_needing_success(request, blame))

    def upload(
        self, entries: Entries, *, for_verifier: bool = False, may_block: bool = True
    ) -> None:
        """Create these files, with their parents. Those `for_verifier` have relative paths, and
        only the next verifier sees them."""

        def requests() -> Iterator[Request]:
            op = lib.WIRE_STAGE if for_verifier else lib.WIRE_UNPACK
            try:
                for payload in records.encode(entries, merge=True):
                    yield Request(op, payload, on_reply=blame_task)
            except (OSError, ImageError) as error:
                raise TaskError(f"Could not read its files: {error}") from error

        self.add_all(requests(), may_block=may_block)

    def make_directories(
        self, paths: Iterable[str], permissions: int = 0o755, *, for_verifier: bool = False
    ) -> None:
        """Those that exist stay as they are."""
        entries = [(path, Node.directory(permissions)) for path in paths]
        self.upload(entries, for_verifier=for_verifier, may_block=False)

    def remove(self, path: str) -> None:
        removal = records.record(lib.WIRE_RECORD_REMOVE, path, Node.directory())
        self.add(Request(lib.WIRE_UNPACK, removal))
