"""Renders a model's chat template and tokenizes the result, while users' text stays text."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from edge.runtime.errors import EdgeError, InputError, one_line
from edge.runtime.text import required_token

_ESCAPE = "\ud800"
"""Put inside what would spell a special token. No valid text holds it."""


class ChatTemplate:
    def __init__(
        self, source: str, variables: Mapping[str, str], tokenizer: Tokenizer, special_tokens: Collection[str]
    ) -> None:
        """`special_tokens` are those of the family's prompts, whether or not the tokenizer marks them."""
        marked = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
        names = sorted({*marked, *special_tokens}, key=len, reverse=True)
        self._tokenizer = tokenizer
        self._special = re.compile(f"({'|'.join(map(re.escape, names))})")
        self._escapes = {ord(name[0]): name[0] + _ESCAPE for name in names}
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            self._template = environment.from_string(source, {**variables, "raise_exception": _refuse})
        except TemplateError as error:
            raise EdgeError(f"the chat template cannot be read: {one_line(error)}") from error

    def escape(self, text: str) -> str:
        """A user's text, in a form that `tokenize` will find no special token in."""
        return text.translate(self._escapes)

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The prompt for the assistant's next turn. The messages are in transformers' form."""
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"the model's chat template refuses these messages: {one_line(error)}"
            ) from error

    def tokenize(self, rendered: str) -> list[int]:
        tokens: list[int] = []
        for index, piece in enumerate(self._special.split(rendered)):
            if index % 2:
                tokens.append(required_token(self._tokenizer, piece))
            else:
                tokens += self._tokenizer.encode(piece.replace(_ESCAPE, "")).ids
        return tokens


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
