"""Pulls from a registry that follows the OCI distribution specification."""

import hashlib
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode

from agentenv._host.workers import slices
from agentenv.errors import ImageError
from agentenv.images import oci
from agentenv.images.http import transfers
from agentenv.images.http.connections import (
    CertificateError,
    Client,
    NetworkError,
    Origin,
    Response,
    TransferError,
    UnreachableError,
)
from agentenv.images.reference import Reference
from agentenv.images.registry import challenges
from agentenv.images.registry.endpoints import (
    Endpoint,
    may_use_plain_http,
    mirrors_of,
    own_authority,
)

_MAX_CHALLENGES = 5
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class _Repository:
    """A repository at one endpoint, with the tokens that open it. Threads may share one."""

    def __init__(self, client: Client, endpoint: Endpoint, name: str, mirrored: str = "") -> None:
        self._endpoint, self._name = endpoint, endpoint.namespace + name
        # As containerd does, for a mirror of several registries.
        self._query = f"?{urlencode({'ns': mirrored})}" if mirrored else ""
        self._scheme = endpoint.scheme
        self._client = client
        self._authorizations: dict[Origin, str] = {}  # replaced whole, never changed
        self._renewal = threading.Lock()
        self._absence = ""  # why a mirror is out of reach

    def open(self, path: str, headers: Mapping[str, str]) -> Response:
        """Always starts at the endpoint, which signs a redirect anew."""
        response = self._open_with_login(path, headers)
        is_elsewhere = response.origin.authority != self._endpoint.authority
        if is_elsewhere and response.status in (400, 403):  # Perhaps the signature ran out.
            response.discard()
            return self._open_with_login(path, headers)
        return response

    def _open_with_login(self, path: str, headers: Mapping[str, str]) -> Response:
        answered: set[Origin] = set()
        for _ in range(_MAX_CHALLENGES):
            sent = self._authorizations
            response = self._send(path, headers, sent)
            origin = response.origin
            if response.status != HTTPStatus.UNAUTHORIZED or origin in answered:
                return response
            response.discard()
            any(self._renewal.acquire(timeout=seconds) for seconds in slices())
            try:
                # When a token expires in the middle of a pull, one thread renews it for all.
                if self._authorizations.get(origin) == sent.get(origin):
                    authorization = challenges.answer(self._client, response, self._name)
                    self._authorizations = self._authorizations | {origin: authorization}
                    answered.add(origin)
            finally:
                self._renewal.release()
        return self._send(path, headers, self._authorizations)

    def _send(
        self, path: str, headers: Mapping[str, str], authorizations: Mapping[Origin, str]
    ) -> Response:
        def send(scheme: str) -> Response:
            base = f"{scheme}://{self._endpoint.authority}{self._endpoint.root}"
            accept = {"Accept": ", ".join(_MANIFEST_TYPES)}
            url = f"{base}/{self._name}/{path}{self._query}"
            return self._client.open(url, {**accept, **headers}, authorizations)

        if self._absence:
            raise UnreachableError(self._absence)
        try:
            response = send(self._scheme or "https")
        except NetworkError as error:
            if self._query and isinstance(error, UnreachableError):
                self._absence = str(error)  # Or each layer would wait out the time-out again.
            if self._scheme:
                raise
            return self._fall_back(partial(send, "http"), error)
        self._scheme = self._scheme or "https"
        return response

    def _fall_back(self, send: Callable[[], Response], failure: NetworkError) -> Response:
        try:
            response = send()
        except NetworkError as error:
            if isinstance(failure, CertificateError) or isinstance(error, UnreachableError):
                raise failure from None
            raise
        if response.status == HTTPStatus.BAD_REQUEST:  # It does speak TLS, and says so.
            response.discard()
            raise failure
        self._scheme = "http"
        return response


class Session:
    """Reads one image from its registry, or from that one's mirrors. Threads may share a session.

    To be cancellable, a thread must run in a copy of the job's `contextvars` context.
    """

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        registry, name = reference.registry, reference.repository
        authority = own_authority(registry)
        try:
            Origin.of(f"https://{authority}")
        except ValueError as error:
            raise ImageError(f"{reference} names no registry: {error}") from error
        own = Endpoint("" if may_use_plain_http(authority) else "https", authority)
        mirrors, client = mirrors_of(registry), Client()
        self._repositories = [_Repository(client, each, name, registry) for each in mirrors]
        self._repositories.append(_Repository(client, own, name))
        self.close = client.close

    def manifest(self) -> Any:
        """The manifest or index that the reference names, checked against its digest."""
        version = self._reference.version
        if is_pinned := ":" in version:
            oci.split_digest(version)

        def read(response: Response) -> Any:
            manifest, data = response.json(oci.MAX_JSON_BYTES)
            if digest := version if is_pinned else response.header("Docker-Content-Digest"):
                algorithm, expected = oci.split_digest(digest)
                if (actual := hashlib.new(algorithm, data).hexdigest()) != expected:
                    raise TransferError(
                        f"the manifest {digest} was altered: its content has the digest {actual}"
                    )
            return manifest

        with self._sources(f"manifests/{version}") as sources:
            return transfers.fetch(sources, read)

    def chunks(self, descriptor: oci.Descriptor) -> Generator[bytes, None, None]:
        """A blob's or a manifest's bytes, for the caller to check. Closing it frees the socket.

        There may be fewer than the descriptor says, or one more, which is enough to fail a digest.
        """
        digest, size = descriptor["digest"], descriptor["size"]
        oci.split_digest(digest)
        if not isinstance(size, int) or size < 0:
            raise ImageError(f"The blob {digest} has the size {size!r:.100}")
        kind = "manifests" if descriptor.get("mediaType") in _MANIFEST_TYPES else "blobs"
        with self._sources(f"{kind}/{digest}") as sources:
            yield from transfers.stream(sources, size + 1, size)

    @contextmanager
    def _sources(self, path: str) -> Iterator[list[transfers.Source]]:
        try:
            yield [partial(each.open, path) for each in self._repositories]
        except transfers.GaveUpError as error:
            message = f"Could not get {path} of {self._reference}: {error}."
            if any(each.status in (401, 403) for each in error.failures):
                message += " If the image exists, log in with `docker login` or `skopeo login`."
            if isinstance(error.failures[-1], NetworkError):
                message += (
                    " Offline, map it to an image that you have: "
                    f"`agentenv image alias {self._reference} IMAGE`."
                )
            raise ImageError(message) from error.failures[-1]
