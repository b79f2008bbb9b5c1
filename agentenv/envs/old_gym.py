"""The interface of Gym before 0.26."""

from typing import Any

import gymnasium


class OldGym:
    """Wraps an env so that `reset` returns the observation, and `step` four values."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.env = env
        self._next_seed: int | None = None

    def seed(self, seed: int | None = None) -> list[int | None]:
        """It takes effect at the next reset."""
        self._next_seed = seed
        return [seed]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        seed, self._next_seed = self._next_seed if seed is None else seed, None
        return self.env.reset(seed=seed, options=options)[0]

    def step(self, action: Any) -> tuple[Any, float, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = {**info, "TimeLimit.truncated": truncated and not terminated}
        return observation, float(reward), terminated or truncated, info

    def render(self, mode: str = "rgb_array") -> Any:
        """The env's own `render_mode` decides."""
        return self.env.render()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)
