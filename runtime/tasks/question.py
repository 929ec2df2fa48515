"""What is asked about an input."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from edge.runtime.errors import InputError
from edge.runtime.generation.reply import OnDelta
from edge.runtime.generation.sampling import GREEDY, SamplingParams


@dataclass(frozen=True)
class Question:
    """It may stand wherever a question's text may. With no text, it asks for a caption or a class."""

    text: str = ""
    choices: Sequence[str] = ()
    """If there are any, the answer is one of them, and each gets a probability."""
    sampling: SamplingParams = field(default_factory=lambda: GREEDY, repr=False, hash=False)
    on_delta: OnDelta | None = field(default=None, repr=False, compare=False)
    """Called with each piece of the text, by a model that can stream. It must not use the pipeline."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "choices", listed_choices(self.choices))
        if self.choices:
            options = self.sampling.needs_logprobs + (["stop"] if self.sampling.stop else [])
            if options:
                raise InputError(f"choices are scored and not written, so they cannot go with {options[0]}")


def as_question(question: Any, choices: Sequence[str] = ()) -> Question:
    """`choices` are for a question that has none of its own."""
    if not isinstance(question, Question):
        return Question(question, choices)
    return replace(question, choices=question.choices or choices)


def listed_choices(choices: Iterable[str] | None) -> Sequence[str]:
    """A lone text is left as it is, to be refused as one and not read letter by letter."""
    return choices if isinstance(choices, str) else () if choices is None else tuple(choices)


def is_one_question(asked: object) -> bool:
    return isinstance(asked, str) or not isinstance(asked, Iterable)


def as_questions(asked: Any, choices: Sequence[str] = ()) -> list[Question]:
    return [as_question(question, choices) for question in ([asked] if is_one_question(asked) else asked)]
