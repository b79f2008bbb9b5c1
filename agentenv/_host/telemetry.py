"""Where the layers below `monitoring` leave what it reports."""

import logging
import weakref
from typing import NamedTuple, Protocol


class Usage(NamedTuple):
    """What one process's machines take of their host."""

    machines: int = 0
    cpu_seconds: float = 0  # since measuring began, with machines that have ended
    memory_bytes: int = 0
    largest_memory_bytes: int = 0


class Observer(Protocol):
    """A monitor, as envs see it."""

    def timed(self, family: str, what: str, seconds: float) -> None:
        """`what` is "reset" or "step"."""

    def episode_ended(self, family: str, outcome: str, reward: float) -> None: ...


class Lender(Protocol):
    """A pool, as a monitor sees it."""

    def depths(self) -> dict[str, int]: ...


class Cluster(Protocol):
    """A Ray cluster, as a monitor sees it."""

    def usages(self) -> list[Usage]: ...


class Server(Protocol):
    """An E2B server, as a monitor sees it."""

    responses: dict[int, int]  # by HTTP status

    def sandbox_counts(self) -> dict[str, int]: ...


observer: Observer | None = None
pools: weakref.WeakSet[Lender] = weakref.WeakSet()
clusters: weakref.WeakSet[Cluster] = weakref.WeakSet()
servers: weakref.WeakSet[Server] = weakref.WeakSet()

# Callers learn of all these events in other ways, so they are never printed unasked.
logger = logging.getLogger("agentenv.events")
logger.addHandler(logging.NullHandler())


def log(level: int, event: str, **facts: object) -> None:
    if logger.isEnabledFor(level):
        logger.log(level, event, extra={"facts": facts})
