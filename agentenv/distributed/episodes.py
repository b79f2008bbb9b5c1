"""The episode loop, over nodes.

Only this side knows each env's seeds and starts its episodes. So an env can move to another node
between two of them, and a node's loss can neither repeat an episode nor hide one.
"""

import collections
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from gymnasium.vector import AutoresetMode

from agentenv.distributed.cluster import Cluster, ClusterOptions
from agentenv.distributed.link import Link, NodeLostError
from agentenv.distributed.messages import Report
from agentenv.distributed.rows import RemoteRows
from agentenv.errors import MachineError, UsageError
from agentenv.vector.ledger import Ending
from agentenv.vector.meter import Meter
from agentenv.vector.options import EnvOptions
from agentenv.vector.seeds import Seeds
from agentenv.vector.turns import Start, Turns


class RemoteEpisodes(Turns):
    """It stands in for `Episodes`, as far as a vector env uses that."""

    def __init__(
        self,
        size: int,
        options: EnvOptions,
        autoreset: AutoresetMode,
        cluster: ClusterOptions,
        quotas: Sequence[Mapping[str, int]],
    ) -> None:
        super().__init__(autoreset)
        self.options = options
        self.rows = RemoteRows(size, options)
        self._meter = Meter(options.family)
        self._seeds = [Seeds.random() for _ in range(size)]
        self._starts: dict[int, Start] = {}  # as of each row's last reset
        self._homes: dict[int, Link] = {}
        self._ready: list[int] = []
        self._due: list[int] = []  # to be restarted, on a node that is yet to be chosen
        self._starting: set[int] = set()
        self._orphans: dict[int, str] = {}  # in an episode whose node is lost, with the reason
        self._closed = False
        self._cluster = Cluster(size, options, cluster, quotas)
        self.backend = self._cluster.backend

    def node_of(self, row: int) -> str | None:
        return self._homes[row].node_id if row in self._homes else None

    def check_usable(self) -> None:
        if self._closed:
            raise UsageError("The env is closed")

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._cluster.close()

    def reset(self, starts: Mapping[int, Start]) -> None:
        self.check_usable()
        self._quieten()
        for row in starts:
            self._forget(row)
        self._meter.start("reset", starts)
        self._starts.update(starts)
        left, problem = dict(starts), None
        while left:  # again for those whose node is lost meanwhile
            batches: dict[Link, dict[int, Any]] = collections.defaultdict(dict)
            for row, (seed, task) in left.items():
                with self._bearing_loss():
                    link = self._rehome(row, seed, needs_task=not task)
                    chosen = task and self._cluster.courier.deliver_chosen(link, task)
                    batches[link][row] = self._seeds[row], seed, chosen
            self._quieten()
            calls = {link: link.actor.reset.remote(batch) for link, batch in batches.items()}
            for link, call in calls.items():
                with self._bearing_loss():
                    reports, error = link.get(call)
                    problem = problem or error
                    for row in batches[link]:
                        self._seeds[row] = self._seeds[row].after(left.pop(row)[0])
                    self._begin(reports)
                    for row in batches[link].keys() - self.playing:
                        self._meter.graded(row, Ending.bad_start(error), "", starts[row][0])
        if problem:
            raise problem

    def start_alike(self, source: int, seeds: Mapping[int, int | None]) -> None:
        later = {row: self._seeds[row] if s is None else Seeds(s) for row, s in seeds.items()}
        self._quieten()
        for row in seeds:
            self._forget(row)
        if self.options.family.driver and self.backend == "namespace":  # A fork would lose it.
            self._reset_alike(source, list(seeds))
        else:
            try:
                self.fork(source, list(seeds), drop_processes=False)
            except MachineError:
                self._reset_alike(source, list(seeds))
        for row in seeds:
            self._seeds[row] = later[row]

    def _reset_alike(self, source: int, rows: list[int]) -> None:
        self.reset(dict.fromkeys(rows, (self.rows.info(source)["seed"], self._starts[source][1])))

    def fork(self, source: int, targets: Sequence[int], *, drop_processes: bool) -> None:
        """The targets move to the source's node."""
        self.check_usable()
        self._check_fork(source, targets)
        self._quieten()
        with self._bearing_loss():
            if link := self._homes.get(source):
                reports = link.ask("fork", source, list(targets), drop_processes)
                for row in targets:
                    self._forget(row)
                    self._move(row, link)
                self._begin(reports)
                self._dispatch()
                return
        raise MachineError(self._orphans[source])

    def send(self, rows: list[int], actions: list[Any]) -> None:
        self.check_usable()
        rows, actions, restarts = self._sort_out(rows, actions)
        lines = self.rows.encode(rows, actions)
        self.playing.difference_update(rows)
        self.over.difference_update(restarts)
        self.busy.update(rows, restarts)
        self._meter.start("step", rows)
        for row, line in zip(rows, lines, strict=True):
            if row in self._orphans:
                self._absorb(self.rows.fault(row, self._orphans.pop(row)))
            else:
                self._homes[row].orders.step[row] = line
                self._homes[row].in_flight.add(row)
        self._due += restarts
        self._dispatch()

    def wait(self, count: int, timeout: float | None = None) -> list[int]:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            self._dispatch()
            lacking = count - len(self._ready)
            links = [link for link in self._cluster.links.values() if link.in_flight]
            in_flight = sum(len(link.in_flight) for link in links)
            for link in links:
                at_least = max(lacking - (in_flight - len(link.in_flight)), 1)
                if not link.exchange:
                    link.begin_exchange(at_least)
                elif link.awaited > at_least:
                    link.hurry()
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            is_last_look = lacking <= 0 or left == 0
            calls = {link.exchange: link for link in links}
            if is_last_look:
                self._collect_at_once(links)
                break
            for call in ray.wait(list(calls), timeout=left)[0]:
                self._collect(calls[call])
        self._dispatch()
        rows, self._ready = self._ready, []
        self._meter.stop("step", rows)
        self._hand_out(rows, self.rows.endings)
        return rows

    def _collect_at_once(self, links: list[Link]) -> None:
        """Those that wait for several rows may have some by now."""
        for link in links:
            is_holding = link.awaited > 1
            if is_holding:
                link.hurry()
            if is_holding or ray.wait([link.exchange], timeout=0)[0]:
                self._collect(link)

    def _dispatch(self) -> None:
        """Send every order. A node that is waiting for rows is first made to answer."""
        while self._due or any(link.orders for link in self._cluster.links.values()):
            while self._due:
                with self._bearing_loss():
                    self._restart(self._due[-1])
            for link in [link for link in self._cluster.links.values() if link.orders]:
                link.hurry()
                if not link.exchange or self._collect(link):
                    link.begin_exchange(1)

    def _quieten(self) -> None:
        """Leave no call waiting on any node."""
        while True:
            self._dispatch()
            if not (links := [link for link in self._cluster.links.values() if link.exchange]):
                return
            for link in links:
                link.hurry()
            for link in links:
                self._collect(link)

    def _collect(self, link: Link) -> bool:
        """Whether the node is still there."""
        with self._bearing_loss():
            for report in link.end_exchange():
                self._absorb(report)
            return True
        return False

    def _absorb(self, report: Report) -> None:
        row, ending = report.row, report.ending
        self.rows.store(report)
        if row in self._starting:
            self._starting.remove(row)
            self._seeds[row] = self._seeds[row].after(None)
            self._meter.stop("reset", [row])
        if ending:
            self._meter.graded(row, ending, report.info["task"], report.info["seed"])
            self.rows.endings[row] = ending
        if ending and ending.is_last and self._autoreset is AutoresetMode.SAME_STEP:
            self.rows.endings[row] = self.rows.with_final_step(row, ending)
            self._due.append(row)
        else:
            self._ready.append(row)

    def _begin(self, reports: list[Report]) -> None:
        for report in reports:
            self.rows.store(report)
            self.playing.add(report.row)
            self._meter.stop("reset", [report.row])

    def _restart(self, row: int) -> None:
        link = self._rehome(row, None, needs_task=True)
        self._due.remove(row)
        self._meter.start("reset", [row])
        self._starting.add(row)
        link.orders.restart[row] = self._seeds[row]
        link.in_flight.add(row)

    def _rehome(self, row: int, seed: int | None, *, needs_task: bool) -> Link:
        """Choose the node for its next episode, and bring the tasks for that and for its spare."""
        link = self._cluster.place(self._homes.get(row))
        self._move(row, link)
        seeds = self._seeds[row]
        if needs_task:
            self._cluster.courier.deliver_task_for(link, seeds.upcoming if seed is None else seed)
        self._cluster.courier.deliver_task_for(link, seeds.after(seed).upcoming)
        return link

    def _move(self, row: int, link: Link) -> None:
        if (old := self._homes.get(row)) and old is not link:
            old.rows.remove(row)
            old.orders.vacate.append(row)
        self._homes[row] = link
        link.rows.add(row)

    def _forget(self, row: int) -> None:
        """No call may be waiting. What its node has of it is dropped by what follows."""
        if (link := self._homes.get(row)) and row in link.in_flight:
            link.in_flight.remove(row)
            link.orders.vacate.append(row)
        if row in self._ready:
            self._ready.remove(row)
        if row in self._starting:
            self._starting.remove(row)
            self._seeds[row] = self._seeds[row].after(None)
        self._unassign(row)
        self._meter.forget(row)
        self._orphans.pop(row, None)
        self.rows.endings.pop(row, None)

    @contextmanager
    def _bearing_loss(self) -> Iterator[None]:
        try:
            yield
        except NodeLostError as lost:
            self._cluster.drop(lost)
            for row in sorted(lost.link.rows):
                self._orphan(row, lost)
            lost.link.rows.clear()

    def _orphan(self, row: int, lost: NodeLostError) -> None:
        del self._homes[row]
        ending = self.rows.endings.get(row)
        if row in self._starting:  # No one has seen that episode, so it starts elsewhere.
            self._starting.remove(row)
            self._due.append(row)
        elif row in lost.link.in_flight:
            self._absorb(self.rows.fault(row, str(lost)))
        elif row in self.playing or (
            row in self._ready and (not ending or not ending.is_last or ending.final_step)
        ):
            self._orphans[row] = str(lost)
