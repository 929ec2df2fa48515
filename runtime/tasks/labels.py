"""Picks among a fixed list of answers or classes, when a question asks for more than the likeliest."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from edge.runtime.errors import InputError
from edge.runtime.generation.choices import forms_of, normalized
from edge.runtime.generation.reply import cut_at_stop, token_logprob
from edge.runtime.generation.sampling import GREEDY, Sampler
from edge.runtime.tasks.question import Question
from edge.runtime.tasks.results import Kind


def is_plain(question: Question) -> bool:
    """Whether the likeliest label answers it, so that the logits can stay on the device."""
    return not question.choices and question.sampling == GREEDY


class LabelPicker:
    """A label counts as a reply of one token."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels

    def require_supported(self, question: Question) -> None:
        for name in question.sampling.needs_logprobs:
            if name in ("json_schema", "logit_bias"):
                raise InputError(f"this model picks from a fixed list of answers, so it takes no {name}")
        if question.choices:
            self._indices(question.choices)

    def pick(self, kind: type[Kind], logits: np.ndarray, question: Question) -> tuple[Kind, int]:
        """The result, and its place among the labels."""
        logprobs = logits.astype(np.float64) - np.logaddexp.reduce(logits, dtype=np.float64)
        if question.choices:
            indices = self._indices(question.choices)
            totals = {choice: np.logaddexp.reduce(logprobs[own]) for choice, own in indices.items()}
            result = kind.chosen(normalized(totals))
            return result, max(indices[result.text], key=logprobs.__getitem__)
        params = question.sampling
        index = Sampler(params).pick(logprobs, [])
        result = kind(
            cut_at_stop(self._labels[index], params.stop)[0].rstrip(), float(np.exp(logprobs[index]))
        )
        if params.logprobs is not None:
            record = token_logprob(logprobs, index, params.logprobs, self._labels.__getitem__)
            result = replace(result, logprobs=(record,))
        return result, index

    def _indices(self, choices: Sequence[str]) -> dict[str, list[int]]:
        return forms_of(choices, lambda spelling: self._indices_by_text.get(spelling.casefold(), []))

    @cached_property
    def _indices_by_text(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for index, label in enumerate(self._labels):
            found[" ".join(label.casefold().split())].append(index)
        return found
