"""PPO learns to look before it answers. Needs the extras `sb3` and `report`.

    python examples/ppo_terminal.py runs/ppo

A note in the guest says which of four drawers holds a colour. The policy must read the note, open
that drawer and submit the colour, all within four steps. No constant action wins more than a
quarter of the episodes.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

import agentenv
from agentenv.integrations.sb3 import SB3VecEnv

DRAWERS, COLOURS = ["north", "south", "east", "west"], ["red", "green", "blue", "gold"]
COMMANDS = ["cat note", *(f"cat {d}" for d in DRAWERS), *(f"submit {c}" for c in COLOURS)]

FACTS = f"""
drawers=({" ".join(DRAWERS)}); colours=({" ".join(COLOURS)})
drawer=${{drawers[AGENTENV_SEED % 4]}}; colour=${{colours[AGENTENV_SEED / 4 % 4]}}
"""
TASK = agentenv.Task(
    "Find the colour.",
    setup=FACTS
    + """
        for each in "${drawers[@]}"; do echo empty >$each; done
        echo $drawer >note; echo $colour >$drawer
    """,
    verify=FACTS + 'test "$ANSWER" = $colour',
    limits={"max_episode_steps": 4},
)

# Training draws its seeds below 2**31.
HELD_OUT_SEEDS = range(1 << 40, (1 << 40) + 160)


def held_out_success(choose) -> float:
    """Every episode is played to its end, so that short ones count no more than long ones."""
    envs = agentenv.make_vec("Terminal-v0", 16, tasks=[TASK], warm_spares=False)
    wins = faults = 0
    with agentenv.numeric(envs, COMMANDS) as envs:
        for first in HELD_OUT_SEEDS[::16]:
            observations, _ = envs.reset(seed=first)
            playing = np.ones(16, bool)
            while playing.any():
                observations, rewards, terminated, truncated, info = envs.step(choose(observations))
                wins += rewards[playing].sum()
                faults += np.count_nonzero(info["error"][playing])  # They are not losses.
                playing &= ~(terminated | truncated)
    return wins / (len(HELD_OUT_SEEDS) - faults)


class Watch(BaseCallback):
    """Logs the loss, scores the policy now and then, and warns when learning cannot work."""

    def __init__(self, recorder, every: int) -> None:
        super().__init__()
        self.recorder, self.every, self.curve = recorder, every, []

    def _on_step(self) -> bool:
        if self.num_timesteps % self.every == 0:
            self.score()
        return True

    def score(self) -> None:
        success = held_out_success(lambda seen: self.model.predict(seen)[0])
        self.curve.append((self.num_timesteps, success))
        self.recorder.log(held_out_success=success)
        print(f"{self.num_timesteps:>6} steps: {success:.0%} on held-out seeds")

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

        next(self.model.policy.mlp_extractor.parameters()).register_hook(check)


def main(folder: Path, steps: int) -> list[tuple[int, float]]:
    torch.set_num_threads(1)  # The machines need the cores.
    chance = held_out_success(lambda seen: np.random.randint(len(COMMANDS), size=len(seen)))
    print(f"A random policy: {chance:.0%}")

    envs = agentenv.make_vec("Terminal-v0", 16, tasks=[TASK], autoreset_mode="SameStep")
    with agentenv.record(envs, folder) as recorder:
        env = SB3VecEnv(agentenv.numeric(recorder, COMMANDS))
        model = PPO(
            "MlpPolicy",
            env,
            n_steps=32,
            batch_size=128,
            learning_rate=1e-3,
            ent_coef=0.01,
            seed=0,
            device="cpu",
        )
        model.learn(steps, callback=(watch := Watch(recorder, every=min(steps, 2048))))
    return watch.curve


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the recording; see `agentenv report`")
    parser.add_argument("--steps", type=int, default=20480)
    main(**vars(parser.parse_args()))
