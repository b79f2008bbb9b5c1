"""Open a machine by hand.

On a terminal, the guest gets one too, so that editors and Ctrl-C work. Otherwise each command is
one step, as a policy would take it. Ctrl-D or `exit` leaves, and `submit` ends a task.
"""

import argparse
import asyncio
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress

import agentenv
from agentenv.aio.base import EpisodeSandbox
from agentenv.aio.sandbox import wrapping
from agentenv.cli.attach import attach
from agentenv.cli.flags import add_session_flags, check_session_flags, env_options, sandbox_options
from agentenv.cli.output import printable
from agentenv.machines.guest.streams import OldAgentError
from agentenv.tasks.loading import one_task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", dest="line", metavar="COMMAND", help="run this, and exit as it does")
    parser.add_argument(
        "--steps", action="store_true", help="take commands as steps, even on a terminal"
    )
    add_session_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    check_session_flags(arguments)
    commands = _read_commands() if arguments.line is None else iter([arguments.line])
    return (_play_task if arguments.task else _explore)(arguments, commands, arguments.timeout)


def _wants_terminal(arguments: argparse.Namespace) -> bool:
    is_at_one = sys.stdin.isatty() and sys.stdout.isatty()
    return is_at_one and arguments.line is None and not arguments.steps


def _explore(arguments: argparse.Namespace, commands: Iterator[str], timeout: float) -> int:
    status = 0
    with agentenv.Sandbox(**sandbox_options(arguments)) as box:
        with suppress(OldAgentError):
            if _wants_terminal(arguments):
                return asyncio.run(attach(wrapping(box)))
        for command in commands:
            try:
                result = box.run(command, timeout)
            except KeyboardInterrupt:
                _show(box.run("").output + "\n[stopped]")
                status = 130
                continue
            _show(result.output)
            if result.timed_out:
                print(f"[stopped after {timeout:g} s]", file=sys.stderr)
            if result.shell_lost and arguments.line is None:
                print("[the shell ended, and a new one starts]", file=sys.stderr)
            status = result.exit_code
    return status


def _play_task(arguments: argparse.Namespace, commands: Iterator[str], timeout: float) -> int:
    options = {"step_timeout": timeout, "max_episode_steps": None, **env_options(arguments)}
    task = one_task(arguments.task)
    with agentenv.make("Terminal-v0", image=arguments.image, warm_spares=False, **options) as env:
        _show(env.reset(seed=arguments.seed, options={"task": task})[0])
        if _wants_terminal(arguments):
            commands = _in_a_terminal(EpisodeSandbox(env.get_wrapper_attr("sandbox")), commands)
        for command in commands:
            observation, reward, terminated, truncated, info = env.step(command)
            _show(observation)
            if terminated or truncated:
                _show(info["error"] or info["verifier_output"])
                _show(info["reward_reason"])
                _show(f"reward {reward:g} with seed {info['seed']}")
                return 0 if info["success"] else 1
    return 1


def _in_a_terminal(box: EpisodeSandbox, lines: Iterator[str]) -> Iterator[str]:
    """An empty action after each `submit`, to have it graded. A task may have several steps."""
    try:
        while True:
            asyncio.run(attach(box, lambda: box.submitted))
            print()
            if not box.submitted:
                return
            yield ""
    except OldAgentError:
        yield from lines


def _show(text: str) -> None:
    if sys.stdout.isatty():
        text = printable(text)
    print(text, end="" if text.endswith("\n") or not text else "\n", flush=True)


def _read_commands() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and history)
    command = ""
    while True:
        try:
            command += input(("> " if command else "agentenv# ") if interactive else "") + "\n"
        except KeyboardInterrupt:
            command = ""
            print()
            continue
        except EOFError:
            yield from filter(None, [command])
            return
        if command.strip() == "exit":
            return
        if not _is_unfinished(command):
            yield command
            command = ""


def _is_unfinished(command: str) -> bool:
    """Ask the host's bash, which with -n reads its input and runs none of it."""
    if (len(command) - 1 - len(command[:-1].rstrip("\\"))) % 2:
        return True
    check = subprocess.run(
        ["bash", "--norc", "-n"],
        input=os.fsencode(command),
        capture_output=True,
        env={},
        check=False,
    )
    return bool(re.search(rb"end.of.file|EOF", check.stderr))
