"""The file calls that run as the policy, uploads and downloads."""

import errno
import os
import stat
import struct

import pytest

import agentenv
from agentenv._core import lib
from agentenv._host.filetree import Node
from agentenv.machines.guest import records
from agentenv.sandbox import files, transfers
from tests.support import write_files

on_namespace = pytest.mark.parametrize("backend", ["namespace"])


def contents(folder):
    return {
        str(path.relative_to(folder)): (
            os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        )
        for path in folder.rglob("*")
    }


@pytest.mark.slow_when_emulated
def test_files_are_made_described_moved_and_removed(box):
    odd = os.fsdecode(b"-it's\n\xff")
    box.mkdir("a/b")
    box.mkdir("a/b")
    box.write(f"a/{odd}", "four", user="root")
    box.run("ln -s b a/link; touch -d @86400.5 a/-*")
    file, folder, link = box.listdir("a")
    assert file == agentenv.FileInfo(f"/app/a/{odd}", stat.S_IFREG | 0o644, 4, 0, 0, 86400.5, "")
    assert (file.name, folder.is_dir, link.is_dir, link.target) == (odd, True, False, "b")
    assert (box.stat("a/link").is_dir, box.stat("a/link", follow_symlinks=False)) == (True, link)

    box.move("a", "/tmp/moved")
    box.move("/home", "/tmp/of the image")
    assert box.read(f"/tmp/moved/{odd}", user="root") == b"four"
    box.remove("/tmp/moved", recursive=True)
    box.remove("/tmp/of the image")
    assert (box.listdir(), box.run("ls /tmp; [[ -e /home ]] || echo gone").output) == ([], "gone\n")


@on_namespace
@pytest.mark.parametrize(
    ("call", "code"),
    [
        (lambda box: box.stat("nope"), errno.ENOENT),
        (lambda box: box.listdir("/etc/passwd"), errno.ENOTDIR),
        (lambda box: box.mkdir("/etc/passwd"), errno.EEXIST),
        (lambda box: box.mkdir("/etc/passwd/below"), errno.ENOTDIR),
        (lambda box: box.move("nope", "other"), errno.ENOENT),
        (lambda box: box.move("/etc/passwd", "/usr"), errno.EISDIR),
        (lambda box: box.remove("/etc"), errno.ENOTEMPTY),
        (lambda box: box.remove("nope", recursive=True), errno.ENOENT),
        (lambda box: box.read("/etc", user="root"), errno.EISDIR),
        (lambda box: box.read("/dev/zero", user="root"), errno.EINVAL),
        (lambda box: box.read("/bin/bash", max_bytes=9, user="root"), errno.EFBIG),
        (lambda box: box.write("/dev/agentenv/x", bytes(1 << 20), user="root"), errno.EROFS),
        (lambda box: box.upload(__file__, "/etc"), errno.EISDIR),
    ],
)
def test_a_failure_has_the_guests_errno_and_loses_nothing(box, call, code):
    with pytest.raises(agentenv.GuestFileError) as raised:
        call(box)
    assert (raised.value.errno, box.stat("/etc/passwd").size > 0) == (code, True)


@on_namespace
def test_a_path_that_names_no_file_of_its_own_is_refused(box):
    box.mkdir("kept")
    for path in ("", ".", "kept/..", "kept/./"):
        with pytest.raises(agentenv.ArgumentError, match="must end in a name"):
            box.remove(path, recursive=True)
    with pytest.raises(agentenv.ArgumentError, match="add a name"):
        box.upload(__file__, "new/")
    assert [entry.name for entry in box.listdir()] == ["kept"]


@on_namespace
def test_a_user_is_held_to_its_permissions(box, many_ids, tmp_path):
    box.run("mkdir -p /tmp/top; echo secret >/tmp/top/secret; chmod 600 /tmp/top/secret")
    user = {"user": "nobody"}
    for call in (
        lambda: box.read("/tmp/top/secret", **user),
        lambda: box.write("new/file", "", **user),
        lambda: box.listdir("/root", **user),
        lambda: box.remove("/tmp/top", recursive=True, **user),
        lambda: box.upload(__file__, "/etc/new", **user),
        lambda: box.download("/tmp/top", tmp_path / "out", **user),
    ):
        with pytest.raises(PermissionError if many_ids else agentenv.ArgumentError):
            call()
    assert not (tmp_path / "out").exists()
    if many_ids:
        box.upload(write_files(tmp_path, {"a/b": "mine"}), "/tmp/mine", **user)
        box.download("/tmp/mine", tmp_path / "back", **user)
        assert (box.stat("/tmp/mine/a/b").uid, contents(tmp_path / "back")["a/b"]) == (
            65534,
            b"mine",
        )


@pytest.mark.slow_when_emulated
def test_a_folder_goes_there_and_back_as_it_was(box, tmp_path):
    files = {"run.sh": b"#!/bin/sh\r\n", "é/deep/big": os.urandom(2_200_000), "é/empty": b""}
    source = write_files(tmp_path / "source", files)
    (source / "run.sh").chmod(0o755)
    (source / "hollow").mkdir()
    (source / "é/link").symlink_to("../run.sh")
    os.utime(source / "run.sh", (86400, 86400))
    box.write("in/the/kept", "kept")
    box.upload(source, "in/the")
    box.run("ln -s in/the via")

    assert box.download("via", tmp_path / "new/back") == []
    assert contents(tmp_path / "new/back") == contents(source) | {"kept": b"kept"}
    status = (tmp_path / "new/back/run.sh").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_mtime) == (0o755, 86400)
    box.upload(source / "run.sh", "one")
    box.download("one", tmp_path / "one")
    assert (tmp_path / "one").read_bytes() == files["run.sh"]


@on_namespace
def test_nothing_that_a_guest_made_leads_out_of_the_target(box, tmp_path):
    outside = write_files(tmp_path / "outside", {"file": "mine", "linked": "mine"})
    (target := tmp_path / "target").mkdir()
    (target / "folder").symlink_to(outside)
    (target / "file").symlink_to(outside / "file")
    (target / "linked").hardlink_to(outside / "linked")
    box.run(f"""mkdir folder sub; echo theirs | tee folder/file file linked; chmod 6777 file
        ln -s {outside} absolute; ln -s ../outside up; ln -s .. sub/top; ln -s sub/top/.. round
        mkfifo pipe""")
    left_out = box.download("/app", target)
    assert left_out == [f"/app/{name}" for name in ("absolute", "pipe", "round", "up")]
    assert stat.S_IMODE((target / "file").stat().st_mode) == 0o755

    # Through the first download's `top`, this link would lie one level higher than it seems.
    box.run("rm -r *; mkdir -p sub/top; ln -s ../../outside sub/top/deep")
    box.download("/app", target)
    assert all(path.resolve().is_relative_to(target) for path in target.rglob("*"))
    assert contents(outside) == {"file": b"mine", "linked": b"mine"}


@on_namespace
def test_a_download_past_a_limit_writes_nothing(box, tmp_path, monkeypatch):
    box.run("truncate -s 1T /tmp/sparse; touch {1..20}")
    with pytest.raises(agentenv.GuestFileError, match="larger than max_bytes"):
        box.download("/tmp", tmp_path / "out")
    monkeypatch.setattr(transfers, "MAX_DOWNLOAD_ENTRIES", 10)
    with pytest.raises(agentenv.GuestFileError, match="more than 10 files"):
        box.download("/app", tmp_path / "out")
    with pytest.raises(agentenv.GuestFileError, match="neither a file nor a folder"):
        box.download("/dev/zero", tmp_path / "out")
    with pytest.raises(FileNotFoundError, match="nope"):
        box.download("nope", tmp_path / "out")
    with pytest.raises(FileNotFoundError, match="nope"):
        box.upload(tmp_path / "nope", "in")
    assert not os.listdir(tmp_path)


def test_a_lying_archive_stays_inside_the_target(tmp_path):
    file, link = Node.file(b"x"), Node(stat.S_IFLNK | 0o777, target=str(tmp_path))
    entries = [("/top/../../up", file), ("/top/link", link), ("/top/link/through", Node.file(b"y"))]
    payload = b"".join(records.encode(entries))
    payload += records.record(lib.WIRE_RECORD_HARDLINK, "/top/hard", file, data=b"/etc/passwd")
    with (tmp_path / "archive").open("w+b") as archive:
        archive.write(b"/top\0" + struct.pack("=I", len(payload)) + payload)
        assert transfers.extract(transfers.read_archive(archive, "/top"), tmp_path / "out") == [
            "link"
        ]
        archive.write(b"\xff" * 9)
        with pytest.raises(agentenv.MachineError, match="cut short"):
            transfers.read_archive(archive, "/top")
    assert contents(tmp_path).keys() == {"archive", "out"}


@pytest.mark.parametrize(
    "listing",
    [b"1 2 3 4 5 6\0../up\0\0", b"1 2 3\0a\0\0", b"-1 2 3 4 5 6\0a\0\0", b"1 2 3 4 5 6\0"],
)
def test_a_lying_listing_is_refused(listing):
    with pytest.raises(agentenv.MachineError, match="malformed"):
        files.parse_listing(listing, "/app")
