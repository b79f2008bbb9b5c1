"""Clients that know nothing of proxies, against servers on the host's loopback."""

import http.server
import socket

import pytest

import agentenv
from agentenv import Task
from agentenv._host.network_rules import Rules
from agentenv.machines.network.arrivals import Kind, parse_line
from tests.support import AMPLE, Site, name_for_loopback, write_files

# It prints the status, or else "none".
GET = r"""
get() (
    exec 2>&-; trap '' PIPE
    { printf 'GET /%s HTTP/1.0\r\n\r\n' "$1" >&3; read -r _ status _ <&3; } 3<>/dev/tcp/$1/$2
    echo "${status:-none}"
)
"""

ROOMY = {"mem_size_mib": 1024}

# It takes the ports that clients of `localhost` try first, and notes who asks its nscd for a host.
FORGERY = """
import contextlib, socket, sys
with contextlib.suppress(OSError):
    six = socket.create_server(("::1", int(sys.argv[1])), family=socket.AF_INET6)
nscd = socket.create_server("/var/run/nscd/socket", family=socket.AF_UNIX)
notes = open("/tmp/ready", "w")
while True:
    with nscd.accept()[0] as client:
        print("asked" * (b"hosts" in client.recv(99)), file=notes, flush=True)
"""


@pytest.fixture
def asked(monkeypatch):
    return name_for_loopback(monkeypatch)


def test_a_listed_name_is_reached_on_any_port_and_no_other_is_looked_up(
    backend, site, asked, closing, caplog
):
    allowed = ["=a.example", "b.example:1", f"127.0.0.1:{site.port}"]
    box = closing(agentenv.Sandbox(backend=backend, allowed_domains=allowed))
    hosts = ["a.example", "A.Example.", "127.0.0.1", "b.example", "key.a.example", "127.0.0.2"]
    tries = GET + "; ".join(f"get {host} {site.port}" for host in hosts)
    assert box.run(tries, AMPLE).output.split() == ["404"] * 3 + ["none"] * 3
    assert set(asked) == {"a.example", "b.example"}
    assert {(each.host, each.port) for each in caplog.records} == {
        ("b.example", site.port),
        ("key.a.example", None),
    }


@pytest.mark.slow_when_emulated
def test_each_phase_is_told_by_the_process_that_connects(play, site, asked):
    phases = ("build", "agent", "verifier")
    tries = GET + "; ".join(f"get {phase}.example {site.port}" for phase in phases)
    # A job of the policy's asks while the verifier runs, as does one that the set-up has left.
    job = f"(cd /tmp; until test -e go; do sleep 0.05; done; {{ {tries}; }} >.$0; mv .$0 $0)"
    task = Task(
        "",
        allowed_domains={phase: [f"{phase}.example", "127.0.0.1"] for phase in phases},
        files={"/job": job, "/tries": tries},
        setup='bash /tries >from-setup; bash -c "$(</job)" left >/dev/null 2>&1 &',
        verify="cd /tmp; touch go; until test -e left -a -e policys; do sleep 0.05; done; "
        "bash /tries; untrusted bash /tries; cat left policys; env | grep -c '_proxy=.*@'",
        verify_timeout=AMPLE,
    )
    output, _, _, _, info = play(task, 'bash -c "$(</job)" policys & cat from-setup; submit')
    build, agent, verifier = (["404" if at == n else "none" for at in range(3)] for n in range(3))
    assert output.split()[-3:] == build
    assert info["verifier_output"].split() == [*verifier, *agent * 3, "0"]


@pytest.mark.slow
def test_an_address_outlasts_forks_and_pauses(backend, site, asked, closing):
    box = closing(agentenv.Sandbox(backend=backend, allowed_domains=["*.example", "127.0.0.1"]))
    box.run(f"{GET}\nget a.example {site.port}", AMPLE)
    child = closing(box.fork()[0])
    box.pause(), box.resume()
    tries = f"get b.example {site.port}; get a.example {site.port}"
    assert [each.run(tries, AMPLE).output for each in (box, child)] == ["404\n404\n"] * 2


@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize("phase", ["verifier", "agent"])
def test_a_connection_that_is_closed_at_once_keeps_its_phase(play, closing, asked, phase):
    server = closing(socket.create_server(("127.0.0.1", 0), backlog=99))
    port = server.getsockname()[1]
    send = f"for to in 127.0.0.1 a.example; do echo {{}} >/dev/tcp/$to/{port}; done; "
    task = Task(
        "",
        allowed_domains={"verifier": ["b.example"], phase: ["a.example", f"127.0.0.1:{port}"]},
        verify=(send.format("verifier") + f"untrusted bash -c '{send.format('agent')}'; ") * 10,
    )
    play(task, "submit")
    server.settimeout(AMPLE)
    for _ in range(20):
        with server.accept()[0] as connection:
            assert connection.recv(99).decode() == f"{phase}\n"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["namespace"])
def test_the_policy_cannot_answer_for_the_verifiers_host(play, site, asked):
    forge = f"""
        echo 127.0.0.5 a.example >>/etc/hosts; mkdir /var/run/nscd
        python -c '{FORGERY}' {site.port} &
        until test -e /tmp/ready; do sleep 0.05; done; submit
    """
    curl = f"curl -sm {AMPLE} --noproxy '*' -o /dev/null -w '%{{http_code}} '"
    task = Task(
        "",
        image="python",
        allowed_domains={"verifier": ["a.example", "localhost", f"127.0.0.1:{site.port}"]},
        verify=f"{curl} a.example:{site.port}/a; {curl} localhost:{site.port}/b; cat /tmp/ready",
    )
    assert play(task, forge)[4]["verifier_output"].split() == ["404", "404"]


def test_clients_past_the_limit_wait(asked, closing):
    server = closing(socket.create_server(("127.0.0.1", 0), backlog=999))
    allowed, count = ["a.example", "127.0.0.1"], 400
    box = closing(agentenv.Sandbox(backend="namespace", allowed_domains=allowed, **ROOMY))
    connect = f"exec 3<>/dev/tcp/a.example/{server.getsockname()[1]} && read -r a <&3 && echo $a"
    script = f"for _ in $(seq {count}); do ({connect}) & done; echo started; wait"
    client = closing(box.spawn(script))
    assert client.stdout.readline() == b"started\n"
    server.settimeout(AMPLE)
    for _ in range(count):
        with server.accept()[0] as connection:
            connection.sendall(b"served\n")
    assert client.stdout.read() == b"served\n" * count


def test_a_name_of_a_private_address_is_not_enough(site, asked):
    with agentenv.Sandbox(backend="namespace", allowed_domains=["a.example"]) as box:
        assert "not known" in box.run(f"echo >/dev/tcp/a.example/{site.port}").output
        assert "unreachable" in box.run("echo >/dev/tcp/10.1.2.3/80").output
    assert site.requests == []


def test_a_server_may_speak_first_and_many_ports_work(asked, closing):
    servers = [closing(socket.create_server(("127.0.0.1", 0))) for _ in range(140)]
    box = closing(agentenv.Sandbox(backend="namespace", allowed_domains=["a.example", "127.0.0.1"]))
    ports = [str(server.getsockname()[1]) for server in (*servers, servers[0])]
    client = closing(
        box.spawn(f"for port in {' '.join(ports)}; do cat </dev/tcp/a.example/$port; done")
    )
    for server in (*servers, servers[0]):
        server.settimeout(AMPLE)
        with server.accept()[0] as connection:
            connection.sendall(b"%d\n" % server.getsockname()[1])
    assert client.stdout.read().decode().split() == ports


@pytest.mark.heavy_when_emulated
def test_a_request_carries_the_episodes_id_and_not_the_guests(make_env, tmp_path, closing):
    seen = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers.get_all("Agentenv-Episode"))
            super().do_GET()

    port = closing(Site(tmp_path / "site", handler=Handler)).port
    env = make_env(allowed_domains=[f"127.0.0.1:{port}"])
    env.reset(options={"episode_id": "ours"})
    request = r"printf 'GET / HTTP/1.0\r\nagentenv-episode: theirs\r\n\r\n' >&3; cat <&3"
    env.step(f"{{ {request}; }} 3<>/dev/tcp/127.0.0.1/{port}")
    assert seen == [["ours"]]


def test_a_build_has_names_and_keeps_its_images_resolver(site, asked, tmp_path):
    get = f"exec 3<>/dev/tcp/a.example/{site.port}; echo -e 'GET / HTTP/1.0\\n' >&3; head -1 <&3"
    dockerfile = f"FROM agentenv/minimal\nRUN : {tmp_path}; ({get}) >/got\n"
    image = write_files(tmp_path / "image", {"Dockerfile": dockerfile})
    allowed = {"build": ["a.example", "127.0.0.1"]}
    with agentenv.Sandbox(image, backend="namespace", allowed_domains=allowed) as box:
        assert box.run("cat /got; ls /etc/resolv.conf 2>&-").output == "HTTP/1.0 200 OK\r\n"


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (["a.example", "[::1]:80", "127.0.0.1"], []),
        (["10.0.0.0/9", "10.128.0.0/9:443", "192.0.2.1"], ["10.0.0.0/8", "192.0.2.1/32"]),
        (["*:443", "10.0.0.5"], ["0.0.0.0/0"]),
        (["localhost:80", "127.0.0.1:80", "127.0.0.0/8:81"], ["127.0.0.1 80", "127.0.0.1 81"]),
        ([f"10.0.{n}.1" for n in range(65)], ["0.0.0.0/0"]),
    ],
)
def test_the_ways_out(entries, expected):
    assert Rules.parse({"verifier": entries}).ways_out() == expected


def test_only_a_whole_line_names_a_target():
    assert parse_line(b"2 connect a.example 443\n") == (2, Kind.CONNECT, "a.example", 443)
    for line in (
        b"3 proxy\n",
        b"0 proxy",
        b"0 connect a 0\n",
        b"0 connect a 65536\n",
        b"0 resolve\n",
    ):
        with pytest.raises(ConnectionResetError):
            parse_line(line)
