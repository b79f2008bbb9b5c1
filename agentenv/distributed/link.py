"""The trainer's end of one node's actor."""

from typing import Any

import ray

from agentenv.distributed.messages import Orders, Report
from agentenv.errors import AgentEnvError


class NodeLostError(Exception):
    """It never reaches the user: the episodes on that node are truncated instead."""

    def __init__(self, link: "Link", reason: str) -> None:
        super().__init__(f"The node {link.node_id[:12]} was lost. {reason}")
        self.link = link


class Link:
    def __init__(self, actor: Any, node_id: str, cpus: float) -> None:
        self.actor, self.node_id, self.cpus = actor, node_id, cpus
        self.rows: set[int] = set()
        self.has: set[object] = set()  # parcels, and the indexes of tasks
        self.orders = Orders()  # not yet sent
        self.in_flight: set[int] = set()
        self.exchange: Any = None  # the one call that may be waiting there
        self.awaited = 0  # by it
        self._number = 0

    def ask(self, method: str, *arguments: Any) -> Any:
        return self.get(getattr(self.actor, method).remote(*arguments))

    def get(self, call: Any) -> Any:
        try:
            return ray.get(call)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, AgentEnvError):
                raise error.cause from None
            raise
        except ray.exceptions.RayError as error:  # It died, was cut off, or ran out of memory.
            raise NodeLostError(self, " ".join(str(error).split())[:1000]) from None

    def begin_exchange(self, count: int) -> None:
        self._number += 1
        self.awaited = min(count, len(self.in_flight))
        self.exchange = self.actor.exchange.remote(self._number, self.orders, self.awaited)
        self.orders = Orders()

    def hurry(self) -> None:
        """Have the exchange return with what there is."""
        if self.exchange and self.awaited:
            self.awaited = 0
            self.actor.interrupt.remote(self._number)

    def end_exchange(self) -> list[Report]:
        reports: list[Report] = self.get(self.exchange)
        self.exchange = None
        self.in_flight.difference_update(report.row for report in reports)
        return reports
