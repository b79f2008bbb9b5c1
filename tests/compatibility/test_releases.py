"""What each release's own code stores opens here. `python -m bench.inputs` builds them."""

import os

import pytest

import agentenv
from agentenv.cli import main
from agentenv.images.aliases import set_alias
from agentenv.images.cache import inventory
from agentenv.images.firecracker.downloads import installed_kernel
from bench.inputs import FIRST_RELEASE, RELEASES, commit_of
from tests.images.layers import minimal_tar
from tests.support import AMPLE, run_python, write_files

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]


def assert_new_calls_work_or_say_why(box, copy, release):
    """Only a VM's snapshot holds its guest agent."""
    assert box.read("copy") == copy
    if box.backend == "namespace" or release != FIRST_RELEASE:
        box.mkdir("new", user="root")
        box.write("new/a", copy, user="root")
        box.move("new/a", "new/b")
        assert [(each.name, each.size) for each in box.listdir("new")] == [("b", len(copy))]
        assert box.exec("cat new/b").stdout == box.read("new/b", user="root") == copy
        return
    for call in (box.exec, box.spawn, box.listdir, lambda _: box.forward(80).__enter__()):
        with pytest.raises(agentenv.UsageError, match="an earlier release saved"):
            call("true")
    box.pause()
    box.resume()
    assert box.run("echo $kept").output == "yes\n"


@pytest.mark.parametrize("release", RELEASES, ids=commit_of)
def test_its_builds_tags_and_snapshots(release, backend, request, tmp_path):
    if not release.exists():
        pytest.skip("needs `python -m bench.inputs`")
    kernel = installed_kernel().parent
    (home := request.getfixturevalue("own_cache")).mkdir()
    (home / "kernel").symlink_to(kernel)
    dockerfile = "FROM base\nRUN echo $RANDOM$RANDOM >/built"
    context = str(write_files(tmp_path / "context", {"Dockerfile": dockerfile}))
    code = f"""
        import logging, agentenv.cli
        assert agentenv.__file__.startswith({str(release.resolve())!r})
        logging.disable()
        agentenv.cli.main(["image", "build", {context!r}, "-t", "mine", "--backend", {backend!r}])
        with agentenv.Sandbox("mine", backend={backend!r}) as box:
            print(box.run("kept=yes; cat /built | tee copy").output)
            box.snapshot().save({str(tmp_path / "saved")!r})
    """
    set_alias("base", str(minimal_tar(tmp_path / "base.tar")))
    output = run_python(code, cwd=release)
    image_id, built = output.split()

    def assert_all_opens():
        assert image_id in [row.id for row in inventory.listings()]
        for name in ("mine", image_id, context):
            with agentenv.Sandbox(name, backend=backend) as box:
                assert box.run("cat /built").output == f"{built}\n"
        saved = agentenv.Snapshot.load(tmp_path / "saved")
        with agentenv.Sandbox(snapshot=saved) as box, box.fork()[0] as child:
            assert child.run("echo $kept $(cat /built copy)").output == f"yes {built} {built}\n"
            assert_new_calls_work_or_say_why(child, f"{built}\n".encode(), release)

    assert_all_opens()
    task = agentenv.Task("Keep it.", verify=f'test "$(cat copy)" = {built}')
    options = {"backend": backend, "snapshot_path": tmp_path / "saved", "warm_spares": False}
    with agentenv.make("Terminal-v0", tasks=[task], step_timeout=AMPLE, **options) as env:
        env.reset()
        assert env.step("submit")[1] == 1
    assert main(["image", "prune"]) == 0
    assert "images-1" not in os.listdir(home)
    assert_all_opens()
