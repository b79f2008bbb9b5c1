"""Both ends of a save and of a load on Ray.

The data passes through the trainer, so nodes need neither its folders nor its credentials.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence

from agentenv.distributed.node_client import NodeClient
from agentenv.engine.engine import Engine
from agentenv.engine.executor import Captures, Revival
from agentenv.errors import host_errors
from agentenv.images.cache import layer, store
from agentenv.images.cache.folders import Lease, layer_folder, leasing
from agentenv.machines.parts import Chunk
from agentenv.machines.provisioning.launch_spec import Group
from agentenv.sandbox.saving.items import Incoming, Item
from agentenv.sandbox.saving.store import in_batches

Captured = tuple[dict[int | Group, Item], dict[int, Exception]]


class NodeSaves:
    """A node's end. The calls that use its engine come in turn with its exchanges."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._captures: Captures | None = None
        self._layers: dict[str, Iterator[bytes]] = {}  # that are being read
        self._incoming: Incoming | None = None
        self._revived: dict[int, Revival] = {}

    def capture(self, env_ids: Sequence[int], groups: Sequence[Group]) -> Captured:
        self._captures = captures = self._engine.executor.capture(env_ids, groups)
        return captures.items, captures.errors

    def read(self, chunks: Sequence[Chunk]) -> list[bytes]:
        assert self._captures
        with host_errors("read a capture"):
            return self._captures.read(chunks)

    def read_layer(self, digest: str) -> bytes:
        """Its next part. An empty one ends it."""
        with host_errors("read a layer"):
            chunks = filter(None, layer.whole_file(layer_folder(digest)))
            return next(self._layers.setdefault(digest, chunks), b"")

    def receive(self, chunks: Sequence[Chunk], data: Sequence[bytes]) -> None:
        with host_errors("take in a save"):
            self._incoming = self._incoming or Incoming()
            for chunk, compressed in zip(chunks, data, strict=True):
                self._incoming.add(chunk, compressed)

    def revive(
        self, revivals: Mapping[int, Revival], starts: Mapping[Group, Item]
    ) -> dict[int, Exception]:
        """Start the machines, but leave the envs as they are until `adopt`."""
        revived = self._engine.executor.revive(revivals, starts, self._incoming or Incoming())
        errors = {i: each for i, each in revived.items() if isinstance(each, Exception)}
        self._revived = {
            env_id: Revival(checkpoint._replace(content=revived[env_id]), episode_id)
            for env_id, (checkpoint, episode_id) in revivals.items()
        }
        return errors

    def adopt(self, env_ids: Sequence[int]) -> None:
        for env_id in env_ids:
            self._engine.adopt(env_id, *self._revived[env_id])

    def finish(self) -> None:
        """Let go of what a save or a load has left, whether or not it succeeded."""
        self._engine.drop_clones(self._revived)
        if self._captures:
            self._captures.close()
        self._captures = self._incoming = None
        self._layers, self._revived = {}, {}


class RemoteCaptures:
    """See `Captures`. `finish` has the nodes let go of theirs."""

    def __init__(self, finish: Callable[[], object]) -> None:
        self._finish = finish
        self.items: dict[int | Group, Item] = {}
        self.errors: dict[int, Exception] = {}
        self._nodes: dict[Chunk | str, NodeClient] = {}  # one that has each chunk and layer
        self._lease = Lease()

    def add(self, node: NodeClient, captured: Captured) -> None:
        self.items |= captured[0]
        self.errors |= captured[1]
        for item in captured[0].values():
            self._nodes.update(dict.fromkeys([*item.chunks, *item.layers], node))

    def read(self, chunks: Sequence[Chunk]) -> list[bytes]:
        wanted, data = collections.defaultdict(list), dict[Chunk, bytes]()
        for chunk in chunks:
            wanted[self._nodes[chunk]].append(chunk)
        for node, its_chunks in wanted.items():
            data.update(zip(its_chunks, node.ask("read_chunks", its_chunks), strict=True))
        return [data[chunk] for chunk in chunks]

    def hold_layer(self, digest: str) -> None:
        """The trainer has it already, unless the node has merged it from others."""
        with leasing(self._lease):
            parts = iter(lambda: self._nodes[digest].ask("read_layer", digest), b"")
            store.receive_layer(digest, parts)

    def close(self) -> None:
        self._lease.close()
        self._finish()


def send_chunks(node: NodeClient, items: Sequence[Item], incoming: Incoming) -> None:
    """This blocks."""
    chunks = {chunk.digest: chunk for item in items for chunk in item.chunks}
    for batch in in_batches(chunks.values()):
        node.ask("receive_chunks", batch, incoming.read(batch))
