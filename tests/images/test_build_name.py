"""A build's context and arguments, carried in an image's name."""

import pytest

from agentenv._host import config
from agentenv.builder.options import BuildOptions
from agentenv.images.build_name import Build, name_of
from agentenv.sandbox.resolution import images


@pytest.mark.parametrize("name", ["Dockerfile", "Dockerfile.sidecar", "server.docker"])
def test_builds_of_one_file_differ_by_context_and_arguments(tmp_path, name):
    (tmp_path / "in").mkdir()
    (path := tmp_path / "in" / name).write_text(
        "FROM scratch AS a\nARG V=none\nENV V=$V\nCOPY file /\nFROM scratch\n"
    )
    for folder in (tmp_path, path.parent):
        (folder / "file").write_text(str(folder))
    odd = "a&b=c #?/../" + "x" * 300
    builds = [Build(path, "a"), Build(path, "a", tmp_path), Build(path, "a", None, {"V": odd})]
    names = [*map(name_of, builds)]
    assert all(map(config.is_image_path, names))
    built = [images.find_image(each, BuildOptions("namespace")) for each in names]
    assert len({image.id for image in built}) == 3
    assert odd in repr(built[2].settings)
    assert built[2].make_again().id == built[2].id
    assert [images.cached_ids(each) for each in names] == [{image.id} for image in built]


def test_an_ordinary_build_is_named_by_its_path(tmp_path):
    path = tmp_path / "Dockerfile"
    assert name_of(Build(path, context=tmp_path)) == str(path)
    assert name_of(Build(path, "stage")) == f"{path}#stage"
