"""An episode's sandbox has exactly its policy's powers."""

import errno
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import agentenv
from tests.support import AMPLE, eventually, kill_machine, with_longer_limits

on_namespace = pytest.mark.parametrize("backend", ["namespace"])

SEED = 48151623


def test_its_calls_spend_no_step_and_are_not_cut(make_env):
    task = agentenv.Task(
        "", env={"A": "1"}, workdir="/work", verify="test $(wc -c <patch) = 100000"
    )
    env = make_env(tasks=[task], max_episode_steps=1, max_observation_bytes=512, warm_spares=False)
    env.reset()
    box = env.unwrapped.sandbox
    box.write("patch", "x" * 100_000)
    assert (box.exec("echo $A; cat patch").stdout, box.submitted) == (
        b"1\n" + b"x" * 100_000,
        False,
    )
    assert env.step("true")[1:4] == (1, False, True)
    assert box.stat("patch").size == 100_000

    env.reset()
    with pytest.raises(agentenv.UsageError, match="episode is gone"):
        box.exec("true")
    assert env.unwrapped.sandbox.listdir() == []


@on_namespace
def test_a_submission_through_it_ends_the_next_step(make_envs):
    envs = make_envs(2)
    with pytest.raises(agentenv.UsageError, match="no episode yet"):
        envs.sandbox(0)
    envs.reset()
    with pytest.raises(agentenv.ArgumentError, match="from 0 to 1"):
        envs.sandbox(2)
    envs.sandbox(1).exec(["submit", "yes"])
    assert [envs.sandbox(env_id).submitted for env_id in range(2)] == [False, True]
    assert envs.step(["", ""])[1].tolist() == [0, 1]

    kill_machine(envs, 0)
    envs.step(["true", None])
    with pytest.raises(agentenv.UsageError, match="no machine"):
        envs.sandbox(0)


@pytest.mark.slow_when_emulated
def test_it_never_shows_the_seed_the_tests_or_the_reward(make_env, tmp_path):
    """It looks while the verifier runs, which proves that all three are there."""
    verify = f"""grep -q {SEED} /tests/hidden && test $AGENTENV_SEED = {SEED} || exit 1
        echo 0.{SEED} >$REWARD_FILE; >/tmp/grading; until [[ -e /tmp/go ]]; do sleep 0.05; done"""
    task = agentenv.Task(
        "", setup="true", verify=verify, tests={"hidden": str(SEED)}, verify_timeout=AMPLE
    )
    env = make_env(tasks=[task], warm_spares=False)
    env.reset(seed=SEED)
    box = env.unwrapped.sandbox

    def look():
        places = "/tests /dev/agentenv/private /proc/[0-9]*/{environ,cmdline,root/tests,cwd/}"
        assert box.exec(f"grep -rlsE '{SEED // 10}[{SEED % 10}]' {places}").stdout == b""
        assert box.listdir("/tests") == []
        with pytest.raises(FileNotFoundError):
            box.read("/dev/agentenv/private/reward")
        with pytest.raises(OSError, match="Read-only"):
            box.write("/dev/agentenv/private/reward", "1")

    with ThreadPoolExecutor() as threads:
        step = threads.submit(env.step, "submit")
        try:
            eventually(lambda: box.listdir("/tmp"))
            look()
        finally:
            box.write("/tmp/go", "")
        assert step.result()[1] == float(f"0.{SEED}")
    look()


@on_namespace
def test_it_obeys_the_tasks_read_only_paths_and_user(make_env, many_ids, tmp_path):
    task = agentenv.Task("", read_only=["/usr"], user="nobody" if many_ids else None)
    env = make_env(tasks=[task], warm_spares=False)
    env.reset()
    box = env.unwrapped.sandbox
    for call in (lambda: box.write("/usr/x", ""), lambda: box.upload(__file__, "/usr/x")):
        with pytest.raises(agentenv.GuestFileError) as raised:
            call()
        assert raised.value.errno == errno.EROFS
    assert not {"run", "snapshot", "fork", "reset", "close"} & set(dir(box))
    if many_ids:
        assert box.exec("id").stdout.decode() == env.step("id")[0]
        for call in (box.exec, box.spawn, box.read, box.listdir):
            with pytest.raises(PermissionError, match="cannot be 'root'"):
                call("/root", user="root")


@pytest.mark.slow_when_emulated
def test_a_process_outlives_dense_grading(make_env):
    task = agentenv.Task("", verify="test -e done", dense=True)
    env = make_env(tasks=[task], warm_spares=False)
    env.reset()
    with env.unwrapped.sandbox.spawn("read; >done; echo $REPLY") as process:
        assert env.step("true")[1] == 0
        process.stdin.write(b"heard\n")
        assert (process.stdout.read(), env.step("true")[1]) == (b"heard\n", 1)


@on_namespace
def test_a_call_wakes_an_env_that_its_pool_has_paused(defaults, closing):
    pool = closing(agentenv.Pool("Terminal-v0", 1, pause_after=0.05, **defaults))
    env = pool.acquire()
    env.reset()
    box = env.sandbox
    with box.spawn("exit 4") as process:
        process.stdout.read()
        box.exec(f"while kill -0 {process.pid}; do :; done")
        eventually(lambda: pool._lender.depths()["paused"])
        assert process.poll() == 4
    eventually(lambda: pool._lender.depths()["paused"])
    assert box.exec("sleep 0.3; echo awake").stdout == b"awake\n"
    env.close()
    with pytest.raises(agentenv.UsageError, match="released"):
        env.sandbox.exec("true")
    with pytest.raises(agentenv.UsageError, match="episode is gone"):
        box.exec("true")


@pytest.mark.heavy_when_emulated
def test_a_symlink_in_place_of_its_directory_leads_to_no_descriptor_of_the_agents(make_env):
    """Those include the scratch space, under `read_only`, and the verifier's private folder."""
    verify = ">/tmp/grading; until [[ -e /tmp/go ]]; do sleep 0.05; done"
    task = agentenv.Task("", verify=verify, tests={"hidden": ""}, verify_timeout=2 * AMPLE)
    env = make_env(tasks=[task], warm_spares=False, max_episode_steps=None)
    env.reset()
    box = env.unwrapped.sandbox

    def with_each_link(look):
        for fd in range(3, 30):
            box.exec(f"rm -rf /app; ln -s /proc/self/fd/{fd} /app", cwd="/")
            yield look()

    def look_from_a_new_shell():
        env.step("exit")
        return env.step("test . -ef /; echo $?")[0]

    assert set(with_each_link(look_from_a_new_shell)) == {"0\n"}
    with ThreadPoolExecutor() as threads:
        step = threads.submit(env.step, "submit")
        try:
            eventually(lambda: box.listdir("/tmp"))
            assert set(with_each_link(lambda: box.exec("test . -ef /").exit_code)) == {0}
        finally:
            box.write("/tmp/go", "")
        assert step.result()[1] == 1


@on_namespace
@pytest.mark.parametrize(("target", "start"), [("/root/open", "/"), ("/usr", "/usr")])
def test_such_a_symlink_is_followed_as_the_policys_user(make_env, many_ids, target, start):
    user, start = ("nobody", start) if many_ids else (None, target)
    setup = "mkdir /root/open; chown nobody /tmp/work"
    verify = f'test "$(untrusted /bin/pwd -P)" = {start}'
    task = agentenv.Task("", user=user, workdir="/tmp/work", setup=setup, verify=verify)
    env = make_env(tasks=[task], warm_spares=False)
    env.reset()
    env.step(f"rmdir /tmp/work; ln -s {target} /tmp/work; exit")
    assert (
        env.step("pwd -P")[0]
        == env.unwrapped.sandbox.exec("pwd -P").stdout.decode()
        == f"{start}\n"
    )
    assert env.step("submit")[1] == 1


@on_namespace
def test_it_can_do_nothing_between_the_time_limit_and_grading(make_env):
    def attempt(seconds):
        env = make_env(tasks=[agentenv.Task("", verify="test -e late")], episode_timeout=seconds)
        env.reset()
        box = env.unwrapped.sandbox
        with suppress(agentenv.UsageError):
            return env, box, box.spawn(["bash"]), box.exec("sleep 999; >late")

    env, box, shell, cut_short = with_longer_limits(attempt)
    with shell:
        time.sleep(0.01)  # The two clocks count whole milliseconds.
        for call in (lambda: box.write("late", ""), lambda: shell.stdin.write(">late\n")):
            with pytest.raises(agentenv.UsageError, match="time is up"):
                call()
    assert (cut_short.timed_out, env.step("true")[1], box.listdir()) == (True, 0, [])
