"""A family of your own: an action is a move of a number guessing game, and no text is involved."""

import dataclasses

import gymnasium

import agentenv

# The driver runs as the policy does. It prints a line when it is ready, and one for each action.
DRIVER = """
echo ready
while read -r guess; do
    secret=$(cat secret)
    test "$guess" = "$secret" && submit "$guess"
    echo $(((guess > secret) + 2 * (guess < secret)))
done
"""


class Guess(agentenv.Family):
    driver = DRIVER

    def __init__(self, size: int = 100) -> None:
        self.size = size
        self.action_space = gymnasium.spaces.Discrete(size)
        self.observation_space = gymnasium.spaces.Discrete(3)  # nothing, too high, too low

    def tasks(self) -> list[agentenv.Task]:
        secret = f"$((AGENTENV_SEED % {self.size}))"
        return [
            agentenv.Task("", setup=f"echo {secret} >secret", verify=f'test "$ANSWER" = {secret}')
        ]

    def adapt(self, task: agentenv.Task) -> agentenv.Task:
        return dataclasses.replace(task, step_penalty=0.01)

    def encode(self, action: int, instruction: str) -> str:
        return str(int(action))

    def observe(self, step: agentenv.Step) -> int:
        return {"1": 1, "2": 2}.get(step.text, 0)


agentenv.register("Guess-v0", Guess)


def main() -> None:
    with agentenv.make("Guess-v0", size=1000) as env:
        env.reset(seed=617)
        low, high, done = 0, 999, False
        while not done:
            guess = (low + high) // 2
            hint, reward, terminated, truncated, _ = env.step(guess)
            low, high = (low, guess - 1) if hint == 1 else (guess + 1, high)
            done = terminated or truncated
        print(f"{guess} earns {reward:.2f}")


if __name__ == "__main__":
    main()
