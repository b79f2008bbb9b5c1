"""The cache that hosts share at `AGENTENV_REMOTE_CACHE`. A store that fails only costs time.

v1/layers/DIGEST     a layer
v1/results/KEY       the layers that a conversion or a build step gave, written after them
v1/claims/KEY.HOST   who is making it
"""

import functools
import hashlib
import json
import logging
import os
import platform
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from agentenv._host.object_store import open_store
from agentenv._host.threads import in_daemon_thread, map_in_threads
from agentenv._host.workers import pause, slices
from agentenv.errors import ImageError
from agentenv.images.cache.claim import Claim
from agentenv.images.cache.layer_objects import put_layer, take_layer
from agentenv.images.formats.erofs import DIGEST_LENGTH
from agentenv.images.image import Image, Settings

_Result = TypeVar("_Result")

VARIABLE = "AGENTENV_REMOTE_CACHE"
ANSWER_SECONDS = 15.0  # for a small request

# Raise the version when an object's format changes, or what a key gives.
_LAYERS, _RESULTS, _CLAIMS = "v1/layers", "v1/results", "v1/claims"
_REST_SECONDS = 300  # after a failure
_LONGEST_WAIT_SECONDS = 3600  # for hosts that are alive
_LAYERS_AT_ONCE = 3
_MAX_RESULT_BYTES = 1 << 20
_DIGEST = re.compile(f"[0-9a-f]{{{DIGEST_LENGTH}}}")

logger = logging.getLogger("agentenv.images")


def take_or_make(
    key: Callable[[], object],
    make: Callable[[], Image],
    *,
    base: Image | None = None,
    refresh: bool = False,
) -> Image:
    """Within `leasing`: what `make` gave on another host, or else gives here, without settings.

    `key` gives all that decides the result, or None if that must stay on this host. It names the
    `base`, whose layers are not stored: whoever asks has them, and they may be private.
    """
    if not (remote := _current()) or (facts := key()) is None:
        return make()
    name = _hash(platform.machine(), facts)
    claim = Claim(remote.objects, _CLAIMS, name)
    try:
        if not refresh and (image := remote.await_turn(name, claim)):
            return image
        remote.publish(name, image := make(), base.layers if base else ())
        return image
    finally:
        claim.release(ANSWER_SECONDS)


def take_layers(digests: Sequence[str]) -> None:
    """Within `leasing`: as many of them as it has."""
    if digests and (remote := _current()) and remote.answers():
        remote.take(digests)


def _hash(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _promptly(request: Callable[[], _Result]) -> _Result:
    """A store's own retries take minutes, and a dead network file system never answers."""
    call = in_daemon_thread(request)
    if not any(call.wait(seconds) for seconds in slices(ANSWER_SECONDS)):
        raise TimeoutError(f"no answer within {ANSWER_SECONDS:g} s")
    return call.result()


class _Remote:
    def __init__(self, location: str) -> None:
        self.objects = open_store(VARIABLE, location)
        self._rests_until = {"read": 0.0, "write": 0.0}

    def _can(self, verb: str) -> bool:
        return time.monotonic() >= max(self._rests_until["read"], self._rests_until[verb])

    @contextmanager
    def _trying_to(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            could, self._rests_until[verb] = self._can(verb), time.monotonic() + _REST_SECONDS
            if could:
                message = "Could not %s the remote cache %s, and will not try for %d minutes: %s"
                logger.warning(message, verb, self.objects.url, _REST_SECONDS // 60, error)

    def answers(self) -> bool:
        """A layer's transfer would take much longer to find out."""
        if self._can("read"):
            with self._trying_to("read"), suppress(FileNotFoundError):
                _promptly(lambda: self.objects.read(f"{_RESULTS}/none", 0, 1))
        return self._can("read")

    def await_turn(self, name: str, claim: Claim) -> Image | None:
        """Another host's result, or None once it is for this host to make."""
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while not (image := self._find(name)) and self._can("write"):
            with self._trying_to("write"):
                if _promptly(claim.try_to_take) or time.monotonic() > deadline:
                    return self._find(name)  # Its last owner may have just finished.
                pause(claim.pause)
        return image

    def _find(self, name: str) -> Image | None:
        layers = self._result(name) if self._can("read") else []
        return Image.of(layers, Settings()) if layers and self.take(layers) else None

    def _result(self, name: str) -> list[str]:
        read = functools.partial(self.objects.read, f"{_RESULTS}/{name}", 0, _MAX_RESULT_BYTES)
        with self._trying_to("read"), suppress(FileNotFoundError):
            data = _promptly(read)
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                layers: list[str] = (record := json.loads(data))["layers"]
                if record["sha256"] == _hash(name, layers) and all(map(_DIGEST.fullmatch, layers)):
                    return layers
            self._discard(f"{_RESULTS}/{name}")
        return []

    def take(self, digests: Sequence[str]) -> bool:
        """Whether the cache now has them all."""

        def take_one(number: int) -> bool:
            with self._trying_to("read"), suppress(FileNotFoundError):
                try:
                    if self._can("read"):
                        take_layer(self.objects, digests[number], _LAYERS)
                        return True
                except ImageError:
                    self._discard(f"{_LAYERS}/{digests[number]}")
            return False

        return all(map_in_threads(take_one, len(digests), _LAYERS_AT_ONCE))

    def _discard(self, name: str) -> None:
        logger.warning("%s in the remote cache %s is damaged.", name, self.objects.url)
        with self._trying_to("write"):
            _promptly(lambda: self.objects.remove([name]))

    def publish(self, name: str, image: Image, besides: Collection[str]) -> None:
        # An image of the first release has a digest that its layers do not give.
        if not self._can("write") or image != Image.of(image.layers, Settings()):
            return
        own = [digest for digest in image.layers if digest not in besides]
        record = {"layers": image.layers, "sha256": _hash(name, list(image.layers))}
        with self._trying_to("write"):
            map_in_threads(
                lambda number: put_layer(self.objects, own[number], _LAYERS),
                len(own),
                _LAYERS_AT_ONCE,
            )
            _promptly(
                lambda: self.objects.write(f"{_RESULTS}/{name}", [json.dumps(record).encode()])
            )


_open = functools.cache(_Remote)


def _current() -> _Remote | None:
    return _open(location) if (location := os.environ.get(VARIABLE)) else None
