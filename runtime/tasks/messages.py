"""Reads a chat's messages in the form that transformers takes them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from edge.runtime.errors import InputError

ROLES = ("system", "user", "assistant")
_PART_TYPES = ("text", "image", "video")


class Turn(NamedTuple):
    """A message whose pictures and clips are given by their places in a list of all the chat's."""

    role: str
    content: Sequence[str | int]


def parse_messages(messages: Sequence[Mapping[str, Any]]) -> tuple[list[Turn], list[Any]]:
    """The turns, and the sources of their pictures and clips."""
    turns, sources = [], list[Any]()
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or message.keys() != {"role", "content"}:
            raise InputError(f"message {number} must be a dict with a role and a content, and no more")
        if message["role"] not in ROLES:
            raise InputError(f"the role of message {number} must be one of {', '.join(ROLES)}")
        given, content = message["content"], list[str | int]()
        for part in given if isinstance(given, (list, tuple)) else [{"type": "text", "text": given}]:
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind not in _PART_TYPES or part.keys() != {"type", kind}:
                raise InputError(
                    f'a part of message {number} is not as {{"type": "image", "image": SOURCE}} is'
                )
            if kind != "text":
                content.append(len(sources))
                sources.append(part[kind])
            elif isinstance(part[kind], str):
                content.append(part[kind])
            else:
                raise InputError(f"the text of message {number} is a {type(part[kind]).__name__}")
        turns.append(Turn(message["role"], content or [""]))
    return turns, sources
