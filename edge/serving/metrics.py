"""What Prometheus reads."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edge.serving.gate import Load

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.load = load = Load()
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "edge_requests", "POST requests that were answered", ["status"], registry=registry
        )
        self.seconds = Histogram("edge_request_seconds", "Their time", buckets=_SECONDS, registry=registry)
        sizes = [1 << power for power in range(9)]
        self.batches = Histogram(
            "edge_batch_size", "Inputs a batch", ["model"], buckets=sizes, registry=registry
        )
        Gauge("edge_queue", "Requests under way", registry=registry).set_function(lambda: load.requests)
        ProcessCollector(registry=registry)


class Counting:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.requests.labels(message["status"]).inc()
                self._metrics.seconds.observe(time.perf_counter() - start)
            await send(message)

        await self._app(scope, receive, counted if scope.get("method") == "POST" else send)
