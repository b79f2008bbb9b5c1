import subprocess

import pytest

from agentenv.images.sources import minimal_image
from tests.images.layers import tar_of
from tests.support import program


@pytest.fixture
def layout(own_cache, tmp_path):
    """An OCI layout that umoci made: `minimal`, a layer of files, and a layer that deletes some."""
    path = tmp_path / "layout"
    image = ["--image", f"{path}:v1"]
    first = tar_of(tmp_path / "1.tar", {"opt/gone": "x", "opt/old/a": "x", "opt/kept": "kept\n"})
    second = tar_of(
        tmp_path / "2.tar", {"opt/.wh.gone": "", "opt/old/b": "x", "opt/old/.wh..wh..opq": ""}
    )
    for command in [
        ["init", "--layout", path],
        ["new", *image],
        *(["raw", "add-layer", *image, layer] for layer in (minimal_image().source, first, second)),
        ["config", *image, "--config.env=WORD=hello", "--config.workingdir=/opt"],
    ]:
        subprocess.run([program("umoci"), *command], check=True)
    return path
