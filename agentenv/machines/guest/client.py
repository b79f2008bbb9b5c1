"""The guest agent's API. `GuestClient` makes each call at once, and a `Pipeline` collects calls for
the C core to make in one job."""

import abc
import errno
import functools
import itertools
import logging
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from agentenv._core import MAX_REWARD, lib
from agentenv._core.channel import Channel, Reply, Request
from agentenv._host.config import StrPath, whole_number
from agentenv._host.filetree import FileTree, Node
from agentenv.errors import (
    ArgumentError,
    GuestFileError,
    HostError,
    ImageError,
    MachineError,
    TaskError,
)
from agentenv.machines.guest import records
from agentenv.machines.guest.profile import Profile
from agentenv.machines.guest.sidecars import NAME_SERVER, Layout, nul_ended
from agentenv.machines.guest.state import GuestState, Service
from agentenv.machines.guest.streams import Streams

Entries = Iterable[tuple[str, Node]]

logger = logging.getLogger("agentenv.images")

_OUTPUT_BYTES = 4096  # of a script
_EXIT_SECONDS = 30
_FILES_SECONDS = 300
_MAX_NAMES_BYTES = 64 << 20  # of one folder
_ANY_FLAG = (1 << 32) - 1


class ServiceError(TaskError):
    """A service did not start. Whoever has its machine runs `log_script`, and adds the output."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.log_script = f"tail -c {_OUTPUT_BYTES // 2} {shlex.quote(log_of(name))}"

    def with_log(self, log: Reply) -> TaskError:
        return TaskError(f"{self}{log.text}".rstrip())


class WithheldError(Exception):
    """A review has found changes to the verifier's tools, and its pipeline has stopped there."""

    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__()
        self.paths = paths


def paths_in(review: Reply) -> list[str]:
    """Those that it withholds."""
    return [] if review.failed else [*map(os.fsdecode, review.data.split(b"\0")[:-1])]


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


def _blame_task(reply: Reply) -> None:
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


def _check_file(reply: Reply) -> Reply:
    if reply.failed:
        raise GuestFileError(reply.status, reply.text)
    return reply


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
            self.add(Request(lib.WIRE_PROFILE, profile.encode(), on_reply=_blame_task))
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

        request = Request(lib.WIRE_SCRIPT, script.encode(), seed, _OUTPUT_BYTES, timeout)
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
                    yield Request(op, payload, on_reply=_blame_task)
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


class Pipeline(GuestApi):
    """Calls for `Machine.execute`. What they return goes to `outputs`, under the given `key`."""

    def __init__(self, state: GuestState) -> None:
        self.state = state
        self.outputs: dict[str, Reply] = {}
        self.may_block = False
        self._parts: list[Iterable[Request]] = []

    def __iter__(self) -> Iterator[Request]:
        return itertools.chain.from_iterable(self._parts)

    def add(self, request: Request) -> None:
        self._parts.append([request])

    def add_all(self, requests: Iterable[Request], *, may_block: bool) -> None:
        self._parts.append(requests)
        self.may_block |= may_block

    def _keep(self, key: str, request: Request) -> None:
        outputs = self.outputs

        def keep(reply: Reply) -> None:
            request.on_reply(reply)
            outputs[key] = reply

        self.add(request._replace(on_reply=keep))

    def first_action(self, key: str, action: str, limit: int, timeout: float) -> None:
        """For the driver, if there is one. Its time is not the policy's."""

        def check(reply: Reply) -> None:
            if reply.checked().shell_lost:
                raise TaskError(f"The env's first action failed:\n{reply.text}".rstrip())

        op = lib.WIRE_DRIVE if self.state.driver else lib.WIRE_RUN
        fatal = lib.WIRE_FAILED | lib.WIRE_SHELL_LOST
        self._keep(key, Request(op, action.encode(), 0, limit, timeout, fatal, on_reply=check))
        self.clear_clock()

    def read_text(self, key: str, path: str, what: str) -> None:
        """Of at most 1 MiB, or nothing if it is gone. `what` names the file in the error."""

        def check(reply: Reply) -> None:
            if reply.failed and reply.status != errno.ENOENT:
                raise TaskError(f"Could not read {what}: {reply.text}")

        def check_end(reply: Reply) -> None:
            if reply.data and not reply.failed:
                raise TaskError(f"Could not read {what}: it is larger than 1 MiB")

        read = Request(lib.WIRE_READ, os.fsencode(path), fatal_flags=0)
        self._keep(key, read._replace(limit=lib.WIRE_CHUNK, on_reply=check))
        self.add(read._replace(arg=lib.WIRE_CHUNK, on_reply=check_end))

    def inspect(self, key: str, script: str) -> None:
        """Run a trusted script for its output, however it ends."""
        self._keep(key, Request(lib.WIRE_SCRIPT, script.encode(), limit=1 << 16))

    def act(self, action: str, timeout: float) -> None:
        """As the policy would, and however it ends."""
        run = Request(lib.WIRE_RUN, action.encode(), timeout=timeout, fatal_flags=0)
        self.add(run._replace(on_reply=lambda _: None))

    def record_system(self) -> None:
        """Verifiers get the programs and libraries as they are now."""

        def check(reply: Reply) -> None:
            if reply.status != errno.ENOSYS:  # A saved VM runs the guest agent of its release.
                _blame_task(reply)

        self.add(Request(lib.WIRE_RECORD, timeout=_FILES_SECONDS, fatal_flags=0, on_reply=check))

    def review(self, key: str, released: Iterable[str], *, isolates: bool, stops: bool) -> None:
        """Before `verify`. `released` are patterns of the tools that are the policy's to change.

        If it `stops`, it raises `WithheldError` where the policy has changed others.
        """

        def check(reply: Reply) -> None:
            if stops and (reply.status or reply.failed):
                raise WithheldError(paths_in(reply))

        request = Request(
            lib.WIRE_REVIEW, nul_ended([*released]), isolates, 1 << 16, _FILES_SECONDS
        )
        fatal = lib.WIRE_FAILED if stops else 0
        self._keep(
            key, request._replace(fatal_flags=fatal, needs_zero_status=stops, on_reply=check)
        )

    def ask_about_disk(self, key: str) -> None:
        """The reply has a status if the host's disk has been full."""
        self._keep(key, Request(lib.WIRE_DISK))

    def verify(self, key: str, script: bytes, seed: int, timeout: float) -> None:
        """However the verifier ends, that is for its grader to judge."""
        verify = Request(
            lib.WIRE_VERIFY, script, seed, _OUTPUT_BYTES + lib.WIRE_MAX_REWARD, timeout
        )
        self._keep(key, verify._replace(fatal_flags=0, on_reply=lambda _: None))

    def read_answer(self, key: str) -> None:
        """What the policy submitted."""
        self._keep(key, Request(lib.WIRE_ANSWER, limit=lib.WIRE_MAX_ANSWER))

    def clear_answer(self) -> None:
        """Forget what the policy submitted, so that it can submit again."""
        self.add(Request(lib.WIRE_ANSWER, arg=1))

    def end_shell(self) -> None:
        """The next action starts another, with the profile as it is then."""
        self.add(Request(lib.WIRE_RUN, b"builtin exit", timeout=_EXIT_SECONDS))

    def read_clock(self, key: str) -> None:
        """The reply's `arg` is the milliseconds that actions have taken since the last reading."""
        self._keep(key, Request(lib.WIRE_CLOCK))

    def clear_clock(self) -> None:
        """After actions that were not the episode's own, so that no time penalty counts them."""
        self.add(Request(lib.WIRE_CLOCK))


class GuestClient(GuestApi):
    """Blocking calls to one guest, from one thread at a time. Any thread may use its `streams`."""

    def __init__(self, channel: Channel, state: GuestState) -> None:
        self.channel = channel
        self.streams = Streams()
        self.state = state

    def add(self, request: Request) -> None:
        op, payload, arg, limit, timeout, *_ = request
        try:
            request.on_reply(
                self.channel.request(op, payload, arg=arg, limit=limit, timeout=timeout)
            )
        except ServiceError as error:
            raise error.with_log(
                self.run(error.log_script, 30, _OUTPUT_BYTES, trusted=True)
            ) from None

    def begin(self, command: str, timeout: float, limit: int, *, trusted: bool = False) -> None:
        """Send a command. `channel.finish` gives the reply."""
        payload = command.encode(errors="surrogatepass")
        if trusted and len(payload) > lib.WIRE_MAX_ACTION:
            raise ArgumentError("The command is longer than 2 MiB")
        op = lib.WIRE_SCRIPT if trusted else lib.WIRE_RUN
        self.channel.begin(op, payload[: lib.WIRE_MAX_ACTION + 1], limit=limit, timeout=timeout)

    def run(self, command: str, timeout: float, limit: int, *, trusted: bool = False) -> Reply:
        self.begin(command, timeout, limit, trusted=trusted)
        return self.channel.finish(timeout).checked()

    def unpack(self, entries: Entries) -> None:
        """Unlike `upload`, this needs the parents first, and gives directories their modes."""
        for payload in records.encode(entries):
            self.channel.require(lib.WIRE_UNPACK, payload)

    def write_file(self, path: StrPath, content: bytes | memoryview) -> None:
        name = self._absolute(path)
        for offset in range(0, len(content) or 1, lib.WIRE_CHUNK):
            piece = content[offset : offset + lib.WIRE_CHUNK]
            _check_file(self.channel.request(lib.WIRE_WRITE, name + b"\0" + piece, arg=offset))

    def read_file(self, path: StrPath, max_bytes: int, follow_symlinks: bool = True) -> bytes:
        whole_number("max_bytes", max_bytes, 0, 1 << 62)
        op = lib.WIRE_READ if follow_symlinks else lib.WIRE_READ_DIRECT
        return self._read(op, path, max_bytes)

    def _read(self, op: int, path: StrPath, max_bytes: int) -> bytes:
        name, content = self._absolute(path), bytearray()
        while True:
            reply = self.channel.request(op, name, arg=len(content), limit=lib.WIRE_CHUNK)
            content += _check_file(reply).data
            if len(content) > max_bytes:
                raise GuestFileError(errno.EFBIG, f"{path} is larger than max_bytes={max_bytes}")
            if len(reply.data) < lib.WIRE_CHUNK:
                return bytes(content)

    def finish_reward(self, verdict: Reply) -> Reply:
        """A verifier's reply, with all of its reward file. Raises ValueError past the limit."""
        parts, length, reply = [verdict.data], verdict.arg, verdict
        while reply.has_more:
            reply = self.channel.require(lib.WIRE_REWARD, arg=length, limit=lib.WIRE_CHUNK)
            if max(reply.arg, length) >= MAX_REWARD:
                raise ValueError(f"it is {MAX_REWARD >> 20} MiB or more")
            parts.append(reply.data)
            length += lib.WIRE_CHUNK
        data = b"".join(parts)
        return verdict._replace(data=data, arg=verdict.arg + len(data) - len(verdict.data))

    def _absolute(self, path: StrPath) -> bytes:
        return os.fsencode(self.state.profile.resolve(path))

    def names_in(self, folder: str, *, only_changed: bool = False) -> Iterator[tuple[str, bool]]:
        """Each with whether it is a folder. A changed one counts so unless it was replaced."""
        op = lib.WIRE_CHANGED_NAMES if only_changed else lib.WIRE_NAMES
        for name in os.fsdecode(self._read(op, folder, _MAX_NAMES_BYTES)).split("\0")[:-1]:
            if "/" in (bare := name.removesuffix("/")) or bare in ("", ".", ".."):
                raise MachineError(f"the guest listed the name {name!r:.80}")
            yield bare, bare != name

    def pack(self, max_bytes: int, *paths: str, is_split: bool = False) -> Iterator[bytes]:
        """The records of paths, or of all the machine's changes, or of those left by `split`."""
        # Every chunk but the last is nearly full, so this bounds a guest that never ends.
        for number in range(is_split, is_split + 1 + max_bytes // lib.WIRE_CHUNK):
            reply = self.channel.require(
                lib.WIRE_PACK,
                os.fsencode("\0".join(paths)),
                arg=number,
                limit=lib.WIRE_CHUNK,
                timeout=_FILES_SECONDS,
            )
            yield reply.data
            if not reply.has_more:
                return
        raise MachineError(f"the guest has more than {max_bytes >> 20} MiB of files to send")

    def split(self, *, unnoticed: bool) -> int | None:
        """Choose the changes that a layer is to hold. Returns their size, or None if none can."""
        arg = lib.WIRE_SPLIT_UNNOTICED if unnoticed else lib.WIRE_SPLIT_ALL
        reply = self.channel.request(lib.WIRE_SPLIT, arg=arg, timeout=_FILES_SECONDS)
        return None if reply.failed else reply.arg

    def seal(self, sidecars: Iterable[int]) -> int:
        """After `split` and `pack`: a mount of the changes that were not packed, and of all those
        of these sidecars."""
        mask = sum(1 << number for number in sidecars)
        return self.channel.receive_descriptor(lib.WIRE_SEAL, "hand over its files", mask)

    def download(self, tree: FileTree, spool: Path, max_bytes: int, path: str = "") -> FileTree:
        """Add a path to `tree`, or all the machine's changes. The data goes to `spool`."""
        records.apply(tree, self.pack(max_bytes, path), spool)
        return tree

    def open_egress(self, ways_out: Sequence[str]) -> str:
        """Returns why only clients of the proxy can get out, if that is so."""
        return self.channel.require(lib.WIRE_EGRESS, nul_ended(ways_out)).text

    def running_services(self) -> tuple[Service, ...]:
        """Without the sidecars that have ended."""
        layout, services = self.state.layout, self.state.services
        running = self.channel.require(lib.WIRE_RUNNING).arg if layout.sidecars else 0
        return tuple(s for s in services if s.script or running >> layout.find(s.name).number & 1)

    def stop(self, name: str = "") -> None:
        """A sidecar, as Docker would. With no name, the policy's and the services' containers."""
        self.add(self.state.layout.find(name).stop() if name else Request(lib.WIRE_STOP))

    def freeze(self) -> tuple[list[str], bool]:
        """Stop every process. Returns the names of those that are neither ours nor services, and
        whether all are ours."""
        self.streams.suspend()
        try:
            reply = self.channel.require(lib.WIRE_FREEZE)
        except BaseException:
            self.streams.resume()
            raise
        return reply.text.splitlines(), not reply.arg

    def thaw(self) -> None:
        try:
            self.channel.require(lib.WIRE_THAW)
        finally:
            self.streams.resume()
