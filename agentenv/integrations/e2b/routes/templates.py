"""The control plane's routes for templates, their builds and tags, and snapshots."""

import asyncio
import hmac
import os
import re
import tempfile
import time
from typing import Annotated

from pydantic import Field
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentenv.errors import host_errors
from agentenv.integrations.e2b.building import DIGEST
from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.filesystem import timestamp
from agentenv.integrations.e2b.records import Build, Template
from agentenv.integrations.e2b.routes.bodies import (
    MAX_UPLOAD_BYTES,
    Body,
    body_of,
    chunks_of,
    query_of,
)
from agentenv.integrations.e2b.routes.paging import Page, paged
from agentenv.integrations.e2b.store import Store
from agentenv.integrations.e2b.templates import Recipe, Templates

UPLOADS = "/uploads/"

Vcpus = Annotated[int | None, Field(ge=1, le=32)]
Mebibytes = Annotated[int | None, Field(alias="memoryMB", ge=32, le=1 << 20)]

_UPLOAD_SECONDS = 3600


class _NewBuild(Body):
    name: str | None = None
    alias: str | None = None
    tags: list[str] | None = Field(None, max_length=100)
    cpu_count: Vcpus = None
    mem_size_mib: Mebibytes = None


class _Tags(Body):
    target: str = ""
    name: str = ""
    tags: list[str] = Field(max_length=100)


class _Logs(Body):
    logs_offset: int = Field(0, ge=0)


class _Snapshots(Page):
    sandbox_id: str = Field("", alias="sandboxID")
    name: str = ""


def snapshot_json(template: Template, tag: str) -> dict[str, object]:
    reference = f"{template.name}:{tag}"
    return {"snapshotID": reference, "names": [] if template.name == template.id else [reference]}


def _sign_upload(key: str, digest: str, expiry: str) -> str:
    return hmac.new(key.encode(), f"{digest} {expiry}".encode(), "sha256").hexdigest()


def is_signed_upload(request: HTTPConnection, key: str) -> bool:
    """Clients send an archive with no key, to the URL that we gave them."""
    expiry, shown = (request.query_params.get(name, "") for name in ("expiry", "signature"))
    expected = _sign_upload(key, request.scope["path"].removeprefix(UPLOADS), expiry)
    return hmac.compare_digest(shown.encode(), expected.encode()) and int(expiry) > time.time()


class TemplateRoutes:
    """A name can hold slashes, which arrive unquoted."""

    def __init__(self, key: str, templates: Templates, store: Store) -> None:
        self._key, self._templates, self._store = key, templates, store

    def routes(self) -> list[Route]:
        table = [
            ("GET", "/snapshots", self.list_snapshots),
            ("POST", "/v3/templates", self.request_build),
            ("POST", "/v2/templates/{name}/builds/{build}", self.start_build),
            ("GET", "/templates/{name}/builds/{build}/status", self.build_status),
            ("GET", "/templates/{name}/files/{digest}", self.upload_link),
            ("PUT", UPLOADS + "{digest}", self.upload),
            ("GET", "/templates/aliases/{name:path}", self.find),
            ("POST", "/templates/tags", self.assign_tags),
            ("DELETE", "/templates/tags", self.remove_tags),
            ("GET", "/templates/{name:path}/tags", self.list_tags),
            ("DELETE", "/templates/{name:path}", self.remove),
        ]
        return [Route(path, endpoint, methods=[method]) for method, path, endpoint in table]

    async def find(self, request: Request) -> Response:
        """A template whose every build has failed does not count, so that clients build again."""
        if self._templates.is_ready_made(reference := request.path_params["name"]):
            return JSONResponse({"templateID": reference, "public": False})
        if ":" in reference or not (template := self._templates.get(reference)).tags:
            template, _ = self._templates.build_of(reference)
        return JSONResponse({"templateID": template.id, "public": False})

    async def request_build(self, request: Request) -> Response:
        call = await body_of(request, _NewBuild)
        template, build = await self._templates.request_build(
            call.name or call.alias or "", call.tags or [], call.cpu_count, call.mem_size_mib
        )
        ids = {"templateID": template.id, "buildID": build.id, "public": False}
        names = {"names": [template.name], "aliases": [template.name], "tags": build.tags}
        return JSONResponse(ids | names, 202)

    def _build(self, request: Request) -> tuple[Template, Build]:
        template = self._templates.get(request.path_params["name"])
        if not (build := template.builds.get(request.path_params["build"])):
            raise ApiError(404, "The build was not found")
        return template, build

    async def start_build(self, request: Request) -> Response:
        recipe = await body_of(request, Recipe)
        self._templates.start_build(*self._build(request), recipe)
        return Response(status_code=202)

    async def build_status(self, request: Request) -> Response:
        template, build = self._build(request)
        logs = build.logs[query_of(request, _Logs).logs_offset :]
        status = {
            "templateID": template.id,
            "buildID": build.id,
            "status": build.status,
            "logs": [message for _, message in logs],
            "logEntries": [
                {"timestamp": timestamp(at), "message": message, "level": "info"}
                for at, message in logs
            ],
        }
        reason = {"reason": {"message": build.error, "step": build.step}}
        return JSONResponse(status | (reason if build.status == "error" else {}))

    async def upload_link(self, request: Request) -> Response:
        self._templates.get(request.path_params["name"])
        if not re.fullmatch(DIGEST, digest := request.path_params["digest"]):
            raise ApiError(400, "The files' hash must be 16 to 128 hexadecimal digits")
        if is_present := (path := self._store.upload_path(digest)).exists():
            os.utime(path)  # It stays for another day.
        expiry = str(int(time.time()) + _UPLOAD_SECONDS)
        query = f"expiry={expiry}&signature={_sign_upload(self._key, digest, expiry)}"
        url = request.url.replace(path=UPLOADS + digest, query=query)
        return JSONResponse({"present": is_present, "url": str(url)}, 201)

    async def upload(self, request: Request) -> Response:
        path = self._store.upload_path(request.path_params["digest"])
        with host_errors("store the upload"):
            await asyncio.to_thread(self._store.remove_old_uploads)
            with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
                async for chunk in chunks_of(request, MAX_UPLOAD_BYTES):
                    draft.write(chunk)
                draft.flush()
                path.unlink(missing_ok=True)
                path.hardlink_to(draft.name)
        return Response()

    async def assign_tags(self, request: Request) -> Response:
        call = await body_of(request, _Tags)
        template, build = self._templates.build_of(call.target)
        await self._templates.set_tags(template, call.tags, build)
        return JSONResponse({"tags": call.tags, "buildID": build.id}, 201)

    async def remove_tags(self, request: Request) -> Response:
        call = await body_of(request, _Tags)
        await self._templates.set_tags(self._templates.get(call.name), call.tags, None)
        return Response(status_code=204)

    async def list_tags(self, request: Request) -> Response:
        template = self._templates.get(request.path_params["name"])
        tags = [
            {
                "tag": tag,
                "buildID": build,
                "createdAt": timestamp(template.builds[build].created_at),
            }
            for tag, build in template.tags.items()
        ]
        return JSONResponse(tags)

    async def remove(self, request: Request) -> Response:
        """With a tag, it removes only that, unless it is the last."""
        name, _, tag = request.path_params["name"].partition(":")
        template = self._templates.get(name)
        if tag and tag not in template.tags:
            raise ApiError(404, f"The tag {tag!r:.140} was not found")
        if tag and len(template.tags) > 1:
            await self._templates.set_tags(template, [tag], None)
        else:
            await self._templates.remove(template)
        return Response(status_code=204)

    async def list_snapshots(self, request: Request) -> Response:
        query = query_of(request, _Snapshots)
        found = [
            (
                template.builds[build].created_at,
                f"{template.id}:{tag}",
                snapshot_json(template, tag),
            )
            for template in self._templates.by_id.values()
            if template.sandbox_id and query.sandbox_id in ("", template.sandbox_id)
            for tag, build in template.tags.items()
            if query.name in ("", template.id, template.name, f"{template.name}:{tag}")
        ]
        return paged(query, found, lambda snapshot: snapshot)
