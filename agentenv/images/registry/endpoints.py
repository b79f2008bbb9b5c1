"""Where a registry's images are asked for: at its mirrors, and then at the registry itself."""

import os
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from agentenv._host.network_rules import parse_address
from agentenv.errors import ImageError
from agentenv.images.http.connections import Origin
from agentenv.images.reference import DOCKER_HUB
from agentenv.images.registry.credentials import canonical_registry

_MIRRORS = "AGENTENV_REGISTRY_MIRRORS"
_INSECURE = "AGENTENV_INSECURE_REGISTRIES"
_AUTHORITY = re.compile(r"(?:[\w.-]+|\[[0-9a-f:]+\])(?::\d+)?", re.ASCII)


class Endpoint(NamedTuple):
    """A server of the distribution API."""

    scheme: str  # empty if it is not known
    authority: str
    root: str = "/v2"
    namespace: str = ""  # what goes before each repository's name, with its slash


def _listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def _insecure() -> list[str]:
    return [authority.lower() for authority in _listed(_INSECURE)]


def may_use_plain_http(authority: str) -> bool:
    """As in Docker: on loopback, and where the user says so."""
    host = urlsplit(f"//{authority}").hostname or ""
    address = parse_address(host)
    is_listed = authority.lower() in _insecure()
    return host == "localhost" or bool(address and address.is_loopback) or is_listed


def is_safe_for_logins(origin: Origin) -> bool:
    if origin.scheme == "https":
        return True
    # An origin drops the default port, which the user may have listed.
    return may_use_plain_http(origin.authority) or f"{origin.authority}:80" in _insecure()


def own_authority(registry: str) -> str:
    return f"registry-1.{DOCKER_HUB}" if registry == DOCKER_HUB else registry


def mirrors_of(registry: str) -> list[Endpoint]:
    found = []
    for entry in _listed(_MIRRORS):
        try:
            mirrored, endpoint = _parse_mirror(entry)
        except ValueError as error:
            shown = re.sub(r"[^/=]*@|(?<=//).*@", "...@", entry)
            raise ImageError(
                f"{_MIRRORS} has the entry {shown!r:.200}: {error}. Each entry is a URL, for "
                "Docker Hub, or REGISTRY=URL."
            ) from None
        if mirrored == canonical_registry(registry):
            found.append(endpoint)
    return found


def _parse_mirror(entry: str) -> tuple[str, Endpoint]:
    if "@" in entry:
        raise ValueError("a login belongs in `docker login`")
    registry, url = entry.split("=", 1) if re.match(r"[^/]*=", entry) else (DOCKER_HUB, entry)
    if not _AUTHORITY.fullmatch(registry):
        raise ValueError(f"{registry!r:.100} is no registry's host")
    origin, path = Origin.of(url), urlsplit(url).path
    if not _AUTHORITY.fullmatch(origin.authority) or "?" in url or "#" in url:
        raise ValueError("a mirror's URL has a host, a port and a path, and no more")
    if not path.isascii():
        raise ValueError("the path must be percent-encoded")
    if not is_safe_for_logins(origin):
        raise ValueError(f"plain HTTP needs {origin.authority} in {_INSECURE}")
    # Some mirrors serve the API below a path. Others keep a registry's images in a project.
    before, _, namespace = f"{path.rstrip('/')}/".partition("/v2/")
    return canonical_registry(registry), Endpoint(*origin, f"{before.rstrip('/')}/v2", namespace)
