"""Starts a user's commands as the policy would, and collects their output."""

import dataclasses
import errno
import math
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from agentenv._core import MIN_OUTPUT
from agentenv._host import config
from agentenv._host.config import StrPath
from agentenv.errors import ArgumentError, ArgumentTypeError, GuestFileError, UsageError
from agentenv.machines.base import Machine
from agentenv.machines.guest.handles import Command, Exit, Handle, Sink
from agentenv.machines.guest.profile import Profile
from agentenv.machines.guest.sidecars import Sidecar
from agentenv.machines.guest.streams import Streams
from agentenv.machines.guest.waiting import Wait

Data: TypeAlias = bytes | bytearray | memoryview | str
Words: TypeAlias = str | Sequence[StrPath]
User: TypeAlias = str | int | None

DEFAULT_OUTPUT_BYTES = 64 << 20

_TERMINAL_TYPE = "xterm-256color"


@dataclasses.dataclass(frozen=True, slots=True)
class ExecResult:
    """What a process did."""

    stdout: bytes
    stderr: bytes
    exit_code: int
    """-N after a death by signal N, and 124 after a time-out."""
    timed_out: bool
    cut_bytes: int
    """How much was cut from the middles of `stdout` and `stderr`."""


def bytes_of(name: str, data: Data) -> memoryview:
    if not isinstance(data, bytes | bytearray | memoryview | str):
        raise ArgumentTypeError(f"{name} must be bytes or a str, not {type(data).__name__}")
    view = memoryview(data.encode() if isinstance(data, str) else data)
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def terminal_size(rows: Any, columns: Any) -> tuple[int, int]:
    check = config.count(1, 65535)
    return check("rows", rows), check("columns", columns)


def _words(command: Any) -> str | list[str]:
    if isinstance(command, str):
        return command
    if isinstance(command, bytes) or not isinstance(command, Sequence):
        raise ArgumentTypeError(f"command must be a str or a list, not {command!r:.80}")
    if not command:
        raise ArgumentError("The command has no words")
    words = (os.fspath(word) if isinstance(word, os.PathLike) else word for word in command)
    return [config.text("each word of the command", word) for word in words]


def _variables(env: Any) -> dict[str, str]:
    for name in (table := config.table("env", {} if env is None else env)):
        if not name or "=" in name:
            raise ArgumentError(f"{name!r:.80} cannot be a variable's name")
    return {name: config.text(f"env[{name!r}]", value) for name, value in table.items()}


def _is_root(user: str) -> bool:
    return user.partition(":")[0] in ("", "root", "0")


class OutOfTimeError(UsageError):
    """An episode has passed its `episode_timeout`, and is yet to be graded."""


class Guest(NamedTuple):
    """All that a sandbox's calls need of a machine, which may be on another host."""

    streams: Streams
    profile: Profile
    handle_type: type[Handle] = Handle

    @classmethod
    def of(cls, machine: Machine) -> Self:
        return cls(machine.streams, machine.client.state.profile)

    def new_handle(self, wait: Wait) -> Handle:
        return self.handle_type(self.streams, wait)


class Access(NamedTuple):
    """The way into a sandbox's policy container. `machine` raises if there is none now."""

    machine: Callable[[], Machine]
    wait: Wait
    is_episodes: bool = False  # Then only a policy that is root can choose its user.
    seconds_left: Callable[[], float] = lambda: math.inf  # of the episode
    on_wait: Callable[[int], object] = lambda ms: None  # A command waited so long for a CPU.
    # Runs a job that needs the machine's one channel. An episode's is its engine's.
    in_turn: Callable[[Callable[[Machine], Any]], Awaitable[Any]] | None = None
    sidecar: Sidecar | None = None  # It leads into this container instead.
    remote: Callable[[], Guest] | None = None  # in place of `machine`, for one on another host

    def guest(self) -> Guest:
        return self.remote() if self.remote else Guest.of(self.machine())

    def check_time(self) -> float:
        """Returns the seconds left."""
        if (left := self.seconds_left()) <= 0:
            raise OutOfTimeError("The episode's time is up. Its next step has it graded.")
        return left

    @property
    def _profile(self) -> Profile:
        if self.sidecar:
            return Profile(self.sidecar.directory, self.sidecar.user)
        return self.guest().profile

    def resolve(self, path: StrPath) -> str:
        return self._profile.resolve(path)

    def command(
        self,
        command: Words,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: User = None,
        timeout: float | None = None,
        pty: tuple[int, int] | None = None,
    ) -> Command:
        """Check the arguments of `spawn`."""
        variables = _variables(env)
        if pty is not None:
            if not isinstance(pty, Sequence) or len(pty) != 2:
                raise ArgumentTypeError(f"pty must be a pair of rows and columns, not {pty!r:.80}")
            pty, variables = terminal_size(*pty), {"TERM": _TERMINAL_TYPE, **variables}
        plain = (self.sidecar.command if self.sidecar else Command)(_words(command))
        return plain._replace(
            directory=plain.directory if cwd is None else self.resolve(cwd),
            user=self._user(user),
            variables={**plain.variables, **variables},
            timeout=None if timeout is None else config.seconds("timeout", timeout),
            terminal=pty,
        )

    def _user(self, wanted: User) -> str:
        policys = self._profile.user
        user = policys
        if wanted is not None:
            user = str(wanted) if type(wanted) is int else config.text("user", wanted)
        if self.is_episodes and user != policys and not _is_root(policys):
            raise GuestFileError(
                errno.EPERM,
                f"This episode's policy is the user {policys!r}, and cannot be {user!r}",
            )
        return "" if user in ("root", "0") else user

    async def start(self, command: Command) -> Handle:
        self.check_time()
        await (handle := self.guest().new_handle(self.wait)).spawn(command)
        return handle

    async def run(
        self, command: Command, inputs: Iterable[memoryview] | None, stdout: Sink, stderr: Sink
    ) -> Exit:
        """Run it to its end. If this raises, the process is killed."""
        if (left := self.check_time()) < (command.timeout or config.MAX_SECONDS):
            command = command._replace(timeout=left)
        command = command._replace(has_input=inputs is not None, ends_at_exit=True)
        handle = self.guest().new_handle(self.wait)
        try:
            return await handle.run(command, inputs, stdout, stderr)
        finally:
            if handle.waited_ms:
                self.on_wait(handle.waited_ms)

    async def execute(
        self, command: Command, data: Data | None = None, limit: int = DEFAULT_OUTPUT_BYTES
    ) -> ExecResult:
        limit = config.whole_number("max_output_bytes", limit, MIN_OUTPUT, 1 << 62)
        inputs = None if data is None else [bytes_of("input", data)]
        outputs = Capture(limit), Capture(limit)
        code, timed_out = await self.run(command, inputs, outputs[0].add, outputs[1].add)
        (stdout, cut), (stderr, more_cut) = (output.take() for output in outputs)
        return ExecResult(stdout, stderr, code, timed_out, cut + more_cut)


class Capture:
    """Keeps the head and the tail of a stream of any length, as the guest agent does for `run`."""

    _NOTICE_ROOM = 48

    def __init__(self, limit: int) -> None:
        self._limit, self._total = limit, 0
        self._head, self._tail = bytearray(), bytearray()

    def add(self, data: memoryview) -> None:
        room = self._limit // 2 - len(self._head)
        self._total += len(data)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -(self._limit - self._limit // 2)]

    def take(self) -> tuple[bytes, int]:
        """The output, and how many bytes of it were cut."""
        if self._total <= self._limit:
            return b"".join([self._head, self._tail]), 0
        head = self._head[: -self._NOTICE_ROOM]
        cut = self._total - len(head) - len(self._tail)
        return b"".join([head, b"\n[... %d bytes cut ...]\n" % cut, self._tail]), cut
