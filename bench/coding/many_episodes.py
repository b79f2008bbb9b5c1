"""Plays many coding episodes at once, with a model's pauses, and checks every output and reward.

tools/loopback-only python -m bench.coding.many_episodes agentenv|docker COUNT
"""

import functools
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from pathlib import Path

from bench.coding import episode, systems
from bench.coding.registry import served_task

TURN_SECONDS = 4


def play(start, number):
    """Each has a patch of its own, and one in four takes its edit back."""
    dice, is_right = random.Random(number), number % 4 != 3
    with start() as box:
        for command, expected in episode.commands(number):
            time.sleep(dice.uniform(0.5, 1.5) * TURN_SECONDS)
            assert expected in (output := box.run(command)), (command, output)
        if not is_right:
            box.run(f"sed -i 's/p_1 + p_2/p_1 - p_2/' {episode.FILE}")
        assert box.grade() == is_right


def measure(start, count):
    before, began, sizes = systems.unreclaimable_memory(), time.monotonic(), []
    with ThreadPoolExecutor(count) as players:
        episodes = [players.submit(play, start, number) for number in range(count)]
        while wait(episodes, timeout=0.5).not_done:
            sizes.append((systems.unreclaimable_memory() - before) / (1 << 30))
    for each in episodes:
        each.result()
    rate = count * 3600 / (time.monotonic() - began)
    print(f"All {count} rewards were right. {rate:,.0f} episodes an hour.")
    for name, size in (("mean", statistics.fmean(sizes)), ("peak", max(sizes))):
        print(f"Memory, {name}: {size:.2f} GiB, or {rate / size:,.0f} episodes an hour for each.")


def main(system, count):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        task = stack.enter_context(served_task(folder))
        start = functools.partial(systems.in_env, task)
        if system == "docker":
            docker = stack.enter_context(closing(systems.Docker()))
            start = functools.partial(docker.episode, task, is_careful=True)
        with start() as box:
            assert box.grade() == 0
        measure(start, int(count))


if __name__ == "__main__":
    main(*sys.argv[1:])
