"""What a coding episode costs. Every output is checked, and every reward."""

import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import psutil
import pytest

import agentenv
from agentenv._host.userns.files import remove_guest_files
from agentenv._host.userns.ids import choose_id_map
from bench import inputs
from bench.coding import episode, systems

GROUP_SIZE, IDLE_EPISODES = 8, 32


@pytest.fixture
def start(request, task):
    """Starts an episode in the test's `system`."""
    system = request.node.callspec.params.get("system", "agentenv")
    if system.startswith("docker"):
        docker = request.getfixturevalue("docker")
        return functools.partial(docker.episode, task, is_careful=system == "docker")
    if system == "adapter":
        pytest.importorskip("minisweagent")
    return functools.partial(systems.in_adapter if system == "adapter" else systems.in_env, task)


def play(box, commands):
    for command, expected in commands:
        assert expected in (output := box.run(command)), (command, output)


def host_cpu_seconds():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def time_group(benchmark, start, variants):
    def play_one(variant):
        with start() as box:
            play(box, episode.commands(variant))
            assert box.grade() == 1

    os.sync()
    cpu = host_cpu_seconds()
    with ThreadPoolExecutor(GROUP_SIZE) as players:
        benchmark.pedantic(lambda: list(players.map(play_one, variants)))
    os.sync()
    benchmark.extra_info.update(count=GROUP_SIZE, cpu=(host_cpu_seconds() - cpu) / GROUP_SIZE)


def warm_up(start):
    """It is the control too."""
    with start() as box:
        assert box.grade() == 0


@pytest.mark.parametrize("system", ["agentenv", "adapter", "docker", "docker-login"])
def test_coding_episodes(benchmark, start, system):
    warm_up(start)
    time_group(benchmark, start, range(GROUP_SIZE))


def test_episodes_of_two_patches(benchmark, start):
    warm_up(start)
    time_group(benchmark, start, [member % 2 for member in range(GROUP_SIZE)])


@contextmanager
def empty_cache(monkeypatch):
    monkeypatch.setenv("AGENTENV_HOME", str(home := inputs.CACHE / "empty"))
    try:
        yield
    finally:
        remove_guest_files(home, choose_id_map())


def test_first_episodes(benchmark, start, task, monkeypatch):
    """The image has been pulled, as for Docker, but not prepared."""
    with empty_cache(monkeypatch):
        agentenv.Sandbox(task.image, backend="namespace").close()
        time_group(benchmark, start, range(GROUP_SIZE))


@pytest.mark.parametrize("system", ["agentenv", "docker"])
def test_wait_for_a_grade(benchmark, start, system):
    with ExitStack() as stack:

        def work():
            stack.close()
            play(box := stack.enter_context(start()), episode.commands(0))
            return (box,), {}

        assert benchmark.pedantic(lambda box: box.grade(), setup=work, rounds=3) == 1


def settled_memory():
    time.sleep(3)  # The kernel frees some of it late.
    return systems.unreclaimable_memory()


@pytest.mark.parametrize("system", ["agentenv", "docker"])
def test_memory_while_thinking(benchmark, start, system):
    """Of one more episode, half played. Ours are each a whole env, with default options."""
    with ExitStack() as stack, ThreadPoolExecutor(4) as players:

        def add_episodes(count):
            boxes = [stack.enter_context(start()) for _ in range(count)]
            list(players.map(play, boxes, [episode.BEFORE_THE_EDIT] * count))

        add_episodes(4)
        before = settled_memory()
        benchmark.pedantic(add_episodes, [IDLE_EPISODES])
        benchmark.extra_info["memory"] = (settled_memory() - before) / IDLE_EPISODES


@pytest.mark.parametrize("system", ["agentenv", "docker"])
def test_cold_start(benchmark, start, system, task, monkeypatch):
    with ExitStack() as stack:
        if system == "docker":
            docker = stack.enter_context(closing(systems.Docker()))
            start = functools.partial(docker.episode, task, is_careful=True)
        else:
            stack.enter_context(empty_cache(monkeypatch))
        os.sync()
        benchmark.pedantic(lambda: play(stack.enter_context(start()), episode.BEFORE_THE_EDIT[:1]))
