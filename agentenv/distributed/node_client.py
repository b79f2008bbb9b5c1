"""The trainer's end of one node's actor."""

import asyncio
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray

from agentenv.distributed.messages import Command, StepReport
from agentenv.distributed.relay import RelayClient
from agentenv.errors import AgentEnvError, MachineError

# One waits there for results, and the next makes it return.
_MAX_EXCHANGES = 2

OnReport = Callable[[StepReport | Exception], object]


class NodeLostError(MachineError):
    """The episodes on that node are truncated with it."""


class NodeClient:
    """Any thread may `ask` and `get`. The rest is for the scheduler's thread.

    Commands go out in numbered exchanges, which the node takes in order. Each brings back the
    results that are in, and waits there for some unless a later one has arrived.
    """

    def __init__(self, actor: Any, node_id: str, cpus: float) -> None:
        self.actor, self.node_id, self.cpus = actor, node_id, cpus
        self.layers: set[str] = set()  # that it had, or is to get. It may have evicted some.
        self.has: set[object] = set()  # blobs, and the indexes of tasks
        self.lost: NodeLostError | None = None
        self.awaits_all: Callable[[], bool] = lambda: False  # If the trainer does, the node may.
        self.relay = RelayClient(functools.partial(self._call, "relay"))  # for sandboxes
        self._commands: list[tuple[int, Command]] = []
        self._awaited: dict[int, tuple[int, OnReport]] = {}  # each with its first valid exchange
        self._next_number = self._exchanges = 0
        self._is_flush_due = False

    def ask(self, method: str, *arguments: Any) -> Any:
        return self.get(getattr(self.actor, method).remote(*arguments))

    def get(self, call: Any) -> Any:
        with self._translated():
            return ray.get(call)

    async def _call(self, method: str, *arguments: Any) -> Any:
        with self._translated():
            return await getattr(self.actor, method).remote(*arguments)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, AgentEnvError):
                raise error.cause from None
            raise
        except ray.exceptions.RayError as error:  # It died, was cut off, or ran out of memory.
            raise self.lose(error) from None

    def lose(self, cause: object) -> NodeLostError:
        reason = " ".join(str(cause).split())[:1000]
        self.lost = self.lost or NodeLostError(f"The node {self.node_id[:12]} was lost. {reason}")
        return NodeLostError(str(self.lost))

    def send(self, env_id: int, command: Command, on_report: OnReport | None = None) -> None:
        """`on_report` gets the command's report, or why there is none."""
        self._commands.append((env_id, command))
        if on_report:
            self._awaited[env_id] = self._next_number, on_report
        if not self._is_flush_due:
            self._is_flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def forget(self, env_id: int) -> None:
        """Its report is no longer wanted."""
        self._awaited.pop(env_id, None)

    def _flush(self, *, at_once: bool = False) -> None:
        self._is_flush_due = False
        if self.lost:
            self._commands.clear()
            self._fail_awaited(self.lost)
        elif (self._commands and (at_once or self._exchanges < _MAX_EXCHANGES)) or (
            self._awaited and not self._exchanges
        ):
            commands, self._commands = self._commands, []
            try:
                call = self.actor.exchange.remote(self._next_number, commands, self.awaits_all())
            except Exception as error:  # A task could not be pickled, perhaps.
                self._fail_awaited(error)
                return
            self._exchanges += 1
            receive = functools.partial(self._receive, self._take_number())
            asyncio.wrap_future(call.future()).add_done_callback(receive)

    def _fail_awaited(self, error: Exception) -> None:
        while self._awaited:
            _, (_, on_report) = self._awaited.popitem()
            on_report(error)

    def _take_number(self) -> int:
        self._next_number += 1
        return self._next_number - 1

    def _receive(self, number: int, done: asyncio.Future[list[StepReport]]) -> None:
        self._exchanges -= 1
        try:
            with self._translated():
                reports = done.result()
        except Exception as error:  # The node is lost, or a family's code has raised there.
            self._fail_awaited(error)
            reports = []
        for report in reports:
            if (awaited := self._awaited.get(report.env_id)) and number >= awaited[0]:
                del self._awaited[report.env_id]
                awaited[1](report)
        self._flush()

    async def in_turn(self, method: str, *arguments: Any) -> Any:
        """Make a call that uses the node's engine, after the commands so far."""
        if self.lost:
            raise NodeLostError(str(self.lost))
        self._flush(at_once=True)
        return await self._call(method, self._take_number(), *arguments)
