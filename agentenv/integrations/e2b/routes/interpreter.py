"""The code interpreter's API."""

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentenv.integrations.e2b.errors import unsupported
from agentenv.integrations.e2b.guest import check_variables
from agentenv.integrations.e2b.interpreter import DEFAULT_CONTEXT, Context
from agentenv.integrations.e2b.routes.bodies import Streamed, body_of
from agentenv.integrations.e2b.routes.caller import guest_of


class _Call(BaseModel):
    code: str = ""
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None
    cwd: str | None = None


async def _call_of(request: Request) -> _Call:
    call = await body_of(request, _Call)
    if call.language and call.language.lower() != "python":
        raise unsupported(f"the language {call.language!r:.40}: its code interpreter runs Python")
    return call


def _json(context: Context) -> dict[str, str]:
    return {"id": context.id, "language": "python", "cwd": context.cwd}


async def execute(request: Request) -> Response:
    call, guest = await _call_of(request), guest_of(request)
    context = guest.interpreter.find(call.context_id or DEFAULT_CONTEXT)
    # A clone's kernel began with its parent's variables.
    variables = check_variables({**guest.variables, **(call.env_vars or {})})
    return Streamed(context.execute(call.code, variables), "application/x-ndjson")


async def list_contexts(request: Request) -> Response:
    return JSONResponse(list(map(_json, guest_of(request).interpreter.contexts.values())))


async def create_context(request: Request) -> Response:
    call, interpreter = await _call_of(request), guest_of(request).interpreter
    cwd = call.cwd or interpreter.find(DEFAULT_CONTEXT).cwd
    return JSONResponse(_json(interpreter.create(cwd)))


async def restart_context(request: Request) -> Response:
    await guest_of(request).interpreter.find(request.path_params["id"]).restart()
    return JSONResponse(None)


async def remove_context(request: Request) -> Response:
    await guest_of(request).interpreter.remove(request.path_params["id"])
    return JSONResponse(None)


ROUTES = [
    Route("/execute", execute, methods=["POST"]),
    Route("/contexts", list_contexts),
    Route("/contexts", create_context, methods=["POST"]),
    Route("/contexts/{id}/restart", restart_context, methods=["POST"]),
    Route("/contexts/{id}", remove_context, methods=["DELETE"]),
]
