"""Spreads requests over a Ray cluster. Workers return their results, and only the driver writes them."""

import logging
import os
import pickle
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from edge.cluster.results import Records, in_parts
from edge.runtime.bundle import Bundle
from edge.runtime.errors import EdgeError, one_line
from edge.runtime.loading import load
from edge.runtime.requests import Request, records_of

log = logging.getLogger(__name__)

_MOST_IN_A_PART, _PARTS_EACH = 2048, 16
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray asks cloud metadata services where it runs, whatever the line above says. A proxy with no host
    # makes those calls fail before they open a socket.
    **dict.fromkeys(("http_proxy", "HTTP_PROXY"), "http://"),
    **dict.fromkeys(("no_proxy", "NO_PROXY"), ""),
}
"""For a cluster that is started here: it listens on loopback, and reports to no one."""


class _Worker:
    """Ray shows each worker its own GPU as device 0."""

    def __init__(self, bundle: str, options: dict[str, Any]) -> None:
        self._bundle, self._options, self._pipeline = bundle, options, None

    def __call__(self, rows: dict[str, Any]) -> dict[str, list[bytes]]:
        try:
            self._pipeline = self._pipeline or load(self._bundle, **self._options)
            found: Any = [r for part in rows["item"] for r in records_of(self._pipeline, pickle.loads(part))]
        except EdgeError as error:
            found = error
        return {"item": [pickle.dumps(found)]}


def spread(
    bundle: Bundle, requests: Iterable[Request], address: str, options: dict[str, Any]
) -> Generator[Records]:
    """Each request's records exactly once, in parts and in any order. Every node must see the same paths."""
    todo = [
        r._replace(source=Path(r.source).absolute()) if isinstance(r.source, (str, Path)) else r
        for r in requests
    ]
    if not todo:
        return
    with _connected(address) as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        gpus = int(sum(node.get("GPU", 0) for node in nodes))
        if gpus and options["backend"] != "cpu" and "gpu" in bundle.manifest.variants:
            count, needs = gpus, {"num_gpus": 1}
        elif nodes:  # One pipeline uses all of a machine's cores.
            count, needs = len(nodes), {"num_cpus": min(node["CPU"] for node in nodes)}
        else:
            raise EdgeError("the Ray cluster has no node to work on")
        size = min(max(len(todo) // (_PARTS_EACH * count), 32), _MOST_IN_A_PART)
        parts = [pickle.dumps(part) for part in in_parts(todo, size)]
        log.info("running %d inputs on %d pipelines", len(todo), count := min(count, len(parts)))
        results = ray.data.from_items(parts, override_num_blocks=len(parts)).map_batches(
            _Worker,
            fn_constructor_args=(str(bundle.path.absolute()), options),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=count),
            **needs,
        )
        try:
            for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
                for found in map(pickle.loads, batch["item"]):
                    if isinstance(found, EdgeError):
                        raise found
                    yield found
        except ray.exceptions.RayError as error:
            raise EdgeError(
                f"the Ray job failed, and the same command resumes it: {one_line(error)}"
            ) from error


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    local = address == "local"
    with patch.dict(os.environ, _PRIVATE if local else {}):
        import ray
        import ray.data

        try:
            ray.init(address, logging_level=logging.ERROR, include_dashboard=False if local else None)
        except (ConnectionError, ValueError) as error:
            raise EdgeError(f"cannot reach Ray at {address}: {one_line(error)}") from error
    try:
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray
    finally:
        ray.shutdown()
