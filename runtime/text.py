"""Turns questions into token ids, where 0 is padding, and times into text."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from edge.runtime.errors import InputError

MAX_CHARACTERS = 4000
BLANK = "_"
"""The token that a run of underscores becomes."""
WORD = r"[\u4e00-\u9fff]|[^\W_\u4e00-\u9fff]+(?:['\u2019-][^\W_\u4e00-\u9fff]+)*"


def token_ids(tokenizer: Tokenizer, question: str) -> list[int]:
    if not isinstance(question, str):
        raise InputError(f"a question must be text, not {type(question).__name__}")
    if len(question) > MAX_CHARACTERS:
        raise InputError(
            f"the question has {len(question):,} characters, over the limit of {MAX_CHARACTERS:,}"
        )
    try:
        ids = tokenizer.encode(question).ids
    except (TypeError, UnicodeError) as error:
        raise InputError("the question is not valid Unicode") from error
    if not ids:
        raise InputError("the question has no words")
    return ids


def sentence_ids(tokenizer: Tokenizer, question: str) -> list[int]:
    """Of a sentence with one word missing."""
    ids = token_ids(tokenizer, question)
    if (blanks := [*map(tokenizer.id_to_token, ids)].count(BLANK)) != 1:
        raise InputError(f"the sentence has {blanks or 'no'} blanks; put _____ in place of one word")
    return ids


def pad(rows: Sequence[Sequence[int]], multiple: int = 1) -> np.ndarray:
    """The rows as one int32 array, padded on the right to a width that `multiple` divides."""
    tokens = np.zeros((len(rows), -(-max(map(len, rows)) // multiple) * multiple), np.int32)
    for target, row in zip(tokens, rows, strict=True):
        target[: len(row)] = row
    return tokens


def clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
