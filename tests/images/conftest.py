import json
import subprocess

import pytest

from agentenv.cli import main
from tests.images.layers import minimal_tar, skopeo_copy, tar_of
from tests.images.registries import LOGIN, running_registry
from tests.support import program


@pytest.fixture
def layout(own_cache, tmp_path):
    """An OCI layout that umoci made: `minimal`, a layer of files, and a layer that deletes some."""
    path = tmp_path / "layout"
    image = ["--image", f"{path}:v1"]
    base = minimal_tar(tmp_path / "0.tar")
    first = tar_of(tmp_path / "1.tar", {"opt/gone": "x", "opt/old/a": "x", "opt/kept": "kept\n"})
    second = tar_of(
        tmp_path / "2.tar", {"opt/.wh.gone": "", "opt/old/b": "x", "opt/old/.wh..wh..opq": ""}
    )
    for command in [
        ["init", "--layout", path],
        ["new", *image],
        *(["raw", "add-layer", *image, layer] for layer in (base, first, second)),
        ["config", *image, "--config.env=WORD=hello", "--config.workingdir=/opt"],
    ]:
        subprocess.run([program("umoci"), *command], check=True)
    return path


@pytest.fixture
def serve(layout, tmp_path, monkeypatch, closing):
    """Starts a registry that holds the layout's image as test/app:v1, and gives its address."""
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "logins.json"))

    def serve(auth=None):
        address = closing(running_registry(tmp_path, auth))
        login = [f"--dest-creds={LOGIN}"] * bool(auth)
        target = f"docker://{address}/test/app:v1"
        skopeo_copy("--dest-tls-verify=false", *login, f"oci:{layout}:v1", target)
        return address

    return serve


@pytest.fixture
def image_command(capsys):
    def run(*words):
        assert main(["image", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run
