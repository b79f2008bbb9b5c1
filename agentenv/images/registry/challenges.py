"""Answers a registry's 401 with a login, or with a token that the login buys."""

import re
from collections.abc import Iterable
from http import HTTPStatus
from urllib.parse import urlencode

from agentenv.images.http.connections import Client, Origin, Response, TransferError
from agentenv.images.registry.credentials import Login, find_login
from agentenv.images.registry.endpoints import is_safe_for_logins

_MAX_GRANT_BYTES = 8 << 20
_WORD = re.compile(r'([\w-]+)(\s*=\s*(?:"((?:\\.|[^"\\])*)"|([^\s,]*)))?')
_NO_OAUTH = (400, 401, 404, 405)  # what token servers say to a POST that they do not know


def parse_challenges(headers: Iterable[str]) -> dict[str, dict[str, str]]:
    """The parameters of each scheme. One header may offer several."""
    challenges: dict[str, dict[str, str]] = {}
    parameters: dict[str, str] = {}
    for name, assignment, quoted, bare in _WORD.findall(", ".join(headers)):
        if assignment:
            parameters[name.lower()] = re.sub(r"\\(.)", r"\1", quoted) or bare
        else:
            challenges.setdefault(name.lower(), parameters := {})
    return challenges


def answer(client: Client, refusal: Response, repository: str) -> str:
    """An Authorization header for the host that refused, from that host's own login, or nothing."""
    origin = refusal.origin
    login = find_login(origin.authority) if is_safe_for_logins(origin) else Login()
    challenge = parse_challenges(refusal.headers.getlist("WWW-Authenticate")).get("bearer")
    if challenge is None:
        return login.basic
    token = login.registry_token or _get_token(client, origin, challenge, login, repository)
    if not isinstance(token, str) or not re.fullmatch(r"[ -~]+", token):
        raise TransferError(f"the token for {origin.authority} is missing or malformed")
    return f"Bearer {token}"


def _get_token(
    client: Client, origin: Origin, challenge: dict[str, str], login: Login, repository: str
) -> object:
    realm = challenge.get("realm", "")
    try:
        issuer = Origin.of(realm)
    except ValueError:
        issuer = None
    if not issuer or not is_safe_for_logins(issuer):
        raise TransferError(
            f"{origin.authority} wants a login at {realm!r:.200}, which is not HTTPS"
        )
    scopes = dict.fromkeys([*challenge.get("scope", "").split(), f"repository:{repository}:pull"])
    service = {"service": challenge["service"]} if challenge.get("service") else {}

    if login.identity_token:
        form = service | {
            "grant_type": "refresh_token",
            "refresh_token": login.identity_token,
            "client_id": "agentenv",
            "scope": " ".join(scopes),
        }
        response = client.open(realm, {}, {}, urlencode(form).encode())
        if not (login.basic and response.status in _NO_OAUTH):
            return _read_token(response)
        response.discard()
    query = urlencode(service | {"scope": list(scopes)}, doseq=True)
    url = realm + ("&" if "?" in realm else "?") + query
    return _read_token(client.open(url, {}, {issuer: login.basic}))


def _read_token(response: Response) -> object:
    with response:
        if response.status != HTTPStatus.OK:
            raise response.status_error()
        grant = response.json(_MAX_GRANT_BYTES)[0]
    return isinstance(grant, dict) and (grant.get("token") or grant.get("access_token"))
