"""Kills a trainer at random moments, and checks that its episodes end as they do undisturbed.

    python -m bench.preemption BACKEND EPISODES

The trainer keeps its results nowhere but in its saves. It steps without waiting for slow envs, and
saves some envs or all. Half of the kills are aimed at a save, and the rest come at any moment.
"""

import argparse
import collections
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import agentenv
from bench.support import EMULATED

ENVS, SAVE_CHANCE = 4, 0.3
LONGEST_LIFE = 40 if EMULATED else 8  # in saves. Under emulation, Python takes long to start.

_COUNT = "echo 0.$(($(wc -l <log) % 10))"
TASKS = [
    agentenv.Task(
        "A start that no seed repeats, and a shell's variable.",
        name="secret",
        setup="echo $SRANDOM | tee secret >/usr/secret",
        verify='test "$ANSWER" = "$(</usr/secret) $(wc -l <log)"',
        step_penalty=1 / 64,
    ),
    agentenv.Task(
        "Paid at every step.",
        name="dense",
        setup="touch secret log",
        verify=f'{_COUNT} >"$REWARD_FILE"',
        dense=True,
    ),
    agentenv.Task(
        "Graded on another machine, perhaps at the step limit.",
        name="artifacts",
        setup="touch secret log",
        artifacts=["/app/log"],
        verify=f'{_COUNT} >"$REWARD_FILE"',
        limits={"max_episode_steps": 3},
    ),
]
TASKS += TASKS[:1] * 9  # The others take a second machine, which is slow under emulation.


def act(seed, steps):
    """A step that was lost or repeated would change the reward."""
    if not steps:
        return "kept=$(<secret); rm secret; count=0; touch log"
    if steps > seed % 4:
        return "submit $kept $count"
    return "echo $((++count)) >>log; head -c 64K /dev/urandom >>data"


def train(backend, episodes_each, seed, url, saves):
    """Prints when it saves, and at last each env's episodes."""
    options = {"tasks": TASKS, "autoreset_mode": "SameStep", "step_timeout": 600}
    with agentenv.make_vec("Terminal-v0", ENVS, backend=backend, **options) as envs:
        try:
            info = envs.load(url)[1]
            states = list(info["state"])
        except FileNotFoundError:
            info = envs.reset(seed=seed)[1]
            states = [{"steps": 0, "reward": 0, "ended": []} for _ in range(ENVS)]

        def save(env_ids):
            if saves:
                print("saving", flush=True)
                envs.save(url, env_ids, state=[states[i] for i in env_ids])
                print("saved", flush=True)

        seeds, ready, playing = info["seed"].tolist(), list(range(ENVS)), {}
        save(ready)
        while True:
            ready = [i for i in ready if len(states[i]["ended"]) < episodes_each]
            playing |= {i: envs.sandbox(i).episode_id for i in ready}
            if not playing:
                break
            envs.send([act(seeds[i], states[i]["steps"]) for i in ready], ready)
            _, rewards, terminated, truncated, info = envs.recv(random.choice([1, 2, ENVS]))
            for at, i in enumerate(ready := info["env_id"].tolist()):
                state, episode_id = states[i], playing.pop(i)
                state["steps"], state["reward"] = state["steps"] + 1, state["reward"] + rewards[at]
                if terminated[at] or truncated[at]:
                    error = info["final_info"]["error"][at]
                    state["ended"].append(
                        [episode_id, seeds[i], state["steps"], state["reward"], error]
                    )
                    state["steps"], state["reward"], seeds[i] = 0, 0, int(info["seed"][at])
            if random.random() < SAVE_CHANCE:
                save(ready)
    print("ended", json.dumps([state["ended"] for state in states]), flush=True)


def live_once(run, url, dice, tally):
    """Returns the episodes, if the trainer got to its end. With no `dice`, it is left alone."""
    code = f"from bench.preemption import train; train{*run, url, bool(dice)}"
    trainer = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)
    began, saves, last, timer = time.monotonic(), 0, "", None
    aim = dice and dice.choices(["start", "save", "anywhere"], [1, 5, 4])[0]
    target = dice and dice.randint(2, LONGEST_LIFE)

    def kill_within(seconds):
        nonlocal timer
        (timer := threading.Timer(dice.uniform(0, seconds), trainer.kill)).start()

    if aim == "start" and tally["start seconds"]:
        kill_within(tally["start seconds"])
    with trainer:
        for line in trainer.stdout:
            last, _, rest = line.strip().partition(" ")
            now = time.monotonic()
            if last == "saving" and not saves:
                tally["start seconds"] = now - began
            if last == "saving":
                saves, save_began = saves + 1, now
            elif last == "saved":
                tally["save seconds"] = now - save_began
            if saves == target and not timer and (last == "saving") == (aim == "save"):
                kill_within(tally["save seconds"] * (1 if aim == "save" else 4))
    if timer:
        timer.cancel()
    if last == "ended":
        return json.loads(rest)
    assert trainer.returncode == -9, f"The trainer failed, with status {trainer.returncode}."
    tally[{"": "kills while starting", "saving": "kills in a save"}.get(last, "other kills")] += 1
    return None


def soak(backend, episodes, url, seed=0, reference=None):
    """Returns how often it killed the trainer, and when."""
    each, dice, tally = -(-episodes // ENVS), random.Random(), collections.Counter()
    if reference and reference.exists():
        undisturbed = json.loads(reference.read_text())
    else:
        undisturbed = live_once((backend, each, seed), url, None, tally)
        if reference:
            reference.write_text(json.dumps(undisturbed))
    while not (disturbed := live_once((backend, each, seed), url, dice, tally)):
        continue
    expected, found = (
        [row for env in run for row in env[:each]] for run in (undisturbed, disturbed)
    )
    assert [row[1:] for row in found] == [row[1:] for row in expected]
    assert len({episode_id for episode_id, *_ in found}) == len(found) == each * ENVS
    assert not any(error for *_, error in found)
    assert len({reward for *_, reward, _ in found}) > 2
    return {when: count for when, count in tally.items() if "kills" in when}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("episodes", type=int)
    parser.add_argument("--url", help="where to save, in place of a temporary folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--reference", type=Path, help="keeps the undisturbed run, for any backend")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        kills = soak(
            given.backend, given.episodes, given.url or folder, given.seed, given.reference
        )
    print(f"{given.episodes} episodes on {given.backend} ended as they do undisturbed: {kills}")


if __name__ == "__main__":
    main()
