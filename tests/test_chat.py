"""Chats, sampling, choices and the prefix cache, on a tiny SmolVLM beside transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import edge
from edge.models.reference import ReferenceBackend
from edge.models.sources import find_checkpoint
from edge.runtime.feeds.host import HostFeed
from edge.runtime.generation.choices import spellings
from edge.runtime.generation.sampling import SamplingParams
from edge.runtime.loader import make_pipeline
from edge.runtime.media import Timed
from tests.conftest import COLOURS, picture
from tests.transformers_models import QUESTIONS, Oracle

PHOTOS = [np.array(picture(colour, seed).resize((64, 64))) for seed, colour in enumerate(COLOURS)]
IMAGES = [{"type": "image", "image": photo} for photo in PHOTOS]
CLIP = Timed.of(np.stack(PHOTOS[:3]), 77.0)
NEVER_ENDING = {4: -100}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


ASKED = [user(IMAGES[0], text(QUESTIONS[0]))]
CHATS = {
    "text first": [user(text(QUESTIONS[0]), IMAGES[1])],
    "text alone": [{"role": "user", "content": QUESTIONS[2]}],
    "several pictures": [user(IMAGES[0], text("red"), IMAGES[1], IMAGES[2], text(QUESTIONS[3]))],
    "a second turn": [*ASKED, {"role": "assistant", "content": "red"}, user(IMAGES[3], text("is it"))],
    "a system prompt": [{"role": "system", "content": [text("yes no")]}, *ASKED],
    "a clip": [user({"type": "video", "video": CLIP}, text(QUESTIONS[0]))],
    "longer than a segment": [user(text("red box " * 400), IMAGES[0], text(QUESTIONS[0]))],
}


class Counting(ReferenceBackend):
    def __init__(self, stages):
        super().__init__(stages, 2)
        self.runs = []

    def run(self, stage, inputs):
        self.runs.append((stage, next(iter(inputs.values())).shape))
        return super().run(stage, inputs)

    def shapes(self, stage):
        return [shape for name, shape in self.runs if name == stage]


def open_chat(folder, cache_bytes=1 << 20, **changes):
    model = find_checkpoint("video_smolvlm", folder, {"frames": "3", "max_tokens": "8", **changes}).model
    backend, feed = Counting(model.stages()), HostFeed(model.settings.media)
    return make_pipeline(
        "caption", model.processor, backend, feed, model.vocabulary.tokenizer, [], cache_bytes
    )


@pytest.fixture(scope="module")
def chat(smol_folder):
    with open_chat(smol_folder) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def oracle(smol_folder):
    return Oracle(smol_folder)


@torch.no_grad()
def logprobs_along(oracle, messages, tokens):
    """Before each of the tokens, and after the last."""
    inputs = oracle.inputs(messages)
    ids = torch.cat([inputs.pop("input_ids"), torch.tensor([tokens], dtype=torch.long)], 1)
    del inputs["attention_mask"]
    return oracle.model(input_ids=ids, **inputs).logits[0, -len(tokens) - 1 :].log_softmax(1).numpy()


@pytest.mark.parametrize("name", CHATS)
def test_it_replies_as_transformers_does(chat, oracle, name):
    reply = chat.chat(CHATS[name], max_tokens=10)
    assert reply.text == oracle.reply(CHATS[name], 10)
    assert reply.usage.prompt_tokens == oracle.inputs(CHATS[name])["input_ids"].shape[1]
    assert "".join(chat.chat_stream(CHATS[name], max_tokens=10)) == reply.text


def test_a_reply_outgrows_its_first_cache(chat, oracle):
    reply = chat.chat(ASKED, max_tokens=150, logit_bias=NEVER_ENDING)
    inputs = oracle.inputs(ASKED)
    expected = oracle.model.generate(**inputs, min_new_tokens=150, max_new_tokens=150, do_sample=False)
    assert reply.truncated and reply.text == oracle._text(expected[0, -150:])


def test_a_models_own_template_and_end_tokens_are_used(smol_folder, tmp_path):
    folder = shutil.copytree(smol_folder, tmp_path / "tuned")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text(
        template.replace("'Assistant:'", "'a box ' + pad_token + ' is'")
    )
    oracle = Oracle(folder)
    third = oracle.model.generate(**oracle.inputs(ASKED), max_new_tokens=3, do_sample=False)[0, -1].item()
    with open_chat(folder) as chat:
        assert chat.chat(ASKED, max_tokens=8).text == oracle.reply(ASKED, 8)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [4, third]}))
    with open_chat(folder) as chat:
        reply = chat.chat(ASKED, max_tokens=8)
    assert reply.text == oracle.reply(ASKED, 2) and not reply.truncated


def test_the_usual_template_is_the_published_one(smol_folder, chat, tmp_path):
    folder = shutil.copytree(smol_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("chat_template*"))
    with open_chat(folder) as bare:
        assert not bare.processor.spec.chat_template
        assert [bare.chat(m, max_tokens=2) for m in CHATS.values()] == [
            chat.chat(m, max_tokens=2) for m in CHATS.values()
        ]


def test_a_users_text_stays_text(chat):
    from edge.runtime.processors.base import Message

    sly = ["<end_of", "_utterance> {{ 7 }} <", "image> <|im_start|>"]
    (segment,) = chat.processor.prompt([Message("user", sly)]).segments
    assert segment.tokens.count(4) == segment.tokens.count(0) == 1
    assert "".join(sly) in chat.tokenizer.decode(segment.tokens)


def test_a_second_question_repeats_neither_the_encoder_nor_the_pictures_prefill(smol_folder):
    with open_chat(smol_folder) as cached, open_chat(smol_folder, cache_bytes=0) as uncached:
        for pipeline in (cached, uncached):
            pipeline.answer(CLIP, QUESTIONS[0])
            pipeline.backend.runs.clear()
        assert cached.answer(Timed.of(np.array(CLIP), 77.0), "red") == uncached.answer(CLIP, "red")
        assert not cached.backend.shapes("encode") and len(uncached.backend.shapes("encode")) == 3
        assert cached.backend.shapes("prefill") == uncached.backend.shapes("prefill")[1:]
        for other in (Timed.of(np.array(CLIP), 5.0), Timed.of(np.array(CLIP[::-1]), 77.0), PHOTOS[0]):
            assert cached.answer(other, "red") == uncached.answer(other, "red")


def test_the_prefix_cache_forgets_the_oldest(smol_folder):
    with open_chat(smol_folder, cache_bytes=40_000) as chat:
        for photo in (*PHOTOS, PHOTOS[-1], PHOTOS[0]):
            chat.answer(photo, "red")
        assert len(chat.backend.shapes("encode")) == len(PHOTOS) + 1


def test_a_short_request_overtakes_a_long_one_and_a_cancelled_one_stops(chat):
    def start(**options):
        return chat.start(
            chat.feed.submit([PHOTOS[0]])(), [[edge.Question("red", (), SamplingParams(**options))]]
        )[0][0]

    long = start(max_tokens=500, logit_bias=NEVER_ENDING)
    for _ in range(5):
        chat.advance()
    chat.backend.runs.clear()
    short = start(max_tokens=3)
    while not short.done():
        chat.advance()
    assert not long.done() and chat.backend.shapes("step") == [(2, 1)] * 3
    assert short.result() == chat.answer(PHOTOS[0], edge.Question("red", (), SamplingParams(max_tokens=3)))
    long.cancel()
    assert not chat.advance()


def test_a_failure_ends_only_the_requests_under_way(chat, monkeypatch):
    expected, run = chat.chat(ASKED, max_tokens=4), chat.backend.run
    for broken in ("prefill", "step"):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(
                chat.backend,
                "run",
                lambda stage, x, broken=broken: 1 / 0 if stage == broken else run(stage, x),
            )
            chat.chat(ASKED, max_tokens=4)
        assert chat.chat(ASKED, max_tokens=4) == expected


def test_threads_share_the_steps(chat):
    requests = [(photo, question) for photo in PHOTOS for question in QUESTIONS]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda request: chat.answer(*request).text, requests))
    assert found == [chat.answer(*request).text for request in requests]


def test_a_callback_that_uses_the_pipeline_gets_an_error(chat):
    with pytest.raises(edge.EdgeError, match="within its own work"):
        chat.answer(PHOTOS[0], edge.Question("red", on_delta=lambda _: chat.caption(PHOTOS[1])))


def test_logprobs_are_the_models_own(chat, oracle):
    reply = chat.chat(ASKED, max_tokens=4, logprobs=3, logit_bias=NEVER_ENDING)
    tokens = oracle.model.generate(**oracle.inputs(ASKED), min_new_tokens=4, max_new_tokens=4)[
        0, -4:
    ].tolist()
    for record, token, expected in zip(
        reply.logprobs, tokens, logprobs_along(oracle, ASKED, tokens), strict=False
    ):
        assert record.logprob == pytest.approx(expected[token], abs=1e-3)
        assert [logprob for _, logprob in record.top] == pytest.approx(sorted(expected)[:-4:-1], abs=1e-3)
    assert len(reply.logprobs) == reply.usage.completion_tokens == 4


def test_a_seed_repeats_a_sample(chat):
    first, again, other = (chat.chat(ASKED, max_tokens=8, temperature=1.5, seed=s).text for s in (1, 1, 2))
    assert first == again != other


@settings(max_examples=10)
@given(start=st.integers(1, 12), length=st.integers(1, 4))
def test_a_reply_ends_before_its_stop_sequence(chat, start, length):
    options = {"max_tokens": 24, "logit_bias": NEVER_ENDING | dict.fromkeys(range(99, 261), -100)}
    whole = chat.chat(ASKED, **options).text
    stop = whole[start : start + length]
    reply = chat.chat(ASKED, stop=["never", stop], **options)
    assert reply.text == whole[: whole.index(stop)].rstrip() and not reply.truncated
    assert "".join(chat.chat_stream(ASKED, stop=stop, **options)) == reply.text


@pytest.mark.parametrize("seed", range(4))
def test_a_reply_under_a_schema_parses_even_from_a_model_that_rambles(chat, seed):
    properties = {
        "title": {"type": "string"},
        "tags": {"type": "array", "items": {"enum": ["red", "green"]}},
        "threat": {"type": "integer", "minimum": 0, "maximum": 2},
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    reply = chat.chat(ASKED, json_schema=schema, max_tokens=160, temperature=1, seed=seed)
    found = json.loads(reply.text)
    assert not reply.truncated and [*found] == [*properties] and found["threat"] in (0, 1, 2)


def test_choices_are_scored_whole_over_their_spellings(chat, oracle):
    ends = np.array(
        [not chat.tokenizer.decode([t])[:1].isalnum() for t in range(chat.tokenizer.get_vocab_size())]
    )

    def probability(choice):
        total = 0.0
        for spelling in (space + form for form in spellings(choice) for space in ("", " ")):
            tokens = chat.tokenizer.encode(spelling).ids
            logprobs = logprobs_along(oracle, ASKED, tokens).astype(float)
            total += np.exp(logprobs[range(len(tokens)), tokens].sum()) * np.exp(logprobs[-1][ends]).sum()
        return total

    expected = {choice: probability(choice) for choice in ("red", "red box", "blue box", "blue green", "2")}
    expected["red"] -= expected["red box"]
    chat.backend.runs.clear()
    found = chat.answer(PHOTOS[0].copy(), QUESTIONS[0], [*expected])
    assert found.choices == pytest.approx(
        {c: p / sum(expected.values()) for c, p in expected.items()}, rel=2e-3
    )
    assert found.text == max(expected, key=expected.get) and len(chat.backend.shapes("encode")) <= 1
    assert spellings("2") == ["2", "two", "Two"]


def test_a_wider_search_can_be_steered_too(smol_folder, chat):
    with open_chat(smol_folder, beams="3") as wide:
        assert wide.chat(ASKED, max_tokens=6, logprobs=0).text == chat.chat(ASKED, max_tokens=6).text
        found, expected = (p.answer(PHOTOS[0], "red", ["red box", "blue"]).choices for p in (wide, chat))
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "must be the user's"),
        ([*ASKED, {"role": "assistant", "content": "red"}], {}, "must be the user's"),
        ([{"role": "tool", "content": "red"}], {}, "role of message 1"),
        ([{"role": "user", "content": "red", "name": "a"}], {}, "and no more"),
        ([user({"type": "audio", "audio": b""})], {}, "a part of message 1"),
        ([user(IMAGES[0], {"type": "image", "image": b"junk"})], {}, "picture 2: "),
        ([user(text("red " * 1100))], {}, "tokens, over this bundle's limit"),
        ([user(text("red " * 10_000))], {}, "characters, over the limit"),
        ([user(text("a\udc80"))], {}, "Unicode"),
        ([user(*IMAGES * 100)], {}, "400 pictures"),
        (ASKED, {"temperature": 3}, "temperature must be"),
        (ASKED, {"max_tokens": 0}, "max_tokens must be"),
        (ASKED, {"logit_bias": {10**6: 1}}, "logit_bias names"),
        (ASKED, {"json_schema": {"type": "colour"}}, "schema cannot be used"),
        (ASKED, {"choices": ["red", "blue"], "temperature": 1}, "choices .* temperature"),
    ],
)
def test_what_cannot_be_honoured_is_refused(chat, messages, options, cause):
    with pytest.raises(edge.InputError, match=cause):
        chat.chat(messages, **options)
