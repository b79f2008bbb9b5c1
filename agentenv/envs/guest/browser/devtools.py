"""Chromium's DevTools protocol, over a pipe that no page can reach."""

import itertools
import json
import math
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

Table = dict[str, Any]


class RefusedError(Exception):
    """A command could not be done. The policy is told why."""


class OutOfTimeError(Exception):
    """The guest agent has sent SIGINT, or `deadline` has passed."""


class DevTools:
    def __init__(self, command: Sequence[str], on_event: Callable[[str, str, Table], None]) -> None:
        self.deadline = math.inf
        self._on_event = on_event
        self._ids = itertools.count(1)
        self._awaited: dict[int, Table | None] = {}
        self._dead_sessions: set[str] = set()
        self._partial: list[bytes] = []

        self._alarm, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.set_wakeup_fd(writer)
        on_3_and_4 = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "-"]
        process = subprocess.Popen(
            [*on_3_and_4, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._commands: Any = process.stdin
        self.messages: Any = process.stdout

    def forget_alarms(self) -> None:
        self.deadline = math.inf
        with suppress(BlockingIOError):
            os.read(self._alarm, 4096)

    def send(self, session: str, method: str, **params: Any) -> int:
        """Its answer is dropped. An empty session is the browser's own."""
        message = {"id": (id_ := next(self._ids)), "method": method, "params": params}
        self._commands.write(
            json.dumps(message | ({"sessionId": session} if session else {})).encode() + b"\0"
        )
        self._commands.flush()
        return id_

    def call(self, session: str, method: str, **params: Any) -> Table:
        self._awaited[id_ := self.send(session, method, **params)] = None
        try:
            self.wait_until(lambda: bool(self._awaited[id_]) or session in self._dead_sessions)
        finally:
            answer = self._awaited.pop(id_) or {"error": {"message": "The tab is gone"}}
        if "error" in answer:
            raise RefusedError(answer["error"]["message"])
        result: Table = answer["result"]
        return result

    def wait_until(
        self, is_done: Callable[[], bool], give_up_at: Callable[[], float] = lambda: math.inf
    ) -> None:
        """`give_up_at` gives the time at which to stop waiting without a fuss."""
        while not is_done() and (now := time.monotonic()) < give_up_at():
            if now >= self.deadline:
                raise OutOfTimeError
            timeout = max(min(self.deadline, give_up_at(), now + 60) - now, 0)
            readable = select.select([self.messages, self._alarm], [], [], timeout)[0]
            if self._alarm in readable:
                self.forget_alarms()
                raise OutOfTimeError
            if readable:
                self.receive()

    def receive(self) -> None:
        if not (data := os.read(self.messages.fileno(), 1 << 20)):
            raise SystemExit("Chromium has ended.")
        *ends, rest = data.split(b"\0")
        for end in ends:
            message, self._partial = (
                json.loads(b"".join([*self._partial, end]).decode(errors="replace")),
                [],
            )
            self._dispatch(message)
        self._partial.append(rest)

    def _dispatch(self, message: Table) -> None:
        session, method = message.get("sessionId", ""), message.get("method")
        if method == "Inspector.targetCrashed":
            self._dead_sessions.add(session)
        elif method == "Target.detachedFromTarget":
            self._dead_sessions.add(message["params"]["sessionId"])
        if method:
            self._on_event(session, method, message.get("params", {}))
        elif message.get("id") in self._awaited:
            self._awaited[message["id"]] = message
