"""What a Compose file means. The expected values are those of `docker-compose config`."""

import pickle
import signal
from pathlib import Path

import pytest

from agentenv.images.build_name import Build, name_of
from agentenv.tasks.compose.reading import read_compose
from agentenv.tasks.containers import Container, Endpoint, Volume

SAMPLE = Path(__file__).resolve().with_name("sample")


@pytest.fixture(scope="module")
def sample():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AGENTENV_SHARED_VARIABLES", raising=False)
        return read_compose([SAMPLE / "compose.yaml"])


def read(folder, *texts, **options):
    paths = [folder / f"{number}.yaml" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    return read_compose(paths, **options)


def test_services_follow_their_dependencies(sample):
    order = list(sample)
    assert "debug" not in order
    for name, container in sample.items():
        assert set(container.depends_on) <= set(order[: order.index(name)])
    assert pickle.loads(pickle.dumps(sample)) == sample


def test_keys_become_fields(sample):
    assert sample["main"] == Container(
        image=str(SAMPLE / "Dockerfile"),
        command=("sleep", "infinity"),
        user="1000:1000",
        workdir="/work",
        hostname="box",
        has_init=True,
        depends_on={"db": "healthy", "setup": "completed", "cache": "started"},
        stop_signal=signal.SIGINT,
        stop_timeout=90,
        volumes=(
            Volume(SAMPLE / "data", "/data", True),
            Volume("bind:missing", "/out"),
            Volume("anonymous:main:/scratch", "/scratch"),
            Volume("store", "/store", True),
            Volume(b"dotenv $x", "/inline", True),
            Volume(SAMPLE / "data/note.txt", "/etc/note", True),
            Volume(b"dotenv", "/run/secrets/token", True),
        ),
        tmpfs=("/run", "/fast"),
        is_read_only=True,
        shm_mib=1024,
        networks={"default": Endpoint(), "back": Endpoint(is_internal=True)},
        extra_hosts={"a": "10.0.0.1", "b": "10.0.0.2"},
        mem_size_mib=256,
        cpus=0.5,
        dropped_capabilities=(1 << 41) - 1 - (1 << 5) - (1 << 19),
        no_new_privileges=True,
        sysctls={"net.core.somaxconn": "1024"},
    )
    assert sample["db"] == Container(
        image="python:latest",
        health=("/bin/sh", "-c", "pg_isready -U $USER"),
        probe_timeout=0.5,
        timeout=2 + 3 * 64,
        restart="always",
        volumes=(Volume("store", "/var/lib/db"), Volume("anonymous:db:/lent", "/lent")),
        networks={"back": Endpoint(("sql", "the-db", "database"), "10.5.0.5", True)},
        mem_size_mib=512,
        cpus=2,
    )
    build = Build(SAMPLE / "app/server.docker", "run", SAMPLE, {"V": "dotenv", "Q": "a&b #/../c"})
    assert sample["setup"] == Container(
        image=name_of(build),
        entrypoint=(),
        depends_on={"db": "started"},
        health=(),
        timeout=600,
        restart="on-failure",
        volumes=tuple(each._replace(is_read_only=True) for each in sample["db"].volumes),
        networks={},
        network_of="db",
    )
    assert sample["scalars"].networks == {}
    assert sample["interpolated"].networks == {"bridge": Endpoint()}


def test_a_service_extends_one_of_another_folder(sample):
    assert sample["cache"] == Container(
        image="redis:7",
        command=("a", 'b " $x \n', "c d", "e\\f", "", "$(g h)"),
        env={"A": "1", "B": "2"},
        health=("new",),
        timeout=93,
        volumes=(Volume(SAMPLE / "shared", "/shared", True), Volume(SAMPLE / "data", "/data")),
        dropped_capabilities=0b100001,
    )


def test_scalars_are_printed_as_go_prints_them(sample):
    values = "1.1 493 1000 yes 31 1000 12:30 true 89 1e+21 1.234567e+06 1e-05 = off dotenv"
    names = [*"abcdefghijklm", "on", "V"]
    assert sample["scalars"].env == dict(zip(names, values.split(), strict=True))


def test_interpolation(sample):
    assert sample["interpolated"].env == {
        "a": "dotenv dotenvx $V $ $1 .",
        "b": "d  d",
        "c": " d  d",
        "d": "dotenv dotenv ",
        "e": "{a}b ab} $x",
        "f": '{"a":{"b":1}} dotenv',
        "dotenv": "name",
    }


def test_env_files(sample):
    assert sample["filed"].env == {
        "A": "second",
        "B": 'dq plain plainx \n $A $A " \\ \\q',
        "C": "sq $A ${A} \\n ' x",
        "D": "plain-dd",
        "E": "a#b",
        "G": "own",
        "H": "spaced  out",
        "I": "yamlish",
        "J": "two\nlines",
        "K": "pa$word\\n",
        "L": "a#b",
        "V": "file",
        "W": "dotenv",
    }


def test_only_shared_variables_of_the_host_are_seen(tmp_path, monkeypatch):
    for name in "ABCD":
        monkeypatch.setenv(name, "host")
    monkeypatch.setenv("AGENTENV_SHARED_VARIABLES", "A,B")
    (tmp_path / ".env").write_text("A=file\nB=file\nC=file\nE=$D")
    text = "services: {s: {image: x, environment: [A, B, C, D, E, F=$A $B $C $D]}}"
    with pytest.warns(UserWarning, match="the host's D only if"):
        env = read(tmp_path, text, variables={"A": "given"})["s"].env
    assert env == {"A": "given", "B": "host", "C": "file", "E": "", "F": "given host file "}


def test_files_merge_over_the_base(tmp_path):
    (tmp_path / "Dockerfile.a").touch()
    main = {"build": {"context": "${DIR}"}, "command": ["sleep", "1"], "entrypoint": ["sh"]}
    first = """services: {main: {build: {dockerfile: Dockerfile.a}, environment: [A=1, B=1],
        tmpfs: /a, volumes: ["/etc:/x", "$HOST_AGENT_LOGS_PATH:/logs"], privileged: true}}"""
    second = """services: {main: {command: [cat], entrypoint: null, environment: {B: 2},
        tmpfs: [/b], volumes: [".:/x"], privileged: false}}"""
    variables = {"DIR": str(tmp_path), "HOST_AGENT_LOGS_PATH": "/harbor/logs/agent"}
    found = read(tmp_path, first, second, base={"services": {"main": main}}, variables=variables)
    assert found["main"] == Container(
        image=str(tmp_path / "Dockerfile.a"),
        command=("cat",),
        env={"A": "1", "B": "2"},
        tmpfs=("/a", "/b"),
        volumes=(Volume(tmp_path, "/x"), Volume("/harbor/logs/agent", "/logs")),
    )


def test_a_missing_dockerfile_leaves_the_image(tmp_path):
    found = read(tmp_path, "services: {a: {build: ., image: x}, b: {build: .}}")
    assert (found["a"].image, found["b"].image) == ("x", "")


def test_volumes_of_one_name_are_one(tmp_path):
    text = """services: {s: {image: x, volumes: [aa:/a, bb:/b]}}
volumes: {aa: {name: same}, bb: {name: same}}"""
    assert [each.source for each in read(tmp_path, text)["s"].volumes] == ["aa", "aa"]


def test_a_path_may_leave_the_project_but_not_the_root(tmp_path):
    (folder := tmp_path / "environment").mkdir()
    found = read(folder, "services: {s: {image: x, volumes: ['..:/task']}}", root=tmp_path)
    assert found["s"].volumes == (Volume(tmp_path, "/task"),)
