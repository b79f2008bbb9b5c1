"""Resets. Each is timed to the reply of the new machine's first command."""

import itertools
import os
from contextlib import closing

import pytest

import agentenv
from agentenv._core import lib
from agentenv._host.config import VmConfig
from agentenv._host.storage import path_of
from agentenv.images.cache.folders import leasing
from agentenv.images.cache.layer import disk_of
from agentenv.machines.firecracker import template
from agentenv.machines.firecracker.devices import drive, guest_paths
from agentenv.machines.firecracker.host import find_firecracker, find_kernel
from agentenv.machines.firecracker.launcher import FirecrackerLauncher
from agentenv.sandbox.resolution.machines import resolve
from bench.baselines.bubblewrap import BubblewrapEnv
from bench.baselines.plain_firecracker import PlainMachine
from bench.support import (
    EMULATED,
    PLAIN,
    builtin_task,
    repetitions,
    settle,
    spares_of,
    think,
    time_slow_starts,
    time_starts,
    vector_env,
)


def time_resets(benchmark, env, backend, seeds=None):
    def reset():
        env.reset(seed=next(seeds) if seeds else None)
        assert env.step("echo x")[0] == "x\n"

    with env:
        benchmark.pedantic(
            reset, setup=lambda: think(backend), rounds=repetitions(), warmup_rounds=2
        )


def test_warm_reset(benchmark, backend):
    time_resets(benchmark, agentenv.make("Terminal-v0", backend=backend, **PLAIN), backend)


def test_reset_with_no_spare(benchmark, backend):
    env = agentenv.make("Terminal-v0", backend=backend, warm_spares=False, **PLAIN)
    time_resets(benchmark, env, backend)


def test_reset_with_an_unexpected_seed(benchmark, backend):
    env = agentenv.make("Terminal-v0", backend=backend, tasks=[builtin_task("sum-column")])
    time_resets(benchmark, env, backend, seeds=itertools.count())


def wait_for_spares(envs, trainer):
    spares = spares_of(envs)
    assert len(spares) == getattr(envs, "num_envs", 1)
    for spare in spares:
        while trainer == "busy" and not spare.done:
            continue
        spare.result()


@pytest.mark.parametrize("trainer", ["idle", "busy"])
def test_spare(benchmark, trainer):
    """From a reset until the next spare is ready, while the trainer sleeps or runs pure Python."""

    def make_spare():
        env.reset()
        wait_for_spares(env, trainer)

    with agentenv.make(
        "Terminal-v0", backend="namespace", tasks=[builtin_task("sum-column")]
    ) as env:
        benchmark.pedantic(make_spare, setup=lambda: think("namespace"), rounds=40, warmup_rounds=3)


@pytest.mark.parametrize("trainer", ["idle", "busy"])
def test_spares(benchmark, trainer):
    """The same for many envs, from when their reset returns."""
    size = 64

    def play_and_reset():
        assert envs.step(["echo x"] * size)[0] == ("x\n",) * size
        settle(envs, 0.2)
        envs.reset()

    with vector_env("agentenv", size) as envs:
        envs.reset()
        benchmark.pedantic(
            lambda: wait_for_spares(envs, trainer), setup=play_and_reset, rounds=5, warmup_rounds=1
        )


def test_step_after_thinking(benchmark, backend):
    """The floor of a warm reset: its first command alone, on a machine that sat idle as long."""
    with agentenv.make("Terminal-v0", backend=backend, **PLAIN) as env:
        env.reset()
        benchmark.pedantic(
            lambda: env.step("echo x"), setup=lambda: think(backend), rounds=repetitions()
        )


def test_reset_of_bubblewrap(benchmark):
    time_resets(benchmark, BubblewrapEnv(), "namespace")


@pytest.fixture
def launcher():
    with closing(FirecrackerLauncher(resolve(VmConfig(backend="firecracker")))) as launcher:
        yield launcher


@pytest.mark.firecracker
def test_reset_of_the_plain_client(benchmark, launcher):
    state = launcher.clean_state()
    paths = [path_of(state.files[name]) for name in ("vmstate", "memory")]
    arguments = find_firecracker().path, *paths, launcher._disks_for(state)

    def start(stack):
        machine = stack.enter_context(closing(PlainMachine(*arguments)))
        assert machine.run("echo x") == "x\n"

    time_starts(benchmark, start, repetitions())


@pytest.mark.firecracker
def test_cold_boot(benchmark, launcher, tmp_path):
    template.write_boot_files(find_kernel(None), tmp_path)
    with leasing(launcher._lease):
        disks = {drive(at): disk_of(digest) for at, digest in enumerate(launcher.image.layers)}

    def start(stack):
        vmm = stack.enter_context(closing(launcher.start_vmm()))
        channel = stack.enter_context(closing(template.boot(vmm, launcher.spec, disks, tmp_path)))
        channel.require(lib.WIRE_ATTACH, guest_paths(list(disks), has_scratch=False))
        channel.require(lib.WIRE_START)
        assert channel.require(lib.WIRE_RUN, b"echo x").text == "x\n"

    time_slow_starts(benchmark, start)


def time_sustained_resets(benchmark, system, size, batches, **options):
    def reset_until_closed():
        for _ in range(batches):
            envs.reset()
            assert envs.step(["echo x"] * size)[0] == ("x\n",) * size
        envs.close()

    with vector_env(system, size, **options) as envs:
        benchmark.pedantic(reset_until_closed)
    benchmark.extra_info["count"] = size * batches


@pytest.mark.parametrize("system", ["agentenv", "bubblewrap-async"])
def test_sustained_resets(benchmark, system):
    time_sustained_resets(benchmark, system, 16, 60)


def test_sustained_resets_with_no_recycling(benchmark):
    time_sustained_resets(benchmark, "agentenv", 16, 60, recycle=False)


def test_sustained_resets_of_a_task(benchmark):
    time_sustained_resets(benchmark, "agentenv", 16, 30, tasks=[builtin_task("sum-column")])


@pytest.mark.firecracker
def test_sustained_resets_on_firecracker(benchmark):
    """With no spares, so that each machine is started on the clock, and no other is."""
    size, batches = (4, 3) if EMULATED else (4 * len(os.sched_getaffinity(0)), 30)
    options = {"backend": "firecracker", "warm_spares": False}
    time_sustained_resets(benchmark, "agentenv", size, batches, **options)
