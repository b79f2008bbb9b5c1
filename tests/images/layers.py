import io
import random
import subprocess
import tarfile
import tempfile

import agentenv
from agentenv.images import minimal
from agentenv.images.cache import inventory
from agentenv.images.cache.layer import whole_file
from agentenv.images.cache.staging import Staging
from agentenv.images.formats import erofs
from agentenv.images.formats.archives import tar_chunks
from tests.support import program

MIB = 1 << 20
SIZE = 8 * MIB  # of `files_named`


def entry_of(name, value, **fields):
    """`value` is a file's content, or a pair of a tar type and a link's target."""
    entry, data = tarfile.TarInfo(name), b""
    if isinstance(value, tuple):
        entry.type, entry.linkname = value
        entry.mode = 0o755
    else:
        entry.size = len(data := value.encode() if isinstance(value, str) else value)
    for field, setting in fields.items():
        setattr(entry, field, setting)
    return entry, io.BytesIO(data)


def write_tar(path, entries):
    with tarfile.open(path, "w") as archive:
        for entry in entries:
            archive.addfile(*entry)
    return path


def tar_of(path, values, **fields):
    return write_tar(path, (entry_of(name, value, **fields) for name, value in values.items()))


def write_layout(path, layers, *settings):
    """By umoci. Its one image has the tag v1."""
    image = ["--image", f"{path}:v1"]
    for command in [
        ["init", "--layout", path],
        ["new", *image],
        *(["raw", "add-layer", *image, layer] for layer in layers),
        ["config", *image, *settings],
    ]:
        subprocess.run([program("umoci"), *command], check=True)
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


def name_in(image):
    with agentenv.Sandbox(image) as box:
        return box.run("cat /name").output


def files_named(name):
    return {"name": name, "data": random.Random(name).randbytes(SIZE)}


def listed():
    return {row.source for row in inventory.listings()}
