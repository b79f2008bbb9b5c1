"""Serve a machine, or a task, to one MCP client on stdin and stdout. Needs the extra `mcp`.

A task that the client leaves unsubmitted is graded as it stands.
"""

import argparse
import asyncio
import json
import signal
import sys
from contextlib import AsyncExitStack
from typing import Any

from agentenv import aio, config
from agentenv.cli.flags import add_session_flags, check_session_flags, env_options, sandbox_options
from agentenv.errors import host_errors, lacks_extra
from agentenv.integrations.grading import episode_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_session_flags(parser)
    parser.add_argument(
        "--result", metavar="FILE", help="append the task's result here as JSON; default: stderr"
    )


def run(arguments: argparse.Namespace) -> int:
    check_session_flags(arguments, "--result")
    # The server reads stdin on a thread that nothing can stop. Its machine dies with it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(_serve(arguments))
    return 0


async def _serve(arguments: argparse.Namespace) -> None:
    try:
        from agentenv.integrations.mcp import TaskTools, Tools, serve
    except ImportError as error:
        raise lacks_extra("mcp", error) from None

    async with AsyncExitStack() as stack:
        if not arguments.task:
            box = await stack.enter_async_context(aio.Sandbox(**sandbox_options(arguments)))
            await serve(Tools(box, arguments.timeout))
            return
        results = sys.stderr
        if arguments.result:
            with host_errors("open the file for the result"):
                results = stack.enter_context(
                    config.as_path("--result", arguments.result).open("a")
                )

        def report(result: Any) -> None:
            print(json.dumps(result), file=results, flush=True)

        options = episode_options(arguments.task) | env_options(arguments)
        pool = aio.Pool("Terminal-v0", 1, image=arguments.image, **options)
        env = await stack.enter_async_context((await stack.enter_async_context(pool)).acquire())
        instruction, _ = await env.reset(seed=arguments.seed)
        await serve(tools := TaskTools(env, instruction, arguments.timeout, report))
        await tools.submit()
