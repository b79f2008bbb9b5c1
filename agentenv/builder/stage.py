"""One stage of a build: its base, its settings so far, and its steps, each cached on its own."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from agentenv._host.filetree import FileTree
from agentenv.builder import migration
from agentenv.builder.options import BuildOptions
from agentenv.builder.running import conditions, run
from agentenv.builder.steps import Folder, Run, Step
from agentenv.errors import ImageError, MachineError, TaskError
from agentenv.images.cache import remote, store
from agentenv.images.cache.draft import Draft, files_of
from agentenv.images.image import Image, Settings
from agentenv.images.oci import MAX_LAYERS


class _StepError(ImageError):
    """It names its line of the Dockerfile already."""


@contextmanager
def blaming(where: object) -> Iterator[None]:
    try:
        yield
    except _StepError:  # A step of an earlier stage has failed.
        raise
    except (ImageError, MachineError, TaskError) as error:
        raise _StepError(f"{where}: {error}") from error


class Stage:
    """The part of a Dockerfile from one FROM to the next, as it is built."""

    def __init__(self, base: Image | None, options: BuildOptions) -> None:
        # The small memory of `minimal` says nothing of what is built on it.
        self.settings = (
            dataclasses.replace(base.settings, mem_size_mib=Settings.mem_size_mib)
            if base
            else Settings()
        )
        self.steps: list[Step] = []
        self._base = base
        self._options = options

    def build(self) -> Image:
        if migration.applies_to(self._base):
            refresh = self._options.refresh
            image = migration.build(self._base, self.steps, self._take_all, refresh=refresh)
        else:
            image = self._take_all(self._base, self.steps)
        return dataclasses.replace(image, settings=self.settings)

    def _take_all(self, image: Image | None, steps: Sequence[Step]) -> Image:
        with tqdm(steps, disable=None, leave=False, unit="step") as bar:
            for step in bar:
                bar.set_description(step.where)
                with blaming(step.where):
                    image = self._take(image, step)
        return image or self._empty()

    def _take(self, base: Image | None, step: Step) -> Image:
        if isinstance(step, Run):
            base = base or self._empty()
            return self._cached(base, step, functools.partial(run, step, base, self._options))
        if isinstance(step, Folder) and base and files_of(base).get(step.path):
            return base
        return self._cached(base, step, lambda tree, _: step.apply(tree))

    def _empty(self) -> Image:
        return self._cached(None, None, lambda *_: None)

    def _cached(
        self, base: Image | None, step: Step | None, change: Callable[[FileTree, Path], None]
    ) -> Image:
        key, options = ("step", base and base.digest, step and step.key), self._options

        def shared_key() -> object:
            if options.secrets:  # A command may write one down, and any later step may copy that.
                return None
            return key, isinstance(step, Run) and conditions(step, options)

        def get() -> Image:
            make = functools.partial(_derive, base, change)
            return remote.take_or_make(shared_key, make, base=base, refresh=options.refresh)

        return store.cached(key, get, refresh=options.refresh)


def _derive(base: Image | None, change: Callable[[FileTree, Path], None]) -> Image:
    """`change` gets the base's files, and a folder for the data of those that it adds."""
    if base and len(base.layers) >= MAX_LAYERS:
        base = store.with_at_most(MAX_LAYERS // 2, base)
    with Draft() as draft:
        change(tree := draft.start_from(base), draft.staging.path)
        return draft.commit(tree)
