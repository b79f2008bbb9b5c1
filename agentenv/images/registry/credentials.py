"""Finds the login that `docker login`, `podman login` or `skopeo login` saved."""

import base64
import json
import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentenv._host.storage import memory_file
from agentenv._host.workers import slices
from agentenv.errors import ImageError
from agentenv.images.reference import DOCKER_HUB

_HUB_KEY = f"https://index.{DOCKER_HUB}/v1/"  # where Docker files its login
_TOKEN_USER = "<token>"  # a helper's way to say that the secret is an identity token


@dataclass(frozen=True, repr=False)  # Tracebacks must not show it.
class Login:
    basic: str = ""  # the value of an Authorization header
    identity_token: str = ""  # an OAuth2 refresh token
    registry_token: str = ""  # a bearer token, ready for use

    def __bool__(self) -> bool:
        return bool(self.basic or self.identity_token or self.registry_token)


def canonical_registry(authority: str) -> str:
    name = authority.lower().removesuffix(":443").removesuffix(":80")
    return DOCKER_HUB if name in (f"index.{DOCKER_HUB}", f"registry-1.{DOCKER_HUB}") else name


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
    # With no scheme, any other path is Podman's login for one namespace, and matches nothing.
    host = key.partition("://")[2].partition("/")[0] or re.sub(r"/(v[12]/?)?$", "", key)
    return canonical_registry(host)


def _basic(pair: bytes) -> str:
    return "Basic " + base64.b64encode(pair).decode()


def _ask_helper(program: str, server: str) -> Login:
    pipe = subprocess.PIPE
    with memory_file("server") as question:  # `communicate` sends no input after a time-out.
        os.pwrite(question.fileno(), server.encode(), 0)
        helper = subprocess.Popen([program, "get"], stdin=question, stdout=pipe, stderr=pipe)
    with helper:
        try:
            for seconds in slices():  # It may be asking the user for a passphrase.
                with suppress(subprocess.TimeoutExpired):
                    said = helper.communicate(timeout=seconds)[0]
                    break
        finally:
            helper.kill()
    if helper.returncode:  # It has no login for this server.
        return Login()
    login = json.loads(said)
    user, secret = login.get("Username") or "", login["Secret"]
    if user == _TOKEN_USER:
        return Login(identity_token=secret)
    return Login(_basic(f"{user}:{secret}".encode()) if secret else "")


def _read_entry(entry: Any) -> Login:
    pair = b""
    if entry.get("auth"):
        pair = base64.b64decode(entry["auth"] + "==")
    elif entry.get("username"):
        pair = f"{entry['username']}:{entry.get('password') or ''}".encode()
    identity_token = entry.get("identitytoken") or ""
    if identity_token and not pair.partition(b":")[2]:  # Docker saves the user's name beside it.
        pair = b""
    return Login(_basic(pair) if pair else "", identity_token, entry.get("registrytoken") or "")


def _look_in(path: Path, registry: str) -> Login:
    text = path.read_bytes()
    table = json.loads(text) if text.decode("utf-8-sig", "replace").strip() else {}
    usual_key = _HUB_KEY if registry == DOCKER_HUB else registry

    def entries(section: str) -> dict[str, Any]:
        found = table.get(section) or {}
        keys = [key for key in found if _registry_of(key) == registry]
        return {key: found[key] for key in sorted(keys, key=lambda key: key != usual_key)}

    helpers, saved = entries("credHelpers"), entries("auths")
    # An empty name in credHelpers exempts the registry from credsStore.
    helper = next(iter(helpers.values()), table.get("credsStore"))
    if helper and (program := shutil.which(f"docker-credential-{helper}")):
        for server in dict.fromkeys([usual_key, *helpers, *saved, registry]):
            if login := _ask_helper(program, server):
                return login
    return next(filter(None, map(_read_entry, saved.values())), Login())


def find_login(authority: str) -> Login:
    """The first that is saved for this host, or an empty one."""
    for path in _files():
        try:
            if os.access(path, os.R_OK) and (
                found := _look_in(path, canonical_registry(authority))
            ):
                return found
        except (OSError, ValueError, LookupError, AttributeError, TypeError) as error:
            # Not its repr, which for bad UTF-8 holds the whole file.
            raise ImageError(
                f"Could not read the logins in {path}: {type(error).__name__}: {error}"
            ) from error
    return Login()
