"""Finds the first release's build results, so that a cache which was filled then needs no network.

That release cached steps in batches: copies, then commands, then folders. A key is a hash of the
Dockerfile's steps, so `image prune` cannot convert it: only a build can find it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from agentenv.builder.steps import Copy, Folder, Run, Step
from agentenv.images.cache import store
from agentenv.images.image import Image

TakeSteps = Callable[[Image | None, Sequence[Step]], Image]


def applies_to(base: Image | None) -> bool:
    """A key holds its base's digest, which in that release was not made from layers."""
    return not base or base.digest != Image.of(base.layers, base.settings).digest


def build(image: Image | None, steps: Sequence[Step], take: TakeSteps, *, refresh: bool) -> Image:
    """What `take` would give, but with that release's result for each batch that has one."""
    for batch in _batches(steps):
        if not (found := store.recall(key := _key_of(image, batch))):
            image = take(image, batch)
        elif refresh:  # Left as it was, the old result would hide the fresh one from later builds.
            image = store.remember(key, take(image, batch))
        else:
            image = found
    assert image
    return image


def _batches(steps: Iterable[Step]) -> Iterator[list[Step]]:
    """Split steps where that release did. No steps make one empty batch."""
    batch: list[Step] = []
    has_run = False
    for step in steps:
        resumes = isinstance(step, Run) and has_run and isinstance(batch[-1], Folder)
        if resumes or (has_run and isinstance(step, Copy)):
            yield batch
            batch, has_run = [], False
        batch.append(step)
        has_run |= isinstance(step, Run)
    yield batch


def _key_of(base: Image | None, batch: Sequence[Step]) -> object:
    """Its repr must never change."""
    before: list[object] = []
    runs: list[object] = []
    after: list[object] = []
    for step in batch:
        (runs if isinstance(step, Run) else after if runs else before).append(step.key)
    return "steps", base and base.digest, [before, runs, after]
