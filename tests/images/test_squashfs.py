"""Our SquashFS writer, read back by squashfs-tools."""

import io
import os
import shutil
import subprocess
import tarfile

import pytest

from agentenv.images.formats import squashfs
from agentenv.images.formats.archives import read_tar


def add(archive, name, content=b"", **fields):
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    for field, value in fields.items():
        setattr(entry, field, value)
    archive.addfile(entry, io.BytesIO(content))


@pytest.mark.skipif(not shutil.which("unsquashfs"), reason="needs squashfs-tools")
def test_an_archive_comes_back_whole(tmp_path):
    files = {
        f"many/{number}-{'x' * (number % 200)}": str(number).encode() for number in range(2000)
    }
    files |= {"empty": b"", "a/é b/block": os.urandom(1 << 17), "a/more": os.urandom(300_001)}
    with tarfile.open(tmp_path / "in.tar", "w") as archive:
        for name, content in files.items():
            add(archive, name, content)
        add(archive, "./owned", mode=0o4750, uid=7, gid=70000)
        add(archive, "hollow", type=tarfile.DIRTYPE, mode=0o755)
        add(archive, "soft", type=tarfile.SYMTYPE, linkname="a/more")
        add(archive, "many/hard", type=tarfile.LNKTYPE, linkname="a/more")
        add(archive, "pipe", type=tarfile.FIFOTYPE)
    image, out = tmp_path / "image", tmp_path / "out"
    squashfs.write(read_tar(tmp_path / "in.tar"), image)

    listing = subprocess.check_output(["unsquashfs", "-lln", image], text=True).splitlines()
    owned = next(line.split() for line in listing if line.endswith("/owned"))
    assert owned[:2] == ["-rwsr-x---", "7/70000"]
    wanted = ["many", "empty", "a", "hollow", "soft", "pipe"]
    subprocess.run(["unsquashfs", "-q", "-n", "-d", out, image, *wanted], check=True)
    assert {name: (out / name).read_bytes() for name in files} == files
    assert os.readlink(out / "soft") == "a/more"
    assert (out / "many/hard").samefile(out / "a/more")
    assert (out / "pipe").is_fifo()
    assert not os.listdir(out / "hollow")
