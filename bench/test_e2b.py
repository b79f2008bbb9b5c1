"""The E2B server on `namespace`, through the official SDK, with the template `base`."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, nullcontext

import psutil
import pytest

import agentenv
from bench.support import PLAIN, think, time_starts
from tests.distributed.nodes import cluster
from tests.integrations.e2b.servers import Server
from tests.support import has_only_loopback

LIVE, BUSY, TURNS = 500, 100, 10
LARGE = 64 << 20


@pytest.fixture
def e2b():
    return pytest.importorskip("e2b")


@pytest.fixture
def serving(monkeypatch):
    @contextmanager
    def serving(*argv):
        with subprocess.Popen([sys.executable, "-m", *argv], stdout=subprocess.PIPE) as server:
            try:
                said = json.loads(server.stdout.readline())
                monkeypatch.setenv("E2B_API_URL", said["url"])
                monkeypatch.setenv("E2B_SANDBOX_URL", said["url"])
                monkeypatch.setenv("E2B_API_KEY", said["api_key"])
                yield psutil.Process(server.pid)
            finally:
                server.terminate()

    return serving


@pytest.fixture
def server(serving, tmp_path):
    flags = ["--backend", "namespace", "--port", "0", "--state", tmp_path, "--json"]
    with serving("agentenv", "serve", "--api", "e2b", *flags) as process:
        yield process


def first_command(e2b, stack):
    stack.callback((sandbox := e2b.Sandbox.create()).kill)
    assert sandbox.commands.run("echo x").stdout == "x\n"


def test_e2b_first_command(benchmark, e2b, server):
    time_starts(benchmark, lambda stack: first_command(e2b, stack), 100, "namespace", warmups=5)


def test_e2b_first_command_on_a_stub(benchmark, e2b, serving):
    """The reset is the fastest that we have: with a warm spare, to a first command's reply."""
    with serving("bench.baselines.e2b_stub"):
        time_starts(benchmark, lambda stack: first_command(e2b, stack), 100, "namespace", warmups=5)
    resets = []
    with agentenv.make("Terminal-v0", backend="namespace", image="e2b", **PLAIN) as env:
        for _ in range(100):
            think("namespace")
            start = time.perf_counter()
            env.reset()
            assert env.step("echo x")[0] == "x\n"
            resets.append(time.perf_counter() - start)
    benchmark.extra_info["allowance"] = 2 * benchmark.stats["median"] + statistics.median(resets)


def test_e2b_whole_lives(benchmark, e2b, server):
    def live():
        for _ in range(100):
            with ExitStack() as stack:
                first_command(e2b, stack)

    benchmark.pedantic(live, rounds=3)
    benchmark.extra_info["count"] = 100


@pytest.fixture(scope="module", params=["host", "ray"])
def either_server(request, tmp_path_factory):
    """On this host, or on three Ray nodes in its network namespaces."""
    if request.param == "ray" and not has_only_loopback():
        pytest.skip("Ray runs under tools/loopback-only.")
    with (
        cluster(3) if request.param == "ray" else nullcontext() as nodes,
        Server(tmp_path_factory.mktemp("state"), nodes=nodes) as server,
    ):
        yield server


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", ["create", "command", "write", "read"])
def test_e2b_call(benchmark, e2b, either_server, monkeypatch, call):
    for name, value in either_server.variables.items():
        monkeypatch.setenv(name, value)
    with ExitStack() as stack:

        def create():
            stack.callback((sandbox := e2b.Sandbox.create()).kill)
            return sandbox

        (sandbox := create()).files.write("large", data := os.urandom(LARGE))
        run, rounds = {
            "create": (create, 60),
            "command": (lambda: sandbox.commands.run("true"), 100),
            "write": (lambda: sandbox.files.write("large", data), 5),
            "read": (lambda: sandbox.files.read("large", format="bytes"), 5),
        }[call]
        benchmark.pedantic(run, setup=lambda: think("namespace"), rounds=rounds, warmup_rounds=1)


def test_e2b_crowd(benchmark, e2b, server):
    """Each client takes its sandboxes in turn, and replaces one in each round. Any error fails it.

    The server's memory is read after each round, and its growth counts from the second.
    """
    sizes, free = [], psutil.virtual_memory().available

    async def create_share():
        return [await e2b.AsyncSandbox.create(timeout=3600) for _ in range(LIVE // BUSY)]

    async def work(share):
        await share.pop(0).kill()
        share.append(await e2b.AsyncSandbox.create(timeout=3600))
        for turn in range(TURNS):
            sandbox = share[turn % len(share)]
            await sandbox.files.write("word", word := f"{sandbox.sandbox_id} {turn}")
            assert (await sandbox.commands.run("cat word")).stdout == word
            assert await sandbox.files.read("word") == word

    async def together(jobs):
        return await asyncio.gather(*jobs)

    def one_round():
        runner.run(together(map(work, shares)))
        sizes.append(server.memory_info().rss)

    with asyncio.Runner() as runner:
        shares = runner.run(together(create_share() for _ in range(BUSY)))
        benchmark.pedantic(one_round, rounds=10, warmup_rounds=2)
        assert len(e2b.Sandbox.list(limit=1000).next_items()) == LIVE
    benchmark.extra_info |= {
        "count": BUSY * (2 + 3 * TURNS),
        "growth": max(sizes[1:]) - sizes[1],
        "memory": (free - psutil.virtual_memory().available) / LIVE,
    }
