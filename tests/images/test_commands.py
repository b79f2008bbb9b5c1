"""`agentenv image pull`, `list`, `remove` and `prune`."""

import json
import shutil

import pytest

import agentenv
from agentenv.cli import main
from tests.images.layers import MIB, SIZE, assert_is_the_layouts_image, files_named, listed
from tests.support import write_files

pytestmark = pytest.mark.usefixtures("own_cache")


def test_list_shows_shared_and_own_sizes_and_remove_frees_the_own(push, image_command, capsys):
    big, small = push(files_named("a")), push({"name": "b"})
    image_command("pull", big, small)
    image_command("build", big, "--tag", "mine")
    before = image_command("list")
    rows = {row["source"]: row for row in before["images"]}
    assert [rows[image]["own"] // MIB for image in (big, small)] == [SIZE // MIB, 0]
    assert rows[big]["shared"] == rows[small]["shared"] == rows[big]["size"] - rows[big]["own"]

    with agentenv.Sandbox(big):
        assert main(["image", "remove", "mine"]) == 1
        assert "is in use" in capsys.readouterr().err
    before = image_command("list")
    assert image_command("remove", "mine") == {"removed": [rows[big]["id"]]}
    after = image_command("list")
    assert (listed(), after["aliases"]) == ({small}, {})
    assert SIZE < before["usage"] - after["usage"] < SIZE + MIB
    assert main(["image", "remove", big]) == 1
    assert "holds no image" in capsys.readouterr().err


def test_pull_takes_tasks_and_goes_on_after_a_failure(push, tmp_path, capsys):
    played, verifier, named = (push({"name": name}) for name in "abc")
    task = 'instruction = ""\nverify = "true"\nimage = "{}"\n'
    files = {
        "good/task.toml": task.format(played) + f'verify_image = "{verifier}"',
        "lost/task.toml": task.format(f"{played}-lost"),
        "typo/task.toml": "instruction =",
    }
    assert (
        main(["image", "pull", str(write_files(tmp_path / "tasks", files)), named, "--json"]) == 1
    )
    result = json.loads(capsys.readouterr().out)
    assert listed() == result["images"].keys() == {played, verifier, named}
    assert result["failed"].keys() == {f"{played}-lost", "typo"}


def test_pruning_spares_what_is_tagged_or_in_use(layout, image_command):
    tagged = image_command("build", layout, "--tag", "mine")["id"]
    with agentenv.Sandbox("minimal") as box:
        assert image_command("prune", "--all") == {"removed": 0}
        assert box.run("ls /opt").exit_code == 0
    assert image_command("prune") == {"removed": 0}
    assert image_command("prune", "--all") == {"removed": 1}
    assert [image["id"] for image in image_command("list")["images"]] == [tagged]
    shutil.rmtree(layout)
    assert_is_the_layouts_image("mine")
