"""The calls that every sandbox has, as coroutines. `sandbox/base.py` describes them."""

from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager

from agentenv._host.config import StrPath
from agentenv.aio.process import Process
from agentenv.aio.waiting import off_loop
from agentenv.machines.guest.waiting import on_event_loop
from agentenv.sandbox import base, files
from agentenv.sandbox.commands import DEFAULT_OUTPUT_BYTES, Access, Data, ExecResult, User, Words
from agentenv.sandbox.files import DEFAULT_MAX_BYTES, FileInfo
from agentenv.sandbox.process import Control


class BaseSandbox:
    """These calls run side by side. Only `upload` and `download` take a thread."""

    @property
    def _opened(self) -> base.BaseSandbox:
        raise NotImplementedError

    @property
    def _access(self) -> Access:
        return base.access_to(self._opened)._replace(wait=on_event_loop, in_turn=None)

    async def exec(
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
        """Cancelling it kills the process, as a time-out would."""
        access = self._access
        checked = access.command(command, cwd, env, user, timeout)
        return await access.execute(checked, input, max_output_bytes)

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
        """Start it with `await`, or with `async with`, which closes it too."""
        access = self._access
        checked = access.command(command, cwd, env, user, timeout, pty)

        async def start() -> Control:
            return Control(await access.start(checked), checked, access.check_time)

        return Process(start)

    async def write(self, path: StrPath, data: Data, *, user: User = None) -> None:
        await files.write(self._access, path, data, user)

    async def read(
        self, path: StrPath, *, max_bytes: int = DEFAULT_MAX_BYTES, user: User = None
    ) -> bytes:
        return await files.read(self._access, path, max_bytes, user)

    async def stat(
        self, path: StrPath, *, follow_symlinks: bool = True, user: User = None
    ) -> FileInfo:
        return await files.info(self._access, path, follow_symlinks, user)

    async def listdir(self, path: StrPath = ".", *, user: User = None) -> list[FileInfo]:
        return await files.entries(self._access, path, user)

    async def mkdir(self, path: StrPath, *, user: User = None) -> None:
        await files.make_folder(self._access, path, user)

    async def move(self, source: StrPath, target: StrPath, *, user: User = None) -> None:
        await files.move(self._access, source, target, user)

    async def remove(self, path: StrPath, *, recursive: bool = False, user: User = None) -> None:
        await files.remove(self._access, path, recursive, user)

    async def upload(self, source: StrPath, target: StrPath, *, user: User = None) -> None:
        await off_loop(self._opened.upload, source, target, user=user)

    async def download(
        self,
        source: StrPath,
        target: StrPath,
        *,
        max_bytes: int = DEFAULT_MAX_BYTES,
        user: User = None,
    ) -> list[str]:
        return await off_loop(self._opened.download, source, target, max_bytes=max_bytes, user=user)

    @asynccontextmanager
    async def forward(self, port: int) -> AsyncIterator[int]:
        stack = ExitStack()
        try:
            yield await off_loop(stack.enter_context, self._opened.forward(port))
        finally:
            await off_loop(stack.close)


class AsPolicy(BaseSandbox):
    """A sandbox's calls for a model's tools: even `read` and `write` act as the policy's user."""

    def __init__(self, box: BaseSandbox | base.BaseSandbox) -> None:
        self._box = box

    @property
    def _opened(self) -> base.BaseSandbox:
        if isinstance(self._box, base.BaseSandbox):
            return self._box
        return self._box._opened  # noqa: SLF001 (kept off the public classes)


class EpisodeSandbox(BaseSandbox):
    """An episode's machine, with exactly its policy's powers."""

    def __init__(self, box: base.EpisodeSandbox) -> None:
        self._box = box

    @property
    def _opened(self) -> base.EpisodeSandbox:
        return self._box

    @property
    def episode_id(self) -> str:
        return self._box.episode_id

    @property
    def submitted(self) -> bool:
        return self._box.submitted
