"""How a reply's tokens are chosen, when that is not simply the likeliest."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from edge.runtime.errors import InputError
from edge.runtime.text import require_text

MAX_TOP_LOGPROBS, MAX_STOPS = 20, 16
_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 10),
}
_WHOLE_RANGES = {
    "max_tokens": (1, math.inf),
    "top_k": (0, math.inf),
    "seed": (-math.inf, math.inf),
    "logprobs": (0, MAX_TOP_LOGPROBS),
}


@dataclass(frozen=True)
class SamplingParams:
    """The names and meanings are OpenAI's and vLLM's. By default, the model gives its likeliest reply."""

    max_tokens: int | None = None
    stop: Sequence[str] = ()
    """The reply ends before the first of these that it would hold."""
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    """All three penalties count the reply's own tokens, and not the prompt's."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    """If given, each token comes with its log probability, and this many of the likeliest in its place."""
    json_schema: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in (_RANGES | _WHOLE_RANGES).items():
            value, kind = getattr(self, name), int if name in _WHOLE_RANGES else (int, float)
            if value is not None and not (isinstance(value, kind) and least <= value <= most):
                noun = "a whole number" if name in _WHOLE_RANGES else "a number"
                raise InputError(f"{name} must be {noun} from {least} to {most}, not {value!r}")
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        if len(self.stop) > MAX_STOPS or "" in self.stop:
            raise InputError(f"stop takes up to {MAX_STOPS} texts, none of them empty")
        for text in self.stop:
            require_text(text, "stop sequence")
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise InputError("each logit_bias must be from -100 to 100")

    @property
    def needs_logprobs(self) -> list[str]:
        """The options in use that a search within the `step` graph cannot honour."""
        searchable = {"max_tokens", "stop", "seed", "top_p", "top_k", "min_p"}  # At a temperature of 0.
        changed = [f.name for f in fields(self) if getattr(self, f.name) != getattr(GREEDY, f.name)]
        return [name for name in changed if name not in searchable]


GREEDY = SamplingParams()


class Sampler:
    def __init__(self, params: SamplingParams) -> None:
        self._params = params
        self._random = np.random.default_rng(None if params.seed is None else params.seed % 2**64)

    def pick(self, logprobs: np.ndarray, earlier: Sequence[int], allowed: np.ndarray | None = None) -> int:
        """The next token, after the `earlier` ones, among those that a boolean mask allows."""
        scores = self._adjusted(logprobs, earlier)
        if allowed is not None:
            scores[~allowed] = -np.inf
        if not self._params.temperature:
            return int(scores.argmax())
        with np.errstate(over="ignore"):
            weights = np.exp((scores - scores.max()) / self._params.temperature)
        candidates = self._candidates(weights)
        return int(self._random.choice(candidates, p=weights[candidates] / weights[candidates].sum()))

    def _adjusted(self, logprobs: np.ndarray, earlier: Sequence[int]) -> np.ndarray:
        params, scores = self._params, logprobs.astype(np.float64)
        tokens, counts = np.unique(np.array(earlier, int), return_counts=True)
        scores[tokens] *= params.repetition_penalty
        scores[tokens] -= params.presence_penalty + params.frequency_penalty * counts
        scores[list(params.logit_bias)] += list(params.logit_bias.values())
        return scores

    def _candidates(self, weights: np.ndarray) -> np.ndarray:
        """The tokens that `min_p`, `top_k` and `top_p` leave. The likeliest has a weight of 1."""
        params = self._params
        candidates = np.flatnonzero(weights >= params.min_p)
        if params.top_k or params.top_p < 1:
            candidates = candidates[np.argsort(-weights[candidates])][: params.top_k or None]
            cumulative = weights[candidates].cumsum()
            candidates = candidates[: np.searchsorted(cumulative, params.top_p * cumulative[-1]) + 1]
        return candidates
