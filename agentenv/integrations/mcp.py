"""A sandbox or an episode as the tools of an MCP server. See `agentenv mcp`."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from agentenv import __version__, aio
from agentenv.aio.base import AsPolicy, BaseSandbox
from agentenv.errors import AgentEnvError, ArgumentError, GuestFileError, MachineError, UsageError
from agentenv.integrations.docker_exec import merged_output, shell_status, with_merged_streams
from agentenv.integrations.episodes import PROBE, result_of, shows_damage, submission
from agentenv.sandbox.commands import ExecResult, OutOfTimeError

MAX_TEXT_BYTES = 16 << 20

_Tool = Callable[..., Awaitable[str]]


class Tools:
    """Each public method is a tool, and its docstring is what the model reads."""

    instructions = "These tools work on a disposable Linux machine."

    def __init__(self, box: BaseSandbox, timeout: float) -> None:
        self._sandbox, self._timeout = AsPolicy(box), timeout
        self._editing = asyncio.Lock()

    @property
    def _box(self) -> BaseSandbox:
        return self._sandbox

    async def run(
        self, command: str, timeout: float | None = None, max_output_bytes: int = 65536
    ) -> str:
        """Run a command in a new shell, and get its output. Only files and background jobs last.

        It is killed after `timeout` seconds. Longer output keeps its head and its tail.
        """
        seconds = timeout or self._timeout
        limit = min(max_output_bytes, MAX_TEXT_BYTES)
        done = await self._exec(with_merged_streams(command), seconds, limit)
        output = merged_output(done)
        if done.timed_out:
            return f"{output}\n[killed after {seconds:g} s]"
        return f"{output}\n[exit code {shell_status(done.exit_code)}]" if done.exit_code else output

    async def _exec(self, command: str, seconds: float, limit: int) -> ExecResult:
        return await self._box.exec(command, timeout=seconds, max_output_bytes=limit)

    async def _call(self, tool: _Tool, **arguments: Any) -> str:
        """The server shows the model the text of no other exception."""
        try:
            return await tool(**arguments)
        except AgentEnvError as error:
            raise ToolError(str(error)) from error

    async def read_file(self, path: str) -> str:
        """Read a whole text file, of at most 16 MiB."""
        content = await self._box.read(path, max_bytes=MAX_TEXT_BYTES)
        return content.decode(errors="replace")

    async def write_file(self, path: str, content: str) -> str:
        """Write a text file, making its folders."""
        await self._box.write(path, content)
        return f"Wrote {path}"

    async def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace `old`, which must be in the file exactly once, with `new`."""
        async with self._editing:
            content = await self._box.read(path, max_bytes=MAX_TEXT_BYTES)
            if (count := content.count(old.encode())) != 1:
                raise ArgumentError(f"{path} has that text {count} times, and was left as it is")
            await self._box.write(path, content.replace(old.encode(), new.encode()))
        return f"Edited {path}"


class TaskTools(Tools):
    """Those of an episode, which is graded once. `on_result` gets the result."""

    def __init__(
        self, env: aio.Env, instruction: str, timeout: float, on_result: Callable[[Any], object]
    ) -> None:
        super().__init__(env.sandbox, timeout)
        self.instructions = f"{Tools.instructions} Do this task, then submit.\n\n{instruction}"
        self._env, self._on_result = env, on_result
        self._grading: asyncio.Future[str] | None = None

    @property
    def _box(self) -> BaseSandbox:
        if self._grading:
            raise UsageError("The task has been submitted")
        return self._sandbox

    async def _exec(self, command: str, seconds: float, limit: int) -> ExecResult:
        try:
            done = await super()._exec(command, seconds, limit)
        except GuestFileError:
            await self._check_usable(None)
            raise
        await self._check_usable(done)
        return done

    async def _check_usable(self, done: ExecResult | None) -> None:
        if shows_damage(done):
            with suppress(GuestFileError):
                if not shows_damage(await self._box.exec(PROBE, timeout=self._timeout)):
                    return
            raise MachineError("the machine can run no more commands")

    async def _call(self, tool: _Tool, **arguments: Any) -> str:
        async def graded_when_stuck() -> str:
            try:
                return await tool(**arguments)
            except (MachineError, OutOfTimeError):  # Grading tells a fault from a failure.
                return f"No more can be done on this machine. {await self.submit()}"

        return await super()._call(graded_when_stuck)

    @functools.wraps(Tools.run)
    async def run(self, *arguments: Any, **options: Any) -> str:
        output = await super().run(*arguments, **options)
        return output + await self.submit() if self._env.sandbox.submitted else output

    async def get_task(self) -> str:
        """The task to do."""
        return self.instructions

    async def submit(self, answer: str = "") -> str:
        """End the task, and have it graded. Give an `answer` if the task asks for one."""
        self._grading = self._grading or asyncio.ensure_future(self._grade(answer))
        return await asyncio.shield(self._grading)

    async def _grade(self, answer: str) -> str:
        self._on_result(result := result_of(await self._env.step(submission(answer))))
        if result["error"]:
            return "The task is over, but could not be graded."
        return f"The task is over, with a reward of {result['reward']:g}."


def _served(tools: Tools, tool: _Tool) -> _Tool:
    @functools.wraps(tool)
    async def call(**arguments: Any) -> str:
        return await tools._call(tool, **arguments)  # noqa: SLF001 (a public method is a tool)

    return call


async def serve(tools: Tools) -> None:
    """On stdin and stdout, until the client leaves."""
    server = MCPServer(
        "agentenv", instructions=tools.instructions, version=__version__, log_level="WARNING"
    )
    for name in dir(type(tools)):
        if not name.startswith("_") and callable(tool := getattr(tools, name)):
            server.add_tool(_served(tools, tool), structured_output=False)
    await server.run_stdio_async()
