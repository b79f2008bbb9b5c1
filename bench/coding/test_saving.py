"""What it costs to save and to load coding episodes that have got as far as their edit."""

import itertools
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import agentenv
from bench import inputs
from bench.coding import episode, systems

COUNT, DOCKER_THREADS = 64, 8
STEPS = len(episode.BEFORE_THE_EDIT) + 2
_names = map(str, itertools.count())


def make_envs(task, count):
    options = {"backend": "namespace", "warm_spares": False, "step_timeout": 600}
    return agentenv.make_vec("Terminal-v0", count, tasks=[task], max_episode_steps=999, **options)


def replay(envs, count):
    env_ids = range(count)
    envs.async_reset(env_ids)
    envs.recv(count)
    for step in range(STEPS):
        commands = [episode.commands(variant)[step] for variant in env_ids]
        envs.send([command for command, _ in commands], env_ids)
        outputs, *_, info = envs.recv(count)
        for output, error in zip(outputs, info["error"], strict=True):
            assert commands[0][1] in output, (commands[0], output, error)


def check_edits(envs):
    shown = envs.step([f"grep -o '  # [0-9]*$' {episode.FILE}"] * envs.num_envs)[0]
    assert list(shown) == [f"  # {variant}\n" for variant in range(envs.num_envs)]


@pytest.fixture(scope="session")
def url():
    with tempfile.TemporaryDirectory(dir=inputs.CACHE) as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def played(task, url):
    """Saves so many episodes, once, and returns the save's name. Those past the first 64 are forks
    of them, with edits of their own."""

    def played(count):
        if not (url / "named" / (name := f"played-{count}")).exists():
            with make_envs(task, count) as envs:
                if count == COUNT:
                    replay(envs, COUNT)
                else:
                    envs.load(url, range(COUNT), name=played(COUNT))
                for source in range(COUNT):
                    envs.fork(source, range(source + COUNT, count, COUNT))
                envs.step([f"sed -i 's/  # [0-9]*$/  # {n}/' {episode.FILE}" for n in range(count)])
                envs.save(url, name=name)
        return name

    return played


@contextmanager
def peak_memory(benchmark, count):
    """The most that the host could not reclaim, beyond what it held before, for each episode."""
    before, peak, is_over = systems.unreclaimable_memory(), [0], threading.Event()

    def watch():
        while not is_over.wait(0.05):
            peak[0] = max(peak[0], systems.unreclaimable_memory() - before)

    (watcher := threading.Thread(target=watch)).start()
    os.sync()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
    benchmark.extra_info.update(memory=max(peak[0], 1) / count, count=count)


@pytest.fixture
def envs(request, task, url, played):
    count = request.node.callspec.params.get("count", COUNT)
    with make_envs(task, count) as envs:
        envs.load(url, name=played(count))
        check_edits(envs)
        yield envs


@pytest.mark.parametrize("count", [COUNT, 10 * COUNT])
def test_save(benchmark, envs, url, count):
    """Of the episodes' data, none is there yet. The image is, as it is for Docker."""
    with peak_memory(benchmark, count):
        benchmark.pedantic(lambda: envs.save(url, name=next(_names)))


def test_save_with_no_change(benchmark, envs, url):
    envs.save(url, name=(name := next(_names)))
    benchmark.extra_info["count"] = COUNT
    benchmark.pedantic(lambda: envs.save(url, name=name), rounds=5)


def test_save_with_the_image(benchmark, envs, url):
    with peak_memory(benchmark, COUNT):
        benchmark.pedantic(lambda: envs.save(url / "empty"))
    shutil.rmtree(url / "empty")


@pytest.fixture(scope="session")
def containers(docker, task):
    def play(variant, box):
        for command, expected in episode.commands(variant)[:STEPS]:
            assert expected in box.run(command)

    with ExitStack() as stack, ThreadPoolExecutor(4) as players:
        boxes = [stack.enter_context(docker.episode(task, is_careful=True)) for _ in range(COUNT)]
        list(players.map(play, range(COUNT), boxes))
        yield boxes


def test_docker_commit(benchmark, containers):
    with peak_memory(benchmark, COUNT), ThreadPoolExecutor(DOCKER_THREADS) as threads:
        benchmark.pedantic(lambda: list(threads.map(lambda box: box.commit(), containers)))


@pytest.mark.parametrize("count", [COUNT, 10 * COUNT])
def test_load(benchmark, task, url, played, count):
    name = played(count)
    with make_envs(task, count) as envs:
        with peak_memory(benchmark, count):
            benchmark.pedantic(lambda: envs.load(url, name=name))
        check_edits(envs)


def test_replay(benchmark, task, played):
    played(COUNT)
    with make_envs(task, COUNT) as envs:
        with peak_memory(benchmark, COUNT):
            benchmark.pedantic(replay, [envs, COUNT])
        check_edits(envs)
