"""Serves the benchmark's image, from which both sides pull it."""

from contextlib import contextmanager

import agentenv
from agentenv._host.filetree import FileTree
from agentenv.builder.options import BuildOptions
from agentenv.images.cache.draft import files_of
from agentenv.images.cache.folders import leasing
from agentenv.images.formats.archives import tar_chunks
from agentenv.sandbox.resolution.images import find_image
from bench import inputs
from bench.coding import episode
from tests.images.registries import Repository, running_registry


@contextmanager
def served_task(folder):
    """Its image has three layers: the system, conda and the repository."""
    with running_registry(folder) as address:
        repository, archive, layers = Repository(address), folder / "layer.tar", []
        with leasing():
            image = find_image(str(inputs.CODING), BuildOptions("namespace"))
            tops = dict(files_of(image).root.children)
            for names in (tops.keys() - {"opt", "testbed"}, {"opt"}, {"testbed"}):
                (tree := FileTree()).root.children.update({name: tops[name] for name in names})
                with archive.open("wb") as file:
                    file.writelines(tar_chunks(tree))
                layers.append(repository.add_layer(archive))
        archive.unlink()
        settings = {"Env": image.settings.env, "WorkingDir": image.settings.workdir}
        yield agentenv.load_tasks([episode.row(repository.add_image("1", layers, settings))])[0]
