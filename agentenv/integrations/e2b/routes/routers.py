"""Tables of routes, and the one that a guest's own host serves."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route, Router
from starlette.types import Receive, Scope, Send

from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.guest import Guest
from agentenv.integrations.e2b.routes import filesystem, interpreter, ports, processes, transfers
from agentenv.integrations.e2b.routes.caller import GUEST


async def _health(_: Request) -> Response:
    return Response(status_code=204)


async def _unknown(scope: Scope, receive: Receive, send: Send) -> None:
    call = f"{scope.get('method', 'A WebSocket to')} {scope['path']:.200}"
    raise ApiError(501, f"agentenv does not support {call}")


def router_of(*routes: Route) -> Router:
    """The mount takes a known path with another method, which would get a bare 405."""
    return Router([*routes, Mount("", _unknown)], redirect_slashes=False, default=_unknown)


_ENVD = router_of(
    *processes.ROUTES,
    *transfers.ROUTES,
    *filesystem.ROUTES,
    *interpreter.ROUTES,
    Route("/health", _health),
)


async def serve_guest(
    guest: Guest, port: int | None, scope: Scope, receive: Receive, send: Send
) -> None:
    if port:
        await ports.carry(guest, port, scope, receive, send)
    else:
        await _ENVD({**scope, GUEST: guest}, receive, send)
