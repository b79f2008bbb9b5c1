"""From nothing to a group in which every member's app has answered from its own database."""

import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

import agentenv
from agentenv.builder.options import BuildOptions
from agentenv.images import aliases
from agentenv.images.cache.draft import files_of
from agentenv.images.cache.folders import leasing
from agentenv.images.formats.archives import tar_chunks
from agentenv.sandbox.resolution.images import find_image
from bench import inputs
from bench.coding.systems import Docker
from bench.support import EMULATED, settle
from tests.images.registries import Repository, running_registry
from tests.support import has_only_loopback

GROUP_SIZE, ROWS, ROUNDS = 2 if EMULATED else 8, 10_000, 3
POLL = 0.25  # Seconds between Docker's health checks. More of them only slow it.

SCRIPT = "/docker-entrypoint-initdb.d/prices.sql"
SQL = f"CREATE TABLE prices AS SELECT n AS id, md5(n::text) FROM generate_series(1, {ROWS}) n;"
IMAGES = {"db": f"{inputs.SERVERS.parent}#postgres", "app": str(inputs.APP), "main": "minimal"}
HEALTH = {"db": "pg_isready -h localhost", "app": "bash -c 'echo >/dev/tcp/localhost/80'"}
ASK = r"exec 3<>/dev/tcp/app/80; printf 'GET / HTTP/1.0\r\n\r\n' >&3; tail -1 <&3"

TASK = agentenv.Task(
    "",
    services={
        "db": {
            "image": IMAGES["db"],
            "env": {"POSTGRES_PASSWORD": "secret"},
            "files": {SCRIPT: SQL},
            "health": HEALTH["db"],
            "timeout": 600,
        },
        "app": {"image": IMAGES["app"], "health": HEALTH["app"], "timeout": 600},
    },
    verify=f'test "$({ASK})" = {ROWS}',
    limits={"mem_size_mib": 512},
)


@pytest.fixture(scope="module", autouse=True)
def servers(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGENTENV_ALIASES", str(tmp_path_factory.mktemp("aliases") / "aliases.toml"))
        aliases.set_alias("servers", str(inputs.SERVERS))
        yield


def time_resets(benchmark, backend, has_spares):
    options = {"tasks": [TASK], "group_size": GROUP_SIZE, "warm_spares": has_spares}
    with agentenv.make_vec("Terminal-v0", GROUP_SIZE, backend=backend, **options) as envs:

        def reset():
            envs.reset()
            assert envs.step([ASK] * GROUP_SIZE)[0] == (str(ROWS),) * GROUP_SIZE

        reset()  # It initialises the database.
        benchmark.pedantic(reset, setup=lambda: settle(envs), rounds=ROUNDS)


def test_group_with_database(benchmark, backend):
    time_resets(benchmark, backend, has_spares=False)


def test_warm_group_with_database(benchmark):
    time_resets(benchmark, "namespace", has_spares=True)


@pytest.fixture(scope="module")
def docker(tmp_path_factory):
    """It has the same images, by the names of the containers."""
    if os.geteuid() or not (has_only_loopback() and inputs.DOCKER.exists()):
        pytest.skip("Docker needs root, tools/loopback-only and `python -m bench.inputs`.")
    folder = tmp_path_factory.mktemp("registry")
    with closing(Docker()) as docker, running_registry(folder) as address, leasing():
        repository, archive = Repository(address), folder / "layer.tar"
        for name, source in IMAGES.items():
            image = find_image(source, BuildOptions("namespace"))
            with archive.open("wb") as file:
                file.writelines(tar_chunks(files_of(image)))
            settings = image.settings
            config = {"Env": settings.env, "Entrypoint": settings.entrypoint, "Cmd": settings.cmd}
            docker(
                "pull",
                pushed := repository.add_image(name, [repository.add_layer(archive)], config),
            )
            docker("tag", pushed, name)
        yield docker


class Containers:
    """One member's. They share a network with no way out, which spares Docker its bridges."""

    def __init__(self, docker, removals):
        self._docker, self._removals = docker, removals

    def run(self, *words, health=""):
        self._docker("run", "-d", "--name", name := secrets.token_hex(8), *words)
        self._removals.callback(self._docker, "rm", "-f", name)
        if health:
            self._docker("exec", name, "sh", "-c", f"until {health}; do sleep {POLL}; done")
        return name

    def run_database(self, image, script):
        hosts = "--add-host", "db:127.0.0.1", "--add-host", "app:127.0.0.1"
        settings = "-e", "POSTGRES_PASSWORD=secret", "-v", f"{script}:{SCRIPT}"
        return self.run("--network", "none", *hosts, *settings, image, health=HEALTH["db"])

    def start(self, image, script):
        network = "--network", f"container:{self.run_database(image, script)}"
        self.run(*network, "app", health=HEALTH["app"])
        main = self.run(*network, "main", "sleep", "2h")
        assert self._docker("exec", main, "bash", "-c", ASK).stdout == str(ROWS)


@pytest.mark.parametrize("image", ["db", "committed"])
def test_group_in_docker(benchmark, docker, image, tmp_path):
    """`committed` has its data already, as a careful user would arrange."""
    (script := tmp_path / "prices.sql").write_text(SQL)
    with ExitStack() as removals, ThreadPoolExecutor(GROUP_SIZE) as members:
        containers = Containers(docker, removals)
        if image == "committed":
            docker("stop", name := containers.run_database("db", script))
            docker("commit", name, image)

        def start():
            list(members.map(containers.start, [image] * GROUP_SIZE, [script] * GROUP_SIZE))

        benchmark.pedantic(start, setup=removals.close, rounds=ROUNDS)
