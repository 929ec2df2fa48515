"""Holds a reply to a JSON schema, with llguidance."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from edge.runtime.errors import InputError

_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""Left free, a small model may write spaces until it runs out of tokens."""
_CLOSERS = ('"', "]", "}", ",")
"""Taking the first of these that is allowed soon ends any value."""


class GrammarCompiler:
    """It takes a moment to index the vocabulary, so a pipeline keeps one."""

    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int, end_token: int) -> None:
        try:
            self._tokenizer = LLTokenizer(tokenizer.to_str(), vocabulary_size, end_token)
        except ValueError as error:
            raise InputError("this model's tokenizer cannot spell JSON, so it takes no schema") from error
        self._closers = [end_token, *(self._tokenizer.tokenize_str(text)[0] for text in _CLOSERS)]

    def json(self, schema: Mapping[str, Any]) -> "Grammar":
        try:
            grammar = LLMatcher.grammar_from_json_schema(dict(schema), overrides=_LAYOUT)
        except (TypeError, ValueError) as error:
            raise InputError(f"the JSON schema cannot be used: {error}") from error
        return Grammar(LLMatcher(self._tokenizer, grammar, log_level=0), self._closers)


class Grammar:
    """Follows one reply."""

    def __init__(self, matcher: LLMatcher, closers: Sequence[int]) -> None:
        self._matcher, self._closers = matcher, closers
        self._require_sound()

    def allowed(self, closing: bool) -> np.ndarray:
        """A mask of the tokens that may come next. While `closing`, it leads to the end by a short way."""
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        self._require_sound()
        closer = next((token for token in self._closers if mask[token]), None) if closing else None
        return mask if closer is None else np.arange(len(mask)) == closer

    def accept(self, token: int) -> bool:
        """Returns whether the value is whole, so that nothing but the end may follow."""
        self._matcher.consume_token(token)
        self._require_sound()
        return self._matcher.is_stopped()

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"the JSON schema cannot be used: {self._matcher.get_error().splitlines()[0]}")
