"""The ASGI application. It admits each request, routes it, and turns errors into answers."""

import collections
import json
import logging
import re
import secrets
import time
from typing import Any

from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from agentenv._host import telemetry
from agentenv.errors import AgentEnvError
from agentenv.integrations.e2b.errors import ApiError, as_api_error, not_running
from agentenv.integrations.e2b.hosts import Hosts
from agentenv.integrations.e2b.routes import connect, transfers
from agentenv.integrations.e2b.routes.routers import router_of
from agentenv.integrations.e2b.routes.sandboxes import SandboxRoutes
from agentenv.integrations.e2b.routes.templates import UPLOADS, TemplateRoutes, is_signed_upload
from agentenv.integrations.e2b.sandboxes import Sandbox, Sandboxes
from agentenv.integrations.e2b.settings import Settings
from agentenv.integrations.e2b.store import Store
from agentenv.integrations.e2b.templates import Templates

MAX_REQUESTS = 8192  # at once, streams included

_OWN_PORTS = ("49983", "49999")  # envd's and the code interpreter's, which we answer for
_SANDBOX_HOST = re.compile(r"(\d{1,5})-([0-9a-f]{24})\.(.*)")
_RPC_PATHS = ("/process.Process/", "/filesystem.Filesystem/")
_INTERPRETER_PATHS = ("/execute", "/contexts")
_GUEST_PATHS = (*_RPC_PATHS, *_INTERPRETER_PATHS, "/files", "/health")
_TO_ENVD = "agentenv.envd"  # a key in the scope, if the request is not for a port
_RETRY_SECONDS = 1

logger = logging.getLogger("agentenv.e2b")


def _shows(request: HTTPConnection, header: str, secret: str) -> bool:
    return secrets.compare_digest(request.headers.get(header, "").encode(), secret.encode())


def _shows_traffic_token(request: HTTPConnection, sandbox: Sandbox) -> bool:
    return _shows(request, "e2b-traffic-access-token", sandbox.record.traffic_token)


def is_from_another_site(origin: str | None, host: str) -> bool:
    """A browser says where its page is from. Only a sandbox's own pages may use its ports."""
    if origin is None:
        return False
    page = _SANDBOX_HOST.fullmatch(origin.partition("://")[2])
    target = _SANDBOX_HOST.fullmatch(host)
    return not (page and target and page.group(2, 3) == target.group(2, 3))


def _error_response(request: HTTPConnection, error: ApiError) -> Response:
    is_rpc = request.scope["path"].startswith(_RPC_PATHS)
    if request.headers.get("content-type") == connect.STREAM_TYPE and error.status != 502:
        return Response(connect.last_frame(error), media_type=connect.STREAM_TYPE)
    body = connect.error_json(error) if is_rpc else {"code": error.status, "message": str(error)}
    headers = {"Retry-After": str(_RETRY_SECONDS)} if error.status == 429 else {}
    return Response(json.dumps(body), error.status, headers, "application/json")


class App:
    """Make it on its event loop, and close it there."""

    def __init__(self, settings: Settings, store: Store, hosts: Hosts[Any]) -> None:
        self._key, self._requests = settings.key, 0
        self.responses: dict[int, int] = collections.Counter()
        self._hosts = hosts
        self._sandboxes = Sandboxes(settings, store, hosts)
        self._templates = Templates(settings, store, hosts)
        control = SandboxRoutes(settings, self._sandboxes, self._templates).routes()
        control += TemplateRoutes(settings.key, self._templates, store).routes()
        self._control = router_of(*control)
        telemetry.servers.add(self)

    async def prepare(self, template: str) -> None:
        """Get its image, and see that a sandbox starts from it."""
        await self._hosts.warm_up(await self._templates.source(template))

    def sandbox_counts(self) -> dict[str, int]:
        return {**self._sandboxes.counts(), "warm": self._hosts.warm_count}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, begun = HTTPConnection(scope), dict[str, object]()

        async def send_and_note(message: Message) -> None:
            if not begun:
                begun.update(message)
                self.responses[message.get("status", 101)] += 1
            await send(message)

        self._requests += 1
        try:
            await self._route(request, receive, send_and_note)
        except ClientDisconnect:
            pass
        except Exception as cause:
            if not isinstance(cause, AgentEnvError):
                logger.exception("%.200r failed", scope["path"])
            error = as_api_error(cause)
            if not begun:
                await _error_response(request, error)(scope, receive, send_and_note)
            elif scope["path"].startswith(_RPC_PATHS) and _TO_ENVD in scope:
                await send({"type": "http.response.body", "body": connect.last_frame(error)})
            # Any other answer that has begun is cut short, which its client notices.
        finally:
            self._requests -= 1

    async def _route(self, request: HTTPConnection, receive: Receive, send: Send) -> None:
        scope, headers = request.scope, request.headers
        if self._requests > MAX_REQUESTS:
            raise ApiError(429, f"The server takes {MAX_REQUESTS} requests at once")
        if is_from_another_site(headers.get("origin"), host := headers.get("host", "")):
            raise ApiError(403, "Requests from other sites' pages are refused")
        port, sandbox_id = headers.get("e2b-sandbox-port"), headers.get("e2b-sandbox-id", "")
        if named := _SANDBOX_HOST.fullmatch(host):
            port, sandbox_id = named.group(1, 2)

        if port and port not in _OWN_PORTS:
            if not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
                raise ApiError(400, f"{port!r:.20} is no port")
            sandbox = self._find(sandbox_id)
            if not sandbox.record.has_public_ports and not _shows_traffic_token(request, sandbox):
                raise ApiError(403, "Send the sandbox's token as E2B-Traffic-Access-Token")
            async with self._sandboxes.serving(sandbox) as guest:
                await self._hosts.serve(guest, int(port), scope, receive, send)
        elif scope["type"] == "http" and scope["path"].startswith(_GUEST_PATHS):
            async with self._sandboxes.serving(self._admit(request, sandbox_id)) as guest:
                scope[_TO_ENVD] = True
                await self._hosts.serve(guest, None, scope, receive, send)
        elif self._shows_key(request):
            await self._control(scope, receive, send)
        else:
            raise ApiError(401, "Send the server's key as X-API-Key: the SDKs read $E2B_API_KEY")

    def _find(self, sandbox_id: str) -> Sandbox:
        if not (sandbox := self._sandboxes.find(sandbox_id)):
            raise not_running(sandbox_id)
        return sandbox

    def _shows_key(self, request: HTTPConnection) -> bool:
        if request.scope["path"].startswith(UPLOADS):
            return is_signed_upload(request, self._key)
        return _shows(request, "x-api-key", self._key)

    def _admit(self, request: HTTPConnection, sandbox_id: str) -> Sandbox:
        """The sandbox whose own token, or a signature made with that, the request shows."""
        path = request.scope["path"]
        if path == "/files" and "signature" in request.query_params:
            return self._signer(request)
        if not sandbox_id:  # After `connect`, SDK 2.20 sends only the token.
            records = (sandbox.record for sandbox in self._sandboxes.by_id.values())
            shown = (each.id for each in records if _shows(request, "x-access-token", each.token))
            sandbox_id = next(shown, "")
        sandbox = self._find(sandbox_id)
        # The SDKs send only the traffic token with their calls on contexts.
        if path.startswith(_INTERPRETER_PATHS) and _shows_traffic_token(request, sandbox):
            return sandbox
        if not _shows(request, "x-access-token", sandbox.record.token):
            raise ApiError(401, "Send this sandbox's own token as X-Access-Token")
        return sandbox

    def _signer(self, request: HTTPConnection) -> Sandbox:
        """A signed URL does not name its sandbox."""
        shown, query = request.query_params["signature"].encode(), request.query_params
        for sandbox in self._sandboxes.by_id.values():
            if secrets.compare_digest(transfers.signature_of(request, sandbox.record.token), shown):
                expiry = query.get("signature_expiration")
                if expiry is not None and not (
                    expiry.isdecimal() and int(expiry[:20]) >= time.time()
                ):
                    raise ApiError(401, "signature is already expired")
                return self._find(sandbox.record.id)
        raise ApiError(401, "invalid signature")

    async def close(self) -> None:
        telemetry.servers.discard(self)
        await self._sandboxes.close()
        await self._templates.close()
        await self._hosts.close()
