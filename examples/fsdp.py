"""A transformer policy, sharded with FSDP, whose ranks each step their own envs. Needs torch.

    torchrun --standalone --nproc-per-node 2 examples/fsdp.py runs/fsdp

The policy reads the bytes of the instruction, which names a colour, and picks a command. It learns
by REINFORCE. The blocks' activations are recomputed in the backward pass, to save memory.
"""

import argparse
import os
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import agentenv

COLOURS = ["red", "green", "blue", "gold"]
FACTS = f"colours=({' '.join(COLOURS)}); colour=${{colours[AGENTENV_SEED % 4]}}\n"
TASK = agentenv.Task(
    "",
    setup=FACTS + 'echo "Submit $colour." >$INSTRUCTION_FILE',
    verify=FACTS + 'test "$ANSWER" = $colour',
)
CONTEXT, WIDTH, ENVS_PER_RANK = 16, 64, 16


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, len(COLOURS))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.bytes(tokens) + self.places.weight
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return self.head(hidden.mean(1))


def weights_of(policy: Policy) -> torch.Tensor:
    """Gathered from all ranks."""
    return torch.cat([each.full_tensor().detach().flatten() for each in policy.parameters()])


def main(folder: Path, updates: int) -> None:
    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
    dist.init_process_group("nccl" if has_gpu else "gloo")
    rank = dist.get_rank()

    torch.manual_seed(0)  # Every rank starts from the same weights, and then samples for itself.
    policy = Policy().to(device)
    torch.manual_seed(rank + 1)
    for module in (*policy.blocks, policy):
        fully_shard(module)
    optimizer, start = torch.optim.Adam(policy.parameters(), lr=1e-3), weights_of(policy)

    envs = agentenv.make_vec("Terminal-v0", ENVS_PER_RANK, tasks=[TASK], autoreset_mode="SameStep")
    with agentenv.record(envs, folder) as envs:
        texts, _ = envs.reset(seed=rank * ENVS_PER_RANK)
        seen_rewards = set()
        for update in range(updates):
            tokens = torch.tensor([list(text.encode()[:CONTEXT].ljust(CONTEXT)) for text in texts])
            choice = torch.distributions.Categorical(logits=policy(tokens.to(device)))
            actions = choice.sample()
            texts, rewards, *_, info = envs.step([f"submit {COLOURS[a]}" for a in actions.tolist()])
            fair = info["final_info"]["error"] == ""  # A fault is no reward.
            mean = rewards[fair].mean() if fair.any() else 0.0
            seen_rewards.update(rewards[fair])

            advantages = torch.tensor((rewards - mean) * fair, dtype=torch.float32, device=device)
            loss = -(advantages * choice.log_prob(actions) + 0.05 * choice.entropy()).mean()
            optimizer.zero_grad()
            loss.backward()  # FSDP averages the ranks' gradients.
            norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0).full_tensor()
            if not 1e-9 < norm < 1e3:
                warnings.warn(
                    f"The gradient {'vanishes' if norm < 1 else 'explodes'}.", stacklevel=1
                )
            optimizer.step()
            if rank == 0:
                envs.log(loss=loss.item())
                print(f"Update {update}: mean reward {mean:.2f} on rank 0")

        if len(seen_rewards) < 2:
            warnings.warn("The reward never varied, so nothing was learnt.", stacklevel=1)
        envs.log(weights_moved=(weights_of(policy) - start).norm())
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the recording, which all ranks share")
    parser.add_argument("--updates", type=int, default=60)
    main(**vars(parser.parse_args()))
