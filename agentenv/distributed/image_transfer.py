"""Brings a node the layers that it lacks, and keeps them there while its envs need them."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator
from contextlib import closing

from agentenv._host.scheduler import JobGroup, in_thread
from agentenv._host.single_flight import SingleFlight
from agentenv._host.storage import fingerprint
from agentenv._host.workers import is_cancelled, stop_if_cancelled
from agentenv.distributed.node_client import NodeClient
from agentenv.images.cache import layer, remote, store
from agentenv.images.cache.folders import Lease, exclusive, layer_folder, leasing
from agentenv.images.image import Image

_PART_BYTES = 16 << 20


class ImageReceiver:
    """The node's end. Ray runs calls in any order, so each hold on an image has a number."""

    def __init__(self) -> None:
        self._leases: dict[int, Lease] = {}
        self._incoming: dict[int, layer.IncomingLayer] = {}

    def hold(self, number: int, image_id: str, image: Image) -> list[str]:
        """Returns the layers that the cache lacks. The first call tries the remote cache."""
        is_first = number not in self._leases
        lease, store.received[image_id] = self._leases.setdefault(number, Lease()), image

        def lacking() -> list[str]:
            return [digest for digest in image.layers if not lease.hold(layer_folder(digest))]

        if is_first:
            with leasing(lease):
                remote.take_layers(lacking())
        return lacking()

    def receive(self, number: int, digest: str, chunks: list[bytes]) -> None:
        """The next part of a layer. An empty one ends it."""
        if number not in self._incoming:
            self._incoming[number] = layer.IncomingLayer(digest)
        self._incoming[number].append(chunks)
        if not chunks:
            with closing(self._incoming.pop(number)) as incoming, leasing(self._leases[number]):
                incoming.store()

    def release(self, number: int) -> None:
        if incoming := self._incoming.pop(number, None):
            incoming.close()
        if lease := self._leases.pop(number, None):
            store.release(lease)

    def close(self) -> None:
        for number in list(self._leases):
            self.release(number)


class ImageSender:
    """The trainer's end, for one node. Only `send` blocks; the rest is for the scheduler."""

    def __init__(self, client: NodeClient) -> None:
        self._client = client
        self._numbers = itertools.count()
        self._needs: dict[Hashable, frozenset[Image]] = {}  # by user
        self._held: dict[Image, int] = {}
        self._sending: SingleFlight[None] = SingleFlight(keeps_failures=False)

    def needs_of(self, user: Hashable) -> frozenset[Image]:
        return self._needs.get(user, frozenset())

    def set_needs(self, user: Hashable, images: frozenset[Image] = frozenset()) -> None:
        """The node may evict what no user needs."""
        unneeded, self._needs[user] = self.needs_of(user) - images, images
        self._release_unneeded(unneeded)

    def _release_unneeded(self, images: Iterable[Image]) -> None:
        for image in images:
            if image in self._held and not any(image in each for each in self._needs.values()):
                self._client.actor.release_image.remote(self._held.pop(image))

    async def provide(self, user: Hashable, images: frozenset[Image], jobs: JobGroup) -> None:
        """Set the user's needs, and return once the node has them."""
        self.set_needs(user, images)
        for image in images:

            async def send(image: Image = image) -> None:
                self._held[image] = await in_thread(self.send, image, may_abandon=True)
                self._release_unneeded([image])

            while image not in self._held and image in self.needs_of(user):
                await self._sending.run(image, send, jobs)

    def send(self, image: Image) -> int:
        """Returns the number of the node's hold on it."""
        number = next(self._numbers)

        def lacking(version: Image) -> list[str]:
            bare = dataclasses.replace(version, make_again=None)
            digests: list[str] = self._client.ask("hold_image", number, image.id, bare)
            return digests

        try:
            if lacking(image):
                with closing(Lease()) as lease:
                    held = store.hold(image, lease)
                    for digest in lacking(held):
                        # Images that share a base send it once.
                        with exclusive(fingerprint(self._client.node_id, digest)):
                            for part in _parts_of(digest) if digest in lacking(held) else ():
                                stop_if_cancelled()
                                self._client.ask("receive_layer", number, digest, part)
        except Exception:
            if not is_cancelled():  # Otherwise the node is being closed, and Ray may be gone.
                self._client.actor.release_image.remote(number)
            raise
        return number


def _parts_of(digest: str) -> Iterator[list[bytes]]:
    part, size = [], 0
    for chunk in layer.whole_file(layer_folder(digest)):
        part.append(chunk)
        if (size := size + len(chunk)) >= _PART_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part
    yield []
