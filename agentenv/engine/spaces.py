"""A space for free text, and batches of any space."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np


class AnyText(gymnasium.Space[str]):
    """Every `str`.

    Gymnasium's `Text` rejects most of Unicode, and `AsyncVectorEnv` silently corrupts it in shared
    memory. This space fails loudly there instead: pass `shared_memory=False`.
    """

    def __init__(self, seed: int | np.random.Generator | None = None) -> None:
        super().__init__(seed=seed)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        """A harmless command, since checkers and random policies run what they sample."""
        return f"echo {self.np_random.integers(1 << 30)}"

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyText)

    def __repr__(self) -> str:
        return "AnyText()"


def join(
    space: gymnasium.Space[Any],
    items: list[Any],
    shared: Callable[[list[Any]], Any] = lambda _: None,
) -> Any:
    """One batch of these items. `shared` may offer a view in place of a new array."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: join(sub, [item[key] for item in items], shared) for key, sub in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(
            join(sub, [item[at] for item in items], shared) for at, sub in enumerate(space)
        )
    if space.shape is None:
        return tuple(items)
    if (view := shared(items)) is not None:
        return view
    return np.array(items, space.dtype).reshape(len(items), *space.shape)
