"""`edge prune`: rank the blocks, measure the plans that the ranking gives, and retune the one that fits."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from edge.calibration.accuracy_check import AccuracyCheck
from edge.datasets.examples import Example
from edge.models.base import Model
from edge.models.checkpoint import Checkpoint
from edge.pruning.blocks import GatedEncoder
from edge.pruning.costs import block_shares
from edge.pruning.objectives import OBJECTIVES, Objective
from edge.pruning.plan import Goal, PruningPlan, nested_plans, speedup_of
from edge.pruning.policy import Policy, choose_blocks, learn_policy
from edge.pruning.repair import Repair
from edge.runtime.errors import EdgeError

log = logging.getLogger(__name__)

POLICY_IMAGES = 3200
"""How many pictures go through the backbone to learn a policy, if the checkpoint has none."""
_POINTS_BEYOND = 2
_SEARCH_SAVING = 0.25


@dataclass(frozen=True)
class Point:
    """A plan on held-out data. Both figures are None if none of that data can be judged."""

    dropped: int
    speedup: float
    score: float | None
    agreement: float | None


def prune(
    source: Checkpoint,
    training: Sequence[Example],
    held_out: Sequence[Example],
    goal: Goal,
    retune: Callable[[Model], object],
    seed: int,
) -> tuple[Model, dict[str, Any]]:
    """A pruned copy of the model, and a record for the report. `retune` fits a model's head in place."""
    model = source.model
    shares = block_shares(model)
    most = speedup_of(sum(shares.values()))
    if not shares or (goal.speedup or 1) > most:
        raise EdgeError(
            f"the budget cannot be met: this backbone has {len(shares)} blocks that can be dropped, and "
            f"without them all it is {most:.2f} times as fast"
        )
    torch.manual_seed(seed)
    objective = OBJECTIVES[model.task](model, training, held_out)
    keep = _consensus(source, objective, shares, goal)
    first = choose_blocks(keep, shares, goal.saving or 0)
    rest = sorted(shares.keys() - first, key=lambda name: (keep[name], name))
    plans = nested_plans(first + rest, shares)

    scorer = _HeldOutScorer(objective)
    repair = Repair(model, objective.support.pixels)
    curve, chosen = _explore(lambda plan: scorer.measure(repair.without(plan.dropped), plan), plans, goal)
    plan = plans[chosen.dropped]
    log.info("dropping %s", ", ".join(plan.dropped) or "nothing")

    pruned = repair.without(plan.dropped)
    retuned = copy.deepcopy(pruned)
    retune(retuned)
    result = scorer.measure(retuned, plan) if model.readout else chosen
    if (result.score or 0) < (chosen.score or 0):
        log.info("retuning did not help on the held-out data, so the head is kept as it was")
        retuned, result = pruned, chosen
    return retuned, {
        "goal": asdict(goal),
        "blocks": {
            name: {"share": shares.get(name), "keep": keep.get(name)} for name in model.backbone.blocks()
        },
        "curve": [asdict(point) for point in curve],
        "result": asdict(result),
        "examples": scorer.examples,
    }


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


class _HeldOutScorer:
    """Scores models on the objective's held-out data. The rest are compared with the first."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._check: AccuracyCheck | None = None

    @property
    def examples(self) -> int:
        return len(self._check.examples) if self._check else 0

    def measure(self, model: Model, plan: PruningPlan) -> Point:
        task, dropped = model.task_spec, len(plan.dropped)
        encoded = GatedEncoder(model)(self._objective.held_out.pixels)
        outcomes = self._objective.outcomes(model, encoded)
        if not outcomes:
            return Point(dropped, plan.speedup, None, None)
        texts, examples = zip(*outcomes, strict=True)
        self._check = self._check or AccuracyCheck(task, examples, texts)
        check = self._check.compare(texts)
        line = "%d blocks dropped: %.2f times as fast, %s %.1f, %.1f%% of %s unchanged"
        log.info(line, dropped, plan.speedup, task.metric, check.accuracy, check.agreement, task.outputs)
        return Point(dropped, plan.speedup, check.accuracy, check.agreement)


def _explore(
    measure: Callable[[PruningPlan], Point], plans: Sequence[PruningPlan], goal: Goal
) -> tuple[list[Point], Point]:
    """Measures nested plans in turn, until a little past the goal. Returns the points, and the goal's."""
    curve: list[Point] = []
    chosen = None
    for plan in plans:
        if chosen and len(plan.dropped) > chosen.dropped + _POINTS_BEYOND:
            break
        point = measure(plan)
        curve.append(point)
        if goal.max_loss is None:
            if not chosen and plan.speedup >= (goal.speedup or 1) - 1e-9:
                chosen = point
            continue
        if point.score is None or curve[0].score is None:
            raise EdgeError("--max-loss needs data to measure the loss on, such as two images of a class")
        loss = curve[0].score - point.score
        if loss > goal.max_loss + 1e-9:
            if len(plan.dropped) == 1:
                raise EdgeError(
                    f"the budget cannot be met: dropping even {plan.dropped[0]} loses {loss:.1f} points; "
                    "raise --max-loss"
                )
            chosen = chosen or curve[-2]
    return curve, chosen or curve[-1]
