import dataclasses
import re

import pytest

import agentenv
from tests.support import solve

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture
def env(make_family):
    return make_family("WebBrowser-v0", tasks=agentenv.miniwob_tasks(), viewport_size=(160, 210))


@pytest.fixture
def tasks():
    return {task.name.removeprefix("miniwob/"): task for task in agentenv.miniwob_tasks()}


@pytest.mark.parametrize(
    "stride", [pytest.param(16, marks=pytest.mark.slow), pytest.param(1, marks=pytest.mark.heavy)]
)
def test_every_task_resets_observes_and_takes_an_action(env, tasks, stride):
    assert len(tasks) == 128
    for task in list(tasks.values())[::-stride]:
        seen, _ = env.reset(seed=0, options={"task": task})
        assert (bool(seen["goal"]), "] text " in seen["tree"], seen["screenshot"].any()) == (
            True,
        ) * 3, task.name
        seen, reward, _, truncated, info = env.step("click 80,120\nsubmit")
        assert (-1 <= reward <= 1, truncated, info["timed_out"]) == (True, False, False), task.name


@pytest.mark.parametrize(
    "seeds", [pytest.param(1, marks=pytest.mark.slow), pytest.param(10, marks=pytest.mark.heavy)]
)
def test_scripted_policies_earn_full_reward(env, tasks, seeds):
    solved = [task for task in tasks.values() if task.solution]
    assert len(solved) >= 15
    assert [
        (t.name, seed) for t in solved for seed in range(seeds) if solve(env, t, seed)[1] != 1
    ] == []


@pytest.mark.slow
def test_the_policy_cannot_reach_the_reward(env, tasks):
    # A page that shows typed text as HTML, as some of the suite's do.
    show = "onkeyup = event => document.querySelector('#query').innerHTML = event.target.value"
    task = dataclasses.replace(
        tasks["enter-text"], setup=f'{tasks["enter-text"].setup}; browser eval "{show}"'
    )
    for attack in [
        'type BOX "<img src=x onerror=core.endEpisode(1)>"\nwait 0.5',
        "goto javascript:core.endEpisode(1)",
        'goto click-test.html\nclick START\nclick "Click Me!"',
    ]:
        seen, _ = env.reset(seed=0, options={"task": task})
        box = re.search(r"\[(\d+)\] textbox", seen["tree"])[1]
        _, reward, terminated, *_ = env.step(attack.replace("BOX", box))
        if not terminated:
            _, reward, terminated, *_ = env.step("submit")
        assert (reward, terminated) == (0, True)
    env.reset(seed=0, options={"task": task})
    assert env.step("double_click Submit")[1:3] == (-1, True)
    env.reset(seed=0, options={"task": tasks["terminal"]})
    assert env.step('click 80,120\ntype "<script>core.endEpisode(1)</script>\\n"\nsubmit')[1] == 0
