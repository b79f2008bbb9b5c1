"""envd's service `process.Process`: commands and terminals."""

import base64
import json
import signal
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentenv.errors import GuestFileError
from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.processes import Process
from agentenv.integrations.e2b.routes import connect
from agentenv.integrations.e2b.routes.bodies import Body, body_of
from agentenv.integrations.e2b.routes.caller import guest_of, user_of
from agentenv.machines.guest.handles import Exit, Stream
from agentenv.sandbox.commands import terminal_size

_KEEPALIVE: object = {"event": {"keepalive": {}}}


class _Config(Body):
    cmd: str
    args: list[str] = Field([])
    envs: dict[str, str] = Field({})
    cwd: str = ""


class _Size(Body):
    rows: int = 24
    cols: int = 80


class _Terminal(Body):
    size: _Size = _Size()


class _Start(Body):
    process: _Config
    pty: _Terminal | None = None
    tag: str = ""
    stdin: bool = True


class _Selector(Body):
    pid: int = 0
    tag: str = ""


class _Input(Body, val_json_bytes="base64"):
    stdin: bytes = b""
    pty: bytes = b""


class _Call(Body):
    """The fields of all the calls on a process that runs."""

    process: _Selector = _Selector()
    input: _Input = _Input()
    pty: _Terminal = _Terminal()
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL", 9, 15] | None = None


class _StreamedInput(Body):
    start: _Call | None = None
    data: _Call | None = None


def _find(request: Request, call: _Call) -> Process:
    return guest_of(request).processes.find(call.process.pid, call.process.tag)


def _ending(ended: Exit) -> dict[str, Any]:
    if ended.timed_out:
        raise ApiError(504, "The process was killed at its time-out")
    status = f"exit status {ended.code}"
    if ended.code < 0:
        name = signal.strsignal(-ended.code) if -ended.code in signal.valid_signals() else None
        status = f"signal: {(name or str(-ended.code)).lower()}"
    ending = {"exitCode": max(ended.code, -1), "exited": ended.code >= 0, "status": status}
    return ending | ({"error": status} if ended.code else {})


async def _events(find: Callable[[], Awaitable[Process]]) -> AsyncGenerator[object]:
    """It finds the process and listens in one step, so that it misses nothing."""
    process = await find()
    names = {Stream.STDOUT: "pty" if process.record.has_terminal else "stdout"}
    with process.listening() as events:
        yield {"event": {"start": {"pid": process.record.pid}}}
        async for event in events:
            if isinstance(event, Exit):
                yield {"event": {"end": _ending(event)}}
            else:
                stream, data = names.get(event[0], "stderr"), base64.b64encode(event[1]).decode()
                yield {"event": {"data": {stream: data}}}


async def start(request: Request) -> Response:
    call, guest = await connect.message_of(request, _Start), guest_of(request)
    config, user = call.process, await user_of(request)
    size = (call.pty.size.rows, call.pty.size.cols) if call.pty else None
    words, timeout = [config.cmd, *config.args], connect.timeout_of(request)
    command = guest.command(words, user, config.cwd, config.envs, timeout, size)
    command = command._replace(has_input=call.stdin)

    async def begin() -> Process:
        try:
            listed = config.model_dump_json(exclude_defaults=True)
            return await guest.processes.start(command, listed, call.tag)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise ApiError(400, f"The command cannot start: {error.strerror}") from None

    return connect.streamed(request, _events(begin), _KEEPALIVE)


async def listen(request: Request) -> Response:
    call = await connect.message_of(request, _Call)

    async def find() -> Process:
        return _find(request, call)

    return connect.streamed(request, _events(find), _KEEPALIVE)


async def list_all(request: Request) -> Response:
    listed = [
        {
            "pid": each.pid,
            "config": json.loads(each.config),
            **({"tag": each.tag} if each.tag else {}),
        }
        for each in guest_of(request).processes.records
    ]
    return JSONResponse({"processes": listed})


async def _write(process: Process, given: _Input) -> None:
    try:
        await process.write(given.stdin or given.pty)
    except GuestFileError:
        raise ApiError(400, "The process's stdin is closed, or it began with stdin=False") from None


async def send_input(request: Request) -> Response:
    call = await body_of(request, _Call)
    await _write(_find(request, call), call.input)
    return JSONResponse({})


async def stream_input(request: Request) -> Response:
    target = _Call()
    async for message in connect.messages_of(request, _StreamedInput):
        target = message.start or target
        if message.data:
            await _write(_find(request, target), message.data.input)
    return Response(connect.frame({}) + connect.last_frame(), media_type=connect.STREAM_TYPE)


async def close_input(request: Request) -> Response:
    if (process := _find(request, await body_of(request, _Call))).record.has_terminal:
        raise ApiError(400, "A terminal's input cannot be closed: send Ctrl-D")
    await process.close_input()
    return JSONResponse({})


async def send_signal(request: Request) -> Response:
    if not (call := await body_of(request, _Call)).signal:
        raise ApiError(400, "The signal must be SIGTERM or SIGKILL")
    is_kill = call.signal in ("SIGNAL_SIGKILL", signal.SIGKILL)
    await _find(request, call).send_signal(signal.SIGKILL if is_kill else signal.SIGTERM)
    return JSONResponse({})


async def resize(request: Request) -> Response:
    call = await body_of(request, _Call)
    if not (process := _find(request, call)).record.has_terminal:
        raise ApiError(400, "The process has no terminal")
    await process.handle.resize(*terminal_size(call.pty.size.rows, call.pty.size.cols))
    return JSONResponse({})


ROUTES = [
    Route(f"/process.Process/{name}", endpoint, methods=["POST"])
    for name, endpoint in {
        "Start": start,
        "Connect": listen,
        "List": list_all,
        "SendInput": send_input,
        "StreamInput": stream_input,
        "CloseStdin": close_input,
        "SendSignal": send_signal,
        "Update": resize,
    }.items()
]
