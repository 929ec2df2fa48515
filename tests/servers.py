"""Servers on loopback, and a plain client for them."""

import base64
import http.client
import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import uvicorn

from edge.serving.app import make_app
from edge.serving.gate import Limits
from edge.serving.metrics import Metrics
from edge.serving.model import ServedModel


class Server:
    def __init__(self, port, process=None):
        self.port, self.process = port, process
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

    def metric(self, name):
        lines = self.call("/metrics")[1].splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(f"{name} ")), 0)

    def half_sent(self, path, data, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("POST", path, data[:100], {"Content-Length": len(data), **headers})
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
            port = next(int(found[1]) for line in process.stderr if (found := re.search(r":(\d+)$", line)))
            yield Server(port, process)
        finally:
            process.kill()


@contextmanager
def serving_here(bundles, **limits):
    """In this process, so that a test can hold a pipeline up or make it fail. Its `models` are by name."""
    metrics, limits, options = Metrics(), Limits(**limits), {"backend": "cpu", "batch_size": 4}
    with ExitStack() as stack:
        listener, models = stack.enter_context(socket.create_server(("127.0.0.1", 0))), {}
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for name, path in bundles.items():
            model = ServedModel(name, path, options, limits, metrics.batches.labels(name).observe)
            models[name] = stack.enter_context(closing(model))
        running = uvicorn.Server(
            uvicorn.Config(make_app(models, limits, metrics), log_config=None, ws="none")
        )
        (thread := threading.Thread(target=running.run, args=([listener],), daemon=True)).start()
        server = Server(listener.getsockname()[1])
        server.models = models
        try:
            yield server
        finally:
            running.should_exit = True
            thread.join(60)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


def image_part(path):
    return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{encoded(path)}"}}


def user(*parts):
    return {
        "role": "user",
        "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts],
    }
