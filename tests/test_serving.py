"""`edge serve`, as a process of its own on loopback."""

import base64
import http.client
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from tests.conftest import CAPTIONS, COLOURS, HAS_TORCH, needs_torch

QUESTION, NAMES = "What colour is it?", list(COLOURS)
PREDICT = "/v1/predict?model=colours&question=What+colour+is+it"


class Server:
    def __init__(self, process):
        self.process = process
        self.port = next(int(found[1]) for line in process.stderr if (found := re.search(r":(\d+)$", line)))
        self.url = f"http://127.0.0.1:{self.port}"

    def call(self, path, body=None, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if text.startswith("{") else text

    def form(self, *fields):
        body = b"".join(
            f'--b\r\nContent-Disposition: form-data; name="{name}"'.encode()
            + (b'; filename="a"\r\n\r\n' + value if isinstance(value, bytes) else f"\r\n\r\n{value}".encode())
            + b"\r\n"
            for name, value in fields
        )
        return self.call(
            "/v1/predict", body + b"--b--", **{"Content-Type": "multipart/form-data; boundary=b"}
        )

    def half_sent(self, data, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("POST", PREDICT, data[:100], {"Content-Length": len(data), **headers})
        return connection


@contextmanager
def serving(folder, bundles, *options):
    for name, bundle in bundles.items():
        (folder / name).symlink_to(bundle)
    command = [
        sys.executable,
        "-m",
        "edge",
        "serve",
        *(folder / name for name in bundles),
        "--port=0",
        *options,
    ]
    with subprocess.Popen([*command, "--backend=cpu"], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(bundle, request, tmp_path_factory):
    more = {"clips": request.getfixturevalue("caption_bundle")} if HAS_TORCH else {"spare": bundle}
    with serving(tmp_path_factory.mktemp("served"), {"colours": bundle, **more}, "--max-body=1") as running:
        yield running


def test_concurrent_requests_are_batched_and_each_gets_its_own_answer(server, photos):
    def ask(number):
        status, found = server.call(
            PREDICT, photos[number % 40].read_bytes()[: 50 if number % 10 == 9 else None]
        )
        return (
            found["results"][0]["output"] if status == 200 else (status, "image" in found["error"]["message"])
        )

    with ThreadPoolExecutor(32) as pool:
        found = list(pool.map(ask, range(400)))
    assert found == [(422, True) if number % 10 == 9 else NAMES[number % 4] for number in range(400)]
    metrics = dict(line.rsplit(" ", 1) for line in server.call("/metrics")[1].splitlines() if line[0] != "#")
    inputs, batches = (
        float(metrics[f'edge_batch_size_{part}{{model="colours"}}']) for part in ("sum", "count")
    )
    assert inputs > batches and float(metrics['edge_requests_total{status="422"}']) >= 40
    assert float(metrics["edge_queue"]) == 0


@needs_torch
def test_a_form_may_ask_several_questions(server, photos):
    asked = [("question", text) for text in (QUESTION, "Is it red?", "?")]
    status, found = server.form(("file", photos[1].read_bytes()), ("model", "colours"), *asked)
    assert status == 200 and [result.get("output") for result in found["results"]] == ["green", "no", None]
    assert found["results"][2] == {"question": "?", "error": "the question has no words"}


def test_bad_requests_get_their_cause(server, photos):
    photo, form = photos[0].read_bytes(), {"Content-Type": "multipart/form-data; boundary=b"}
    for (status, found), expected, cause in [
        (server.call("/v1/predict?model=colours", photo), 422, "needs a question"),
        (server.call("/v1/predict?question=a", photo), 422, "colours, "),
        (server.call("/v1/predict?model=other", photo), 404, "colours, "),
        (server.call(PREDICT, b""), 422, "empty"),
        (server.call(PREDICT, str(photos[0]).encode()), 422, "not an image"),
        (server.form(("file", photos[0]), ("model", "colours"), ("question", "a")), 422, "reads no path"),
        (server.call(PREDICT, b"junk", **form), 400, ""),
        (server.call(PREDICT + "&question=a" * 64, photo), 422, "at most 64"),
        (server.call(PREDICT, b"", **{"Content-Length": str(2 << 20)}), 413, "limit of 1,048,576"),
        (server.call(PREDICT, iter([bytes(1 << 20), b"more"])), 413, "limit of 1,048,576"),
        (server.call("/v1/chat/completions", b"{"), 400, "Invalid JSON"),
        (server.call("/v1/models", Host="example.org"), 403, "--api-key"),
        (server.call(PREDICT, photo, Origin="https://example.org"), 403, "--api-key"),
    ]:
        assert status == expected and cause in found["error"]["message"]


def test_the_openai_client_asks_about_an_image(server, photos):
    openai = pytest.importorskip("openai")
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

    def ask(url, *later, **options):
        content = [{"type": "text", "text": QUESTION}, {"type": "image_url", "image_url": {"url": url}}]
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}, *later]
        return client.chat.completions.create(model="colours", messages=messages, temperature=0, **options)

    url = "data:image/jpeg;base64," + base64.b64encode(photos[2].read_bytes()).decode()
    assert ask(url).choices[0].message.content == "blue" and client.models.list().data[0].id == "colours"
    later = [{"role": "assistant", "content": "blue"}, {"role": "user", "content": "Is it red?"}]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in ask(url, *later, stream=True)) == "no"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for address in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.jpg", photos[2].as_uri()):
            with pytest.raises(openai.BadRequestError, match="fetches no address"):
                ask(address)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_key_a_full_queue_and_a_stop_that_loses_nothing(bundle, photos, tmp_path):
    key = {"Authorization": "Bearer secret"}
    with serving(tmp_path, {"colours": bundle}, "--api-key=secret", "--max-queue=4") as server:
        assert [server.call(path)[0] for path in ("/health", "/", "/v1/models", "/metrics")] == [
            200,
            200,
            401,
            401,
        ]
        assert server.call(PREDICT, b"", Authorization="Bearer sécret")[0] == 401
        waiting = [server.half_sent(photo.read_bytes(), **key) for photo in photos[:4]]
        while "edge_queue 4.0" not in server.call("/metrics", **key)[1]:
            time.sleep(0.01)
        assert server.call(PREDICT, b"", **key)[0] == 429
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionError):
            while True:
                server.call("/health")
        for connection, photo, colour in zip(waiting, photos, NAMES, strict=False):
            connection.send(photo.read_bytes()[100:])
            assert json.load(connection.getresponse())["results"][0]["output"] == colour
        assert server.process.wait(30) == 0


def test_it_refuses_to_start_unsafely_or_on_a_port_in_use(cli, bundle, server, monkeypatch):
    monkeypatch.delenv("EDGE_API_KEY", raising=False)
    assert "set EDGE_API_KEY" in cli("serve", bundle, "--host", "0.0.0.0").err
    assert "cannot listen" in cli("serve", bundle, "--port", server.port).err


@needs_torch
def test_the_page_in_a_browser(server, photos, videos):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (browser_path := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with (
        playwright.sync_playwright() as driver,
        closing(driver.chromium.launch(executable_path=browser_path)) as browser,
    ):
        page, expect, faults = browser.new_page(), playwright.expect, []
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(server.url)
        make = """data => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(data)], "a"));
            return transfer;
        }"""
        page.dispatch_event(
            "#drop", "drop", {"dataTransfer": page.evaluate_handle(make, [*photos[3].read_bytes()])}
        )
        page.get_by_label("Question").fill(QUESTION)
        page.keyboard.press("Enter")
        expect(page.locator("#answer")).to_have_text("yellow")
        expect(page.locator(".region")).to_have_count(9)
        whole, last = page.locator("#photo").bounding_box(), page.locator(".region").last.bounding_box()
        assert last["x"] == pytest.approx(whole["x"] + whole["width"] * 2 / 3, abs=1)
        page.get_by_label("Model").select_option("clips")
        page.get_by_role("button", name="Run").click()
        expect(page.locator("#error")).to_contain_text("not a video")
        page.set_input_files("#file", videos[2])
        page.get_by_role("button", name="Run").click()
        expect(page.locator("#answer")).to_have_text(CAPTIONS["blue"])
        expect(page.locator(".frame canvas")).to_have_count(2)
    assert not faults
