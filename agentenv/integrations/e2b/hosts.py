"""Where guests run: on this host, in `pools.py`, or on the nodes of Ray, in `cluster/`."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from starlette.types import Receive, Scope, Send

from agentenv._host.network_rules import Rules
from agentenv.images.image import Image
from agentenv.integrations.e2b.records import Running, Setup
from agentenv.machines.base import MachineSpec
from agentenv.sandbox.snapshot import Snapshot

Origin = Image | Snapshot  # that a guest starts from


class ResolvedTemplate(NamedTuple):
    """What a template's name stands for."""

    template_id: str
    name: str
    setup: Setup
    origin: Callable[[], Origin]  # It blocks.
    may_start_early: bool = True  # not if a client's processes would then run on unasked


class HostedGuest(Protocol):
    """A `Guest`, wherever it runs. Each call raises `MachineError` once it is lost."""

    variables: dict[str, str]

    @property
    def machine(self) -> MachineSpec: ...

    @property
    def has_died(self) -> bool: ...

    async def snapshot(self, *, with_processes: bool) -> tuple[Snapshot, Running]: ...

    async def pause(self, *, with_processes: bool) -> tuple[Snapshot, Running, bool]: ...

    async def resume(self) -> None: ...

    async def enforce(self, rules: Rules) -> None: ...

    async def sample(self) -> dict[str, Any]: ...


_Guest = TypeVar("_Guest", bound=HostedGuest)


class Hosts(Protocol[_Guest]):
    """Every guest comes from here, and goes back to `discard`. With no room, a start raises 429."""

    @property
    def warm_count(self) -> int: ...

    async def take(self, source: ResolvedTemplate, network: Rules) -> _Guest:
        """A guest that is ready, and warm if there is one."""

    async def start(self, origin: Origin, setup: Setup, running: Running, network: Rules) -> _Guest:
        """A guest that is ready. `running` is what its snapshot has."""

    async def wake(self, guest: _Guest) -> None:
        """Resume a frozen one, if its host has room."""

    async def serve(
        self, guest: _Guest, port: int | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Answer an admitted request: to that port, or else to envd or the interpreter."""

    async def warm_up(self, source: ResolvedTemplate) -> None:
        """See that a guest starts from it."""

    def forget(self, setup: Setup) -> None:
        """Keep none warm for it."""

    async def discard(self, guest: _Guest) -> None: ...

    async def close(self) -> None: ...
