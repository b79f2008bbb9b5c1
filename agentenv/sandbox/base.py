"""The calls that every sandbox has, be it a machine of its own or an episode's."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from agentenv._host.config import StrPath
from agentenv.errors import UsageError
from agentenv.machines.base import Machine
from agentenv.machines.guest.waiting import in_this_thread, run_blocking
from agentenv.machines.provisioning.future import MachineFuture
from agentenv.sandbox import files, transfers
from agentenv.sandbox.commands import DEFAULT_OUTPUT_BYTES, Access, Data, ExecResult, User, Words
from agentenv.sandbox.files import DEFAULT_MAX_BYTES, FileInfo
from agentenv.sandbox.forwarding import forwarded
from agentenv.sandbox.process import Control, Process

EPISODE_IS_GONE = "This sandbox's episode is gone: ask the env for its sandbox again"


class BaseSandbox:
    """Any thread may make these calls. Each acts inside the policy's container, as the policy's
    user unless it names a `user`. A relative path starts where the shell did."""

    @property
    def _access(self) -> Access:
        raise NotImplementedError

    def exec(
        self,
        command: Words,
        *,
        input: Data | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: User = None,
        timeout: float | None = None,
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
    ) -> ExecResult:
        """Run a new process to its end. A `str` is run by a new shell.

        `env` adds to the usual variables. After `timeout` seconds, the process is killed with all
        that it started. An output past `max_output_bytes` keeps its head and its tail.

        Raises `GuestFileError` if it cannot start, as `subprocess` raises `OSError`.
        """
        access = self._access
        checked = access.command(command, cwd, env, user, timeout)
        return run_blocking(access.execute(checked, input, max_output_bytes))

    def spawn(
        self,
        command: Words,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: User = None,
        timeout: float | None = None,
        pty: tuple[int, int] | None = None,
    ) -> Process:
        """Like `exec`, but it returns once the process has started.

        With `pty`, the process has a terminal of that many rows and columns.
        """
        access = self._access
        checked = access.command(command, cwd, env, user, timeout, pty)
        return Process(Control(run_blocking(access.start(checked)), checked, access.check_time))

    def write(self, path: StrPath, data: Data, *, user: User = None) -> None:
        """Write a file, making its folders."""
        run_blocking(files.write(self._access, path, data, user))

    def read(
        self, path: StrPath, *, max_bytes: int = DEFAULT_MAX_BYTES, user: User = None
    ) -> bytes:
        """Read a regular file of at most `max_bytes`."""
        return run_blocking(files.read(self._access, path, max_bytes, user))

    def stat(self, path: StrPath, *, follow_symlinks: bool = True, user: User = None) -> FileInfo:
        return run_blocking(files.info(self._access, path, follow_symlinks, user))

    def listdir(self, path: StrPath = ".", *, user: User = None) -> list[FileInfo]:
        """A folder's entries, by name. Symlinks among them are not followed."""
        return run_blocking(files.entries(self._access, path, user))

    def mkdir(self, path: StrPath, *, user: User = None) -> None:
        """Make a folder and its parents, unless it is there."""
        run_blocking(files.make_folder(self._access, path, user))

    def move(self, source: StrPath, target: StrPath, *, user: User = None) -> None:
        """`target` is the new name. A file or an empty folder there is replaced."""
        run_blocking(files.move(self._access, source, target, user))

    def remove(self, path: StrPath, *, recursive: bool = False, user: User = None) -> None:
        """Remove a file, a symlink or a folder, which must be empty unless `recursive`."""
        run_blocking(files.remove(self._access, path, recursive, user))

    def upload(self, source: StrPath, target: StrPath, *, user: User = None) -> None:
        """Copy a file or a folder of the host's to the path `target`. Folders are merged."""
        transfers.upload(self._access, source, target, user)

    def download(
        self,
        source: StrPath,
        target: StrPath,
        *,
        max_bytes: int = DEFAULT_MAX_BYTES,
        user: User = None,
    ) -> list[str]:
        """Copy a file or a folder to the host's path `target`. Folders are merged.

        Returns the paths that it left out: named pipes, and symlinks that lead out of `source`.
        """
        return transfers.download(self._access, source, target, max_bytes, user)

    def forward(self, port: int) -> AbstractContextManager[int]:
        """Within `with`, a TCP port of the guest's loopback is at this port of 127.0.0.1."""
        return forwarded(self._access, port)


class EpisodeClock(Protocol):
    """An episode's time limit, as its sandbox sees it."""

    def seconds_left(self) -> float: ...
    def excuse(self, ms: int) -> None: ...


class EpisodeSandbox(BaseSandbox):
    """An episode's machine, with exactly its policy's powers. Its calls spend no step.

    It stays open until its env's next episode starts.
    """

    def __init__(self, future: MachineFuture, clock: EpisodeClock, episode_id: str) -> None:
        self._future, self._clock, self._episode_id = future, clock, episode_id

    @property
    def episode_id(self) -> str:
        """Its requests to the trainer's own servers carry this, as `Agentenv-Episode`."""
        return self._episode_id

    def _machine(self) -> Machine:
        if self._future.is_released or not (machine := self._future.machine):
            raise UsageError(EPISODE_IS_GONE)
        return machine

    @property
    def _access(self) -> Access:
        clock = self._clock
        return Access(self._machine, in_this_thread, True, clock.seconds_left, clock.excuse)

    @property
    def submitted(self) -> bool:
        """Whether `submit` had been run at its last call. If so, the next step is the last."""
        return self._access.guest().streams.has_seen_submission


def access_to(sandbox: BaseSandbox) -> Access:
    return sandbox._access  # noqa: SLF001 (kept off the public classes)
