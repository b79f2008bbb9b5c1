"""Templates: their names and tags, their builds, and the snapshots that stand in for them."""

import asyncio
import dataclasses
import functools
import logging
import re
import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from agentenv._host.lru import LruCache
from agentenv._host.network_rules import Rules
from agentenv._host.scheduler import JobGroup, in_thread
from agentenv.aio.waiting import off_loop, until_done
from agentenv.builder.options import BuildOptions
from agentenv.errors import AgentEnvError, host_errors
from agentenv.images.aliases import follow_aliases
from agentenv.images.cache import store
from agentenv.images.cache.folders import Lease, leasing
from agentenv.images.image import Image
from agentenv.integrations.e2b import building
from agentenv.integrations.e2b.background import Background
from agentenv.integrations.e2b.errors import ApiError, unsupported
from agentenv.integrations.e2b.hosts import HostedGuest, Hosts, ResolvedTemplate
from agentenv.integrations.e2b.records import Build, Running, Setup, Template
from agentenv.integrations.e2b.sandboxes import new_id
from agentenv.integrations.e2b.settings import Settings
from agentenv.integrations.e2b.store import Store, stored_image
from agentenv.sandbox.resolution.machines import build_options

DEFAULT_TAG = "default"
MAX_BUILDS_AT_ONCE = 4
MAX_WAITING_BUILDS = 1024
MAX_STEPS = 256
BUILD_WAIT_SECONDS = 600

_Result = TypeVar("_Result")

_NAME = re.compile(r"[A-Za-z0-9_][\w./-]{0,127}", re.ASCII)
_KEPT_UNTAGGED_BUILDS = 8
_KEPT_IMAGES = 1024
_RETRY_SECONDS = 5
_WAITING_SECONDS = 24 * 3600  # for its client to upload files and start it

logger = logging.getLogger("agentenv.e2b")


class Recipe(BaseModel):
    """What a client asks a build to make."""

    from_image: str | None = Field(None, alias="fromImage")
    from_template: str | None = Field(None, alias="fromTemplate")
    registry_login: object = Field(None, alias="fromImageRegistry")
    force: bool | None = False
    steps: list[building.Step] = Field([], max_length=MAX_STEPS)
    start_command: str | None = Field(None, alias="startCmd")
    ready_command: str | None = Field(None, alias="readyCmd")


def check_name(what: str, name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ApiError(400, f"A {what} has 1 to 128 letters, digits and ./_-, unlike {name!r:.80}")
    return name


class Templates:
    """A reference is a name or an id, and after a colon perhaps a tag or a build's id."""

    def __init__(self, settings: Settings, store: Store, hosts: Hosts[Any]) -> None:
        self._settings, self._store, self._hosts = settings, store, hosts
        self.by_id = {template.id: template for template in store.templates}
        self._by_name = {template.name: template for template in store.templates}
        self._images: LruCache[tuple[str, str], asyncio.Task[Image]] = LruCache(_KEPT_IMAGES)
        self._turns, self._unfinished = asyncio.Semaphore(MAX_BUILDS_AT_ONCE), 0
        self._writing, self._jobs, self._background = asyncio.Lock(), JobGroup(), Background()
        for template in store.templates:
            for build in template.builds.values():
                if build.status in ("waiting", "building"):
                    build.status, build.error = "error", "The server stopped during the build"

    @property
    def _options(self) -> BuildOptions:
        machine = dataclasses.replace(self._settings.machine, backend=self._settings.backend)
        return build_options(machine, self._settings.network.build)

    async def _in_thread(self, job: Callable[[], _Result]) -> _Result:
        """Unlike `off_loop`'s, these are interrupted when the server stops."""
        run = functools.partial(in_thread, job, may_abandon=True, is_slow=True)
        future = self._jobs.submit(run)
        await until_done(future)
        return future.result()

    def find(self, name: str) -> Template | None:
        return self.by_id.get(name) or self._by_name.get(name)

    def get(self, name: str) -> Template:
        if not (template := self.find(name)):
            raise ApiError(404, f"The template {name!r:.140} was not found")
        return template

    def build_of(self, reference: str) -> tuple[Template, Build]:
        name, _, tag = reference.partition(":")
        template, tag = self.get(name), tag or DEFAULT_TAG
        build = template.builds.get(template.tags.get(tag, tag))
        if not build or not build.setup:  # Harbor looks for "does not exist".
            raise ApiError(404, f"A ready build {tag!r:.140} does not exist for {name!r}")
        return template, build

    def is_ready_made(self, reference: str) -> bool:
        """Whether it stands for an image that needs no build. A client's build comes first."""
        with suppress(ApiError):
            self.build_of(reference)
            return False
        name = reference.removesuffix(f":{DEFAULT_TAG}")
        return name in building.BUILT_IN or building.is_tagged(name)

    async def source(self, reference: str) -> ResolvedTemplate:
        if self.is_ready_made(reference):
            return await self.source_for_image(reference.removesuffix(f":{DEFAULT_TAG}"))
        template, build = self.build_of(reference)
        assert build.setup
        has_processes = bool(build.setup.saved and build.setup.saved.running.is_kept)
        may_start_early = not (template.sandbox_id and has_processes)
        origin = functools.partial(self._store.origin_of, build.setup)
        return ResolvedTemplate(template.id, template.name, build.setup, origin, may_start_early)

    async def source_for_image(self, name: str) -> ResolvedTemplate:
        """The first call for a name can mean a pull or a build."""
        if not (task := self._images.get(key := (name, follow_aliases(name)))):
            job = functools.partial(building.ready_made, name, self._settings, self._options)
            self._images.put(key, task := self._background.start(self._in_thread(job)))
        try:
            image = await asyncio.shield(task)
        except AgentEnvError:
            self._images.pop(key)
            raise
        return ResolvedTemplate(name, name, Setup(image=_id_of(image)), lambda: image)

    async def _save(
        self, template: Template, change: Callable[[Template], None] = lambda _: None
    ) -> None:
        """Clients see the change once it is on disk."""
        async with self._writing:
            self.get(template.id)
            change(draft := template.model_copy(deep=True))
            for build_id in (old := _old_builds(draft)):
                del draft.builds[build_id]
            await off_loop(self._store.put, draft)
            change(template)
            for build_id in old:
                self._forget(template.builds.pop(build_id))

    async def _publish(self, template: Template, build_id: str, setup: Setup) -> None:
        def change(template: Template) -> None:
            build = template.builds[build_id]
            build.status, build.setup = "ready", setup
            template.tags |= dict.fromkeys(build.tags, build_id)

        await self._save(template, change)

    def _forget(self, build: Build) -> None:
        if build.setup:
            self._hosts.forget(build.setup)

    def check_reference(self, reference: str, *, is_snapshot: bool) -> None:
        """Raises unless a new build or snapshot can have it."""
        name, has_tag, tag = reference.partition(":")
        if has_tag:
            check_name("tag", tag)
        if check_name("template's name", name) in building.BUILT_IN:
            raise ApiError(400, f"Only the operator can replace the template {name!r}")
        if (template := self.find(name)) and bool(template.sandbox_id) != is_snapshot:
            kind = "a snapshot" if template.sandbox_id else "a template"
            raise ApiError(400, f"{name!r} is already the name of {kind}")

    def _new_build(self, reference: str, tags: list[str]) -> tuple[Template, Build]:
        """With no name, a new template goes by its id."""
        name, has_tag, tag = reference.partition(":")
        tags = [check_name("tag", each) for each in ([tag, *tags] if has_tag else tags)]
        if not (template := self.find(name)):
            template = Template(id=(new := new_id()), name=name or new, created_at=time.time())
            self.by_id[template.id] = self._by_name[template.name] = template
        build = Build(id=str(uuid.uuid4()), created_at=time.time(), tags=tags or [DEFAULT_TAG])
        template.builds[build.id] = build
        return template, build

    async def request_build(
        self, reference: str, tags: list[str], vcpus: int | None, mem_size_mib: int | None
    ) -> tuple[Template, Build]:
        self.check_reference(reference, is_snapshot=False)
        template, build = self._new_build(reference, tags)
        build.vcpus, build.mem_size_mib = vcpus, mem_size_mib
        await self._save(template)
        return template, build

    def start_build(self, template: Template, build: Build, recipe: Recipe) -> None:
        if recipe.registry_login:
            raise unsupported("a client's login to a registry: it pulls with the operator's")
        if build.status != "waiting":
            raise ApiError(400, f"The build {build.id} has already begun")
        if self._unfinished >= MAX_WAITING_BUILDS:
            raise ApiError(429, f"{self._unfinished} builds are waiting")
        build.status = "building"
        self._unfinished += 1
        self._background.start(self._build(template, build, recipe))

    async def _build(self, template: Template, build: Build, recipe: Recipe) -> None:
        try:
            with closing(Lease()) as lease:  # Until it is stored, only this keeps its layers.
                async with self._turns:
                    image = await self._make_image(template, build, recipe, lease)
                    setup = await self._test_start(build, recipe, image)
                await self._publish(template, build.id, setup)
        except Exception as error:
            if not isinstance(error, AgentEnvError):
                logger.exception("The build %s failed", build.id)
            build.status, build.error = "error", str(error)
            with suppress(AgentEnvError):  # What is stored already stands for a failed build.
                await self._save(template)
        finally:
            self._unfinished -= 1

    async def _make_image(
        self, template: Template, build: Build, recipe: Recipe, lease: Lease
    ) -> Image:
        def begin(step: str, message: str) -> None:
            self.get(template.id)  # A build ends with its template.
            build.step = step
            build.logs.append((time.time(), message))

        begin("base", f"FROM {recipe.from_template or recipe.from_image}")
        parent = await self._image_of(recipe.from_template) if recipe.from_template else None
        mem_size_mib = max(self._options.mem_size_mib, build.mem_size_mib or 0)
        options = dataclasses.replace(self._options, mem_size_mib=mem_size_mib)

        def make() -> Image:
            is_forced = bool(recipe.force)
            with host_errors("build the template"), leasing(lease):
                if parent:
                    image = store.hold(parent, lease)
                else:
                    fresh = dataclasses.replace(options, refresh=is_forced)
                    base = building.find_base(recipe.from_image or "base", self._settings, fresh)
                    image = building.with_default_user(base, options, runs_as_it=True)
                for number, step in enumerate(recipe.steps, 1):
                    begin(str(number), str(step))
                    is_forced |= bool(step.force)
                    fresh = dataclasses.replace(options, refresh=is_forced)
                    image = building.take_step(image, step, fresh, self._store.upload_path)
                begin("finalize", "Starting a sandbox from it")
                return building.recorded(image)

        return await self._in_thread(make)

    async def _image_of(self, reference: str) -> Image:
        source = await self.source(reference)
        if (template := self.find(source.template_id)) and template.sandbox_id:
            raise unsupported("a build from a snapshot")
        origin = stored_image(source.setup) if source.setup.saved else source.origin()
        assert isinstance(origin, Image)
        return origin

    async def _test_start(self, build: Build, recipe: Recipe, image: Image) -> Setup:
        """Where snapshots keep processes, sandboxes start from the moment that it was ready."""
        setup = Setup(
            image=image.id,
            vcpus=build.vcpus,
            mem_size_mib=build.mem_size_mib,
            start_command=recipe.start_command or "",
            ready_command=recipe.ready_command or "",
        )
        guest = await self._start_when_there_is_room(image, setup)
        try:
            if not (setup.start_command and guest.machine.keeps_processes):
                return setup
            saved = await off_loop(self._store.save, *await guest.snapshot(with_processes=True))
            return setup.model_copy(update={"saved": saved})
        finally:
            await self._hosts.discard(guest)

    async def _start_when_there_is_room(self, image: Image, setup: Setup) -> HostedGuest:
        """No client can try a build again."""
        network = Rules(agent=self._settings.network.agent)
        deadline = time.monotonic() + BUILD_WAIT_SECONDS
        while True:
            try:
                guest: HostedGuest = await self._hosts.start(image, setup, Running(), network)
                return guest
            except ApiError as error:
                if error.status != 429 or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def add_snapshot(self, reference: str, sandbox_id: str, setup: Setup) -> Template:
        template, build = self._new_build(reference, [])
        template.sandbox_id = sandbox_id
        await self._publish(template, build.id, setup)
        return template

    async def set_tags(self, template: Template, tags: list[str], build: Build | None) -> None:
        """With no build, they are removed."""

        def change(template: Template) -> None:
            if build and build.id not in template.builds:
                raise ApiError(404, f"The build {build.id} was not found")
            for tag in tags:
                template.tags.pop(check_name("tag", tag), None)
                template.tags |= {tag: build.id} if build else {}

        await self._save(template, change)

    async def remove(self, template: Template) -> None:
        del self.by_id[template.id], self._by_name[template.name]
        for build in template.builds.values():
            self._forget(build)
        async with self._writing:
            await off_loop(self._store.remove, template)

    async def close(self) -> None:
        await self._background.cancel()
        await off_loop(self._jobs.close)


def _old_builds(template: Template) -> list[str]:
    """Those that no tag names, but for the last few. Snapshots are large, so of them all."""
    untagged = [b for b in template.builds.values() if b.id not in template.tags.values()]
    ended = [build.id for build in untagged if build.status in ("ready", "error")]
    since = time.time() - _WAITING_SECONDS
    abandoned = [b.id for b in untagged if b.status == "waiting" and b.created_at < since]
    return abandoned + (ended if template.sandbox_id else ended[:-_KEPT_UNTAGGED_BUILDS])


@functools.lru_cache(_KEPT_IMAGES)
def _id_of(image: Image) -> str:
    return image.id
