"""Files, signed URLs and watches."""

import asyncio
import io
import random
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from e2b import (
    AsyncSandbox,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
    Sandbox,
    SandboxException,
)

from tests.support import eventually

pytestmark = pytest.mark.isolated


def test_files_belong_to_their_user_wherever_they_are(sandbox):
    data, name = random.Random(0).randbytes(3 << 20), "/opt/a b/ü; $(x).bin"
    assert sandbox.files.write(name, io.BytesIO(data)).path == name
    assert sandbox.files.read(name, format="bytes") == data
    assert sandbox.commands.run("stat -c %U /opt '/opt/a b'").stdout == "root\nuser\n"
    info = sandbox.files.rename(name, "new/name")
    assert (info.path, info.size, info.owner) == ("/home/user/new/name", len(data), "user")
    assert (info.type, info.permissions) == (FileType.FILE, "-rw-r--r--")

    sandbox.files.write_files([{"path": "d/e/1", "data": "1"}, {"path": "d/ü", "data": ""}])
    assert [entry.name for entry in sandbox.files.list("d", depth=2)] == ["e", "1", "ü"]
    assert sandbox.files.read("d/ü") == ""
    assert [sandbox.files.make_dir("d/f"), sandbox.files.make_dir("d/f")] == [True, False]
    sandbox.files.remove("d")
    assert not sandbox.files.exists("d")


def test_what_cannot_be_read_or_written_says_why(start_server, tmp_path):
    (tmp_path / "vm.toml").write_text("disk_mib = 32")
    start_server("--vm-config", tmp_path / "vm.toml")
    files = Sandbox.create().files
    with pytest.raises(FileNotFoundException, match="/home/user/missing"):
        files.read("missing")
    for path in ("/tmp", "/dev/zero"):
        with pytest.raises(InvalidArgumentException, match=path):
            files.read(path)
    with pytest.raises(NotEnoughSpaceException):
        files.write("large", bytes(33 << 20))


@pytest.mark.new_sdk
def test_gzip(sandbox):
    sandbox.files.write("text", "word " * 1000000, gzip=True)
    assert sandbox.files.read("text", gzip=True) == "word " * 1000000


def test_a_signed_url_opens_one_file_for_one_use(sandbox):
    def status(url, data=None):
        try:
            return urllib.request.urlopen(url, data).close() or 200
        except urllib.error.HTTPError as error:
            with error:
                return error.code

    sandbox.files.write("other", "")
    assert status(sandbox.upload_url("page.html"), b"<script>") == 200
    with urllib.request.urlopen(url := sandbox.download_url("page.html")) as response:
        assert response.read() == b"<script>"
        assert response.headers["Content-Type"] == "application/octet-stream"
    assert status(url, b"") == status(url.replace("page.html", "other")) == 401
    assert status(f"{url}&username=root") == 401
    assert status(sandbox.download_url("other", use_signature_expiration=999)) == 200
    assert status(sandbox.download_url("other", use_signature_expiration=-9)) == 401
    sandbox.kill()
    assert status(url) == 401


def test_a_polled_watch_has_all_that_happened_before(sandbox):
    sandbox.files.make_dir("w")
    watch = sandbox.files.watch_dir("w", recursive=True)
    sandbox.commands.run("cd w; echo >a; mv a b; rm b")
    events = [f"{event.type.value} {event.name}" for event in watch.get_new_events()]
    assert events == ["create a", "write a", "rename a", "create b", "remove b"]
    assert watch.get_new_events() == []
    watch.stop()
    eventually(lambda: sandbox.commands.run("pgrep envd || echo none").stdout == "none\n")


def test_a_poll_has_a_limit_and_an_overflow_is_told_after_the_events(sandbox):
    folder = "/".join(["d" * 250] * 12)
    sandbox.files.make_dir(f"w/{folder}")
    watch = sandbox.files.watch_dir("w", recursive=True)
    queued = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    code = f"import os; [os.mkdir('a') or os.rmdir('a') for _ in range({queued})]"
    sandbox.commands.run(f'python3 -c "{code}"', cwd=f"w/{folder}", timeout=0)
    counts = []
    with pytest.raises(SandboxException, match="nobody has read"):
        counts.extend(len(watch.get_new_events()) for _ in range(queued))
    assert max(counts) * len(folder) <= 16 << 20
    assert sum(counts) >= queued


def test_a_streamed_watch(server):
    async def main():
        sandbox, events = await AsyncSandbox.create(), asyncio.Queue()
        watch = await sandbox.files.watch_dir("/tmp", events.put_nowait)
        await sandbox.files.make_dir("/tmp/new")
        event = await events.get()
        await watch.stop()
        return event.type.value, event.name

    assert asyncio.run(main()) == ("create", "new")
