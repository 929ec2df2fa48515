"""`edge run --output`: results go to a folder, from this process or from a Ray cluster."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from edge.cluster.ray_job import spread
from edge.cluster.results import ResultFolder, in_parts
from edge.runtime.bundle import Bundle
from edge.runtime.loading import load
from edge.runtime.requests import Request, records_of

log = logging.getLogger(__name__)

_BATCHES_IN_A_PART = 32


def save_results(
    bundle: Bundle, requests: Iterable[Request], folder: Path, ray: str | None, options: dict[str, Any]
) -> bool:
    """Returns whether the folder holds no error."""
    with closing(ResultFolder(folder, bundle)) as results, ExitStack() as stack:
        todo = results.remaining(requests)
        if ray:
            parts = stack.enter_context(closing(spread(bundle, todo, ray, options)))
        else:
            pipeline = stack.enter_context(load(bundle.path, **options))
            parts = in_parts(records_of(pipeline, todo), _BATCHES_IN_A_PART * pipeline.backend.batch_size)
        for part in parts:
            results.write(part)
    line = "%s has %d new results and %d from before; %d of them are errors"
    log.info(line, folder, results.written, results.earlier, results.failed)
    return not results.failed
