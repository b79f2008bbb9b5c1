"""Guests against servers that the test starts on the host's loopback."""

import hashlib
import os
import ssl
import subprocess
import zipfile

import pytest

import agentenv
from agentenv import Task
from agentenv.machines.network import proxy
from tests.support import AMPLE, Site, write_files

# A client in bash alone. It prints the status.
GET = r"""
get() (
    exec 3<>/dev/tcp/127.0.0.1/61080 || exit
    printf 'GET %s HTTP/1.1\r\nHost: x\r\n\r\n' "$1" >&3
    read -r _ status _ <&3; echo "${status:-none}"
)
"""


def test_each_phase_has_its_own_hosts_and_refusals_are_logged(
    play, site, tmp_path, closing, caplog
):
    sites = {
        "agent": site,
        "build": closing(Site(tmp_path / "b")),
        "verifier": closing(Site(tmp_path / "v")),
    }
    tries = GET + "; ".join(f"get {each.url}/" for each in sites.values())
    task = Task(
        "",
        allowed_domains={phase: [f"127.0.0.1:{each.port}"] for phase, each in sites.items()},
        setup=f"{{ {tries}; }} >from-setup",
        verify=f'test "$({tries})" = "403\n403\n200"',
    )
    observation, reward, *_ = play(task, f"cat from-setup; {tries}; submit")
    assert (observation.split(), reward) == (["403", "200", "403", "200", "403", "403"], 1)
    assert [each.requests for each in sites.values()] == [["/"]] * 3
    refusals = [(record.facts["phase"], record.facts["port"]) for record in caplog.records]
    assert refusals == [
        (p, s.port) for p in ("build", "agent", "verifier") for q, s in sites.items() if p != q
    ]


@pytest.mark.slow
def test_the_network_is_off_by_default(box, site):
    assert box.run(f"{GET}\nget {site.url}/ 2>&-; echo >/dev/tcp/127.0.0.1/{site.port}").exit_code
    assert site.requests == []


@pytest.mark.slow
def test_a_name_of_a_loopback_address_is_not_enough(backend, site, caplog):
    with agentenv.Sandbox(backend=backend, allowed_domains=["localhost"]) as box:
        assert (
            box.run(f"{GET}\nget http://localhost:{site.port}/; get {site.url}/").output
            == "403\n403\n"
        )
    assert "which is not public or listed" in caplog.text
    assert site.requests == []


@pytest.mark.slow
def test_the_way_out_outlasts_forks_and_pauses_but_is_not_saved(backend, site, closing):
    box = closing(agentenv.Sandbox(backend=backend, allowed_domains=["127.0.0.1"]))
    box.run(GET)
    child = closing(box.fork()[0])
    box.pause(), box.resume()
    restored = closing(agentenv.Sandbox(snapshot=box.snapshot()))
    outputs = [each.run(f"get {site.url}/").output for each in (box, child, restored)]
    assert ["200" in output for output in outputs] == [True, True, False]


@pytest.mark.slow
def test_a_policy_file_binds_every_task_of_a_pool(backend, site, tmp_path, closing):
    other = closing(Site(tmp_path / "other"))
    policy = tmp_path / "policy.yaml"
    policy.write_text(f"allowed_domains:\n  agent: ['127.0.0.1:{site.port}']\nread_only: [/opt]\n")
    task = Task(
        "",
        allowed_domains={"agent": ["127.0.0.1"], "build": ["127.0.0.1"]},
        setup=f"{GET}\nget {other.url}/",
    )
    with agentenv.Pool("Terminal-v0", 1, backend=backend, tasks=[task], policy_file=policy) as pool:
        (env := pool.acquire()).reset()
        observation = env.step(f"{GET}\nget {site.url}/; get {other.url}/; touch /opt/x")[0]
    assert observation.startswith("200\n403\n")
    assert "Read-only" in observation
    assert other.requests == []


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_the_guests_own_servers_stay_its_own(backend, site, closing):
    (site.folder / "page").write_text("host\n")
    allowed = [f"{host}:{site.port}" for host in ("127.0.0.1", "localhost", "[::1]")]
    box = closing(agentenv.Sandbox("python", backend=backend, allowed_domains=allowed))
    box.run("echo guest >page; python -m http.server -b :: 8123 >/dev/null 2>&1 &")
    box.run("until tcp 8123 2>&-; do sleep 0.1; done", AMPLE)
    hosts = ["0.0.0.0", "127.0.0.1", "localhost", "[::1]", "$HOSTNAME"]
    urls = " ".join([*(f"http://{host}:8123/page" for host in hosts), f"{site.url}/page"])
    assert box.run(f"curl -sS {urls}", AMPLE).output == "guest\n" * 5 + "host\n"
    assert box.run("curl -sS --proxytunnel localhost:8123/page", AMPLE).output == "guest\n"
    assert "not in allowed_domains" in box.run("curl -sS 127.0.0.1:8124", AMPLE).output
    assert site.requests == ["/page"]


def test_the_proxy_leads_back_to_the_guests_own_port(backend, site, closing):
    """The only server in a minimal guest is the proxy's own port, which refuses a plain request."""
    box = closing(agentenv.Sandbox(backend=backend, allowed_domains=[f"127.0.0.1:{site.port}"]))
    tries = f"get http://127.0.0.1:61080/; get http://127.0.0.1:1/; get {site.url}/"
    assert box.run(f"{GET}\n{tries}; echo $no_proxy").output == (
        "400\n403\n200\nlocalhost,::1,0.0.0.0\n"
    )


def publish_packages(folder):
    """A wheel, an apt repository and a git repository."""
    (folder / "simple/greeting").mkdir(parents=True)
    with zipfile.ZipFile(folder / "simple/greeting/greeting-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "print('from pip')")
        wheel.writestr(
            "greeting-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n"
        )
        wheel.writestr("greeting-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("greeting-1.dist-info/RECORD", "")
    control = "Package: greeting\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: -\n"
    write_files(
        folder,
        {
            "deb/DEBIAN/control": control,
            "deb/opt/greeting": "from apt\n",
            "work/greeting": "from git\n",
        },
    )
    script = """
        dpkg-deb --root-owner-group --build deb greeting.deb
        git -C work init -q && git -C work add .
        git -C work -c user.name=- -c user.email=- commit -qm -
        git clone -q --bare work repo.git && git -C repo.git update-server-info
        openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost -keyout key -out cert
    """
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True, capture_output=True)
    deb = (folder / "greeting.deb").read_bytes()
    facts = f"Filename: greeting.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    write_files(folder, {"Packages": control + facts, "large": os.urandom(3 << 20)})


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.heavy_when_emulated
def test_curl_pip_apt_and_git_go_through_it(backend, site, closing):
    publish_packages(site.folder)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(site.folder / "cert", site.folder / "key")
    secure, closed = closing(Site(site.folder, tls)), closing(Site(site.folder))
    allowed = [
        f"{host}:{each.port}" for host in ("localhost", "127.0.0.1") for each in (site, secure)
    ]
    box = closing(agentenv.Sandbox("python", backend=backend, allowed_domains=allowed))
    box.write("cert", (site.folder / "cert").read_bytes())
    digest = hashlib.sha256((site.folder / "large").read_bytes()).hexdigest()
    apt = "apt-get -qq -o Dir::Etc::SourceList=/app/list"

    for command, expected in [
        (f"curl -sS --cacert cert https://localhost:{secure.port}/large | sha256sum", digest),
        (f"curl -sS {closed.url}/", "not in allowed_domains"),
        (f"git clone -q {site.url}/repo.git && cat repo/greeting", "from git"),
        (f"pip install -q -i {site.url}/simple greeting && python -m greeting", "from pip"),
        (
            f"echo 'deb [trusted=yes] {site.url} ./' >list; {apt} update && "
            f"{apt} install greeting && cat /opt/greeting",
            "from apt",
        ),
    ]:
        assert expected in box.run(command, 3 * AMPLE).output
    assert closed.requests == []


def test_a_refusal_names_a_time_out_and_its_record_has_the_facts(site, monkeypatch, caplog):
    monkeypatch.setattr(proxy, "_CONNECT_TIMEOUT", 0)
    with agentenv.Sandbox(backend="namespace", allowed_domains=[f"127.0.0.1:{site.port}"]) as box:
        assert box.run(f"{GET}\nget {site.url}/", AMPLE).output == "502\n"
    (record,) = caplog.records
    assert (record.host, record.port, record.phase) == ("127.0.0.1", site.port, "agent")
    assert record.getMessage().endswith("cannot reach it: timed out")
