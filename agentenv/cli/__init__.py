"""The `agentenv` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence

import agentenv
from agentenv.cli import (
    check,
    demo,
    doctor,
    eval,
    image,
    replay,
    report,
    serve,
    setup,
    shell,
    stress,
)
from agentenv.cli.terminal import printable

_COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (demo, doctor, setup, shell, image, check, eval, replay, report, stress, serve)
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agentenv", description="Disposable Linux machines for RL."
    )
    parser.add_argument("--version", action="version", version=agentenv.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"note: {message}", file=sys.stderr)
            return int(_COMMANDS[arguments.command].run(arguments))
    except agentenv.AgentEnvError as error:
        print(printable(f"agentenv {arguments.command}: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
