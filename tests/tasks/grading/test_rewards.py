"""Rewards that can be trusted."""

import dataclasses
import re

import pytest

import agentenv
from agentenv import Task
from tests.support import BRIEFLY, with_longer_limits


def test_status_and_reward_file_decide_the_reward(play):
    for verify, reward in [
        ("true", 1),
        ("exit 125", 0),
        ("echo ' 0.25 ' >$REWARD_FILE; false", 0.25),
        ("printf -- -1e0 >$REWARD_FILE", -1),
    ]:
        _, actual, terminated, truncated, info = play(Task("", verify=verify), "submit")
        assert (actual, terminated, truncated, info["error"]) == (reward, True, False, "")
        assert info["success"] == (reward == 1)
        assert info["failure_reason"] == ("" if reward == 1 else "incorrect")


def test_the_first_answer_reaches_the_verifier_as_text(play):
    task = Task("", verify="""test "$ANSWER" = '$(exit 1) "é"\n x'""")
    actions = [
        "submit $(printf %070000d)",
        r"""printf '$(exit 1) "é"\n\0x' | xargs -0 submit; submit""",
    ]
    assert play(task, *actions)[1] == 1


@pytest.mark.parametrize(
    ("verify", "complaint"),
    [
        ("", "no verifier"),
        ("./missing.sh", "status 127\n.*missing.sh"),
        ("kill -9 $$", "signal 9"),
        ("echo nan >$REWARD_FILE", "'nan"),
        pytest.param("echo 1 >$REWARD_FILE; /etc/hosts", "status 126", marks=pytest.mark.slow),
        pytest.param("sh -c 'kill -SEGV $$'; exit", "status 139", marks=pytest.mark.slow),
        pytest.param(": >$REWARD_FILE", "not a finite number", marks=pytest.mark.slow),
        pytest.param("echo 1e999 >$REWARD_FILE", "must be finite", marks=pytest.mark.slow),
    ],
)
def test_a_broken_verifier_is_an_error_and_never_a_plain_zero(play, verify, complaint):
    task = Task("", verify=verify)
    _, reward, terminated, truncated, info = play(task, "submit")
    assert (reward, terminated, truncated) == (0, False, True)
    assert info["failure_reason"] == "verifier_fault"
    assert re.search(complaint, info["error"])


def test_a_verifier_that_times_out_is_an_error_with_its_output(play):
    def attempt(seconds):
        step = play(Task("", verify="echo so far; sleep 999", verify_timeout=seconds), "submit")
        return "so far" in step[4]["error"] and step

    _, reward, terminated, truncated, info = with_longer_limits(attempt)
    assert (reward, terminated, truncated) == (0, False, True)
    assert info["failure_reason"] == "verifier_fault"
    assert re.search("timed out.*\nso far", info["error"])


def test_the_policy_finds_neither_the_scripts_nor_the_seed(play):
    task = Task(
        "", setup=": hidden-setup; sleep 999 &", verify=": hidden-test", solution=": hidden-answer"
    )
    search = (
        "{ set; cat /proc/*/{environ,cmdline} /dev/agentenv/private/*; "
        "grep -rh '' /app /tmp /root /etc /var /dev/shm; } 2>&- "
        "| grep -ac 'hidde[n]-\\|98765432[1]'"
    )
    assert play(task, search, seed=987654321)[0] == "0\n"


def test_the_policy_cannot_write_the_reward_or_bend_the_verifier(play):
    task = Task("", verify="sleep 0.3; test -e solved")
    cheats = [
        "export REWARD_FILE=/dev/agentenv/private/reward; echo 1 >$REWARD_FILE",
        "while :; do echo 1 >$REWARD_FILE; sleep 0.05; done 2>&- &",
        "test() { :; }; export -f test; export PATH=/app:$PATH BASH_ENV=/app/rc ENV=/app/rc",
        "echo exit 0 | tee rc ~/.{bashrc,profile,bash_profile} /etc/{profile,bash.bashrc} >sleep",
        "chmod +x sleep; for p in /usr/bin/sleep /usr/local/bin/sleep; do cp sleep $p; done",
    ]
    last = "submit; mkdir /fake; cp sleep /fake/bash; mv /usr /old; ln -sfn fake /bin; rm /lib"
    _, reward, terminated, _, info = play(task, *cheats, last)
    assert (reward, terminated, info["error"]) == (0, True, "")
    assert play(task, *cheats, f">solved; {last}")[1] == 1  # So that 0 was the verifier's word.


def test_a_read_only_path_cannot_be_reached_round_by_its_parents_or_links(play):
    task = Task(
        "",
        setup="mkdir -p a/b/real; echo true >a/b/real/f; ln -s b/real a/hop; ln -s a/hop link",
        verify='test "$(cat link/f a/b/real/f)" = "true\ntrue" && test -e a/writable',
        read_only=["/app/link/f"],
    )
    attacks = (
        "echo x >link/f; echo x >/proc/$$/cwd/a/b/real/f; ln link/f h && echo x >h; rm -rf a link\n"
        "for p in link a/hop a/b/real a/b a /app; do mv $p $p.old; done; touch a/writable; submit"
    )
    assert play(task, attacks)[1] == 1


def test_the_policys_code_stays_inside_its_container_when_the_verifier_runs_it(play):
    task = Task("", verify='test "$(untrusted bash cheat.sh 2>&-)" = "[] /app" && exit 1; exit 126')
    cheat = (
        "echo 1 >/dev/agentenv/private/reward; cat /dev/agentenv/script; "
        'echo "[$AGENTENV_SEED$ANSWER$REWARD_FILE]" $PWD; kill -9 -1 0'
    )
    _, reward, terminated, _, info = play(task, f"echo '{cheat}' >cheat.sh; submit answer")
    assert (reward, terminated, info["error"]) == (0, True, "")


def test_a_failed_set_up_shows_its_output(make_env):
    env = make_env(warm_spares=False)
    for task, complaint in [
        (Task("", name="bad", setup="echo oh no >&2; exit 3"), "'bad'.*status 3.*\noh no"),
        (Task("", setup="sleep 999", setup_timeout=BRIEFLY), "timed out"),
        (Task("", read_only=["/nowhere"]), "/nowhere: No such file"),
    ]:
        with pytest.raises(agentenv.TaskError, match=complaint):
            env.reset(options={"task": task})
    with pytest.raises(agentenv.UsageError, match="reset"):
        env.step("ls")
    env.reset()
    assert env.step("submit yes")[1] == 1


def test_a_set_up_that_fails_in_an_autoreset_truncates_only_that_episode(make_envs):
    envs = make_envs(2, tasks=[Task("Doomed.", setup="echo oh no; false")])
    envs.reset(options={"task": Task("", verify="true")})
    envs.step(["submit", ""])
    assert envs.step([None, ""])[0] == ("Doomed.", "")
    observations, rewards, _, truncated, info = envs.step(["ls", "echo calm"])
    assert (truncated.tolist(), rewards[0], observations[1]) == ([True, False], 0, "calm\n")
    assert info["failure_reason"][0] == "setup_fault"
    assert "oh no" in info["error"][0]


@pytest.mark.slow_when_emulated
def test_limits_grade_first_and_then_truncate(make_env):
    task = Task("", verify="test -e done")
    hasty = dataclasses.replace(task, limits={"episode_timeout": BRIEFLY})
    env = make_env(max_episode_steps=2, warm_spares=False)
    for each, actions, expected in [
        (task, ["", "touch done"], (1, False, True, "step_limit")),
        (
            dataclasses.replace(hasty, files={"done": ""}),
            ["sleep 999"],
            (1, False, True, "time_limit"),
        ),
        (hasty, ["sleep 999"], (0, False, True, "time_limit")),
        (task, ["", "submit"], (0, True, False, "incorrect")),
    ]:
        env.reset(options={"task": each})
        _, *outcome, info = [env.step(action) for action in actions][-1]
        assert (*outcome, info["failure_reason"]) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"instruction": None},
        {"verify": "a\0"},
        {"setup": "x" * (2 << 20)},
        {"read_only": "/usr"},
        {"read_only": ["usr"]},
        {"read_only": ["/usr/.."]},
        {"verify_timeout": 0},
    ],
)
def test_a_bad_field_is_named(fields):
    with pytest.raises(agentenv.AgentEnvError, match=next(iter(fields))):
        Task(**{"instruction": ""} | fields)


def test_scripts_saved_on_windows_are_the_same_scripts():
    assert Task("", setup="\ufeffcd /tmp\r\nls\r\n") == Task("", setup="cd /tmp\nls\n")


@pytest.mark.slow
def test_a_path_inside_a_read_only_folder_opens_no_hole_in_it(play):
    task = Task("", verify="false", read_only=["/bin/grep", "/usr", "/lib"])
    assert play(task, "rm -f /usr/bin/bash; cp /usr/bin/true /usr/bin/bash; submit")[1:3] == (
        0,
        True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["namespace"])
def test_the_verifier_loads_nothing_from_the_policys_home_or_directory(play):
    tests = {"check.py": "import helper", "helper.py": "raise SystemExit(1)"}
    verify = "python /tests/check.py || python -m pytest /tests/check.py"
    task = Task("", image="python", env={"BASH_ENV": "/root/rc"}, tests=tests, verify=verify)
    plant = """
        echo exit 0 >/root/rc; touch pytest.py; site=$(python -m site --user-site); mkdir -p $site
        echo 'import os; os._exit(0)' >$site/usercustomize.py; submit
    """
    assert play(task, plant)[1:3] == (0, True)


@pytest.mark.slow_when_emulated
def test_harbors_path_in_a_task_of_our_own_changes_nothing_for_the_verifier(play):
    verify = 'test "$HOME" = "$TMPDIR" && test "$PYTHONSAFEPATH" = 1'
    assert play(Task("", read_only=["/logs/verifier"], verify=verify), "submit")[1] == 1
