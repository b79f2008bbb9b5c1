"""Flags that several commands share."""

import argparse

from agentenv.config import BACKENDS


def add_machine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=BACKENDS, help="default: $AGENTENV_BACKEND, or auto")
    parser.add_argument(
        "--vm-config", metavar="FILE", help="the machine's options, in YAML or TOML"
    )


def machine_options(arguments: argparse.Namespace) -> dict[str, str | None]:
    return {"backend": arguments.backend, "vm_config": arguments.vm_config}


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
