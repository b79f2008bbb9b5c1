"""The kinds of reward, and the verifier's own files and machine."""

import threading
import time

import pytest

import agentenv
from agentenv import Task
from agentenv.tasks.grading.reports import Report, read_reward_file
from tests.support import BRIEFLY

JUNIT = """<testsuite>
    <testcase name="a"/><testcase name="b"><failure/></testcase>
    <testcase name="c"><skipped/></testcase><testcase name="d"/>
</testsuite>"""


def read_score(written):
    content = read_reward_file(written)
    return content.share if isinstance(content, Report) else content


@pytest.mark.parametrize(
    ("written", "score"),
    [
        ('\ufeff{"a": 1, "b": false}\r\n', {"a": 1, "b": 0}),
        (JUNIT, 0.5),
        ('<testsuite><testcase name="a"/><testcase/></testsuite>', 0),
        ('{"results": {"summary": {"tests": 4, "passed": 3}}}', 0.75),
        ("1..4\nok 1\nnot ok 2\nok 3 # SKIP\n", 0.25),
    ],
)
def test_a_reward_file_can_hold_parts_or_a_report(written, score):
    assert read_score(written.encode()) == score


@pytest.mark.parametrize(
    "written",
    [
        "{}",
        '{"a": NaN}',
        '{"a": "1"}',
        "[1]",
        "<a/>",
        "<a",
        "1..1\nok\nok",
        '{"a":' * 99999,
        "9" * 999,
        '<!DOCTYPE a [<!ENTITY b "c">]><testcase/>',
    ],
    ids=lambda written: written[:12],
)
def test_anything_else_is_no_score(written):
    with pytest.raises((ValueError, TypeError)):
        read_score(written.encode())


def test_tests_arrive_only_for_the_verifier(play):
    task = Task(
        "",
        tests={
            "check.sh": 'sleep 0.3; test -z "$(untrusted ls /tests)" && cat /tests/parts/*',
            "parts/a": '{"right": 1, "tidy": 0.5}',
        },
        verify="/tests/check.sh >$REWARD_FILE && test ! -s seen || exit 126",
        weights={"right": 0.5, "tidy": 0.2},
    )
    spy = """
        rmdir /tests; mv /tests /moved; echo 'echo 1' >/tests/check.sh
        while sleep 0.05; do
            grep -rh tid[y] /tests /dev/agentenv/private /proc/*/root/tests >>seen
        done 2>&- &
    """
    _, reward, terminated, _, info = play(task, spy, "submit")
    assert (reward, terminated, info["reward_parts"], info["success"]) == (
        0.6,
        True,
        {"right": 1, "tidy": 0.5},
        False,
    )


@pytest.mark.slow
def test_penalties_lower_the_reward_but_not_the_success(play):
    _, reward, _, _, info = play(Task("", verify="true", step_penalty=0.25), "", "submit")
    assert (reward, info["success"]) == (0.5, True)
    start = time.monotonic()
    _, reward, _, _, info = play(Task("", verify="true", time_penalty=0.25), "sleep 2", "submit")
    # The wait for a busy host's CPUs is sampled, so a little of the sleep can be taken for it.
    assert 1.5 <= (1 - reward) / 0.25 <= time.monotonic() - start
    assert (info["success"], info["error"]) == (True, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    "origin",
    [
        "image",
        pytest.param("snapshot", marks=pytest.mark.heavy_when_emulated),
        "fork",
        pytest.param("fork sharing files", marks=pytest.mark.heavy_when_emulated),
    ],
)
def test_a_time_penalty_counts_only_the_episodes_actions(make_envs, backend, tmp_path, origin):
    options = {"copy_on_write": True} if origin == "fork sharing files" else {}
    if origin == "snapshot":
        with agentenv.Sandbox(backend=backend) as box:
            box.run("sleep 1")
            box.snapshot().save(tmp_path / "saved")
        options["snapshot_path"] = tmp_path / "saved"
    task = Task("", verify="true", time_penalty=1)
    envs = make_envs(2, tasks=[task], max_episode_steps=2, warm_spares=False, **options)
    envs.reset()
    refused, seconds = "\0", 0  # An action that is not run takes no time.
    if "fork" in origin:
        start = time.monotonic()
        # On `namespace`, a clone's shell takes a while to read so many variables.
        envs.step(["declare v{1..20000}=", refused])
        seconds = time.monotonic() - start + 0.002  # The guest counts whole milliseconds.
        envs.fork(0, [1])
    else:
        envs.step([refused] * 2)
    first, second = envs.step([refused] * 2)[1]
    assert 1 - seconds <= first == second <= 1


def test_a_callable_grades_on_the_host(play):
    outcomes = []

    def judge(outcome):
        outcomes.append((outcome, threading.current_thread()))
        return {"file": outcome.read("out") == b"4\n", "verifier": outcome.score}

    task = Task("", verify="echo said; false", reward=judge)
    _, reward, _, _, info = play(task, "echo 4 | tee out; submit é", seed=7)
    assert (reward, info["reward_parts"]) == (0.5, {"file": 1, "verifier": 0})
    [(outcome, thread)] = outcomes
    assert (outcome.seed, outcome.steps, outcome.answer, outcome.observation, outcome.output) == (
        7,
        1,
        "é",
        "4\n",
        "said\n",
    )
    assert thread is threading.current_thread()
    with pytest.raises(agentenv.UsageError):
        outcome.read("out")


@pytest.mark.slow
def test_a_callable_that_fails_is_an_error(play):
    for judge, complaint in [
        (lambda outcome: len(outcome.read("/bin/ls")), "symbolic links"),
        (lambda _: 1 / 0, "ZeroDivision"),
        (lambda _: float("nan"), "finite"),
        (lambda _: None, "a number"),
    ]:
        _, reward, _, truncated, info = play(Task("", reward=judge), "submit")
        assert (reward, truncated, info["failure_reason"]) == (0, True, "verifier_fault")
        assert complaint in info["error"]


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_dense_grading_pays_each_gain_and_leaves_no_trace(make_envs):
    task = Task(
        "",
        tests={"count.sh": "echo 0.$(ls | wc -l); rm -f *"},
        verify="/tests/count.sh >$REWARD_FILE",
        dense=True,
    )
    envs = make_envs(2, tasks=[task], warm_spares=False)
    envs.reset()
    observations, rewards, terminated, truncated, _ = envs.step(["touch a b; sleep 999 &", ""])
    assert (rewards.tolist(), terminated.any(), truncated.any()) == ([0.2, 0], False, False)
    envs.fork(0, [1], processes="drop")
    observations, rewards, terminated, *_ = envs.step(["ls; rm a", "touch c; submit"])
    assert (observations[0], terminated.tolist()) == ("a\nb\n", [False, True])
    assert rewards == pytest.approx([-0.1, 0.1])


@pytest.mark.slow
def test_a_verifier_on_its_own_machine_gets_only_the_artifacts(play):
    task = Task(
        "",
        verify_image="minimal",
        artifacts=["/app/out", "/app/missing", "/app/link"],
        tests={"expected": "secret"},
        verify="""
            found=$(echo $ANSWER $(find . ! -type d | sort) $(cat out/near))
            test "$found" = "it's ./out/file ./out/near x"
        """,
    )
    action = """
        mkdir out; echo x >out/file; touch other; ln -s d/../file out/odd
        ln -s file out/near; ln -s /tests link
        ln -s /tests/expected out/far; ln -s ../../tests out/up; mkfifo out/pipe; rm /usr/bin/find
        submit "it's"
    """
    assert play(task, action)[1] == 1
    assert "larger than 1 GiB" in play(task, "truncate -s 1T out; submit")[4]["reward_reason"]


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_a_reset_overtakes_a_grading(make_envs):
    task = Task("", verify="test -e slow && sleep 999", tests={"large": bytes(8 << 20)}, dense=True)
    envs = make_envs(1, tasks=[task], warm_spares=False)
    for patience in (0, 0.005, BRIEFLY):
        envs.reset()
        envs.send(["touch slow"])
        assert len(envs.recv(timeout=patience)[0]) == 0
    envs.reset()
    assert envs.step(["echo new"])[0] == ("new\n",)


def test_a_tasks_limits_replace_the_defaults_but_not_a_lower_option():
    tasks = [Task("", verify="true", limits={"max_episode_steps": steps}) for steps in (1, 60, 80)]
    for options, expected in [({}, [1, 60, 80]), ({"max_episode_steps": 70}, [1, 60, 70])]:
        with agentenv.make_vec("Terminal-v0", 3, backend="namespace", **options) as envs:
            envs.reset(options={"task": tasks})
            lengths = {}
            for step in range(1, 81):
                for row in envs.step([""] * 3)[3].nonzero()[0]:
                    lengths.setdefault(row, step)
        assert list(lengths.values()) == expected


def test_a_policy_that_breaks_a_service_is_still_graded_densely():
    service = {"command": "test ! -e broken && sleep 999", "health": "test ! -e broken"}
    task = Task("", services={"fragile": service}, verify="test -e broken", dense=True)
    with agentenv.make("Terminal-v0", backend="namespace", tasks=[task]) as env:
        env.reset()
        assert env.step("touch broken")[1:4] == (1, False, False)
