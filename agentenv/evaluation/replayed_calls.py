"""Makes an episode's recorded sandbox calls again, one at a time."""

import functools
import io
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from agentenv.errors import AgentEnvError, ProcessTimeoutError
from agentenv.evaluation import calls
from agentenv.evaluation.trajectories import Row
from agentenv.sandbox.base import BaseSandbox
from agentenv.sandbox.process import Process

RESULT_KEYS = ("exit_code", "timed_out", "output", "stderr", "size")

_LEAST_SECONDS = 0.01  # of a time-out
_CHUNK = 1 << 16


def _patience(call: Row, least: float) -> float:
    """A call that waited for another, which ran beside it, must not hang a replay."""
    return float(10 * call["seconds"] + least)


class _Stream:
    """A thread takes all of a process's output, so that none is kept waiting."""

    def __init__(self, source: io.BufferedReader) -> None:
        self._kept, self._total, self._taken, self._has_ended = bytearray(), 0, 0, False
        self._changed = threading.Condition()
        self.thread = threading.Thread(target=self._drain, args=[source], daemon=True)
        self.thread.start()

    def _drain(self, source: io.BufferedReader) -> None:
        while not self._has_ended:
            data = b""
            with suppress(AgentEnvError, ValueError):
                data = source.read1(_CHUNK)
            with self._changed:
                self._kept += data[: calls.MAX_STREAM_BYTES - len(self._kept)]
                self._total, self._has_ended = self._total + len(data), not data
                self._changed.notify_all()

    def read(self, size: int, timeout: float) -> Row:
        """That many bytes if they come. With none, it waits for the end, and takes all."""
        start = self._taken
        with self._changed:
            self._changed.wait_for(
                lambda: self._has_ended or self._total - start >= size > 0, timeout
            )
            self._taken = end = min(self._total, start + size) if size else self._total
            return {"output": self._kept[start:end].decode(errors="replace"), "size": end - start}


class CallPlayer:
    """Closing it kills the processes that it has spawned."""

    def __init__(self, folder: Path, sandbox: Callable[[], BaseSandbox]) -> None:
        self._folder, self._sandbox = folder, sandbox
        self._processes: dict[int, tuple[Process, dict[str, _Stream]]] = {}

    def let_run(self, seconds: float) -> None:
        """Spawned processes get the time that they had between two calls, unless they end."""
        deadline = time.monotonic() + seconds
        for process, _ in self._processes.values():
            with suppress(AgentEnvError):
                process.wait(max(deadline - time.monotonic(), 0))

    def play(self, number: int, call: Row) -> Row:
        """Returns the columns of its result, or the recorded ones if there is none to compare."""
        try:
            given = {
                name: calls.data_of(self._folder, value) if name in calls.DATA_ARGUMENTS else value
                for name, value in call["arguments"].items()
            }
            if "process" in call:
                result = self._on_process(call, given)
            else:
                result = self._on_sandbox(number, call, given)
        except AgentEnvError as error:
            result = calls.error_columns(error)
        return call if result is None or call.get("interrupted") else result

    def _on_sandbox(self, number: int, call: Row, given: Row) -> Row | None:
        box = self._sandbox()
        match call["call"]:
            case "exec":
                was_cut = call.get("interrupted") or call.get("timed_out")
                most = max(call["seconds"], _LEAST_SECONDS) if was_cut else _patience(call, 60)
                given["timeout"] = min(given.get("timeout") or most, most)
                return calls.result_columns(box.exec(**given))
            case "spawn":
                process = box.spawn(**given)
                streams = {"stdout": _Stream(process.stdout), "stderr": _Stream(process.stderr)}
                self._processes[number] = process, streams
                return {}
            case "upload":
                with tempfile.TemporaryDirectory() as folder:
                    source = calls.unpack_upload(self._folder, call["content"], Path(folder))
                    box.upload(source, given["target"], user=given.get("user"))
                return {}
            case "write" | "read" | "stat" | "listdir" | "mkdir" | "move" | "remove" as name:
                return calls.result_columns(getattr(box, name)(**given))
        return None  # `download` and `forward` reach the host, and change nothing by themselves.

    def _on_process(self, call: Row, given: Row) -> Row | None:
        if call["process"] not in self._processes:
            return {"error": f"The process of call {call['process']} did not start"}
        process, streams = self._processes[call["process"]]
        match call["call"]:
            case "stdout" | "stderr" as name:
                return streams[name].read(call["size"], _patience(call, 10))
            case "wait" if "exit_code" in call:
                return {"exit_code": process.wait(_patience(call, 60))}
            case "wait":  # It gave up.
                with suppress(ProcessTimeoutError):
                    process.wait(call["seconds"])
                return None
        actions: dict[str, Callable[..., object]] = {
            "stdin": functools.partial(_write, process),
            "stdin.close": process.stdin.close,
            "stdout.close": process.stdout.raw.close,
            "stderr.close": process.stderr.raw.close,
            "kill": process.kill,
            "resize": process.resize,
            "close": process.close,
        }
        with suppress(AgentEnvError):  # These were recorded before they were made.
            actions[call["call"]](**given)
        return None

    def close(self) -> None:
        for process, streams in self._processes.values():
            with suppress(AgentEnvError):
                process.close()
            for stream in streams.values():
                stream.thread.join()


def _write(process: Process, data: str | bytes) -> None:
    process.stdin.write(data.encode() if isinstance(data, str) else data)
