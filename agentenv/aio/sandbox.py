"""A sandbox whose methods are coroutines."""

import asyncio
import select
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

from agentenv._core import channel as core
from agentenv._core.channel import Channel
from agentenv._host.config import StrPath
from agentenv.aio.base import BaseSandbox
from agentenv.aio.waiting import POLL_SECONDS, Opening, off_loop, until_ready
from agentenv.errors import MachineError, UsageError
from agentenv.machines.base import Machine
from agentenv.sandbox import sandbox
from agentenv.sandbox.commands import Access
from agentenv.sandbox.snapshot import Snapshot

_Result = TypeVar("_Result")


class Sandbox(BaseSandbox, Opening):
    """It takes the options of `agentenv.Sandbox`. Its own calls take turns, if they overlap."""

    def __init__(self, image: StrPath | None = None, **options: Any) -> None:
        self._options = {"image": image, **options}
        self._box: sandbox.Sandbox | None = None
        self._turn = asyncio.Lock()

    async def _open(self) -> None:
        def start() -> None:
            self._box = sandbox.Sandbox(**self._options)

        await off_loop(start)

    @property
    def _opened(self) -> sandbox.Sandbox:
        if not self._box:
            raise UsageError("The sandbox is not open: await it, or use `async with`")
        return self._box

    @property
    def _access(self) -> Access:
        return super()._access._replace(in_turn=lambda job: on_machine(self, job))

    @property
    def backend(self) -> str:
        return self._opened.backend

    async def _call(self, job: Callable[..., _Result], *arguments: Any, **options: Any) -> _Result:
        async with self._turn:
            return await off_loop(job, *arguments, **options)

    async def run(
        self,
        command: str,
        timeout: float = 60,
        *,
        max_output_bytes: int = 65536,
        trusted: bool = False,
    ) -> sandbox.Result:
        """Cancelling it stops the command, as a time-out would."""
        async with self._turn:
            channel = sandbox.begin_command(
                sandbox.machine_of(self._opened), command, timeout, max_output_bytes, trusted
            )
            try:
                await _until_answered(channel, float(timeout) + core.GRACE_SECONDS)
            except asyncio.CancelledError:
                with suppress(MachineError):
                    await off_loop(channel.settle)
                raise
            return sandbox.result_of(channel.finish(0))

    async def snapshot(self, *, processes: sandbox.Processes = "keep") -> Snapshot:
        return await self._call(self._opened.snapshot, processes=processes)

    async def fork(self, count: int = 1, *, processes: sandbox.Processes = "keep") -> list[Self]:
        boxes = await self._call(self._opened.fork, count, processes=processes)
        return [Sandbox._holding(type(self)(), box) for box in boxes]

    def _holding(self, box: sandbox.Sandbox) -> Self:
        self._box, self._is_open = box, True
        return self

    async def pause(self) -> None:
        await self._call(self._opened.pause)

    async def resume(self) -> None:
        await self._call(self._opened.resume)

    async def reset(self) -> None:
        await self._call(self._opened.reset)

    async def close(self) -> None:
        """A command that is running fails."""
        if self._box:
            if self._turn.locked():
                with suppress(UsageError):
                    sandbox.machine_of(self._box).process.kill()
            await self._call(self._box.close)


def wrapping(box: sandbox.Sandbox) -> Sandbox:
    """Coroutines for a sandbox that is open already."""
    return Sandbox()._holding(box)  # noqa: SLF001 (kept off the public class)


async def on_machine(box: Sandbox, job: Callable[[Machine], _Result]) -> _Result:
    """Run blocking code on a sandbox's machine, in its turn."""
    return await box._call(lambda: job(sandbox.machine_of(box._opened)))  # noqa: SLF001


async def _until_answered(channel: Channel, timeout: float) -> None:
    clock = asyncio.get_running_loop().time
    while event := channel.advance():
        start = clock()
        await until_ready(channel.fd, to_write=event == select.POLLOUT)
        timeout -= min(clock() - start, POLL_SECONDS)
        if timeout <= 0 and channel.advance() and timeout + channel.postponed_seconds <= 0:
            channel.give_up()
