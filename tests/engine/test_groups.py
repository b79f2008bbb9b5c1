"""Groups for GRPO, whose members start alike, and resets that return at once."""

import asyncio
import collections

import numpy as np
import pytest

import agentenv
from agentenv import Task, aio
from agentenv.machines.provisioning.snapshot_cache import SnapshotCache
from tests.support import AMPLE, eventually, sleepers

# Its start is not a function of the seed, so only a snapshot can repeat it.
UNREPEATABLE = Task("Say", setup='echo " $SRANDOM" | tee number >$INSTRUCTION_FILE', verify="true")
MOUNT_TMP = "import ctypes; assert not ctypes.CDLL(None).mount(b'', b'/tmp', b'tmpfs', 0, None)"


@pytest.mark.slow_when_emulated
def test_async_reset_gives_its_starts_to_recv(make_envs):
    envs = make_envs(3, warm_spares=False)
    envs.async_reset([2, 0], seed=10, options={"task": [Task("Two."), Task("Zero.")]})
    with pytest.raises(agentenv.UsageError, match="in flight"):
        envs.send(["ls"], [0])
    texts, rewards, terminated, truncated, info = envs.recv(2)
    assert sorted(zip(info["env_id"], info["seed"], texts, strict=True)) == [
        (0, 10, "Zero."),
        (2, 12, "Two."),
    ]
    assert not np.any([rewards, terminated, truncated])

    envs.send(["sleep 999"], [0])
    envs.async_reset([0], seed=[7], options={"task": Task("", name="bad", setup="exit 3")})
    assert envs.recv()[4]["seed"].tolist() == [7]
    envs.send(["ls"], [0])
    *_, truncated, info = envs.recv()
    assert (truncated[0], info["failure_reason"][0]) == (True, "setup_fault")
    assert "'bad'" in info["error"][0]


@pytest.mark.heavy_when_emulated
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_groups_outlive_autoresets_and_no_member_waits(make_envs, mode):
    envs = make_envs(4, tasks=[UNREPEATABLE], group_size=2, autoreset_mode=mode)
    starts = collections.defaultdict(list)

    def note(texts, info):
        for text, group, seed in zip(texts, info["group"], info["seed"], strict=True):
            starts[group].append((seed, text))

    def next_episode(env_id):
        envs.send(["cat number; submit"], [env_id])
        texts, *_, info = envs.recv()
        last = info.get("final_info", info)
        assert starts[last["group"][0]][0][1] == "Say" + info.get("final_obs", texts)[0]
        if mode != "SameStep":
            envs.send([None], [env_id]) if mode == "NextStep" else envs.async_reset([env_id])
            texts, *_, info = envs.recv()
        note(texts, info)

    note(*envs.reset(seed=0))
    for env_id in (0, 0, 0, 3, 1, 2, 1, 1):
        next_episode(env_id)
    assert sorted(starts) == [0, 1, 2, 3, 4, 6]
    assert [(len(each), len(set(each))) for each in starts.values()] == [(2, 1)] * 6
    assert len({each[0] for each in starts.values()}) == 6

    next_episode(0)
    _, info = envs.reset()
    assert (info["group"].tolist(), len(set(info["seed"]))) == ([10, 10, 5, 5], 2)


def test_a_groups_snapshot_goes_once_no_member_can_want_it():
    options = {"backend": "namespace", "tasks": [UNREPEATABLE], "autoreset_mode": "SameStep"}
    with agentenv.make_vec("Terminal-v0", 2, group_size=2, **options) as envs:
        for seed in (1, None, 2, None, 3, 4):
            assert len(set(envs.reset(seed=seed)[0])) == 1
            envs.step(["submit", ""]), envs.step(["submit", ""])
        envs.reset(seed=5), envs.reset(seed=6)
        cache = envs._engine._local._provisioner.jobs.scheduler.service(SnapshotCache)
        eventually(lambda: not len(cache._memory))


def test_the_set_up_of_a_group_that_was_reset_is_stopped():
    slow = Task("", setup="sleep 9999", setup_timeout=9999)
    with agentenv.make_vec("Terminal-v0", 2, backend="namespace", group_size=2) as envs:
        envs.async_reset(options={"task": slow})
        eventually(sleepers)
        envs.reset(options={"task": Task("")})
        eventually(lambda: not sleepers())


def test_members_list_their_files_in_one_order():
    task = Task("", setup="touch a b c d e")
    with agentenv.make_vec("Terminal-v0", 3, backend="namespace", tasks=[task]) as envs:
        envs.reset(options={"group_size": 3})
        assert len(set(envs.step(["ls -U"] * 3)[0])) == 1


@pytest.mark.heavy_when_emulated
@pytest.mark.parametrize(
    "fields",
    [
        {
            "setup": "echo 77 >/proc/sys/net/core/somaxconn",
            "verify": "grep -qx 77 /proc/sys/net/core/somaxconn",
        },
        {"setup": "sleep 1000 & echo $! >pid", "verify": "kill -0 $(<pid)"},
        pytest.param(
            {
                "image": "python",
                "setup": f'python3 -c "{MOUNT_TMP}" && : >/tmp/key',
                "verify": "test -e /tmp/key",
            },
            marks=pytest.mark.slow,
        ),
        {
            "services": {
                "store": {
                    "command": "rm -f in out; mkfifo in out; "
                    "while read -r line <in; do echo $kept >out; kept=$line; done",
                    "health": "test -p out",
                }
            },
            "setup": "echo key >in; cat out",
            "verify": 'echo >in; test "$(<out)" = key',
        },
    ],
    ids=["a sysctl", "a process", "a mount", "a service's memory"],
)
@pytest.mark.parametrize("where", ["reset", "env"])
def test_where_a_fork_would_lose_something_each_runs_the_set_up(make_envs, fields, where):
    size = {"group_size": 3}
    envs = make_envs(
        3, tasks=[Task("", **fields)], warm_spares=False, **size if where == "env" else {}
    )
    envs.reset(options=size if where == "reset" else None)
    assert envs.step(["submit"] * 3)[1].tolist() == [1, 1, 1]


DRAW = "echo $(echo $RANDOM$SRANDOM) >number"


@pytest.mark.heavy_when_emulated
@pytest.mark.parametrize(
    "fields",
    [
        {"setup": DRAW, "services": {"idle": {"command": "sleep 1000"}}},
        {"setup": f"{DRAW}; sleep 1000 &"},
        {"setup": "echo $RANDOM >number; while sleep 1000; do :; done &"},
    ],
    ids=["a service", "a job", "a loop"],
)
def test_members_get_one_problem_beside_running_programs(make_envs, fields):
    verify = "until grep -qa 'sleep.100[0]' /proc/[0-9]*/cmdline; do sleep 0.05; done"
    task = Task("", verify=verify, **fields)
    envs = make_envs(3, tasks=[task], group_size=3, warm_spares=False)
    problems = set()
    for seed in (1, 2):
        envs.reset(seed=seed)
        numbers, rewards, *_ = envs.step(["cat number; submit"] * 3)
        assert (len(set(numbers)), rewards.tolist()) == (1, [1, 1, 1])
        problems.add(numbers[0])
    assert len(problems) == 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"setup": f"{DRAW}; while sleep 1000; do :; done &"}, "job is a part of the script"),
        ({"setup": f"{DRAW}; echo 77 >/proc/sys/net/core/somaxconn"}, "changes mounts, sysctls"),
        (
            {
                "services": {
                    "dealer": {
                        "command": f"{DRAW}; mkdir -p /run; touch /run/$HOSTNAME",
                        "health": "test -e /run/$HOSTNAME",
                    }
                }
            },
            "services write those anew",
        ),
    ],
    ids=["a loop", "a sysctl", "a service"],
)
def test_members_that_cannot_start_alike_are_an_error(fields, cause):
    options = {"backend": "namespace", "tasks": [Task("", **fields)], "warm_spares": False}
    with (
        agentenv.make_vec("Terminal-v0", 2, group_size=2, **options) as envs,
        pytest.raises(agentenv.TaskError, match=f"differently, in /app/number. .*{cause}"),
    ):
        envs.reset()


def test_a_lasting_group_is_never_split_by_an_explicit_start():
    with pytest.raises(agentenv.ArgumentError, match="group_size 3 does not divide 4"):
        agentenv.make_vec("Terminal-v0", 4, backend="namespace", group_size=3)
    with agentenv.make_vec("Terminal-v0", 4, backend="namespace", group_size=2) as envs:
        envs.reset()
        for mistake, complaint in [
            (lambda: envs.async_reset([0, 1, 2], seed=1), "Envs 2 to 3 are a group"),
            (lambda: envs.reset(seed=1, options={"reset_mask": np.arange(4) == 0}), "0 to 1"),
            (lambda: envs.reset(options={"group_size": 4}), "group_size is 2, not 4"),
        ]:
            with pytest.raises(agentenv.ArgumentError, match=complaint):
                mistake()
        assert envs.step(["echo on"] * 4)[0] == ("on\n",) * 4
        envs.async_reset([2, 3], options={"task": UNREPEATABLE})
        texts, *_, info = envs.recv(2)
        assert (texts[0], info["group"].tolist()) == (texts[1], [5, 5])


@pytest.mark.slow_when_emulated
def test_an_aio_env_forks_into_others_of_its_pool(defaults):
    task = Task("Say", setup=UNREPEATABLE.setup, verify='test " $ANSWER" = "$(<number)"')

    async def main():
        options = defaults | {"tasks": [task], "max_episode_steps": 2, "warm_spares": False}
        async with aio.Pool("Terminal-v0", 1, max_size=3, **options) as pool:
            async with pool.acquire() as env:
                await env.reset()
                await env.step("word=$(<number)")
                with pytest.raises(agentenv.ArgumentError, match="max_size"):
                    await env.fork(3)
                children = await env.fork(2, timeout=AMPLE)
                with pytest.raises(agentenv.PoolTimeoutError):
                    await env.fork(timeout=0.01)
                actions = ("submit $word", "submit no", "ls")
                steps = await asyncio.gather(*map(aio.Env.step, [*children, env], actions))
                for child in children:
                    await child.close()
            assert pool._lender.depths() == {"idle": 3, "lent": 0, "paused": 0, "waiting": 0}
            return [step[1:4] for step in steps]

    assert asyncio.run(main()) == [(1, True, False), (0, True, False), (0, False, True)]
