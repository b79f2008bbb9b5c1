"""The control plane's routes for sandboxes."""

import asyncio
import dataclasses
import datetime
import time
import urllib.parse
from typing import Annotated, Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentenv._host import telemetry
from agentenv._host.config import MAX_SECONDS
from agentenv._host.lru import LruCache
from agentenv._host.network_rules import parse_address
from agentenv.integrations.e2b.errors import ApiError, unsupported
from agentenv.integrations.e2b.filesystem import timestamp
from agentenv.integrations.e2b.guest import check_variables, size_of
from agentenv.integrations.e2b.records import DEFAULT_TIMEOUT, Network, SandboxRecord, Setup
from agentenv.integrations.e2b.routes.bodies import Body, body_of, query_of
from agentenv.integrations.e2b.routes.paging import Page, paged
from agentenv.integrations.e2b.routes.templates import Mebibytes, Vcpus, snapshot_json
from agentenv.integrations.e2b.sandboxes import Sandbox, Sandboxes, new_secrets
from agentenv.integrations.e2b.settings import Settings
from agentenv.integrations.e2b.templates import DEFAULT_TAG, Templates

ENVD_VERSION = "0.6.4"  # It tells clients which of envd's features they may use.
MAX_FORKS = 100
MAX_METADATA_BYTES = 64 << 10

Timeout = Annotated[float, Field(ge=0, le=MAX_SECONDS)]

_KEPT_IDEMPOTENCY_KEYS = 4096
_UNSUPPORTED = (
    *("mcp", "iam", "volumeMounts", "pausedRetentionSeconds"),
    *("dnsServers", "egressProxy", "rules", "maskRequestHost", "httpsPorts"),
)


class _Request(Body, extra="allow"):
    def refuse_unsupported(self) -> None:
        for name in filter((self.model_extra or {}).get, _UNSUPPORTED):
            raise unsupported(name)


class _Network(_Request):
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    allow_public_traffic: bool | None = None
    has_internet: bool | None = Field(default=None, alias="allow_internet_access")

    def as_record(self, has_internet: bool | None) -> Network:
        self.refuse_unsupported()
        allowed, denied = tuple(self.allow_out or ()), tuple(self.deny_out or ())
        return Network(has_internet=has_internet is not False, allowed=allowed, denied=denied)


class _AutoResume(Body):
    enabled: bool = False


class _Sizes(_Request):
    cpu_count: Vcpus = None
    mem_size_mib: Mebibytes = None

    def applied_to(self, setup: Setup) -> Setup:
        given = {"vcpus": self.cpu_count, "mem_size_mib": self.mem_size_mib}
        changes = {k: size for k, size in given.items() if size not in (None, getattr(setup, k))}
        if changes and setup.saved:
            raise unsupported("other sizes for a sandbox that starts from a snapshot")
        return setup.model_copy(update=changes)


class _Create(_Sizes):
    template_id: str = Field("base", alias="templateID")
    timeout: Timeout = DEFAULT_TIMEOUT
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    network: _Network | None = None
    has_internet: bool | None = Field(None, alias="allow_internet_access")
    auto_pause: bool | None = None
    auto_pause_memory: bool | None = None
    auto_resume: _AutoResume | None = None


class _Change(_Sizes):
    """The fields of the calls on one sandbox."""

    timeout: Timeout = DEFAULT_TIMEOUT
    memory: bool | None = None
    count: int = Field(1, ge=1, le=MAX_FORKS)
    name: str | None = None


class _Listing(Page):
    metadata: str = ""
    template: str = ""
    started_after: datetime.datetime = datetime.datetime.min


class _Period(Body):
    start: int = 0
    end: int = 1 << 62


@dataclasses.dataclass
class _Attempt:
    """A creation, which gives the sandbox's id. Clients that retry it share it."""

    task: asyncio.Task[str]
    clients: int = 0  # that wait for it, or have had its answer


def _domain(request: Request) -> str:
    """The name by which the client knows us. Without one, the SDKs would use E2B's own."""
    address, port = parse_address(request.url.hostname or ""), request.url.port
    if address and address.is_loopback:
        return f"localhost:{port}" if port else "localhost"
    return request.url.netloc


def _state(sandbox: Sandbox) -> str:
    return "paused" if sandbox.is_paused else "running"


def _summary(sandbox: Sandbox) -> dict[str, Any]:
    record = sandbox.record
    return {
        "sandboxID": record.id,
        "templateID": record.template_id,
        "alias": record.template_name,
        "clientID": "agentenv",
        "envdVersion": ENVD_VERSION,
        "cpuCount": record.setup.vcpus,
        "memoryMB": record.setup.mem_size_mib,
        "diskSizeMB": record.disk_mib,
        "state": _state(sandbox),
        "startedAt": timestamp(record.started_at),
        "endAt": timestamp(record.end_at),
        "pausedRetentionSeconds": None,
        "expiresAt": None,
        "metadata": record.metadata,
    }


def _detail(request: Request, sandbox: Sandbox) -> dict[str, Any]:
    record = sandbox.record
    return _summary(sandbox) | {
        "envdAccessToken": record.token,
        "trafficAccessToken": record.traffic_token,
        "domain": _domain(request),
        "allowInternetAccess": record.network.has_internet,
        "network": {
            "allowOut": record.network.allowed,
            "denyOut": record.network.denied,
            "allowPublicTraffic": record.has_public_ports,
        },
        "lifecycle": {
            "onTimeout": "pause" if record.pauses_at_timeout else "kill",
            "autoResume": record.resumes_on_traffic,
        },
    }


class SandboxRoutes:
    """Old and new SDKs differ only in the prefix /v2."""

    def __init__(self, settings: Settings, sandboxes: Sandboxes, templates: Templates) -> None:
        self._settings, self._sandboxes, self._templates = settings, sandboxes, templates
        self._attempts: LruCache[str, _Attempt] = LruCache(_KEPT_IDEMPOTENCY_KEYS)

    def routes(self) -> list[Route]:
        table = [
            ("POST", "", self.create),
            ("GET", "", self.list_all),
            ("GET", "/{id}", self.describe),
            ("DELETE", "/{id}", self.kill),
            ("POST", "/{id}/connect", self.connect),
            ("POST", "/{id}/resume", self.connect),
            ("POST", "/{id}/timeout", self.set_timeout),
            ("POST", "/{id}/pause", self.pause),
            ("POST", "/{id}/fork", self.fork),
            ("POST", "/{id}/snapshots", self.snapshot),
            ("PUT", "/{id}/network", self.set_network),
            ("GET", "/{id}/metrics", self.metrics),
        ]
        return [
            Route(f"{prefix}/sandboxes{path}", endpoint, methods=[method])
            for method, path, endpoint in table
            for prefix in ("/v2", "")
        ]

    def _named(self, request: Request) -> Sandbox:
        return self._sandboxes.get(request.path_params["id"])

    async def create(self, request: Request) -> Response:
        """A sandbox whose client has gone meanwhile is killed, since nobody knows its id."""
        call, key = await body_of(request, _Create), request.headers.get("idempotency-key", "")
        key = key and f"{hash(call.model_dump_json())} {key}"
        if not (attempt := self._attempts.get(key) if key else None):
            attempt = _Attempt(asyncio.create_task(self._create(call)))
            if key:
                self._attempts.put(key, attempt)
        attempt.clients += 1
        try:
            sandbox = self._sandboxes.get(await attempt.task)
        except BaseException:
            self._attempts.pop(key)
            raise
        if await request.is_disconnected():
            attempt.clients -= 1
        if not attempt.clients:
            self._attempts.pop(key)
            await self._sandboxes.kill(sandbox)
        return JSONResponse(_detail(request, sandbox), 201)

    async def _create(self, call: _Create) -> str:
        start, metadata, network = time.monotonic(), call.metadata or {}, call.network or _Network()
        call.refuse_unsupported()
        if size_of(metadata) > MAX_METADATA_BYTES:
            raise ApiError(400, f"A sandbox's metadata may take {MAX_METADATA_BYTES >> 10} KiB")
        if self._settings.image_metadata and (image := metadata.get(self._settings.image_metadata)):
            source = await self._templates.source_for_image(image)
        else:
            source = await self._templates.source(call.template_id)
        source = source._replace(setup=call.applied_to(source.setup))
        variables = check_variables(dict(source.setup.variables) | (call.env_vars or {}))
        record = SandboxRecord(
            **new_secrets(),
            template_id=source.template_id,
            template_name=source.name,
            setup=source.setup.model_copy(update={"variables": tuple(variables.items())}),
            metadata=metadata,
            network=network.as_record(call.has_internet),
            has_public_ports=network.allow_public_traffic is not False,
            timeout=call.timeout,
            pauses_at_timeout=bool(call.auto_pause),
            pause_keeps_processes=call.auto_pause_memory is not False,
            resumes_on_traffic=bool(call.auto_resume and call.auto_resume.enabled),
        )
        await self._sandboxes.create(source, record)
        if telemetry.observer:
            telemetry.observer.timed("e2b", "reset", time.monotonic() - start)
        return record.id

    async def list_all(self, request: Request) -> Response:
        query = query_of(request, _Listing)
        states = ",".join(request.query_params.getlist("state")) or "running,paused"
        # Clients quote each name and value once more than a query string needs.
        pairs = urllib.parse.parse_qsl(query.metadata, keep_blank_values=True)
        wanted = {urllib.parse.unquote(name): urllib.parse.unquote(value) for name, value in pairs}
        since = query.started_after.replace(tzinfo=query.started_after.tzinfo or datetime.UTC)

        def is_wanted(record: SandboxRecord) -> bool:
            return (
                record.started_at >= since.timestamp()
                and query.template in ("", record.template_id, record.template_name)
                and wanted.items() <= record.metadata.items()
            )

        found = [
            (sandbox.record.started_at, sandbox.record.id, sandbox)
            for sandbox in self._sandboxes.all()
            if _state(sandbox) in states.split(",") and is_wanted(sandbox.record)
        ]
        return paged(query, found, _summary)

    async def describe(self, request: Request) -> Response:
        return JSONResponse(_detail(request, self._named(request)))

    async def kill(self, request: Request) -> Response:
        await self._sandboxes.kill(self._named(request))
        return Response(status_code=204)

    async def connect(self, request: Request) -> Response:
        call, sandbox = await body_of(request, _Change), self._named(request)
        if sandbox.is_paused:
            call.applied_to(sandbox.record.setup)  # It refuses other sizes.
        with_processes = call.memory is not False
        resumed = await self._sandboxes.resume(sandbox, call.timeout, with_processes=with_processes)
        return JSONResponse(_detail(request, sandbox), 201 if resumed else 200)

    async def set_timeout(self, request: Request) -> Response:
        call = await body_of(request, _Change)
        await self._sandboxes.set_timeout(self._named(request), call.timeout)
        return Response(status_code=204)

    async def pause(self, request: Request) -> Response:
        call = await body_of(request, _Change)
        await self._sandboxes.pause(self._named(request), with_processes=call.memory is not False)
        return Response(status_code=204)

    async def fork(self, request: Request) -> Response:
        call = await body_of(request, _Change)
        forks = await self._sandboxes.fork(self._named(request), call.count, call.timeout)
        if await request.is_disconnected():
            for fork in forks:
                if isinstance(fork, Sandbox):
                    await self._sandboxes.kill(fork)
        results = [
            {"error": {"code": fork.status, "message": str(fork)}}
            if isinstance(fork, ApiError)
            else {"sandbox": _detail(request, fork)}
            for fork in forks
        ]
        return JSONResponse(results, 201)

    async def snapshot(self, request: Request) -> Response:
        call, sandbox = await body_of(request, _Change), self._named(request)
        if name := call.name or "":
            self._templates.check_reference(name, is_snapshot=True)
        setup = await self._sandboxes.snapshot(sandbox, with_processes=call.memory is not False)
        template = await self._templates.add_snapshot(name, sandbox.record.id, setup)
        return JSONResponse(snapshot_json(template, name.partition(":")[2] or DEFAULT_TAG), 201)

    async def set_network(self, request: Request) -> Response:
        call = await body_of(request, _Network)
        await self._sandboxes.set_network(self._named(request), call.as_record(call.has_internet))
        return Response(status_code=204)

    async def metrics(self, request: Request) -> Response:
        """Each call takes a sample, and gives those of the period."""
        period, sandbox = query_of(request, _Period), self._named(request)
        if not sandbox.is_paused:
            async with self._sandboxes.serving(sandbox) as guest:
                sandbox.samples.append(await guest.sample())
        samples = sandbox.samples
        wanted = [each for each in samples if period.start <= each["timestampUnix"] <= period.end]
        return JSONResponse(wanted)
