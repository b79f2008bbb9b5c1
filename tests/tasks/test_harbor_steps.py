"""Harbor tasks with [[steps]]."""

import pytest

import agentenv
from agentenv.integrations.episodes import episode_options
from tests.support import BRIEFLY
from tests.tasks.steps_task import write_steps_task

on_namespace = pytest.mark.parametrize("backend", ["namespace"])
FINAL = 'multi_step_reward_strategy = "final"\n'


@pytest.fixture
def load(tmp_path):
    return lambda **changes: agentenv.load_tasks(write_steps_task(tmp_path, **changes))[0]


@pytest.mark.slow
def test_each_step_is_graded_before_the_next_and_the_mean_is_paid(make_env, load):
    env = make_env(tasks=[task := load()], warm_spares=False)
    assert env.reset()[0] == "Write one."
    first, second, third = task.solution("")
    output, reward, terminated, truncated, info = env.step(first)
    assert output == "[That part is over. The next one follows.]\nAdd two."
    assert (reward, terminated, truncated) == (0, False, False)
    assert info["reward_reason"] == "The verifier wrote 1."
    assert env.step("ls -A /tests /logs/verifier | grep -vc '^/\\|^$'")[:3] == ("0\n", 0, False)
    assert env.step(second)[0].endswith("Count them.")
    _, reward, terminated, _, info = env.step(third)
    assert (reward, terminated) == (2.5 / 3, True)
    assert info["reward_parts"] == {"reward": 2.5 / 3, "style": 0.25}


@on_namespace
@pytest.mark.parametrize(("top", "solved", "stopped"), [("", 2.5 / 3, 0.5), (FINAL, 1, 0)])
def test_it_stops_below_a_min_reward(play, load, top, solved, stopped):
    task = load(top=top)
    assert play(task, *task.solution(""))[1:3] == (solved, True)
    _, reward, terminated, _, info = play(task, next(task.solution("")), "submit")
    assert (reward, terminated) == (stopped, True)
    assert "below the min_reward of 0.25" in info["reward_reason"]


@on_namespace
@pytest.mark.parametrize(("top", "reward"), [("", 1 / 3), (FINAL, 0)])
def test_steps_that_the_step_limit_cuts_off_earn_nothing(make_env, load, top, reward):
    env = make_env(tasks=[task := load(top=top)], max_episode_steps=1)
    env.reset()
    _, paid, _, truncated, info = env.step(next(task.solution("")))
    assert (paid, truncated, info["failure_reason"]) == (reward, True, "step_limit")


@on_namespace
def test_a_steps_time_limit_ends_only_that_step(play, load):
    task = load(edit=('"write"', f'"write"\nagent.timeout_sec = {BRIEFLY}'))
    _, *later = task.solution("")
    assert play(task, "sleep 999", "sleep 1; echo one >out", *later)[1:3] == (0.5, True)


@on_namespace
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"steps/extend/workdir/setup.sh": "exit 3"}, "setup_fault"),
        ({"steps/extend/tests/test.sh": "true"}, "verifier_fault"),
    ],
)
def test_a_broken_step_does_not_pay_the_mean_of_those_before(make_env, load, changes, reason):
    env = make_env(tasks=[task := load(changes=changes)])
    env.reset()
    steps = (env.step(action) for action in task.solution(""))
    _, reward, _, _, info = next(step for step in steps if step[3])
    assert (reward, info["failure_reason"], info["error"][:9]) == (0, reason, "In step 2")


@on_namespace
def test_a_step_can_have_another_user_and_earlier_jobs_go_on(make_env, load, many_ids):
    user = 1000 if many_ids else 0
    env = make_env(tasks=[load(edit=('"extend"', f'"extend"\nagent.user = {user}'))])
    env.reset()
    env.step("nohup sleep 999 >/dev/null 2>&1 & echo $! >pid; rm -f word; submit")
    assert env.step("id -u; stat -c %u word; cat /proc/$(<pid)/comm")[0].split()[:3] == [
        str(user),
        str(user),
        "sleep",
    ]


@on_namespace
@pytest.mark.parametrize("obs_type", ["text", "array"])
def test_a_fork_goes_on_from_the_same_step(make_envs, load, obs_type):
    envs = make_envs(2, tasks=[task := load()], obs_type=obs_type, max_observation_bytes=512)
    first, second, third = task.solution("")
    envs.reset()
    seen = envs.step([f"seq 999; {first}", "true"])[0][0]
    assert "Add two." in (seen if obs_type == "text" else seen.tobytes().decode())
    envs.fork(0, [1])
    envs.step([second] * 2)
    assert envs.step([third, "submit"])[1].tolist() == [2.5 / 3, 0.5]


def test_what_steps_cannot_do_here_is_refused_by_name(load, tmp_path):
    load()
    with pytest.raises(agentenv.ArgumentError, match="has several steps"):
        episode_options(tmp_path)
    with pytest.raises(agentenv.TaskError, match="a network that changes between its steps"):
        load(edit=('"count"\n', '"count"\nagent.network_mode = "no-network"\n'))
