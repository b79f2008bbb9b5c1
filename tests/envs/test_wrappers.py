"""Variation and surprises."""

import dataclasses

import pytest

import agentenv
from agentenv.cli import main
from agentenv.envs.web_browser.shop import shop_tasks
from tests.support import solve

LOOK = "echo $USER $HOSTNAME $LANGUAGE $COLUMNS $(date +%z); ls /tmp /root /srv /var/backups 2>&-"

on_namespace = pytest.mark.parametrize("backend", ["namespace"])


@pytest.mark.slow_when_emulated
def test_the_seed_decides_the_start(make_envs):
    envs = agentenv.vary(make_envs(3, warm_spares=False))
    envs.reset(seed=[1, 2, 1])
    first, second, again = envs.step([LOOK] * 3)[0]
    assert (first == again, first == second) == (True, False)
    assert len(first.split("\n")[0].split()) == 5
    assert envs.step(["ls -A"] * 3)[0] == ("",) * 3


@on_namespace
def test_each_kind_varies_in_autoresets_too(make_envs):
    envs = make_envs(1, variation=["time_zone", "workdir_files"], autoreset_mode="SameStep")
    envs.reset(seed=0)
    seen = [envs.step(["date +%z; ls; submit"])[4]["final_obs"][0].split() for _ in range(8)]
    assert len({words[0] for words in seen}) > 2
    assert len({words[1] for words in seen}) == 8


@on_namespace
def test_the_built_in_tasks_keep_their_rewards_under_variation(make_env):
    env = agentenv.vary(make_env())
    for task in agentenv.builtin_tasks():
        solved = dataclasses.replace(task, solution=f"{task.solution}\nsubmit")
        assert solve(env, solved, seed=len(task.name))[1] == 1, task.name


@on_namespace
def test_a_failing_command_does_not_run_and_a_recording_repeats_it(tmp_path, backend):
    env = agentenv.make("Terminal-v0", backend=backend, tasks=["list-files"])
    with agentenv.record(agentenv.surprise(agentenv.vary(env), failure=0.5), tmp_path) as env:
        env.reset(seed=3)
        steps = [env.step("echo $TZ $((++count))") for _ in range(20)]
        assert env.step("submit")[2]
    ran = [output for output, *_, info in steps if info["exit_code"] == 0]
    assert (5 < len(ran) < 15, int(ran[-1].split()[-1])) == (True, len(ran))
    assert main(["replay", str(tmp_path), "--backend", backend]) == 0


@on_namespace
def test_a_slow_command_can_time_out(make_envs):
    envs = agentenv.surprise(make_envs(1, step_timeout=0.1), slow=1)
    envs.reset()
    envs.send(["echo quick"])
    assert envs.recv()[4]["timed_out"].all()


@on_namespace
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variation": ["timezone"]}, "did you mean 'time_zone'"),
        ({"surprises": {"pop_up": 0.1}}, "It has slow, failure"),
        ({"surprises": {"slow": 0.6, "failure": 0.6}}, "more than 1"),
        ({"surprises": {"slow": -1}}, "from 0 to 1"),
    ],
)
def test_bad_options_are_named(make_env, options, message):
    with pytest.raises(agentenv.AgentEnvError, match=message):
        make_env(**options)


@pytest.mark.slow
def test_an_http_error_takes_the_place_of_a_request(make_family):
    env = make_family("RestAPI-v0", surprises={"http_error": 0.5}, variation=True)
    env.reset(seed=0)
    statuses = {int(env.step("GET /openapi.json")[0]["status"]) for _ in range(20)}
    assert 200 in statuses
    assert set() < statuses - {200} <= {429, 500, 502, 503, 504}


@pytest.mark.slow
def test_the_data_env_varies_and_fails(make_family):
    env = make_family(
        "DataAnalysis-v0",
        observe="text",
        variation=["time_zone"],
        surprises={"failure": 0.4, "slow": 0.1},
    )
    assert "Table sales" in env.reset(seed=1)[0]
    outputs = [
        env.step("import os, time; time.tzname[0] in os.environ['TZ']")[0] for _ in range(12)
    ]
    assert {output.split("\n")[-2].partition(":")[0] for output in outputs} == {
        "True",
        "BlockingIOError",
    }


@pytest.mark.slow
def test_the_browser_varies_and_points_still_hit(make_family):
    facts = "[innerWidth, navigator.language, Intl.DateTimeFormat().resolvedOptions().timeZone]"
    task = dataclasses.replace(
        shop_tasks()[0],
        verify=f"browser eval '{facts}'",
        reward=lambda o: seen.append(eval(o.output)) or 0,
    )
    env, seen = agentenv.vary(make_family("WebBrowser-v0", viewport_size=(400, 300))), []
    for seed in range(4):
        env.reset(seed=seed, options={"task": task})
        page = env.step("click 200,175\ntype abc")[0]
        assert ('"Password" value="•••"' in page["tree"], page["screenshot"].shape) == (
            True,
            (300, 400, 3),
        )
        env.step("submit")
    assert all(len(set(column)) > 1 for column in zip(*seen, strict=True))


@pytest.mark.slow
def test_pop_ups_block_the_page_and_errors_replace_it(make_family):
    env = make_family("WebBrowser-v0", tasks=["login"], observe="tree")
    env.reset()
    assert '"Password"' not in agentenv.surprise(env, pop_up=1).step("wait")[0]
    assert '"Password"' in agentenv.surprise(env, pop_up=0).step("click Close")[0]
    assert "heading" in (error := agentenv.surprise(env, http_error=1).step("goto /cart")[0])
    assert "Your cart" not in error
    assert "Your cart" in agentenv.surprise(env, http_error=0).step("goto /cart")[0]


def test_an_env_that_is_lent_or_recorded_keeps_its_options(tmp_path, closing):
    env = closing(agentenv.Pool("Terminal-v0", 1, backend="namespace")).acquire()
    with pytest.raises(agentenv.ArgumentError, match="give the pool"):
        agentenv.vary(env)
    with pytest.raises(agentenv.ArgumentError, match="record"):
        agentenv.vary(closing(agentenv.record(env, tmp_path)))


def test_numeric_has_the_asynchronous_calls(closing):
    inner = agentenv.make_vec("Terminal-v0", 2, backend="namespace", step_timeout=999)
    envs = closing(agentenv.numeric(inner, ["echo one", "sleep 999"], features=8))
    envs.async_reset()
    assert envs.recv(2)[0].shape == (2, 8)
    envs.send([0], [0])
    words = envs.recv()[0]
    assert (words.sum(), envs.fork(0, [1])[0].tolist()) == (1, words.tolist())
    envs.send([1], [1])
    assert envs.recv(timeout=0)[0].shape == (0, 8)
