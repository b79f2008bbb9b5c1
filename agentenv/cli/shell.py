"""Open a machine by hand.

Each command is one step, as a policy would take it: there is no terminal in the guest.
Ctrl-C stops a command, and Ctrl-D or `exit` leaves.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress

import agentenv
from agentenv.cli.flags import add_machine_flags, add_network_flags, allowed_domains, env_options
from agentenv.cli.terminal import printable
from agentenv.config import seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", dest="line", metavar="COMMAND", help="run this, and exit as it does")
    parser.add_argument("--task", help="play the task at this path, or a built-in one by name")
    parser.add_argument("--image", help="default: the task's, or minimal")
    parser.add_argument("--seed", type=int, help="the task's seed")
    parser.add_argument(
        "--timeout", type=float, default=60, help="seconds per command; default: 60"
    )
    add_machine_flags(parser)
    add_network_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    timeout = seconds("--timeout", arguments.timeout)
    for flag, value in (("--seed", arguments.seed), ("--policy-file", arguments.policy_file)):
        if value is not None and not arguments.task:
            raise agentenv.ArgumentError(f"{flag} needs --task")
    commands = _read_commands() if arguments.line is None else iter([arguments.line])
    return (_play_task if arguments.task else _explore)(arguments, commands, timeout)


def _explore(arguments: argparse.Namespace, commands: Iterator[str], timeout: float) -> int:
    status = 0
    with agentenv.Sandbox(
        arguments.image,
        backend=arguments.backend,
        vm_config=arguments.vm_config,
        allowed_domains=allowed_domains(arguments),
    ) as box:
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
    task: str | agentenv.Task = arguments.task
    if os.path.exists(arguments.task) or "/" in arguments.task:
        if len(tasks := agentenv.load_tasks(arguments.task)) > 1:
            raise agentenv.ArgumentError(f"{arguments.task} holds {len(tasks)} tasks: name one")
        task = tasks[0]
    with agentenv.make("Terminal-v0", image=arguments.image, warm_spares=False, **options) as env:
        _show(env.reset(seed=arguments.seed, options={"task": task})[0])
        for command in commands:
            observation, reward, terminated, truncated, info = env.step(command)
            _show(observation)
            if terminated or truncated:
                _show(f"reward {reward:g} with seed {info['seed']}\n{info['error']}".strip())
                return 0 if info["success"] else 1
    return 1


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
