"""The policy: it looks at an image and proposes which blocks to keep. REINFORCE trains it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from edge.pruning.objectives import Objective
from edge.runtime.progress import track

_GLANCE, _WIDTH = 32, 32
_ROWS, _TRIES = 4, 4
_TRUST = 0.8
"""In training, a block is kept with probability `0.8 s + 0.2 (1 - s)`, so every choice keeps being tried."""
_BUDGET_WEIGHT = 2.0
_ENOUGH = -1


class Policy(nn.Module):
    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.look = nn.Sequential(
            nn.Conv2d(3, _WIDTH // 2, 4, 2, 1),
            nn.ReLU(),
            nn.Conv2d(_WIDTH // 2, _WIDTH, 4, 2, 1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, blocks, bias=False),
        )
        self.prior = nn.Parameter(torch.zeros(blocks))
        nn.init.zeros_(next(self.look[-1].parameters()))

    def forward(self, pixels: Tensor) -> Tensor:
        """Each block's keep probability, for uint8 images or for the middle frames of clips."""
        images = pixels if pixels.ndim == 4 else pixels[:, pixels.shape[1] // 2]
        glance = nn.functional.adaptive_avg_pool2d(images.permute(0, 3, 1, 2).float(), _GLANCE)
        return (self.prior + self.look(glance / 64 - 2)).sigmoid()

    @torch.no_grad()
    def consensus(self, pixels: Tensor) -> Tensor:
        """The support's proposals, merged into one keep probability for each block."""
        return torch.cat([self(part) for part in pixels.split(32)]).mean(0)


class _Choice(NamedTuple):
    regret: float
    saved: float
    blocks: list[str]


def choose_blocks(keep: Mapping[str, float], shares: Mapping[str, float], saving: float) -> list[str]:
    """Of the plans that save so much time, the likeliest under the consensus. Worst block first."""
    if saving <= 0:
        return []
    worst_first = sorted(shares, key=keep.__getitem__)
    # A knapsack: for each time saved, in steps of 0.01%, the choice with the least regret.
    best = {0: _Choice(0.0, 0.0, [])}
    for name in worst_first:
        regret = 0.001 - math.log(1.001 - keep[name])
        for choice in [choice for choice in best.values() if choice.saved < saving]:
            grown = _Choice(choice.regret + regret, choice.saved + shares[name], [*choice.blocks, name])
            step = _ENOUGH if grown.saved >= saving else round(10_000 * grown.saved)
            best[step] = min(best.get(step, grown), grown)
    return best[_ENOUGH].blocks if _ENOUGH in best else worst_first


def learn_policy(objective: Objective, shares: Tensor, saving: float, plans: int) -> Policy:
    """Tries about `plans` plans. The policy is held to dropping blocks whose `shares` sum to `saving`.

    Each image gets several plans, and each is judged against the others' mean.
    """
    policy = Policy(len(shares))
    optimizer = torch.optim.Adam(
        [{"params": [policy.prior], "lr": 0.03}, {"params": policy.look.parameters(), "lr": 3e-4}]
    )
    steps = max(plans // (_ROWS * _TRIES), 1)
    for _ in track(range(steps), "learning the policy", steps):
        rows = torch.randint(len(objective.support), (_ROWS,))
        keep = policy(objective.support.pixels[rows])
        explore = torch.distributions.Bernoulli(_TRUST * keep + (1 - _TRUST) * (1 - keep))
        tried = explore.sample((_TRIES,))
        rewards = objective.rewards(rows, tried.transpose(0, 1).bool()).T
        advantage = (rewards - rewards.mean(0)) * _TRIES / (_TRIES - 1)
        miss = (1 - keep).mean(0) @ shares - saving
        budget_loss = _BUDGET_WEIGHT * miss**2 / saving
        reinforce_loss = -(advantage * explore.log_prob(tried).sum(2)).mean()
        optimizer.zero_grad()
        (budget_loss + reinforce_loss).backward()
        optimizer.step()
    return policy
