"""What the guest agent does for the E2B server: file calls, watches, and inherited handles."""

import asyncio
import platform

import pytest

import agentenv
from agentenv.integrations.e2b.accounts import Accounts, User
from agentenv.integrations.e2b.filesystem import Filesystem
from agentenv.integrations.e2b.processes import inherited
from agentenv.machines.guest.handles import Stream
from agentenv.machines.guest.waiting import on_event_loop
from agentenv.sandbox.base import access_to

ROOT = User("root", 0, 0, "/root")


def access_of(box):
    return access_to(box)._replace(wait=on_event_loop)


def filesystem_of(box):
    return Filesystem(access_of(box), Accounts())


@pytest.mark.slow_when_emulated
def test_entries_and_a_recursive_watch(box):
    async def changes(command):
        box.exec(command, cwd="/w")
        return {f"{event['type'][11:]} {event['name']}" for event in await watch.poll()}

    with asyncio.Runner() as runner:
        run, files = runner.run, filesystem_of(box)
        run(files.mkdir("/w/old", ROOT))
        watch = run(files.watch("/w", is_recursive=True, with_entries=True))
        assert run(changes("mkdir -p /n/m; : >/n/m/f; mv /n old")) >= {"CREATE old/n/m/f"}
        assert run(changes("mv old new")) >= {"RENAME old", "CREATE new"}
        assert run(changes("chmod 600 new/n/m/f; ln -s new/n link; ln -s none broken")) == {
            *("CHMOD new/n/m/f", "CREATE link", "CREATE broken")
        }
        entries = run(files.listdir("/w", 2))
        assert run(changes("mv new /out")) == {"RENAME new"}
        assert run(changes("rm -r /out")) == set()
        run(watch.close())
    assert [(each["path"], each["type"][10:], each.get("symlinkTarget")) for each in entries] == [
        ("/w/broken", "UNSPECIFIED", "/w/broken"),
        ("/w/link", "DIRECTORY", "/w/new/n"),
        ("/w/new", "DIRECTORY", None),
        ("/w/new/n", "DIRECTORY", None),
    ]


@pytest.mark.slow_when_emulated
def test_metadata_is_replaced_by_a_write_and_kept_by_a_snapshot(backend, closing):
    if backend == "namespace" and [int(n) for n in platform.release().split(".")[:2]] < [6, 6]:
        pytest.skip("A tmpfs has attributes from Linux 6.6.")
    box = closing(agentenv.Sandbox(backend=backend, disk_mib=64))
    for metadata in ({"old": "1"}, {"a": "b=c", "empty": ""}):
        asyncio.run(filesystem_of(box).write("/d/f", [memoryview(b"x")], ROOT, metadata))
    clone = closing(agentenv.Sandbox(snapshot=box.snapshot()))
    assert asyncio.run(filesystem_of(clone).stat("/d/f"))["metadata"] == metadata


@pytest.mark.firecracker
@pytest.mark.slow_when_emulated
def test_a_clone_keeps_only_the_handles_that_are_inheritable(closing):
    box, room = closing(agentenv.Sandbox(backend="firecracker")), memoryview(bytearray(9))

    async def main():
        access = access_of(box)
        kept = await access.start(access.command(["cat"])._replace(is_inheritable=True))
        dropped = await access.start(access.command(["cat"]))
        await kept.write(memoryview(b"unread"))
        clone = access_of(closing(box.fork()[0]))
        assert not await inherited(clone, dropped.id)
        await (handle := await inherited(clone, kept.id)).write(memoryview(b"new"))
        length = 0
        while length < len(room):
            length += await handle.read_into(Stream.STDOUT, room[length:])

    asyncio.run(main())
    assert room == b"unreadnew"
