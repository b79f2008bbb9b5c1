"""The first release cached steps in gatherings: copies, then commands, then folders.

Its results still count, so that a cache which was filled then needs no network now.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from agentenv.builder.steps import Copy, Folder, Run, Step
from agentenv.images.cache import store
from agentenv.images.image import Image


def gather(steps: Iterable[Step]) -> Iterator[list[Step]]:
    """Split steps where that release did. No steps make one empty gathering."""
    gathering: list[Step] = []
    has_run = False
    for step in steps:
        resumes = isinstance(step, Run) and has_run and isinstance(gathering[-1], Folder)
        if resumes or (has_run and isinstance(step, Copy)):
            yield gathering
            gathering, has_run = [], False
        gathering.append(step)
        has_run |= isinstance(step, Run)
    yield gathering


def key_of(base: Image | None, gathering: Sequence[Step]) -> object:
    """Its repr must never change."""
    before: list[object] = []
    runs: list[object] = []
    after: list[object] = []
    for step in gathering:
        (runs if isinstance(step, Run) else after if runs else before).append(step.key)
    return "steps", base and base.digest, [before, runs, after]


def recall_or_make(key: object, make: Callable[[], Image], *, refresh: bool) -> Image:
    if not (image := store.recall(key)):
        return make()
    # Left as it was, the old result would hide the fresh one from the next build.
    return store.remember(key, make()) if refresh else image
