"""What pruning is asked for, and what it may do to get there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from edge.runtime.errors import EdgeError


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
class PruningPlan:
    dropped: tuple[str, ...]
    """The residual blocks that go, worst first."""
    speedup: float
    """How many times as fast the backbone is without them."""


def speedup_of(saving: float) -> float:
    return 1 / (1 - saving)


def nested_plans(order: Sequence[str], shares: Mapping[str, float]) -> list[PruningPlan]:
    """The plan that drops nothing, and then each that drops one more block of `order`."""
    starts = (tuple(order[:count]) for count in range(len(order) + 1))
    return [PruningPlan(names, speedup_of(sum(shares[name] for name in names))) for names in starts]
