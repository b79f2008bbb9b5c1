import io
import subprocess
import tarfile

import agentenv
from tests.support import program


def tar_of(path, entries):
    """A value is a file's text, or a pair of a tar type and a link's target."""
    with tarfile.open(path, "w") as archive:
        for name, value in entries.items():
            entry, data = tarfile.TarInfo(name), b""
            if isinstance(value, str):
                entry.size = len(data := value.encode())
            else:
                entry.type, entry.linkname = value
            archive.addfile(entry, io.BytesIO(data))
    return path


def skopeo_copy(*arguments):
    subprocess.run([program("skopeo"), "--insecure-policy", "copy", "-q", *arguments], check=True)


def assert_is_the_layouts_image(name):
    with agentenv.Sandbox(name) as box:
        output = box.run("echo $WORD $PWD $(find . -type f | sort); cat kept").output
    assert output == "hello /opt ./kept ./old/b\nkept\n"
