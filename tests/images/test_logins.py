"""Which login is chosen, and who gets to see it."""

import base64
import codecs
import contextvars
import json
import os
import subprocess
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from agentenv import ImageError, UsageError
from agentenv._host import workers
from agentenv.images.registry.challenges import parse_challenges
from agentenv.images.registry.credentials import Login, find_login
from tests.images import fronts
from tests.images.fronts import MANIFEST, guarded, registry, save_logins, says

front, waits = fronts.front, fronts.waits
pytestmark = pytest.mark.usefixtures("front")
HUB = "https://index.docker.io/v1/"
PULL = "repository:test/app:pull"


def auth(pair):
    return {"auth": base64.b64encode(pair.encode()).decode()}


def basic(pair):
    return f"Basic {auth(pair)['auth']}"


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """Installs a credential helper that knows one server."""
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def install(name, server, user, secret="s", first=""):
        said = json.dumps({"Username": user, "Secret": secret})
        script = f"#!/bin/sh\n{first}\nread -r name\ntest \"$name\" = {server} && echo '{said}'\n"
        (path := tmp_path / f"docker-credential-{name}").write_text(script)
        path.chmod(0o755)

    return install


def test_a_helper_comes_before_the_store_and_both_before_the_file(helper):
    helper("own", "r.example", "own")
    helper("store", "r.example", "store")
    helper("empty", "other.example", "other")
    for table, user in [
        ({"credHelpers": {"r.example": "own"}, "credsStore": "store"}, "own"),
        ({"credHelpers": {"other.example": "own"}, "credsStore": "store"}, "store"),
        ({"credHelpers": {"r.example": ""}, "credsStore": "store"}, "file"),
        ({"credsStore": "empty"}, "file"),
        ({"credsStore": "not-installed"}, "file"),
    ]:
        save_logins(auths={"r.example": auth("file:s")}, **table)
        assert find_login("r.example").basic == basic(f"{user}:s")


def test_docker_hubs_names(helper):
    helper("docker", HUB, "docker")
    helper("podman", "docker.io", "podman")
    for table, user in [
        ({"credsStore": "docker"}, "docker"),
        ({"credHelpers": {HUB: "docker"}}, "docker"),
        ({"credHelpers": {"docker.io": "docker"}}, "docker"),
        ({"credHelpers": {"docker.io": "podman"}}, "podman"),
        ({"auths": {"docker.io": auth("podman:s"), HUB: auth("docker:s")}}, "docker"),
    ]:
        save_logins(**table)
        assert find_login("registry-1.docker.io").basic == basic(f"{user}:s")


def test_files_as_people_and_programs_save_them():
    path = Path(os.environ["REGISTRY_AUTH_FILE"])
    for text in (b"", b" \n", codecs.BOM_UTF8, b'{"auths": null}'):
        path.write_bytes(text)
        assert find_login("r.example") == Login()
    for key in ("r.example", "https://r.example/v2/", "r.example/", "r.example:443"):
        table = {"auths": {key: {"username": "u", "password": "é"}, "r.example/team": auth("x:y")}}
        path.write_bytes(codecs.BOM_UTF8 + json.dumps(table).encode())
        assert find_login("r.example").basic == basic("u:é")
        assert not find_login("r.example:5000")
    for text in (b"{", b"[]", b'{"secret": "\xff"}'):
        path.write_bytes(text)
        with pytest.raises(ImageError, match="Could not read the logins") as caught:
            find_login("r.example")
        assert "secret" not in str(caught.value)


def test_a_helper_may_outlast_many_slices_of_time(helper, monkeypatch):
    monkeypatch.setattr(workers, "_SLICE_SECONDS", 0.001)
    helper("slow", "r.example", "u", first="sleep 0.01")
    save_logins(credsStore="slow")
    assert find_login("r.example").basic == basic("u:s")


def test_a_cancellation_ends_a_helper(helper, monkeypatch):
    kill = subprocess.Popen.kill  # On a busy host, it can be gone before the next line runs.
    monkeypatch.setattr(subprocess.Popen, "kill", lambda process: (kill(process), process.wait()))
    helper("stuck", "r.example", "u", first="exec sleep 1000")
    save_logins(credsStore="stuck")
    (call := workers._Call(lambda: find_login("r.example"), may_abandon=False)).cancel()
    contextvars.copy_context().run(call.run)
    with pytest.raises(UsageError):
        call.result.result()


def test_challenges_are_parsed_in_all_their_forms():
    headers = ['Basic realm="a, \\"b\\"", BEARER Realm = "u?x=1",service=s', "Negotiate"]
    assert parse_challenges(headers) == {
        "basic": {"realm": 'a, "b"'},
        "bearer": {"realm": "u?x=1", "service": "s"},
        "negotiate": {},
    }


@pytest.fixture
def with_tokens(front):
    def start(*script, more=""):
        issuer = front(*script, usual=says(200, {"access_token": "t"}))
        challenge = f'Bearer realm="{issuer.url}/token",service="s"{more}'
        return issuer, front(usual=guarded(challenge, lambda sent: sent == "Bearer t"))

    return start


def test_a_challenges_own_scope_is_asked_for(with_tokens):
    issuer, server = with_tokens(more=',scope="repository:a:pull,push aws"')
    save_logins(auths={server.host: auth("u:p")})
    assert server.session().manifest() == MANIFEST
    assert parse_qs(urlsplit(issuer.seen[0].path).query) == {
        "service": ["s"],
        "scope": ["repository:a:pull,push", "aws", PULL],
    }
    assert issuer.sent("Authorization") == [basic("u:p")]


@pytest.mark.parametrize("place", ["file", "helper"])
def test_an_identity_token_is_posted(with_tokens, helper, place):
    issuer, server = with_tokens()
    helper("h", server.host, "<token>", "refresh")
    saved = {"auths": {server.host: auth("u:") | {"identitytoken": "refresh"}}}
    save_logins(**saved if place == "file" else {"credsStore": "h"})
    assert server.session().manifest() == MANIFEST
    [request] = issuer.seen
    assert (request.command, request.headers["Authorization"]) == ("POST", None)
    assert request.headers["Content-Type"] == "application/x-www-form-urlencoded"
    assert parse_qs(request.form) == {
        "grant_type": ["refresh_token"],
        "refresh_token": ["refresh"],
        "client_id": ["agentenv"],
        "service": ["s"],
        "scope": [PULL],
    }


def test_a_password_serves_where_oauth_does_not(with_tokens):
    issuer, server = with_tokens(says(404))
    save_logins(auths={server.host: auth("u:p") | {"identitytoken": "refresh"}})
    assert server.session().manifest() == MANIFEST
    assert issuer.sent("Authorization") == [None, basic("u:p")]


def test_a_registry_token_needs_no_issuer(with_tokens):
    issuer, server = with_tokens()
    save_logins(auths={server.host: {"registrytoken": "t"}})
    assert (server.session().manifest(), issuer.seen) == (MANIFEST, [])


def test_an_issuer_cannot_pass_an_identity_token_on(front, with_tokens):
    other = front()
    _, server = with_tokens(says(307, Location=other.url))
    save_logins(auths={server.host: {"identitytoken": "refresh"}})
    with pytest.raises(ImageError, match="redirected a login"):
        server.session().manifest()
    assert not other.seen


@pytest.mark.parametrize("grant", [{}, [], {"token": "a\r\nb"}, {"token": 1}])
def test_a_malformed_grant_is_named(with_tokens, grant):
    with pytest.raises(ImageError, match="missing or malformed"):
        with_tokens(says(200, grant))[1].session().manifest()


def test_a_redirect_to_the_same_host_keeps_the_login(front):
    def move(request):
        moved = request.path.startswith("/moved")
        (registry if moved else says(308, Location=f"/moved{request.path}"))(request)

    server = front(usual=guarded("Basic", lambda sent: sent == basic("u:p"), move))
    save_logins(auths={server.host: auth("u:p")})
    assert server.session().manifest() == MANIFEST


@pytest.mark.parametrize("own", [None, "other:p"])
def test_another_host_is_answered_with_its_own_login_or_none(front, with_tokens, own):
    issuer, other = with_tokens()
    moved = says(302, Location=f"{other.url}/v2/test/app/manifests/v1")
    server = front(usual=guarded("Basic", lambda sent: sent == basic("u:p"), moved))
    save_logins(auths={server.host: auth("u:p"), other.host: auth(own) if own else {}})
    assert server.session().manifest() == MANIFEST
    assert other.sent("Authorization") == [None, "Bearer t"]
    assert issuer.sent("Authorization") == [own and basic(own)]
