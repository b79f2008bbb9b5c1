"""Many episodes, while machines are killed at random. Every result is checked, and usage watched.

python -m bench.soak BACKEND RESETS
"""

import collections
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress

import psutil

import agentenv
from agentenv._host.storage import cache_directory
from agentenv.machines.provisioning.idle import IDLE_SECONDS
from agentenv.machines.usage import available_memory, machine_metrics
from bench.support import disk_use

KILL_EVERY = 50  # episodes, on average
TIMEOUT = 300

# A reward of 1 needs this episode's own start, and no trace of an earlier one on its machine.
TASKS = [
    agentenv.Task(
        "", setup="echo $AGENTENV_SEED >seed", verify='test "$ANSWER" = $AGENTENV_SEED', name="a"
    ),
    agentenv.Task("", reward=lambda outcome: outcome.answer == str(outcome.seed), name="b"),
]
ACTION = """
test -e seed || echo {seed} >seed; cat seed
submit $(<seed) $litter $(ls {{.,/tmp,/dev/shm}}/litter 2>&-; grep -l sleep /proc/[0-9]*/comm 2>&-)
litter=1; touch {{.,/tmp,/dev/shm}}/litter; sleep 999 &
"""


def usage(temporary: str) -> dict[str, float]:
    me = psutil.Process()
    return {
        "trainer MiB": me.memory_info().rss / 2**20,
        "host free MiB": available_memory() / 2**20,
        "descriptors": me.num_fds(),
        "processes": len(me.children(recursive=True)),
        "disk MiB": disk_use(cache_directory(), temporary) / 2**20,
    }


def kill_one(rng: random.Random) -> None:
    """Any machine: one that plays, a spare, or one that is being set up."""
    with suppress(OSError, IndexError):
        signal.pidfd_send_signal(
            rng.choice(list(machine_metrics._seen)).process.pidfd, signal.SIGKILL
        )


def machine_of(envs, row: int) -> int:
    """Its pid, which the host may use again."""
    machine = envs.unwrapped._engine._slots[row].episode.future.machine
    return machine.process.pid if machine else 0


def play(
    envs, count: int, rng: random.Random, tally: collections.Counter, machines: set[int]
) -> None:
    """Every env is between episodes before and after."""
    started, seeds = min(count, envs.num_envs), {}
    envs.send([None] * started, range(started))
    ended = 0
    while ended < count:
        texts, rewards, terminated, truncated, info = envs.recv(timeout=TIMEOUT)
        assert texts, "Nothing came: this is a hang."
        actions = {}
        for at, row in enumerate(info["env_id"].tolist()):
            if row not in seeds:
                seeds[row], actions[row] = info["seed"][at], ACTION.format(seed=info["seed"][at])
                machines.add(machine_of(envs, row))
                continue
            seed, ended = seeds.pop(row), ended + 1
            if truncated[at]:
                assert (rewards[at], bool(info["error"][at])) == (0, True), info
                tally[info["failure_reason"][at]] += 1
            else:
                assert (texts[at], rewards[at], terminated[at]) == (f"{seed}\n", 1, True), info
                tally["right"] += 1
            if started < count:
                started, actions[row] = started + 1, None
        envs.send(list(actions.values()), list(actions))
        if rng.random() < len(texts) / 2 / KILL_EVERY:
            kill_one(rng)
            tally["kills"] += 1


def main(backend: str, resets: int) -> None:
    size, settling = (16, 2 * IDLE_SECONDS) if backend == "namespace" else (4, 10)
    rng, tally, samples = random.Random(0), collections.Counter(), []
    machines: set[int] = set()
    options = {"backend": backend, "tasks": TASKS, "step_timeout": TIMEOUT}
    with tempfile.TemporaryDirectory() as temporary:
        tempfile.tempdir = temporary
        with agentenv.make_vec("Terminal-v0", size, **options) as envs:
            envs.reset(seed=0)
            envs.step(["submit"] * size)
            start = time.monotonic()
            for tenth in range(1, 11):
                play(envs, resets // 10, rng, tally, machines)
                time.sleep(settling)
                samples.append(usage(temporary))
                figures = ", ".join(f"{name} {value:,.1f}" for name, value in samples[-1].items())
                print(f"{tenth * resets // 10:>7,} resets: {figures}", flush=True)
        assert (os.listdir(temporary), psutil.Process().children()) == ([], [])
    print(f"{backend}, in {time.monotonic() - start:.0f} s: {dict(tally)}")
    print(f"They ran on about {len(machines):,} machines.")

    assert tally.total() - 2 * tally["kills"] <= tally["right"], (
        "There were more faults than kills."
    )
    # A sample may or may not catch the one Firecracker process that is started ahead.
    ahead = backend == "firecracker"
    slacks = {"trainer MiB": 0, "descriptors": 2 * ahead, "processes": ahead, "disk MiB": 0}
    for name, slack in slacks.items():
        early, late = (max(sample[name] for sample in part) for part in (samples[:3], samples[-3:]))
        assert late <= early * 1.05 + slack, f"{name} grew"


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
