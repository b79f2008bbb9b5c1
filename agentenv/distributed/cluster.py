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

from agentenv._host import config, telemetry
from agentenv._host.frozen import Frozen
from agentenv.distributed.blob_sender import BlobSender
from agentenv.distributed.node_actor import NodeActor
from agentenv.distributed.node_client import NodeClient, NodeLostError
from agentenv.engine.options import EnvOptions
from agentenv.errors import AgentEnvError, ArgumentError, HostError

_POLL_SECONDS = 1.0
_LATE_NODE_SECONDS = 10.0
_CALL_SECONDS = 30.0
_ACTOR_THREADS = 64  # Exchanges must find one, however many blobs are on their way.
_NODE_LABEL = "ray.io/node-id"


class NoNodeError(HostError):
    """No node is left to run on. Unlike other errors of a start, it stops the trainer."""


class ClusterOptions(NamedTuple):
    """Where Ray is, and what each node must have. docs/scaling.md describes them."""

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
    """The nodes in use. One thread at a time may look for more, while others read them."""

    def __init__(
        self,
        size: int,
        env: EnvOptions,
        options: ClusterOptions,
        quotas: Sequence[Mapping[str, int]],
    ) -> None:
        self.clients: dict[str, NodeClient] = {}
        self.backend = ""
        self._is_closed = False
        self._options = options
        self._cpus: dict[str, float] = {}  # of each node that is large enough
        self._pending: dict[Any, tuple[Any, str | None]] = {}  # by call: an actor, and its node
        self._unfit: dict[str, AgentEnvError] = {}
        self._next_poll = 0.0
        self._usages: dict[NodeClient, telemetry.Usage] = {}
        self.sender = BlobSender(env)
        try:
            machine = self.sender.pack_machine()
            backend = env.vm.backend or os.environ.get("AGENTENV_BACKEND")
            vm = dataclasses.replace(env.vm, backend=backend)
            bare = dataclasses.replace(env, vm=vm, tasks=())
            self._opening = size, bare, len(env.tasks), machine, quotas
            _connect(options.address)
            self.await_a_node()
            deadline = time.monotonic() + _LATE_NODE_SECONDS
            while any(node for _, node in self._pending.values()) and time.monotonic() < deadline:
                self._admit(_POLL_SECONDS)
        except BaseException:
            self.close()
            raise
        telemetry.clusters.add(self)

    def live_nodes(self) -> list[NodeClient]:
        return [client for client in list(self.clients.values()) if not client.lost]

    def is_poll_due(self) -> bool:
        return time.monotonic() >= self._next_poll or len(self.live_nodes()) < len(self.clients)

    def await_a_node(self) -> None:
        """Drop lost nodes, admit new ones, and block while there is none."""
        for node, client in list(self.clients.items()):
            if client.lost:
                del self.clients[node]
                self.sender.forget(client)
                telemetry.log(logging.WARNING, "node_lost", node=node, error=str(client.lost))
                ray.kill(client.actor)
                self._next_poll = 0
        deadline = time.monotonic() + self._options.node_timeout
        self._poll(0)
        while not (self.clients or self._is_closed):
            is_late = time.monotonic() > deadline
            may_get_one = self.backend or any(node for _, node in self._pending.values())
            if self._unfit and (is_late or not (may_get_one or self._options.min_nodes > 1)):
                error = next(iter(self._unfit.values()))
                raise NoNodeError(str(error)) if self.backend else error
            if is_late:
                raise NoNodeError(
                    f"No node of Ray had {self._options.resources} free "
                    f"within {self._options.node_timeout:g} s"
                )
            self._next_poll = 0
            self._poll(_POLL_SECONDS)

    def _poll(self, timeout: float) -> None:
        if time.monotonic() < self._next_poll:
            return
        wanted = self._options.resources.items()
        self._cpus = {
            node["NodeID"]: node["Resources"].get("CPU", 1)
            for node in ray.nodes()
            if node["Alive"] and all(node["Resources"].get(name, 0) >= n for name, n in wanted)
        }
        sought = [node for _, node in self._pending.values()]
        for node in self._cpus.keys() - {*self.clients, *self._unfit, *sought}:
            self._request_actor(node, node)
        # These wait for nodes that do not exist yet, which is what the autoscaler acts on.
        usable = len(self._cpus.keys() - self._unfit.keys())
        for _ in range(self._options.min_nodes - usable - sought.count(None)):
            self._request_actor(None, f"!in({','.join(self._cpus) or 'none'})")
        self._admit(timeout)
        self._next_poll = time.monotonic() + _POLL_SECONDS

    def _request_actor(self, node: str | None, selector: str) -> None:
        resources = dict(self._options.resources)
        placed = ray.remote(NodeActor).options(
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory", None),
            resources=resources,
            label_selector={_NODE_LABEL: selector},
            max_concurrency=_ACTOR_THREADS,
        )
        actor = placed.remote()
        self._pending[actor.where.remote()] = actor, node

    def _admit(self, timeout: float) -> None:
        calls = list(self._pending)
        ray.wait(calls, timeout=timeout)
        for call in ray.wait(calls, num_returns=len(calls) or 1, timeout=0)[0]:
            client = NodeClient(self._pending.pop(call)[0], "", 1)
            with suppress(NodeLostError):
                self._open(client, client.get(call))
        for call, (actor, node) in list(self._pending.items()):
            is_enough = len(self.clients) >= self._options.min_nodes
            if (node in self.clients or node not in self._cpus) if node else is_enough:
                del self._pending[call]
                ray.kill(actor)

    def _open(self, client: NodeClient, node: str) -> None:
        if node in self.clients or node in self._unfit or self._is_closed:
            ray.kill(client.actor)
            return
        known = (each for each in ray.nodes() if each["NodeID"] == node)
        client.node_id, client.cpus = node, next(known)["Resources"].get("CPU", 1)
        try:
            self.sender.send_machine(client)
            backend = client.ask("open", *self._opening)
            client.layers.update(client.ask("cached_layers"))
        except NodeLostError:
            raise
        except AgentEnvError as error:
            self._unfit[node] = error
            ray.kill(client.actor)
            if len(self._cpus) > 1:
                message = f"The node {node[:12]} is left out: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return
        self.clients[node], self.backend = client, self.backend or backend
        telemetry.log(logging.INFO, "node_joined", node=node, backend=backend)

    def usages(self) -> list[telemetry.Usage]:
        """A lost node's CPU time stays in the sum, so that it never falls."""
        calls = {client: client.actor.usage.remote() for client in list(self.clients.values())}
        self._usages = {
            k: telemetry.Usage(cpu_seconds=v.cpu_seconds) for k, v in self._usages.items()
        }
        for client, call in calls.items():
            with suppress(ray.exceptions.RayError):
                self._usages[client] = ray.get(call, timeout=_POLL_SECONDS * 5)
        return list(self._usages.values())

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        clients, self.clients = list(self.clients.values()), {}
        if ray.is_initialized():
            calls = [client.actor.close.remote() for client in clients]
            ray.wait(calls, num_returns=len(calls) or 1, timeout=_CALL_SECONDS)
            waiting = [actor for actor, _ in list(self._pending.values())]
            for actor in [client.actor for client in clients] + waiting:
                ray.kill(actor)
        self._pending.clear()
        self.sender.close()
