"""MiniWoB++'s login-user: a click, and then a screenshot and the page's structure."""

import itertools
import shutil
import socket
import time
from contextlib import ExitStack

import gymnasium
import miniwob
import numpy as np
import psutil
import pytest
from miniwob.action import ActionTypes

import agentenv
from bench.test_memory import proportional_set_size

STEPS, RESETS = 50, 5

# The two text boxes in turn, so that every step changes the picture and none ends the episode.
POINTS = [(60, 88), (60, 140)]


def make_ours(**options):
    task = next(task for task in agentenv.miniwob_tasks() if task.name == "miniwob/login-user")
    settings = {"backend": "namespace", "viewport_size": (160, 210), "max_episode_steps": None}
    return agentenv.make("WebBrowser-v0", tasks=[task], **settings, **options)


@pytest.fixture
def selenium_env(monkeypatch):
    """As its package makes it, but that its 10 s limit on an episode is lifted."""
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("This baseline needs chromium and chromium-driver.")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("A browser on the host runs only where there is nothing but loopback.")
    monkeypatch.setenv("MINIWOB_CHROME_BINARY", shutil.which("chromium"))
    monkeypatch.setenv("MINIWOB_CHROMEDRIVER", shutil.which("chromedriver"))
    monkeypatch.setenv("SE_AVOID_STATS", "true")
    gymnasium.register_envs(miniwob)
    with gymnasium.make("miniwob/login-user-v1", disable_env_checker=True) as env:
        env.unwrapped.instance.driver.execute_script("core.EPISODE_MAX_TIME = 1e9")
        yield env


def test_browser_step(benchmark):
    points = itertools.cycle(POINTS)

    def step():
        seen, _, terminated, *_ = env.step("click {},{}".format(*next(points)))
        assert (seen["screenshot"].shape, terminated) == ((210, 160, 3), False)

    with make_ours(warm_spares=False) as env:
        env.reset(seed=0)
        benchmark.pedantic(step, rounds=STEPS, warmup_rounds=10)


def test_browser_step_of_selenium(benchmark, selenium_env):
    points = itertools.cycle(POINTS)

    def step():
        click = selenium_env.unwrapped.create_action(
            ActionTypes.CLICK_COORDS, coords=np.float32(next(points))
        )
        seen, _, terminated, *_ = selenium_env.step(click)
        assert (seen["screenshot"].shape, terminated) == ((210, 160, 3), False)

    selenium_env.reset(seed=0)
    benchmark.pedantic(step, rounds=STEPS, warmup_rounds=10)


@pytest.mark.parametrize("spare", ["warm", "none"])
def test_browser_reset(benchmark, spare):
    """To a new machine with a new browser."""
    with make_ours(warm_spares=spare == "warm") as env:
        env.reset(seed=0)
        benchmark.pedantic(env.reset, setup=lambda: time.sleep(1.5), rounds=RESETS)


def test_browser_reset_of_selenium(benchmark, selenium_env):
    """It keeps its browser and its page, and only draws a new problem."""
    benchmark.pedantic(selenium_env.reset, rounds=RESETS, warmup_rounds=1)


def test_memory_of_one_more_browser(benchmark):
    def add_browser():
        stack.enter_context(make_ours(warm_spares=False)).reset()

    with ExitStack() as stack:
        add_browser()
        pss, available = proportional_set_size(), psutil.virtual_memory().available
        benchmark.pedantic(add_browser, rounds=8)
        time.sleep(3)
        benchmark.extra_info["pss"] = (proportional_set_size() - pss) / 8
        benchmark.extra_info["host_memory"] = (available - psutil.virtual_memory().available) / 8
