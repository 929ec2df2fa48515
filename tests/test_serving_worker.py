"""The order of a server's work, and what a client that leaves or a model that fails does to it."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import numpy as np
import pytest
from tokenizers import Tokenizer

import edge
from edge.runtime.feeds.host import Batch
from edge.runtime.tasks.question import Question
from edge.serving.warm_up import noise, trial_question, warm_up
from tests.conftest import needs_torch
from tests.servers import image_part, serving_here, user, wait_until

pytestmark = needs_torch
CHAT, PREDICT = "/v1/chat/completions", "/v1/predict?question=What+colour+is+it&model="


@pytest.fixture(scope="module")
def server(chat_bundle, bundle):
    with serving_here({"chat": chat_bundle, "colours": bundle, "spare": bundle}, max_queue=12) as running:
        yield running


class Hold:
    """Counts the calls of a method, and makes the one numbered `at` wait until the `with` block ends."""

    def __init__(self, monkeypatch, owner, name, at=1):
        self.calls, self.reached, self._released, method = 0, Event(), Event(), getattr(owner, name)

        def held(*arguments):
            self.calls += 1
            if self.calls == at:
                self.reached.set()
                assert self._released.wait(60)
            return method(*arguments)

        monkeypatch.setattr(owner, name, held)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._released.set()


def chat(server, tokens, *parts, **options):
    """The body of a request whose reply has so many tokens."""
    letter = server.models["chat"].pipeline.tokenizer.token_to_id("x")
    body = {
        "model": "chat",
        "messages": [user(*parts, "Hi")],
        "max_tokens": tokens,
        "logit_bias": {letter: 100},
    }
    return json.dumps(body | options)


def sent(server, path, body):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", path, body)
    return connection


def content(connection):
    return json.load(connection.getresponse())["choices"][0]["message"]["content"]


def output(server, photo, model="colours"):
    status, found = server.call(PREDICT + model, photo.read_bytes())
    return found["results"][0]["output"] if status == 200 else status


@contextmanager
def failing(monkeypatch, owner, name, when=lambda *_: True):
    method = getattr(owner, name)

    def broken(*arguments):
        if when(*arguments):
            raise RuntimeError("broken")
        return method(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, broken)
        yield


def test_a_short_request_that_arrives_during_a_long_one_ends_first(server, photos, monkeypatch):
    worker = server.models["chat"]._worker
    batch = worker.pipeline.generator._batch
    with Hold(monkeypatch, batch, "step", at=20):
        with Hold(monkeypatch, batch, "step", at=6) as sixth:
            with Hold(monkeypatch, batch, "step", at=5) as fifth:
                long = sent(server, CHAT, chat(server, 500))
                assert fifth.reached.wait(60)
                short = sent(server, CHAT, chat(server, 3, image_part(photos[0])))
                wait_until(lambda: worker._queued)
            assert sixth.reached.wait(60)
            wait_until(lambda: len(worker._decoded()) == len(worker._decoding))
        assert content(short) == "xxx"  # While the long one is held at its twentieth token.
    assert content(long) == "x" * 500


def test_a_slow_decode_holds_up_no_other_reply(server, photos, monkeypatch):
    with Hold(monkeypatch, server.models["chat"].pipeline.feed, "_pixels") as decode:
        slow = sent(server, CHAT, chat(server, 2, image_part(photos[0])))
        assert decode.reached.wait(60)
        assert content(sent(server, CHAT, chat(server, 20, image_part(photos[1])))) == "x" * 20
    assert content(slow) == "xx"


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_stops_when_its_client_leaves(server, monkeypatch, stream):
    pipeline = server.models["chat"].pipeline
    with Hold(monkeypatch, pipeline.generator._batch, "step", at=5) as steps:
        connection = sent(server, CHAT, chat(server, 500, stream=stream))
        assert steps.reached.wait(60)
        if stream:  # Its first tokens have come, though the model is held up.
            response = connection.getresponse()
            assert any(b'"content": "x"' in line for line in response)
            response.close()
        connection.close()
        wait_until(lambda: server.metric("edge_queue") == 0)
    assert content(sent(server, CHAT, chat(server, 2))) == "xx"
    assert not pipeline.advance() and steps.calls <= 8


def test_a_full_queue_locks_out_no_other_model_and_is_dropped_when_its_clients_leave(
    server, photos, monkeypatch
):
    pipeline, photo = server.models["colours"].pipeline, photos[0].read_bytes()
    with Hold(monkeypatch, pipeline, "run_encoder") as encoder:
        first = sent(server, PREDICT + "colours", photo)
        assert encoder.reached.wait(60)
        others = [sent(server, PREDICT + "colours", photo) for _ in range(11)]
        wait_until(lambda: server.metric("edge_queue") == 12)
        assert [output(server, photos[1], model) for model in ("colours", "spare")] == [429, "green"]
        for connection in others:
            connection.close()
        wait_until(lambda: server.metric("edge_queue") == 1)
    assert first.getresponse().status == 200 and output(server, photos[2]) == "blue"
    assert encoder.calls == 2


@pytest.mark.parametrize(
    "place", ["feed.submit", "feed._pixels", "backend.run", "start", "advance", "finish"]
)
def test_an_exception_fails_its_request_and_health_tells_whether_the_model_works(
    server, photos, monkeypatch, place
):
    pipeline, body = server.models["chat"].pipeline, photos[0].read_bytes()
    part, _, name = place.rpartition(".")
    owner = getattr(pipeline, part) if part else pipeline
    server.call(PREDICT + "chat", body)
    with failing(monkeypatch, owner, name):
        assert output(server, photos[0], "chat") == 500
        assert server.call("/health") == (503, {"status": "failing", "models": ["chat"]})
        assert output(server, photos[0]) == "red"
    assert server.call("/health") == (200, {"status": "ok"})
    assert server.call(PREDICT + "chat", body)[0] == 200


def test_a_request_that_breaks_its_batch_fails_alone(server, photos, monkeypatch):
    pipeline, poison = server.models["colours"].pipeline, photos[2].read_bytes()
    with failing(
        monkeypatch,
        pipeline.feed,
        "_pixels",
        lambda source, _: source is not None and bytes(source) == poison,
    ):
        with ThreadPoolExecutor(5) as pool:
            with Hold(monkeypatch, pipeline, "run_encoder") as encoder:
                first = pool.submit(output, server, photos[0])
                assert encoder.reached.wait(60)
                together = pool.map(output, [server] * 4, photos[:4])
                wait_until(lambda: len(server.models["colours"]._worker._queued) == 4)
            assert [first.result(), *together] == ["red", "red", "green", 500, "yellow"]
        assert output(server, photos[2]) == 500 and server.call("/health")[0] == 200


def test_a_failure_within_a_stream_ends_it_with_an_error(server, monkeypatch):
    steps = iter(range(10))
    with failing(monkeypatch, server.models["chat"].pipeline.backend, "run", lambda *_: next(steps) == 6):
        status, events = server.call(CHAT, chat(server, 20, stream=True))
    last = json.loads(events.split("data: ")[-1])
    assert status == 200 and '"content": "x"' in events and last["error"]["type"] == "server_error"
    assert content(sent(server, CHAT, chat(server, 2))) == "xx"


def test_a_start_that_fails_leaves_none_of_its_questions_running(chat_bundle, monkeypatch):
    with edge.load(chat_bundle, backend="cpu") as pipeline:
        batch, deltas = Batch(noise(pipeline.feed.media, 1), {}), []
        with (
            failing(monkeypatch, pipeline, "prompt_for", lambda _, text: text == "b"),
            pytest.raises(RuntimeError),
        ):
            pipeline.start(batch, [[Question("a", on_delta=deltas.append), Question("b")]])
        assert not pipeline.advance() and not deltas


def test_warm_up_encodes_each_photo_and_clip_despite_the_prefix_cache(chat_bundle, monkeypatch, caplog):
    with edge.load(chat_bundle, backend="cpu", batch_size=3) as pipeline:
        frames, encode = [], pipeline._prefiller._run_encoder
        monkeypatch.setattr(
            pipeline._prefiller, "_run_encoder", lambda x: frames.extend([x.shape[1]] * len(x)) or encode(x)
        )
        warm_up(pipeline)
    # Batches of 1, 2 and 3, with a question and with none.
    assert np.bincount(frames).tolist() == [0, 12, 12] and "warm-up" not in caplog.text


def test_warm_up_asks_in_the_language_that_the_model_learnt(bundle, caplog):
    with edge.load(bundle, backend="cpu", batch_size=2) as pipeline:
        document = json.loads(pipeline.tokenizer.to_str())
        words = document["model"]["vocab"]
        document["model"]["vocab"] = {f"ж{word}" if word.isalpha() else word: n for word, n in words.items()}
        pipeline.tokenizer = Tokenizer.from_str(json.dumps(document))
        warm_up(pipeline)
        assert trial_question(pipeline).startswith("ж") and "warm-up" not in caplog.text
