"""The policy's plans beside simpler ones that save as much time, on 5-way 5-shot episodes.

python benchmarks/pruning.py CHECKPOINT DATA

CHECKPOINT is from `edge train --model classify_resnet`. Episodes come from DATA's test classes. Greedy search
sees its training classes, as the policy did. Features are in BF16 where that is native.
"""

import argparse
import random
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

from edge.datasets.classes import read_classes
from edge.metrics.fewshot import Episodes, episode_accuracy, with_interval
from edge.models.checkpoint import load_checkpoint
from edge.models.hardware import torch_device
from edge.pruning.blocks import GatedEncoder
from edge.pruning.costs import block_shares
from edge.pruning.objectives import ClassObjective
from edge.pruning.plan import speedup_of
from edge.pruning.policy import Policy, choose_blocks
from edge.pruning.samples import load_samples
from edge.runtime.machine import keep_freed_memory
from edge.training.classes import POLICY_PLANS

Dropped = frozenset[str]


def greedy_search(objective: ClassObjective, shares: dict[str, float], saving: float) -> Dropped:
    """Drops, one at a time, the block that costs least reward for its time. It gets as many tries."""
    plan, rounds = Dropped(), round(saving / np.mean(list(shares.values())) + 0.5)
    rows = torch.arange(min(POLICY_PLANS // rounds // (len(shares) - rounds // 2), len(objective.support)))
    while sum(shares[name] for name in plan) < saving:
        options = [name for name in shares if name not in plan]
        tries = torch.cat([objective.encoder.keep_mask([*plan, *more], 1) for more in ([], *zip(options))])
        torch.manual_seed(0)
        before, *after = objective.rewards(rows, tries.expand(len(rows), -1, -1)).mean(0).tolist()
        plan |= {min(zip(options, after, strict=True), key=lambda o: (before - o[1]) / shares[o[0]])[0]}
    return plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--speedup", type=float, default=1.3)
    parser.add_argument("--plans", nargs="+", default=["policy", "random", "last", "greedy"])
    options = parser.parse_args()
    keep_freed_memory()
    source = load_checkpoint(options.checkpoint)
    model, saving = source.model.to(torch_device(0)), 1 - 1 / options.speedup
    encoder, shares = GatedEncoder(model), block_shares(model)
    policy = Policy(len(shares))
    policy.load_state_dict(source.policy or {})
    samples = load_samples(read_classes(options.data, options.split), model.settings.media, most=10**6)
    labels = np.unique([group[0].answers[0] for group in samples.groups], return_inverse=True)[1]
    episodes = list(Episodes(options.episodes).draw(labels))
    cached: dict[tuple[Dropped, int], np.ndarray] = {}

    def features(plan: Dropped, rows: np.ndarray) -> np.ndarray:
        if new := [row for row in rows.tolist() if (plan, row) not in cached]:
            found = encoder(samples.pixels[new], encoder.keep_mask(list(plan), len(new))).cpu().numpy()
            cached.update(zip([(plan, row) for row in new], found, strict=True))
        return np.stack([cached[plan, row] for row in rows.tolist()])

    def first_of(order: Iterable[str]) -> Dropped:
        """Like the policy's, it has no more blocks than it needs."""
        ranks = {name: 0.5 + place / 1000 for place, name in enumerate(order)}
        return Dropped(choose_blocks(ranks, shares, saving))

    def by_policy(support: np.ndarray) -> Dropped:
        keep = dict(zip(shares, policy.consensus(samples.pixels[support]).tolist(), strict=True))
        return Dropped(choose_blocks(keep, shares, saving))

    draws = random.Random(0)
    planners: dict[str, Callable[[np.ndarray], Dropped]] = {
        "unpruned": lambda _: Dropped(),
        "policy": by_policy,
        "random": lambda _: first_of(draws.sample(list(shares), len(shares))),
        "last": lambda _: first_of(reversed(shares)),
    }
    if "greedy" in options.plans:
        found = greedy_search(ClassObjective(model, read_classes(options.data, "train")), shares, saving)
        planners["greedy"] = lambda _: found
    print("| Plan | Accuracy | Less the policy's | Times as fast | Commonest plan |\n|---|---|---|---|---|")
    scores = {}
    for name in ("policy", "unpruned", *(name for name in options.plans if name != "policy")):
        plans = [planners[name](support) for support, _ in episodes]
        scores[name] = np.array(
            [
                episode_accuracy(features(plan, s), labels[s], features(plan, q), labels[q])
                for plan, (s, q) in zip(plans, episodes, strict=True)
            ]
        )
        figures = [
            "{:.2f} ± {:.2f}".format(*with_interval(list(v)))
            for v in (scores[name], scores[name] - scores["policy"])
        ]
        speed = np.mean([speedup_of(sum(shares[block] for block in plan)) for plan in plans])
        ((usual, count),) = Counter(plans).most_common(1)
        print(
            "|",
            " | ".join([name, *figures, f"{speed:.2f}", f"{' '.join(sorted(usual))} ({count})"]),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
