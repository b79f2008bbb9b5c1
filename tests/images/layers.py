import io
import subprocess
import tarfile
import tempfile

import agentenv
from agentenv.images import erofs, minimal
from agentenv.images.archives import tar_chunks
from agentenv.images.layer import whole_file
from agentenv.images.staging import Staging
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


def minimal_tar(path):
    with open(path, "wb") as file:
        file.writelines(tar_chunks(minimal.assemble()))
    return path


def skopeo_copy(*arguments):
    subprocess.run([program("skopeo"), "--insecure-policy", "copy", "-q", *arguments], check=True)


def assert_is_the_layouts_image(name):
    with agentenv.Sandbox(name) as box:
        output = box.run("echo $WORD $PWD $(find . -type f | sort); cat kept").output
    assert output == "hello /opt ./kept ./old/b\nkept\n"


def digest_of(layer_folder):
    with tempfile.TemporaryFile() as file:
        file.writelines(whole_file(layer_folder))
        file.flush()
        return erofs.Reader(file).digest()


def assert_is_sound(home):
    """Each layer has the digest that names it, and nothing half made is left once it is swept."""
    Staging().close()
    for folder in home.glob("images-2/layers/*"):
        assert digest_of(folder) == folder.name
    assert not list(home.glob("images-2/staging/*"))
