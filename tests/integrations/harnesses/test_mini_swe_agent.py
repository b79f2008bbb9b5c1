"""mini-swe-agent's own agent and prompts, with a scripted model."""

import json

import pytest
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments import get_environment
from minisweagent.models.test_models import DeterministicModel, make_output

import agentenv
from agentenv.cli import main
from tests.integrations.harnesses.work import PATCH, WRITE_PATCH
from tests.support import BRIEFLY, kill_machine
from tests.tasks.swe import rows

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


@pytest.fixture
def make_environment(request):
    def make(**options):
        name = "agentenv.integrations.mini_swe_agent.Environment"
        environment = get_environment({"environment_class": name, **options})
        request.addfinalizer(environment.cleanup)
        return environment

    return make


def agent_for(environment, *commands, **options):
    model = DeterministicModel(outputs=[make_output("", [{"command": each}]) for each in commands])
    settings = get_config_from_spec("default.yaml")["agent"] | {"cost_limit": 0, **options}
    return DefaultAgent(model, environment, **settings)


@pytest.mark.parametrize(("edit", "reward"), [("sed -i s/eh/he/ word", 1), ("true", 0)])
def test_it_solves_a_graded_task_and_a_long_patch_comes_out_whole(
    make_environment, task_file, tmp_path, edit, reward
):
    environment = make_environment(task=str(task_file), seed=7)
    commands = edit, WRITE_PATCH, f"{SUBMIT} && cat patch"
    agent = agent_for(environment, *commands, output_path=tmp_path / "trajectory.json")
    result = agent.run(environment.instruction)
    assert "Mend the word" in agent.messages[1]["content"]
    assert (result["exit_status"], result["submission"], result["reward"]) == (
        "Submitted",
        PATCH,
        reward,
    )
    saved = json.loads((tmp_path / "trajectory.json").read_text())["info"]
    assert (saved["reward"], saved["seed"]) == (reward, 7)


@pytest.mark.parametrize("command", [f"{SUBMIT}; ls | xargs", "submit $(ls)"])
def test_a_short_submission_is_the_answer(make_environment, command):
    assert agent_for(make_environment(task="list-files"), command).run("")["reward"] == 1


def test_its_episode_is_recorded_and_replays(make_environment, task_file, tmp_path, capsys):
    environment = make_environment(task=task_file, record=tmp_path / "run")
    agent = agent_for(environment, "sed -i s/eh/he/ word", WRITE_PATCH, f"{SUBMIT} && cat patch")
    assert agent.run("")["reward"] == 1
    assert main(["replay", str(tmp_path / "run"), "--tasks", str(task_file)]) == 0
    assert "1 of 1 episodes are the same." in capsys.readouterr().out


def test_unsubmitted_work_is_graded_as_it_stands(make_environment, task_file):
    environment = make_environment(task=task_file)
    agent = agent_for(environment, f"printf the >word; {WRITE_PATCH}; kill -9 -1", step_limit=1)
    assert (agent.run("")["exit_status"], environment.grade()["reward"]) == ("LimitsExceeded", 1)


def test_the_tasks_time_limit_ends_the_agent(make_environment, task_file):
    environment = make_environment(task=task_file, episode_timeout=BRIEFLY)
    result = agent_for(environment, "sleep 999", "sleep 1", f"printf the >word; {WRITE_PATCH}").run(
        ""
    )
    assert (result["exit_status"], result["reward"]) == ("TimeExceeded", 0)


def test_an_agent_that_wrecks_its_machine_fails_at_once(make_environment, penalised_task):
    environment = make_environment(task=penalised_task)
    assert environment.execute({"command": "kill -9 $$"})["returncode"] == 137
    assert environment.execute({"command": "true"}, cwd="/nope")["returncode"] == -1
    result = agent_for(environment, "rm /bin/bash /bin/sh", "ls").run("")
    assert (result["exit_status"], result["reward"]) == ("MachineUnusable", -0.25)


def test_a_dead_machine_raises_and_has_no_reward(make_environment, penalised_task):
    environment = make_environment(task=penalised_task)
    kill_machine(environment._env, 0)
    with pytest.raises(agentenv.MachineError):
        agent_for(environment, "ls").run("")
    assert environment.grade()["reward"] is None


def test_commands_behave_as_in_its_docker_environment(make_environment, monkeypatch):
    monkeypatch.setenv("FORWARDED", "2")
    settings = get_config_from_spec("swebench.yaml")["environment"]
    del settings["environment_class"]
    environment = make_environment(**settings | {"cwd": "/tmp", "forward_env": ["FORWARDED"]})

    def execute(command, **options):
        return tuple(environment.execute({"command": command}, **options).values())

    script = "echo $PWD; echo $PAGER >&2; echo $FORWARDED; kill -9 $$"
    assert execute(script) == ("/tmp\ncat\n2\n", 137, "")
    assert execute("sleep 999", timeout=BRIEFLY)[1:] == (-1, "The command timed out after 0.5 s")
    assert "/nope: No such file" in execute("true", cwd="/nope")[2]
    assert execute(f"{SUBMIT}; false")[1] == 1
    with pytest.raises(agentenv.UsageError, match="with a task"):
        environment.grade()
    with pytest.raises(agentenv.ArgumentError, match="seed needs a task"):
        make_environment(seed=1)


def test_a_rows_commands_run_as_its_image_activates_them(make_environment, tmp_path):
    image = rows.image(tmp_path, f"{rows.R2E_IMAGE}RUN echo export ACTIVE=yes >>/root/.bashrc\n")
    task = agentenv.load_tasks([rows.r2e(image)])[0]
    environment = make_environment(task=task)
    assert environment.execute({"command": "echo $ACTIVE; pwd"})["output"] == "yes\n/testbed\n"
    assert agent_for(environment, rows.MEND, SUBMIT).run("")["reward"] == 1
