"""Finds the login that `docker login`, `podman login` or `skopeo login` saved."""

import base64
import json
import os
import shutil
import subprocess
from pathlib import Path

from agentenv.errors import ImageError

DOCKER_HUB = "docker.io"


def _files() -> list[Path]:
    environment = os.environ
    if chosen := environment.get("REGISTRY_AUTH_FILE"):
        return [Path(chosen)]
    runtime = environment.get("XDG_RUNTIME_DIR")
    return [
        Path(environment.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json"),
        Path(f"{runtime}/containers" if runtime else f"/run/containers/{os.getuid()}", "auth.json"),
        Path.home() / ".config/containers/auth.json",
    ]


def _registry_of(key: str) -> str:
    host = key.partition("://")[2].partition("/")[0] or key
    return DOCKER_HUB if host == f"index.{DOCKER_HUB}" else host


def _basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def _ask_helper(name: str, server: str) -> str:
    if not (program := shutil.which(f"docker-credential-{name}")):
        return ""
    said = subprocess.run([program, "get"], input=server.encode(), capture_output=True, check=False)
    if said.returncode:  # It has no login for this server.
        return ""
    login = json.loads(said.stdout)
    return _basic(login["Username"], login["Secret"])


def _look_in(path: Path, registry: str) -> str:
    table = json.loads(path.read_bytes())
    logins = {k: v for k, v in table.get("auths", {}).items() if _registry_of(k) == registry}
    for login in logins.values():
        if login.get("auth"):
            return f"Basic {login['auth']}"
        if login.get("username"):
            return _basic(login["username"], login["password"])
    helper = table.get("credHelpers", {}).get(registry) or table.get("credsStore")
    return _ask_helper(helper, next(iter(logins), registry)) if helper else ""


def basic_authorization(registry: str) -> str:
    """The value of an Authorization header, or nothing."""
    for path in _files():
        try:
            if os.access(path, os.R_OK) and (found := _look_in(path, registry)):
                return found
        except (ValueError, LookupError, AttributeError) as error:
            raise ImageError(f"Could not read the logins in {path}: {error!r}") from error
    return ""
