"""A request for a chat completion, and the job that it makes for a model."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, Field, Json

from edge.runtime.errors import InputError
from edge.runtime.generation.reply import OnDelta
from edge.runtime.generation.sampling import SamplingParams
from edge.runtime.media import Clips
from edge.runtime.tasks.chat import ChatPipeline
from edge.runtime.tasks.messages import Turn
from edge.runtime.tasks.pipeline import Pipeline
from edge.runtime.tasks.question import Question
from edge.runtime.text import require_text
from edge.serving.chat_messages import Attachment, FrameRate, Message, Texts, as_turns
from edge.serving.schema import Schema
from edge.serving.worker import Job

_MAX_SCHEMA_CHARACTERS = 100_000
_AS_IN_SAMPLING_PARAMS = {
    *("temperature", "top_p", "min_p", "seed", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}

JsonSchema = dict[str, Any]


class _NamedSchema(Schema):
    ignored = ("name", "description", "strict")

    value: JsonSchema = Field(alias="schema")


class _ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    bare_schema: JsonSchema | None = Field(default=None, alias="schema")
    """llama.cpp's place for it."""

    def wanted(self) -> JsonSchema | None:
        given = self.json_schema.value if self.json_schema else self.bare_schema
        if given is None and self.type == "json_schema":
            raise InputError("response_format.json_schema is missing")
        return {"type": "object"} if given is None and self.type == "json_object" else given


class _StructuredOutputs(Schema):
    choice: list[str] | None = None
    json_schema: JsonSchema | Json[JsonSchema] | None = Field(default=None, alias="json")


class _StreamOptions(Schema):
    neutral = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}  # noqa: RUF012

    include_usage: bool = False


class _VideoOptions(Schema):
    fps: FrameRate = 1.0
    """Of a clip that is sent as frames. The default is vLLM's."""


class _MediaOptions(Schema):
    video: _VideoOptions = _VideoOptions()


class ChatRequest(Schema):
    ignored = (
        *("user", "metadata", "safety_identifier", "parallel_tool_calls"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "keep_alive", "timings_per_token"),
    )
    neutral = {  # noqa: RUF012
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "n": (1,),
        "best_of": (1,),
        "store": (False,),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "verbosity": ("medium",),
        "reasoning_effort": ("none",),
        "think": (False,),
        "chat_template_kwargs": ({}, {"enable_thinking": False}),
        "add_generation_prompt": (True,),
        "skip_special_tokens": (True,),
        "echo": (False,),
        "ignore_eos": (False,),
        "min_tokens": (0,),
    }

    model: str | None = None
    messages: list[Message]
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    media_io_kwargs: _MediaOptions = _MediaOptions()

    max_tokens: int = -1
    max_completion_tokens: int = -1
    """For these and `top_k`, other servers take -1 as no limit."""
    top_k: int = -1
    stop: Texts = Field(default_factory=list)
    temperature: float | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[int, float] | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    response_format: _ResponseFormat = _ResponseFormat(type="text")
    json_schema: JsonSchema | Json[JsonSchema] | None = Field(
        None, validation_alias=AliasChoices("json_schema", "guided_json")
    )
    choices: list[str] | None = Field(None, validation_alias=AliasChoices("choices", "guided_choice"))
    structured_outputs: _StructuredOutputs = _StructuredOutputs()

    def job(self, pipeline: Pipeline[Any], on_delta: OnDelta | None) -> Job:
        """Raises an InputError for what the model cannot honour, before any picture is decoded."""
        turns, attachments = as_turns(self.messages)
        question = self._question(on_delta)
        if not turns or turns[-1].role != "user":
            raise InputError("the last message must be the user's")
        if isinstance(pipeline, ChatPipeline) and pipeline.chats:
            pipeline.require_chat(turns, question)
        else:
            question, turns = replace(question, text=_lone_question(turns, len(attachments))), []
            if not question.text and pipeline.question_use == "required":
                raise InputError("this model needs a question")
            pipeline.require_supported(question)
        return Job(self._sources(attachments, pipeline), [question], turns)

    def _question(self, on_delta: OnDelta | None) -> Question:
        sampling = self._sampling()
        choices = _only("list of choices", self.choices or None, self.structured_outputs.choice or None)
        if choices:  # Their probabilities serve as the reply's logprobs.
            sampling = replace(sampling, logprobs=None)
        return Question("", choices or (), sampling, on_delta)

    def _sampling(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        limits = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit != -1]
        return SamplingParams(
            max_tokens=min(limits, default=None),
            stop=tuple(filter(None, self.stop)),
            top_k=0 if self.top_k == -1 else self.top_k,
            logprobs=self.top_logprobs if self.logprobs else None,
            json_schema=self._schema(),
            **self.model_dump(include=_AS_IN_SAMPLING_PARAMS, exclude_none=True),
        )

    def _schema(self) -> JsonSchema | None:
        places = self.response_format.wanted(), self.json_schema, self.structured_outputs.json_schema
        schema = _only("JSON schema", *places)
        require_text(json.dumps(schema), "JSON schema", _MAX_SCHEMA_CHARACTERS)
        return schema

    def _sources(self, attachments: Sequence[Attachment], pipeline: Pipeline[Any]) -> list[Any]:
        media, sources = pipeline.feed.media, []
        for number, attachment in enumerate(attachments, 1):
            try:
                if attachment.is_frames and not isinstance(media, Clips):
                    raise InputError(f"it is a list of frames, and this model takes one {media.noun}")
                sources.append(attachment.read(self.media_io_kwargs.video.fps))
            except InputError as error:
                raise InputError(f"picture {number}: {error}") from None
        return sources


def _only(noun: str, *places: Any) -> Any:
    """What a request gave in one of several places, or None."""
    given = [value for value in places if value is not None]
    if any(value != given[0] for value in given):
        raise InputError(f"the request has more than one {noun}; send one")
    return given[0] if given else None


def _lone_question(turns: Sequence[Turn], pictures: int) -> str:
    """For a model that takes one picture, and one question or none."""
    if any(turn.role == "system" for turn in turns):
        raise InputError("this model takes no system prompt; send one message, with one picture")
    if len(turns) > 1:
        raise InputError("this model takes no history; send one message, with one picture")
    if pictures != 1:
        raise InputError(f"this model takes one picture or clip in a request, not {pictures}")
    text = " ".join(part for part in turns[0].content if isinstance(part, str)).strip()
    require_text(text, "question")
    return text
