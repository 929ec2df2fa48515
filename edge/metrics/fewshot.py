"""A linear head fitted to features in closed form, and the episodes that score it. It needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from edge.runtime.errors import EdgeError

_RIDGE = 0.3
"""The penalty, in units of a centred feature vector's mean squared length."""
_SHARPNESS = 10.0
"""Ridge outputs lie near 0 to 1. This turns them into logits."""


def fit_head(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights `(classes, width)` and biases. Each class counts alike, however many photos it has."""
    _, mean, x, targets, penalty = _problem(features, labels)
    if len(x) < x.shape[1]:
        solution = x.T @ np.linalg.solve(x @ x.T + penalty * np.eye(len(x)), targets)
    else:
        solution = np.linalg.solve(x.T @ x + penalty * np.eye(x.shape[1]), x.T @ targets)
    return (_SHARPNESS * solution.T).astype(np.float32), (-_SHARPNESS * mean @ solution).astype(np.float32)


def leave_one_out(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's class according to the head of all the others. It takes memory for `rows x rows`."""
    weights, _, x, targets, penalty = _problem(features, labels)
    gram = x @ x.T
    intercept = np.outer(weights, weights) / (weights @ weights)
    hat = np.linalg.solve(gram + penalty * np.eye(len(x)), gram) + intercept
    own = hat.diagonal()[:, None]
    return (hat @ targets - own * targets).argmax(1)


def _problem(
    features: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float]:
    """Each row's weight, the weighted mean, the weighted rows and targets, and the penalty."""
    counts = np.bincount(labels)
    squares = len(labels) / np.count_nonzero(counts) / counts[labels]
    weights = np.sqrt(squares)
    mean = np.average(features, 0, squares)
    x = (features - mean) * weights[:, None]
    targets = np.zeros((len(labels), len(counts)))
    targets[np.arange(len(labels)), labels] = weights
    return weights, mean, x, targets, _RIDGE * float(np.square(x).sum()) / len(x) + 1e-12


@dataclass(frozen=True)
class Episodes:
    count: int
    ways: int = 5
    shots: int = 5
    queries: int = 15
    """For each class, if it has so many to spare."""

    def __post_init__(self) -> None:
        if self.count < 2 or self.ways < 2 or self.shots < 1:
            raise EdgeError("episodes need --episodes and --ways of 2 or more, and --shots of 1 or more")

    def draw(self, labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows of each episode's support and of its queries. The same labels give the same episodes."""
        members = np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])
        members = [rows for rows in members if len(rows) > self.shots]
        if len(members) < self.ways:
            raise EdgeError(
                f"{self.ways}-way {self.shots}-shot episodes need {self.ways} classes with "
                f"{self.shots + 1} or more images, and there are {len(members)}"
            )
        random = np.random.default_rng(0)
        for _ in range(self.count):
            chosen = [random.permutation(members[c]) for c in random.choice(len(members), self.ways, False)]
            support, rest = [rows[: self.shots] for rows in chosen], [rows[self.shots :] for rows in chosen]
            yield np.concatenate(support), np.concatenate([rows[: self.queries] for rows in rest])


def episode_accuracy(
    support: np.ndarray, support_labels: np.ndarray, queries: np.ndarray, query_labels: np.ndarray
) -> float:
    """In percent."""
    classes, labels = np.unique(support_labels, return_inverse=True)
    weight, bias = fit_head(support, labels)
    return 100 * float(np.mean(classes[(queries @ weight.T + bias).argmax(1)] == query_labels))


def with_interval(values: list[float]) -> tuple[float, float]:
    """The mean, and half the width of its 95% interval."""
    return float(np.mean(values)), 1.96 * float(np.std(values, ddof=1)) / len(values) ** 0.5
