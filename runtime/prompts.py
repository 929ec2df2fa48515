"""How a pretrained model's prompt is made from a question and the pictures that go with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import Template

from tokenizers import Tokenizer

from edge.runtime.errors import InputError
from edge.runtime.text import token_ids

PADDING, FIRST_PICTURE = -1, -2
"""In a prompt, the pictures' own tokens count down from `FIRST_PICTURE`."""
PICTURE = None
Piece = int | str | None
"""A token, a text, or the next picture. Texts may hold `$question`, `$duration` and frame N's `$timeN`."""


@dataclass(frozen=True)
class Prompt:
    end: int
    """The token that ends what the model writes."""
    question_tokens: int
    photo: Sequence[Piece]
    clip: Sequence[Piece] = ()
    instruction: str = ""
    """Asked when there is no question, by a model that captions."""

    def tokens(
        self, tokenizer: Tokenizer, question: str, seconds: float | None, frames: int, picture_tokens: int
    ) -> list[int]:
        """`seconds` is None for a photo. The tokenizer must read special tokens' names as plain text."""
        if isinstance(question, str):
            medium = "image" if seconds is None else "video"
            question = question.strip() if question else self.instruction.replace("$medium", medium)
        if (count := len(token_ids(tokenizer, question))) > self.question_tokens:
            raise InputError(
                f"the question has {count} tokens, over the limit of {self.question_tokens}; "
                "export with a larger --set question_tokens"
            )
        values = {"question": question}
        if seconds is not None:
            values["duration"] = f"{seconds // 3600:.0f}:{_minutes(seconds % 3600)}"
            values |= {f"time{frame}": _minutes(seconds * (frame + 0.5) / frames) for frame in range(frames)}
        ids, picture = list[int](), FIRST_PICTURE
        for piece in self.photo if seconds is None else self.clip:
            if piece is PICTURE:
                ids += range(picture, picture := picture - picture_tokens, -1)
            else:
                ids += (
                    [piece]
                    if isinstance(piece, int)
                    else tokenizer.encode(Template(piece).substitute(values)).ids
                )
        return ids


def _minutes(seconds: float) -> str:
    return "{:02}:{:02}".format(*divmod(int(seconds), 60))
