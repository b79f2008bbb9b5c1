"""A policy that stops has its work graded as it stands."""

import pytest

import agentenv
from agentenv.cli import main
from tests.support import write_files
from tests.tasks.steps_task import write_steps_task


def reward_of(action, tasks, **options):
    def policy(_):
        yield action

    return agentenv.evaluate(policy, tasks=tasks, seeds=[0], **options)["reward"]["mean"]


@pytest.mark.parametrize(("name", "reward"), [("out", 0.25), ("other", -0.75)])
def test_breaking_submit_escapes_neither_the_grade_nor_the_penalty(tmp_path, name, reward):
    task = 'instruction = "Make out."\nverify = "test -e out"\nstep_penalty = 0.25'
    tasks, run = write_files(tmp_path / "tasks", {"out.toml": task}), tmp_path / "run"
    assert reward_of(f": >{name}; submit() {{ :; }}", tasks, path=run) == reward
    assert main(["replay", str(run)]) == 0


def test_a_task_with_steps_is_graded_to_its_end(tmp_path):
    assert reward_of("cp word out", write_steps_task(tmp_path)) == 0.5
