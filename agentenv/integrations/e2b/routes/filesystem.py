"""envd's service `filesystem.Filesystem`: entries, folders and watches."""

import secrets
from collections.abc import AsyncGenerator

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentenv._host.filetree import MAX_DEPTH
from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.filesystem import Watch
from agentenv.integrations.e2b.routes import connect
from agentenv.integrations.e2b.routes.bodies import Body, body_of
from agentenv.integrations.e2b.routes.caller import guest_of, user_of


class _Call(Body):
    """The fields of all the calls."""

    path: str = ""
    source: str = ""
    destination: str = ""
    depth: int = Field(1, ge=0, lt=1 << 32)
    recursive: bool = False
    include_entry: bool = False
    watcher_id: str = ""


async def _resolve(request: Request, path: str) -> str:
    return guest_of(request).resolve(await user_of(request), path)


async def stat(request: Request) -> Response:
    path = await _resolve(request, (await body_of(request, _Call)).path)
    return JSONResponse({"entry": await guest_of(request).filesystem.stat(path)})


async def list_folder(request: Request) -> Response:
    call = await body_of(request, _Call)
    path, depth = await _resolve(request, call.path), min(call.depth, MAX_DEPTH)
    return JSONResponse({"entries": await guest_of(request).filesystem.listdir(path, depth)})


async def make_folder(request: Request) -> Response:
    path = await _resolve(request, (await body_of(request, _Call)).path)
    entry = await guest_of(request).filesystem.mkdir(path, await user_of(request))
    return JSONResponse({"entry": entry})


async def move(request: Request) -> Response:
    call = await body_of(request, _Call)
    source, target = await _resolve(request, call.source), await _resolve(request, call.destination)
    entry = await guest_of(request).filesystem.move(source, target, await user_of(request))
    return JSONResponse({"entry": entry})


async def remove(request: Request) -> Response:
    if not (path := (await body_of(request, _Call)).path):
        raise ApiError(400, "The path to remove is empty")
    await guest_of(request).filesystem.remove(await _resolve(request, path))
    return JSONResponse({})


async def _watch(request: Request, call: _Call) -> Watch:
    return await guest_of(request).filesystem.watch(
        await _resolve(request, call.path),
        is_recursive=call.recursive,
        with_entries=call.include_entry,
    )


async def stream_changes(request: Request) -> Response:
    call = await connect.message_of(request, _Call)

    async def events() -> AsyncGenerator[object]:
        watch = await _watch(request, call)
        try:
            yield {"start": {}}
            while True:
                if event := await watch.next():
                    yield {"filesystem": event}
        finally:
            await watch.close()

    return connect.streamed(request, events(), {"keepalive": {}})


async def create_watcher(request: Request) -> Response:
    watch = await _watch(request, await body_of(request, _Call))
    guest_of(request).watches[watcher_id := secrets.token_hex(8)] = watch
    return JSONResponse({"watcherId": watcher_id})


def _find_watch(request: Request, watcher_id: str) -> Watch:
    if not (watch := guest_of(request).watches.get(watcher_id)):
        raise ApiError(404, f"The watcher {watcher_id:.40} was not found")
    return watch


async def poll_watcher(request: Request) -> Response:
    watch = _find_watch(request, (await body_of(request, _Call)).watcher_id)
    return JSONResponse({"events": await watch.poll()})


async def remove_watcher(request: Request) -> Response:
    watch = _find_watch(request, watcher_id := (await body_of(request, _Call)).watcher_id)
    del guest_of(request).watches[watcher_id]
    await watch.close()
    return JSONResponse({})


ROUTES = [
    Route(f"/filesystem.Filesystem/{name}", endpoint, methods=["POST"])
    for name, endpoint in {
        "Stat": stat,
        "ListDir": list_folder,
        "MakeDir": make_folder,
        "Move": move,
        "Remove": remove,
        "WatchDir": stream_changes,
        "CreateWatcher": create_watcher,
        "GetWatcherEvents": poll_watcher,
        "RemoveWatcher": remove_watcher,
    }.items()
]
