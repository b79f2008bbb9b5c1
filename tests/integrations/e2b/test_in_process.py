"""The server's parts with no HTTP, so that these also run as an ordinary user."""

import asyncio
import dataclasses
import errno
import gc
import threading
from contextlib import closing

import pytest

from agentenv._host.config import VmConfig
from agentenv._host.network_rules import Rules
from agentenv.errors import GuestFileError
from agentenv.integrations.e2b.errors import ApiError, as_api_error
from agentenv.integrations.e2b.pools import Pools
from agentenv.integrations.e2b.records import SandboxRecord
from agentenv.integrations.e2b.sandboxes import Sandboxes, Status, new_secrets
from agentenv.integrations.e2b.settings import Settings
from agentenv.integrations.e2b.store import Store
from agentenv.integrations.e2b.templates import Templates

SETTINGS = Settings("", "namespace", VmConfig(), Rules(), frozenset(), "", 9, 0, 0)


class HeldStore(Store):
    """A save waits until the test lets it go on."""

    def __init__(self, root):
        super().__init__(root)
        self.is_saving, self.may_save = threading.Event(), threading.Event()

    def save(self, *arguments):
        self.is_saving.set()
        self.may_save.wait()
        return super().save(*arguments)


async def time_out(sandbox, pause):
    sandbox.timer._run()


async def cancel_the_request(sandbox, pause):
    pause.cancel()


@pytest.mark.parametrize("interfere", [time_out, cancel_the_request])
def test_a_pause_that_has_begun_is_finished(tmp_path, interfere):
    async def main(store):
        pools = Pools(SETTINGS)
        sandboxes, templates = Sandboxes(SETTINGS, store, pools), Templates(SETTINGS, store, pools)
        try:
            source = await templates.source_for_image("agentenv/minimal")
            names = {"template_id": "", "template_name": ""}
            record = SandboxRecord(**new_secrets(), **names, setup=source.setup)
            sandbox = await sandboxes.create(source, record)
            pause = asyncio.create_task(sandboxes.pause(sandbox, with_processes=True))
            await asyncio.to_thread(store.is_saving.wait)
            await interfere(sandbox, pause)
        finally:
            store.may_save.set()
            for part in (sandboxes, templates, pools):
                await part.close()
        return sandbox

    with closing(HeldStore(tmp_path)) as store:
        sandbox = asyncio.run(main(store))
    assert sandbox.state is Status.PAUSED
    with closing(Store(tmp_path)) as store:
        assert [record.id for record in store.sandboxes] == [sandbox.record.id]


def test_commands_and_relative_paths_start_in_the_default_users_home(tmp_path, monkeypatch):
    """Also where only root is mapped."""
    (path := tmp_path / "aliases.toml").write_text('base = "agentenv/minimal"')
    monkeypatch.setenv("AGENTENV_ALIASES", str(path))

    async def main(store):
        pools = Pools(SETTINGS)
        templates = Templates(SETTINGS, store, pools)
        try:
            guest = await pools.take(await templates.source("base"), Rules())
            user = await guest.user("")
            done = await guest.access.execute(guest.command(["bash", "-c", "echo $PWD ~"], user))
            return guest.resolve(user, "a"), done.stdout
        finally:
            await templates.close()
            await pools.close()

    with closing(Store(tmp_path / "state")) as store:
        assert asyncio.run(main(store)) == ("/home/user/a", b"/home/user /home/user\n")


@pytest.mark.parametrize("asks_again", [False, True])
def test_only_a_client_hears_of_a_start_that_fails(tmp_path, monkeypatch, caplog, asks_again):
    settings = dataclasses.replace(SETTINGS, warm=1)

    async def main(store):
        pools = Pools(settings)
        templates = Templates(settings, store, pools)
        try:
            source = await templates.source_for_image("agentenv/minimal")
            await pools.take(source, Rules())
            monkeypatch.setattr("agentenv.integrations.e2b.pools.MAX_WAITING_STARTS", 0)
            while not pools.warm_count or pools.background._tasks:
                await asyncio.sleep(0.01)
            if asks_again:
                with pytest.raises(ApiError, match="waiting to start"):
                    await pools.take(source, Rules())
        finally:
            await templates.close()
            await pools.close()

    with closing(Store(tmp_path / "state")) as store:
        asyncio.run(main(store))
    gc.collect()  # when asyncio logs a failure that nobody has read
    assert caplog.text == ""


def test_a_write_past_the_disks_limit_has_a_status_that_the_sdks_know():
    assert as_api_error(GuestFileError(errno.EFBIG, "File too large")).status == 400
