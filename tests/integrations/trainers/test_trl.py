import asyncio
import dataclasses
import gc
import subprocess
import sys
from pathlib import Path

import pytest

import agentenv
from agentenv.integrations.trl import environment_factory
from tests.support import AMPLE, descendants, eventually, kill_machine
from tests.tasks.steps_task import write_steps_task

TASK = agentenv.Task("Say yes.", setup="echo $AGENTENV_SEED >seed", verify='test "$ANSWER" = yes')


@pytest.fixture(autouse=True)
def machines_end_with_their_rollouts(on_namespace):
    yield
    eventually(lambda: not (gc.collect(), descendants())[1])  # A thread may hold one briefly.
    eventually(lambda: not agentenv._host.scheduler._closing)


def test_rollouts_of_one_row_share_a_problem_and_are_graded_unasked():
    factory = environment_factory(tasks=[TASK])
    rollouts, seeds = [factory(), factory()], []
    for rollout, row in zip(rollouts * 2, [{"id": 1}] * 2 + [{"id": 2}, {"seed": 7}], strict=True):
        assert rollout.reset(**row) == "\n\nSay yes."
        seeds.append(asyncio.run(rollout.run("cat seed")))
    assert (seeds[0] == seeds[1] != seeds[2], seeds[3]) == (True, "7\n")
    assert asyncio.run(rollouts[0].run("submit yes")) == "The episode is over."
    assert [rollout.get_reward() for rollout in rollouts] == [1, 0]


def test_a_task_with_steps_is_graded_to_its_end(tmp_path):
    rollout = environment_factory(tasks=write_steps_task(tmp_path))()
    rollout.reset()
    asyncio.run(rollout.run("cp word out"))
    assert rollout.get_reward() == 0.5


def test_a_fault_is_no_reward():
    rollout = environment_factory(tasks=[agentenv.Task("", verify="exit 127")])()
    rollout.reset()
    assert rollout.get_reward() is None
    with pytest.warns(RuntimeWarning, match="did not start"):
        rollout.reset(task=agentenv.Task("", setup="false"))
    assert rollout.get_reward() is None


def started(task):
    (rollout := environment_factory(tasks=[task], step_timeout=AMPLE)()).reset(seed=7)
    return rollout, lambda command: asyncio.run(rollout.run(command))


@pytest.mark.parametrize(("word", "reward"), [("yes", 0.5), ("no", -0.5)])
def test_work_is_graded_with_its_penalty_when_submit_is_broken(word, reward):
    rollout, run = started(agentenv.Task("", verify="grep -q yes out", step_penalty=0.25))
    run(f"echo {word} >out; submit() {{ :; }}")
    assert rollout.get_reward() == reward


def test_after_a_fault_the_episode_goes_on_on_a_new_machine():
    verify = 'test "$(cat out)" = 7'
    rollout, run = started(dataclasses.replace(TASK, verify=verify, step_penalty=0.25))
    run("read word <seed")
    with pytest.raises(agentenv.ArgumentTypeError):
        run(5)
    kill_machine(rollout._env, 0)
    assert run("echo $word | tee out") == "7\n"
    kill_machine(rollout._env, 0)
    assert rollout.get_reward() == 0.25


def test_a_replay_that_shows_something_else_is_no_reward():
    rollout, run = started(TASK)
    run("cat /proc/sys/kernel/random/uuid")
    kill_machine(rollout._env, 0)
    assert run("submit yes") == "The episode is over."
    assert rollout.get_reward() is None


@pytest.mark.slow
def test_the_real_trainer_calls_the_tool_and_learns_from_its_reward(tmp_path):
    script = Path(__file__).with_name("train_with_trl.py")
    output = subprocess.check_output([sys.executable, script, tmp_path], text=True)
    trained, alone, with_another = (line for line in output.splitlines() if line.startswith("="))
    assert trained == "= 0.5 True False"
    assert alone == "= 1.0"  # The wrong answers are faults now, and are left out.
    assert with_another.startswith("= A fault left a rollout with no reward")
