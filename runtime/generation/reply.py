"""Builds a reply from its tokens: its text, where it stops, and the pieces that are streamed."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from edge.runtime.errors import NOT_FINITE, InputError
from edge.runtime.generation.generator import Hypothesis, Steering
from edge.runtime.generation.sampling import Sampler, SamplingParams

if TYPE_CHECKING:
    from edge.runtime.generation.grammar import Grammar

_UNFINISHED_CHARACTER = "\ufffd"
_CLOSING_SHARE = 0.75
"""After this share of its tokens, a reply under a schema closes its open values, so that it still parses."""


class TokenLogprob(NamedTuple):
    token: str
    logprob: float
    top: tuple[tuple[str, float], ...] = ()
    """The likeliest tokens in its place, with theirs. All are the model's own, before any sampling option."""


class Delta(NamedTuple):
    """The next piece of a reply."""

    text: str
    logprobs: tuple[TokenLogprob, ...] = ()


OnDelta = Callable[[Delta], None]


class Reply(NamedTuple):
    text: str
    score: float
    """The geometric mean of its tokens' probabilities."""
    tokens: int
    truncated: bool
    logprobs: tuple[TokenLogprob, ...] = ()


def token_logprob(logprobs: np.ndarray, token: int, top: int, name: Callable[[int], str]) -> TokenLogprob:
    count = min(top, len(logprobs))
    likeliest = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
    ranked = sorted(likeliest, key=lambda other: -logprobs[other])
    return TokenLogprob(
        name(token), float(logprobs[token]), tuple((name(t), float(logprobs[t])) for t in ranked)
    )


def cut_at_stop(text: str, stops: Sequence[str]) -> tuple[str, bool]:
    """The text before the first stop sequence, and whether it held one."""
    starts = [text.index(stop) for stop in stops if stop in text]
    return (text[: min(starts)], True) if starts else (text, False)


class ReplyWriter:
    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self._anchor = tokenizer.encode("a").ids[:1]

    def token_texts(self, tokens: Sequence[int]) -> list[str]:
        """What each token adds to a text that is under way, with any space before it."""
        start = len(self._tokenizer.decode(self._anchor))
        return [text[start:] for text in self._tokenizer.decode_batch([[*self._anchor, t] for t in tokens])]

    def read(self, best: Hypothesis, stops: Sequence[str] = ()) -> Reply:
        """Of a search within the graph."""
        if not math.isfinite(best.logprob):
            raise InputError(NOT_FINITE)
        ends = [index for index, token in enumerate(best.tokens) if token in self._end_tokens]
        length = ends[0] if ends else len(best.tokens)
        text, stopped = cut_at_stop(self._tokenizer.decode(best.tokens[:length]).lstrip(), stops)
        count = length + bool(ends)
        return Reply(text.rstrip(), math.exp(best.logprob / count), count, not (ends or stopped))

    def write(
        self, params: SamplingParams, max_tokens: int, grammar: "Grammar | None", on_delta: OnDelta | None
    ) -> Steering[Reply]:
        """Chooses each token on the host. The deltas' texts add up to the reply's."""
        sampler, tokens, total = Sampler(params), list[int](), 0.0
        records, sent_text, sent_records = list[TokenLogprob](), 0, 0
        while True:
            logprobs = yield tokens
            if not np.isfinite(logprobs.max()):
                raise InputError(NOT_FINITE)
            allowed = grammar.allowed(len(tokens) >= _CLOSING_SHARE * max_tokens) if grammar else None
            token = sampler.pick(logprobs, tokens, allowed)
            total, ended = total + float(logprobs[token]), token in self._end_tokens
            count = len(tokens) + 1
            if not ended:
                tokens.append(token)
                ended = grammar.accept(token) if grammar else False
                if params.logprobs is not None:
                    records.append(token_logprob(logprobs, token, params.logprobs, self._token_text))
            text, stopped = cut_at_stop(self._tokenizer.decode(tokens).lstrip(), params.stop)
            last = ended or stopped or count == max_tokens
            text = text.rstrip() if last else _certain(text, params.stop)
            if on_delta and (len(text) > sent_text or (last and len(records) > sent_records)):
                on_delta(Delta(text[sent_text:], tuple(records[sent_records:])))
                sent_text, sent_records = len(text), len(records)
            if last:
                return Reply(text, math.exp(total / count), count, not (ended or stopped), tuple(records))

    def _token_text(self, token: int) -> str:
        return self.token_texts([token])[0] or self._tokenizer.id_to_token(token) or ""


def _certain(text: str, stops: Sequence[str]) -> str:
    """Without an end that may yet prove to be part of a character, of a stop sequence, or trailing space."""
    text = text.rstrip(_UNFINISHED_CHARACTER)
    earliest = max(len(text) - max(map(len, stops), default=0), 0)
    starts = (i for i in range(earliest, len(text)) if any(stop.startswith(text[i:]) for stop in stops))
    return text[: next(starts, len(text))].rstrip()
