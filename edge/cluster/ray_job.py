"""Spreads work over a Ray cluster. Workers report their results, and only the driver writes them."""

import logging
import os
import pickle
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import Any
from unittest.mock import patch

from edge.cluster.background import repeating
from edge.cluster.identity import Record
from edge.cluster.ledger import Ledger
from edge.cluster.work import Work
from edge.runtime.bundle import Bundle
from edge.runtime.errors import EdgeError, one_line

log = logging.getLogger(__name__)

_LEAST_IN_A_PART, _MOST_IN_A_PART, _PARTS_EACH = 32, 2048, 16
_POLL_SECONDS = 0.2
_ON_THE_HEAD_NODE = {"node:__internal_head__": 0.001}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray asks cloud metadata services where it runs, whatever the line above says. A proxy with no host
    # makes those calls fail before they open a socket.
    **dict.fromkeys(("http_proxy", "HTTP_PROXY"), "http://"),
    **dict.fromkeys(("no_proxy", "NO_PROXY"), ""),
}
"""For a cluster that is started here: it listens on loopback, and reports to no one."""


def run_on_ray(
    bundle: Bundle,
    todo: Sequence[Work],
    address: str,
    options: dict[str, Any],
    keep: Callable[[Iterable[Record]], None],
) -> None:
    """Gives `keep` each record once, in any order, from another thread. Nodes must see the same paths."""
    if not todo:
        return
    with _connected(address) as ray:
        from edge.cluster.worker import Worker

        count, needs = _pool(ray.nodes(), options["backend"] != "cpu" and "gpu" in bundle.manifest.variants)
        parts = _pickled_parts(todo, count)
        count = min(count, len(parts))
        log.info("running %d inputs on %d pipelines", len(todo), count)
        ledger = ray.remote(Ledger).options(num_cpus=0, resources=_ON_THE_HEAD_NODE).remote()
        job = ray.data.from_items(parts, override_num_blocks=len(parts)).map_batches(
            Worker,
            fn_constructor_args=(str(bundle.path.absolute()), options, ledger),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=count),
            **needs,
        )
        try:
            with repeating(lambda: keep(ray.get(ledger.take.remote())), repeat(_POLL_SECONDS)) as check:
                for batch in job.iter_batches(batch_size=None, prefetch_batches=0):
                    check()
                    for failure in filter(None, batch["failure"]):
                        raise EdgeError(failure)
        except ray.exceptions.RayError as error:
            raise EdgeError(
                f"the Ray job failed, and the same command resumes it: {one_line(error)}"
            ) from error


def _pool(nodes: Iterable[dict[str, Any]], on_gpus: bool) -> tuple[int, dict[str, float]]:
    """How many pipelines to run, and what each needs."""
    machines = [node["Resources"] for node in nodes if node["Alive"] and node["Resources"].get("CPU")]
    if not machines:
        raise EdgeError("the Ray cluster has no node to work on")
    gpus = int(sum(machine.get("GPU", 0) for machine in machines))
    if gpus and on_gpus:
        return gpus, {"num_gpus": 1}
    cores = min(machine["CPU"] for machine in machines)
    return len(machines), {"num_cpus": cores}  # One pipeline uses all of a machine's cores.


def _pickled_parts(todo: Sequence[Work], pipelines: int) -> list[bytes]:
    """Each with its number."""
    size = min(max(len(todo) // (_PARTS_EACH * pipelines), _LEAST_IN_A_PART), _MOST_IN_A_PART)
    starts = range(0, len(todo), size)
    return [pickle.dumps((number, todo[start : start + size])) for number, start in enumerate(starts)]


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    local = address == "local"
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with patch.dict(os.environ, _PRIVATE if local else {}):
        import ray
        import ray.data

        try:
            ray.init(address, logging_level=logging.ERROR, include_dashboard=False if local else None)
        except (ConnectionError, ValueError) as error:
            raise EdgeError(f"cannot reach Ray at {address}: {one_line(error)}") from error
    try:
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler prints a crash report.
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray
    finally:
        ray.shutdown()
