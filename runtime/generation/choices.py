"""The probability of each of a question's choices, summed over its usual spellings."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from tokenizers import Tokenizer

from edge.runtime.errors import NOT_FINITE, InputError
from edge.runtime.generation.generator import Steering
from edge.runtime.text import number_in_words, require_text, unknown_words

MAX_CHOICES, MAX_CHOICE_CHARACTERS = 256, 200
_NEGLIGIBLE = math.log(1e-4)
"""A spelling is given up once it is this much less likely than another of the same choice."""
_IN_WORDS = {str(number): number_in_words(number) for number in range(100)}
_NUMERALS = _IN_WORDS | {words: digits for digits, words in _IN_WORDS.items()}

Tokens = tuple[int, ...]
Form = TypeVar("Form", bound=Hashable)


def spellings(choice: str) -> list[str]:
    """As given, in lower case and capitalized. A number under 100 also comes in digits and in words."""
    text = " ".join(choice.split())
    forms = [text, text.lower(), _NUMERALS.get(text.lower(), text)]
    return list(dict.fromkeys([*forms, *(form[:1].upper() + form[1:] for form in forms)]))


def forms_of(choices: Sequence[str], forms: Callable[[str], Iterable[Form]]) -> dict[str, list[Form]]:
    """By choice, what a model makes of its spellings. Raises unless the model can tell the choices apart."""
    if isinstance(choices, str) or not 2 <= len(choices) <= MAX_CHOICES:
        raise InputError(f"give a list of 2 to {MAX_CHOICES} choices")
    owners: dict[Form, int] = {}
    for index, choice in enumerate(choices):
        require_text(choice, "choice", MAX_CHOICE_CHARACTERS)
        if not choice.strip():
            raise InputError("a choice is empty")
        for form in (form for spelling in spellings(choice) for form in forms(spelling)):
            if (owner := owners.setdefault(form, index)) != index:
                raise InputError(f"the choices {choices[owner]!r} and {choice!r} are the same to this model")
    found: dict[str, list[Form]] = {choice: [] for choice in choices}
    for form, index in owners.items():
        found[choices[index]].append(form)
    if missing := [choice for choice, own in found.items() if not own]:
        raise InputError(f"this model cannot give the answer {missing[0]!r}, so it cannot be a choice")
    return found


def normalized(logprobs: Mapping[str, float]) -> dict[str, float]:
    """Probabilities that sum to 1."""
    values = np.array(list(logprobs.values()), np.float64)
    if not np.isfinite(values.max()):
        raise InputError(NOT_FINITE)
    return dict(zip(logprobs, np.exp(values - np.logaddexp.reduce(values)).tolist(), strict=True))


def tokenized_choices(
    tokenizer: Tokenizer, choices: Sequence[str], max_tokens: int
) -> dict[str, list[Tokens]]:
    """By choice, the ways to write it, with and without a space in front."""

    def ways(spelling: str) -> Iterable[Tokens]:
        for text in (spelling, f" {spelling}"):
            encoding = tokenizer.encode(text)
            if 0 < len(encoding.ids) <= max_tokens and not unknown_words(text, encoding):
                yield tuple(encoding.ids)

    return forms_of(choices, ways)


def score_choices(
    choices: Mapping[str, Sequence[Tokens]], word_ends: np.ndarray
) -> Steering[dict[str, float]]:
    """The probability that the reply begins with each choice, as whole words, and not with a longer choice.

    One row reads the spellings in turn, going back to where each parts from the one before. `word_ends` is a
    mask of the tokens that do not go on with the word before them.
    """
    path: Tokens = ()
    along = [(yield path)]
    """The next token's log probabilities, after each start of `path`."""
    found: dict[str, dict[Tokens, float]] = {choice: {} for choice in choices}
    for choice, ways in choices.items():
        for tokens in sorted(ways, key=lambda way: -along[0][way[0]]):
            floor, logprob = max(found[choice].values(), default=-math.inf) + _NEGLIGIBLE, 0.0
            for length, token in enumerate(tokens, 1):
                logprob += float(along[length - 1][token])
                if logprob < floor:
                    break
                if path[:length] != tokens[:length]:
                    path = tokens[:length]
                    along[length:] = [(yield path)]
            else:
                found[choice][tokens] = logprob + _log_sum(along[len(tokens)][word_ends])
    return normalized(_without_longer_choices(found, word_ends))


def _without_longer_choices(
    found: Mapping[str, Mapping[Tokens, float]], word_ends: np.ndarray
) -> dict[str, float]:
    """A reply of "red wine" also begins with "red". If both are choices, it counts only for the longer."""
    logprobs = {tokens: logprob for ways in found.values() for tokens, logprob in ways.items()}
    shares = dict.fromkeys(logprobs, 1.0)
    for tokens, logprob in logprobs.items():
        starts = (tokens[:length] for length in range(len(tokens) - 1, 0, -1) if word_ends[tokens[length]])
        if shorter := next((start for start in starts if start in logprobs), None):
            shares[shorter] -= math.exp(logprob - logprobs[shorter])
    return {
        choice: _log_sum(np.array([logprobs[way] + math.log(max(shares[way], 1e-9)) for way in ways]))
        for choice, ways in found.items()
    }


def _log_sum(logprobs: np.ndarray) -> float:
    peak = logprobs.max()
    return float(peak + np.log(np.exp(logprobs - peak).sum()))
