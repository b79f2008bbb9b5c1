import asyncio
import os
import signal
import threading

import pytest

import agentenv
from agentenv import aio
from tests.support import AMPLE, agent_pid, eventually, machine_of, sleepers


def test_a_sandbox_runs_moves_files_and_forks(backend):
    async def main():
        async with aio.Sandbox(backend=backend) as box:
            await box.write("a", "héllo")
            long = await box.run(
                f"kept=yes; : {'x' * 1_000_000}; cat a; exit_with() {{ return 3; }}; exit_with"
            )
            (child,) = await box.fork()
            async with child:
                await box.reset()
                echoes = await asyncio.gather(*(b.run("echo $kept") for b in (child, box, child)))
                return long, [each.output for each in echoes], await child.read("a")

    long, echoes, content = asyncio.run(main())
    assert (long.output, long.exit_code) == ("héllo", 3)
    assert (echoes, content.decode()) == (["yes\n", "\n", "yes\n"], "héllo")


def test_cancelling_stops_the_command_and_keeps_the_shell(backend):
    async def main():
        async with aio.Sandbox(backend=backend) as box:
            await box.run("kept=yes")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(box.run("sleep 999; kept=no", timeout=9999), 0.5)
            return await box.run("echo $kept")

    assert asyncio.run(main()).output == "yes\n"


def test_steps_in_flight_take_no_threads():
    """No step ends until all have begun."""
    task = agentenv.Task("", verify="true")

    async def main():
        async with aio.Pool(
            "Terminal-v0",
            48,
            backend="namespace",
            tasks=[task],
            step_timeout=AMPLE,
            warm_spares=False,
        ) as pool:
            envs = [await pool.acquire() for _ in range(48)]
            for env in envs:
                await env.reset()
            threads = threading.active_count()
            steps = [asyncio.create_task(env.step("sleep 999; submit")) for env in envs]
            await asyncio.sleep(0)
            assert all(env._env.unwrapped._engine.table.pending_count for env in envs)
            assert threading.active_count() <= threads
            for env in envs:
                os.kill(
                    eventually(lambda env=env: sleepers(machine_of(env._env).process.pid))[0], 9
                )
            return [step[1] for step in await asyncio.gather(*steps)]

    assert asyncio.run(main()) == [1] * 48


def test_rollouts_queue_for_a_small_pool(defaults):
    async def rollout(pool, number):
        task = agentenv.Task(f"Say {number}.", reward=lambda outcome: outcome.answer == str(number))
        async with pool.acquire(timeout=AMPLE) as env:
            instruction, _ = await env.reset(options={"task": task})
            return instruction, (await env.step(f"submit $(ls){number}; touch litter"))[1]

    async def main():
        async with aio.Pool("Terminal-v0", 2, **defaults) as pool:
            return await asyncio.gather(*(rollout(pool, number) for number in range(3)))

    assert asyncio.run(main()) == [(f"Say {n}.", 1) for n in range(3)]


def test_a_cancelled_step_or_wait_loses_nothing():
    async def main():
        async with aio.Pool("Terminal-v0", 1, backend="namespace", step_timeout=9999) as pool:
            async with pool.acquire() as env:
                await env.reset()
                for waiting in (env.step("sleep 999"), pool.acquire()):
                    with pytest.raises(TimeoutError):
                        await asyncio.wait_for(waiting, 0.1)
                with pytest.raises(agentenv.PoolTimeoutError):
                    await pool.acquire(timeout=0.05)
                with pytest.raises(agentenv.UsageError, match="reset"):
                    await env.step("ls")
            async with pool.acquire(timeout=AMPLE) as env:
                await env.reset()
                return (await env.step("echo new"))[0]

    assert asyncio.run(main()) == "new\n"


def test_a_silent_machine_is_given_up(monkeypatch):
    monkeypatch.setattr("agentenv._core.channel.GRACE_SECONDS", 0.1)

    async def main():
        async with aio.Sandbox(backend="namespace") as box:
            os.kill(agent_pid(box._box._machine), signal.SIGSTOP)
            with pytest.raises(agentenv.MachineError, match="stopped answering"):
                await box.run("ls", timeout=0.1)
        async with (
            aio.Pool("Terminal-v0", 1, backend="namespace", timeout=0.1) as pool,
            pool.acquire() as env,
        ):
            await env.reset()
            os.kill(agent_pid(machine_of(env._env)), signal.SIGSTOP)
            return (await env.step("ls"))[4]["error"]

    assert asyncio.run(main()) == "The machine stopped answering"
