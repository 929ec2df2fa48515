"""Chooses the sentences that sum up one topic: rank them, group the alike, and take a share of each group."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from edge.summaries.topics import phrase_table, text_vectors

_DAMPING, _ITERATIONS, _WORTH_AGAIN = 0.85, 30, 0.3
_ALIKE, _MAX_LEADERS = 0.3, 2000
"""The cosine from which sentences are grouped. The limit keeps the time in step with their number."""


def extract(texts: Sequence[str], counts: Sequence[int], ratio: float) -> list[int]:
    """The indices of `ratio` of these different texts, in reading order. `counts` are their repeats."""
    vectors, _ = text_vectors(texts)
    ranks = text_rank(vectors, np.array(counts, float))
    groups = _grouped(vectors, ranks)
    places = shared_out([len(group) for group in groups], max(round(ratio * len(texts)), 1))
    phrases, chosen = phrase_table(texts), list[int]()
    worth, merits = counts @ phrases.astype(float), np.sqrt(ranks / phrases.getnnz(1))
    for group, count in zip(groups, places, strict=True):
        chosen += group[_taken(phrases[group], merits[group], count, worth)].tolist()
    return chosen


def text_rank(vectors: Any, counts: np.ndarray) -> np.ndarray:
    """PageRank over the graph of cosines. That graph is `V Vᵀ - I`, so it need not be stored."""

    def spread(values: np.ndarray) -> np.ndarray:
        return vectors @ (vectors.T @ values) - values

    degrees = spread(np.ones(len(counts)))
    ranks = start = counts / counts.sum()
    for _ in range(_ITERATIONS):
        ranks = (1 - _DAMPING) * start + _DAMPING * spread(ranks / np.where(degrees > 1e-9, degrees, np.inf))
    return ranks


def shared_out(sizes: Sequence[int], total: int) -> list[int]:
    """In proportion, by largest remainder. Earlier groups win ties."""
    places, remainders = np.divmod(np.array(sizes) * total, sum(sizes))
    places[np.argsort(-remainders, kind="stable")[: total - places.sum()]] += 1
    return places.tolist()


def _grouped(vectors: Any, ranks: np.ndarray) -> list[np.ndarray]:
    """The best sentence that has no group yet takes all such that are like it. Loners are the last group."""
    free, groups, by_word = np.ones(len(ranks), bool), list[np.ndarray](), vectors.T.tocsr()
    for leader in islice(filter(free.__getitem__, np.argsort(-ranks, kind="stable")), _MAX_LEADERS):
        likeness = vectors[leader] @ by_word
        if len(members := likeness.indices[(likeness.data >= _ALIKE) & free[likeness.indices]]) > 1:
            free[members] = False
            groups.append(members)
    return [*groups, np.flatnonzero(free)]


def _taken(phrases: Any, merits: np.ndarray, count: int, worth: np.ndarray) -> list[int]:
    """Each time the row whose phrases are worth most. One that is used loses most of its `worth`."""
    taken, at_once = list[int](), -(-count // 100)
    while len(taken) < count:
        gains = merits * (phrases @ worth)
        gains[taken] = -1
        for best in np.argsort(-gains, kind="stable")[: min(at_once, count - len(taken))]:
            worth[phrases.indices[phrases.indptr[best] : phrases.indptr[best + 1]]] *= _WORTH_AGAIN
            taken.append(int(best))
    return taken
