"""`agentenv mcp`, with MCP's own client."""

import json
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from mcp import Client, StdioServerParameters

from tests.integrations.harnesses.work import PATCH, WRITE_PATCH
from tests.support import BRIEFLY, descendants, eventually, reap_orphans

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def session(*flags):
    arguments = ["-m", "agentenv", "mcp", *map(str, flags)]
    server = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    async with Client(server) as client:

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            return ("error: " if result.is_error else "") + result.content[0].text

        yield call, {tool.name: tool for tool in (await client.list_tools()).tools}


async def test_a_client_solves_a_graded_task_and_a_long_patch_comes_out_whole(task_file, tmp_path):
    result = tmp_path / "result.jsonl"
    async with session("--task", task_file, "--seed", 7, "--result", result) as (call, tools):
        assert tools.keys() == {"get_task", "run", "read_file", "write_file", "edit_file", "submit"}
        assert tools["run"].input_schema["required"] == ["command"]
        assert "Mend the word" in await call("get_task")
        await call("edit_file", path="word", old="eh", new="he")
        await call("run", command=WRITE_PATCH)
        assert await call("read_file", path="patch") == PATCH
        assert await call("run", command="cat patch", max_output_bytes=1 << 20) == PATCH
        await call("write_file", path="patch", content=PATCH)
        assert await call("submit") == "The task is over, with a reward of 1."
        assert "has been submitted" in await call("read_file", path="patch")
    expected = {"reward": 1, "task": "mend", "seed": 7, "success": True, "error": ""}
    assert json.loads(result.read_text()) == expected


async def test_a_task_that_is_left_is_graded_as_it_stands(task_file, tmp_path):
    async with session("--task", task_file, "--result", tmp_path / "result") as (call, _):
        await call("run", command=WRITE_PATCH)
    assert json.loads(eventually((tmp_path / "result").read_text))["reward"] == 0


def test_a_task_is_graded_after_the_client_has_killed_the_server(penalised_task, tmp_path):
    argv = [sys.executable, "-m", "agentenv", "mcp", "--task", penalised_task]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(argv, start_new_session=True, **pipes) as server:
        server.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        server.stdin.flush()
        assert json.loads(server.stdout.readline())["id"] == 1
        os.killpg(server.pid, signal.SIGKILL)
        assert json.loads(server.stderr.read())["reward"] == -0.25
    eventually(lambda: reap_orphans() or not descendants())


async def test_a_model_that_wrecks_its_machine_fails_at_once(penalised_task):
    async with session("--task", penalised_task) as (call, _):
        assert await call("run", command="kill -9 $$") == "\n[exit code 137]"
        await call("run", command="rm /bin/bash /bin/sh")
        assert (await call("run", command="ls")).endswith("with a reward of -0.25.")


async def test_a_task_is_graded_at_its_time_limit(penalised_task):
    with penalised_task.open("a") as file:
        file.write(f"limits = {{ episode_timeout = {BRIEFLY} }}")
    async with session("--task", penalised_task) as (call, _):
        for _ in range(3):
            if "reward" in (said := await call("run", command="sleep 999")):
                break
        assert said.endswith("with a reward of -0.25.")


async def test_the_submit_command_ends_a_task_too():
    async with session("--task", "list-files") as (call, _):
        assert "a reward of 1" in await call("run", command="submit $(ls)")


async def test_a_sandboxs_tools_say_what_went_wrong():
    async with session() as (call, tools):
        assert "submit" not in tools
        assert await call("run", command="echo a; echo b >&2; exit 3") == "a\nb\n\n[exit code 3]"
        assert "[killed after" in await call("run", command="sleep 999", timeout=BRIEFLY)
        assert "/app/nope: No such file" in await call("read_file", path="nope")
        await call("write_file", path="a/b", content="é é")
        refusal = await call("edit_file", path="a/b", old="é", new="e")
        assert (refusal.startswith("error"), "2 times" in refusal) == (True, True)
        assert await call("read_file", path="a/b") == "é é"
