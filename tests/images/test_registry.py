"""Pulls from Debian's docker-registry, on loopback."""

import base64
import http.server
import json
import os
import subprocess
import time
import urllib.parse
import urllib.request

import pytest

import agentenv
from agentenv.images import oci
from agentenv.images.reference import Reference
from agentenv.images.registry.endpoints import may_use_plain_http
from tests.images.layers import assert_is_sound, assert_is_the_layouts_image
from tests.images.registries import LOGIN
from tests.support import Site, program

INDEX = "application/vnd.oci.image.index.v1+json"


def log_in(registry, login):
    saved = {"auths": {registry: {"auth": base64.b64encode(login.encode()).decode()}}}
    with open(os.environ["REGISTRY_AUTH_FILE"], "w") as file:
        json.dump(saved, file)


def assert_needs_the_login(registry):
    for login in ("", "reader:wrong"):
        log_in(registry, login)
        with pytest.raises(agentenv.ImageError, match=r"401.*docker login"):
            agentenv.Sandbox(f"{registry}/test/app:v1")
    log_in(registry, LOGIN)
    assert_is_the_layouts_image(f"{registry}/test/app:v1")


def test_an_open_registry_by_tag_digest_and_index(serve, layout):
    registry = serve()
    manifest = json.loads((layout / "index.json").read_text())["manifests"][0]
    offered = [
        {**manifest, "platform": {"os": "linux", "architecture": name}}
        for name in ("s390x", oci.ARCHITECTURE)
    ]
    index = json.dumps({"schemaVersion": 2, "mediaType": INDEX, "manifests": offered}).encode()
    url = f"http://{registry}/v2/test/app/manifests/multi"
    urllib.request.urlopen(
        urllib.request.Request(url, index, {"Content-Type": INDEX}, method="PUT")
    ).close()

    for version in (":v1", f"@{manifest['digest']}", ":multi"):
        assert_is_the_layouts_image(f"{registry}/test/app{version}")
    with pytest.raises(agentenv.ImageError, match=r"404.*manifest unknown"):
        agentenv.Sandbox(f"{registry}/test/app:v2")


def test_a_registry_with_a_password(serve, tmp_path):
    subprocess.run(
        [program("htpasswd"), "-Bbc", tmp_path / "users", *LOGIN.split(":")],
        check=True,
        capture_output=True,
    )
    assert_needs_the_login(serve({"htpasswd": {"realm": "test", "path": str(tmp_path / "users")}}))


def test_a_registry_with_tokens(serve, tmp_path, closing):
    key, certificate = tmp_path / "key", tmp_path / "certificate"

    def openssl(*arguments, data=None):
        return subprocess.run(
            [program("openssl"), *arguments], input=data, capture_output=True, check=True
        ).stdout

    def encode(part):
        data = part if isinstance(part, bytes) else json.dumps(part).encode()
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    openssl(
        "req",
        "-x509",
        "-newkey=rsa:2048",
        "-nodes",
        "-subj=/CN=t",
        "-keyout",
        key,
        "-out",
        certificate,
    )
    chain = [base64.b64encode(openssl("x509", "-in", certificate, "-outform=DER")).decode()]

    class Issuer(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if (
                self.headers["Authorization"]
                != f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
            ):
                self.send_error(401)
                return
            scopes = urllib.parse.parse_qs(self.path.partition("?")[2]).get("scope", [])
            access = [
                {"type": kind, "name": name, "actions": to.split(",")}
                for kind, name, to in (s.split(":") for s in scopes)
            ]
            claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 999, "access": access}
            signed = encode({"alg": "RS256", "typ": "JWT", "x5c": chain}) + b"." + encode(claims)
            token = signed + b"." + encode(openssl("dgst", "-sha256", "-sign", key, data=signed))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"token": token.decode()}).encode())

    issuer = closing(Site(tmp_path / "issuer", handler=Issuer))
    token = {
        "realm": issuer.url,
        "service": "test",
        "issuer": "test",
        "rootcertbundle": str(certificate),
    }
    assert_needs_the_login(serve({"token": token}))


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [(lambda data: data[:-100], "cut short"), (lambda data: data[:-1] + b"!", "was altered")],
    ids=["cut", "altered"],
)
def test_a_damaged_layer_is_named_and_leaves_the_cache_sound(
    serve, tmp_path, own_cache, damage, complaint
):
    name = f"{serve()}/test/app:v1"
    layer = max(
        (tmp_path / "storage").glob("**/blobs/**/data"), key=lambda path: path.stat().st_size
    )
    whole = layer.read_bytes()
    layer.write_bytes(damage(whole))
    with pytest.raises(agentenv.ImageError, match=f"{layer.parent.name}.* {complaint}"):
        agentenv.Sandbox(name)
    assert_is_sound(own_cache)
    layer.write_bytes(whole)
    assert_is_the_layouts_image(name)


def test_references_mean_what_they_do_to_docker():
    assert Reference.parse("ubuntu")[1:] == ("library/ubuntu", "latest")
    assert Reference.parse("host.example:5000/a/b:1") == ("host.example:5000", "a/b", "1")
    assert Reference.parse("a/../b") is None
    assert [may_use_plain_http(h) for h in ("localhost:1", "[::1]:1", "localhost.example")] == [
        True,
        True,
        False,
    ]
