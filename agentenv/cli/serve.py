"""Serve an env to OpenEnv's clients, or sandboxes to E2B's. Each API needs the extra of its name.

OpenEnv's clients beyond loopback, and all of E2B's, must send the token in $AGENTENV_TOKEN. For
E2B's, one is made if that is not set.
"""

import argparse
import json
import os
import signal
from contextlib import ExitStack

import agentenv
from agentenv._host import config
from agentenv.cli import serve_e2b
from agentenv.cli.flags import (
    add_address_flags,
    add_env_flags,
    add_json_flag,
    chosen_env_options,
    listening,
)
from agentenv.errors import needs_extra
from agentenv.integrations.admission import MAX_MESSAGE_BYTES, guarded, is_loopback

_SHORTEST_TOKEN = 16
_OPENENV_FLAGS = ("max_clients", "env", "tasks", "parsers", "policy_file")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--api", choices=("openenv", "e2b"), default="openenv", help="default: openenv"
    )
    add_address_flags(parser)
    parser.add_argument("--max-clients", type=int, default=64, metavar="N", help="default: 64")
    add_env_flags(parser)
    add_json_flag(parser)
    serve_e2b.add_arguments(parser)


def _refuse_other_apis_flags(arguments: argparse.Namespace) -> None:
    add_arguments(parser := argparse.ArgumentParser())
    for name in _OPENENV_FLAGS if arguments.api == "e2b" else serve_e2b.FLAGS:
        if getattr(arguments, name) != parser.get_default(name):
            raise agentenv.ArgumentError(f"--api {arguments.api} has no --{name.replace('_', '-')}")


def run(arguments: argparse.Namespace) -> int:
    _refuse_other_apis_flags(arguments)
    host, token = arguments.host, os.environ.get("AGENTENV_TOKEN", "")
    needs_token = arguments.api == "openenv" and not is_loopback(host)
    if (token or needs_token) and len(token) < _SHORTEST_TOKEN:
        raise agentenv.ArgumentError(
            f"To serve on {host}, set AGENTENV_TOKEN to a secret of {_SHORTEST_TOKEN} characters "
            "or more"
        )
    (serve_e2b.run if arguments.api == "e2b" else _serve_openenv)(arguments, token)
    return 0


def _serve_openenv(arguments: argparse.Namespace, token: str) -> None:
    config.whole_number("--port", arguments.port, 0, 65535)
    most = config.whole_number("--max-clients", arguments.max_clients, 1, 4096)
    with needs_extra("openenv"):
        import uvicorn

        from agentenv.integrations.openenv import _app_for

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        listener, url = stack.enter_context(listening(arguments, "http"))
        options = chosen_env_options(arguments)
        pool = stack.enter_context(agentenv.Pool(arguments.env, 1, max_size=most, **options))
        said = json.dumps({"url": url}) if arguments.json else f"Serving {arguments.env} at {url}"
        print(said, flush=True)
        settings = uvicorn.Config(
            guarded(_app_for(pool, most), token),
            log_level="warning",
            ws_max_size=MAX_MESSAGE_BYTES,
            timeout_graceful_shutdown=1,
        )
        uvicorn.Server(settings).run([listener])
