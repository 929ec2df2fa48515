"""A chat's messages, in OpenAI's form and in those that other servers take for pictures and clips."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator

from edge.runtime.errors import InputError
from edge.runtime.media.sources import FrameFiles
from edge.runtime.tasks.messages import Turn
from edge.serving.schema import Schema

MAX_FRAMES = 10_000
_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA_TYPES = ("image_url", "video_url", "file", "image", "video", "input_image", "input_video")
_NOT_BASE64 = (
    "it is not base64, and the server fetches no address and reads no path; send data:image/jpeg;base64,..."
)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")

Texts = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
FrameRate = Annotated[float, Field(ge=0.001, le=1000)]


class Attachment(Schema):
    """A photo, a video's file, or a clip's frames."""

    ignored = ("detail", "filename", "format")
    shorthand = "url"

    urls: Texts = Field(validation_alias=AliasChoices("url", "data", "file_data"), min_length=1)
    fps: FrameRate | None = None

    @property
    def is_frames(self) -> bool:
        head, payload = _split(self.urls[0])
        return len(self.urls) > 1 or "," in payload or head.startswith("data:video/jpeg")

    def read(self, usual_fps: float) -> bytes | FrameFiles:
        payloads = [_split(url)[1] for url in self.urls]
        if not self.is_frames:
            if self.fps:
                raise InputError("fps is only for a list of frames")
            return _decoded(payloads[0])
        if (count := sum(payload.count(",") + 1 for payload in payloads)) > MAX_FRAMES:
            raise InputError(f"it has {count:,} frames, over the limit of {MAX_FRAMES:,}")
        files = [_decoded(frame) for payload in payloads for frame in payload.split(",")]
        return FrameFiles(files, self.fps or usual_fps)


class Part(Schema):
    ignored = ("detail", "uuid", "mime_type", "cache_control")
    neutral = {"annotations": ([],)}  # noqa: RUF012
    shorthand = "text"

    type: str | None = None
    text: str | None = None
    attachment: Attachment | None = Field(None, validation_alias=AliasChoices(*_MEDIA_TYPES, "url", "base64"))
    fps: FrameRate | None = None

    @field_validator("type")
    @classmethod
    def _require_known(cls, kind: str) -> str:
        if kind not in _TEXT_TYPES + _MEDIA_TYPES:
            raise ValueError(f"{kind[:40]!r} is not supported; send text, image_url or video_url parts")
        return kind

    @model_validator(mode="after")
    def _require_one_content(self) -> "Part":
        if (self.text is None) == (self.attachment is None):
            raise ValueError("a part holds either a text or one picture or clip")
        if self.fps and not self.attachment:
            raise ValueError("fps is only for a list of frames")
        if self.fps and self.attachment:
            self.attachment.fps = self.fps
        return self


class Message(Schema):
    ignored = ("parsed",)  # The openai client's copy of `content`.
    neutral = {  # noqa: RUF012
        "tool_calls": ([],),
        "annotations": ([],),
        "name": ("",),
        "refusal": ("",),
        "reasoning_content": ("",),
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: list[Part] = Field(default_factory=list)
    images: list[Attachment] = Field(default_factory=list)

    @field_validator("role", mode="before")
    @classmethod
    def _refuse_tools(cls, role: Any) -> Any:
        if role in ("tool", "function"):
            raise ValueError(f"a {role} message is not supported")
        return role

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return content if isinstance(content, list) else [content]


def as_turns(messages: Sequence[Message]) -> tuple[list[Turn], list[Attachment]]:
    """The turns, and the attachments that they number. An empty system prompt is no turn."""
    turns, attachments = [], list[Attachment]()
    for message in messages:
        content = list[str | int]()
        for part in [*message.images, *(part.attachment or part.text for part in message.content)]:
            if isinstance(part, Attachment):
                content.append(len(attachments))
                attachments.append(part)
            elif part:
                content.append(part)
        role = "system" if message.role == "developer" else message.role
        if content or role != "system":
            turns.append(Turn(role, content or [""]))
    return turns, attachments


def _split(url: str) -> tuple[str, str]:
    """The head of a data URL, and its base64. Bare base64 has no head."""
    if url[:5].lower() != "data:":
        return "", url
    head, _, payload = url.partition(",")
    return head.lower(), payload


def _decoded(payload: str) -> bytes:
    """Line breaks, missing padding and the URL-safe alphabet are all met with."""
    plain = payload.encode().translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(plain + b"=" * (-len(plain) % 4), validate=True)
    except ValueError:
        raise InputError(_NOT_BASE64) from None
