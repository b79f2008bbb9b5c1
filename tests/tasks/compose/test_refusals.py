"""What a Compose file may not say, and how the error names it."""

import json
import re
from pathlib import Path

import pytest

from agentenv.errors import ArgumentError
from agentenv.tasks.compose import privileges
from agentenv.tasks.compose.reading import read_compose

HOST = ".*would reach the host"
DECLARED = """
volumes: {ext: {external: true}, opts: {driver_opts: {o: bind}}, ok: }
networks: {ext: {external: true}, lan: {driver: macvlan}}
secrets: {out: {file: ../outside/file}, unset: {environment: UNSET}}
"""


@pytest.fixture
def path(tmp_path):
    for name in ("task", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "outside/file").write_text("A=1")
    (tmp_path / "task/link").symlink_to("../outside")
    (tmp_path / "task/bad.env").write_text("A=1\nB='open")
    (tmp_path / "task/doubling.env").write_text("A=x\n" + "A=$A$A\n" * 60)
    return tmp_path / "task/compose.yaml"


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("privileged: true", f"privileged{HOST}"),
        ("devices: [/dev/x]", f"devices{HOST}"),
        ("gpus: all", f"gpus{HOST}"),
        *[(f"{k}: host", k + HOST) for k in ("network_mode", "pid", "ipc", "uts", "cgroup")],
        ("userns_mode: host", f"userns_mode{HOST}"),
        ("volumes: ['../outside:/x']", f"volumes{HOST}"),
        ("volumes: ['./link/file:/x']", f"volumes{HOST}"),
        ("volumes: ['~/x:/x']", f"volumes{HOST}"),
        ("volumes: [ext:/x]", f"volumes: ext: external{HOST}"),
        ("volumes: [opts:/x]", f"volumes: opts: driver_opts{HOST}"),
        ("volumes_from: [container:x]", f"volumes_from{HOST}"),
        ("networks: [ext]", f"networks: ext: external{HOST}"),
        ("networks: [lan]", f"networks: lan: the driver macvlan{HOST}"),
        ("env_file: link/file", f"env_file{HOST}"),
        ("secrets: [out]", f"secrets{HOST}"),
        ("build: link", f"build{HOST}"),
        ("build: {dockerfile: link/file}", f"build{HOST}"),
        ("build: {ssh: [default]}", f"build: ssh{HOST}"),
        ("extends: {file: link/a.yaml, service: a}", f"extends{HOST}"),
        ("extra_hosts: [a:host-gateway]", f"extra_hosts{HOST}"),
        ("sysctls: [vm.swappiness=1]", f"sysctls: vm.swappiness{HOST}"),
        ("deploy: {resources: {reservations: {devices: [{count: 1}]}}}", f"deploy.*devices{HOST}"),
        ("build: {secrets: [a]}", "build: secrets is not supported"),
        ("build: {dockerfile: a.toml}", "build: a dockerfile whose name ends in .toml"),
        ("build: 'https://example.test/a.git'", "build: the remote context"),
        ("cap_add: [NET_ADMIN, CHOWN]", "cap_add: NET_ADMIN is not supported"),
        ("cap_drop: [CHOWM]", "cap_drop: .*did you mean 'CHOWN'"),
        ("security_opt: [seccomp=a.json]", "security_opt: seccomp=a.json"),
        ("ulimits: {stack: 1}", "ulimits: stack"),
        ("ulimits: {core: -1}", "ulimits: core"),
        ("ulimits: {nofile: {soft: 64, hard: 4096}}", "ulimits: nofile below 1024"),
        ("ulimits: {nofile: -1, nproc: 20}", "ulimits: nproc below 1024"),
        ("restart: 'on-failure:-3'", "restart: the limit"),
        ("scale: 0", "scale: 0 replicas"),
        ("deploy: {replicas: 2}", "deploy: 2 replicas"),
        ("platform: windows/amd64", "platform"),
        ("tty: true", "tty"),
        ("tmpfs: ['/x:size=50%']", "tmpfs: the tmpfs option size=50%"),
        ("volumes: [ok:/x:nocopy]", "volumes: nocopy"),
        ("volumes: [other:/x]", "volumes: 'other' is not declared"),
        ("volumes: [ok:x]", "volumes: the target 'x'"),
        ("secrets: [unset]", "secrets: unset has no file"),
        ("comand: x", "Unknown key 'comand'.*did you mean 'command'"),
        ("healthcheck: {retrys: 1}", "healthcheck: .*did you mean 'retries'"),
        ("healthcheck: {test: [curl]}", "healthcheck: test must be"),
        ("healthcheck: {interval: 5}", "healthcheck: 5 is not a duration"),
        ("mem_limit: lots", "mem_limit: 'lots' is not a size"),
        ("command: a 'b", "command: .*stray '"),
        ("env_file: bad.env", "env_file: .*line 2"),
        ("env_file: doubling.env", "env_file: .*over 16 MiB"),
        ("env_file: absent", "env_file: .*No such file"),
        ("depends_on: [dbb]", "depends_on: Unknown service 'dbb'; did you mean 'db'"),
        ("depends_on: [idle]", "depends_on: idle has profiles"),
        ("network_mode: none, networks: [default]", "network_mode cannot go with networks"),
        ("extends: s", "extends forms a cycle"),
    ],
)
def test_a_key_is_refused_by_name(path, keys, complaint):
    others = "db: {image: x}, idle: {image: x, profiles: [p]}"
    path.write_text(f"services: {{{others}, s: {{image: x, {keys}}}}}{DECLARED}")
    with pytest.raises(ArgumentError, match=f"^{re.escape(str(path))}: service s: {complaint}"):
        read_compose([path])


@pytest.mark.parametrize(
    ("services", "complaint"),
    [
        ({"a": {"links": ["b"]}, "b": {"volumes_from": ["a"]}}, "each other: a -> b -> a"),
        ({f"s{n}": {} for n in range(18)}, "18 services, and at most 17"),
        ({"a": {"volumes": [".:/x"]}, "b": {"volumes": ["./in:/x"]}}, "b writes to .* service a"),
        ({"a": {"image": "./folder"}}, "service a: image: .*is a path"),
        ({"a": {"image": None}}, "service a: it has neither"),
        ({"a": {"user": "${U:?who}"}}, "a: user: the variable U is required: who"),
        ({"a": {"user": "${U"}}, "a: user: .*not valid interpolation"),
        ({"a": {"user": "${U:-" * 99 + "}" * 99}}, "nested over 16 deep"),
        ({"../a": {}}, "the name may have only"),
    ],
)
def test_a_project_is_refused_with_its_cause(path, services, complaint):
    path.write_text(json.dumps({"services": {k: {"image": "x"} | v for k, v in services.items()}}))
    with pytest.raises(ArgumentError, match=f"compose.yaml: .*{complaint}"):
        read_compose([path])


def test_a_dotenv_outside_the_task_is_refused(path):
    path.write_text("services: {}")
    path.with_name(".env").symlink_to("link/file")
    with pytest.raises(ArgumentError, match=rf"\.env{HOST}"):
        read_compose([path])


def test_the_capabilities_that_a_guest_keeps_can_be_added():
    header = (Path(__file__).parents[3] / "csrc/capabilities.h").read_text()
    kept = set(re.findall(r"CAPABILITY\(([A-Z_]+)\)", header))
    assert set(privileges._ADDABLE.split()) == kept | {
        "MKNOD",
        "SYS_PTRACE",
        "IPC_LOCK",
        "SYS_NICE",
    }
