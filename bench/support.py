"""What the benchmarks share."""

import os
import subprocess
import time
from contextlib import ExitStack, closing

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import agentenv
from bench.baselines.bubblewrap import BubblewrapEnv

EMULATED = "EMULATED_HOST" in os.environ

# The baselines have no tasks, so ours has nothing to set up. Nobody trains without a verifier.
TASK = agentenv.Task("", verify='test "$ANSWER" = yes')
PLAIN = {"tasks": [TASK], "max_episode_steps": None, "step_timeout": 60}


def think(backend):
    """Stands for the trainer's own work, in which spares get ready and the dead are cleared."""
    time.sleep(1.5 if EMULATED else 0.2 if backend == "firecracker" else 0.03)


def repetitions():
    """Enough for a p99, except under emulation, where that would take hours."""
    return 3 if EMULATED else 100


def builtin_task(name):
    return next(task for task in agentenv.builtin_tasks() if task.name == name)


def disk_use(*arguments):
    """In another process: walking a large cache would swell the memory that is measured."""
    listed = subprocess.run(["du", "-scB1", *arguments], capture_output=True, check=False)
    return int(listed.stdout.split()[-2])


def vector_env(system, size, **options):
    options = {"backend": "namespace"} | PLAIN | options
    if system == "agentenv":
        return agentenv.make_vec("Terminal-v0", size, **options)
    if system == "ray":
        from agentenv import distributed

        return distributed.make_vec("Terminal-v0", size, **options)
    if system == "bubblewrap-sync":
        return closing(SyncVectorEnv([BubblewrapEnv] * size))
    return closing(AsyncVectorEnv([BubblewrapEnv] * size, shared_memory=False))


def spares_of(envs):
    """Their futures. A baseline has none, and Ray's are in another process."""
    slots = envs.unwrapped._engine._slots if hasattr(envs.unwrapped, "_engine") else []
    return [spare.future for slot in slots for spare in slot.spares]


def settle(envs, seconds=0.5):
    """Waits for the spares, and then for what has no future, such as tearing down."""
    for spare in spares_of(envs):
        spare.result()
    time.sleep(seconds)


def time_starts(benchmark, start, count, backend="firecracker", warmups=1):
    """Times `start(stack)`. What it puts on the stack is torn down off the clock."""
    with ExitStack() as stack:

        def setup():
            stack.close()
            think(backend)

        benchmark.pedantic(lambda: start(stack), setup=setup, rounds=count, warmup_rounds=warmups)


def time_slow_starts(benchmark, start, backend="firecracker"):
    """Under emulation each takes ten seconds or more, so a round has one."""
    count, warmups = (1, 0) if EMULATED else (34, 1)
    time_starts(benchmark, start, count, backend, warmups)
