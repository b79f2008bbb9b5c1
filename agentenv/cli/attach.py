"""Attaches the user's terminal to a shell in a guest."""

import asyncio
import os
import signal
import sys
import termios
import tty
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from agentenv import aio
from agentenv.aio.base import BaseSandbox
from agentenv.aio.waiting import off_loop
from agentenv.engine.engine import Engine
from agentenv.errors import MachineError
from agentenv.integrations.docker_exec import shell_status
from agentenv.machines.base import Machine
from agentenv.machines.guest.waiting import on_event_loop
from agentenv.sandbox.commands import Access

_Result = TypeVar("_Result")

_SHELL = 'exec "${BASH:-/bin/sh}" -i'
_LAST_OUTPUT_SECONDS = 0.5  # A background job can keep the terminal open.

# It exits with its terminal's number, and so leaves the terminal for another session to take. The
# job keeps it open meanwhile, and uses no program, since the policy may have deleted any.
_VACATE_TERMINAL = """
trap '' HUP; read -r never </dev/ptmx &
for each in /dev/pts/[0-9]*; do [ "$each" -ef /dev/stdin ] && exit $((${each##*/} + 128)); done
"""


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(sys.stdout.fileno())
    return rows or 24, columns or 80


@contextmanager
def _raw(terminal: int) -> Iterator[None]:
    """Ctrl-C and every other key then go to the guest."""
    settings = termios.tcgetattr(terminal)
    tty.setraw(terminal, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # It has hung up.
            termios.tcsetattr(terminal, termios.TCSADRAIN, settings)


async def _send_keys(shell: aio.Process) -> None:
    """Until the user's terminal hangs up."""
    loop, is_ready, keyboard = asyncio.get_running_loop(), asyncio.Event(), sys.stdin.fileno()
    with suppress(OSError):
        while True:
            loop.add_reader(keyboard, is_ready.set)
            try:
                await is_ready.wait()
            finally:
                loop.remove_reader(keyboard)
            is_ready.clear()
            if not (keys := os.read(keyboard, 65536)):
                return
            await shell.stdin.write(keys)


async def _show_output(shell: aio.Process, is_over: Callable[[], bool]) -> None:
    while output := await shell.stdout.read(65536):
        sys.stdout.buffer.write(output)
        sys.stdout.flush()
        if is_over():
            return


async def _follow_size(shell: aio.Process) -> None:
    has_changed = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, has_changed.set)
    while True:
        await shell.resize(*_size())
        await has_changed.wait()
        has_changed.clear()


async def _relay(
    shell: aio.Process, ended: Callable[[], Awaitable[object]], is_over: Callable[[], bool]
) -> None:
    with _raw(sys.stdin.fileno()):
        jobs = _show_output(shell, is_over), _send_keys(shell), _follow_size(shell), ended()
        tasks = output, *_ = [asyncio.ensure_future(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
            await asyncio.wait([output], timeout=_LAST_OUTPUT_SECONDS)
            if not is_over():
                await asyncio.wait(tasks[-1:], timeout=_LAST_OUTPUT_SECONDS)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def attach(box: BaseSandbox, is_over: Callable[[], bool] = lambda: False) -> int:
    """Returns the shell's status. It also ends once `is_over`, and leaves the shell running."""
    shell = await box.spawn(_SHELL, pty=_size())
    await _relay(shell, shell.wait, is_over)
    return shell_status(await shell.poll() or 0)


class _GradingMachine(BaseSandbox):
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    @property
    def _access(self) -> Access:
        return Access(lambda: self._machine, on_event_loop)


async def attach_to_verifier(engine: Engine) -> None:
    """To a shell that runs in place of the verifier of a single env's episode.

    Only the policy's container can open a terminal, but the verifier has the same /dev/pts.
    """
    loop, has_ended = asyncio.get_running_loop(), asyncio.Event()

    def on_our_loop(job: Coroutine[Any, Any, _Result]) -> Awaitable[_Result]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(job, loop))

    async def open_terminal(machine: Machine) -> tuple[aio.Process, str]:
        holder = await _GradingMachine(machine).spawn(_VACATE_TERMINAL, pty=_size())
        if (number := await holder.wait() - 128) < 0:
            raise MachineError("Could not open a terminal on the grading machine")
        return holder, f"/dev/pts/{number}"

    async def relay(holder: aio.Process) -> None:
        async with holder:  # Closing it hangs up, which ends the shell.
            await _relay(holder, has_ended.wait, lambda: False)

    @asynccontextmanager
    async def terminal(machine: Machine) -> AsyncIterator[str]:
        """Grading runs this, on the scheduler's loop."""
        holder, path = await on_our_loop(open_terminal(machine))
        relaying = on_our_loop(relay(holder))
        try:
            yield path
        finally:
            loop.call_soon_threadsafe(has_ended.set)
            await relaying

    await off_loop(
        engine.run_job, 0, partial(engine.grader.open_shell, engine.episode(0), terminal)
    )
