import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import agentenv
from tests.support import AMPLE, eventually


@pytest.fixture
def pool():
    with agentenv.Pool("Terminal-v0", size=1, backend="namespace") as pool:
        yield pool


@pytest.mark.slow_when_emulated
def test_threads_share_the_envs_and_each_finds_a_clean_one(defaults):
    def rollout(number):
        task = agentenv.Task(f"Say {number}.", verify=f'test "$ANSWER" = {number}')
        env = pool.acquire(timeout=AMPLE)
        observation, _ = env.reset(options={"task": task})
        reward = env.step(f"submit $(ls){number}; touch litter")[1]
        pool.release(env)
        return observation, reward

    with agentenv.Pool("Terminal-v0", size=2, **defaults) as pool, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(rollout, range(4))) == [(f"Say {n}.", 1) for n in range(4)]


def test_an_empty_pool_times_out(pool):
    with pool.acquire(), pytest.raises(TimeoutError, match=r"0\.05 s"):
        pool.acquire(timeout=0.05)
    pool.acquire(timeout=0)


def test_a_released_env_is_beyond_its_last_holder(pool):
    old = pool.acquire()
    old.reset()
    pool.release(old)
    new = pool.acquire()
    with pytest.raises(agentenv.UsageError, match="reset"):
        new.step("ls")
    new.reset()
    with pytest.raises(agentenv.UsageError, match="released"):
        old.step("ls")
    with pytest.raises(agentenv.ArgumentError, match="not on loan"):
        pool.release(old)
    old.close()
    assert new.step("echo mine")[0] == "mine\n"


def test_waiters_are_served_in_order(pool):
    served = []

    def wait_in_line(number):
        with pool.acquire():
            served.append(number)

    threads = [threading.Thread(target=wait_in_line, args=[number]) for number in range(5)]
    with pool.acquire():
        for waiting, thread in enumerate(threads, start=1):
            thread.start()
            eventually(lambda waiting=waiting: len(pool._lender._queue) == waiting)
    for thread in threads:
        thread.join()
    assert served == list(range(5))


def test_closing_wakes_those_who_wait_and_those_who_step(pool):
    env = pool.acquire()
    env.reset()
    with ThreadPoolExecutor(2) as threads:
        waiter, stepper = threads.submit(pool.acquire), threads.submit(env.step, "sleep 999")
        eventually(lambda: pool._lender._queue and env.unwrapped._engine.table.pending_count)
        pool.close()
        for future in (waiter, stepper):
            with pytest.raises(agentenv.UsageError, match="closed"):
                future.result()


def make_pool(closing, size=1, **options):
    return closing(agentenv.Pool("Terminal-v0", size, **{"backend": "namespace"} | options))


def test_it_grows_with_demand_up_to_its_maximum_and_shrinks_back(closing):
    pool = make_pool(closing, max_size=3, shrink_after=0.1)
    envs = [pool.acquire(timeout=AMPLE) for _ in range(3)]
    with pytest.raises(agentenv.PoolTimeoutError):
        pool.acquire(timeout=0.3)
    kept = envs.pop()
    kept.reset()
    for env in envs:
        env.close()
    eventually(lambda: len(pool._lender._envs) == 1)
    assert kept.step("echo alive")[0] == "alive\n"


def test_with_too_little_memory_it_lends_one_at_a_time(closing):
    pool = make_pool(closing, 2, max_size=4, min_free_mib="1T")
    with pool.acquire(timeout=0), pytest.raises(agentenv.PoolTimeoutError, match="min_free_mib"):
        pool.acquire(timeout=0.2)
    assert (len(pool._lender._envs), pool.acquire(timeout=0).reset()[1]["error"]) == (2, "")


def test_an_idle_machine_is_paused_and_woken_with_its_state(closing, defaults):
    pool = make_pool(closing, pause_after=0.2, **defaults)
    env = pool.acquire()
    env.reset()
    env.step("answer=yes")
    eventually(lambda: pool._lender.depths()["paused"])
    assert env.step("submit $answer")[1] == 1


def test_a_dropped_env_comes_back(pool):
    pool.acquire().reset()
    assert pool.acquire(timeout=AMPLE).reset()[1]["error"] == ""


def test_an_unused_env_is_taken_back_but_never_during_a_step(closing):
    pool = make_pool(closing, reclaim_after=1, pause_after=0.3)
    env = pool.acquire()
    env.reset()
    assert env.step("sleep 2; echo whole")[0] == "whole\n"
    with (
        pool.acquire(timeout=AMPLE),
        pytest.raises(agentenv.UsageError, match="took this env back"),
    ):
        env.step("ls")


def test_a_pool_needs_an_env_or_room_to_grow():
    with pytest.raises(agentenv.ArgumentError, match="size must be from 1 to 65536, not 0"):
        agentenv.Pool("Terminal-v0", size=0)


def test_its_envs_share_their_tasks_and_their_reward_workers(closing):
    pool = make_pool(closing, 2, reward_workers=1)
    one, other = (closing(pool.acquire()).unwrapped._engine._local for _ in range(2))
    assert (one.resolver, one.rewards) == (other.resolver, other.rewards)
