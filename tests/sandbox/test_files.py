import errno
import hashlib
import os
import pickle

import pytest

import agentenv


def test_files_go_in_and_out_whole(box):
    for data in [b"", b"\0", os.urandom(1 << 20), os.urandom((2 << 20) + 1), b"shorter"]:
        box.write("/new/a folder/é.bin", data)
        assert box.read("/new/a folder/é.bin") == data
    assert hashlib.md5(b"shorter").hexdigest() in box.run("md5sum /new/*/*").output
    box.write("$(touch x).txt", "text")
    assert box.run("ls /app").output == "$(touch x).txt\n"


def test_what_is_no_regular_file_is_refused_by_name(box):
    box.run("mkfifo pipe; ln -s /proc/1/environ peek; ln -s /proc/1/exe exe; truncate -s 9 big")
    with pytest.raises(agentenv.GuestFileError, match="/app/missing") as caught:
        box.read("missing")
    assert caught.value.errno == errno.ENOENT
    for path in ["/app", "pipe", "/dev/zero", "peek", "exe"]:
        with pytest.raises(agentenv.GuestFileError):
            box.read(path)
        with pytest.raises(agentenv.GuestFileError):
            box.write(path, b"x")
    with pytest.raises(agentenv.GuestFileError, match="max_bytes"):
        box.read("big", max_bytes=8)
    with pytest.raises(agentenv.ArgumentError, match="NUL"):
        box.read("a\0b")
    assert box.run("echo fine").output == "fine\n"


@pytest.mark.parametrize("backend", ["namespace"])
def test_a_files_error_is_also_pythons_own_for_its_errno(box):
    for path, builtin in [
        ("nope", FileNotFoundError),
        ("/app", IsADirectoryError),
        ("/etc/passwd/x", NotADirectoryError),
    ]:
        with pytest.raises(builtin) as caught:
            box.read(path)
        for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
            assert isinstance(error, agentenv.GuestFileError)
            assert isinstance(error, builtin)
            assert (error.errno, path in str(error)) == (caught.value.errno, True)
    assert isinstance(agentenv.GuestFileError(errno.EACCES, ""), PermissionError)
    assert type(agentenv.GuestFileError(errno.EROFS, "")) is agentenv.GuestFileError
