"""Starts the generator on a question, in the way that its options need."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from tokenizers import Tokenizer

from edge.runtime.errors import InputError
from edge.runtime.generation.choices import score_choices, tokenized_choices
from edge.runtime.generation.generator import Hypothesis, Search, Steering, TokenGenerator
from edge.runtime.generation.kv_cache import Context
from edge.runtime.generation.reply import ReplyWriter
from edge.runtime.processors.base import Prompt
from edge.runtime.tasks.question import Question
from edge.runtime.tasks.results import Focus, Kind

if TYPE_CHECKING:
    from edge.runtime.generation.grammar import GrammarCompiler

Outcome = TypeVar("Outcome")


class TextWriter:
    def __init__(
        self, generator: TokenGenerator, tokenizer: Tokenizer, end_tokens: Sequence[int], max_tokens: int
    ) -> None:
        """`max_tokens` is for a question that sets none."""
        self._generator, self._tokenizer, self._end_tokens = generator, tokenizer, end_tokens
        self._replies, self._max_tokens = ReplyWriter(tokenizer, end_tokens), max_tokens

    def require_supported(self, question: Question) -> None:
        params = question.sampling
        needed = ["choices"] if question.choices else params.needs_logprobs
        if needed and not self._generator.can_steer:
            raise InputError(f"this bundle is from an earlier release; export it again to use {needed[0]}")
        if question.choices:
            self._choice_tokens(question.choices)
        elif params.json_schema is not None:
            self._grammars.json(params.json_schema)
        if unknown := [
            token for token in params.logit_bias if not 0 <= token < self._generator.vocabulary_size
        ]:
            raise InputError(f"logit_bias names the token {unknown[0]}, which this model lacks")

    def start(
        self, source: Prompt | Context, question: Question, kind: type[Kind], finish: Callable[[Kind], Kind]
    ) -> Future[Kind]:
        """For a question that is supported. `finish` adds what the task knows to its result."""
        generator, params = self._generator, question.sampling
        if question.choices:
            choices = self._choice_tokens(question.choices)
            steps = 1 + max(len(tokens) for ways in choices.values() for tokens in ways)
            scoring = score_choices(choices, self._word_ends)
            return generator.submit(source, _as_result(scoring, kind, kind.chosen, finish), steps)
        max_tokens = min(params.max_tokens or self._max_tokens, generator.max_steps)
        # The graph knows of one end token. A wider search may change its first word at its last step.
        watched = question.on_delta or params.stop or len(self._end_tokens) > 1
        if params.needs_logprobs or (watched and generator.beams == 1 and generator.can_steer):
            grammar = None if params.json_schema is None else self._grammars.json(params.json_schema)
            writing = self._replies.write(params, max_tokens, grammar, question.on_delta)
            return generator.submit(source, _as_result(writing, kind, kind.written, finish), max_tokens)

        def read(best: Hypothesis) -> Kind:
            try:
                result = kind.written(self._replies.read(best, params.stop))
            except InputError as error:
                return kind.failed(str(error))
            if best.attention is not None:
                result = replace(result, focus=Focus(best.attention / best.attention.sum()))
            return finish(result)

        return generator.submit(source, Search(read), max_tokens)

    def _choice_tokens(self, choices: Sequence[str]) -> dict[str, list[tuple[int, ...]]]:
        return tokenized_choices(self._tokenizer, choices, self._generator.max_steps - 1)

    @cached_property
    def _word_ends(self) -> np.ndarray:
        texts = self._replies.token_texts(range(self._generator.vocabulary_size))
        return np.array([not text[:1].isalnum() for text in texts])

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        from edge.runtime.generation.grammar import GrammarCompiler

        return GrammarCompiler(self._tokenizer, self._generator.vocabulary_size, self._end_tokens[0])


def _as_result(
    steering: Steering[Outcome],
    kind: type[Kind],
    convert: Callable[[Outcome], Kind],
    finish: Callable[[Kind], Any],
) -> Steering[Kind]:
    try:
        return finish(convert((yield from steering)))
    except InputError as error:
        return kind.failed(str(error))
