"""GRPO with a small language model, each group forked from one state. Needs torch and transformers.

    python examples/grpo.py runs/grpo

One env lists a folder, and that episode is forked into the rest of the group. The model then writes
each member's last command, and is moved toward those that earned more than their siblings.
After a kill, the same command goes on from the last save, in the middle of that group's episodes.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import agentenv

FACTS = "words=(apple brick cloud drum eagle fern glass hill); word=${words[AGENTENV_SEED % 8]}\n"
TASK = agentenv.Task(
    "Which file is in this folder? Answer with `submit NAME`.",
    setup=FACTS + "touch $word",
    verify=FACTS + 'test "$ANSWER" = $word',
    limits={"max_episode_steps": 2},
)
ANSWER_TOKENS, SAVE_EVERY = 3, 5


def sample(model, tokenizer, prompt: str, count: int) -> tuple[torch.Tensor, list[str]]:
    """Token ids of the prompt with each completion, and each completion's first line."""
    ids = tokenizer(prompt, return_tensors="pt").input_ids.repeat(count, 1)
    with torch.no_grad():
        for _ in range(ANSWER_TOKENS):
            chances = model(ids, logits_to_keep=1).logits[:, -1].softmax(-1)
            ids = torch.cat([ids, torch.multinomial(chances, 1)], dim=1)
    texts = tokenizer.batch_decode(ids[:, -ANSWER_TOKENS:])
    return ids, [text.split("\n")[0] for text in texts]


def learn(model, optimizer, ids: torch.Tensor, rewards: torch.Tensor) -> float:
    """With one update for each group, GRPO's clipped ratio is 1 and only its gradient remains."""
    advantages = (rewards - rewards.mean()) / rewards.std()
    logits = model(ids, logits_to_keep=ANSWER_TOKENS + 1).logits[:, :-1]
    chosen = logits.log_softmax(-1).gather(-1, ids[:, -ANSWER_TOKENS:, None])[..., 0]
    loss = -(advantages * chosen.mean(1)).mean()
    optimizer.zero_grad()
    loss.backward()
    if not 1e-9 < (norm := torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)) < 1e3:
        warnings.warn(f"The gradient {'vanishes' if norm < 1 else 'explodes'}.", stacklevel=1)
    optimizer.step()
    return loss.item()


def begin(envs, group: int) -> str:
    """Start a group's episodes, and return their prompt."""
    instructions, _ = envs.reset(seed=group, options={"reset_mask": np.arange(envs.num_envs) == 0})
    envs.send(["ls"], env_ids=[0])
    (listing,), *_ = envs.recv()
    envs.fork(source=0, env_ids=range(1, envs.num_envs))
    return f"# {instructions[0]}\n$ ls\n{listing}$ submit"


def save(folder: Path, model, optimizer, envs, group: int, prompt: str) -> None:
    """Two files take turns, and the episodes' save, which is atomic, names the one that counts."""
    file = f"weights-{group // SAVE_EVERY % 2}.pt"
    torch.save((model.state_dict(), optimizer.state_dict(), torch.get_rng_state()), folder / file)
    envs.save(folder / "save", state=[(file, group, prompt)] * envs.num_envs)


def resume(folder: Path, model, optimizer, envs) -> tuple[int, str]:
    """The group to go on with, and its prompt."""
    try:
        file, group, prompt = envs.load(folder / "save")[1]["state"][0]
    except FileNotFoundError:
        return 0, ""
    weights, moments, rng = torch.load(folder / file)
    model.load_state_dict(weights), optimizer.load_state_dict(moments), torch.set_rng_state(rng)
    return group, prompt


def main(folder: Path, model_name: str, groups: int, group_size: int) -> torch.nn.Module:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-6, weight_decay=0)

    envs = agentenv.make_vec("Terminal-v0", group_size, tasks=[TASK], autoreset_mode="Disabled")
    with agentenv.record(envs, folder) as envs:
        first, prompt = resume(folder, model, optimizer, envs)
        for group in range(first, groups):
            if group > first or not prompt:
                prompt = begin(envs, group)
                if group and not group % SAVE_EVERY:
                    save(folder, model, optimizer, envs, group, prompt)

            ids, answers = sample(model, tokenizer, prompt, group_size)
            _, rewards, _, _, info = envs.step([f"submit{answer}" for answer in answers])

            fair = torch.tensor(info["error"] == "")  # A fault of the machine is no reward.
            rewards = torch.tensor(rewards)[fair]
            print(f"Group {group}: mean reward {rewards.mean():.2f}", flush=True)
            if rewards.unique().numel() > 1:
                envs.log(loss=learn(model, optimizer, ids[fair], rewards))
    if not optimizer.state:
        warnings.warn("The reward never varied in a group, so nothing was learnt.", stacklevel=1)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the saves and the recording")
    parser.add_argument("--model-name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--groups", type=int, default=30)
    parser.add_argument("--group-size", type=int, default=8)
    main(**vars(parser.parse_args()))
