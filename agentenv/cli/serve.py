"""Serve an env to OpenEnv's clients, with a machine for each. Needs the extra `openenv`.

Beyond loopback, clients must send the token in $AGENTENV_TOKEN.
"""

import argparse
import json
import os
import signal
import socket
from contextlib import ExitStack

import agentenv
from agentenv import config
from agentenv.cli.flags import add_env_flags, add_json_flag, chosen_env_options
from agentenv.errors import host_errors, lacks_extra
from agentenv.integrations.admission import MAX_MESSAGE_BYTES, guarded, is_loopback

_SHORTEST_TOKEN = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    parser.add_argument("--max-clients", type=int, default=64, metavar="N", help="default: 64")
    add_env_flags(parser)
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    host, token = arguments.host, os.environ.get("AGENTENV_TOKEN", "")
    if (token or not is_loopback(host)) and len(token) < _SHORTEST_TOKEN:
        raise agentenv.ArgumentError(
            f"To serve on {host}, set AGENTENV_TOKEN to a secret of {_SHORTEST_TOKEN} characters "
            "or more"
        )
    port = config.whole_number("--port", arguments.port, 0, 65535)
    most = config.whole_number("--max-clients", arguments.max_clients, 1, 4096)
    try:
        import uvicorn

        from agentenv.integrations.openenv import _app_for
    except ImportError as error:
        raise lacks_extra("openenv", error) from None

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        is_v6 = ":" in host
        with host_errors(f"listen on {host} port {port}"):
            family = socket.AF_INET6 if is_v6 else socket.AF_INET
            listener = stack.enter_context(socket.create_server((host, port), family=family))
        options = chosen_env_options(arguments)
        pool = stack.enter_context(agentenv.Pool(arguments.env, 1, max_size=most, **options))
        url = f"http://{f'[{host}]' if is_v6 else host}:{listener.getsockname()[1]}"
        said = json.dumps({"url": url}) if arguments.json else f"Serving {arguments.env} at {url}"
        print(said, flush=True)
        settings = uvicorn.Config(
            guarded(_app_for(pool, most), token),
            log_level="warning",
            ws_max_size=MAX_MESSAGE_BYTES,
            timeout_graceful_shutdown=1,
        )
        uvicorn.Server(settings).run([listener])
    return 0
