"""PPO with a CNN learns to log in, from pixels. Needs the extras `sb3` and `report`.

    python examples/ppo_browser.py runs/browser

The policy sees only an 84x84 screenshot. It can click either field or the button, and type the user
or the password that the goal quotes. By chance it hardly ever gets all five steps right, so while
it trains it is also paid for each field that it fills correctly. Scores are of logins alone.
"""

import argparse
import re
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

import agentenv
from agentenv.integrations.sb3 import SB3VecEnv

OPTIONS = {
    "tasks": ["login"],
    "viewport_size": (336, 336),
    "screenshot_size": (84, 84),
    "observe": ("goal", "tree", "screenshot"),
    "action_type": "discrete",
    "click_grid": (1, 8),
    "max_episode_steps": 12,
}
# Of the env's own menu: three rows of the grid, and the goal's two quotes.
MENU = np.array([3, 4, 6, 8, 9])

# Training draws its seeds below 2**31.
FIRST_HELD_OUT_SEED = 1 << 40


def progress(goal: str, tree: str) -> float:
    """How many fields hold what they should. The policy never sees the tree that tells."""
    user, password = re.findall(r'"([^"]*)"', goal)
    return (f'"User" value="{user}"' in tree) + (f'value="{"•" * len(password)}"' in tree)


class Pixels(gymnasium.vector.VectorWrapper):
    def __init__(self, envs) -> None:
        super().__init__(envs)
        self.single_observation_space = envs.single_observation_space["screenshot"]
        self.single_action_space = gymnasium.spaces.Discrete(len(MENU))

    def reset(self, *, seed=None, options=None):
        seen, info = self.env.reset(seed=seed, options=options)
        self.filled = np.zeros(self.num_envs)
        return seen["screenshot"], info

    def step(self, actions):
        seen, rewards, terminated, truncated, info = self.env.step(MENU[actions])
        filled = np.array(list(map(progress, seen["goal"], seen["tree"])))
        hints, self.filled = np.where(terminated | truncated, 0, filled - self.filled), filled
        for row in np.flatnonzero(terminated | truncated):
            info["final_obs"][row] = info["final_obs"][row]["screenshot"]
        return seen["screenshot"], rewards + 0.5 * hints, terminated, truncated, info


def held_out_success(choose, seeds: range) -> float:
    """Every episode is played to its end, so that short ones count no more than long ones."""

    def policy(seen):
        return MENU[choose(seen["screenshot"])]

    return agentenv.evaluate(policy, "WebBrowser-v0", seeds=seeds, workers=2, **OPTIONS)[
        "success_rate"
    ]


class Watch(BaseCallback):
    """Logs the loss, scores the policy now and then, and warns when learning cannot work."""

    def __init__(self, recorder, every: int, seeds: range) -> None:
        super().__init__()
        self.recorder, self.every, self.seeds, self.curve = recorder, every, seeds, []

    def _on_step(self) -> bool:
        if self.num_timesteps % self.every == 0:
            success = held_out_success(lambda seen: self.model.predict(seen)[0], self.seeds)
            self.curve.append((self.num_timesteps, success))
            self.recorder.log(held_out_success=success)
            print(f"{self.num_timesteps:>6} steps: {success:.0%} on held-out seeds")
        return True

    def _on_rollout_end(self) -> None:
        if np.ptp(self.model.rollout_buffer.rewards) == 0:
            warnings.warn(
                "The reward never varied, so there is nothing to learn from.", stacklevel=1
            )
        if (loss := self.logger.name_to_value.get("train/loss")) is not None:
            self.recorder.log(loss=loss)

    def _on_training_start(self) -> None:
        def check(gradient: torch.Tensor) -> None:  # It runs before any clipping.
            if not 1e-9 < (norm := float(gradient.norm())) < 1e3:
                warnings.warn(
                    f"The gradient {'vanishes' if norm < 1 else 'explodes'}.", stacklevel=1
                )

        next(self.model.policy.parameters()).register_hook(check)


def main(folder: Path, steps: int, held_out: int) -> list[tuple[int, float]]:
    torch.set_num_threads(1)  # The browsers need the cores.
    seeds = range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + held_out)
    print(f"A random policy: {held_out_success(lambda _: np.random.randint(len(MENU)), seeds):.0%}")

    envs = agentenv.make_vec("WebBrowser-v0", 4, autoreset_mode="SameStep", **OPTIONS)
    with agentenv.record(envs, folder) as recorder:
        model = PPO(
            "CnnPolicy",
            SB3VecEnv(Pixels(recorder)),
            n_steps=min(32, steps // 4),
            batch_size=32,
            gamma=0.8,
            ent_coef=0.01,
            seed=0,
            device="cpu",
        )
        model.learn(steps, callback=(watch := Watch(recorder, min(steps, 1024), seeds)))
    return watch.curve


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the recording; see `agentenv report`")
    parser.add_argument("--steps", type=int, default=4096)
    parser.add_argument("--held-out", type=int, default=40, help="episodes for each score")
    main(**vars(parser.parse_args()))
