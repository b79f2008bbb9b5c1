"""Chooses each episode's node: one that has its images, as far as balance allows."""

import collections
from collections.abc import Sequence

from agentenv._host.lru import LruCache
from agentenv.distributed.node_client import NodeClient
from agentenv.engine.request import EpisodeRequest
from agentenv.images.image import Image
from agentenv.machines.provisioning.launch_spec import Group

# To save sending an image, a node takes this much more than its share of the envs.
_SLACK = 0.25


class Placement:
    """An env counts towards the node that it was last given, be that for an episode to come."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._nodes: dict[int, NodeClient] = {}
        self._images: dict[int, frozenset[Image]] = {}
        self._loads: collections.Counter[NodeClient] = collections.Counter()
        self._alike: collections.Counter[tuple[NodeClient, frozenset[Image]]] = (
            collections.Counter()
        )
        self._groups: LruCache[object, NodeClient] = LruCache(2 * size + (1 << 16))

    def node_of(self, env_id: int) -> NodeClient | None:
        return self._nodes.get(env_id)

    def node_of_group(self, group: Group) -> NodeClient | None:
        """Where its members have started."""
        return self._groups.get((group[:2], False))

    def assign(self, env_id: int, node: NodeClient, images: frozenset[Image]) -> None:
        if old := self._nodes.get(env_id):
            self._loads[old] -= 1
            self._alike[old, self._images[env_id]] -= 1
        self._nodes[env_id], self._images[env_id] = node, images
        self._loads[node] += 1
        self._alike[node, images] += 1
        node.layers.update(*(image.layers for image in images))

    def choose(
        self,
        nodes: Sequence[NodeClient],
        env_id: int,
        request: EpisodeRequest,
        images: frozenset[Image],
        *,
        is_ahead: bool,
    ) -> NodeClient:
        """A choice that `is_ahead` of the episode holds at its start, unless balance forbids that.

        A group stays together, so that its members can share a snapshot.
        """
        group, current = request.group, self._nodes.get(env_id)
        if not group:
            return self._best(nodes, current, 1, images)
        node = self._groups.get(key := (group[:2], is_ahead))
        if not node or node.lost:
            self._groups.put(key, node := self._best(nodes, current, group.size, images))
        return node

    def _best(
        self,
        nodes: Sequence[NodeClient],
        current: NodeClient | None,
        count: int,
        images: frozenset[Image],
    ) -> NodeClient:
        """For `count` envs. A node's share is in proportion to its CPUs."""
        envs_per_cpu = self._size / sum(node.cpus for node in nodes)

        def added(node: NodeClient) -> int:
            return 0 if node is current else count

        def load(node: NodeClient) -> tuple[float, bool]:
            return (self._loads[node] + added(node)) / node.cpus, node is not current

        def lacking(node: NodeClient) -> int:
            return sum(not node.layers.issuperset(image.layers) for image in images)

        def has_room(node: NodeClient) -> bool:
            """Envs with the same images get no slack, or a common image would leave nodes idle."""
            share = envs_per_cpu * node.cpus
            most = share + max(share * _SLACK, count)
            fits = self._loads[node] + added(node) <= most
            return fits and self._alike[node, images] + added(node) <= share

        idlest = min(nodes, key=load)
        if not lacking(idlest):
            return idlest
        return min([idlest, *filter(has_room, nodes)], key=lambda node: (lacking(node), load(node)))
