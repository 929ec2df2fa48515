"""`edge prune`: rank the blocks, measure the plans that the ranking gives, and retune the one that fits."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pkgutil import resolve_name
from statistics import fmean

import torch

from edge.models.base import Model
from edge.models.checkpoint import Checkpoint
from edge.pruning.blocks import GatedEncoder
from edge.pruning.costs import block_shares
from edge.pruning.objectives import Objective
from edge.pruning.policy import Policy, choose_blocks, learn_policy
from edge.pruning.repair import Repair
from edge.quantize import Budget
from edge.runtime.errors import EdgeError
from edge.tasks import task_named
from edge.training.trainer import Trainer

log = logging.getLogger(__name__)

POLICY_IMAGES = 3200
"""How many pictures go through the backbone to learn a policy, if the checkpoint has none."""
_POINTS_BEYOND = 2
_SEARCH_SAVING = 0.25


@dataclass(frozen=True)
class Goal:
    """One of the two."""

    speedup: float | None = None
    max_loss: float | None = None

    def __post_init__(self) -> None:
        if (self.speedup is None) == (self.max_loss is None):
            raise EdgeError("give either --speedup or --max-loss")
        if self.speedup is not None and not self.speedup >= 1:
            raise EdgeError(f"--speedup must be 1 or more, not {self.speedup}")
        if self.max_loss is not None and not self.max_loss >= 0:
            raise EdgeError(f"--max-loss must be 0 or more, not {self.max_loss}")

    @property
    def saving(self) -> float | None:
        """The share of the time that must go."""
        return self.speedup and 1 - 1 / self.speedup


@dataclass(frozen=True)
class Point:
    """A plan on held-out data. Both figures are None if none of that data can be judged."""

    dropped: int
    speedup: float
    score: float | None
    agreement: float | None


def prune(source: Checkpoint, trainer: Trainer, goal: Goal, budget: Budget, seed: int) -> None:
    model, task = source.model, task_named(source.model.task)
    shares = block_shares(model)
    most = speedup_of(sum(shares.values()))
    if not shares or (goal.speedup or 1) > most:
        raise EdgeError(
            f"the budget cannot be met: this backbone has {len(shares)} blocks that can be dropped, and "
            f"without them all it is {most:.2f} times as fast"
        )
    torch.manual_seed(seed)
    objective = resolve_name(task.objective)(model, trainer.training, trainer.held_out)
    keep = _consensus(source, objective, shares, goal)
    first = choose_blocks(keep, shares, goal.saving or 0)
    order = first + sorted(shares.keys() - first, key=lambda name: (keep[name], name))
    speedups = [speedup_of(saved) for saved in accumulate((shares[name] for name in order), initial=0.0)]

    judge, repair = _Judge(objective), Repair(model, objective.support.pixels)
    curve, chosen = _explore(judge, repair, order, speedups, goal)
    log.info("dropping %s", ", ".join(order[: chosen.dropped]) or "nothing")
    pruned = repair.without(order[: chosen.dropped])
    retuned = copy.deepcopy(pruned)
    trainer.fit(retuned, trainer.schedule().gentler(seed), fresh=False)
    result = judge(retuned, chosen.dropped, chosen.speedup) if model.readout else chosen
    if (result.score or 0) < (chosen.score or 0):
        log.info("retuning did not help on the held-out data, so the head is kept as it was")
        retuned, result = pruned, chosen
    record = {
        "goal": asdict(goal),
        "blocks": {
            name: {"share": shares.get(name), "keep": keep.get(name)} for name in model.backbone.blocks()
        },
        "curve": [asdict(point) for point in curve],
        "result": asdict(result),
        "examples": judge.examples,
    }
    trainer.finish(retuned, source.training | {"pruning": record}, budget)


def speedup_of(saving: float) -> float:
    return 1 / (1 - saving)


def _consensus(
    source: Checkpoint, objective: Objective, shares: dict[str, float], goal: Goal
) -> dict[str, float]:
    if source.policy:
        policy = Policy(len(shares))
        policy.load_state_dict(source.policy)
    else:
        costs = torch.tensor(list(shares.values()))
        # At either extreme every block would be treated alike, and so none be ranked.
        saving = min(max(goal.saving or _SEARCH_SAVING, 0.2 * float(costs.sum())), 0.8 * float(costs.sum()))
        log.info("the checkpoint has no policy, so one is learnt on this data")
        plans = POLICY_IMAGES // min(source.model.settings.preprocessing.images, 4)
        policy = learn_policy(objective, costs, saving, plans)
    return dict(zip(shares, policy.consensus(objective.support.pixels).tolist(), strict=True))


class _Judge:
    """Scores models on the objective's held-out data. The rest are compared with the first."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._task = objective, task_named(objective.model.task)
        self._expected: list[str | None] = []
        self.examples = 0

    def __call__(self, model: Model, dropped: int, speedup: float) -> Point:
        outcomes = self._objective.outcomes(model, GatedEncoder(model)(self._objective.held_out.pixels))
        if not outcomes:
            return Point(dropped, speedup, None, None)
        texts = [text for text, _ in outcomes]
        self._expected, self.examples = self._expected or texts, len(texts)
        pairs = zip(texts, self._expected, strict=True)
        agreement = 100 * fmean(same for a, b in pairs for same in self._task.unchanged(a, b or ""))
        score = fmean(self._task.points(texts, [example for _, example in outcomes]))
        line = "%d blocks dropped: %.2f times as fast, %s %.1f, %.1f%% of %s unchanged"
        log.info(line, dropped, speedup, self._task.metric, score, agreement, self._task.outputs)
        return Point(dropped, speedup, score, agreement)


def _explore(
    judge: _Judge, repair: Repair, order: Sequence[str], speedups: Sequence[float], goal: Goal
) -> tuple[list[Point], Point]:
    """Drops one block more each time, until a little past the goal. Returns the points, and the goal's."""
    curve: list[Point] = []
    chosen = None
    for count, speedup in enumerate(speedups):
        if chosen and count > chosen.dropped + _POINTS_BEYOND:
            break
        curve.append(point := judge(repair.without(order[:count]), count, speedup))
        if goal.max_loss is None:
            chosen = chosen or (point if speedup >= (goal.speedup or 1) - 1e-9 else None)
        elif point.score is None or curve[0].score is None:
            raise EdgeError("--max-loss needs data to measure the loss on, such as two images of a class")
        elif curve[0].score - point.score > goal.max_loss + 1e-9:
            if count == 1:
                raise EdgeError(
                    f"the budget cannot be met: dropping even {order[0]} loses "
                    f"{curve[0].score - point.score:.1f} points; raise --max-loss"
                )
            chosen = chosen or curve[-2]
    return curve, chosen or curve[-1]
