"""Attaches the user's terminal to a shell in a guest."""

import asyncio
import os
import signal
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from agentenv import aio
from agentenv.aio.base import BaseSandbox
from agentenv.integrations.docker_exec import shell_status

_SHELL = 'exec "${BASH:-/bin/sh}" -i'
_LAST_OUTPUT_SECONDS = 0.5  # A background job can keep the terminal open.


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


async def attach(box: BaseSandbox, is_over: Callable[[], bool] = lambda: False) -> int:
    """Returns the shell's status. It also ends once `is_over`, and leaves the shell running."""
    shell = await box.spawn(_SHELL, pty=_size())
    with _raw(sys.stdin.fileno()):
        jobs = _show_output(shell, is_over), _send_keys(shell), _follow_size(shell), shell.wait()
        tasks = output, *_ = [asyncio.ensure_future(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
            await asyncio.wait([output], timeout=_LAST_OUTPUT_SECONDS)
            if not is_over():
                await asyncio.wait(tasks[-1:], timeout=_LAST_OUTPUT_SECONDS)
            return shell_status(await shell.poll() or 0)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
