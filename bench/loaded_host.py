"""Plays mixed tasks alone, and then with 32 busy episodes for each core, at the default limits.

Every reward must be the same both times.

python -m bench.loaded_host BACKEND EPISODES [ENVS]
"""

import collections
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import agentenv
from agentenv._host.config import Limits

EPISODES_PER_CORE = 32
REPEATS = 5  # of each problem on the loaded host

FIX_MEDIAN = Path(__file__).parents[1] / "examples/tasks/fix-median"
HARBOR_FILES = {
    "task.toml": '[agent]\ntimeout_sec = 10\n[environment]\ndocker_image = "agentenv/minimal"',
    "instruction.md": "Make /done.",
    "tests/test.sh": "#!/bin/bash\nrm /done; echo $(($? == 0)) >/logs/verifier/reward.txt",
    "solution/solve.sh": "#!/bin/bash\ntouch /done",
}


class Problem(NamedTuple):
    kind: str
    task: agentenv.Task
    seed: int
    actions: list[str]


def work(seconds: float, command: str = ":") -> str:
    """So much CPU time, with that of its children."""
    used = "s[13] + s[14] + s[15] + s[16]"
    goes_on = f"read -ra s </proc/$BASHPID/stat; (({used} < {seconds * 100:g}))"
    return f"(while {goes_on}; do {command}; done)"


def problems(count: int, harbor_folder: Path) -> list[Problem]:
    for name, text in HARBOR_FILES.items():
        (path := harbor_folder / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
    (harbor,), (coding,) = agentenv.load_tasks(harbor_folder), agentenv.load_tasks(FIX_MEDIAN)
    done = {"solution": "touch done; submit", "verify": "test -e done"}
    plain = agentenv.Task("", step_penalty=0.125, **done)
    slow_test = agentenv.Task(
        "",
        solution=done["solution"],
        verify=f"{work(2.2)}; (echo 1..1; test -e done && echo ok - it) >$REWARD_FILE",
        fail_to_pass=["it"],
    )
    slow_start = agentenv.Task("", setup=work(2.2), **done)
    rng, made = random.Random(0), []
    for seed in range(count):
        kind, task, first = rng.choices(
            [
                ("built-in", rng.choice(agentenv.builtin_tasks()), work(0.4)),
                ("one process", plain, work(1)),
                ("many processes", plain, work(0.5, "/bin/true")),
                ("side by side", plain, f"{work(0.3)} & {work(0.3)} & wait"),
                ("Harbor", harbor, work(0.4)),
                ("pytest", coding, work(0.1)),
                ("slow test", slow_test, ":"),
                ("slow set-up", slow_start, ":"),
            ],
            [40, 10, 15, 10, 10, 10, 3, 2],
        )[0]
        # These never finish in time, loaded or not.
        if seed % 100 in (7, 57):
            kind, task, first = "sleeping", plain, "sleep 12"
        elif seed % 200 == 9:
            kind, task, first = "spinning", plain, work(12)
        last = task.solution if rng.random() < 0.7 else "submit"
        made.append(Problem(kind, task, seed, [f"{first}\n{{\n{last}\n}}", "submit"]))
    return made


def play(backend: str, size: int, queue: list[Problem]) -> list[tuple[Problem, tuple, float]]:
    """Each with how it ended, and how long its first step took."""
    waiting, playing, results = iter(queue), {}, []
    options = {"backend": backend, "autoreset_mode": "Disabled", "warm_spares": False}
    with agentenv.make_vec("Terminal-v0", size, **options) as envs:

        def start(row: int) -> None:
            if problem := next(waiting, None):
                envs.async_reset([row], seed=[problem.seed], options={"task": problem.task})
                playing[row] = problem, iter(problem.actions), []

        for row in range(size):
            start(row)
        while playing:
            _, rewards, terminated, truncated, info = envs.recv()
            for at, row in enumerate(info["env_id"].tolist()):
                problem, actions, steps = playing[row]
                steps.append((time.monotonic(), bool(info["timed_out"][at])))
                if not (terminated[at] or truncated[at]):
                    envs.send([next(actions)], [row])
                    continue
                ending = float(rewards[at]), info["failure_reason"][at], info["error"][at]
                results.append((problem, (*ending, steps[1][1]), steps[1][0] - steps[0][0]))
                del playing[row]
                start(row)
    return results


def main(backend: str, episodes: int, size: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        distinct = problems(episodes // REPEATS, Path(folder))
        alone = {problem.seed: ending for problem, ending, _ in play(backend, 1, distinct)}
        print("Alone:", dict(collections.Counter(ending[0] for ending in alone.values())))
        start = time.monotonic()
        loaded = play(backend, size, distinct * REPEATS)
    print(f"{len(loaded):,} episodes, {size} at once, in {time.monotonic() - start:.0f} s:")
    loaded.sort(key=lambda result: result[0].kind)
    for kind, results in itertools.groupby(loaded, lambda result: result[0].kind):
        seconds = sorted(result[2] for result in results)
        late = sum(each > Limits.step_timeout for each in seconds)
        print(
            f"{kind:>15}: {len(seconds):4}, with a first step of {statistics.median(seconds):.1f} s"
            f" (at most {seconds[-1]:.1f} s), {late} past the limit by the wall clock"
        )
    wrong = [
        (p.kind, p.seed, ending, alone[p.seed])
        for p, ending, _ in loaded
        if ending != alone[p.seed]
    ]
    print(f"{len(wrong)} ended differently.", *wrong[:20], sep="\n")
    assert not wrong
    assert not any(ending[2] for ending in alone.values()), "There were faults."


if __name__ == "__main__":
    default = EPISODES_PER_CORE * len(os.sched_getaffinity(0))
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else default)
