"""Pulls through faults, redirects and mirrors."""

import contextvars
import http.client
import json
import select
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentenv import ImageError, UsageError
from agentenv._host import workers
from agentenv.images import oci
from agentenv.images.http import connections, transfers
from agentenv.images.reference import Reference
from agentenv.images.registry.client import Session
from agentenv.images.registry.endpoints import Endpoint, mirrors_of, own_authority
from tests.images import fronts
from tests.images.fronts import (
    BLOB,
    MANIFEST,
    describe,
    guarded,
    read,
    registry,
    resets,
    save_logins,
    says,
    serves,
)
from tests.images.registries import running_registry
from tests.support import AMPLE, eventually, free_port, program

front, waits = fronts.front, fronts.waits
UNFRAMED = {"Content-Length": None}
MIRRORS = "AGENTENV_REGISTRY_MIRRORS"


def test_a_real_registry_behind_a_front_that_cuts_every_answer(front, closing, tmp_path):
    port = int(closing(running_registry(tmp_path)).partition(":")[2])

    def ask(method, path, data=None, headers=()):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        try:
            connection.request(method, path, data, dict(headers))
            response = connection.getresponse()
            return response.status, response.read(), response.headers
        finally:
            connection.close()

    upload = ask("POST", "/v2/test/app/blobs/uploads/")[2]["Location"]
    ask("PUT", f"{upload}&digest={describe(BLOB)['digest']}", BLOB)
    kind = "application/vnd.oci.image.manifest.v1+json"
    config = describe(BLOB) | {"mediaType": "application/vnd.oci.image.config.v1+json"}
    manifest = json.dumps(MANIFEST | {"mediaType": kind, "config": config}).encode()
    ask("PUT", "/v2/test/app/manifests/v1", manifest, {"Content-Type": kind})

    def relay(request, cut=30_000):
        request.reply(*ask("GET", request.path, None, request.headers), cut)

    server = front(says(503), lambda request: relay(request, 20), usual=relay)
    session = server.session()
    assert session.manifest() == json.loads(manifest)
    assert read(session) == BLOB
    assert server.sent("Range")[3:] == [None, "bytes=30000-", "bytes=60000-", "bytes=90000-"]
    server.script.append(lambda request: relay(request, 20))
    assert b"".join(session.chunks(describe(manifest) | {"mediaType": kind})) == manifest
    assert b"".join(session.chunks(describe(BLOB) | {"size": 200_000})) == BLOB


def test_what_may_pass_is_tried_again_with_longer_waits(front, waits):
    server = front(*map(says, (408, 429, 500, 502)), resets, serves(cut=5), says(504))
    assert server.session().manifest() == MANIFEST
    for wait, most in zip(waits, (1, 2, 4, 8, 16, 30, 30), strict=True):
        assert most / 2 <= wait <= most


def test_retry_after_is_heeded_up_to_a_cap(front, waits):
    date = "Tue, 01 Jan 2030 00:00:{} GMT".format
    server = front(
        says(429, Retry_After="nonsense"),
        says(429, Retry_After=17),
        says(503, Retry_After=date(50), Date=date(10)),
        says(429, Retry_After=86400),
    )
    assert read(server.session()) == BLOB
    assert waits[0] <= 1
    assert waits[1:] == [17, 40, 60]


def test_the_last_failure_is_reported(front, waits):
    server = front(usual=says(429, {"errors": [{"message": "quota"}]}, Retry_After=3600))
    with pytest.raises(ImageError, match=r"429: 'quota'.*3600 s"):
        server.session().manifest()
    assert len(server.seen) == transfers.ATTEMPTS == len(waits) + 1


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        (says(404), "404"),
        (says(403), "403.*docker login"),
        (says(200, b"<html>"), "malformed"),
        (says(200, b" " * (oci.MAX_JSON_BYTES + 1)), "larger than 8 MiB"),
        (says(200, MANIFEST, Docker_Content_Digest=describe(b"")["digest"]), "was altered"),
        (says(302, Location="/again"), "more than 10"),
        (says(302, Location="file:///dev/null"), "bad redirect"),
    ],
)
def test_what_will_not_pass_fails_at_once(front, waits, step, complaint):
    with pytest.raises(ImageError, match=complaint):
        front(usual=step).session().manifest()
    assert not waits


def test_a_header_that_a_proxy_has_repeated_counts_once(front):
    digest = describe(b"{}")["digest"]
    moved = says(307, Location="/moved", location="/moved")
    found = says(200, b"{}", Docker_Content_Digest=digest, docker_content_digest=digest)
    server = front(moved, found)
    assert (server.session().manifest(), server.seen[-1].path) == ({}, "/moved")


def test_a_pinned_manifest_is_held_to_the_references_digest(front):
    server = front()
    assert server.session("@" + describe(json.dumps(MANIFEST).encode())["digest"]).manifest()
    with pytest.raises(ImageError, match="was altered"):
        server.session("@" + describe(b"")["digest"]).manifest()


def test_a_refusal_is_final_only_from_a_host_that_was_never_there(front, waits, tmp_path):
    with fronts.Front(tmp_path, [], registry) as server:
        (session := server.session()).manifest()
    with pytest.raises(ImageError, match=r"refused.*Offline.*image alias"):
        server.session().manifest()
    assert not waits
    with pytest.raises(ImageError, match="refused"):
        read(session)
    assert len(waits) == transfers.ATTEMPTS - 1


def test_a_name_that_does_not_resolve_fails_at_once(front, waits, monkeypatch):
    def resolve(*_):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)  # The real one would leave loopback.
    with pytest.raises(ImageError, match=r"name resolution.*Offline"):
        Session(Reference.parse("localhost:1/app")).manifest()
    assert not waits


def test_silence_is_a_time_out_that_is_tried_again(front, monkeypatch):
    def fall_silent(request):
        registry(request, cut=1000)
        request.rfile.read()

    def be_more_patient(_):
        monkeypatch.setattr(connections, "_TIMEOUT", 4 * connections._TIMEOUT)

    (session := (server := front()).session()).manifest()
    server.script.append(fall_silent)
    monkeypatch.setattr(transfers, "pause", be_more_patient)
    monkeypatch.setattr(connections, "_TIMEOUT", 0.05)
    assert read(session) == BLOB
    assert connections._TIMEOUT > 0.05


def chunked_and_cut(request):
    data = b"%x\r\n%b" % (len(BLOB), BLOB[:777])
    request.reply(200, data, UNFRAMED | {"Transfer-Encoding": "chunked"})


CUT = serves(cut=50_000)
RESUMPTIONS = {
    "more cuts than attempts": ([], serves(cut=5000)),
    "progress between failures": ([CUT, *[says(503)] * 6, serves(cut=1), *[resets] * 6], registry),
    "range ignored": ([CUT, lambda request: request.reply(200, BLOB, cut=10)], says(200, BLOB)),
    "an earlier range": ([CUT], serves(start=123)),
    "a later range": ([CUT], serves(start=60_000)),
    "short ranges": ([CUT], serves(length=9000)),
    "a range with no place": ([CUT, says(206, b"anything")], registry),
    "range refused": ([CUT, says(416)], registry),
    "no length": ([serves(cut=50_000, headers=UNFRAMED)], registry),
    "chunked": ([chunked_and_cut], registry),
}


@pytest.mark.parametrize("case", RESUMPTIONS)
def test_a_cut_blob_is_resumed(front, case):
    script, usual = RESUMPTIONS[case]
    assert read(front(*script, usual=usual).session()) == BLOB


@pytest.mark.parametrize("step", [serves(), serves(headers=UNFRAMED), says(200, BLOB, **UNFRAMED)])
def test_a_blob_of_another_size_just_ends(front, waits, step):
    session = front(usual=step).session()
    assert read(session, BLOB[:10]) == BLOB[:11]
    assert read(session, BLOB + b"more") == BLOB
    assert len(waits) <= 1


def test_a_token_and_a_signed_redirect_that_expire_are_renewed(front):
    era = [0]

    def store(request):
        if not request.path.endswith(f"={era[0]}"):
            return request.reply(403)
        era[0] += 1
        return registry(request, cut=40_000)

    storage = front(says(403), usual=store)
    issuer = front(says(503), resets, usual=lambda r: r.reply(200, {"token": f"t{era[0]}"}))
    server = front(
        usual=guarded(
            f'Bearer realm="{issuer.url}"',
            lambda sent: sent == f"Bearer t{era[0]}",
            lambda r: r.reply(307, headers={"Location": f"{storage.url}/x?signed={era[0]}"}),
        )
    )
    assert read(server.session()) == BLOB
    assert storage.sent("Range") == [None, None, "bytes=40000-", "bytes=80000-"]
    assert storage.sent("Authorization") == [None] * 4


def test_one_connection_serves_a_session_through_refusals_and_redirects(front):
    def keep_alive(request):
        request.protocol_version, request.close_connection = "HTTP/1.1", False
        clients.add(request.client_address)
        script.pop(0)(request)

    script = [says(401, b"Log in"), registry, says(307, b"Moved", Location="/blob"), registry]
    clients, session = set(), front(usual=keep_alive).session()
    assert (session.manifest(), read(session)) == (MANIFEST, BLOB)
    session.close()  # Or the server would never end.
    assert (len(clients), script) == (1, [])


def test_threads_share_one_token(front):
    together = threading.Barrier(4, timeout=AMPLE)

    def accepts(sent):
        together.wait()
        return sent == "Bearer t"

    issuer = front(usual=says(200, {"token": "t"}))
    session = front(usual=guarded(f'Bearer realm="{issuer.url}"', accepts)).session()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, [session] * 4)) == [BLOB] * 4
    assert len(issuer.seen) == 1


@pytest.mark.parametrize("stage", ["handshake", "headers", "body", "back-off"])
def test_a_cancellation_ends_the_wait(front, monkeypatch, stage):
    monkeypatch.setattr(transfers, "pause", lambda _: (call.cancel(), workers.pause(1e6)))
    monkeypatch.setattr(connections, "_TIMEOUT", 1e6)

    def stall(request):
        if stage == "body":
            registry(request, cut=10)
        call.cancel()
        request.rfile.read()

    with socket.create_server(("127.0.0.1", 0)) as mute, ThreadPoolExecutor(1) as pool:
        session = front(says(503) if stage == "back-off" else stall).session()
        if stage == "handshake":
            session = Session(Reference.parse(f"127.0.0.1:{mute.getsockname()[1]}/app"))
        call = workers._Call(lambda: read(session), may_abandon=False)
        running = pool.submit(contextvars.copy_context().run, call.run)
        if stage == "handshake":
            select.select([mute], [], [], AMPLE)
            call.cancel()
        running.result(AMPLE)
    eventually(lambda: all(each.name != "agentenv-call" for each in threading.enumerate()))
    with pytest.raises(UsageError, match="closed"):
        call.result.result()


def test_tls_uses_the_systems_certificates_and_the_proxy(front, waits, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -addext"
    command = [program("openssl"), "req", *options.split(), "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    server = front(tls=tls)
    with pytest.raises(ImageError, match="CERTIFICATE_VERIFY_FAILED"):
        server.session().manifest()
    assert not waits

    def tunnel(request):
        with socket.create_connection(("127.0.0.1", server.port)) as far:
            request.reply(200)
            peers = {far: request.connection, request.connection: far}
            while data := (ready := select.select(peers, [], [])[0][0]).recv(1 << 16):
                peers[ready].sendall(data)

    proxy = front(usual=tunnel)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv("https_proxy", f"me:p%40ss@{proxy.host}")
    assert server.session().manifest() == MANIFEST
    assert not proxy.seen
    monkeypatch.setenv("no_proxy", "")
    server.script.append(CUT)
    assert read(server.session()) == BLOB
    assert [request.path for request in proxy.seen] == [server.host] * 2
    assert proxy.sent("Proxy-Authorization") == ["Basic bWU6cEBzcw=="] * 2
    assert set(server.sent("Proxy-Authorization")) == {None}


def test_mirrors_come_first_and_in_order_with_their_own_logins(front, waits, monkeypatch):
    origin, empty = front(), front(usual=guarded("Basic", lambda sent: False))
    full = front(usual=guarded("Basic", lambda sent: sent == "Basic bTpt"))
    save_logins(auths={origin.host: {"auth": "bzpv"}, full.host: {"auth": "bTpt"}})
    urls = [f"http://127.0.0.1:{free_port()}", empty.url, f"{full.url}/cache/"]
    monkeypatch.setenv(MIRRORS, ", ".join(f"{origin.host}={url}" for url in urls))
    session = origin.session()
    assert (session.manifest(), read(session)) == (MANIFEST, BLOB)
    assert full.seen[0].path == f"/cache/v2/test/app/manifests/v1?ns=127.0.0.1%3A{origin.port}"
    assert (set(empty.sent("Authorization")), origin.seen) == ({None}, [])

    full.script += [CUT, says(503)]
    assert read(session) == BLOB
    assert (origin.sent("Range"), origin.sent("Authorization")) == (["bytes=50000-"], [None])
    assert len(waits) == 1


def test_a_busy_mirror_is_waited_for_when_the_registry_is_out_of_reach(front, monkeypatch):
    mirror, host = front(says(503), says(429), registry, says(404)), f"127.0.0.1:{free_port()}"
    monkeypatch.setenv(MIRRORS, f"{host}={mirror.url}")
    session = Session(Reference.parse(f"{host}/app"))
    assert session.manifest() == MANIFEST
    with pytest.raises(ImageError, match=f"{mirror.host} answered 404.*{host}.*refused"):
        session.manifest()


def test_the_mirror_setting(monkeypatch):
    monkeypatch.setenv("AGENTENV_INSECURE_REGISTRIES", "c.example:80")
    monkeypatch.setenv(
        MIRRORS,
        "https://a.example,r.example=https://b.example/x/v2 "
        "index.docker.io=http://c.example:80/v2/hub",
    )
    assert mirrors_of(Reference.parse("ubuntu").registry) == [
        Endpoint("https", "a.example"),
        Endpoint("http", "c.example", "/v2", "hub/"),
    ]
    assert mirrors_of("r.example") == [Endpoint("https", "b.example", "/x/v2")]
    assert own_authority("docker.io") == "registry-1.docker.io"
    for entry, complaint in {
        "a.example": "https://",
        "r.example=": "https://",
        "=https://a.example": "no registry",
        "https://a.example:port": "Port",
        "https://a.example/?x=1": "no more",
        "http://a.example": "AGENTENV_INSECURE_REGISTRIES",
        "https://me:sec/ret@a.example": r"'https://\.\.\.@a.example'.*docker login",
    }.items():
        monkeypatch.setenv(MIRRORS, entry)
        with pytest.raises(ImageError, match=f"{MIRRORS}.*{complaint}"):
            mirrors_of("other.example")
