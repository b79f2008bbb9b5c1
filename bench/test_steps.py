"""Steps, mostly on the namespace backend, where the cost is ours and not a hypervisor's."""

import random
import time

import pytest

import agentenv
from bench.support import EMULATED, settle, vector_env

SYSTEMS = ["agentenv", "bubblewrap-async", "bubblewrap-sync"]


def time_steps(benchmark, envs, command, batches, settle_seconds=0.5):
    actions = [command] * envs.num_envs
    envs.reset()
    assert not envs.step(actions)[4]["exit_code"].any()
    settle(envs, settle_seconds)

    def step():
        for _ in range(batches):
            envs.step(actions)

    cpu, count = time.process_time(), 3 if EMULATED else 10
    benchmark.pedantic(step, rounds=count)
    benchmark.extra_info["count"] = steps = batches * envs.num_envs
    benchmark.extra_info["trainer_cpu"] = (time.process_time() - cpu) / (count * steps)


@pytest.mark.parametrize("system", SYSTEMS)
def test_echo_steps(benchmark, system):
    with vector_env(system, 64) as envs:
        time_steps(benchmark, envs, "echo x", batches=32)


@pytest.mark.parametrize("system", SYSTEMS)
def test_ls_steps(benchmark, system):
    with vector_env(system, 64) as envs:
        time_steps(benchmark, envs, "ls /", batches=2)


@pytest.mark.parametrize("size", [16, 256])
def test_echo_steps_by_size(benchmark, size):
    with vector_env("agentenv", size) as envs:
        time_steps(benchmark, envs, "echo x", batches=2048 // size)


@pytest.mark.firecracker
def test_echo_steps_on_firecracker(benchmark):
    with vector_env("agentenv", 4, backend="firecracker") as envs:
        time_steps(benchmark, envs, "echo x", batches=16)


def test_round_trip(benchmark, backend):
    def run():
        assert box.run("echo x").output == "x\n"

    with agentenv.Sandbox(backend=backend) as box:
        benchmark.pedantic(run, rounds=100 if EMULATED else 2000, warmup_rounds=5)


@pytest.mark.parametrize("style", ["recv", "lockstep"])
def test_steps_with_stragglers(benchmark, style):
    size, steps, rng = 64, 64 * 40, random.Random(0)

    def commands(count):
        return ["sleep 0.1" if rng.random() < 0.1 else "echo x" for _ in range(count)]

    def lockstep():
        for _ in range(steps // size):
            envs.step(commands(size))

    def recv():
        envs.send(commands(size))
        sent, received = size, 0
        while received < steps:
            ready = envs.recv()[4]["env_id"]
            received += len(ready)
            again = ready[: steps - sent]
            envs.send(commands(len(again)), again)
            sent += len(again)

    with vector_env("agentenv", size) as envs:
        envs.reset()
        settle(envs)
        benchmark.pedantic({"recv": recv, "lockstep": lockstep}[style])
    benchmark.extra_info["count"] = steps
