"""Resets and forks. Each is timed to the reply of the new machine's first command."""

import itertools
from contextlib import ExitStack, closing

import pytest

import agentenv
from agentenv._core import lib
from agentenv._storage import path_of
from agentenv.backends.firecracker import template
from agentenv.backends.firecracker.host import find_firecracker, find_kernel
from agentenv.backends.firecracker.launcher import FirecrackerLauncher
from agentenv.config import VmConfig
from agentenv.resolution.machines import resolve
from bench.baselines.bubblewrap import BubblewrapEnv
from bench.baselines.plain_firecracker import PlainMachine
from bench.support import PLAIN, rounds, think, vector_env


def time_resets(benchmark, env, backend, seeds=None):
    def reset():
        env.reset(seed=next(seeds) if seeds else None)
        assert env.step("echo x")[0] == "x\n"

    with env:
        benchmark.pedantic(
            reset, setup=lambda: think(backend), rounds=rounds(backend), warmup_rounds=3
        )


def test_warm_reset(benchmark, backend):
    time_resets(benchmark, agentenv.make("Terminal-v0", backend=backend, **PLAIN), backend)


def test_reset_with_no_spare(benchmark, backend):
    env = agentenv.make("Terminal-v0", backend=backend, warm_spares=False, **PLAIN)
    time_resets(benchmark, env, backend)


def test_reset_with_an_unexpected_seed(benchmark, backend):
    task = next(task for task in agentenv.builtin_tasks() if task.name == "sum-column")
    env = agentenv.make("Terminal-v0", backend=backend, tasks=[task])
    time_resets(benchmark, env, backend, seeds=itertools.count())


@pytest.mark.parametrize("trainer", ["idle", "busy"])
def test_spare(benchmark, trainer):
    """From a reset until the next spare is ready, while the trainer sleeps or runs pure Python."""
    task = next(task for task in agentenv.builtin_tasks() if task.name == "sum-column")

    def make_spare():
        env.reset()
        spare = env.unwrapped._engine._slots[0].spare.future
        while trainer == "busy" and not spare.done:
            continue
        spare.result()

    with agentenv.make("Terminal-v0", backend="namespace", tasks=[task]) as env:
        benchmark.pedantic(
            make_spare, setup=lambda: think("namespace"), rounds=100, warmup_rounds=3
        )


def test_step_after_thinking(benchmark, backend):
    """The floor of a warm reset: its first command alone, on a machine that sat idle as long."""
    with agentenv.make("Terminal-v0", backend=backend, **PLAIN) as env:
        env.reset()
        benchmark.pedantic(
            lambda: env.step("echo x"), setup=lambda: think(backend), rounds=rounds(backend)
        )


def test_reset_of_bubblewrap(benchmark):
    time_resets(benchmark, BubblewrapEnv(), "namespace")


@pytest.fixture
def launcher():
    with closing(FirecrackerLauncher(resolve(VmConfig(backend="firecracker")))) as launcher:
        yield launcher


def time_starts(benchmark, start, count, backend="firecracker"):
    """Times `start(stack)`. What it puts on the stack is torn down off the clock."""
    with ExitStack() as stack:

        def setup():
            stack.close()
            think(backend)

        benchmark.pedantic(lambda: start(stack), setup=setup, rounds=count, warmup_rounds=1)


@pytest.mark.firecracker
def test_reset_of_the_plain_client(benchmark, launcher):
    state = launcher.clean_state()
    paths = [path_of(state.files[name]) for name in ("vmstate", "memory", "image")]

    def start(stack):
        machine = stack.enter_context(closing(PlainMachine(find_firecracker().path, *paths)))
        assert machine.run("echo x") == "x\n"

    time_starts(benchmark, start, rounds("firecracker"))


@pytest.mark.firecracker
def test_cold_boot(benchmark, launcher, tmp_path):
    template.write_boot_files(find_kernel(None), tmp_path)

    def start(stack):
        vmm = stack.enter_context(closing(launcher.start_vmm()))
        channel = stack.enter_context(closing(template.boot(vmm, launcher.spec, tmp_path, None)))
        channel.require(lib.WIRE_START)
        assert channel.require(lib.WIRE_RUN, b"echo x").text == "x\n"

    time_starts(benchmark, start, 5)


def test_fork_of_8(benchmark, backend):
    def fork(stack):
        for child in list(map(stack.enter_context, box.fork(8))):
            assert child.run("echo $word").output == "x\n"

    with agentenv.Sandbox(backend=backend) as box:
        box.run("word=x; seq 10000 >file")
        time_starts(benchmark, fork, rounds(backend) // 4, backend)
    benchmark.extra_info["count"] = 8


@pytest.mark.parametrize("system", ["agentenv", "bubblewrap-async"])
def test_sustained_resets(benchmark, system):
    size, batches = 16, 60

    def reset_until_closed(envs):
        for _ in range(batches):
            envs.reset()
            assert envs.step(["echo x"] * size)[0] == ("x\n",) * size
        envs.close()

    with ExitStack() as stack:

        def setup():
            return [stack.enter_context(vector_env(system, size))], {}

        benchmark.pedantic(reset_until_closed, setup=setup, rounds=5)
    benchmark.extra_info["count"] = size * batches
