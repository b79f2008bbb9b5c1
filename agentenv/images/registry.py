"""Pulls from a registry that follows the OCI distribution specification."""

import http.client
import json
import os
import re
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from agentenv.errors import ImageError
from agentenv.images import oci, store
from agentenv.images.archives import MAX_BYTES, spill
from agentenv.images.credentials import DOCKER_HUB, basic_authorization
from agentenv.images.image import Image
from agentenv.network.rules import parse_address

_TIMEOUT = 60
_REFERENCE = re.compile(
    r"(?:(?P<registry>localhost|[\w.-]+\.[\w-]+|(?:[\w.-]+|\[[0-9a-f:]+\]):\d+)/)?"
    r"(?P<repository>[a-z0-9][a-z0-9._/-]{0,254})(?::(?P<tag>\w[\w.-]{0,127}))?"
    r"(?:@(?P<digest>\w+:[0-9a-f]+))?",
    re.ASCII,
)
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class Reference(NamedTuple):
    """An image's name in a registry."""

    registry: str
    repository: str
    version: str  # a tag or a digest

    @classmethod
    def parse(cls, text: str) -> Self | None:
        if len(text) > 1024 or ".." in text or not (match := _REFERENCE.fullmatch(text)):
            return None
        registry, repository = match["registry"] or DOCKER_HUB, match["repository"]
        registry = DOCKER_HUB if registry == f"index.{DOCKER_HUB}" else registry
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(registry, repository, match["digest"] or match["tag"] or "latest")

    def __str__(self) -> str:
        name = f"{self.registry}/{self.repository}".removeprefix(f"{DOCKER_HUB}/")
        return name.removeprefix("library/") + ("@" if ":" in self.version else ":") + self.version


def may_use_plain_http(authority: str) -> bool:
    """As in Docker: on loopback, and where the user says so."""
    host = urllib.parse.urlsplit(f"//{authority}").hostname or ""
    address = parse_address(host)
    listed = os.environ.get("AGENTENV_INSECURE_REGISTRIES", "").replace(",", " ").split()
    return host == "localhost" or bool(address and address.is_loopback) or authority in listed


class _Session:
    def __init__(self, reference: Reference, place: Path) -> None:
        self._reference = reference
        self._place = place
        self._host = (
            "registry-1." if reference.registry == DOCKER_HUB else ""
        ) + reference.registry
        self._scheme = "https"
        self._authorization = ""

    def _open(self, path: str) -> Any:
        url = f"{self._scheme}://{self._host}/v2/{self._reference.repository}/{path}"
        try:
            return _get(url, self._authorization)
        except urllib.error.URLError as error:
            is_answer = isinstance(error, urllib.error.HTTPError)
            if is_answer or self._scheme == "http" or not may_use_plain_http(self._host):
                raise
        self._scheme = "http"
        return self._open(path)

    @contextmanager
    def _request(self, path: str) -> Iterator[Any]:
        try:
            try:
                response = self._open(path)
            except urllib.error.HTTPError as error:
                if error.code != http.HTTPStatus.UNAUTHORIZED:
                    raise
                error.close()
                # Also when a token has expired in the middle of a pull.
                self._authorization = self._answer(error.headers.get("WWW-Authenticate", ""))
                response = self._open(path)
            with response:
                yield response
        except urllib.error.HTTPError as error:
            with error:
                raise ImageError(self._explain(error, path)) from None
        except (
            urllib.error.URLError,
            http.client.HTTPException,
            TimeoutError,
            ConnectionError,
        ) as error:
            raise ImageError(
                f"Could not get {path} from {self._host}: {getattr(error, 'reason', repr(error))}. "
                "Offline, map it to an image that you have: "
                f"`agentenv image alias {self._reference} IMAGE`."
            ) from error

    def _explain(self, error: urllib.error.HTTPError, path: str) -> str:
        said = error.reason
        with suppress(ValueError, LookupError, TypeError):
            said = json.loads(error.read(1 << 16))["errors"][0]["message"]
        message = f"{self._host} answered {error.code} for {path}: {said!r:.200}"
        if error.code in (401, 403):
            message += ". If the image exists, log in with `docker login` or `skopeo login`."
        return message

    def _answer(self, challenge: str) -> str:
        basic = basic_authorization(self._reference.registry)
        if not challenge.lower().startswith("bearer"):
            return basic
        fields = {name.lower(): value for name, value in re.findall(r'(\w+)="([^"]*)"', challenge)}
        realm = urllib.parse.urlsplit(fields["realm"])
        if realm.scheme != "https" and not (
            realm.scheme == "http" and may_use_plain_http(realm.netloc)
        ):
            raise ImageError(
                f"{self._host} wants a login at {fields['realm']!r}, which is not HTTPS"
            )
        scope = f"repository:{self._reference.repository}:pull"
        query = urllib.parse.urlencode({"service": fields.get("service", ""), "scope": scope})
        with _get(fields["realm"] + ("&" if realm.query else "?") + query, basic) as response:
            grant = json.loads(response.read(oci.MAX_JSON_BYTES))
        return f"Bearer {grant.get('token') or grant['access_token']}"

    def _download(self, path: str, limit: int, label: str) -> tuple[Path, str | None]:
        """Returns the file, and the digest that the registry claims for it."""
        with self._request(path) as response:
            file = spill(_chunks(response, limit), self._place, label, limit)[0]
            return file, response.headers.get("Docker-Content-Digest")

    def manifest(self) -> Any:
        version = self._reference.version
        file, claimed = self._download(f"manifests/{version}", oci.MAX_JSON_BYTES, "Manifest")
        if digest := version if ":" in version else claimed:
            oci.check_blob(file, {"digest": digest})
        return json.loads(file.read_bytes())

    def fetch(self, descriptor: oci.Descriptor) -> Path:
        digest = descriptor["digest"]
        kept = store.folder("blobs") / oci.split_digest(digest)[1]
        with suppress(FileNotFoundError, ImageError):
            return oci.check_blob(kept, descriptor)
        kind = "manifests" if descriptor.get("mediaType") in _MANIFEST_TYPES else "blobs"
        limit = min(descriptor["size"], MAX_BYTES)
        file = self._download(f"{kind}/{digest}", limit, f"Pulling {digest[7:19]}")[0]
        return oci.check_blob(file, descriptor).replace(kept)


def _get(url: str, authorization: str) -> Any:
    request = urllib.request.Request(url, headers={"Accept": ", ".join(_MANIFEST_TYPES)})
    if authorization:  # Blobs are often redirected to another company's storage.
        request.add_unredirected_header("Authorization", authorization)
    return urllib.request.urlopen(request, timeout=_TIMEOUT)


def _chunks(response: Any, limit: int) -> Iterator[bytes]:
    """Stops one byte past the limit, which is enough to fail the digest."""
    left = limit + 1
    while left and (chunk := response.read(min(left, 1 << 18))):
        left -= len(chunk)
        yield chunk


def pull(reference: Reference) -> Image:
    with store.staging_directory() as place, oci.well_formed("The registry's answer"):
        session = _Session(reference, place)
        return oci.from_manifest(session.manifest(), session.fetch, place)
