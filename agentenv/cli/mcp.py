"""Serve a machine, or a task, to one MCP client on stdin and stdout. Needs the extra `mcp`.

A task that the client leaves unsubmitted is graded as it stands.
"""

import argparse
import asyncio
import json
import os
import signal
import sys
import warnings
from contextlib import AsyncExitStack
from typing import Any

from agentenv import aio
from agentenv._host import config
from agentenv.cli.flags import add_session_flags, check_session_flags, env_options, sandbox_options
from agentenv.errors import host_errors, needs_extra
from agentenv.integrations.docker_exec import shell_status
from agentenv.integrations.episodes import episode_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_session_flags(parser)
    parser.add_argument(
        "--result", metavar="FILE", help="append the task's result here as JSON; default: stderr"
    )


def run(arguments: argparse.Namespace) -> int:
    check_session_flags(arguments, "--result")
    # The server reads stdin on a thread that nothing can stop. Its machine dies with it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not arguments.task:
        asyncio.run(_serve(arguments, None))
        return 0

    # Clients kill their server's process group soon after they leave, and grading may take longer.
    # So a child in a session of its own serves, and learns from this pipe that its parent is gone.
    parent_gone, parent_alive = os.pipe()
    with host_errors("start the server"), warnings.catch_warnings(action="ignore"):
        child = os.fork()  # The only other threads are NumPy's, which bear a fork.
    if child:
        return shell_status(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.close(parent_alive)
    os.setsid()
    asyncio.run(_serve(arguments, parent_gone))
    return 0


async def _serve(arguments: argparse.Namespace, parent_gone: int | None) -> None:
    with needs_extra("mcp"):
        from agentenv.integrations.mcp import TaskTools, Tools, serve

    async with AsyncExitStack() as stack:
        if parent_gone is None:
            box = await stack.enter_async_context(aio.Sandbox(**sandbox_options(arguments)))
            await serve(Tools(box, arguments.timeout))
            return
        results = sys.stderr
        if arguments.result:
            with host_errors("open the file for the result"):
                path = config.as_path("--result", arguments.result)
                results = stack.enter_context(path.open("a"))

        def report(result: Any) -> None:
            print(json.dumps(result), file=results, flush=True)

        options = episode_options(arguments.task) | env_options(arguments)
        pool = aio.Pool("Terminal-v0", 1, image=arguments.image, **options)
        env = await stack.enter_async_context((await stack.enter_async_context(pool)).acquire())
        instruction, _ = await env.reset(seed=arguments.seed)
        tools = TaskTools(env, instruction, arguments.timeout, report)
        serving, left = asyncio.create_task(serve(tools)), asyncio.Event()
        serving.add_done_callback(lambda _: left.set())
        (loop := asyncio.get_running_loop()).add_reader(parent_gone, left.set)
        await left.wait()
        loop.remove_reader(parent_gone)
        await tools.submit()
    if not serving.done():
        os._exit(0)  # It would wait for that thread.
    serving.result()
