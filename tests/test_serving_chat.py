"""The chat route, as the openai client, LangChain, Frigate and the clients of other servers use it."""

import base64
import json
import math
import socket
from typing import Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydantic import BaseModel, Field

import edge
from edge.runtime.bundle import Bundle
from tests.conftest import CAPTIONS, needs_torch
from tests.servers import encoded, image_part, serving_here, user

openai = pytest.importorskip("openai")
pytestmark = needs_torch
QUESTION = "What colour is it?"


class Scene(BaseModel):
    """What a camera saw."""

    colour: Literal["red", "green"]
    people: int = Field(ge=0, le=3)
    moving: bool


@pytest.fixture(scope="module")
def server(chat_bundle, bundle, caption_bundle, stored_format_2):
    old = {f"old_{name}": stored_format_2 / name / "bundle" for name in ("smolvlm", "blip")}
    with serving_here({"chat": chat_bundle, "colours": bundle, "clips": caption_bundle, **old}) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


@pytest.fixture(scope="module")
def ask(client):
    def create(*messages, model="chat", max_tokens=8, **options):
        return client.chat.completions.create(
            model=model, messages=messages, max_tokens=max_tokens, **options
        )

    return create


@pytest.fixture(scope="module")
def endless(chat_bundle):
    """The option that keeps a sampled reply from ending by chance."""
    return {"logit_bias": dict.fromkeys(Bundle(chat_bundle).manifest.processor.end_tokens, -100)}


def text(reply):
    return reply.choices[0].message.content


def fingerprint(reply):
    """Random weights write much the same of any picture, but not with the same probabilities."""
    return [(token.token, token.logprob) for token in reply.choices[0].logprobs.content]


def test_a_conversation_gets_the_reply_that_python_gets(ask, chat_bundle, photos):
    def conversation(role, picture):
        earlier = (
            user(picture(photos[0]), "And", picture(photos[1])),
            {"role": "assistant", "content": "Two."},
        )
        return [{"role": role, "content": "Be brief."}, *earlier, user(QUESTION)]

    with edge.load(chat_bundle, backend="cpu") as pipeline:
        messages = conversation("system", lambda path: {"type": "image", "image": path})
        expected = pipeline.chat(messages, max_tokens=8, logprobs=2)
    for role in ("system", "developer"):
        reply = ask(*conversation(role, image_part), logprobs=True, top_logprobs=2)
        assert text(reply) == expected.text and fingerprint(reply) == [t[:2] for t in expected.logprobs]
    first = reply.choices[0].logprobs.content[0]
    assert [(other.token, other.logprob) for other in first.top_logprobs] == [*expected.logprobs[0].top]
    usage, prompt = reply.usage, expected.usage.prompt_tokens
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 8, prompt + 8)
    assert reply.choices[0].finish_reason == "length"
    assert (
        ask(*conversation("system", image_part), reply.choices[0].message, user("Why?")).usage.prompt_tokens
        > prompt
    )


def test_a_stream_gives_the_same_reply_token_by_token(ask, endless):
    options = {"max_tokens": 24, "logprobs": True, "temperature": 1, "seed": 3, **endless}
    whole = ask(user("Hello"), **options)
    *chunks, last = ask(user("Hello"), stream=True, stream_options={"include_usage": True}, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    pieces = [choice.delta.content for choice in choices if choice.delta.content]
    assert len(pieces) > 5 and "".join(pieces) == text(whole)
    assert [t for c in choices if c.logprobs for t in c.logprobs.content] == whole.choices[0].logprobs.content
    assert [choice.finish_reason for choice in choices] == [*[None] * (len(choices) - 1), "length"]
    assert not last.choices and last.usage == whole.usage


def test_limits_stops_seeds_and_penalties_are_honoured(ask, server, endless):
    hello, sampled = user("Hello"), {"max_tokens": 24, "temperature": 1, **endless}
    first, again, other = (text(ask(hello, seed=seed, **sampled)) for seed in (1, 1, 2))
    assert first == again != other
    stopped = ask(hello, seed=1, stop=first[6:10], **sampled)
    assert (text(stopped), stopped.choices[0].finish_reason) == (first.split(first[6:10])[0].rstrip(), "stop")
    assert text(ask(hello, **sampled, extra_body={"top_k": 1})) == text(ask(hello, max_tokens=24, **endless))
    assert ask(hello, max_tokens=None, max_completion_tokens=3).usage.completion_tokens == 3
    letter = server.models["chat"].pipeline.tokenizer.token_to_id("x")
    assert text(ask(hello, logit_bias={letter: 100})) == "x" * 8
    penalized = ask(hello, max_tokens=24, logit_bias={letter: 20}, frequency_penalty=2)
    assert text(penalized).startswith("xxx") and text(penalized).count("x") < 16
    capped = ask(hello, max_tokens=10**6, logit_bias={letter: 100})
    assert (text(capped), capped.choices[0].finish_reason) == ("x" * 1024, "length")


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # The client's, about its own `parsed`.
def test_parse_and_each_way_to_ask_for_json(ask, client, photos):
    message, schema = user(image_part(photos[0]), QUESTION), Scene.model_json_schema()
    schema["additionalProperties"] = False
    reply = client.chat.completions.parse(model="chat", messages=[message], response_format=Scene)
    scene = reply.choices[0].message.parsed
    assert isinstance(scene, Scene) and ask(message, reply.choices[0].message, user("Why?")).choices
    for body in (
        {"response_format": {"type": "json_object", "schema": schema}},
        {"guided_json": json.dumps(schema)},
        {"structured_outputs": {"json": schema}},
    ):
        assert Scene.model_validate_json(text(ask(message, max_tokens=None, extra_body=body))) == scene
    assert isinstance(
        json.loads(text(ask(message, max_tokens=60, response_format={"type": "json_object"}))), dict
    )


def test_what_frigate_and_open_webui_send(ask, client, chat_bundle, photos):
    model = client.models.retrieve("chat")
    assert (model.bundle, model.chats) == (Bundle(chat_bundle).id, True)
    assert [found.id for found in client.models.list() if found.chats] == ["chat", "old_smolvlm"]
    pictures = [image_part(photo) for photo in photos[:10]]
    for picture in pictures:
        picture["image_url"]["detail"] = "low"
    schema = Scene.model_json_schema() | {"additionalProperties": False}
    named = {"type": "json_schema", "json_schema": {"name": "review", "strict": True, "schema": schema}}
    review = ask(user("Describe.", *pictures), max_tokens=None, response_format=named)
    Scene.model_validate_json(text(review))
    assert 10 * 16 < review.usage.prompt_tokens < model.max_model_len
    title = {"role": "user", "content": "### Task:\nGenerate a title."}
    nothing = {
        "tools": [],
        "tool_choice": "none",
        "user": "a",
        "metadata": {"a": "b"},
        "store": False,
        "n": 1,
    }
    extra = {"unheard_of": None, "top_k": -1, "chat_template_kwargs": {"enable_thinking": False}}
    assert text(ask(title, stop=None, **nothing, extra_body=extra)) == text(ask(title))


def test_langchain(ask, server, photos):
    chat_models = pytest.importorskip("langchain_openai")
    options = {"base_url": f"{server.url}/v1", "api_key": "none", "max_retries": 0}
    model = chat_models.ChatOpenAI(model="chat", max_tokens=60, stream_usage=True, **options)
    block = {"type": "image", "base64": encoded(photos[2]), "mime_type": "image/jpeg"}
    messages = [("system", "Be brief."), user(QUESTION, block)]
    expected = ask(
        {"role": "system", "content": "Be brief."}, user(QUESTION, image_part(photos[2])), max_tokens=60
    )
    reply = model.invoke(messages)
    assert reply.content == text(expected) == "".join(chunk.content for chunk in model.stream(messages))
    assert reply.usage_metadata["total_tokens"] == expected.usage.total_tokens
    assert isinstance(
        model.with_structured_output(Scene).invoke([*messages, reply, ("human", "Again")]), Scene
    )
    assert chat_models.ChatOpenAI(model="colours", **options).invoke(messages[1:]).content == "blue"


@pytest.mark.parametrize("model", ["chat", "colours"])
def test_choices_come_with_their_probabilities(ask, server, photos, model):
    message, choices = user(image_part(photos[2]), QUESTION), ["red", "blue"]
    path = f"/v1/predict?model={model}&question=What+colour+is+it?&choices=red|blue"
    (expected,) = server.call(path, photos[2].read_bytes())[1]["results"]
    for body in (
        {"choices": choices},
        {"guided_choice": choices},
        {"structured_outputs": {"choice": choices}},
    ):
        reply = ask(message, model=model, logprobs=True, top_logprobs=2, extra_body=body)
        assert (text(reply), reply.choices[0].probabilities) == (expected["output"], expected["choices"])
    top = reply.choices[0].logprobs.content[0].top_logprobs
    assert {t.token: math.exp(t.logprob) for t in top} == pytest.approx(expected["choices"], abs=1e-5)
    *_, words, last = (chunk.choices[0] for chunk in ask(message, model=model, stream=True, extra_body=body))
    assert (words.delta.content, last.probabilities) == (expected["output"], expected["choices"])


def test_every_form_of_a_picture_gets_the_same_reply(ask, photos):
    def reply(message):
        return fingerprint(ask(message, logprobs=True, max_tokens=2))

    bare, data = encoded(photos[0]), photos[0].read_bytes()
    url, expected = f"data:image/jpeg;base64,{bare}", reply(user(QUESTION, image_part(photos[0])))
    assert expected != reply(user(QUESTION, image_part(photos[1])))
    for part in (
        {"type": "image_url", "image_url": url},
        {"image_url": url, "uuid": "a"},
        {"type": "image_url", "image_url": {"url": bare}},
        {"type": "image_url", "image_url": {"url": base64.encodebytes(data).decode()}},
        {"type": "image_url", "image_url": {"url": base64.urlsafe_b64encode(data).decode().rstrip("=")}},
        {"type": "input_image", "image_url": url, "detail": "auto"},
        {"type": "image", "image": url},
        {"type": "image", "url": url},
        {"type": "file", "file": {"file_data": url, "filename": "a.jpg"}},
    ):
        assert reply({"role": "user", "content": [QUESTION, part]}) == expected
    in_ollamas_form = {"role": "user", "content": QUESTION, "images": [bare]}
    assert reply(in_ollamas_form) == reply(user(image_part(photos[0]), QUESTION))


def test_every_form_of_a_clip_gets_the_same_reply(ask, photos, videos, tmp_path):
    def reply(part, **body):
        return fingerprint(ask(user(part, QUESTION), logprobs=True, max_tokens=2, extra_body=body))

    first, *others = (Image.fromarray(np.array(Image.open(photo))) for photo in photos[:4])
    first.save(clip := tmp_path / "clip.png", save_all=True, append_images=others, duration=1000)
    expected = reply({"type": "video_url", "video_url": {"url": f"data:image/apng;base64,{encoded(clip)}"}})
    frames = [encoded(photo) for photo in photos[:4]]
    joined = "data:video/jpeg;base64," + ",".join(frames)
    for part in (
        {"type": "video_url", "video_url": {"url": joined}},
        {"type": "video_url", "video_url": joined},
        {"type": "video", "video": [f"data:image/jpeg;base64,{frame}" for frame in frames]},
        {"type": "input_video", "input_video": {"data": encoded(clip)}},
    ):
        assert reply(part) == expected
    slow = reply({"type": "video", "video": frames, "fps": 0.1})
    assert expected != slow == reply({"video_url": joined}, media_io_kwargs={"video": {"fps": 0.1}})
    blue = "data:video/jpeg;base64," + ",".join(encoded(photos[n]) for n in (0, *[2] * 7))
    for url in (blue, f"data:video/mp4;base64,{encoded(videos[2])}"):
        assert text(ask(user({"type": "video_url", "video_url": url}), model="clips")) == CAPTIONS["blue"]


@pytest.mark.parametrize("model", ["colours", "old_blip", "old_smolvlm"])
def test_a_model_that_cannot_stream_sends_its_text_at_the_end(ask, photos, model):
    message = user(QUESTION, image_part(photos[2]))
    chunks = ask(message, model=model, stream=True, temperature=0)
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        == text(ask(message, model=model))
        != ""
    )


@pytest.mark.parametrize("stream", [False, True])
def test_what_a_model_cannot_honour_is_refused_by_name(ask, photos, videos, stream):
    photo, hello = image_part(photos[0]), user("Hello")
    one, clip = user(photo, QUESTION), {"video_url": encoded(videos[0])}
    tool = {"type": "function", "function": {"name": "look"}}
    unusable = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "colour"}}}
    for model, messages, body, cause in [
        ("chat", [hello], {"tools": [tool]}, "tools is not supported"),
        ("chat", [hello], {"tool_choice": "required"}, "tool_choice is not supported"),
        ("chat", [hello], {"n": 2}, "n is not supported"),
        ("chat", [hello], {"store": True}, "store is not supported"),
        ("chat", [hello], {"mirostat": 2}, "mirostat is not supported"),
        ("chat", [hello], {"temperature": 3}, "temperature must be"),
        ("chat", [hello], {"max_tokens": 0}, "max_tokens must be"),
        ("chat", [hello], {"top_logprobs": 2}, "needs logprobs"),
        ("chat", [hello], {"logit_bias": {"99999": 1}}, "logit_bias names"),
        ("chat", [hello], {"response_format": unusable}, "schema cannot be used"),
        ("chat", [hello], {"response_format": {"type": "json_schema"}}, "json_schema is missing"),
        ("chat", [hello], {"structured_outputs": {"regex": "a"}}, "structured_outputs.regex"),
        ("chat", [hello], {"choices": ["a", "b"], "temperature": 1}, "cannot go with temperature"),
        ("chat", [hello], {"choices": ["a", "b"], "guided_choice": ["c", "d"]}, "guided_choice"),
        ("chat", [hello], {"choices": ["a"]}, "2 to 256 choices"),
        ("chat", [], {}, "last message"),
        ("chat", [hello, {"role": "assistant", "content": "Well"}], {}, "last message"),
        ("chat", [{"role": "tool", "content": "1"}, hello], {}, "tool message"),
        ("chat", [{"role": "assistant", "tool_calls": [tool]}, hello], {}, "tool_calls is not"),
        ("chat", [user({"type": "input_audio", "input_audio": {"data": ""}})], {}, "input_audio"),
        ("chat", [user({"type": "image_url"})], {}, "messages.0.content.0"),
        ("chat", [user(photo | {"text": "a"})], {}, "either a text or one picture"),
        ("chat", [user(photo | {"video_url": "a"})], {}, "video_url"),
        ("chat", [user(photo, {"image_url": "AAAA"})], {}, "picture 2: not an image"),
        ("chat", [user({"video": ["AAAA", "AAAA"]})], {}, "picture 1: not an image"),
        ("chat", [user(*[photo] * 200)], {}, "200 pictures, over"),
        ("chat", [user("a" * 10**6)], {}, "characters, over"),
        ("chat", [user("a b" * 1000)], {}, "tokens, over"),
        ("chat", [user({"video_url": "AAAA," * 20_000})], {}, "20,001 frames, over"),
        ("chat", [hello], {"stop": "," * 300_000}, "JSON values"),
        ("colours", [{"role": "system", "content": "Be brief."}, one], {}, "no system prompt"),
        ("colours", [one, {"role": "assistant", "content": "red"}, hello], {}, "no history"),
        ("colours", [user(photo, photo, QUESTION)], {}, "one picture or clip in a request, not 2"),
        ("colours", [hello], {}, "not 0"),
        ("colours", [user(photo)], {}, "needs a question"),
        ("colours", [user(photo, "?")], {}, "no words"),
        ("colours", [user({"video": ["AAAA", "AAAA"]}, QUESTION)], {}, "list of frames"),
        ("colours", [one], {"response_format": {"type": "json_object"}}, "json_schema"),
        ("clips", [user(clip, "Describe it.")], {}, "takes no question"),
        ("old_blip", [one], {"logprobs": True}, "export it again to use logprobs"),
        ("old_smolvlm", [one], {"choices": ["yes", "no"]}, "export it again to use choices"),
        ("old_smolvlm", [user(photo, photo, QUESTION)], {}, "picture"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(*messages, model=model, stream=stream, extra_body=body)


def test_no_address_is_fetched_and_no_path_is_read(ask, photos):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.jpg"
        for name in (address, photos[2].as_uri(), str(photos[2])):
            for message in (
                user({"type": "image_url", "image_url": {"url": name}}),
                user({"type": "video", "video": [name, name]}),
                {"role": "user", "images": [name]},
            ):
                with pytest.raises(openai.BadRequestError, match="fetches no address and reads no path"):
                    ask(message)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


_NAMES = st.sampled_from(["type", "text", "image_url", "video", "url", "fps", "schema", "json", "choice"])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | _NAMES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_NAMES, inner, max_size=3),
    max_leaves=4,
)
_FIELDS = ["stop", "seed", "top_k", "logit_bias", "choices", "response_format", "structured_outputs", "tools"]


@given(st.dictionaries(st.sampled_from(_FIELDS), _VALUES, max_size=1), st.just("Hello") | _VALUES)
def test_any_request_is_answered_or_refused(server, fields, content):
    body = {"model": "chat", "max_tokens": 2, "messages": [{"role": "user", "content": content}], **fields}
    status, found = server.call("/v1/chat/completions", json.dumps(body))
    assert (status, "choices" in found) in ((200, True), (400, False))
