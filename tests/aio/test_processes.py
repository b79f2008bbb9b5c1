"""Processes, file calls and ports in `aio`. They share all but their waits with the plain ones."""

import asyncio
import signal
import socket
import threading

import pytest

import agentenv
from agentenv import aio
from tests.support import SLEEPERS, write_files

on_namespace = pytest.mark.parametrize("backend", ["namespace"])


def first_byte(port):
    with socket.create_connection(("127.0.0.1", port)) as client:
        return client.recv(1)


def run(backend, work):
    async def main():
        async with aio.Sandbox(backend=backend) as box:
            await work(box)

    asyncio.run(main())


@pytest.mark.slow_when_emulated
def test_a_process_is_talked_to_across_a_pause(backend):
    async def work(box):
        async with box.spawn("cat; seq 3; echo -n last; echo bye >&2; exec sleep 999") as process:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(process.stdout.readline(), 0.05)
            reading = asyncio.ensure_future(process.stdout.readline())
            await box.pause()
            writing = asyncio.ensure_future(process.stdin.write("héllo\n"))
            await box.resume()
            assert (await reading, await writing) == ("héllo\n".encode(), 7)
            await process.stdin.close()
            assert (await process.stderr.read(99), await process.poll()) == (b"bye\n", None)
            await process.kill(signal.SIGTERM)
            assert [line async for line in process.stdout] == [b"1\n", b"2\n", b"3\n", b"last"]
            assert (await process.wait(), process.timed_out) == (-signal.SIGTERM, False)

    run(backend, work)


@on_namespace
def test_200_calls_wait_at_once_on_no_thread(backend):
    async def work(box):
        threads = threading.active_count()
        await box.exec("mkfifo /tmp/go")
        script = "exec 3<>/tmp/go; >$$; read -rn1 -u3; echo $N"
        calls = asyncio.gather(*(box.exec(script, env={"N": str(n)}) for n in range(200)))
        while len(await box.listdir()) < 200:
            await asyncio.sleep(0.05)
        assert threading.active_count() <= threads
        await box.exec("cat >/tmp/go", input=b"x" * 200)
        assert [int(done.stdout) for done in await calls] == list(range(200))

    run(backend, work)


@on_namespace
def test_cancelling_exec_kills_its_tree(backend):
    async def work(box):
        call = asyncio.ensure_future(box.exec("sleep 999 & sleep 999"))
        while len((await box.run(SLEEPERS)).output.split()) < 2:
            await asyncio.sleep(0.05)
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)
        while (await box.run(SLEEPERS)).output:
            await asyncio.sleep(0.05)
        assert call.cancelled()

    run(backend, work)


@on_namespace
def test_files_a_terminal_and_a_port(backend, tmp_path):
    async def work(box):
        await box.upload(write_files(tmp_path / "in", {"a": "one"}), "in")
        await box.mkdir("out")
        await box.move("in/a", "out/a")
        await box.write("out/b", "two", user="root")
        await box.remove("in")
        assert [entry.name for entry in await box.listdir()] == ["out"]
        assert ((await box.stat("out/a")).size, await box.read("out/b", user=0)) == (3, b"two")
        await box.download("out", tmp_path / "out")

        process = await box.spawn("read; stty size", pty=(24, 80))
        await process.resize(5, 6)
        await process.stdin.write("\n")
        assert await process.stdout.read() == b"\r\n5 6\r\n"
        await process.close()

        async with box.forward(8000) as port:
            with pytest.raises(ConnectionResetError):  # Nothing listens there.
                await asyncio.to_thread(first_byte, port)

    run(backend, work)
    assert (tmp_path / "out/a").read_text() == "one"


@on_namespace
def test_an_env_has_its_episodes_sandbox(defaults):
    async def main():
        async with aio.Pool("Terminal-v0", 1, **defaults) as pool:
            async with pool.acquire() as env:
                await env.reset()
                box = env.sandbox
                step = asyncio.ensure_future(env.step("until [[ -e go ]]; do sleep 0.01; done"))
                await box.exec("submit yes; >go")
                assert (box.submitted, (await step)[1]) == (True, 1)
            with pytest.raises(agentenv.UsageError, match="episode is gone"):
                await box.exec("true")

    asyncio.run(main())
