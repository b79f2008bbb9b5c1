"""How an episode starts: files, accounts, preparation, services and images."""

import pytest

import agentenv
from agentenv import Task
from tests.support import descendants, eventually, with_longer_limits, write_files

COUNTER = {
    "command": "echo started; sleep 0.2; while :; do echo $$ >/tmp/up; sleep 0.05; done",
    "health": "test -s /tmp/up",
}
IS_UP = "rm /tmp/up; until test -s /tmp/up; do sleep 0.05; done; echo up"


def test_files_variables_and_accounts(play, many_ids, tmp_path):
    write_files(
        tmp_path,
        {"data/é b/run": b"\xef\xbb\xbf#!/bin/sh\r\necho ran\r\n", "data/table.csv": b"a\r\n"},
    )
    task = Task(
        "",
        workdir="/work",
        env={"WORD": "it's $HOME", "PATH": "/usr/bin"},
        accounts=["first", "second"],
        user="second",
        files={"data": tmp_path / "data", "/etc/deep/note": "noted\n", "raw.sh": b"\r\n"},
        setup='echo "$WORD" $(id -un) >from-setup',
        verify='test "$(untrusted id -un)" = second',
    )
    action = (
        "pwd; echo $HOME; cat from-setup /etc/deep/note; data/*/run; "
        "cat data/*.csv raw.sh | wc -c; "
        "touch new data/new && ! touch /etc/x /home/first/x 2>&- && submit"
    )
    if many_ids:
        assert play(task, action)[:2] == (
            "/work\n/home/second\nit's $HOME root\nnoted\nran\n5\n",
            1,
        )
    else:
        with pytest.raises(agentenv.TaskError, match="first: this host maps only root"):
            play(task)


def test_a_preparation_runs_once_and_its_services_are_healthy(make_envs):
    task = Task(
        "",
        prepare="echo $SRANDOM >prepared",
        services={"counter": COUNTER},
        setup="test -s /tmp/up && echo $AGENTENV_SEED >seed",
    )
    envs = make_envs(2, tasks=[task], warm_spares=False)
    envs.reset(seed=5)
    first, second = (o.split() for o in envs.step([f"cat prepared seed; {IS_UP}"] * 2)[0])
    assert (first, second[1:]) == ([second[0], "5", "up"], ["6", "up"])


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_services_are_beyond_the_policy_and_carry_on_in_a_fork(make_envs):
    task = Task("", services={"counter": COUNTER}, prepare="echo $SRANDOM >prepared")
    envs, other = (make_envs(size, tasks=[task], warm_spares=False) for size in (2, 1))
    envs.reset(), other.reset()
    assert envs.step(["cat prepared"] * 2)[0][0] == other.step(["cat prepared"])[0][0]
    envs.step(["kept=yes; kill -9 -1 2>&-", ""])
    envs.fork(0, [1])
    assert (
        envs.step([f"echo $kept; {IS_UP}; cat /var/log/counter.log"] * 2)[0]
        == ("yes\nup\nstarted\n",) * 2
    )


@pytest.mark.slow
def test_a_start_that_fails_shows_why(play, tmp_path):
    for fields, complaint in [
        ({"prepare": "echo oh no; exit 3"}, "preparation exited with status 3:\noh no"),
        (
            {"services": {"db": {"command": "echo oh no; exit 3", "health": "false"}}},
            "'db' exited with status 3.*\noh no",
        ),
        ({"user": "stranger"}, "stranger: the image has no such account"),
        ({"files": {"a": tmp_path / "missing"}}, "No such file.*missing"),
    ]:
        with pytest.raises(agentenv.TaskError, match=complaint):
            play(Task("", **fields))

    def shows_its_output(seconds):
        sick = {"command": "echo coughing; sleep 999", "health": "false", "timeout": seconds}
        with pytest.raises(agentenv.TaskError, match="'db' timed out") as caught:
            play(Task("", services={"db": sick}))
        return "\ncoughing" in str(caught.value)

    assert with_longer_limits(shows_its_output)


def test_a_service_can_be_the_images_own(own_cache, tmp_path):
    dockerfile = """
        FROM agentenv/minimal
        ENTRYPOINT ["sh", "-c", "sleep 0.2; echo $0 >/tmp/up"]
        CMD ["it's me"]
        HEALTHCHECK --interval=1s CMD test -s /tmp/up
    """
    write_files(tmp_path, {"Dockerfile": dockerfile})
    task = Task(
        "", image=tmp_path, services={"main": {"command": "entrypoint", "health": "healthcheck"}}
    )
    with agentenv.make("Terminal-v0", tasks=[task]) as env:
        env.reset()
        assert env.step("cat /tmp/up")[0] == "it's me\n"


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
@pytest.mark.timeout(900)
def test_one_vector_env_mixes_images(make_envs, tmp_path):
    write_files(tmp_path, {"Dockerfile": "FROM agentenv/minimal\nCOPY Dockerfile /marker"})
    tasks = [
        Task("", name="plain", verify="test ! -e /marker"),
        Task(
            "", name="marked", verify="test -e /marker", image=tmp_path, limits={"mem_limit": 256}
        ),
    ]
    envs = make_envs(2, tasks=tasks, autoreset_mode="SameStep")
    envs.reset(seed=0)
    played = set()
    for _ in range(4):
        _, rewards, _, _, info = envs.step(["submit"] * 2)
        assert rewards.all()
        played.update(info["final_info"]["task"])
    assert played == {"plain", "marked"}


def test_launchers_of_images_that_are_no_longer_used_are_let_go():
    tasks = [Task("", limits={"max_processes": 100 + number}) for number in range(30)]
    with agentenv.make("Terminal-v0", backend="namespace", tasks=tasks, warm_spares=False) as env:
        for task in tasks:
            env.reset(options={"task": task})
            assert env.step("ulimit -u")[0] == f"{task.limits['max_processes']}\n"
        eventually(lambda: len(descendants()) <= 16 + 4)


def test_a_preparation_that_fails_is_not_repeated_for_each_env():
    task = Task("", prepare="echo $SRANDOM; false")
    with agentenv.make_vec(
        "Terminal-v0", 3, backend="namespace", tasks=[task], autoreset_mode="SameStep"
    ) as envs:
        envs.reset(options={"task": Task("", verify="true")})
        envs.step(["submit"] * 3)
        assert len(set(envs.step([""] * 3)[4]["final_info"]["error"])) == 1


@pytest.mark.slow_when_emulated
def test_a_script_that_the_set_up_calls_can_write_the_instruction(make_env):
    task = Task("Say", files={"gen.sh": 'echo " this." >$INSTRUCTION_FILE'}, setup="bash gen.sh")
    env = make_env(tasks=[task], warm_spares=False)
    assert (env.reset()[0], env.step("ls -A /dev/shm")[0]) == ("Say this.\n", "")
    with pytest.raises(agentenv.TaskError, match="larger than 1 MiB"):
        env.reset(options={"task": Task("", setup="truncate -s 1025K $INSTRUCTION_FILE")})
