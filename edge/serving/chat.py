"""OpenAI's chat completions, as far as a picture and a question go."""

import base64
import json
import time
import uuid
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from edge.runtime.tasks.results import Result


class _Url(BaseModel):
    url: str


class _File(BaseModel):
    url: str = Field("", alias="file_data")


class _Part(BaseModel):
    type: str
    text: str = ""
    image_url: _Url | None = None
    video_url: _Url | None = None
    file: _File | None = None


class _Message(BaseModel):
    role: str
    content: str | list[_Part] | None = None

    @property
    def parts(self) -> list[_Part]:
        return (
            [_Part(type="text", text=self.content)] if isinstance(self.content, str) else self.content or []
        )

    @property
    def urls(self) -> list[str]:
        return [found.url for part in self.parts if (found := part.image_url or part.video_url or part.file)]


class Chat(BaseModel):
    """Sampling options are accepted and have no effect, since every model searches for its best answer."""

    model: str | None = None
    messages: list[_Message]
    stream: bool | None = False
    n: Literal[1] | None = 1

    def question(self) -> str:
        """The text of the user's last message."""
        return next((" ".join(part.text for part in message.parts).strip() for message in self._latest()), "")

    def picture(self) -> bytes:
        """The last that the user sent."""
        urls = next(filter(None, (message.urls for message in self._latest())), [])
        if len(urls) != 1:
            raise HTTPException(400, f"send one image or video in a message, not {len(urls)}")
        head, _, encoded = urls[0].partition(",")
        if not (head.startswith("data:") and head.endswith(";base64")):
            raise HTTPException(400, "the server fetches no address; send data:image/jpeg;base64,...")
        try:
            return base64.b64decode(encoded)
        except ValueError:
            raise HTTPException(400, "the data URL is not valid base64") from None

    def reply(self, model: str, result: Result) -> Response:
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        message = {"role": "assistant", "content": result.text}
        reason = "length" if result.truncated else "stop"
        if not self.stream:
            choice = {"index": 0, "message": message, "finish_reason": reason}
            return JSONResponse({**head, "object": "chat.completion", "choices": [choice]})
        chunks = (
            {**head, "object": "chat.completion.chunk", "choices": [{"index": 0, **choice}]}
            for choice in ({"delta": message, "finish_reason": None}, {"delta": {}, "finish_reason": reason})
        )
        events = "".join(f"data: {text}\n\n" for text in (*map(json.dumps, chunks), "[DONE]"))
        return Response(events, media_type="text/event-stream")

    def _latest(self) -> Iterator[_Message]:
        return (message for message in reversed(self.messages) if message.role == "user")
