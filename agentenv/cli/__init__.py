"""The `agentenv` command."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import agentenv
from agentenv._host import config
from agentenv._host.text_files import read_table
from agentenv.cli import (
    check,
    demo,
    doctor,
    eval,
    image,
    mcp,
    replay,
    report,
    serve,
    setup,
    shell,
    stress,
)
from agentenv.cli.output import printable

_COMMANDS = (demo, doctor, setup, shell, image, check, eval, replay, report, stress, serve, mcp)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agentenv", description="Disposable Linux machines for RL."
    )
    parser.add_argument("--version", action="version", version=agentenv.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in _COMMANDS:
        name, summary = module.__name__.split(".")[-1], (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


@contextmanager
def _telling_of_images() -> Iterator[None]:
    """A build takes minutes, and where there is no terminal it has no progress bar."""
    logger, handler = logging.getLogger("agentenv.images"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _monitoring(arguments: argparse.Namespace) -> AbstractContextManager[object]:
    path = getattr(arguments, "config", None)
    is_wanted = path and "monitoring" in read_table(config.as_path("--config", path))
    return agentenv.monitor(arguments.config) if is_wanted else nullcontext()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings(), _telling_of_images(), _monitoring(arguments):
            warnings.showwarning = lambda message, *_: print(f"note: {message}", file=sys.stderr)
            return int(arguments.run(arguments))
    except agentenv.AgentEnvError as error:
        print(printable(f"agentenv {arguments.command}: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
