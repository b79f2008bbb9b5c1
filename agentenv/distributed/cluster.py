"""Keeps one actor on each node of Ray that has room for one."""

import dataclasses
import logging
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import ray

from agentenv import _telemetry, config
from agentenv._frozen import Frozen
from agentenv.distributed.courier import Courier
from agentenv.distributed.link import Link, NodeLostError
from agentenv.distributed.node import Node
from agentenv.errors import AgentEnvError, ArgumentError, HostError
from agentenv.vector.options import EnvOptions

_LOOK_SECONDS = 1.0
_LATECOMER_SECONDS = 10.0
_CALL_SECONDS = 30.0
_NODE_LABEL = "ray.io/node-id"


class ClusterOptions(NamedTuple):
    address: str | None = None
    resources: Mapping[str, float] = Frozen({"CPU": 0.25})
    min_nodes: int = 1
    node_timeout: float = 600

    def checked(self) -> Self:
        resources = config.table("resources", self.resources)
        if any(config.finite(f"resources[{k!r}]", amount) <= 0 for k, amount in resources.items()):
            raise ArgumentError(f"Each of resources must be above 0: {resources!r:.80}")
        return type(self)(
            self.address and config.text("address", self.address),
            dict(resources),
            config.whole_number("min_nodes", self.min_nodes, 1, 4096),
            config.seconds("node_timeout", self.node_timeout),
        )


def _connect(address: str | None) -> None:
    if ray.is_initialized():
        return
    try:
        if address := address or os.environ.get("RAY_ADDRESS"):
            ray.init(address)
        else:
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            ray.init("local", include_dashboard=False)
    except (ConnectionError, ValueError) as error:
        raise HostError(f"Could not reach Ray at {address}: {error}") from error


class Cluster:
    def __init__(
        self,
        size: int,
        env: EnvOptions,
        options: ClusterOptions,
        quotas: Sequence[Mapping[str, int]],
    ) -> None:
        self.links: dict[str, Link] = {}
        self.backend = ""
        self._options = options
        self._cpus: dict[str, float] = {}  # of each node that is large enough
        self._scouts: dict[Any, tuple[Any, str | None]] = {}  # by its call: an actor, and its node
        self._unfit: dict[str, AgentEnvError] = {}
        self._next_look = 0.0
        self._usages: dict[Link, _telemetry.Usage] = {}
        self.courier = Courier(env)
        try:
            self._machine = self.courier.machine_parcels()
            vm = dataclasses.replace(
                env.vm, backend=env.vm.backend or os.environ.get("AGENTENV_BACKEND")
            )
            bare = dataclasses.replace(env, vm=vm, tasks=())
            self._opening = size, bare, len(env.tasks), self._machine, quotas
            _connect(options.address)
            self._await_a_node()
            deadline = time.monotonic() + _LATECOMER_SECONDS
            while any(node for _, node in self._scouts.values()) and time.monotonic() < deadline:
                self._admit(_LOOK_SECONDS)
        except BaseException:
            self.close()
            raise
        _telemetry.clusters.add(self)

    def place(self, current: Link | None) -> Link:
        """The node for an env's next episode. Envs are spread in proportion to the nodes' CPUs."""
        self._await_a_node()
        best = min(self.links.values(), key=lambda link: (len(link.rows) + 1) / link.cpus)
        if current and len(current.rows) / current.cpus <= (len(best.rows) + 1) / best.cpus:
            return current
        return best

    def drop(self, lost: NodeLostError) -> None:
        if self.links.get(lost.link.node_id) is lost.link:  # It may have a successor by now.
            del self.links[lost.link.node_id]
            _telemetry.log(logging.WARNING, "node_lost", node=lost.link.node_id, error=str(lost))
        ray.kill(lost.link.actor)
        self._next_look = 0

    def _await_a_node(self) -> None:
        deadline = time.monotonic() + self._options.node_timeout
        self._look(0)
        while not self.links:
            is_late = time.monotonic() > deadline
            has_hope = self.backend or any(node for _, node in self._scouts.values())
            if self._unfit and (is_late or not (has_hope or self._options.min_nodes > 1)):
                raise next(iter(self._unfit.values()))
            if is_late:
                raise HostError(
                    f"No node of Ray had {self._options.resources} free "
                    f"within {self._options.node_timeout:g} s"
                )
            self._next_look = 0
            self._look(_LOOK_SECONDS)

    def _look(self, patience: float) -> None:
        if time.monotonic() < self._next_look:
            return
        wanted = self._options.resources.items()
        self._cpus = {
            node["NodeID"]: node["Resources"].get("CPU", 1)
            for node in ray.nodes()
            if node["Alive"] and all(node["Resources"].get(name, 0) >= n for name, n in wanted)
        }
        sought = [node for _, node in self._scouts.values()]
        for node in self._cpus.keys() - {*self.links, *self._unfit, *sought}:
            self._send_scout(node, node)
        # These wait for nodes that do not exist yet, which is what the autoscaler acts on.
        usable = len(self._cpus.keys() - self._unfit.keys())
        for _ in range(self._options.min_nodes - usable - sought.count(None)):
            self._send_scout(None, f"!in({','.join(self._cpus) or 'none'})")
        self._admit(patience)
        self._next_look = time.monotonic() + _LOOK_SECONDS

    def _send_scout(self, node: str | None, selector: str) -> None:
        resources = dict(self._options.resources)
        actor = (
            ray.remote(Node)
            .options(
                num_cpus=resources.pop("CPU", 0),
                num_gpus=resources.pop("GPU", 0),
                memory=resources.pop("memory", None),
                resources=resources,
                label_selector={_NODE_LABEL: selector},
                max_concurrency=4,
            )
            .remote()
        )
        self._scouts[actor.where.remote()] = actor, node

    def _admit(self, patience: float) -> None:
        ray.wait(list(self._scouts), timeout=patience)
        for call in ray.wait(list(self._scouts), num_returns=len(self._scouts) or 1, timeout=0)[0]:
            link = Link(self._scouts.pop(call)[0], "", 1)
            with suppress(NodeLostError):
                self._open(link, link.get(call))
        for call, (actor, node) in list(self._scouts.items()):
            is_enough = len(self.links) >= self._options.min_nodes
            if (node in self.links or node not in self._cpus) if node else is_enough:
                del self._scouts[call]
                ray.kill(actor)

    def _open(self, link: Link, node: str) -> None:
        if node in self.links or node in self._unfit:
            ray.kill(link.actor)
            return
        known = (each for each in ray.nodes() if each["NodeID"] == node)
        link.node_id, link.cpus = node, next(known)["Resources"].get("CPU", 1)
        try:
            for parcel in self._machine.values():
                self.courier.deliver(link, parcel)
            backend = link.ask("open", *self._opening)
        except AgentEnvError as error:
            self._unfit[node] = error
            ray.kill(link.actor)
            if len(self._cpus) > 1:
                warnings.warn(
                    f"The node {node[:12]} is left out: {error}", RuntimeWarning, stacklevel=2
                )
            return
        self.links[node], self.backend = link, self.backend or backend
        _telemetry.log(logging.INFO, "node_joined", node=node, backend=backend)

    def usages(self) -> list[_telemetry.Usage]:
        """A lost node's CPU time stays in the sum, so that it never falls."""
        calls = {link: link.actor.usage.remote() for link in list(self.links.values())}
        self._usages = {
            k: _telemetry.Usage(cpu_seconds=v.cpu_seconds) for k, v in self._usages.items()
        }
        for link, call in calls.items():
            with suppress(ray.exceptions.RayError):
                self._usages[link] = ray.get(call, timeout=_LOOK_SECONDS * 5)
        return list(self._usages.values())

    def close(self) -> None:
        links, self.links = list(self.links.values()), {}
        if ray.is_initialized():
            calls = [link.actor.close.remote() for link in links]
            ray.wait(calls, num_returns=len(calls) or 1, timeout=_CALL_SECONDS)
            for actor in [link.actor for link in links] + [a for a, _ in self._scouts.values()]:
                ray.kill(actor)
        self._scouts.clear()
        self.courier.close()
