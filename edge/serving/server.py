"""Loads bundles, and serves them until a signal comes."""

import logging
import signal
import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import uvicorn

from edge.runtime.bundle import Bundle
from edge.runtime.errors import EdgeError
from edge.runtime.feeds.host import Batch
from edge.runtime.loader import load
from edge.runtime.tasks.pipeline import Pipeline
from edge.serving.app import Served, make_app
from edge.serving.batcher import Batcher
from edge.serving.gate import Limits, Load, is_loopback
from edge.serving.metrics import Metrics
from edge.tasks import task_named

log = logging.getLogger(__name__)


def serve(bundles: Sequence[Path], host: str, port: int, limits: Limits, options: dict[str, Any]) -> None:
    """A model is named after its bundle's folder. `options` go to `load`."""
    if not limits.api_key and not is_loopback(host):
        raise EdgeError(
            f"other machines can reach {host or 'that address'}, so set EDGE_API_KEY or --api-key"
        )
    opened = {path.absolute().name.strip(".") or path.resolve().name: Bundle(path) for path in bundles}
    if len(opened) < len(bundles):
        raise EdgeError("two bundles' folders have the same name; rename one")
    metrics, models = Metrics(under_way := Load()), {}
    with ExitStack() as stack:
        listener = stack.enter_context(_bound(host, port))
        for name, bundle in opened.items():
            pipeline = stack.enter_context(load(bundle.path, **options))
            _warm(pipeline, task_named(bundle.manifest.task).stock_questions[0])
            batcher = stack.enter_context(closing(Batcher(pipeline, metrics.batches.labels(name).observe)))
            models[name] = Served(name, bundle.manifest, batcher)
        app = make_app(models, limits, under_way, metrics)
        config = uvicorn.Config(app, log_level="warning", access_log=False, lifespan="off", ws="none")
        server = uvicorn.Server(config)
        # uvicorn finishes its requests and then raises the signal again, which would make the stop a failure.
        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        listener.listen(config.backlog)
        shown = f"[{host}]" if ":" in host else host
        log.info("serving %s at http://%s:%d", ", ".join(models), shown, listener.getsockname()[1])
        server.run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """Before the models load, so that a port in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise EdgeError(f"cannot listen on {host} port {port}: {error.strerror}") from error
    return listener


def _warm(pipeline: Pipeline[Any], question: str) -> None:
    """A GPU prepares each size of batch at its first use, which no request should wait for."""
    media, most = pipeline.feed.media, pipeline.backend.batch_size
    sizes = {min(1 << power, most) for power in range(most.bit_length() + 1)}
    for rows in sorted(sizes) if pipeline.backend.device is not None else ():
        pipeline.run_batch(Batch(np.zeros((rows, *media.shape), media.dtype), {}), [[question]] * rows)
