"""Calls the sets' own packages, and users' log parsers, in a process of their own.

The policy writes the logs, and can make a parser's patterns take hours. In the trainer's process
that would hold the GIL.
"""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from agentenv.errors import HostError, TaskError, host_errors

_MAX_WORKERS = 4
_PROGRAM = Path(__file__).with_name("worker.py")


class _Workers:
    """They start as they are needed, and end with their stdin."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._turns = threading.Semaphore(_MAX_WORKERS)

    def call(self, request: bytes) -> Any:
        with self._turns:
            worker = self._take()
            try:
                assert worker.stdin
                assert worker.stdout
                worker.stdin.write(request)
                worker.stdin.flush()
                reply = pickle.load(worker.stdout)
            except BaseException as error:
                _end(worker)
                if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                    raise HostError("The process that reads test logs has died") from error
                raise
            self._idle.append(worker)
        return reply

    def _take(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                _end(worker)
            return worker
        with host_errors("start the process that reads test logs"):
            return subprocess.Popen(
                [sys.executable, "-P", "-X", "utf8", _PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the trainer.
            )

    def close(self) -> None:
        while self._idle:
            _end(self._idle.pop())


def _end(worker: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), worker:
        worker.kill()


@functools.cache
def _workers(pid: int) -> _Workers:
    return _Workers()


@atexit.register
def close() -> None:
    _workers(os.getpid()).close()


def call(function: str, *arguments: object) -> Any:
    """One of `worker.py`'s. What that raises becomes a `TaskError`."""
    result, error = _workers(os.getpid()).call(pickle.dumps((sys.path, function, arguments)))
    if error:
        raise TaskError(f"{error:.1000}")
    return result


@functools.cache
def require(package: str) -> None:
    try:
        call("check_package", package)
    except TaskError as error:
        raise TaskError(
            f"{error}. Install the extra: pip install 'agentenv-microvm[swe]'"
        ) from None


def pickled(parser: object, module: object) -> bytes:
    """With its `module`'s code, which another process may be unable to import by name."""
    if not isinstance(module, ModuleType) or sys.modules.get(module.__name__) is not module:
        return bytes(cloudpickle.dumps(parser))
    cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(parser))
    finally:
        cloudpickle.unregister_pickle_by_value(module)
